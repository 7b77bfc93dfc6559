"""The engine: it keeps a plan's next steps in the ordered queue, and gives their batches."""

import atexit
import contextlib
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.datasets.node import Node
from feedline.deliver.transfer import Delivery
from feedline.engine.stats import Tally
from feedline.engine.step import Step, StepOptions
from feedline.execute.context import UserCode
from feedline.execute.options import ExecutorOptions
from feedline.execute.protocol import Outcome, Unsendable
from feedline.execute.queue import OrderedQueue
from feedline.execute.tuning import Tuner
from feedline.plan.protocol import Ahead, EpochPlan, Plan
from feedline.plan.task import Cursor, StepTask
from feedline.streams.node import StreamNode


class EngineOptions(NamedTuple):
    """All that an engine is built from, besides the data."""

    step: StepOptions
    code: UserCode
    executor: ExecutorOptions
    delivery: Delivery


def build_engine(node: Node, options: EngineOptions) -> "LoaderEngine":
    """The one way to build an engine, for `Loader` and for the adapters."""
    if isinstance(node, StreamNode):
        # Collation copies a stream's records, but a function of the user's might change them.
        step = options.step
        is_function = step.collate is not None and (step.ready_batches or not step.collator)
        node = (node.for_user_code() if is_function else node).for_workers()
    return LoaderEngine(Step(node, options.code, options.step), options)


class LoaderEngine:
    """It holds no position of its own, so whatever it has prefetched can be thrown away."""

    def __init__(self, step: Step, options: EngineOptions) -> None:
        self.step, self.options, self.delivery = step, options, options.delivery
        self.executor = Tuner(step, options.executor, step.user_code, step.cost)
        self.tally = Tally([self.executor])
        self._queue = OrderedQueue[StepTask](self.executor)
        self._prefetch = options.executor.prefetch
        self._collation = "decode and collate" if step.node.traits.decodes else "collate"
        self._process = os.getpid()
        close_at_exit(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # For loaders dropped unclosed. weakref.finalize would keep one in a cycle alive.
        if not is_finalizing():
            self.close()

    def start(self) -> None:
        if self._process != os.getpid():  # This is a forked child, and needs workers of its own.
            self.close()
        self.executor.start()

    def take(self, plan: Plan, cursor: Cursor) -> tuple[StepTask, list[Any]] | None:
        """Batches from the cursor on, and the task that they begin. None after the plan's last."""
        queue, executor, stages = self._queue, self.executor, self.tally.stages
        self.start()
        if queue and queue[0].start != cursor:
            queue.cancel()
        began, read_before = time.perf_counter(), stages["stream"]
        plan.release(cursor)
        try:
            if not queue:
                if (first := plan.next(cursor, self._task_size(), True)) is None:
                    return None
                queue.submit(first)
            if executor.workers:
                self._fill(plan)
            reading = stages["stream"] - read_before
            stages["plan"] += time.perf_counter() - began - reading
            task, outcome = queue.take()
            if executor.is_measuring and outcome.results:
                waited = time.perf_counter() - began - reading
                executor.observe(outcome, waited, reading, plan.rough_length(cursor) or math.inf)
        except BaseException:
            self.close()  # A dead worker or a Ctrl-C may have left a message half sent.
            raise
        self._note(task, outcome)
        if outcome.error is not None:
            raise outcome.error
        return task, outcome.results

    def walker(self, plan: EpochPlan, kept_steps: int = 0) -> Ahead:
        """The plan's `ahead`. No batch is made, but a stream's filters run on the executor.

        Past `kept_steps`, the stream's records are let go on the way.
        """

        def ahead(cursor: Cursor, steps: int) -> tuple[Cursor, int]:
            nonlocal kept_steps
            if kept_steps <= 0:
                plan.release(cursor)
            with self._closed_if_interrupted():
                cursor, steps = plan.ahead(cursor, steps)
            kept_steps -= steps
            return cursor, steps

        return ahead if plan.first.stream else plan.ahead

    def make_one(self, plan: Plan, cursor: Cursor) -> tuple[StepTask, Any]:
        """The batch at the cursor. What is prefetched stays."""
        queue = OrderedQueue[StepTask](self.executor)
        with self._closed_if_interrupted():
            task = plan.next(cursor, 1, True)
            assert task is not None
            queue.submit(task)
            task, outcome = queue.take()
        self._note(task, outcome)
        if outcome.error is not None:
            raise outcome.error
        return task, outcome.results[0]

    @contextlib.contextmanager
    def _closed_if_interrupted(self) -> Iterator[None]:
        self.start()
        try:
            yield
        except BaseException:
            self.close()
            raise

    def upcoming(self, most: int) -> list[Any]:
        """The first batches that `take` would give from now on, as far as they are made."""
        batches: list[Any] = []
        try:
            for index in range(len(self._queue) if self._process == os.getpid() else 0):
                if len(batches) >= most or not (outcome := self._queue.peek(index)):
                    break
                batches += outcome.results
                if len(outcome.results) < len(self._queue[index]):
                    break
        except Exception:  # A dead worker is reported at the step that it failed to make.
            pass
        except BaseException:
            self.close()
            raise
        return batches[:most]

    def take_up_changes(self, holds_batches: bool) -> bool:
        """Whether the user has changed the job. Batches that were made ahead are then thrown away.

        holds_batches: whether the caller has some too, or is about to keep some.
        """
        is_held = holds_batches or bool(self._queue)
        # All are asked. The maps ahead of a stream's join always run ahead.
        found = [e.take_up_changes(is_held or e is not self.executor) for e in self.tally.executors]
        if any(found):
            self.discard()
        return any(found)

    def discard(self) -> None:
        """Throws the prefetched batches away."""
        self._queue.cancel()

    def close(self) -> None:
        """Stops the workers. The next `take` starts new ones."""
        self._queue.cancel()
        self.executor.close()
        self.delivery.close()
        if self.step.node.traits.reads_ahead:
            for node in self.step.node.walk(across_joins=False):
                node.stop_reading_ahead()
        self._process = os.getpid()

    def _task_size(self) -> int:
        size, workers = self._queue.task_size, self.executor.workers
        if self._prefetch is None:
            return size
        return max(1, min(size, (self._prefetch + 1) // (2 * workers + 1)))

    def _fill(self, plan: Plan) -> None:
        queue, size = self._queue, self._task_size()
        room = queue.room
        if self._prefetch is not None:
            room = (self._prefetch + 1 - sum(len(queue[n]) for n in range(len(queue)))) // size
        for _ in range(room):
            try:
                task = plan.next(queue[-1].end, size, False)
            except Exception:  # It is raised again when its step has come.
                return
            if task is None:
                return
            queue.submit(task)

    def _note(self, task: StepTask, outcome: Outcome) -> None:
        """Counts what the step reports, or else says where it failed before it could report."""
        if notes := outcome.notes:
            stages = self.tally.stages
            stages["read"] += notes.read
            stages[self._collation] += notes.collate
            stages["batch_map"] += notes.batch_map
            for index, rows in (notes.skipped or {}).items():
                task.skipped[index] = {**task.skipped.get(index, {}), **rows}
        elif outcome.error is not None:
            rows, halt = task.batch_rows(0), outcome.halted_at
            for row in np.flatnonzero(rows.ids == halt.sample)[:1].tolist() if halt else ():
                outcome.error.add_note(f"Raised at {self.step.node.name_row(rows, row)}")
            if halt:
                outcome.error.add_note(f"Raised {task.where(0)}")
            elif isinstance(outcome.error, Unsendable):
                outcome.error.add_note(f"Raised for one of the records {rows.ids.tolist()}")


_LIVE: "weakref.WeakSet[Any]" = weakref.WeakSet()


def close_at_exit(owner: Any) -> None:
    _LIVE.add(owner)


@atexit.register
def _close_all() -> None:
    """Before the interpreter goes, since a thread still in a kernel would then abort it."""
    for lock in filter(None, (getattr(owner, "lock", None) for owner in list(_LIVE))):
        lock.acquire(timeout=1)  # Never released, so that a daemon thread stops iterating.
    for owner in list(_LIVE):
        owner.close()
