"""Opens files for Arrow, and tells its errors apart."""

import bisect
import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

from feedline.formats.core.lazy_arrow import pa
from feedline.io.file import File, Seekable, read_many


@contextlib.contextmanager
def opened(file: File, needed: Iterable[tuple[int, int]] = ()) -> Iterator[Any]:
    """An Arrow file. Behind a URL, the `needed` (start, length) ranges are fetched together."""
    if not file.remote:
        with pa.OSFile(os.fsencode(file.path)) as stream:
            try:
                yield stream
            finally:  # A change at any time until now is the cause of whatever was read or raised.
                file.require_unchanged(os.stat(file.path))
        return
    ranges = sorted(needed)
    fetched = read_many((file, start, length) for start, length in ranges) if ranges else []

    def read(start: int, length: int) -> bytes:
        number = bisect.bisect_right(ranges, start, key=lambda each: each[0]) - 1
        if number >= 0 and (offset := start - ranges[number][0]) + length <= len(fetched[number]):
            return fetched[number][offset : offset + length]
        return file.read(start, length)

    yield pa.PythonFile(Seekable(read, file.size), "r")


def is_damage(error: Exception) -> bool:
    """Whether `error` means bad data. Arrow raises OSError for that too, but with no errno."""
    if isinstance(error, OSError):
        return error.errno is None and type(error) is OSError
    return not isinstance(error, MemoryError)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
