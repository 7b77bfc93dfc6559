"""One field of every row, as an array."""

import functools
from typing import Any

import numpy as np

from feedline.batch.casting import common_dtype
from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.batch.field import root_rule
from feedline.batch.structure import layout_of
from feedline.batch.values import as_array
from feedline.common import checks
from feedline.common.tensors import Array
from feedline.datasets.documents import column_of, field_of
from feedline.datasets.scan import scan
from feedline.datasets.source import Source
from feedline.plan.task import Rows

_RULE = root_rule({}, None)


def whole_column(source: Source, name: Any) -> Array:
    if name is None or isinstance(name, list | slice):
        raise TypeError(f"column takes the name of one field, not {checks.brief(name)}")
    extract = functools.partial(_piece, name)
    pieces = list(scan(source.narrowed(name), "column", extract, is_located=True))
    if not pieces:
        return np.empty(0)
    if len({(piece.shape[1:], piece.dtype.hasobject) for piece in pieces}) > 1:
        return _objects([value for piece in pieces for value in piece])
    return np.concatenate(pieces, dtype=common_dtype(pieces, f"column {name!r}"))


def _piece(name: Any, rows: Rows, columns: Columns) -> Array:
    if isinstance(columns, Record):
        values = column_of(columns, name)
    else:
        values = [_field(sample, name) for sample in samples_of(columns)]
    if isinstance(values, Slices):
        if values.lengths is None:
            return values.joined()
        values = values.values()
    maybe = [as_array(value, _RULE) for value in values]
    arrays = [array for array in maybe if array is not None]
    if len(arrays) < len(values):
        return _objects(values)
    if len({array.shape for array in arrays}) > 1:
        return _objects(arrays)
    return np.array(arrays, common_dtype(arrays, f"column {name!r}"))


def _field(sample: Any, name: Any) -> Any:
    if isinstance(sample, list) and isinstance(name, int):
        sample = tuple(sample)
    if layout_of(sample) is None:
        raise ValueError(
            f"there is no field {name!r}, as the samples have none: one is {checks.brief(sample)}"
        )
    return field_of(sample, name)


def _objects(values: list[Any]) -> Array:
    return np.fromiter(values, object, len(values))
