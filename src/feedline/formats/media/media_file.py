"""One recording or film, wherever its bytes lie. The audio and video decoders share it."""

import dataclasses
import io
import os
import stat
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.decoding import EncodedRows
from feedline.io.file import File, Seekable

T = TypeVar("T")
_AHEAD_BYTES = 2**16


@dataclasses.dataclass(frozen=True, slots=True)
class Extent:
    """Bytes within a local file that have not been read, such as a member of a tar file."""

    file: File
    start: int
    size: int


class Objects:
    """A column of paths or extents, with the methods by which rows are picked from Arrow's."""

    def __init__(self, values: list[Any]) -> None:
        self._values = values

    def take(self, rows: Ids) -> "Objects":
        return Objects([self._values[row] for row in rows.tolist()])

    def to_pylist(self) -> list[Any]:
        return self._values


class MediaFile:
    """Reads parts of a field's value: a file's bytes, its path, or a Hugging Face struct."""

    def __init__(self, value: Any) -> None:
        self.path = path_of(value)
        self._descriptor: int | None = None
        self._value = value.get("bytes", value) if isinstance(value, dict) else value
        if self.path is not None:
            self.size = self._open(self.path)
        elif isinstance(self._value, Extent):
            self.size = self._value.size
        elif _is_bytes(self._value):
            self._value = memoryview(self._value).cast("B") if len(self._value) else b""
            self.size = len(self._value)
        else:
            raise TypeError(f"it must be a file's bytes or path, not {checks.brief(value)}")
        if not self.size:
            self.__exit__()
            raise ValueError("the file is empty")

    def _open(self, path: str) -> int:
        if "://" in path:
            raise TypeError("it is a URL. Fetch it with ds.read_files(field) first")
        try:  # Without O_NONBLOCK, opening a named pipe would wait for a writer.
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            fix = ". For names within a folder, use ds.read_files(field, root=folder)"
            raise ValueError(f"{error.strerror}{fix * (not os.path.isabs(path))}") from None
        if not stat.S_ISREG((status := os.fstat(self._descriptor)).st_mode):
            self.__exit__()
            raise ValueError("it is not a regular file")
        return status.st_size

    def view(self, start: int, length: int) -> bytes | memoryview:
        """Up to `length` bytes from `start`. Those in memory are not copied."""
        if (length := min(length, self.size - start)) <= 0:
            return b""
        if self._descriptor is not None:
            return os.pread(self._descriptor, length, start)
        if isinstance(self._value, Extent):
            return self._value.file.read(self._value.start + start, length)
        part: memoryview = self._value[start : start + length]
        return part

    def read(self, start: int, length: int) -> bytes:
        return bytes(self.view(start, length))

    def for_library(self) -> str | io.RawIOBase:
        """The absolute path if there is one, which a library reads without the GIL."""
        if self.path is not None:
            return os.path.abspath(self.path)
        return Seekable(self.read, self.size, _AHEAD_BYTES)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def _is_bytes(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype == np.uint8 and value.flags.c_contiguous
    return isinstance(value, bytes | bytearray | memoryview)


def path_of(value: Any) -> str | None:
    if isinstance(value, dict):
        data = value.get("bytes")
        value = value.get("path") if data is None or not len(data) else None
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).removeprefix("file://")
    return None


def attempt(
    encoded: EncodedRows, row: int, function: Callable[..., T], value: Any, *arguments: Any
) -> T:
    """Calls the function on one row's value. An error names the sample, and the path it holds."""
    try:
        return encoded.attempt(row, function, value, *arguments)
    except ValueError as error:
        if (path := path_of(value)) and path not in str(error):
            sample = encoded.source.name_row(encoded.rows, row)
            error.args = (str(error).replace(sample, f"{path}, of {sample}", 1),)
        raise
