"""Reads from any offset of a file whose decoder can only start at the file's beginning.

A read near the beginning, or just after an earlier read, decodes its way there. Any other makes
an unpacked copy in the cache folder, which all processes share. That costs one more pass over
the file, and disk space up to $FEEDLINE_UNPACKED_BYTES for all copies together.
"""

import contextlib
import functools
import hashlib
from collections.abc import Generator

from feedline.common import cache_folder, checks
from feedline.io.compression import decompress
from feedline.io.disk_cache import DiskCache
from feedline.io.file import File

_READ_BYTES = 2**22
_MOST_SKIPPED_BYTES = 2**22
_KEPT_BYTES = 2**21
_MOST_CURSORS = 4
_DEFAULT_LIMIT = 50 * 2**30
# A copy that was read this recently stays: a shuffle would need it again soon after its deletion.
_IN_USE_SECONDS = 3600


class _Cursor:
    """A decoder part of the way through a file, and its latest output."""

    def __init__(self, pieces: Generator[tuple[bytes, int], None, None]) -> None:
        self._pieces, self._kept = pieces, b""
        self.start = self.stop = 0
        """The offsets of the output that is kept."""

    def read(self, start: int, length: int) -> bytes:
        parts, first = [self._kept], self.start
        while self.stop < start + length and (piece := next(self._pieces, None)):
            if self.stop <= start:
                parts, first = [], self.stop
            parts.append(piece[0])
            self.stop += len(piece[0])
        data = b"".join(parts)
        self._kept = data[-_KEPT_BYTES:]
        self.start = self.stop - len(self._kept)
        return data[start - first : start - first + length]


# A decoder can hold many megabytes, so a process keeps only the last few. A thread takes a cursor
# out while it reads, which needs no lock and is safe across a fork.
_cursors: dict[str, _Cursor] = {}


class Unpacked:
    """The decompressed bytes of a file's range from `start` to `stop`."""

    def __init__(self, file: File, codec: str, start: int, stop: int) -> None:
        self._file, self._codec, self._start, self._stop = file, codec, start, stop
        identity = repr([file.path, file.size, file.version, start])
        self._name = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._has_no_room = False

    def pieces(self) -> Generator[tuple[bytes, int], None, None]:
        """Yields all the bytes in pieces, each with how far into the file it ends."""
        with contextlib.closing(self._file.chunks(self._start, self._stop)) as chunks:
            for data, taken in decompress(self._codec, chunks, self._file):
                yield data, self._start + taken

    def read(self, start: int, length: int) -> bytes:
        if self._file.remote is None:
            self._file.read(0, 1)  # Raises if the file has changed.
        if (data := self._cache.read(self._name, start, length)) is not None:
            return data
        cursor = _cursors.pop(self._name, None)
        if cursor is None or start < cursor.start:
            cursor = _Cursor(decompress(self._codec, self._stored(), self._file))
        if start - cursor.stop > max(_MOST_SKIPPED_BYTES, length):
            self.keep_copy()
            if (data := self._cache.read(self._name, start, length)) is not None:
                return data
        data = cursor.read(start, length)
        _cursors[self._name] = cursor
        for name in list(_cursors)[:-_MOST_CURSORS]:
            _cursors.pop(name, None)
        return data

    def _stored(self) -> Generator[bytes, None, None]:
        """Unlike `File.chunks`, this leaves no request in flight while a cursor is idle."""
        start, size = self._start, 2**16
        while start < self._stop:
            yield self._file.read(start, min(size, self._stop - start))
            start, size = start + size, min(4 * size, _READ_BYTES)

    @functools.cached_property
    def _cache(self) -> DiskCache:
        return DiskCache.of("unpacked", "FEEDLINE_UNPACKED_BYTES", _DEFAULT_LIMIT, _IN_USE_SECONDS)

    def keep_copy(self) -> None:
        """Makes the unpacked copy, unless it is there or has no room."""
        cache, name = self._cache, self._name
        if self._has_no_room or cache.has(name):
            return
        with cache_folder.locked(cache.folder / name):
            try:
                if not cache.has(name):
                    cache.write(name, (data for data, _ in self.pieces()), durable=True)
            except ConnectionError:
                raise
            except OSError as error:
                self._has_no_room = True
                checks.warn(
                    f"Reading {self._codec} files out of order will be very slow, as no unpacked "
                    f"copy can be kept in {cache.folder} ({error.strerror}). Raise "
                    "FEEDLINE_UNPACKED_BYTES, set FEEDLINE_CACHE to a larger disk, or give "
                    "fl.read stream=True"
                )
