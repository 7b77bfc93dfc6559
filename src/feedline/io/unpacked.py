"""Reads from any offset of a file whose decoder can only start at the file's beginning.

A read near the beginning, or just after an earlier read, decodes its way there. Any other makes
an unpacked copy in the cache folder, which all processes share. That costs one more pass over
the file, and disk space up to $FEEDLINE_UNPACKED_BYTES for all copies together.
"""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Generator
from pathlib import Path

from feedline.common import checks, storage
from feedline.io.compression import decompress
from feedline.io.file import File

_READ_BYTES = 2**22
_MOST_SKIPPED_BYTES = 2**22
_KEPT_BYTES = 2**21
_MOST_CURSORS = 4
_DEFAULT_LIMIT = 50 * 2**30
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
        path = self._path
        if (data := _read_copy(path, start, length)) is not None:
            return data
        cursor = _cursors.pop(self._name, None)
        if cursor is None or start < cursor.start:
            cursor = _Cursor(decompress(self._codec, self._stored(), self._file))
        if start - cursor.stop > max(_MOST_SKIPPED_BYTES, length):
            self.keep_copy()
            if (data := _read_copy(path, start, length)) is not None:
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

    @property
    def _path(self) -> Path:
        return storage.cache_folder() / "unpacked" / self._name

    def keep_copy(self) -> None:
        """Makes the unpacked copy, unless it is there or has no room."""
        if self._has_no_room or (path := self._path).exists():
            return
        with storage.locked(path):
            if path.exists():
                return
            try:
                with storage.replacing(path) as copy:
                    room = 0
                    for data, _ in self.pieces():
                        if len(data) > room:
                            copy.flush()
                            room = _make_room(path.parent, len(data))
                        room -= copy.write(data)
            except ConnectionError:
                raise
            except OSError as error:
                self._has_no_room = True
                checks.warn(
                    f"Reading {self._codec} files out of order will be very slow, as no unpacked "
                    f"copy can be kept in {path.parent} ({error.strerror}). Raise "
                    "FEEDLINE_UNPACKED_BYTES, set FEEDLINE_CACHE to a larger disk, or give "
                    "fl.read stream=True"
                )


def _read_copy(path: Path, start: int, length: int) -> bytes | None:
    try:
        with open(path, "rb") as copy:
            with contextlib.suppress(OSError):
                os.utime(path)
            copy.seek(start)
            return copy.read(length)
    except OSError:
        return None


def _make_room(folder: Path, needed: int) -> int:
    """How many bytes may be written before the next call. Deletes old copies if it must."""
    setting = os.environ.get("FEEDLINE_UNPACKED_BYTES", str(_DEFAULT_LIMIT))
    if not setting.isdigit():
        raise ValueError(f"FEEDLINE_UNPACKED_BYTES must be a whole number, not {setting!r}")
    copies = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            copies.append((status.st_mtime, status.st_size, path))
    held = sum(size for _, size, _ in copies)
    limit = min(int(setting), (held + shutil.disk_usage(folder).free) // 2)
    # Copies in use stay: a shuffle would need each again soon after it was deleted.
    for used, size, path in sorted(copies):
        if held + needed > limit and size and time.time() - used > _IN_USE_SECONDS:
            path.unlink(missing_ok=True)
            held -= size
    if held + needed > limit:
        raise OSError(0, f"the copies may take {limit:,} bytes")
    return max(needed, min(limit - held, limit // 256))
