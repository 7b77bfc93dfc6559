"""Reads CSV and TSV, in parts of about 256 KiB that end at record boundaries."""

from typing import Any

import numpy as np

from feedline.common import checks
from feedline.formats.core.arrow_reader import PartReader
from feedline.formats.core.chunks import by_blocks
from feedline.formats.core.lazy_arrow import pa, pc
from feedline.formats.core.options import Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table
from feedline.formats.text import csv_types
from feedline.formats.text.csv_records import parse
from feedline.formats.text.csv_scan import csv_indexes, dialect_of
from feedline.formats.text.csv_schema import column_positions, column_types
from feedline.formats.text.encoding import in_code_page, reopened
from feedline.io.listing import Listing


class _Delimited(PartReader):
    """Reads CSV or TSV files, with one type for each column across all of them."""

    partitions: Partitions

    def __init__(self, listing: Listing, options: Options, usual: str) -> None:
        files = listing.files()
        found = csv_indexes(files, usual, options)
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
        self.partitions = Partitions(listing, options, stored)
        types = self.partitions.types
        chosen = options.chosen([*stored, *types], listing.shown) if stored else []
        self._columns = column_types(files, found, [n for n in chosen if n in stored], options)
        types = types | {name: pa.type_for_alias(c.kind) for name, c in self._columns.items()}
        super().__init__(files, found, {name: types[name] for name in chosen}, options)

    def read_parts(self, file: int, parts: range) -> Any:
        ranges, positions = self._ranges[file], self._positions[file]
        start, stop = int(ranges[parts[0], 0]), int(ranges[parts[-1]].sum())
        data = self._contents[file].read(start, stop - start)
        table = parse(data, self._dialects[file], self.options.keep_blank).table

        def column(name: str) -> Any:
            if name in positions:
                return table.column(positions[name])
            if name in self._columns:
                return pa.nulls(table.num_rows, pa.string())
            return self.partitions.column(name, np.full(table.num_rows, file))

        return pa.table({name: column(name) for name in self.types})

    def forget_others(self, name: str) -> None:
        super().forget_others(name)
        self._columns = {key: each for key, each in self._columns.items() if key == name}

    def stored_schema(self) -> Any:
        return pa.schema({**self.types, **dict.fromkeys(self._columns, pa.string())})

    def finish(self, arrow: Any, faults: Faults) -> Table:
        columns = dict(zip(arrow.column_names, arrow.columns))
        columns |= csv_types.convert(columns, self._columns, faults)
        for name, column in self._columns.items():
            # An empty string is an ordinary value, unless the user gives a string as the fill.
            if column.kind == "string" and isinstance(fill := self.options.fill_for((name,)), str):
                columns[name] = pc.if_else(pc.equal(columns[name], ""), fill, columns[name])
        return super().finish(pa.table(columns), faults)


def open_csv(listing: Listing, options: Options) -> PartReader:
    return _Delimited(listing, options, ",")


def open_tsv(listing: Listing, options: Options) -> PartReader:
    return _Delimited(listing, options, "\t")


_OPTIONS = (
    *("encoding", "types", "delimiter", "decimal"),
    *("header", "quoted", "escaped", "keep_blank"),
)
FORMATS = (
    Format("csv", open_csv, "csv", options=_OPTIONS, needs="pyarrow", split=by_blocks(open_csv)),
    Format(
        "tsv", open_tsv, "tsv tab", options=_OPTIONS, needs="pyarrow", split=by_blocks(open_tsv)
    ),
)
