"""A stream's small records, turned into columns as soon as they are read.

Their objects then die on the thread that made them. Carrying each over to another core would
cost more than making it.
"""

import itertools
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, Record, Slices, interleave
from feedline.batch.structure import layout_of, leaves
from feedline.common.tensors import Ids, heap

_FEWEST_RECORDS = 16
_MOST_RECORD_BYTES = 1024  # Past this, the extra copy costs more than the objects.
_PYTHON_NUMBERS = (int, float, bool)


class _Stacked:
    """A block's records as columns. In the list of records, it stands in for each of them."""

    def __init__(self, first: Any, arrays: Any, ids: Ids, nbytes: int) -> None:
        self._first, self._arrays, self._ids, self.nbytes = first, arrays, ids, nbytes
        self._by_id = ids.argsort(kind="stable")

    def take(self, ids: Ids) -> Columns:
        rows = self._by_id[self._ids.searchsorted(ids, sorter=self._by_id)]
        return _columns(self._first, self._arrays, rows)


def _columns(first: Any, arrays: Any, rows: Ids) -> Columns:
    if layout := layout_of(first):
        fields = zip(layout.values(first), layout.values(arrays))
        return Record(layout, [_columns(*field, rows) for field in fields], len(rows))
    return Slices((arrays,), rows, None, "python" if type(first) in _PYTHON_NUMBERS else "array")


def _bytes_of(leaf: Any) -> int:
    """0 for a value that a column would not give back as it was."""
    if type(leaf) in _PYTHON_NUMBERS:
        return 8
    is_row = isinstance(leaf, np.generic) or (type(leaf) is np.ndarray and leaf.ndim > 0)
    return leaf.nbytes if is_row and leaf.dtype.kind in "biufc" else 0


def stacked(records: list[Any], ids: Ids) -> list[Any]:
    """The records as they are, unless all are small and alike."""
    if len(records) < _FEWEST_RECORDS:
        return records
    sizes = list(map(_bytes_of, leaves(records[0])))
    if not (sizes and all(sizes) and sum(sizes) <= _MOST_RECORD_BYTES):
        return records
    arrays = _native.stack_nested(records, heap, lambda dtype: b"")
    if arrays is None:
        return records
    return [_Stacked(records[0], arrays, ids, sum(sizes))] * len(records)


def columns_of(records: list[Any], ids: Ids) -> Columns:
    runs = list(itertools.pairwise(_native.runs_of_object(records, _Stacked)))
    parts = [
        records[a].take(ids[a:b]) if type(records[a]) is _Stacked else records[a:b] for a, b in runs
    ]
    if len(parts) < 2:
        return parts[0] if parts else records
    return interleave(parts, [np.arange(*run, dtype=np.int64) for run in runs], len(ids))
