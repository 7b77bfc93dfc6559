"""Files with one record on each line: how they are cut, indexed, and read by index."""

from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import Slices
from feedline.common.tensors import Ids
from feedline.formats.core.ranges import read_fields
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import end_to_end
from feedline.formats.text.encoding import Text, in_code_page, reopened
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index

_INDEX_BYTES_PER_LINE = 16


class Run(NamedTuple):
    """About a megabyte of whole records."""

    file: File
    offset: int
    """Where it begins in the text."""
    line: int
    """The number of its first line."""
    records: Slices
    blanks: Ids
    """For each blank line that was left out, the number of records before it."""

    @property
    def start(self) -> list[int]:
        """Its `Chunk.start`."""
        return [self.offset, self.line]

    def line_of(self, row: int) -> int:
        return _line_number(self.blanks, row, self.line)

    def locate(self, row: int) -> str:
        return f"{self.file}, line {self.line_of(row)}"


def _line_number(blanks: Ids, row: int, first: int) -> int:
    return first + row + int(np.searchsorted(blanks, row, side="right"))


def split_lines(
    text: Text, keep_blank: bool, start: Sequence[int] | None = None
) -> Generator[Run, None, None]:
    """The file's runs, from the one with this `start` on."""
    begin, line = start or (0, 1)
    for offset, data in text.runs(start=begin):
        starts, lengths, blanks = _native.find_lines(data, keep_blank)
        yield Run(text.file, offset, line, Slices((data,), starts, lengths, "str"), blanks)
        line += len(starts) + len(blanks)


def index_of(runs: Iterable[Run]) -> Index:
    """The index of a file with these runs."""
    ranges, blanks = [np.empty((0, 2), np.int64)], [np.empty(0, np.int64)]
    rows = lines = size = 0
    for run in runs:
        records = run.records
        assert records.lengths is not None
        lines += len(records) + len(run.blanks)
        # The index counts as expansion too: for short lines it is far larger than the text.
        limits.check_expansion(run.file, size + _INDEX_BYTES_PER_LINE * lines, run.file.size)
        ranges.append(np.stack([run.offset + records.starts, records.lengths], axis=1))
        blanks.append(rows + run.blanks)
        rows, size = rows + len(records), size + len(records.flat)
    arrays = {"ranges": np.concatenate(ranges), "rows_before_blanks": np.concatenate(blanks)}
    return Index({"bytes": size}, arrays)


class Lines(Reader):
    """The base of readers with one row for each line, found by its indexed byte range."""

    def __init__(self, files: Sequence[File], indexes: Sequence[Index]) -> None:
        self._ranges = [index.arrays["ranges"] for index in indexes]
        super().__init__(files, map(len, self._ranges))
        self._contents = [reopened(file, index.facts) for file, index in zip(files, indexes)]
        self.code_page_files = in_code_page(self._contents)
        self._blanks = [index.arrays["rows_before_blanks"] for index in indexes]
        self.seekable = all(content.is_seekable for content in self._contents)
        self.nbytes = sum(index.facts["bytes"] for index in indexes)
        self.nbytes += _INDEX_BYTES_PER_LINE * len(self)

    def lines(self, ids: Ids) -> Slices:
        ((data, lengths),) = read_fields(self._contents, [self._ranges], self.firsts, ids)
        return end_to_end(data, lengths, "str")

    def place(self, file: int, row: int) -> str:
        return f"{self.files[file]}, row {row} (line {_line_number(self._blanks[file], row, 1)})"
