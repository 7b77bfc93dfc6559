"""What each format provides."""

import abc
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Ids
from feedline.formats.file import File
from feedline.formats.table import Table

_READ_BYTES = 2**24


class Reader(abc.ABC):
    seekable = False
    """Whether single rows are cheap to read. If not, they are read in blocks, which are kept."""
    cuts: Ids | None = None
    """The only rows at which a block may begin or end, if not any will do."""
    nbytes = 0
    """Roughly, of all rows decoded. Orders depend on it, so it comes from the files alone."""
    tables: list[Table] | None = None
    """One for each file, where the files are mapped and need no reading."""
    classes: list[str] | None = None
    labels: Ids
    """Each row's class, if there are classes."""
    schema: dict[str, str]
    """Each column's type in words. Saved states record it, so it is never to be reworded."""

    def __init__(self, files: Sequence[File], rows: Iterable[int]) -> None:
        self.files = files
        self.firsts = offsets_of(np.fromiter(rows, np.int64))
        """File f holds the rows from firsts[f] to firsts[f + 1]."""

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @abc.abstractmethod
    def read(self, ids: Ids) -> Table:
        """Unless the reader is seekable, the ids are those of a block, in order."""

    def split(self, ids: Ids) -> tuple[Ids, Ids]:
        """Each row's file, and its number there."""
        which = np.searchsorted(self.firsts, ids, side="right") - 1
        return which, ids - self.firsts[which]

    def place(self, file: int, row: int) -> str:
        return f"{self.files[file]}, row {row}"

    def locate(self, index: int) -> str:
        which, rows = self.split(np.array([index]))
        return self.place(int(which[0]), int(rows[0]))

    def stamp(self) -> str:
        return (
            f"{zlib.crc32(repr([(file.size, file.version) for file in self.files]).encode()):08x}"
        )

    def checksum(self) -> str:
        total = 0
        for file in self.files:
            for start in range(0, file.size, _READ_BYTES):
                total = zlib.crc32(file.read(start, _READ_BYTES), total)
        return f"{total:08x}"

    def identity(self) -> Ids:
        """What must be the same for a saved state to fit. Not paths: data may be moved."""
        return self.firsts


class WrongFieldCount(ValueError):
    """About the first such row of a delimited file."""

    every: Callable[[], Iterator[str]]
    """Scans again, to the end of all the files, and says what is wrong with each such row."""


def differing(
    one: object, other: object, how: str, fix: str = "leave it out with columns="
) -> ValueError:
    return ValueError(f"{one} and {other} have different schemas: {how}. Read them apart, or {fix}")
