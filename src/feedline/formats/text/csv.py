"""Reads CSV and TSV, in parts of about 256 KiB that end at record boundaries."""

import functools

import numpy as np

from feedline import _native
from feedline.batch.columns import offsets_of
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.formats.core.arrow_columns import in_words
from feedline.formats.core.chunks import by_blocks
from feedline.formats.core.options import Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.reader import Reader
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table
from feedline.formats.text.csv_scan import csv_indexes, dialect_of
from feedline.formats.text.csv_types import column_positions, column_types
from feedline.formats.text.encoding import in_code_page, reopened
from feedline.formats.text.parsed import to_column
from feedline.io.fetch import changed
from feedline.io.listing import Listing


class _Delimited(Reader):
    """Reads CSV or TSV files, with one type for each column across all of them."""

    partitions: Partitions

    def __init__(self, listing: Listing, options: Options, usual: str) -> None:
        files = listing.files()
        found = csv_indexes(files, usual, options)
        rows = [index.arrays["rows"] for index in found]
        super().__init__(files, map(np.sum, rows))
        self.cuts, self._part_firsts = offsets_of(np.concatenate(rows)), list(map(offsets_of, rows))
        self.nbytes = sum(int(index.arrays["bytes"].sum()) for index in found)
        self._dialects = list(map(dialect_of, found))
        self._positions = list(map(column_positions, found))
        self._contents = [reopened(file, index.facts) for file, index in zip(files, found)]
        self._ranges = [index.arrays["ranges"] for index in found]
        self.code_page_files = in_code_page(self._contents)
        # Of each kind of warning, only the first file's is given.
        warnings = {k: v for index in reversed(found) for k, v in index.facts["warnings"].items()}
        for message in warnings.values():
            checks.warn(message)
        stored = dict.fromkeys(name for positions in self._positions for name in positions)
        self._options, self.partitions = options, Partitions(listing, options, stored)
        types = self.partitions.types
        chosen = options.chosen([*stored, *types], listing.shown) if stored else []
        self._columns = column_types(files, found, [n for n in chosen if n in stored], options)
        self.schema = {
            n: self._columns[n].kind if n in stored else in_words(types[n]) for n in chosen
        }

    def forget_others(self, name: str) -> None:
        self._columns = {key: each for key, each in self._columns.items() if key == name}

    def read(self, ids: Ids) -> Table:
        options, faults, pieces = self._options, Faults(len(ids)), []
        for file, first, stop in self.spans(ids):
            dialect, data = self._dialects[file], self._records(file, first, stop)
            fields = [self._positions[file].get(name, -1) for name in self._columns]
            pieces.append((data, dialect.syntax, len(dialect.names), fields))
        # An empty string is an ordinary value, unless the user gives a string as the fill.
        types = [
            (kind, ord(mark), isinstance(options.fill_for((name,)), str))
            for name, (kind, mark) in self._columns.items()
        ]
        count, values, misfits = _native.parse_csv(pieces, types, options.keep_blank, len(ids))
        if count != len(ids):
            raise changed(str(self.files[file]))
        names = list(self._columns)
        for number, row, cell, is_too_large in misfits:
            problem = f"is {cell[:40]!r}, which is no {types[number][0]}"
            problem = "has an integer beyond int64" if is_too_large else problem
            faults.add(row, f"column {names[number]!r} {problem}")
        columns = {
            name: to_column(name, parsed, parsed[0], options, faults)
            for name, parsed in zip(names, values)
        }
        return self.partitions.added_to(Table(columns, faults), self.schema, self.firsts, ids)

    def _records(self, file: int, first: int, stop: int) -> Array:
        """The text of the parts that hold these rows of the file."""
        ranges = self._ranges[file]
        low, high = self._part_firsts[file].searchsorted([first, stop])
        start, end = int(ranges[low, 0]), int(ranges[high - 1].sum())
        return np.frombuffer(self._contents[file].read(start, end - start), np.uint8)


_open_csv = functools.partial(_Delimited, usual=",")
_open_tsv = functools.partial(_Delimited, usual="\t")
_OPTIONS = (
    *("encoding", "types", "delimiter", "decimal"),
    *("header", "quoted", "escaped", "keep_blank"),
)
FORMATS = (
    Format("csv", _open_csv, "csv", options=_OPTIONS, needs="pyarrow", split=by_blocks(_open_csv)),
    Format(
        "tsv", _open_tsv, "tsv tab", options=_OPTIONS, needs="pyarrow", split=by_blocks(_open_tsv)
    ),
)
