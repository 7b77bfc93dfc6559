"""Reads Parquet or Arrow files, which are made of parts that Arrow decodes whole."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Ids
from feedline.formats.core.arrow_columns import in_words, to_table
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import Faults, Table
from feedline.formats.tables.arrow_files import first_line, is_damage
from feedline.formats.tables.schemas import DoesNotFit, column_types, conformed
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index


class Shards(Reader):
    """Each index has the file's "schema", and the "rows" and "bytes" of every part."""

    partitions: Partitions
    cuts: Ids

    def __init__(
        self,
        files: Sequence[File],
        indexes: Sequence[Index],
        partitions: Partitions,
        options: Options,
    ) -> None:
        self.partitions, self.options = partitions, options
        self.types, self._own = column_types(files, indexes, partitions.types, options)
        self.schema = {name: in_words(kind) for name, kind in self.types.items()}
        rows = [index.arrays["rows"] for index in indexes]
        super().__init__(files, map(np.sum, rows))
        self.cuts = offsets_of(np.concatenate(rows))
        self._first_parts = offsets_of(np.array(list(map(len, rows))))
        for file, index in zip(files, indexes):
            limits.require_decodable(int(index.arrays["bytes"].max(initial=0)), f"a part of {file}")
            self.nbytes += int(index.arrays["bytes"].sum())

    @abc.abstractmethod
    def read_stored(self, file: int, parts: range, names: list[str]) -> Any:
        """Reads these columns of these parts as an Arrow table, with the file's own types."""

    def forget_others(self, name: str) -> None:
        self.types = {name: self.types[name]}

    def read(self, ids: Ids) -> Table:
        faults, first = Faults(len(ids)), int(ids[0])
        low, high = np.searchsorted(self.cuts, [first, first + len(ids)]).tolist()
        inner = self._first_parts[slice(*self._first_parts.searchsorted([low, high]))].tolist()
        tables = []
        for start, stop in itertools.pairwise(sorted({low, *inner, high})):
            tables += self._read_or_mark(start, stop, first, faults)
        if any(table.schema != tables[0].schema for table in tables[1:]):
            tables = [table.cast(pa.schema(self.types)) for table in tables]
        arrow = pa.concat_tables(tables) if tables[1:] else tables[0]
        return to_table(arrow, self.types, self.options, faults)

    def _read_or_mark(self, start: int, stop: int, first: int, faults: Faults) -> list[Any]:
        """Reads some parts of one file. A damaged part marks only its own rows as faults."""
        file = int(np.searchsorted(self._first_parts, start, side="right")) - 1
        base, (low, high) = int(self._first_parts[file]), self.cuts[[start, stop]].tolist()
        try:
            table = self._read_parts(file, range(start - base, stop - base))
            table.validate(full=True)
            if table.num_rows != high - low:
                raise pa.ArrowInvalid(f"it has {table.num_rows} rows, and should have {high - low}")
            return [table]
        except DoesNotFit as error:
            problem = str(error)
        except (pa.ArrowException, OSError) as error:
            if not is_damage(error):
                raise
            problem = f"this part of the file is damaged: {first_line(error)}"
        if stop - start > 1:
            return [self._read_or_mark(n, n + 1, first, faults)[0] for n in range(start, stop)]
        faults.add(slice(low - first, high - first), problem)
        schema = pa.schema(self.types)
        return [pa.table([pa.nulls(high - low, field.type) for field in schema], schema=schema)]

    def _read_parts(self, file: int, parts: range) -> Any:
        """These parts of one file, as an Arrow table of the chosen columns and common types."""
        own = self._own[file]
        table = self.read_stored(file, parts, [name for name in self.types if name in own])
        if table.column_names == list(self.types) and own == self.types:
            return table
        stored, columns = dict(zip(table.column_names, table.columns)), {}
        for name, kind in self.types.items():
            if name in own:
                column = stored[name]
            elif name in self.partitions.types:
                column = self.partitions.column(name, np.full(table.num_rows, file))
            else:
                column = pa.nulls(table.num_rows, kind)
            columns[name] = column if own.get(name) == kind else conformed(name, column, kind)
        return pa.table(columns)
