"""Tables that are in memory, or mapped there, as a source of rows."""

import sys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, offsets_of
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.dataset import Dataset
from feedline.datasets.source import Source
from feedline.formats.core.arrow_columns import in_words, normal, to_table
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import Options
from feedline.formats.core.table import Faults, Table, first_fault, pick
from feedline.io import limits
from feedline.plan.task import Rows


def table(obj: Any, columns: Sequence[str] | None = None, fill: Any = None) -> Dataset:
    """A dataset of dict samples, from a table that is already loaded.

    Each column keeps its own dtype, and samples are those that `read` gives for the same table in a
    Parquet file. Values are not copied where Arrow can share them, so leave the table unchanged.

    obj: a pandas or Polars frame, an Arrow table or a Hugging Face dataset.
    columns: use only these. A pandas index is a column if it has a name.
    fill: stands in for nulls, as in `read`. In a pandas frame NaN is null.
    """
    checks.needs("pyarrow", "fl.table")
    names: Any = columns
    options = Options(names, fill)
    if _is(obj, "datasets", "Dataset"):
        return Dataset(_from_hugging_face(obj, options))
    if _is(obj, "pandas", "DataFrame"):
        obj = _from_pandas(obj, options)
    elif _is(obj, "polars", "DataFrame"):
        obj = obj[options.chosen(obj.columns, "the table")].to_arrow()
    elif _is(obj, "datasets", "DatasetDict"):
        raise TypeError(f"fl.table takes one split, as in obj[name]. These are {', '.join(obj)}")
    elif not hasattr(obj, "__arrow_c_stream__") or not hasattr(obj, "schema"):
        raise TypeError(
            "fl.table takes a pandas or Polars frame, an Arrow table or a Hugging Face dataset, "
            f"not a {type(obj).__name__}. For arrays use fl.arrays, for files fl.read, and for "
            "an iterable fl.stream"
        )
    arrow = obj if isinstance(obj, pa.Table) else pa.table(obj)
    names = options.chosen(arrow.column_names, "the table")
    return Dataset(_TableRows(arrow.select(_distinct(arrow.column_names, names)), names, options))


def _is(obj: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the program does not use."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def _distinct(available: list[str], names: list[str]) -> list[str]:
    wanted, seen = set(names), set[str]()
    for name in available:
        if name in seen and name in wanted:
            raise ValueError(f"the table has two columns named {name!r}. Choose others, or rename")
        seen.add(name)
    return names


def _from_pandas(frame: Any, options: Options) -> Any:
    found = [(str(name), series) for name, series in frame.items()]
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    found += [(str(name), frame.index.get_level_values(name)) for name in levels]
    series, arrays = dict(found), {}
    for name in _distinct([name for name, _ in found], options.chosen(series, "the table")):
        try:
            arrays[name] = pa.array(series[name], from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(
                f"column {name!r} fits no single type ({error}). Convert it with astype, "
                "or leave it out with columns="
            ) from None
    return pa.table(arrays)


def _from_hugging_face(dataset: Any, options: Options) -> Source:
    shown = dataset.format
    if shown["type"] == "custom":
        raise ValueError(
            "the dataset has a transform, which fl.table would not run. Use fl.source(dataset), "
            "or pass dataset.with_format(None) and give the function to map"
        )
    names = options.chosen(dataset.column_names, "the table")
    if not (options.columns or shown["output_all_columns"]):
        names = shown["columns"]
    # `shuffle`, `select` and `filter` leave the table whole, and list the rows apart.
    order = dataset._indices and dataset._indices.column(0).to_numpy().astype(np.int64)
    if not len(dataset):
        raise ValueError("the table has no rows")
    return _TableRows(dataset.data, names, options, order)


class _TableRows(Source):
    """The rows of an Arrow table. Each process converts a record batch when it first needs it.

    `arrow` may be Hugging Face's wrapper, which is pickled as the paths of its mapped files.
    """

    def __init__(
        self,
        arrow: Any,
        names: list[str],
        options: Options,
        order: Ids | None = None,
    ) -> None:
        super().__init__(len(arrow if order is None else order))
        if not self._length:
            raise ValueError("the table has no rows")
        limits.require_few_columns(len(names), "the table")
        schema = arrow.schema
        self._types = {name: normal(schema.field(name).type) for name in names}
        self._arrow, self._options, self._order = arrow, options, order
        self._split: tuple[list[Any], Ids] | None = None
        self._converted: dict[int, Table] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_split": None, "_converted": {}}

    def _batches(self) -> tuple[list[Any], Ids]:
        """The record batches, and the row at which each begins."""
        if self._split is None:
            arrow = self._arrow if isinstance(self._arrow, pa.Table) else self._arrow.table
            batches = arrow.select(list(self._types)).to_batches()
            self._split = batches, offsets_of(np.array(list(map(len, batches)), np.int64))
        return self._split

    def _table(self, number: int) -> Table:
        if number not in self._converted:
            batch = pa.Table.from_batches([self._batches()[0][number]])
            self._converted[number] = to_table(
                batch, self._types, self._options, Faults(len(batch))
            )
        return self._converted[number]

    def take(self, rows: Rows) -> Columns:
        ids, firsts = rows.ids if self._order is None else self._order[rows.ids], self._batches()[1]
        numbers, which, places = _native.locate(firsts, ids)
        tables = list(map(self._table, numbers))
        if fault := first_fault(tables, which, places):
            raise ValueError(f"row {rows.ids[fault[0]]} of the table: {fault[1]}")
        return pick([each.columns for each in tables], which, places)

    def describe(self) -> str:
        columns = sorted(f"{name}: {in_words(kind)}" for name, kind in self._types.items())
        return f"table({{{', '.join(columns)}}})"

    def arguments(self) -> Any:
        total = 0
        for batch in self._batches()[0]:
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            total = zlib.crc32(sink.getvalue(), total)
        return total, self._options, self._order
