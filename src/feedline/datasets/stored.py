"""Sources over data that lies in memory, or is mapped there."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, Form, Record, Slices, dtype_when_read, offsets_of
from feedline.batch.structure import Layout
from feedline.batch.tables import require_exact
from feedline.common import checks
from feedline.common.tensors import Array, Ids, from_tensor, is_plain, is_tensor
from feedline.datasets.ragged import Ragged, describe_rows
from feedline.datasets.source import Source
from feedline.plan.randomness import digest
from feedline.plan.task import Rows


class Dense(Source):
    """The rows of one array."""

    def __init__(self, array: Array, form: Form = "array") -> None:
        super().__init__(len(array))
        self.array = array
        self.form = form

    def take(self, rows: Rows) -> Columns:
        return Slices((self.array,), rows.ids, None, self.form)

    def describe(self) -> str:
        return describe_rows(dtype_when_read(self.array.dtype, self.form), self.array.shape[1:])


class RaggedRows(Source):
    """The rows of a `Ragged`."""

    def __init__(self, ragged: Ragged) -> None:
        super().__init__(len(ragged))
        self.ragged = ragged

    def take(self, rows: Rows) -> Columns:
        return self.ragged._take(rows.ids)

    def describe(self) -> str:
        return self.ragged._describe()


class Objects(Source):
    """Values that no flat array can hold. They are copied out, as arrays' rows are."""

    def __init__(self, values: Sequence[Any] | Array) -> None:
        super().__init__(len(values), user_code=True)  # Copying may call their methods.
        self.values = values

    def take(self, rows: Rows) -> Columns:
        values = [self.values[index] for index in rows.ids.tolist()]
        return [v.clone() if is_tensor(v) else copy.deepcopy(v) for v in values]

    def describe(self) -> str:
        return "object"


class Fields(Source):
    """Columns of equal length side by side, in one container."""

    def __init__(self, layout: Layout, columns: Sequence[Source], length: int) -> None:
        super().__init__(length, *columns)
        self.layout = layout

    def take(self, rows: Rows) -> Columns:
        return Record(self.layout, [each.take(rows) for each in self.inputs], len(rows.ids))

    def narrowed(self, field: Any) -> Source:
        return only_field(self, self.layout, field)

    def describe(self) -> str:
        fields = [each.describe() for each in self.inputs]
        if self.layout.kind is tuple:
            return f"({', '.join(fields)})"
        named = sorted(f"{key}: {field}" for key, field in zip(self.layout.keys, fields))
        return f"{{{', '.join(named)}}}"


def only_field(node: Source, layout: Layout, field: Any) -> Source:
    """Of a node whose inputs are its fields, that one alone."""
    if field not in layout.keys:
        return node
    return Fields(Layout(dict, (field,)), [node.inputs[layout.keys.index(field)]], len(node))


def stored_arrays(source: Source) -> list[Array]:
    nodes = list(source.walk())
    dense = [node.array for node in nodes if isinstance(node, Dense)]
    return dense + [node.ragged.offsets for node in nodes if isinstance(node, RaggedRows)]


class Windows(Source):
    """Sliding windows over an array, or within each row of a `Ragged`."""

    def __init__(self, column: Source, length: int, stride: int) -> None:
        self.size, self.stride = length, stride
        self.shown, self._is_ragged = column.describe(), isinstance(column, RaggedRows)
        if isinstance(column, Dense):
            self.values, self.form = column.array, column.form
            offsets = np.array([0, len(column)], np.int64)
        elif isinstance(column, RaggedRows) and column.ragged._form != "str":
            self.values, self.form = column.ragged.values, column.ragged._form
            offsets = column.ragged.offsets
        else:
            raise TypeError(
                f"windows needs an array, or a Ragged of numbers, not {self.shown} rows"
            )
        self.row_starts = offsets[:-1]
        self.firsts = first_windows(np.diff(offsets), length, stride)
        super().__init__(int(self.firsts[-1]))

    def take(self, rows: Rows) -> Columns:
        _, starts = self._places(rows.ids)
        lengths = np.full(len(starts), self.size, np.int64)
        return Slices((self.values,), starts, lengths, self.form, is_regular=True)

    def _places(self, ids: Ids) -> tuple[Ids, Ids]:
        """The row that each window lies in, and its start among the values."""
        row = np.searchsorted(self.firsts, ids, side="right") - 1
        return row, self.row_starts[row] + (ids - self.firsts[row]) * self.stride

    def origin(self, row: Rows) -> list[tuple[str | None, int]]:
        """The row of the `Ragged`, or the array's row at which the window starts."""
        owners, starts = self._places(row.ids)
        return [(None, int((owners if self._is_ragged else starts)[0]))]

    def describe(self) -> str:
        return f"windows({self.shown}, {self.size}, {self.stride}, {digest(self.firsts)})"


def first_windows(lengths: Ids, length: int, stride: int) -> Ids:
    """How many windows lie before each row of these lengths, and then how many there are."""
    firsts = offsets_of(np.maximum((lengths - length) // stride + 1, 0))
    if not firsts[-1]:
        raise ValueError(
            f"no window of length {length} fits: the longest row has {lengths.max(initial=0)}"
        )
    return firsts


def is_array_like(value: object) -> bool:
    return isinstance(value, np.ndarray | Ragged) or is_tensor(value)


def array_column(value: Any, name: str) -> Source:
    """A source over an array, tensor or `Ragged`, without a copy."""
    if isinstance(value, Ragged):
        return RaggedRows(value)
    if not hasattr(value, "__array__") or not np.ndim(value):
        raise TypeError(
            f"{name} must be an array, a CPU tensor, a Ragged or a list, with one entry for "
            f"each row; got {checks.brief(value)}"
        )
    if is_tensor(value):
        if value.device.type != "cpu":
            raise ValueError(f"{name} is on {value.device}; move it with .cpu()")
        view = from_tensor(value)
        return Objects(value.detach()) if view is None else Dense(view, "tensor")
    if getattr(value, "mask", None) is not None and np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked entries, which batches cannot carry. Use .filled(value)"
        )
    array = np.asarray(value)
    require_exact(value, array, name)
    return Dense(array) if is_plain(array.dtype) else Objects(array)
