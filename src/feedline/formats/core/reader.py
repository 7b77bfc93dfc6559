"""The interface that each file format implements."""

import abc
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Ids
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.table import Table
from feedline.io.file import File


class Reader(abc.ABC):
    """Reads rows, by id, from a list of files of one format."""

    seekable = False
    """Whether single rows are cheap to read. If not, rows are read and cached in blocks."""
    prefers_blocks = False
    """Whether it is seekable, but quicker in blocks if all of them can stay in memory."""
    cuts: Ids | None = None
    """The rows at which a block may begin or end. None allows any row."""
    joins_parts = True
    """Whether a block may span several cuts."""
    nbytes = 0
    """The rough decoded size of all rows. It affects shuffling, so only the files determine it."""
    tables: list[Table] | None = None
    """A table for each file, if the files are memory-mapped and need no reading."""
    code_page_files: Sequence[File] = ()
    """The files that are decoded as Windows-1252, which `read` warns of if it was a guess."""
    partitions: Partitions | None = None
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
        """Reads these rows. Unless the reader is seekable, the ids are one block's, in order."""

    def narrowed(self, name: str) -> "Reader":
        """A reader of the same rows, with only this column."""
        narrow = copy.copy(self)
        narrow.schema = {name: self.schema[name]}
        narrow.forget_others(name)
        return narrow

    def forget_others(self, name: str) -> None:  # noqa: B027
        """Replaces whatever else, besides `schema`, says which columns are read."""

    def first_files(self, count: int, nbytes: int) -> "Reader":
        """A reader of the first files alone, whose `nbytes` is given."""
        shorter = copy.copy(self)
        shorter.files, shorter.firsts = self.files[:count], self.firsts[: count + 1]
        shorter.tables, shorter.nbytes = self.tables and self.tables[:count], nbytes
        return shorter

    def split(self, ids: Ids) -> tuple[Ids, Ids]:
        """Each row's file number, and its row number within that file."""
        which = np.searchsorted(self.firsts, ids, side="right") - 1
        return which, ids - self.firsts[which]

    def spans(self, ids: Ids) -> list[tuple[int, int, int]]:
        """For a block's ids: each file's number, with its first row and the one after its last."""
        counts = np.diff(self.firsts.clip(ids[0], ids[-1] + 1))
        files = counts.nonzero()[0]
        starts = np.maximum(ids[0] - self.firsts[files], 0)
        return list(zip(files.tolist(), starts.tolist(), (starts + counts[files]).tolist()))

    def place(self, file: int, row: int) -> str:
        return f"{self.files[file]}, row {row}"

    def locate(self, index: int) -> str:
        which, rows = self.split(np.array([index]))
        return self.place(int(which[0]), int(rows[0]))

    def all_files(self) -> Iterable[File]:
        """Every file whose bytes the rows are made from."""
        return self.files

    def arguments(self) -> Any:
        """What else decides the rows, besides those bytes, the schema and the options of `read`."""
        return None

    def identity(self) -> Ids:
        """Values that must match for a saved state to load. Paths are left out, as data moves."""
        return self.firsts


class WrongFieldCount(ValueError):
    """A row of a delimited file has the wrong number of fields. The message names the first."""

    every: Callable[[], Iterator[str]]
    """Rescans all the files, and yields a message for each row with the wrong field count."""


def differing(
    one: object, other: object, how: str, fix: str = "leave it out with columns="
) -> ValueError:
    return ValueError(f"{one} and {other} have different schemas: {how}. Read them apart, or {fix}")
