"""Finds the files that a path, folder, pattern or list names, in one order on every machine."""

import glob
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.io.concurrency import concurrently
from feedline.io.file import File
from feedline.io.remote import Remote, shown

_IGNORED = frozenset(
    {"__MACOSX", "__pycache__", "_temporary", "_delta_log", "@eaDir", "Thumbs.db", "desktop.ini"}
)
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_IN_RANGE = 10**6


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

    @property
    def name(self) -> str:
        return os.path.basename(shown(self.path))

    def file(self) -> File:
        return File.at(self.path, self.remote, self.info)


class Listing:
    """The files that the `path` argument of `read` refers to."""

    def __init__(self, path: Any, storage_options: Mapping[str, Any] | None) -> None:
        self.entries: list[Entry] = []
        self.empty_subfolders: set[str] = set()
        """The empty folders directly within those that were named."""
        self._options, self._remotes = storage_options or {}, dict[str, Remote]()
        given = _paths(path)
        self.shown = shown(given[0]) + (f" and {len(given) - 1} more" if given[1:] else "")
        for each in given:
            for expanded in [each] if os.path.exists(each) else _expanded(each):
                self.entries += self._find(expanded.removeprefix("file://"))

    def files(self) -> list[File]:
        if any(entry.remote for entry in self.entries):
            return list(concurrently(Entry.file, self.entries))
        return [entry.file() for entry in self.entries]

    def _find(self, path: str) -> Iterable[Entry]:
        if "://" in path:
            return self._find_remote(path)
        path = os.path.abspath(os.path.expanduser(path))
        if os.path.isdir(path):
            return self._walk(path, (), {os.path.realpath(path)})
        if os.path.exists(path):
            return [Entry(path, None, True)]
        if not glob.has_magic(path):
            raise FileNotFoundError(f"{path} does not exist")
        fixed = len(os.path.dirname(re.split(r"[*?[]", path)[0]))
        matches = [m for m in glob.glob(path, recursive=True) if _is_data(m[fixed:])]
        found = {}
        for match in sorted(matches):
            inside = self._matched(match) if os.path.isdir(match) else [Entry(match, None)]
            found.update({entry.path: entry for entry in inside})
        if not found:
            raise FileNotFoundError(f"no file matches {path}")
        return [found[each] for each in sorted(found, key=_order)]

    def _matched(self, folder: str) -> Iterator[Entry]:
        for entry in self._walk(folder, None, set()):
            yield entry._replace(matched=os.path.basename(folder))

    def _walk(
        self, folder: str, folders: tuple[str, ...] | None, above: set[str]
    ) -> Iterator[Entry]:
        with os.scandir(folder) as listed:
            entries = [entry for entry in listed if _is_data(entry.name)]
        if not entries and folders and len(folders) == 1:
            self.empty_subfolders.add(folders[0])
        for entry in sorted(entries, key=lambda entry: normal(entry.name)):
            if not entry.is_dir():
                yield Entry(entry.path, folders)
            elif (real := os.path.realpath(entry.path)) not in above:  # Avoid symlink cycles.
                below = None if folders is None else (*folders, entry.name)
                yield from self._walk(entry.path, below, above | {real})

    def _find_remote(self, url: str) -> Iterable[Entry]:
        protocol = url.partition("://")[0]
        if protocol not in self._remotes:
            self._remotes[protocol] = Remote(protocol, self._options)
        remote = self._remotes[protocol]
        system, is_pattern = remote.system, glob.has_magic(shown(url))
        system.invalidate_cache()
        if not (is_pattern or url.endswith("/")):
            info = remote.call("info", url)
            if info["type"] != "directory" and not str(info.get("url")).endswith("/"):
                return [Entry(url, None, True, remote, info)]
            url += "/"
        found = remote.call("glob" if is_pattern else "find", url, detail=True)
        root = len(re.split(r"[*?[]", system._strip_protocol(url.rstrip("/") + "/*"))[0])
        entries = []
        for name in sorted(found, key=_order):
            inside = name[name.rfind("/", 0, root) + 1 :]
            if found[name]["type"] != "directory" and not name.endswith("/") and _is_data(inside):
                folders = None if is_pattern else tuple(inside.split("/")[:-1])
                path = name if "://" in name else system.unstrip_protocol(name)
                entries.append(Entry(path, folders, False, remote, found[name]))
        if not entries:
            raise FileNotFoundError(f"no file matches {shown(url)}")
        return entries


def normal(name: str) -> str:
    """`name` in NFC form. macOS stores accents as separate characters, which sort differently."""
    return name if name.isascii() else unicodedata.normalize("NFC", name)


def _order(path: str) -> list[str]:
    return normal(path).replace(os.sep, "/").split("/")


def _is_data(path: str) -> bool:
    names = path.replace(os.sep, "/").split("/")
    return not any(name.startswith((".", "~$")) or name in _IGNORED for name in names)


def _paths(path: Any) -> list[str]:
    if isinstance(path, str | bytes | os.PathLike):
        given = [path]
    elif isinstance(path, list | tuple):
        given = list(path)
    elif isinstance(path, Iterator | set | frozenset) and not hasattr(path, "read"):
        given = sorted(path, key=lambda each: _order(str(each)))  # Path.glob has no fixed order.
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
