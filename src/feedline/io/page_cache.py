"""A least-recently-used cache of remote pages on disk, shared by all processes."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any

from feedline.common import storage

PAGE = 2**20
_DEFAULT_LIMIT = 10 * 2**30
_MOST_RESERVED = 2**26


class PageCache:
    """A folder with a file for each page.

    A tally beside the folder counts the bytes that processes have reserved. The folder is listed
    only when the tally reaches the limit, and an eighth of the limit is then freed at once.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self.reset()

    def reset(self) -> None:
        self._lock, self._room = threading.Lock(), 0
        self._writing: dict[str, int] = {}

    @staticmethod
    def configured() -> "PageCache":
        limit = os.environ.get("FEEDLINE_REMOTE_CACHE_BYTES", str(_DEFAULT_LIMIT))
        if not limit.isdigit():
            raise ValueError(f"FEEDLINE_REMOTE_CACHE_BYTES must be a whole number, not {limit!r}")
        return _cache(storage.cache_folder() / "remote", int(limit))

    def __reduce__(self) -> Any:
        return _cache, (self._folder, self._limit)

    def get(self, name: str, size: int, start: int = 0, stop: int = PAGE) -> bytes | None:
        """A page of `size` bytes, or a part of it."""
        path, length = os.path.join(self._folder, name), min(stop, size) - start
        try:
            with open(path, "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size != size:
                    return None
                file.seek(start)
                data = file.read(length)
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return data if len(data) == length else None

    def put(self, name: str, data: bytes) -> None:
        if len(data) > self._limit:
            return
        with contextlib.suppress(OSError):  # Without a cache, the data is only fetched again.
            with self._lock:
                if len(data) > self._room:
                    self._reserve(max(len(data), min(self._limit // 64, _MOST_RESERVED)))
                self._room -= len(data)
                self._writing[name] = len(data)
            try:
                with storage.replacing(self._folder / name, durable=False) as file:
                    file.write(data)
            finally:
                self._writing.pop(name, None)

    def _reserve(self, room: int) -> None:
        tally = self._folder.with_suffix(".tally")
        with storage.locked(tally):
            try:
                used = int(tally.read_text())
            except (OSError, ValueError):
                used = self._limit
            if used + room > self._limit:
                writing = sum(self._writing.copy().values())
                used = writing + self._trim(self._limit - max(room, self._limit // 8) - writing)
            tally.write_text(str(used + room))
        self._room = room

    def _trim(self, most: int) -> int:
        """Deletes the oldest pages until at most `most` bytes are left. Gives what is left."""
        self._folder.mkdir(parents=True, exist_ok=True)
        pages = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    pages.append((status.st_mtime_ns, status.st_size, entry.path))
        total = sum(size for _, size, _ in pages)
        for _, size, path in sorted(pages):
            if total <= most:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            total -= size
        return total


_caches: dict[tuple[Path, int], PageCache] = {}


def _cache(folder: Path, limit: int) -> PageCache:
    return _caches.setdefault((folder, limit), PageCache(folder, limit))


def _after_fork() -> None:
    for cache in _caches.values():
        cache.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
