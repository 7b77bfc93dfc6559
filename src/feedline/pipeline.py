"""The ring of tasks in flight. It gives them back in order, and outlives a change of executor."""

import collections
import os
import time
from collections.abc import Callable
from typing import Any

from feedline.execute.protocol import Executor, Future, Outcome
from feedline.execute.tuning import Timing, Tuner
from feedline.plan.indexed import IndexedPlan
from feedline.plan.task import Cursor, Task

_LONGEST_RUN = 256


class Pipeline:
    """Holds no position of its own: whatever it has prefetched can be thrown away."""

    def __init__(self, start_tuner: Callable[[], Tuner], prefetch: int | None) -> None:
        self._start_tuner = start_tuner
        self._prefetch = prefetch
        self._tuner: Tuner | None = None
        self._ring: collections.deque[tuple[Task, Future]] = collections.deque()
        self._failure: tuple[Cursor, BaseException] | None = None
        self._run = 1
        self._process = os.getpid()

    def take(self, plan: IndexedPlan, cursor: Cursor) -> tuple[Task, list[Any]]:
        """At least one batch from the cursor on, with the task that they are the start of."""
        if self._process != os.getpid():
            self.close()
        failure, self._failure = self._failure, None
        if failure and failure[0] == cursor:
            raise failure[1]
        if self._ring and self._ring[0][0].start != cursor:
            self._cancel()
        if self._tuner is None:
            self._tuner = self._start_tuner()
        tuner, began = self._tuner, time.perf_counter()
        first = None if self._ring else plan.next(cursor, self._run_length(tuner.executor))
        try:
            task, outcome = self._advance(plan, first, tuner.executor)
            if not tuner.settled and outcome.batches:
                self._observe(tuner, plan, task, len(outcome.batches), time.perf_counter() - began)
        except BaseException:
            self.close()  # A dead worker or a Ctrl-C may have left a message half sent.
            raise
        if outcome.error is not None:
            if not outcome.batches:
                raise outcome.error
            self._failure = task.cursor(len(outcome.batches)), outcome.error
        return task, outcome.batches

    def close(self) -> None:
        tuner, self._tuner, self._failure = self._tuner, None, None
        if self._process == os.getpid():
            self._cancel()
            if tuner:
                tuner.close()
        else:  # This is a fork, and the workers are the parent's.
            self._ring.clear()
            self._process = os.getpid()

    def _advance(
        self, plan: IndexedPlan, first: Task | None, executor: Executor
    ) -> tuple[Task, Outcome]:
        if first is not None:
            self._ring.append((first, executor.submit(first)))
        if executor.workers:
            self._fill(plan, executor)
        task, future = self._ring.popleft()
        outcome = future.result()
        done = len(outcome.batches)
        if outcome.error is None:
            ideal = int(done / max(outcome.load, 1e-9))
            self._run = max(1, min(ideal, 4 * self._run, _LONGEST_RUN))
            if done < len(task):
                rest = task.part(done, len(task))
                self._ring.appendleft((rest, executor.submit(rest)))
        return task, outcome

    def _run_length(self, executor: Executor) -> int:
        if self._prefetch is None:
            return self._run
        return max(1, min(self._run, (self._prefetch + 1) // (2 * executor.workers + 1)))

    def _fill(self, plan: IndexedPlan, executor: Executor) -> None:
        """Tops the ring up: the task to deliver now and, by default, two for each worker."""
        run = self._run_length(executor)
        if self._prefetch is None:
            wanted = 2 * executor.workers + 1 - len(self._ring)
        else:
            wanted = (self._prefetch + 1 - sum(len(task) for task, _ in self._ring)) // run
        for _ in range(wanted):
            try:
                task = plan.next(self._ring[-1][0].end, run)
            except Exception:  # It is raised again when its step has come.
                return
            self._ring.append((task, executor.submit(task)))

    def _observe(self, tuner: Tuner, plan: IndexedPlan, task: Task, done: int, wait: float) -> None:
        executor = tuner.executor
        tuner.observe(Timing(done, wait, lambda: task.part(0, 1), lambda: plan.length(task.start)))
        if tuner.executor is not executor:
            self._ring.clear()

    def _cancel(self) -> None:
        while self._ring:
            self._ring.pop()[1].cancel()
