"""The transforms that pass rows through a function of the user's."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.collate import Collate
from feedline.batch.columns import Columns, DeferredColumn, Record, Slices, samples_of
from feedline.batch.structure import layout_of
from feedline.batch.transpose import transpose
from feedline.common import checks
from feedline.common.errors import unskippable
from feedline.common.tensors import Array, from_tensor, heap, is_tensor, to_tensor
from feedline.datasets.node import Node, Transform
from feedline.datasets.stored import array_column
from feedline.datasets.turns import RowTurns
from feedline.execute.context import current
from feedline.execute.watch import IDLE, SAMPLE
from feedline.plan.randomness import derive, generators
from feedline.plan.task import Rows


def apply(
    label: str,
    function: Callable[..., Any],
    parent: Node,
    rows: Rows,
    *more: Iterable[Any],
    shown: object = None,
) -> Iterator[Any]:
    """Calls the function for each row, lazily, so that a large sample is freed before the next."""
    state, left = current.state, iter(rows.ids.tolist())
    marker, outer = state.marker, state.turn
    turns = RowTurns(outer, rows, parent, left)
    for row, marker[SAMPLE] in zip(zip(samples_of(parent.take(rows)), *more), left):
        state.turn = turns
        try:
            result = function(*row)
        except Exception as error:
            name, sample = checks.name_of(shown or function), parent.name_row(rows, turns.row)
            raise checks.blame(error, f"by {label}({name}) on {sample}")
        finally:
            state.turn = outer
        yield result
    marker[SAMPLE] = IDLE


class Map(Transform):
    """`map(fn)`."""

    name, user_code = "map", True

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = checks.function("fn", function)

    def apply(self, parent: Node, rows: Rows) -> Columns:
        return apply("map", self.function, parent, rows)


class RandomMap(Map):
    """`random_map(fn)`. Its stage, the count of those before it, keeps their draws apart."""

    name = varies = "random_map"

    def __init__(self, function: Callable[..., Any], parent: Node) -> None:
        super().__init__(function)
        self.stage = sum(isinstance(each, RandomMap) for each in parent.transforms())

    def apply(self, parent: Node, rows: Rows) -> Columns:
        key = derive(rows.draw_seed, "random_map", self.stage)
        rngs = generators(key, rows.epochs, rows.positions)
        return apply("random_map", self.function, parent, rows, rngs)


class BatchedMap(Map):
    """`map(fn, batched=True)`."""

    def apply(self, parent: Node, rows: Rows) -> Columns:
        label = f"map({checks.name_of(self.function)}, batched=True)"
        result = _on_columns(label, self.function, parent, rows, parent.take(rows))
        return _from_user(result, len(rows.ids), f"the result of {label}")


def _on_columns(
    label: str, function: Callable[[Any], Any], parent: Node, rows: Rows, columns: Columns
) -> Any:
    given = _for_user(columns, True)
    try:
        with RowTurns(current.state.turn, rows, parent, None):
            return function(given)
    except Exception as error:
        raise checks.blame(error, f"by {label} on samples {checks.brief(rows.ids.tolist())}")


def mask_of(pred: Callable[[Any], Any], parent: Node, rows: Rows, columns: Columns) -> Array:
    """Which of the rows a batched filter keeps. `columns` are the parent's for those rows."""
    label = f"filter({checks.name_of(pred)}, batched=True)"
    result = _on_columns(label, pred, parent, rows, columns)
    mask = np.asarray(result)
    if mask.dtype != bool or mask.shape != rows.ids.shape:
        raise unskippable(
            TypeError(
                f"{label} returned {checks.brief(result)} for {len(rows.ids)} rows. "
                "It must return True or False for each row"
            )
        )
    return mask


def map_of(function: Callable[..., Any], batched: Any) -> Map:
    return (BatchedMap if checks.flag("batched", batched) else Map)(function)


def _for_user(columns: Columns, whole_samples: bool) -> Any:
    """Columns as a batched function sees them: arrays where rows are alike, else lists."""
    if isinstance(columns, Record):
        return columns.layout.build([_for_user(field, False) for field in columns.fields])
    if isinstance(columns, DeferredColumn):
        return columns.draw(heap)
    if isinstance(columns, Slices):
        lengths, form = columns.lengths, columns.form
        is_regular = columns.is_regular and lengths is not None and not np.ptp(lengths)
        if is_regular and form in ("array", "tensor"):
            whole = columns.joined()
            whole = whole.reshape(len(columns), len(whole) // len(columns), *whole.shape[1:])
        elif lengths is not None or (form == "python" and columns.arrays[0].ndim > 1):
            return columns.values()
        else:
            whole = columns.joined()
        return to_tensor(whole) if form == "tensor" else whole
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
