"""What a source gives for some rows: values located, but not yet copied.

Collation is then the only copy, and it goes straight into the batch's buffer.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline import _native
from feedline.batch.structure import Layout
from feedline.common.tensors import Alloc, Array, Ids, empty, heap, to_tensor

Form: TypeAlias = Literal["array", "tensor", "python", "str", "bytes"]
"""The type that a stored value has when user code sees it."""
_INT64 = np.dtype(np.int64)


def dtype_when_read(stored: np.dtype[Any], form: Form) -> np.dtype[Any]:
    """Python's ints are int64 to whoever reads them, though caches store them narrower."""
    return _INT64 if form == "python" and stored.kind in "iu" and stored.itemsize < 8 else stored


@dataclasses.dataclass(slots=True)
class Slices:
    """Value i is `arrays[which[i]][starts[i]]`, or `lengths[i]` entries from there on."""

    arrays: tuple[Array, ...]
    starts: Ids
    lengths: Ids | None = None
    form: Form = "array"
    which: Ids | None = None
    is_regular: bool = False
    """Whether the lengths are equal by design, as those of windows are."""

    @classmethod
    def from_offsets(cls, flat: Array, offsets: Ids, form: Form = "array") -> "Slices":
        """Value i is `flat[offsets[i]:offsets[i + 1]]`."""
        return cls((flat,), offsets[:-1], np.diff(offsets), form)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def flat(self) -> Array:
        """The one array that all the values lie in, as those of a `Table` do."""
        (array,) = self.arrays
        return array

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values once they are copied."""
        return dtype_when_read(self.arrays[0].dtype, self.form)

    def pick(self, rows: slice | Ids) -> "Slices":
        lengths, which = (
            None if each is None else each[rows] for each in (self.lengths, self.which)
        )
        return Slices(self.arrays, self.starts[rows], lengths, self.form, which, self.is_regular)

    def gather(self, cuts: Sequence[int], alloc: Alloc, *padding: Any) -> list[Array]:
        where, widen = (self.which, self.starts, self.lengths), self.dtype != self.arrays[0].dtype
        return _native.gather(self.arrays, *where, cuts, alloc, *padding, widen=widen)

    def joined(self) -> Array:
        """A copy of all values, end to end."""
        return self.gather((0, len(self)), heap)[0]

    def values(self) -> list[Any]:
        """A copy of each value, so that user code may change it."""
        flat: Any = self.joined()
        if self.form == "tensor":
            flat = to_tensor(flat)
        elif self.form == "python":
            flat = flat.tolist()
        elif self.form != "array":
            flat = flat.tobytes()
        if self.lengths is None:
            return list(flat)
        values = [flat[a:b] for a, b in itertools.pairwise(offsets_of(self.lengths).tolist())]
        if self.form == "str":
            return [value.decode("utf-8", "surrogatepass") for value in values]
        return values


@dataclasses.dataclass(slots=True)
class Record:
    """The same container in every row, held as one column for each field."""

    layout: Layout
    fields: list["Columns"]
    count: int


@dataclasses.dataclass(slots=True)
class DeferredColumn:
    """Values of one shape that a kernel has yet to make, and will write straight into a buffer."""

    shape: tuple[int, ...]
    """The shape of all the values, stacked."""
    dtype: np.dtype[Any]
    write: Callable[[Array, Ids], None]
    """Puts value i in `out[slots[i]]`. The slots are in rising order."""

    def draw(self, alloc: Alloc) -> Array:
        out = empty(alloc, self.shape, self.dtype)
        self.write(out, np.arange(len(out), dtype=np.int64))
        return out

    def slices(self) -> Slices:
        values = self.draw(heap)
        return Slices((values,), np.arange(len(values), dtype=np.int64))


class Typed(list[Any]):
    """Python values whose type is known, even in a batch in which all are empty or None."""

    def __init__(self, values: Iterable[Any], dtype: np.dtype[Any] | None) -> None:
        super().__init__(values)
        self.dtype = dtype
        """The dtype of the numbers in nested lists. None for values that never become arrays."""


class Unstructured(Typed):
    """Values of no fixed structure. They stay a list, also when joined with another source's."""


Columns: TypeAlias = Record | Slices | DeferredColumn | list[Any] | Iterator[Any]
"""A list or an iterator holds one Python value for each row. Iterating may run user code."""


def offsets_of(lengths: Ids) -> Ids:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def samples_of(columns: Columns) -> Iterable[Any]:
    if isinstance(columns, Record):
        return columns.layout.build_each(list(map(samples_of, columns.fields)), columns.count)
    if isinstance(columns, DeferredColumn):
        return list(columns.draw(heap))
    return columns.values() if isinstance(columns, Slices) else columns


def is_packed(columns: Columns) -> bool:
    """Whether all values lie in arrays, so that types cannot differ from batch to batch."""
    if isinstance(columns, Record):
        return all(map(is_packed, columns.fields))
    return isinstance(columns, Slices | DeferredColumn)


def copied(columns: Columns) -> Columns:
    """The same values, no longer tied to the arrays that they lay in."""
    if isinstance(columns, Record):
        return Record(columns.layout, list(map(copied, columns.fields)), columns.count)
    return _copied_slices(columns) if isinstance(columns, Slices) else columns


def _copied_slices(columns: Slices) -> Slices:
    lengths = columns.lengths
    starts = (
        np.arange(len(columns), dtype=np.int64) if lengths is None else offsets_of(lengths)[:-1]
    )
    return Slices((columns.joined(),), starts, lengths, columns.form)


def picked(columns: Columns, rows: slice | Ids) -> Columns:
    """The columns of some rows. Arrays are not copied. Iterators must be listed first."""
    if isinstance(columns, Record):
        count = len(range(columns.count)[rows] if isinstance(rows, slice) else rows)
        return Record(columns.layout, [picked(field, rows) for field in columns.fields], count)
    if isinstance(columns, Slices):
        return columns.pick(rows)
    assert isinstance(columns, list)
    values = columns[rows] if isinstance(rows, slice) else [columns[n] for n in rows.tolist()]
    return type(columns)(values, columns.dtype) if isinstance(columns, Typed) else values


def settled(columns: Columns) -> Columns:
    """The same values, with all that was left for later done now, so that rows can be picked."""
    if isinstance(columns, Record):
        return Record(columns.layout, list(map(settled, columns.fields)), columns.count)
    if isinstance(columns, DeferredColumn):
        return columns.slices()
    return list(columns) if isinstance(columns, Iterator) else columns


def cut(columns: Columns, cuts: Sequence[int]) -> list[Columns]:
    """The columns of the rows between each pair of cuts."""
    spans = [slice(*pair) for pair in itertools.pairwise(cuts)]
    if len(spans) == 1:
        return [columns]
    if isinstance(columns, Record):
        fields = [cut(field, cuts) for field in columns.fields]
        return [
            Record(columns.layout, [field[index] for field in fields], span.stop - span.start)
            for index, span in enumerate(spans)
        ]
    if isinstance(columns, Iterator):
        return [itertools.islice(columns, span.stop - span.start) for span in spans]
    columns = settled(columns)
    return [picked(columns, span) for span in spans]


def interleave(parts: Sequence[Columns], slots: Sequence[Ids], count: int) -> Columns:
    """One column from several: the rows of `parts[p]` go to the rising places `slots[p]`."""
    if any(isinstance(part, Unstructured) for part in parts):
        which = np.empty(count, np.int64)
        which[np.concatenate(slots)] = np.arange(len(parts)).repeat(list(map(len, slots)))
        return Unstructured(_merged_samples(parts, which), None)
    first = parts[0]
    records = [part for part in parts if isinstance(part, Record)]
    if isinstance(first, Record) and [r.layout for r in records] == [first.layout] * len(parts):
        fields = zip(*(record.fields for record in records))
        return Record(first.layout, [interleave(each, slots, count) for each in fields], count)

    def scatter(pieces: Iterable[Any]) -> Ids:
        whole = np.empty(count, np.int64)
        for places, piece in zip(slots, pieces):
            whole[places] = piece
        return whole

    drawn = [part for part in parts if isinstance(part, DeferredColumn)]
    if len(drawn) == len(parts) and len({(part.shape[1:], part.dtype) for part in drawn}) == 1:

        def write(out: Array, outer: Ids) -> None:
            for part, places in zip(drawn, slots):
                part.write(out, outer[places])

        return DeferredColumn((count, *drawn[0].shape[1:]), drawn[0].dtype, write)
    parts = [part.slices() if isinstance(part, DeferredColumn) else part for part in parts]
    slices = [part for part in parts if isinstance(part, Slices)]
    if len(slices) < len(parts) or len(set(map(_kind, slices))) > 1:
        return _merged_samples(parts, scatter(range(len(parts))))
    if len({part.arrays[0].dtype for part in slices}) > 1:  # Ints, stored at different widths.
        slices = list(map(_copied_slices, slices))
    bases = itertools.accumulate((len(part.arrays) for part in slices), initial=0)
    return Slices(
        tuple(array for part in slices for array in part.arrays),
        scatter(part.starts for part in slices),
        None if slices[0].lengths is None else scatter(part.lengths for part in slices),
        slices[0].form,
        scatter(b if part.which is None else part.which + b for part, b in zip(slices, bases)),
        all(part.is_regular for part in slices),
    )


def _kind(part: Slices) -> object:
    return part.form, part.lengths is None, part.dtype, part.arrays[0].shape[1:]


def _merged_samples(parts: Sequence[Columns], which: Ids) -> Iterator[Any]:
    iterators = [iter(samples_of(part)) for part in parts]
    for number in which.tolist():
        yield next(iterators[number])
