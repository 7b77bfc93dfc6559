"""A stream's small records, turned into columns as soon as they are read.

Their objects then die on the thread that made them. Carrying each over to another core would
cost more than making it.
"""

from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, Record, Slices
from feedline.batch.structure import layout_of, leaves
from feedline.common.tensors import Ids, heap
from feedline.plan.records import Records, Values

_FEWEST_RECORDS = 16
_MOST_RECORD_BYTES = 1024  # Past this, the extra copy costs more than the objects.
_PYTHON_NUMBERS = (int, float, bool)


def stacked(records: Records) -> Records:
    """The records as they are, unless all are small and alike."""
    if len(records) < _FEWEST_RECORDS or not isinstance(samples := records.columns(), list):
        return records
    sizes = list(map(_bytes_of, leaves(samples[0])))
    if not (sizes and all(sizes) and sum(sizes) <= _MOST_RECORD_BYTES):
        return records
    if (arrays := _native.stack_nested(samples, heap, lambda dtype: b"")) is None:
        return records
    rows = np.arange(len(samples), dtype=np.int64)
    return Records.of(Values(_columns(samples[0], arrays, rows)), len(rows))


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
