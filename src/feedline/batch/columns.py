"""What a source gives for some rows: values located, but not yet copied.

Collation is then the only copy, and it goes straight into the batch's buffer.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from feedline import _native
from feedline.batch.structure import Layout
from feedline.common.tensors import Alloc, Array, Ids, empty, heap, to_tensor

Form: TypeAlias = Literal["array", "tensor", "python", "str", "bytes"]
"""The type that a stored value has when user code sees it."""
_Seen: TypeAlias = dict[Any, Any]
"""What was made of some index arrays, by their ids. Columns that shared those go on sharing."""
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

    @classmethod
    def from_strings(cls, strings: Sequence[Any], form: Form) -> "Slices":
        """Copies strings or bytes into one array. Either may be given, whatever the form."""
        encoded = [s.encode("utf-8", "surrogatepass") if isinstance(s, str) else s for s in strings]
        offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        return cls.from_offsets(np.frombuffer(b"".join(encoded), np.uint8), offsets, form)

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

    def pick(self, rows: slice | Ids, seen: _Seen | None = None) -> "Slices":
        seen = {} if seen is None else seen
        key = id(self.starts), id(self.lengths), id(self.which)
        if key not in seen:
            where = self.starts, self.lengths, self.which
            seen[key] = [None if each is None else each[rows] for each in where]
        starts, lengths, which = seen[key]
        return Slices(self.arrays, starts, lengths, self.form, which, self.is_regular)

    def gather(self, cuts: Sequence[int], alloc: Alloc, *padding: Any) -> list[Array]:
        """A copy of the values between each pair of cuts."""
        arrays, widen = self.arrays, self.form == "python" and self.dtype != self.arrays[0].dtype
        if self.lengths is None:
            return _native.gather_rows([arrays], self.which, self.starts, cuts, alloc, [widen])[0]
        where = self.which, self.starts, self.lengths
        return _native.gather(arrays, *where, cuts, alloc, *padding, widen=widen)

    def joined(self) -> Array:
        """A copy of all values, end to end."""
        return self.gather((0, len(self)), heap)[0]

    def values(self) -> list[Any]:
        """A copy of each value, so that user code may change it."""
        if self.form in ("str", "bytes") and self.lengths is not None:
            where = self.which, self.starts, self.lengths
            return _native.gather_strings(self.arrays, *where, self.form == "str")
        flat: Any = self.joined()
        if self.form != "array":
            flat = to_tensor(flat) if self.form == "tensor" else flat.tolist()
        if self.lengths is None:
            return list(flat)
        return [flat[a:b] for a, b in itertools.pairwise(offsets_of(self.lengths).tolist())]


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


def gather_together(
    columns: Mapping[int, Slices], cuts: Sequence[int], alloc: Alloc
) -> dict[int, list[Array]]:
    """Gathers columns without `lengths`. Those that share their index arrays take one call."""
    groups: dict[object, dict[int, Slices]] = {}
    for key, column in columns.items():
        where = id(column.starts), id(column.which), len(column.arrays)
        groups.setdefault(where, {})[key] = column
    batches: dict[int, list[Array]] = {}
    for group in groups.values():
        arrays, widen = [], []
        for column in group.values():
            arrays.append(column.arrays)
            widen.append(column.form == "python" and column.dtype != column.arrays[0].dtype)
        made = _native.gather_rows(arrays, column.which, column.starts, cuts, alloc, widen)
        batches.update(zip(group, made))
    return batches


def copied(columns: Columns) -> Columns:
    """The same values, no longer tied to the arrays that they lay in."""
    if not isinstance(columns, Record):
        return _copied_slices(columns) if isinstance(columns, Slices) else columns
    fields, rows = dict(enumerate(columns.fields)), np.arange(columns.count, dtype=np.int64)
    dense = {n: f for n, f in fields.items() if isinstance(f, Slices) and f.lengths is None}
    made = gather_together(dense, (0, columns.count), heap)
    copies = [
        Slices(tuple(made[n]), rows, None, dense[n].form) if n in made else copied(field)
        for n, field in fields.items()
    ]
    return Record(columns.layout, copies, columns.count)


def _copied_slices(columns: Slices) -> Slices:
    lengths = columns.lengths
    starts = (
        np.arange(len(columns), dtype=np.int64) if lengths is None else offsets_of(lengths)[:-1]
    )
    return Slices((columns.joined(),), starts, lengths, columns.form, None, columns.is_regular)


def picked(columns: Columns, rows: slice | Ids, seen: _Seen | None = None) -> Columns:
    """The columns of some rows. Arrays are not copied. Iterators must be listed first."""
    if isinstance(columns, Slices):
        return columns.pick(rows, seen)
    if isinstance(columns, Record):
        count = len(range(columns.count)[rows] if isinstance(rows, slice) else rows)
        seen = {} if seen is None else seen
        return Record(columns.layout, [picked(each, rows, seen) for each in columns.fields], count)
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
    if len(cuts) == 2:
        return [columns]
    return _cut(columns, [(slice(*pair), {}) for pair in itertools.pairwise(cuts)])


def _cut(columns: Columns, spans: list[tuple[slice, _Seen]]) -> list[Columns]:
    if isinstance(columns, Record):
        fields = [_cut(field, spans) for field in columns.fields]
        return [
            Record(columns.layout, [field[index] for field in fields], span.stop - span.start)
            for index, (span, _) in enumerate(spans)
        ]
    if isinstance(columns, Iterator):
        return [itertools.islice(columns, span.stop - span.start) for span, _ in spans]
    if isinstance(columns, DeferredColumn):  # Its index array is new, and may get a dead one's id.
        columns, spans = columns.slices(), [(span, {}) for span, _ in spans]
    return [picked(columns, span, seen) for span, seen in spans]


def interleave(
    parts: Sequence[Any], slots: Sequence[Ids], count: int, seen: _Seen | None = None
) -> Columns:
    """One column from several: the rows of `parts[p]` go to the rising places `slots[p]`."""
    first, kinds, seen = parts[0], set(map(type, parts)), {} if seen is None else seen
    if kinds == {Record} and all(part.layout == first.layout for part in parts):
        fields = zip(*(part.fields for part in parts))
        return Record(first.layout, [interleave(f, slots, count, seen) for f in fields], count)
    if kinds == {DeferredColumn} and len({(part.shape[1:], part.dtype) for part in parts}) == 1:

        def write(out: Array, outer: Ids) -> None:
            for part, places in zip(parts, slots):
                part.write(out, outer[places])

        return DeferredColumn((count, *first.shape[1:]), first.dtype, write)
    if kinds <= {Slices, DeferredColumn}:
        slices = [part if isinstance(part, Slices) else part.slices() for part in parts]
        if len(set(map(_kind, slices))) == 1:
            return _interleaved_slices(slices, slots, count, seen)
        parts = slices
    merged = _merged_samples(parts, _scattered(range(len(parts)), slots, count))
    return Unstructured(merged, None) if Unstructured in kinds else merged


def _interleaved_slices(
    parts: list[Slices], slots: Sequence[Ids], count: int, seen: _Seen
) -> Slices:
    first = parts[0]
    if first.form == "python" and len({part.arrays[0].dtype for part in parts}) > 1:
        parts = list(map(_copied_slices, parts))  # Its ints are stored at different widths.
    key = tuple([(id(p.starts), id(p.lengths), id(p.which), len(p.arrays)) for p in parts])
    if key not in seen:
        bases = itertools.accumulate((len(part.arrays) for part in parts), initial=0)
        which = (b if part.which is None else part.which + b for part, b in zip(parts, bases))
        lengths = (part.lengths for part in parts)
        seen[key] = (
            _scattered((part.starts for part in parts), slots, count),
            None if first.lengths is None else _scattered(lengths, slots, count),
            _scattered(which, slots, count),
            parts,  # They are kept, so that no other array gets one of the ids in the key.
        )
    starts, lengths, which, _ = seen[key]
    arrays = tuple([array for part in parts for array in part.arrays])
    return Slices(arrays, starts, lengths, first.form, which, all(p.is_regular for p in parts))


def _scattered(pieces: Iterable[Any], slots: Sequence[Ids], count: int) -> Ids:
    whole = np.empty(count, np.int64)
    for places, piece in zip(slots, pieces):
        whole[places] = piece
    return whole


def _kind(part: Slices) -> object:
    return part.form, part.lengths is None, part.dtype, part.arrays[0].shape[1:]


def _merged_samples(parts: Sequence[Columns], which: Ids) -> Iterator[Any]:
    iterators = [iter(samples_of(part)) for part in parts]
    for number in which.tolist():
        yield next(iterators[number])
