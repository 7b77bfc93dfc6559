"""Tables whose log says which Parquet files count. Their folders also hold deleted rows.

Delta tables are read through their log. Iceberg and Hudi tables are refused.
"""

import glob
import os
import posixpath
import re
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any

from feedline.common import checks
from feedline.io.file import File, read_many
from feedline.io.listing import Entry, Listing
from feedline.io.remote import Remote
from feedline.io.urls import is_http, shown

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_VERSION = re.compile(r"(\d{20})\..*(json|parquet)")
_FIX = "Load it with {}, and pass the Arrow table to fl.table, or write it out as plain Parquet"


def claim_live_files(listing: Listing) -> list[Entry] | None:
    """The listed Parquet files that are current, if any lie in a Delta table."""
    entries = [entry for entry in listing.entries if entry.name.endswith(".parquet")]
    kinds: dict[str, str | None] = {}
    roots = [_root(entry, kinds) for entry in entries]
    if not any(roots):
        return None
    tables = {root: entry.remote for root, entry in zip(roots, entries) if root}
    live: set[str] = set()
    for root, remote in tables.items():
        if kinds[root] != "Delta":
            raise ValueError(
                f"{shown(root)} is an {kinds[root]} table, whose files may hold deleted rows. "
                + _FIX.format("a library for that format")
            )
        live |= (own := {f"{root}/{name}" for name in _live_files(root, remote)})
        inside = [entry for entry, each in zip(entries, roots) if each == root]
        if _covers(inside[0], root) and (absent := own - set(map(_path, inside))):
            raise FileNotFoundError(f"{shown(min(absent))} is in the Delta log, but is missing")
    kept = [entry for entry, root in zip(entries, roots) if not root or _path(entry) in live]
    if not kept:
        raise ValueError(
            f"no file of {listing.shown} is in the current version of its Delta table. "
            f"Read {shown(next(iter(tables)))}"
        )
    return kept


def _path(entry: Entry) -> str:
    return entry.path.replace(os.sep, "/")


def _covers(entry: Entry, root: str) -> bool:
    """Whether the user named the table's folder, or one above it."""
    return entry.folders is not None and len(entry.folders) >= _path(entry).count(
        "/", len(root) + 1
    )


def _root(entry: Entry, kinds: dict[str, str | None]) -> str | None:
    """The folder of the table that holds this file. `kinds` remembers each folder's answer."""
    # The writers of these tables put a UUID in every data file's name.
    if entry.remote and not (_UUID.search(entry.name) or "/_delta_log/" in entry.path):
        return None
    if entry.is_named and is_http(entry.path):  # Such a server need not list its folders.
        return None
    # Each question to a store is a request. If the first file is in no table, then the partition
    # folders of the others are taken to be no tables either.
    skips_partitions = bool(entry.remote and kinds and not any(kinds.values()))
    names = _path(entry).split("/")
    # The outermost folder is a bucket or, on the hub, a repository.
    outermost = 5 if names[0] == "hf:" else 3 if entry.remote else 2
    for folder in ("/".join(names[:depth]) for depth in range(outermost, len(names))):
        if folder not in kinds and not (skips_partitions and "=" in posixpath.basename(folder)):
            kinds[folder] = _table_kind(folder, entry.remote)
        if kinds.get(folder):
            return folder
    return None


def _table_kind(folder: str, remote: Remote | None) -> str | None:
    if _find(f"{folder}/_delta_log", "0*.json", remote):
        return "Delta"
    if _find(f"{folder}/metadata", "[v0-9]*.metadata.json*", remote):
        return "Apache Iceberg"
    return "Apache Hudi" if _find(f"{folder}/.hoodie", "hoodie.prop*", remote) else None


def _find(folder: str, pattern: str, remote: Remote | None) -> dict[str, Any]:
    """The paths that match, with what the store says of each."""
    if remote is None:
        return dict.fromkeys(glob.glob(f"{glob.escape(folder)}/{pattern}"))
    try:
        found = remote.call("glob", f"{folder}/{pattern}", detail=True)
    except (FileNotFoundError, PermissionError):
        return {}
    return {f"{folder}/{posixpath.basename(name)}": info for name, info in found.items()}


def _live_files(root: str, remote: Remote | None) -> list[str]:
    """The current files, relative to the root."""
    if remote is None:
        return _files_in_log(root, root)
    # The library gets a copy of the log, as its own client knows nothing of storage_options.
    found = _find(f"{root}/_delta_log", "0*", remote)
    log = {path: name for path in found if (name := _VERSION.fullmatch(posixpath.basename(path)))}
    whole = (name[1] for name in log.values() if name[0].endswith(".checkpoint.parquet"))
    since = max(whole, default="")
    files = [File.at(path, remote, found[path]) for path, name in log.items() if name[1] >= since]
    with tempfile.TemporaryDirectory() as copy:
        os.mkdir(f"{copy}/_delta_log")
        for file, data in zip(files, read_many((file, 0, file.size) for file in files)):
            Path(copy, "_delta_log", posixpath.basename(file.path)).write_bytes(data)
        return _files_in_log(copy, shown(root))


def _files_in_log(folder: str, name: str) -> list[str]:
    deltalake = checks.needs("deltalake", f"reading the Delta table {name}")
    try:
        table = deltalake.DeltaTable(folder)
        features, metadata = table.protocol().reader_features or (), table.metadata()
        maps_columns = metadata.configuration.get("delta.columnMapping.mode", "none") != "none"
        if maps_columns or "deletionVectors" in features:
            feature = "column mapping" if maps_columns else "deletion vectors"
            raise ValueError(
                f"the Delta table {name} uses {feature}, so its files do not hold its rows as "
                "they are. " + _FIX.format("Spark or deltalake")
            )
        paths = table.get_add_actions().column("path").to_pylist()
    except deltalake.exceptions.DeltaError as error:
        raise ValueError(f"the log of the Delta table {name} cannot be read: {error}") from None
    paths = list(map(urllib.parse.unquote, paths))
    for path in paths:
        if ":/" in path or any(f"{key}=" not in path for key in metadata.partition_columns):
            raise ValueError(
                f"the Delta table {name} keeps {shown(path)} outside its own partition folders. "
                + _FIX.format("deltalake")
            )
    return paths
