"""Formats whose files are made of parts that Arrow decodes whole."""

import abc
import bisect
import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Array, Ids
from feedline.formats.core.arrow_columns import in_words, to_table
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import Faults, Table
from feedline.io import limits
from feedline.io.file import File, Seekable, read_many
from feedline.io.index import Index


class DoesNotFit(Exception):
    """A part of a file has a value that its column's type cannot hold."""


class PartReader(Reader):
    """Reads whole parts of files. Each index gives the "rows" and "bytes" of every part."""

    def __init__(
        self,
        files: Sequence[File],
        indexes: Sequence[Index],
        types: Mapping[str, Any],
        options: Options,
    ) -> None:
        rows = [index.arrays["rows"] for index in indexes]
        super().__init__(files, map(np.sum, rows))
        self._cuts = self.cuts = offsets_of(np.concatenate(rows))
        self._first_parts = offsets_of(np.array(list(map(len, rows))))
        self.types, self.options = types, options
        self.schema = {name: in_words(kind) for name, kind in types.items()}
        for file, index in zip(files, indexes):
            limits.require_decodable(int(index.arrays["bytes"].max(initial=0)), f"a part of {file}")
            self.nbytes += int(index.arrays["bytes"].sum())

    @abc.abstractmethod
    def read_parts(self, file: int, parts: range) -> Any:
        """Reads these parts of one file, as an Arrow table of the chosen columns."""

    def forget_others(self, name: str) -> None:
        self.types = {name: self.types[name]}

    def finish(self, arrow: Any, faults: Faults) -> Table:
        return to_table(arrow, self.types, self.options, faults)

    def read(self, ids: Ids) -> Table:
        faults, first = Faults(len(ids)), int(ids[0])
        low, high = np.searchsorted(self._cuts, [first, first + len(ids)]).tolist()
        inner = self._first_parts[slice(*self._first_parts.searchsorted([low, high]))].tolist()
        tables = []
        for start, stop in itertools.pairwise(sorted({low, *inner, high})):
            tables += self._read_or_mark(start, stop, first, faults)
        if any(table.schema != tables[0].schema for table in tables[1:]):
            tables = [table.cast(self.stored_schema()) for table in tables]
        return self.finish(pa.concat_tables(tables) if tables[1:] else tables[0], faults)

    def stored_schema(self) -> Any:
        return pa.schema(self.types)

    def _read_or_mark(self, start: int, stop: int, first: int, faults: Faults) -> list[Any]:
        """Reads some parts of one file. A damaged part marks only its own rows as faults."""
        file = int(np.searchsorted(self._first_parts, start, side="right")) - 1
        base, (low, high) = int(self._first_parts[file]), self._cuts[[start, stop]].tolist()
        try:
            table = self.read_parts(file, range(start - base, stop - base))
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
        schema = self.stored_schema()
        return [pa.table([pa.nulls(high - low, field.type) for field in schema], schema=schema)]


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


def arrow_input(data: Any) -> Any:
    """Copies `data` to Arrow's memory. Arrow's threads abort if they free Python memory at exit."""
    stream = pa.BufferOutputStream()
    stream.write(data)
    return pa.BufferReader(stream.getvalue())


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def schema_bytes(schema: Any) -> Array:
    return np.frombuffer(schema.serialize(), np.uint8)
