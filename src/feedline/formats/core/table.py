"""Decoded rows, and how some of them are picked for a batch."""

import functools
import itertools
import json
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline import _native
from feedline.batch.columns import (
    Columns,
    Form,
    Record,
    Slices,
    Typed,
    Unstructured,
    offsets_of,
    samples_of,
)
from feedline.batch.structure import Layout
from feedline.common.tensors import Alloc, Array, Ids, empty, heap

_WORTH_PACKING = 4


class Lists(NamedTuple):
    """Lists of values that `Slices` cannot hold. They become Python lists."""

    items: Any
    starts: Ids
    lengths: Ids


class JsonValues:
    """Values that fit no fixed type. They are kept as text, so each sample gets its own copy.

    It has the methods with which rows are picked from an Arrow array.
    """

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, rows: Ids) -> "JsonValues":
        return JsonValues([self.texts[row] for row in rows.tolist()])

    def to_pylist(self) -> list[Any]:
        return list(map(json.loads, self.texts))


Column: TypeAlias = Any
"""An array, `Slices` of one array, `Lists`, `JsonValues`, a dict of columns, or an Arrow array."""


class Faults:
    """Rows that cannot be read. Each is an error only at the step that asks for it."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.codes: Array | None = None
        self.messages: list[str] = [""]
        self.further: list[tuple[Ids, str]] = []
        """Faults of rows that had one already, which only `feedline check` lists."""

    def add(self, rows: Any, message: str) -> None:
        """Marks `rows` as unreadable. A row that has a fault already keeps the first one."""
        if self.codes is None:
            self.codes = np.zeros(self.count, np.int32)
        if np.any(is_further := self.codes[rows] != 0):
            places = np.arange(self.count)[rows] if np.ndim(is_further) else np.array(rows)
            self.further.append((places[is_further], message))
        self.codes[rows] = np.where(self.codes[rows], self.codes[rows], len(self.messages))
        self.messages.append(message)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        if self.codes is not None:
            for row in np.flatnonzero(self.codes).tolist():
                yield row, self.messages[self.codes[row]]


class Table(NamedTuple):
    """Decoded rows by column, with a record of the rows that could not be read."""

    columns: dict[str, Column]
    faults: Faults


def by_rows(table: Table, alloc: Alloc) -> Table:
    """Stores the numeric columns row by row, so that picking a row costs one CPU cache miss."""
    numbers = {
        name: column
        for name, column in table.columns.items()
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.itemsize in (1, 2, 4, 8)
    }
    if len(numbers) < _WORTH_PACKING:
        return table
    names = sorted(numbers, key=lambda name: -numbers[name].itemsize)  # This leaves no gaps.
    sources = tuple(numbers[name] for name in names)
    packed = empty(alloc, sources[0].shape, _record_dtype(tuple(each.dtype for each in sources)))
    fields = tuple(packed[f"f{place}"] for place in range(len(sources)))
    _native.copy_columns(sources, fields)
    return table._replace(columns={**table.columns, **dict(zip(names, fields))})


@functools.lru_cache(64)
def _record_dtype(dtypes: tuple[np.dtype[Any], ...]) -> np.dtype[Any]:
    return np.dtype([(f"f{place}", dtype) for place, dtype in enumerate(dtypes)], align=True)


def kind_of(table: Table) -> Hashable:
    """Equal for tables that can go into one `pick`: it holds their names, dtypes and shapes."""
    return _kind(table.columns)


def _kind(column: Column) -> Hashable:
    if isinstance(column, np.ndarray):
        return column.dtype, column.shape[1:]
    if isinstance(column, dict):
        return dict, *zip(column, map(_kind, column.values()))
    if isinstance(column, Slices):
        return column.form, _kind(column.flat)
    if isinstance(column, Lists):
        return Lists, _kind(column.items)
    return JsonValues if isinstance(column, JsonValues) else object


def nbytes_of(table: Table) -> int:
    """The memory that a table's values take."""
    return _nbytes(table.columns)


def _nbytes(column: Column) -> int:
    if isinstance(column, dict):
        return sum(map(_nbytes, column.values()))
    if isinstance(column, Slices | Lists):
        values = column.flat if isinstance(column, Slices) else column.items
        return _nbytes(values) + 2 * column.starts.nbytes
    if isinstance(column, JsonValues):
        return sum(map(len, column.texts))
    return int(getattr(column, "nbytes", 0))


def first_fault(tables: Sequence[Table], which: Ids, rows: Ids) -> tuple[int, str] | None:
    found = []
    for number, (_, faults) in enumerate(tables):
        if faults.codes is not None:
            places = np.flatnonzero(which == number)
            codes = faults.codes[rows[places]]
            found += [(int(places[k]), faults.messages[codes[k]]) for k in codes.nonzero()[0][:1]]
    return min(found, default=None)


def pick(columns: Sequence[Column], which: Ids, rows: Ids) -> Columns:
    """Row `rows[i]` of `columns[which[i]]`, for each i. Array values are not copied.

    Dicts of columns must have their names in the same order.
    """
    first = columns[0]
    if isinstance(first, np.ndarray):
        return Slices(tuple(columns), rows, None, "array", which)
    if isinstance(first, dict):
        fields = [pick(each, which, rows) for each in zip(*map(dict.values, columns))]
        return Record(Layout(dict, tuple(first)), fields, len(rows))
    if not isinstance(first, Slices | Lists):
        taken = [iter(c.take(rows[which == n]).to_pylist()) for n, c in enumerate(columns)]
        kind = Unstructured if isinstance(first, JsonValues) else Typed
        return kind((next(taken[number]) for number in which.tolist()), None)
    where, cuts = list(zip(*((each.starts, each.lengths) for each in columns))), (0, len(rows))
    (firsts,), (counts,) = _native.gather_rows(where, which, rows, cuts, heap, [False, False])
    if isinstance(first, Slices):
        return Slices(tuple(column.flat for column in columns), firsts, counts, first.form, which)
    offsets = offsets_of(counts)
    places = np.arange(offsets[-1]) + (firsts - offsets[:-1]).repeat(counts)
    items = list(samples_of(pick([c.items for c in columns], which.repeat(counts), places)))
    while isinstance(first, Lists):
        first = first.items
    dtype = first.dtype if isinstance(first, np.ndarray) else None
    return Typed((items[a:b] for a, b in itertools.pairwise(offsets.tolist())), dtype)


def end_to_end(values: Array, lengths: Ids, form: Form) -> Slices:
    return Slices((values,), offsets_of(lengths)[:-1], lengths, form)
