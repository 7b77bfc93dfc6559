"""One file's bytes as they are stored, on a local disk or behind a URL."""

import contextlib
import dataclasses
import io
import os
import stat
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from feedline.io import pages
from feedline.io.fetch import PAGE, Object, changed
from feedline.io.remote import Remote, version_of
from feedline.io.urls import shown


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A local or remote file, with its size and version at the time it was listed."""

    path: str
    size: int
    version: str
    """Changes whenever the contents do."""
    remote: Remote | None = None
    is_read_once: bool = False
    """If so, only its first page is worth a place in the cache."""

    @classmethod
    def at(cls, path: str, remote: Remote | None, info: Mapping[str, Any] | None = None) -> "File":
        if remote is None:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode):
                raise ValueError(f"{path} is not a regular file. For a pipe, use fl.stream")
            return cls(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")
        if not info or info.get("size") is None:
            info = remote.call("info", path)
        if info is None or info.get("size") is None:
            raise ValueError(f"the server does not give the size of {shown(path)}. Download it")
        return cls(path, info["size"], version_of(info), remote)

    def __str__(self) -> str:
        return shown(self.path)

    def __repr__(self) -> str:
        return f"File({str(self)!r})"

    @property
    def on_disk(self) -> str | None:
        """The local file that holds its bytes, and whose permissions guard them."""
        return None if self.remote else self.path

    def _object(self) -> Object:
        assert self.remote
        return Object(self.remote, self.path, self.size, self.version, self.is_read_once)

    def read(self, start: int, length: int) -> bytes:
        """Reads `length` bytes from `start`, or fewer at the end of the file."""
        if (stop := min(start + length, self.size)) <= start:
            return b""
        if self.remote:
            return pages.read(self._object(), start, stop)
        # Python 3.14's own buffer would read 128 KiB for each small range.
        with open(self.path, "rb", buffering=4096) as file:
            self.require_unchanged(os.fstat(file.fileno()))
            file.seek(start)
            return file.read(stop - start)

    def chunks(
        self, start: int = 0, stop: int | None = None, ahead: int = 4
    ) -> Generator[bytes, None, None]:
        """The bytes from `start` to `stop` in order, up to 1 MiB at a time.

        After the first piece, `ahead` requests are in flight until the generator is closed.
        """
        stop = self.size if stop is None else min(stop, self.size)
        if self.remote and start < stop:
            yield from pages.chunks(self._object(), start, stop, ahead)
            return
        for first in range(start, stop, PAGE):
            yield self.read(first, min(PAGE, stop - first))

    def scanning(self, ahead: int) -> contextlib.AbstractContextManager[None]:
        """Within it, this thread's reads are fetched ahead once they go from front to back."""
        return pages.scanning(self._object(), ahead) if self.remote else contextlib.nullcontext()

    def require_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version.split()[0]):
            raise changed(self.path)


def file_or_absent(path: str) -> File:
    """For a file that may be skipped: one that is missing stands as an empty one."""
    try:
        return File.at(path, None)
    except FileNotFoundError:
        return File(path, 0, "absent")


def read_many(ranges: Iterable[tuple[File, int, int]]) -> list[bytes]:
    """The bytes of each (file, start, length). Neighbours are joined, and fetched together."""
    ranges = list(ranges)
    remote = {
        number: (file._object(), start, stop)
        for number, (file, start, length) in enumerate(ranges)
        if type(file) is File and file.remote and start < (stop := min(start + length, file.size))
    }
    fetched = dict(zip(remote, pages.read_many(list(remote.values()))))
    return [fetched[n] if n in fetched else r[0].read(*r[1:]) for n, r in enumerate(ranges)]


class Seekable(io.RawIOBase):
    """A file object over a function of (start, length), for parsers that want one."""

    def __init__(self, read: Callable[[int, int], bytes], size: int = 0, ahead: int = 0) -> None:
        self._read, self._size, self._ahead = read, size, ahead
        self._position, self._buffer, self._buffer_start = 0, b"", 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def read(self, size: int = -1) -> bytes:
        size = self._size - self._position if size < 0 else size
        start = self._position - self._buffer_start
        if start < 0 or start + size > len(self._buffer):
            self._buffer = self._read(self._position, max(size, self._ahead))
            self._buffer_start, start = self._position, 0
        data = self._buffer[start : start + size]
        self._position += len(data)
        return data
