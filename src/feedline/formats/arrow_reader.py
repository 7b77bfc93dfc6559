"""Formats whose files are made of parts that Arrow decodes whole."""

import abc
import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Array, Ids
from feedline.formats.arrow_columns import in_words, normal, to_table
from feedline.formats.lazy_arrow import pa
from feedline.formats.options import Options
from feedline.formats.reader import Reader, differing
from feedline.formats.table import Faults, Table
from feedline.io import limits
from feedline.io.file import File, Seekable
from feedline.io.index import Index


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

    def finish(self, arrow: Any, faults: Faults) -> Table:
        return to_table(arrow, self.types, self.options, faults)

    def read(self, ids: Ids) -> Table:
        faults, first = Faults(len(ids)), int(ids[0])
        low, high = np.searchsorted(self._cuts, [first, first + len(ids)]).tolist()
        inner = self._first_parts[(low < self._first_parts) & (self._first_parts < high)]
        tables = []
        for start, stop in itertools.pairwise(np.unique([low, *inner, high]).tolist()):
            tables += self._salvaged(start, stop, first, faults)
        if any(table.schema != tables[0].schema for table in tables):
            tables = [table.cast(self.stored_schema()) for table in tables]
        return self.finish(pa.concat_tables(tables), faults)

    def stored_schema(self) -> Any:
        return pa.schema(self.types)

    def _salvaged(self, start: int, stop: int, first: int, faults: Faults) -> list[Any]:
        """Reads some parts of one file. A damaged part marks only its own rows as faults."""
        file = int(np.searchsorted(self._first_parts, start, side="right")) - 1
        base, (low, high) = int(self._first_parts[file]), self._cuts[[start, stop]].tolist()
        try:
            table = self.read_parts(file, range(start - base, stop - base))
            table.validate(full=True)
            if table.num_rows != high - low:
                raise pa.ArrowInvalid(f"it has {table.num_rows} rows, and should have {high - low}")
            return [table]
        except (pa.ArrowException, OSError) as error:
            if not is_damage(error):
                raise
            problem = f"this part of the file is damaged: {first_line(error)}"
        if stop - start > 1:
            return [self._salvaged(n, n + 1, first, faults)[0] for n in range(start, stop)]
        faults.add(slice(low - first, high - first), problem)
        schema = self.stored_schema()
        return [pa.table([pa.nulls(high - low, field.type) for field in schema], schema=schema)]


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    if file.remote:
        yield pa.PythonFile(Seekable(file.read, file.size), "r")
        return
    with pa.OSFile(os.fsencode(file.path)) as stream:
        file.require_unchanged(os.fstat(stream.fileno()))
        yield stream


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


def common_types(
    files: Sequence[File], indexes: Sequence[Index], options: Options
) -> dict[str, Any]:
    """The normalised type of each chosen column, which all the files must agree on."""
    common: dict[str, Any] = {}
    for file, index in zip(files, indexes):
        schema = pa.ipc.read_schema(pa.py_buffer(index.arrays["schema"]))
        if not common:
            common = dict.fromkeys(options.chosen(schema.names, str(file)), pa.null())
        for name in options.columns or dict.fromkeys([*common, *schema.names]):
            if schema.names.count(name) > 1:
                raise ValueError(f"{file} has two columns named {name!r}. Choose others, or rename")
            if name not in common or name not in schema.names:
                raise differing(files[0], file, f"only one has the column {name!r}")
            kind = normal(schema.field(name).type)
            if (merged := _merged(common[name], kind)) is None:
                how = f"column {name!r} is {common[name]} in one and {kind} in the other"
                raise differing(files[0], file, how)
            common[name] = merged
    return common


def _merged(one: Any, other: Any) -> Any:
    """The type that fits both, or None. A column with no values in a shard has the null type."""
    if one == other or pa.null() in (one, other):
        return other if one == pa.null() else one
    if pa.types.is_list(one) and pa.types.is_list(other):
        inner = _merged(one.value_type, other.value_type)
        return None if inner is None else pa.list_(inner)
    if pa.types.is_struct(one) and pa.types.is_struct(other):
        theirs = {field.name: field.type for field in other}
        if theirs.keys() == {field.name for field in one}:
            fields = {field.name: _merged(field.type, theirs[field.name]) for field in one}
            return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    return None
