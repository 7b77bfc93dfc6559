"""One task to its batches. This is the only thing that executors run."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from feedline import checks
from feedline.batch.collate import Collate, collate_columns
from feedline.batch.columns import is_packed, samples_of
from feedline.batch.structure import with_fields
from feedline.datasets.base import Source
from feedline.execute.context import WorkerInfo, current
from feedline.execute.machine import one_math_thread
from feedline.execute.protocol import Outcome, Place
from feedline.plan.randomness import BorrowedGenerators, derive, generator
from feedline.plan.task import Task
from feedline.tensors import Array

# A task should outweigh its planning and hand-off, yet keep latency and cache use low.
_IDEAL_SECONDS = {"inline": 0.002, "thread": 0.002, "process": 0.008}
_IDEAL_BYTES = 2 * 2**20
_ROW_OVERHEAD_BYTES = 128
# A task this many times its ideal size stops early, because the rows have become costlier.
_OVERLOAD = 16


@dataclasses.dataclass
class Step:
    data: Any
    source: Source
    shard: tuple[int, int]
    collate: Callable[[list[Any]], Any]
    valid: str | None
    batch_map: Callable[..., Any] | None
    worker_init: Callable[..., Any] | None

    @property
    def user_code(self) -> bool:
        return (
            type(self.collate) is not Collate
            or self.batch_map is not None
            or self.worker_init is not None
            or any(node.user_code for node in self.source.walk())
        )

    def __call__(self, place: Place) -> Callable[[Task], Outcome]:
        return _Runner(self, place).run


class _Runner:
    """A step in one place."""

    def __init__(self, step: Step, place: Place) -> None:
        self._step, self._place = step, place
        self._user_code = step.user_code
        self._rule = step.collate._rule if type(step.collate) is Collate else None
        self._info = WorkerInfo(place.id, place.workers, place.executor, *step.shard, step.data)
        self._needs_init = step.worker_init is not None

    def run(self, task: Task) -> Outcome:
        if not self._user_code:
            # After any failure, going batch by batch finds the step that it belongs to.
            with contextlib.suppress(Exception):
                if outcome := self._all_at_once(task):
                    return outcome
            return self._one_by_one(task, None)
        outer, current.info = current.info, self._info
        try:
            if self._place.executor == "thread":  # Threads share the generators and libraries.
                return self._one_by_one(task, None)
            with one_math_thread(), BorrowedGenerators() as borrowed:
                outcome = self._one_by_one(task, borrowed)
            return self.run(task) if borrowed.missed_torch() else outcome
        finally:
            current.info = outer

    def _all_at_once(self, task: Task) -> Outcome | None:
        columns = self._step.source.take(task.rows)
        if self._rule is None or not is_packed(columns):
            return None
        size = len(task.rows.ids) * _ROW_OVERHEAD_BYTES

        def metered(wanted: int) -> Array:
            nonlocal size
            size += wanted
            if size > _OVERLOAD * _IDEAL_BYTES and len(task) > 1:
                raise MemoryError
            return self._place.alloc(wanted)

        batches = collate_columns(columns, task.cuts, self._rule, metered)
        if self._step.valid:
            batches = [self._marked(batch, task, index) for index, batch in enumerate(batches)]
        return Outcome(batches, None, size / _IDEAL_BYTES)

    def _one_by_one(self, task: Task, borrowed: BorrowedGenerators | None) -> Outcome:
        outcome, began = Outcome([], None, 0.0), time.perf_counter()
        ideal = _IDEAL_SECONDS[self._place.executor]
        for index in range(len(task)):
            epoch, position, step = task.cursor(index)
            key = derive(task.rows.seed, "batch", epoch, position, self._info.rank)
            try:
                if self._needs_init:
                    self._initialise()
                if borrowed:
                    borrowed.seed(key)
                outcome.batches.append(self._batch(task, index, key))
            except Exception as error:
                ids = checks.brief(task.batch_rows(index).ids.tolist())
                outcome.error = checks.blame(error, f"in epoch {epoch}, step {step}, of ids {ids}")
                break
            outcome.load = (time.perf_counter() - began) / ideal
            if outcome.load > _OVERLOAD:
                break
        return outcome

    def _initialise(self) -> None:
        assert self._step.worker_init is not None
        self._step.worker_init(self._place.id)
        self._needs_init = False

    def _batch(self, task: Task, index: int, key: int) -> Any:
        step, rows = self._step, task.batch_rows(index)
        columns = step.source.take(rows)
        if self._rule is None:
            batch = step.collate(list(samples_of(columns)))
        else:
            (batch,) = collate_columns(columns, (0, len(rows.ids)), self._rule, self._place.alloc)
        if step.valid:
            batch = self._marked(batch, task, index)
        if step.batch_map is not None:
            batch = step.batch_map(batch, generator(key))
            if batch is None:
                raise TypeError("batch_map returned None; it must return the batch")
        return batch

    def _marked(self, batch: Any, task: Task, index: int) -> Any:
        assert self._step.valid is not None
        return with_fields(batch, {self._step.valid: task.valid(index)})
