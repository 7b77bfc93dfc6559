"""A stream under a `Budget`: its samples are sorted into batches, a window at a time."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.datasets.documents import column_of
from feedline.datasets.lengths import Measure
from feedline.datasets.node import Node
from feedline.plan.budget import Batches, Bounds
from feedline.plan.randomness import derive
from feedline.plan.records import Records, Values
from feedline.plan.stream_position import State
from feedline.plan.task import Cursor, Rows, StepTask
from feedline.streams import changes
from feedline.streams.blocks import Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.node import PartState, Producer, StreamNode
from feedline.streams.passes import open_made
from feedline.streams.plan import StreamPlan

_SORTED_ROWS = 1024  # Saved states depend on it.


class Budgeted(Producer):
    """Each record is a batch: the window's samples, its rows there, and the window's first number.

    Its state holds the position before the window's "samples", the number of the "first", and under
    "cuts" each of the bounds that the window has had, with how many of their batches were given.
    """

    name, window = "the Budget", 1

    def __init__(self, parent: StreamNode, measure: Measure, size: int | None) -> None:
        if measure.field is None:
            raise ValueError(
                "a stream's rows have no numbers to look lengths up by. Give the Budget the name "
                "of a field, or call cache() on the stream first"
            )
        super().__init__(parent)
        self.measure, self.size, inner = measure, size or _SORTED_ROWS, parent.producer
        self.epoch_size, self.most_lanes = inner.epoch_size, inner.most_lanes
        self.can_change, self._inner_window = inner.can_change, inner.window

    @property
    def staged_inputs(self) -> Sequence[Node]:
        return self.inputs

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return _Batcher(self, context, state)

    def outline(self) -> dict[str, Any]:
        return {"options": self.size, "input": changes.outline(self.inputs[0])}

    def migrate(self, context: Context, at: PartState, outline: State, until: float) -> PartState:
        return changes.migrate_input(self, context, at, outline, until, "samples")

    def describe(self) -> str:
        shown = f"{self.inputs[0].describe()} by {self._inner_window}"
        return f"{shown} in batches of {self.size} rows at a time"


class _Batcher(BlockIterator[Records]):
    """One pass."""

    def __init__(self, node: Budgeted, context: Context, state: State | None) -> None:
        super().__init__(state)
        own, self._node, self._context = state or {}, node, context
        self._samples = open_made(node.inputs[0], context, own.get("samples"))
        self.inputs, self._first = [self._samples], own.get("first", 0)
        self._size = own.get("held", node.size)
        cuts = [(Bounds(limit, most), done) for limit, most, done in own.get("cuts", ())]
        self.skipping(cuts.pop()[1] if cuts and cuts[-1][0] == node.measure.bounds else 0)
        self._earlier = [each for each in cuts if each[1]]

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        measure, context, first = self._node.measure, self._context, self._first
        count = min(self._size, self._samples.ready(self._size, wait))
        if not count or (count < self._size and not self._samples.has_ended):
            return self._samples.stalled()
        samples, _, after = self._samples.take(count)

        def name_row(row: int) -> str:
            return f"sample {first + row} of the pass"

        column = column_of(samples.records.columns(), measure.field)
        lengths = measure.counted(measure.of_column(column, name_row), name_row)
        left = np.arange(count, dtype=np.int64)
        for number, (bounds, done) in enumerate([*self._earlier, (measure.bounds, 0)]):
            key = derive(context.seed, "budget", context.cycle, first, number)
            batches = Batches.of(left, lengths[left], bounds, key if context.shuffle else None)
            left = batches.rows_of(slice(done, None))
        size = len(batches.sizes)
        made = [(samples.records, batches.rows_of(slice(n, n + 1)), first) for n in range(size)]
        cuts = [[*bounds, done] for bounds, done in (*self._earlier, (measure.bounds, 0))]
        self._first, self._earlier, self._size = first + count, [], self._node.size
        state = functools.partial(_after, after, first, count, cuts, size)
        return Block(Records.of(Values(made), size), size, state)

    def drop(self, rows: int) -> None:
        super().drop(rows)
        if not self._context.in_order:  # The next window is read as this one goes out.
            self._samples.ready(self._size, False)


def _after(
    after: Callable[[int], State], first: int, count: int, cuts: list[Any], size: int, rows: int
) -> State:
    if rows == size:
        return {"samples": after(count), "first": first + count}
    state = {"samples": after(0), "first": first, "cuts": [*cuts[:-1], [*cuts[-1][:2], rows]]}
    return state | {"until": changes.records_before(after(count)), "held": count}


class BudgetedPlan(StreamPlan):
    """Plans whole batches as if each were a row, and then puts their rows in."""

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        if (task := super().next(cursor, batches, wait)) is None:
            return None
        windows, rows, firsts = map(list, zip(*task.rows.records.columns()))
        if self._batching.last == "keep" and task.real < len(task):  # One row is enough as filler.
            rows[-1] = rows[-1][:1]
        records = Records.joined(list(map(Records.pick, windows, rows)))
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        ids, cuts = np.concatenate(rows) + np.repeat(firsts, sizes), offsets_of(sizes)
        made = Rows(ids, task.rows.epochs.repeat(sizes), ids, task.rows.seed, records)
        skipped = self._skipped(records, cuts)
        real = int(cuts[task.real])
        return dataclasses.replace(task, rows=made, cuts=cuts.tolist(), real=real, skipped=skipped)
