"""Converts Arrow arrays to columns of one dtype. Nulls are filled, or recorded as faults."""

import contextlib
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import Slices, offsets_of
from feedline.common.tensors import Array, Ids
from feedline.formats.core.lazy_arrow import pa, pc, types
from feedline.formats.core.options import NO_FILL, Options, fill_bytes
from feedline.formats.core.table import Column, Faults, Lists, Table
from feedline.io import limits

_EXACT_DIGITS = 15  # Decimals of this many digits come back from a float64 unchanged.


def normal(kind: Any, depth: int = 0) -> Any:
    """The logical type, without storage details such as dictionary encoding or offset width."""
    if depth > limits.MOST_NESTING:
        raise ValueError(f"a column nests deeper than the limit of {limits.MOST_NESTING}")
    if isinstance(kind, pa.FixedShapeTensorType):
        if kind.permutation and kind.permutation != sorted(kind.permutation):
            raise ValueError(f"tensors with permuted axes are not read: {kind}")
        inner = kind.value_type
        for size in reversed(kind.shape):
            inner = pa.list_(inner, size)
        return inner
    if isinstance(kind, pa.BaseExtensionType):
        return normal(kind.storage_type, depth)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return normal(kind.value_type, depth)
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    if kind in (pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(kind):
        return pa.binary()
    if types.is_struct(kind):
        return pa.struct([(field.name, normal(field.type, depth + 1)) for field in kind])
    if types.is_nested(kind) and hasattr(kind, "value_type") and not types.is_map(kind):
        inner = normal(kind.value_type, depth + 1)
        is_dense = types.is_fixed_size_list(kind) and _is_dense(inner)
        return pa.list_(inner, kind.list_size) if is_dense else pa.list_(inner)
    return kind


def in_words(kind: Any) -> str:
    if types.is_struct(kind):
        return "{" + ", ".join(f"{field.name}: {in_words(field.type)}" for field in kind) + "}"
    if types.is_list(kind):
        return f"list of {in_words(kind.value_type)}"
    if types.is_fixed_size_list(kind):
        return f"{in_words(kind.value_type)}[{kind.list_size}]"
    if (dtype := _dtype(kind)) is not None:
        return str(dtype)
    return {pa.string(): "string", pa.binary(): "bytes", pa.null(): "null"}.get(kind, "object")


def _dtype(kind: Any) -> np.dtype[Any] | None:
    if types.is_integer(kind) or types.is_boolean(kind):
        return np.dtype(str(kind))
    if types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    if types.is_timestamp(kind) or types.is_duration(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_decimal(kind) and kind.precision <= _EXACT_DIGITS:
        return np.dtype(np.float64)
    return None


def _is_dense(kind: Any) -> bool:
    return types.is_fixed_size_list(kind) or _dtype(kind) is not None


def to_table(arrow: Any, schema: Mapping[str, Any], options: Options, faults: Faults) -> Table:
    """Converts an Arrow table to `schema`'s normalised types, even where a column is all null."""
    columns = {}
    for name, kind in schema.items():
        array, dtype = _joined(arrow.column(name)), _stored_dtypes().get(kind.id)
        is_plain = dtype is not None and len(array) and not array.null_count and array.type == kind
        if is_plain and options.fill_for((name,)) is not None:
            # This is the usual column. `to_numpy` would give up the GIL for each, and wait for it.
            data, start = array.buffers()[1], array.offset
            columns[name] = np.frombuffer(data, dtype, start + len(array))[start:]
        else:
            converter = _Converter(options, (name,), faults.add, whole=True)
            columns[name] = converter.convert(array, kind)
    return Table(columns, faults)


@functools.cache
def _stored_dtypes() -> dict[int, np.dtype[Any]]:
    """By the id of their Arrow type, the dtypes that Arrow stores as NumPy does."""
    dtypes = map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
    return {pa.from_numpy_dtype(dtype).id: dtype for dtype in dtypes}


def _joined(chunks: Any) -> Any:
    if chunks.num_chunks == 1:
        return chunks.chunk(0)
    if chunks.type in (pa.string(), pa.binary()):  # Their 32-bit offsets allow only 2 GiB.
        chunks = chunks.cast(pa.large_string() if chunks.type == pa.string() else pa.large_binary())
    return chunks.combine_chunks()


class _Converter:
    """Converts one Arrow column or nested field, and reports the nulls that it cannot fill."""

    def __init__(
        self,
        options: Options,
        path: tuple[str, ...],
        fault: Callable[[Ids, str], None],
        whole: bool = False,
    ) -> None:
        self._takes_types = whole and options.takes_types  # types= can't name nested fields.
        self._options, self._path, self._fault = options, path, fault
        self._fill, self._name = options.fill_for(path), ".".join(path)

    def convert(self, array: Any, kind: Any) -> Column:
        if isinstance(array.type, pa.BaseExtensionType):
            array = array.storage
        if types.is_run_end_encoded(array.type):
            array = pc.run_end_decode(array)
        if self._fill is None:
            # Arrow cannot pick rows from view types.
            return (
                array.cast(kind) if re.search(r"(string|binary)_view", str(array.type)) else array
            )
        if types.is_null(kind):
            by_fill = {str: pa.string(), bytes: pa.binary(), int: pa.int64(), bool: pa.bool_()}
            kind = by_fill.get(type(self._fill), pa.float64())
        if types.is_null(array.type):
            array = pa.nulls(len(array), kind)
        if kind in (pa.string(), pa.binary()):
            return self._text(array, kind == pa.string())
        if types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if types.is_struct(kind):
            children = dict(zip((field.name for field in array.type), array.flatten()))
            if children.keys() == {"bytes", "path"}:  # Hugging Face's files often have no path.
                children["path"] = children["path"].cast(pa.string()).fill_null("")
                kind = pa.struct([kind.field("bytes"), pa.field("path", pa.string())])
            return {
                field.name: _Converter(
                    self._options, (*self._path, field.name), self._fault
                ).convert(children[field.name], field.type)
                for field in kind
            }
        if types.is_list(kind):
            return self._list(array, kind)
        if types.is_fixed_size_list(kind):
            return self._fixed_list(array, kind)
        if (dtype := _dtype(kind)) is not None:
            return self._numbers(array, dtype)
        if array.null_count and self._fill is not NO_FILL:
            with contextlib.suppress(ValueError, TypeError, pa.ArrowException):
                array = array.fill_null([] if types.is_map(kind) else self._fill)
        if array.null_count:
            self._unfilled(self._nulls(array), "None")
        return array

    def _nulls(self, array: Any) -> Ids:
        return np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))

    def _unfilled(self, rows: Ids, example: str) -> None:
        fix = f"fill={{{self._name!r}: {example}}}, or name only those that you use in columns="
        self._fault(rows, f"column {self._name!r} is null. Give it a value, as in {fix}")

    def _misfilled(self, rows: Ids, example: str, dtype: np.dtype[Any]) -> None:
        name, fill = repr(self._name), self._fill
        fix = f"one that does, as in fill={{{name}: {example}}}"
        if dtype.kind in "iu" and isinstance(fill, float | np.floating):
            if self._takes_types:
                fix = f"types={{{name}: float}} as well, to read the column as floats"
            else:
                fix += f", or keep the nulls with fill={{{name}: None}} and replace them in a map"
        self._fault(
            rows, f"column {name} is null, and fill={fill!r} does not fit {dtype}. Give {fix}"
        )

    def _numbers(self, array: Any, dtype: np.dtype[Any]) -> Array:
        if types.is_decimal(array.type):  # Cast via text: Arrow's direct cast rounds twice.
            array = array.cast(pa.string()).cast(pa.float64())
        if not array.null_count:
            return np.asarray(array.to_numpy(zero_copy_only=False), dtype)
        nulls, values = self._nulls(array), np.zeros(len(array), dtype)
        valid = np.ones(len(array), bool)
        valid[nulls] = False
        values[valid] = array.drop_null().to_numpy(zero_copy_only=False)
        example = "'NaT'" if dtype.kind in "mM" else "0"
        if self._fill is NO_FILL:
            self._unfilled(nulls, example)
            return values
        try:
            fill = np.asarray(self._fill, dtype if dtype.kind in "mM" else None)
            values[nulls] = cast(fill, dtype, self._name)
        except (TypeError, ValueError):
            self._misfilled(nulls, example, dtype)
        return values

    def _text(self, array: Any, is_string: bool) -> Slices:
        """Converts text or bytes. Dictionary values are stored once, however many rows use them."""
        words = array.dictionary if types.is_dictionary(array.type) else array
        _, offsets, data = (words := words.cast(pa.large_binary())).buffers()
        bounds = np.frombuffer(offsets or bytes(8), np.int64)[words.offset :][: len(words) + 1]
        values = np.frombuffer(data or b"", np.uint8)
        starts, lengths = bounds[:-1], np.diff(bounds)
        if types.is_dictionary(array.type):
            chosen = array.indices.cast(pa.int64()).fill_null(len(words)).to_numpy()
            starts, lengths = np.append(starts, 0)[chosen], np.append(lengths, 0)[chosen]
        if array.null_count or words.null_count:
            nulls, fill = self._nulls(array), self._fill
            if fill is NO_FILL:
                self._unfilled(nulls, "''")
            starts, filler = starts.copy(), fill_bytes(fill)
            starts[nulls], lengths[nulls] = len(values), len(filler)
            values = np.append(values, np.frombuffer(filler, np.uint8)) if filler else values
        return Slices((values,), starts, lengths, "str" if is_string else "bytes")

    def _list(self, array: Any, kind: Any) -> Column:
        if array.null_count and self._fill is NO_FILL and not self._fills_within():
            self._unfilled(self._nulls(array), "0")
        lengths = array.value_lengths().fill_null(0).to_numpy().astype(np.int64)
        offsets = offsets_of(lengths)
        inner = self._within(lambda items: np.searchsorted(offsets, items, side="right") - 1)
        items = inner.convert(array.flatten(), kind.value_type)
        if isinstance(items, np.ndarray):
            return Slices((items,), offsets[:-1], lengths)
        if isinstance(items, Slices) and items.form == "array":
            assert items.lengths is not None
            # Collation would take a list of arrays for fields.
            items = Lists(items.flat, items.starts, items.lengths)
        return Lists(items, offsets[:-1], lengths)

    def _fixed_list(self, array: Any, kind: Any) -> Array:
        shape, size = list[int](), array.type.list_size
        while types.is_fixed_size_list(kind) and np.prod([*shape, kind.list_size]) <= size:
            if shape and types.is_fixed_size_list(array.type.value_type):
                break
            shape, kind = [*shape, kind.list_size], kind.value_type  # A tensor is stored flat.
        items = array.values.slice(array.offset * size, len(array) * size)
        if array.null_count:
            absent = array.is_null().to_numpy(zero_copy_only=False).repeat(size)
            items = items.take(pa.array(np.arange(len(items)), mask=absent))
        values: Array = self._within(lambda items: items // size).convert(items, kind)
        return values.reshape(len(array), *shape, *values.shape[1:])

    def _within(self, row_of: Callable[[Ids], Ids]) -> "_Converter":
        return _Converter(self._options, self._path, lambda at, why: self._fault(row_of(at), why))

    def _fills_within(self) -> bool:
        return any(str(name).startswith(f"{self._name}.") for name in self._options.named_fills)
