"""Recognises the tables and columns of pandas, Polars and Arrow, without importing those."""

from typing import Any

import numpy as np

from feedline.common.tensors import Array

_LIBRARIES = ("pandas", "polars", "pyarrow")
_TABLES = ("DataFrame", "LazyFrame", "Table", "RecordBatch")


def _class_names(value: object) -> list[str]:
    """Those of the value's class and its bases that come from one of the libraries."""
    kinds = type(value).__mro__
    return [kind.__name__ for kind in kinds if kind.__module__.partition(".")[0] in _LIBRARIES]


def is_table(value: object) -> bool:
    return any(name in _TABLES for name in _class_names(value))


def require_exact(value: Any, array: Array, where: object) -> None:
    """Refuses integers that were rounded when `value` became `array`.

    These libraries turn integers into floats where they stand beside floats or nulls.
    """
    if array.dtype.kind not in "fc" or isinstance(value, float | np.generic | np.ndarray):
        return
    if not (array.size and array.ndim and _class_names(value)):
        return
    large = (np.abs(array) >= np.float64(2**53)).reshape(len(array), -1).any(axis=0)
    for number in np.flatnonzero(large).tolist():
        column = _column_at(value, number) if is_table(value) else value
        listed = getattr(column, "to_pylist", None) or getattr(column, "to_list", None)
        for exact in listed() if listed else column:
            if isinstance(exact, int | np.integer) and float(exact) != int(exact):
                raise ValueError(
                    f"{where}: the integer {exact} would be rounded to a float, as it stands "
                    "beside floats or nulls. Use fl.table(data), with fill= for nulls"
                )


def _column_at(table: Any, number: int) -> Any:
    if hasattr(table, "iloc"):
        return table.iloc[:, number]
    return table.to_series(number) if hasattr(table, "to_series") else table.column(number)
