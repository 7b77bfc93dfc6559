"""Files with one record on each line."""

from collections.abc import Callable, Sequence

import numpy as np

from feedline.batch.columns import Slices
from feedline.common.tensors import Ids
from feedline.formats.core.ranges import read_ranges
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import end_to_end
from feedline.formats.text.encoding import Text, in_code_page, reopened
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index

_NEWLINE, _RETURN, _SPACE = b"\n\r "
_INDEX_BYTES_PER_LINE = 16


def scan_lines(
    text: Text, keep_blank: bool, visit: Callable[[bytes, Ids, Ids, Ids], None] | None = None
) -> Index:
    """Indexes the lines. `visit` gets each run, with its records' starts, ends and line numbers."""
    ranges, blanks = [np.empty((0, 2), np.int64)], [np.empty(0, np.int64)]
    rows = lines = size = 0
    for offset, run in text.runs():
        if not run:
            continue
        data = np.frombuffer(run, np.uint8)
        ends = np.flatnonzero(data == _NEWLINE)
        ends = ends if run.endswith(b"\n") else np.append(ends, len(run))
        # The index counts as expansion too: for short lines it is far larger than the text.
        needed = size + _INDEX_BYTES_PER_LINE * (lines + len(ends))
        limits.check_expansion(text.content.file, needed, text.content.file.size)
        starts = np.append(0, ends[:-1] + 1)
        if b"\r" in run:
            ends -= (ends > starts) & (data[ends - 1] == _RETURN)
            for line in np.flatnonzero((ends > starts) & (data[ends - 1] == _RETURN)).tolist():
                ends[line] = starts[line] + len(run[starts[line] : ends[line]].rstrip(b"\r"))
        if b"\xef\xbb\xbf" in run:  # Concatenated files keep their byte-order marks.
            starts += [3 * run.startswith(b"\xef\xbb\xbf", start) for start in starts.tolist()]
        kept = np.ones(len(ends), bool)
        if not keep_blank:
            kept = ends > starts
            edges = np.maximum(data[np.minimum(starts, len(run) - 1)], data[ends - 1])
            for line in np.flatnonzero(kept & (edges <= _SPACE)).tolist():
                kept[line] = bool(run[starts[line] : ends[line]].strip(b" \t\r\f\v\x1a"))
        starts, ends = starts[kept], ends[kept]
        if visit and len(starts):
            visit(run, starts, ends, lines + 1 + np.flatnonzero(kept))
        ranges.append(np.stack([offset + starts, ends - starts], axis=1))
        blanks.append(rows + np.cumsum(kept)[~kept])
        rows, lines, size = rows + len(starts), lines + len(kept), size + len(run)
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
        return end_to_end(*read_ranges(self._contents, self._ranges, *self.split(ids)), "str")

    def place(self, file: int, row: int) -> str:
        line = row + 1 + np.searchsorted(self._blanks[file], row, side="right")
        return f"{self.files[file]}, row {row} (line {line})"
