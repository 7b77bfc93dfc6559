"""Finds the files that a path, folder, pattern or list names, in one order on every machine."""

import copy
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.io import stored_index
from feedline.io.concurrency import concurrently
from feedline.io.file import File
from feedline.io.remote import Remote, Remotes, options_in
from feedline.io.urls import is_http, normal, plain, shown

_IGNORED = frozenset(
    {"__MACOSX", "__pycache__", "_temporary", "_delta_log", "@eaDir", "Thumbs.db", "desktop.ini"}
)
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_IN_ZIP = re.compile(r"(?i)(.*?\.zip)/(.+)")
_MOST_IN_RANGE = 10**6
_MOST_ASKED_SINGLY = 64
"""Past this many URLs, their sizes are taken from the index stored beside them, if any."""


class Entry(NamedTuple):
    """One file in a listing."""

    path: str
    folders: tuple[str, ...] | None
    """The folders between the one that the user named and the file. None if none was named."""
    is_named: bool = False
    """Whether the user gave this exact path."""
    remote: Remote | None = None
    info: Mapping[str, Any] | None = None
    matched: str | None = None
    """The name of the enclosing folder that a pattern matched, if any."""
    within: str = ""
    """For a zip archive, the path inside it that the user gave, as in data.zip/train."""

    @property
    def name(self) -> str:
        return os.path.basename(plain(self.path))

    def __repr__(self) -> str:
        return f"Entry({shown(self.path)!r})"

    def file(self) -> File:
        if self.info and isinstance(member := self.info.get("file"), File):  # Found before.
            return member
        return File.at(self.path, self.remote, self.info)


class Listing:
    """The files that the `path` argument of `read` refers to."""

    def __init__(self, path: Any, storage_options: Mapping[str, Any] | None) -> None:
        self.entries: list[Entry] = []
        self.part_of: tuple[Listing, int] | None = None
        """For one file of a stream: the whole listing, and the file's number there."""
        self.empty_subfolders: set[str] = set()
        """The empty folders directly within those that were named."""
        self.empty_zip_folders: set[tuple[str, ...]] = set()
        given = _paths(path)
        self.shown = shown(given[0]) + (f" and {len(given) - 1} more" if given[1:] else "")
        paths = [
            expanded.removeprefix("file://")
            for each in given
            for expanded in ([each] if os.path.exists(each) else _expanded(each))
        ]
        stores = Remotes(storage_options)
        remotes = {path: stores.of(path) for path in paths if "://" in path}
        for remote in set(remotes.values()):
            remote.system.invalidate_cache()
        known = _known_infos(remotes)

        def find(path: str) -> Iterable[Entry]:
            if path in known:
                return [Entry(path, None, True, remotes[path], known[path])]
            remote = remotes.get(path)
            try:
                return _find_remote(path, remote) if remote else list(self._find(path))
            except FileNotFoundError:
                if not (zipped := _IN_ZIP.fullmatch(path)):
                    raise
            found = _find_remote(zipped[1], remote) if remote else list(self._find(zipped[1]))
            if not all(entry.path.lower().endswith(".zip") for entry in found):
                raise FileNotFoundError(f"{shown(path)} does not exist")
            return [entry._replace(within=zipped[2].strip("/")) for entry in found]

        is_slow = len(remotes) - len(known) > 1
        self.entries += itertools.chain.from_iterable(
            concurrently(find, paths) if is_slow else map(find, paths)
        )

    def only(self, number: int, file: File) -> "Listing":
        """The listing of one entry, in the version `file`."""
        one, entry = copy.copy(self), self.entries[number]
        one.entries = [entry._replace(info={"file": file})]
        one.shown, one.part_of = str(file), (self, number)
        return one

    def files(self) -> list[File]:
        unknown = {
            entry.path: entry.remote
            for entry in self.entries
            if entry.remote and (entry.info or {}).get("size") is None
        }
        known = _known_infos(unknown)
        entries = [e._replace(info=known[e.path]) if e.path in known else e for e in self.entries]
        is_slow = len(unknown) - len(known) > 1
        return list(concurrently(Entry.file, entries) if is_slow else map(Entry.file, entries))

    def _find(self, path: str) -> Iterable[Entry]:
        path = os.path.abspath(os.path.expanduser(path))
        if os.path.isdir(path):
            return self._walk(path, (), {os.path.realpath(path)})
        if os.path.exists(path):
            return [Entry(path, None, True)]
        if not glob.has_magic(path):
            raise FileNotFoundError(f"{path} does not exist")
        fixed = len(os.path.dirname(re.split(r"[*?[]", path)[0]))
        matches = [m for m in glob.glob(path, recursive=True) if is_data(m[fixed:])]
        found = {}
        for match in sorted(matches):
            inside = self._matched(match) if os.path.isdir(match) else [Entry(match, None)]
            found.update({entry.path: entry for entry in inside})
        if not found:
            raise FileNotFoundError(f"no file matches {path}")
        return [found[each] for each in sorted(found, key=path_order)]

    def _matched(self, folder: str) -> Iterator[Entry]:
        for entry in self._walk(folder, None, set()):
            yield entry._replace(matched=os.path.basename(folder))

    def _walk(
        self, folder: str, folders: tuple[str, ...] | None, above: set[str]
    ) -> Iterator[Entry]:
        with os.scandir(folder) as listed:
            entries = [entry for entry in listed if is_data(entry.name)]
        if not entries and folders and len(folders) == 1:
            self.empty_subfolders.add(folders[0])
        for entry in sorted(entries, key=lambda entry: normal(entry.name)):
            if not entry.is_dir():
                yield Entry(entry.path, folders)
            elif (real := os.path.realpath(entry.path)) not in above:  # Avoid symlink cycles.
                below = None if folders is None else (*folders, entry.name)
                yield from self._walk(entry.path, below, above | {real})


def _known_infos(remotes: Mapping[str, Remote]) -> Mapping[str, Mapping[str, Any]]:
    if len(remotes) <= _MOST_ASKED_SINGLY or len(set(remotes.values())) > 1:
        return {}
    return stored_index.infos(next(iter(remotes.values())), list(remotes))


def _find_remote(url: str, remote: Remote) -> list[Entry]:
    system, is_pattern = remote.system, glob.has_magic(shown(url))
    if not system.async_impl and remote.protocol != "hf":  # This thread has a system of its own.
        system.invalidate_cache()
    if not (is_pattern or url.endswith("/")):
        info = remote.call("info", url)
        if info["type"] != "directory" and not str(info.get("url")).endswith("/"):
            return [Entry(url, None, True, remote, info)]
        url += "/"
    stripped = system._strip_protocol(whole := url if is_pattern else url.rstrip("/") + "/*")
    root = stripped[: re.split(r"[*?[]", stripped)[0].rfind("/") + 1]
    if is_http(url):
        found = _follow_links(remote, root, stripped[len(root) :] if is_pattern else "**")
    else:
        found = remote.call("glob" if is_pattern else "find", url, detail=True)
    # The names that a system lists lack the host, if it takes one from the URL.
    host = whole.removesuffix(stripped) if options_in(url) and whole.endswith(stripped) else None
    entries = []
    # A web listing sorts by its encoded names, since saved states depend on the order.
    for name in sorted(found, key=path_order):
        inside = plain(name)[len(plain(root)) :]
        if found[name]["type"] != "directory" and not name.endswith("/") and is_data(inside):
            path = name if "://" in name else host + name if host else system.unstrip_protocol(name)
            folders = None if is_pattern else tuple(inside.split("/")[:-1])
            parent = plain(path).split("/")[-2] if is_pattern and is_http(url) else None
            entries.append(Entry(path, folders, False, remote, found[name], parent))
    if not entries:
        raise FileNotFoundError(f"no file matches {shown(url)}")
    return entries


def _follow_links(remote: Remote, root: str, pattern: str) -> dict[str, Any]:
    """The files that match in a web server's pages of links.

    fsspec would fetch one page at a time, and match the names while they are percent-encoded.
    """
    from fsspec.utils import glob_translate

    def links(folder: str) -> list[dict[str, Any]]:
        try:
            return list(remote.call("ls", folder, detail=True))
        except FileNotFoundError:
            return []

    matches = re.compile(glob_translate(plain(root + pattern)[len(plain(root)) :])).match
    found: dict[str, Any] = {}
    folders = [root]
    while folders:
        listed, folders = list(concurrently(links, folders)), []
        for link in itertools.chain.from_iterable(listed):
            name = link["name"] if isinstance(link, dict) else link
            inside = plain(name)[len(plain(root)) :]
            if name in found or re.search("[?#]", name) or not (inside and is_data(inside)):
                continue
            if name.endswith("/"):
                if "**" in pattern or inside.count("/") <= pattern.count("/"):
                    found[name] = {"type": "directory"}
                    folders.append(name)
            elif matches(inside):
                found[name] = {"type": "file"}
    return found


def path_order(path: str) -> list[str]:
    return normal(path).replace(os.sep, "/").split("/")


def is_data(path: str) -> bool:
    names = path.replace(os.sep, "/").split("/")
    return not any(name.startswith((".", "~$")) or name in _IGNORED for name in names)


def _paths(path: Any) -> list[str]:
    if isinstance(path, str | bytes | os.PathLike):
        given = [path]
    elif isinstance(path, list | tuple):
        given = list(path)
    elif isinstance(path, Iterator | set | frozenset) and not hasattr(path, "read"):
        given = sorted(path, key=lambda each: path_order(str(each)))  # Path.glob is unordered.
    else:
        given = [path]
    if not given:
        raise ValueError("the list of paths is empty")
    for each in given:
        if not isinstance(each, str | bytes | os.PathLike) or not os.fspath(each):
            raise TypeError(f"read takes a path, a URL or a list of them, not {checks.brief(each)}")
    return list(map(os.fsdecode, given))


def _expanded(path: str) -> list[str]:
    """`shard-{000..009}.tar` stands for ten files."""
    if not (found := _RANGE.search(path)):
        return [path]
    first, last = found.groups()
    if not 0 <= int(last) - int(first) < _MOST_IN_RANGE:
        raise ValueError(f"the range in {shown(path)} must rise, by less than {_MOST_IN_RANGE}")
    tails = _expanded(path[found.end() :])
    numbers = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    return [path[: found.start()] + number + tail for number in numbers for tail in tails]
