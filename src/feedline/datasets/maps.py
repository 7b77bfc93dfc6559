"""Datasets that pass another's rows through a function of the user's."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.collate import Collate
from feedline.batch.columns import Columns, DeferredColumn, Record, Slices, offsets_of, samples_of
from feedline.batch.structure import layout_of
from feedline.batch.transpose import transpose
from feedline.common import checks
from feedline.common.tensors import from_tensor, heap, is_tensor, to_tensor
from feedline.datasets.base import RowByRow, Source
from feedline.datasets.indexing import Selected
from feedline.datasets.scan import scan
from feedline.datasets.stored import array_column, is_array_like
from feedline.execute.context import current
from feedline.execute.watch import IDLE, SAMPLE
from feedline.plan.blocks import Blocks
from feedline.plan.randomness import derive, digest, generators
from feedline.plan.task import Rows


def apply(
    label: str,
    function: Callable[..., Any],
    source: Source,
    rows: Rows,
    *more: Iterable[Any],
    shown: object = None,
) -> Iterator[Any]:
    """Calls the function for each row, lazily, so that a large sample is freed before the next."""
    marker, ids = current.marker, rows.ids.tolist()
    for index, row in enumerate(zip(samples_of(source.take(rows)), *more)):
        try:
            marker[SAMPLE] = ids[index]
            result = function(*row)
        except Exception as error:
            name = checks.name_of(shown or function)
            raise checks.blame(error, f"by {label}({name}) on {source.name_row(rows, index)}")
        yield result
    marker[SAMPLE] = IDLE


class Map(RowByRow):
    user_code = True

    def __init__(self, parent: Source, function: Callable[..., Any]) -> None:
        super().__init__(parent)
        self.function = function

    def take(self, rows: Rows) -> Columns:
        return apply("map", self.function, self.inputs[0], rows)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.map"


class RandomMap(Map):
    varies = "random_map"

    def __init__(self, parent: Source, function: Callable[..., Any]) -> None:
        super().__init__(parent, function)
        self.stage = sum(isinstance(node, RandomMap) for node in parent.walk())

    def take(self, rows: Rows) -> Columns:
        rngs = generators(derive(rows.seed, "random_map", self.stage), rows.epochs, rows.positions)
        return apply("random_map", self.function, self.inputs[0], rows, rngs)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.random_map"


class BatchedMap(Map):
    def take(self, rows: Rows) -> Columns:
        columns = _for_user(self.inputs[0].take(rows), True)
        label = f"map({checks.name_of(self.function)}, batched=True)"
        try:
            result = self.function(columns)
        except Exception as error:
            raise checks.blame(error, f"by {label} on samples {checks.brief(rows.ids.tolist())}")
        return _from_user(result, len(rows.ids), f"the result of {label}")


def _for_user(columns: Columns, whole_samples: bool) -> Any:
    """Columns as a batched function sees them: arrays where rows are alike, else lists."""
    if isinstance(columns, Record):
        return columns.layout.build([_for_user(field, False) for field in columns.fields])
    if isinstance(columns, DeferredColumn):
        return columns.draw(heap)
    if isinstance(columns, Slices):
        holds_lists = columns.form == "python" and columns.arrays[0].ndim > 1
        if columns.lengths is not None or holds_lists:
            return columns.values()
        return to_tensor(columns.joined()) if columns.form == "tensor" else columns.joined()
    values = list(columns)
    if record := transpose(values, "the samples", whole_samples):
        return _for_user(record, False)
    if all(map(is_tensor, values)):
        stacked = _native.stack(list(map(from_tensor, values)), heap)
        return values if stacked is None else to_tensor(stacked)
    stacked = _native.stack(values, heap)
    if stacked is None and all(isinstance(value, int | float | np.number) for value in values):
        return Collate()(values)
    return values if stacked is None else stacked


def _from_user(result: Any, count: int, name: str) -> Columns:
    if layout := layout_of(result):
        fields = zip(layout.keys, layout.values(result))
        return Record(layout, [_from_user(v, count, f"{k!r} in {name}") for k, v in fields], count)
    column = result if isinstance(result, list) else array_column(result, name)
    if len(column) != count:
        raise ValueError(
            f"{name} has {len(column)} rows, but it was given {count}. A batched map returns "
            "columns of the same length; to change the count, use filter or flat_map"
        )
    if isinstance(column, list):
        return column
    return column.take(Rows.by_hand(np.arange(count, dtype=np.int64)))


def filtered(parent: Source, predicate: Callable[[Any], Any]) -> Source:
    kept = scan(parent, "filter", lambda sample: bool(predicate(sample)), predicate)
    return Selected(parent, np.flatnonzero(np.fromiter(kept, bool)).astype(np.int64))


class FlatMap(Source):
    """Keeps only how many rows each sample makes, and calls the function again to read one."""

    user_code = True

    def __init__(self, parent: Source, function: Callable[[Any], Any]) -> None:
        self.function = function
        counts = scan(parent, "flat_map", lambda sample: len(self._expand(sample)), function)
        self.firsts = offsets_of(np.fromiter(counts, np.int64))
        super().__init__(int(self.firsts[-1]), parent)

    def take(self, rows: Rows) -> Columns:
        parents = np.searchsorted(self.firsts, rows.ids, side="right") - 1
        ids, first_rows, slots = np.unique(parents, return_index=True, return_inverse=True)
        needed = rows.pick(first_rows).at(ids)
        made = list(apply("flat_map", self._expand, self.inputs[0], needed, shown=self.function))
        for index, items in zip(ids.tolist(), made):
            counted = self.firsts[index + 1] - self.firsts[index]
            if len(items) != counted:
                raise RuntimeError(
                    f"flat_map({checks.name_of(self.function)}) made {counted} rows of sample "
                    f"{index} at first, and now {len(items)}. It must give the same every time"
                )
        within = rows.ids - self.firsts[parents]
        return (made[slot][k] for slot, k in zip(slots.tolist(), within.tolist()))

    def blocks(self) -> Blocks | None:
        blocks = super().blocks()
        return blocks and blocks._replace(firsts=self.firsts[blocks.firsts])

    def locate(self, row: Rows) -> str | None:
        return super().locate(row.at(np.searchsorted(self.firsts, row.ids, side="right") - 1))

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.flat_map({digest(self.firsts)})"

    def _expand(self, sample: Any) -> list[Any]:
        return expanded(self.function(sample))


def expanded(result: Any) -> list[Any]:
    if isinstance(result, str | bytes | Mapping) or not (
        isinstance(result, Iterable) or is_array_like(result)
    ):
        raise TypeError(
            f"flat_map's function must return or yield samples, not {checks.brief(result)}"
        )
    return list(result)
