"""A least-recently-used cache of files on disk, shared by all of a user's processes."""

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from feedline.common import cache_folder, storage

_MOST_RESERVED = 2**26


class DiskCache:
    """A subfolder of the cache folder, which keeps to a limit and to half of the free space.

    A tally beside the folder counts the bytes that processes have reserved. The folder is listed
    only when the tally reaches the limit, and an eighth of the limit is then freed at once.
    """

    def __init__(self, folder: Path, limit: int, kept_seconds: int) -> None:
        """A file that was read within the last `kept_seconds` is never deleted."""
        self.folder, self._limit, self._kept_seconds = folder, limit, kept_seconds
        self.reset()

    def reset(self) -> None:
        self._lock, self._room = threading.Lock(), 0
        self._writing: dict[str, int] = {}
        """The bytes that this process has counted, and that a listing may not show yet."""

    @staticmethod
    def of(name: str, variable: str, default: int, kept_seconds: int = 0) -> "DiskCache":
        """This process's cache of that name. The environment `variable` sets its limit."""
        if not (limit := os.environ.get(variable, str(default))).isdigit():
            raise ValueError(f"{variable} must be a whole number, not {limit!r}")
        return _cache(cache_folder.part_of_cache(name), int(limit), kept_seconds)

    def __reduce__(self) -> Any:
        return _cache, (self.folder, self._limit, self._kept_seconds)

    def has(self, name: str) -> bool:
        return os.access(self.folder / name, os.R_OK)

    def read(self, name: str, start: int, length: int, size: int | None = None) -> bytes | None:
        """Part of a file. None if it is absent, or if a crash has left it with another `size`."""
        path = os.path.join(self.folder, name)
        try:
            with open(path, "rb", buffering=4096) as file:
                if size not in (None, os.fstat(file.fileno()).st_size):
                    return None
                file.seek(start)
                data = file.read(length)
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data

    def write(self, name: str, pieces: Iterable[bytes], durable: bool = False) -> None:
        """Raises OSError if the file has no room."""
        if not self._limit:
            raise OSError(0, "the limit is 0 bytes")
        cache_folder.make(self.folder)
        with storage.replacing(self.folder / name, durable=durable) as file:
            for data in pieces:
                with self._lock:
                    if len(data) > self._room:
                        self._room = self._reserve(len(data))
                    self._room -= len(data)
                    self._writing[name] = len(data)
                try:
                    file.write(data)
                    file.flush()
                finally:
                    self._writing.pop(name, None)

    def _reserve(self, needed: int) -> int:
        """Adds at least `needed` bytes to the tally, and returns how many."""
        tally = self.folder.with_suffix(".tally")
        room = max(needed, min(self._limit // 64, _MOST_RESERVED))
        with storage.locked(tally):
            try:
                used = int(tally.read_text())
            except (OSError, ValueError):
                used = self._trim(self._limit)
            limit = min(self._limit, (used + shutil.disk_usage(self.folder).free) // 2)
            if needed <= limit < used + room:
                writing = sum(self._writing.copy().values())
                used = writing + self._trim(limit - max(room, limit // 8) - writing)
            if (room := min(room, limit - used)) < needed:
                raise OSError(0, f"the files there may take {limit:,} bytes")
            with storage.replacing(tally, durable=False) as file:
                file.write(b"%d" % (used + room))
        return room

    def _trim(self, most: int) -> int:
        """Deletes the oldest files until at most `most` bytes are left. Returns what is left."""
        files = []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    files.append((status.st_mtime, status.st_size, entry.path))
        total = sum(size for _, size, _ in files)
        for used, size, path in sorted(files):
            if total > most and size and abs(time.time() - used) >= self._kept_seconds:
                storage.remove([Path(path)])
                total -= size
        return total


_caches: dict[tuple[Path, int], DiskCache] = {}


def _cache(folder: Path, limit: int, kept_seconds: int) -> DiskCache:
    return _caches.setdefault((folder, limit), DiskCache(folder, limit, kept_seconds))


def _after_fork() -> None:
    for cache in _caches.values():
        cache.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
