"""Rows of different lengths in one flat buffer."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from feedline.batch.columns import Form, Slices, dtype_when_read, offsets_of
from feedline.batch.field import root_rule
from feedline.batch.values import as_array, unify
from feedline.common import checks
from feedline.common.tensors import Array, Ids, from_tensor, is_plain, is_tensor


class Ragged:
    """Variable-length rows: row i is `values[offsets[i]:offsets[i + 1]]`.

    Both arguments are kept as NumPy arrays, in attributes of the same names.

    values: all rows end to end, as an array, a CPU tensor or bytes. It is not copied.
    offsets: where each row starts, and then where the last one ends.
    """

    def __init__(self, values: Any, offsets: Any) -> None:
        self._form: Form = "array"
        if isinstance(values, bytes | bytearray):
            self._form, values = "bytes", np.frombuffer(values, np.uint8)
        elif is_tensor(values):
            self._form, values = "tensor", from_tensor(values)
        self.values: Array = np.asarray(values)
        if self.values.ndim == 0 or not is_plain(self.values.dtype):
            raise TypeError(
                f"values must be an array of numbers, not {checks.brief(values)}. "
                "For a list of rows or strings, use Ragged.from_list"
            )
        self.offsets = _checked_offsets(np.asarray(offsets), len(self.values))

    @classmethod
    def from_list(cls, rows: Iterable[Any]) -> Self:
        """Copy rows into one flat buffer.

        rows: all strings, all bytes, or all arrays or lists of numbers.
        """
        if isinstance(rows, str | bytes):
            raise TypeError(f"from_list takes a list of rows, not {checks.brief(rows)}")
        rows = list(rows)
        if rows and any(all(isinstance(row, kind) for row in rows) for kind in (str, bytes)):
            text = Slices.from_strings(rows, "str" if isinstance(rows[0], str) else "bytes")
            ragged = cls(text.flat, np.append(text.starts, len(text.flat)))
            ragged._form = text.form
            return ragged
        rows = _numeric_rows(rows)
        values = np.concatenate(rows) if rows else np.empty(0)
        return cls(values, offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Any:
        return self._take(np.array([row_index(index, len(self))])).values()[0]

    def __repr__(self) -> str:
        return f"<Ragged of {len(self)} rows, {self._describe()}>"

    def _take(self, ids: Ids) -> Slices:
        starts = self.offsets.take(ids)
        return Slices((self.values,), starts, self.offsets[1:].take(ids) - starts, self._form)

    def _describe(self) -> str:
        if self._form in ("str", "bytes"):
            return self._form
        dtype = dtype_when_read(self.values.dtype, self._form)
        return describe_rows(dtype, ("*", *self.values.shape[1:]))


def describe_rows(dtype: np.dtype[Any], shape: tuple[Any, ...]) -> str:
    return dtype.name + (f"[{','.join(map(str, shape))}]" if shape else "")


def row_index(index: Any, length: int) -> int:
    number = checks.whole("an index", index, None)
    if not -length <= number < length:
        raise IndexError(f"index {number} is out of range for {length} rows")
    return number % length


def _checked_offsets(offsets: Array, limit: int) -> Ids:
    if offsets.ndim != 1 or not offsets.size or offsets.dtype.kind not in "iu":
        raise ValueError(
            "offsets must be a flat array of integers, one more than there are rows; "
            f"got shape {offsets.shape} and dtype {offsets.dtype}"
        )
    falls = np.flatnonzero(offsets[1:] < offsets[:-1])
    if falls.size:
        at = falls[0] + 1
        raise ValueError(
            f"offsets must not fall, but offsets[{at}] is {offsets[at]} after {offsets[at - 1]}"
        )
    if offsets[0] < 0 or offsets[-1] > limit:
        raise ValueError(
            f"offsets run from {offsets[0]} to {offsets[-1]}, but there are {limit} values"
        )
    return np.require(offsets, np.int64, ["C", "A"])


def _numeric_rows(rows: list[Any]) -> list[Array]:
    rule = root_rule({}, None)
    arrays = []
    for index, row in enumerate(rows):
        array = as_array(row, rule)
        if array is None or array.ndim == 0:
            raise TypeError(
                "rows must be all strings, all bytes, or all sequences of numbers; "
                f"row {index} is {checks.brief(row)}"
            )
        arrays.append(array)
    arrays = unify(arrays, rule) if arrays else arrays
    for index, array in enumerate(arrays):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise ValueError(
                "rows may differ only in their first axis, but row 0 has shape "
                f"{arrays[0].shape} and row {index} has {array.shape}"
            )
    return arrays
