"""Turns what the JSON and CSV kernels give into columns.

A kind is None (only nulls), "bool", "int", "wide" (an integer that no float holds), "float",
"string", a dict of kinds, ["list", kind], or ["odd", why] for values that fit no single type.
"""

from typing import Any, TypeAlias

import numpy as np

from feedline.batch.columns import Slices
from feedline.common.tensors import Ids
from feedline.formats.core.arrow_columns import to_table
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import Options
from feedline.formats.core.table import Column, Faults, Lists

Parsed: TypeAlias = tuple[Any, Ids | None, Any, Any]
"""(kind, places, values, inner) for the values that are not null.

`places` has the row of each, or is None if no row is null. For text and lists `values` holds
offsets into `inner`, which is the bytes or the `Parsed` items. An object's `inner` is a dict.
"""
NULLS: Parsed = (None, None, None, None)
TYPES = {"bool": "bool", "int": "int64", "wide": "int64", "float": "float64", "string": "string"}


def arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pa.struct({key: arrow_type(inner) for key, inner in kind.items()})
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[1]))
    return pa.null() if kind is None else pa.type_for_alias(TYPES[kind])


def to_column(name: str, parsed: Parsed, kind: Any, options: Options, faults: Faults) -> Column:
    """The values as a column of `kind`, which may be wider than their own.

    Nulls go through Arrow, to be treated as those of every other format are.
    """
    fills = options.named_fills.items()
    keeps_nulls = any(fill is None and str(path).startswith(name) for path, fill in fills)
    if not keeps_nulls and (column := _without_nulls(parsed, kind)) is not None:
        return column
    return from_arrow(name, _to_arrow(parsed, kind, faults.count), kind, options, faults)


def from_arrow(name: str, array: Any, kind: Any, options: Options, faults: Faults) -> Column:
    table = to_table(pa.table({name: array}), {name: arrow_type(kind)}, options, faults)
    return table.columns[name]


def _without_nulls(parsed: Parsed, kind: Any) -> Column | None:
    """The column, or None if it holds a null at any depth."""
    own, places, values, inner = parsed
    if own is None or places is not None:
        return None
    if isinstance(kind, dict):
        members = {key: _without_nulls(inner.get(key, NULLS), each) for key, each in kind.items()}
        return None if any(each is None for each in members.values()) else members
    if isinstance(kind, list):
        items = _without_nulls(inner, kind[1])
        if isinstance(items, np.ndarray):
            return Slices.from_offsets(items, values)
        if isinstance(items, Slices) and items.form == "array":
            items = Lists(items.flat, items.starts, np.diff(inner[2]))
        return None if items is None else Lists(items, values[:-1], np.diff(values))
    if kind == "string":
        return Slices.from_offsets(inner, values, "str")
    return values.astype(TYPES[kind], copy=False)


def _to_arrow(parsed: Parsed, kind: Any, rows: int) -> Any:
    own, places, values, inner = parsed
    if own is None:
        return pa.nulls(rows, arrow_type(kind))
    count = rows if places is None else len(places)
    if isinstance(kind, dict):
        members = [_to_arrow(inner.get(key, NULLS), each, count) for key, each in kind.items()]
        struct = pa.struct([(key, member.type) for key, member in zip(kind, members)])
        array = pa.Array.from_buffers(struct, count, [None], children=members)
    elif isinstance(kind, list):
        items = _to_arrow(inner, kind[1], int(values[-1]))
        array = pa.ListArray.from_arrays(values.astype(np.int32), items)
    elif kind == "string":
        buffers = [None, pa.py_buffer(values), pa.py_buffer(inner)]
        array = pa.Array.from_buffers(pa.large_string(), count, buffers)
    else:
        array = pa.array(values.astype(TYPES[kind], copy=False))
    if places is None:
        return array
    numbers = np.full(rows, -1)
    numbers[places] = np.arange(count)
    return array.take(pa.array(numbers, mask=numbers < 0))
