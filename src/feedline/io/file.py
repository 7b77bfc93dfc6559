"""One file's bytes as they are stored, on a local disk or behind a URL."""

import dataclasses
import io
import os
import stat
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from feedline.io.remote import Remote, shown


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A local or remote file, with its size and version at the time it was listed."""

    path: str
    size: int
    version: str
    """Changes whenever the contents do."""
    remote: Remote | None = None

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
        return cls(path, info["size"], remote.version(info), remote)

    def __str__(self) -> str:
        return shown(self.path)

    def read(self, start: int, length: int) -> bytes:
        """Reads `length` bytes from `start`, or fewer at the end of the file."""
        if (stop := min(start + length, self.size)) <= start:
            return b""
        if self.remote:
            return self.remote.read(self.path, self.size, self.version, start, stop)
        with open(self.path, "rb") as file:
            self.require_unchanged(os.fstat(file.fileno()))
            file.seek(start)
            return file.read(stop - start)

    def chunks(self, start: int = 0, stop: int | None = None) -> Generator[bytes, None, None]:
        """The bytes from `start` to `stop` in order, fetched ahead. Close it to stop that."""
        stop = self.size if stop is None else min(stop, self.size)
        for first in range(start, stop, 2**20):
            yield self.read(first, min(2**20, stop - first))

    def require_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, str(status.st_mtime_ns)) != (self.size, self.version.split()[0]):
            raise changed(self.path)


def read_many(ranges: Iterable[tuple[File, int, int]]) -> list[bytes]:
    """The bytes of each (file, start, length). Neighbours are joined, and fetched together."""
    return [file.read(start, length) for file, start, length in ranges]


def changed(path: str) -> RuntimeError:
    return RuntimeError(f"{path} has changed since it was opened. Call fl.read again")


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

    def read(self, size: int = -1) -> bytes:
        size = self._size - self._position if size < 0 else size
        start = self._position - self._buffer_start
        if start < 0 or start + size > len(self._buffer):
            self._buffer = self._read(self._position, max(size, self._ahead))
            self._buffer_start, start = self._position, 0
        data = self._buffer[start : start + size]
        self._position += len(data)
        return data
