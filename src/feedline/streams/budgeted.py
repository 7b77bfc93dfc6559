"""A stream under a `Budget`: its samples are sorted into batches, a window at a time."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Ids
from feedline.datasets.documents import field_of
from feedline.datasets.lengths import Measure
from feedline.plan.budget import Batches, Bounds
from feedline.plan.randomness import derive
from feedline.plan.task import Cursor, Rows, StepTask
from feedline.streams.iterator import SampleIterator
from feedline.streams.node import PassOptions, Producer, StreamNode
from feedline.streams.plan import StreamPlan

_SORTED_ROWS = 1024  # Saved states depend on it.


class Budgeted(Producer):
    """Each record is a batch: its samples, and their numbers in the pass."""

    name, window = "the Budget", 1

    def __init__(self, parent: StreamNode, measure: Measure, size: int | None) -> None:
        if measure.field is None:
            raise ValueError(
                "a stream's rows have no numbers to look lengths up by. Give the Budget the name "
                "of a field, or call cache() on the stream first"
            )
        super().__init__(parent)
        self.measure, self.size = measure, size or _SORTED_ROWS
        self.epoch_size, self.most_ranks = parent.producer.epoch_size, parent.producer.most_ranks

    def open(self, options: PassOptions) -> "_Batcher":
        return _Batcher(self, options)

    def describe(self) -> str:
        parent = self.inputs[0]
        assert isinstance(parent, StreamNode)
        shown = f"{parent.describe()} by {parent.producer.window}"
        return f"{shown} in batches of {self.size} rows at a time"


class _Batcher:
    """One pass. Its state holds no samples, but the position of the window's first."""

    def __init__(self, node: Budgeted, options: PassOptions) -> None:
        self._node, self._options, self._bounds = node, options, node.measure.bounds
        self._samples = SampleIterator(node.inputs[0], options)
        self._begin(0, [], 0)

    def _begin(self, first: int, earlier: list[tuple[Bounds, int]], given: int) -> None:
        self._start, self._first = self._samples.position, first
        self._earlier, self._given = earlier, given
        """Each earlier bounds in this window, and how many of their batches were given."""
        self._held: list[Any] = []
        self._batches: Batches | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[list[Any], Ids]:
        batches = self._batches = self._batches or self._read()
        if self._given >= len(batches.sizes):
            raise RuntimeError("the stream now ends before the saved position")
        rows = batches.rows_of(slice(self._given, self._given + 1))
        record = [self._held[row] for row in rows.tolist()], self._first + rows
        self._given += 1
        if self._given == len(batches.sizes):
            self._begin(self._first + len(self._held), [], 0)
        return record

    def _read(self) -> Batches:
        measure, options = self._node.measure, self._options
        self._held = list(itertools.islice(self._samples, self._node.size))
        if not (self._held or self._given or self._earlier):
            raise StopIteration

        def name_row(row: int) -> str:
            return f"sample {self._first + row} of the pass"

        column = [field_of(sample, measure.field) for sample in self._held]
        lengths = measure.counted(measure.of_column(column, name_row), name_row)
        rows = np.arange(len(lengths), dtype=np.int64)
        for number, (bounds, done) in enumerate([*self._earlier, (self._bounds, 0)]):
            key = derive(options.seed, "budget", options.cycle, self._first, number)
            batches = Batches.of(rows, lengths[rows], bounds, key if options.shuffle else None)
            rows = batches.rows_of(slice(done, None))
        return batches

    def state_dict(self) -> dict[str, Any]:
        cuts = [[*bounds, done] for bounds, done in (*self._earlier, (self._bounds, self._given))]
        return {"samples": self._samples.saved(self._start), "first": self._first, "cuts": cuts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._samples.load_state_dict(state["samples"])
        cuts = [(Bounds(limit, most), done) for limit, most, done in state.get("cuts", ())]
        given = cuts.pop()[1] if cuts and cuts[-1][0] == self._bounds else 0
        self._begin(state.get("first", 0), [each for each in cuts if each[1]], given)


class BudgetedPlan(StreamPlan):
    """Plans whole batches as if each were a row, and then puts their rows in."""

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        if (task := super().next(cursor, batches, wait)) is None:
            return None
        samples, numbers = map(list, zip(*task.rows.records or ()))
        if self._batching.last == "keep" and task.real < len(task):  # One row is enough as filler.
            samples[-1], numbers[-1] = samples[-1][:1], numbers[-1][:1]
        sizes = np.fromiter(map(len, samples), np.int64, len(samples))
        ids, cuts = np.concatenate(numbers), offsets_of(sizes)
        records = list(itertools.chain.from_iterable(samples))
        rows = Rows(ids, task.rows.epochs.repeat(sizes), ids, task.rows.seed, records)
        return dataclasses.replace(task, rows=rows, cuts=cuts.tolist(), real=int(cuts[task.real]))
