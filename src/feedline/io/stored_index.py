"""The indexes of many files in one hidden file beside them, for other machines. A stored format.

It holds a magic word, the length of a table of contents, that table, and the indexes end to end.
The table gives each file's name from the folder on, its size and a CRC-32 of each of its pages.
"""

import contextlib
import hashlib
import io
import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.common import checks, permissions, storage
from feedline.io import pages, urls
from feedline.io.concurrency import concurrently
from feedline.io.file import File, read_many
from feedline.io.remote import UNVERSIONED, Remote, request

NAME = ".feedline-index"
_START = struct.Struct("<8sQI")
_MAGIC = b"FLINDEX1"
_CHECKED_BYTES_A_SECOND = 10**9
_UNNOTICED_SECONDS = 0.1
_READ_TOGETHER = 256


class Record(NamedTuple):
    """What identifies one file's contents, and where its indexes are."""

    size: int
    checksums: str
    """Of each page, in hex."""
    version: str
    origin: str
    """A hash of the path that it was indexed at."""
    indexes: dict[str, Any]
    """By a hash of their settings: the start, the length, and the seconds that the scan took."""


class Scanned(NamedTuple):
    """One file's index, ready to be stored."""

    file: File
    settings: Any
    result: storage.Stored
    seconds: float
    checksums: str


Recording: TypeAlias = dict[tuple[Remote | None, str], list[Scanned]]
recordings: list[Recording] = []
"""While there is one, no existing index is used, and each scan is added to it by folder."""


class StoredIndex:
    """The stored index of one folder. Where there is none, it has no records."""

    def __init__(self, remote: Remote | None, folder: str) -> None:
        self._folder = folder
        self.records: dict[str, Record] = {}
        with contextlib.suppress(OSError, ValueError):
            self._file = File.at(folder + NAME, remote)
            start = self._file.read(0, _START.size)
            if start.startswith(_MAGIC) and len(start) == _START.size:
                _, length, checksum = _START.unpack(start)
                if zlib.crc32(table := self._file.read(_START.size, length)) != checksum:
                    checks.warn(f"{self._file} is damaged. Run `feedline index` again")
                    return
                self.records = {name: Record(*each) for name, each in json.loads(table).items()}
                self._first = _START.size + length

    def info(self, remote: Remote, url: str) -> dict[str, Any] | None:
        """A remote file's metadata, without a request. Its pages are checked as they are read."""
        if not (record := self.records.get(_name(url, self._folder))):
            return None
        remote.checksums[url] = bytes.fromhex(record.checksums)
        return {"type": "file", "size": record.size, "ETag": _assumed_version(record)}

    def load(
        self, files: Sequence[File], settings: Any
    ) -> Iterator[tuple[int, storage.Stored, str | None]]:
        """The number and index of each file that has one, and the checksums yet to be checked."""
        key = _digest(settings)
        records = [self.records.get(_name(file.path, self._folder)) for file in files]
        held = [(n, each) for n, each in enumerate(records) if each and key in each.indexes]

        def fits(item: tuple[int, Record]) -> bool:
            return _fits(files[item[0]], item[1], item[1].indexes[key][2])

        is_local = held and files[0].remote is None
        fitting = concurrently(fits, held) if is_local else map(fits, held)
        held = [item for item, is_fit in zip(held, list(fitting)) if is_fit]
        for first in range(0, len(held), _READ_TOGETHER):
            some = held[first : first + _READ_TOGETHER]
            found = read_many(self._range(record, key) for _, record in some)
            for (number, record), data in zip(some, found):
                try:
                    index = storage.parse(np.frombuffer(data, np.uint8).copy(), verify=True)
                except storage.Damaged:
                    continue
                is_unchecked = files[number].remote and files[number].version != record.version
                yield number, index, record.checksums if is_unchecked else None

    def _range(self, record: Record, key: str) -> tuple[File, int, int]:
        start, length, _ = record.indexes[key]
        return self._file, self._first + start, length

    def with_added(self, scans: Sequence[Scanned]) -> list[bytes]:
        """The new file, in pieces. Indexes for other files and for other settings are kept."""
        records = dict(self.records)
        added: dict[tuple[str, str], tuple[bytes, float]] = {}
        for file, settings, index, seconds, checksums in scans:
            old = records.get(name := _name(file.path, self._folder))
            is_same = old and (old.size, old.checksums) == (file.size, checksums)
            kept = {**(old.indexes if old and is_same else {}), _digest(settings): None}
            records[name] = Record(file.size, checksums, file.version, _digest(str(file)), kept)
            storage.write(buffer := io.BytesIO(), *index)
            added[name, _digest(settings)] = buffer.getvalue(), round(seconds, 3)
        pieces, offset = [], 0
        for name, record in records.items():
            places = {}
            for key, place in record.indexes.items():
                data, seconds = added.get((name, key)) or (
                    File.read(*self._range(record, key)),
                    place[2],
                )
                places[key], offset = [offset, len(data), seconds], offset + len(data)
                pieces.append(data)
            records[name] = record._replace(indexes=places)
        table = json.dumps(records).encode()
        return [_START.pack(_MAGIC, len(table), zlib.crc32(table)), table, *pieces]


def _fits(file: File, record: Record, scan_seconds: float) -> bool:
    """Whether the index may be used. It is left to the reads to check a remote copy."""
    if file.size != record.size:
        return False
    if file.version in (record.version, _assumed_version(record)):
        return True
    if file.remote:  # A new version in the same place has most likely been written again.
        return file.version.startswith(UNVERSIONED) or _digest(str(file)) != record.origin
    # Local files are mapped, or read by other libraries, so they are checked in full now.
    is_scan_quicker = scan_seconds + _UNNOTICED_SECONDS < file.size / _CHECKED_BYTES_A_SECOND
    return not is_scan_quicker and checksums_of(file) == record.checksums


def checksums_of(file: File) -> str:
    return b"".join(map(pages.checksum, file.chunks())).hex()


def folder_of(paths: Sequence[str]) -> str | None:
    """The folder that holds all these files, with its last slash. Signed URLs have none."""
    if any(map(urls.query, paths)):
        return None
    # Python 3.15 deprecates commonprefix, and commonpath would turn :// into :/.
    first, last = min(paths, default=""), max(paths, default="")
    common = first[: next((i for i, (a, b) in enumerate(zip(first, last)) if a != b), None)]
    folder = common[: max(common.rfind("/"), common.rfind(os.sep)) + 1]
    return None if folder.endswith("://") else folder or None


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    recordings.append({})
    try:
        yield recordings[-1]
    finally:
        recordings.pop()


def store(remote: Remote | None, folder: str, scans: Sequence[Scanned]) -> str:
    """Writes the folder's stored index, and gives its path."""
    path = folder + NAME
    if urls.is_http(path):
        raise ValueError(
            f"{urls.shown(path)} cannot be written over HTTP. Index a copy of the files, and "
            f"upload its {NAME}"
        )
    stored = StoredIndex(remote, folder)
    pieces = stored.with_added(scans)
    if remote:
        request(path, lambda: remote.system.pipe_file(path, b"".join(pieces)), "write")
    else:
        # An index quotes its file, as it does a table's header and cells.
        sources = [*(each.file.path for each in scans), *(folder + name for name in stored.records)]
        with storage.replacing(Path(path), permissions.mode_for(Path(path), sources)) as stream:
            stream.writelines(pieces)
    return urls.shown(path)


def _name(path: str, folder: str) -> str:
    return urls.normal(urls.plain(path)[len(urls.plain(folder)) :].replace(os.sep, "/"))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _assumed_version(record: Record) -> str:
    return UNVERSIONED + _digest(record.checksums)


def infos(remote: Remote, paths: Sequence[str]) -> Mapping[str, Mapping[str, Any]]:
    """The metadata of those of these URLs that the index stored beside them lists."""
    if recordings or not (folder := folder_of(paths)):
        return {}
    stored = StoredIndex(remote, folder)
    return {path: info for path in paths if (info := stored.info(remote, path))}
