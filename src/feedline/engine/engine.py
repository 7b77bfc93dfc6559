"""The ring of tasks in flight. It gives them back in order, and outlives a change of executor."""

import collections
import math
import os
import time
from typing import Any

import numpy as np

from feedline.batch.compare import same
from feedline.engine.stats import Tally
from feedline.engine.step import Step, whereabouts
from feedline.execute.protocol import Executor, Finished, Future, Outcome, Unsendable, next_run
from feedline.execute.tuning import ExecutorOptions, Timing, Tuner
from feedline.execute.watch import Marker
from feedline.plan.protocol import Exhausted, Plan
from feedline.plan.task import Cursor, Task


class Pipeline:
    """Holds no position of its own: whatever it has prefetched can be thrown away."""

    def __init__(self, step: Step, choice: ExecutorOptions) -> None:
        self.step, self._choice, self._prefetch = step, choice, choice.prefetch
        self.tally = Tally()
        self._earlier_restarts = 0
        self._tuner: Tuner | None = None
        self._ring: collections.deque[tuple[Task, Future]] = collections.deque()
        self._failure: tuple[Cursor, BaseException] | None = None
        self._run = 1
        self._process = os.getpid()

    def start(self) -> Tuner:
        self._tuner = self._tuner or Tuner(self.step, self._choice, self.step.work, same)
        return self._tuner

    def take(self, plan: Plan, cursor: Cursor) -> tuple[Task, list[Any]]:
        """At least one batch from the cursor on, with the task that they are the start of."""
        if self._process != os.getpid():
            self.close()
        failure, self._failure = self._failure, None
        if failure and failure[0] == cursor:
            raise failure[1]
        if self._ring and self._ring[0][0].start != cursor:
            self.discard()
        tuner, began, read_before = self.start(), time.perf_counter(), plan.read_seconds
        plan.delivered(cursor)
        try:
            task, outcome = self._sendable(plan, cursor, tuner)
            if not tuner.settled and outcome.batches:
                reading = plan.read_seconds - read_before
                waits = time.perf_counter() - began - reading, reading
                self._observe(tuner, plan, task, len(outcome.batches), waits)
        except Exhausted:
            raise
        except BaseException:
            self.close()  # A dead worker or a Ctrl-C may have left a message half sent.
            raise
        self._note(tuner, task, outcome, plan.read_seconds - read_before)
        if outcome.error is not None:
            if not outcome.batches:
                raise outcome.error
            self._failure = task.cursor(len(outcome.batches)), outcome.error
        return task, outcome.batches

    def _note(self, tuner: Tuner, task: Task, outcome: Outcome, reading: float) -> None:
        tally = self.tally
        tally.executor = tuner.executor.name, tuner.executor.workers, tuner.reason
        tally.restarts = self._earlier_restarts + tuner.restarts
        tally.stages["stream"] += reading
        tally.stages["plan"] -= reading
        if outcome.notes:
            for stage, seconds in outcome.notes.seconds.items():
                tally.stages[stage] += seconds
            for index, rows in outcome.notes.skipped.items():
                task.skipped[index] = {**task.skipped.get(index, {}), **rows}

    def upcoming(self) -> list[Any]:
        """The batches that `take` would give next, if they are made already."""
        if not self._ring or self._process != os.getpid():
            return []
        task, future = self._ring[0]
        try:
            if not future.done():
                return []
            outcome = future.result()
        except Exception:  # A dead worker is reported at the step that it failed to make.
            return []
        except BaseException:
            self.close()
            raise
        self._ring[0] = task, Finished(outcome)
        return outcome.batches

    def close(self) -> None:
        tuner, self._tuner, self._failure = self._tuner, None, None
        self._earlier_restarts = self.tally.restarts
        if self._process == os.getpid():
            self.discard()
            if tuner:
                tuner.close()
        else:  # This is a fork, and the workers are the parent's.
            self._ring.clear()
            self._process = os.getpid()

    def _sendable(self, plan: Plan, cursor: Cursor, tuner: Tuner) -> tuple[Task, Outcome]:
        """Past a record that cannot be pickled if that is allowed, and otherwise right up to it."""
        try:
            task, outcome = self._advance(plan, cursor, tuner.executor)
        except Unsendable as error:
            if not tuner.give_up_workers(error):
                raise
        else:
            if not isinstance(outcome.error, Unsendable):
                return task, outcome
            if not tuner.give_up_workers(outcome.error) and len(task) == 1:
                outcome.error.add_note(f"Raised for one of the records {task.rows.ids.tolist()}")
                return task, outcome
        self.discard()
        self._run = 1
        return self._sendable(plan, cursor, tuner)

    def _advance(self, plan: Plan, cursor: Cursor, executor: Executor) -> tuple[Task, Outcome]:
        began = time.perf_counter()
        if not self._ring:
            first = plan.next(cursor, self._run_length(executor), executor, True)
            assert first is not None
            self._ring.append((first, executor.submit(first)))
        if executor.workers:
            self._fill(plan, executor)
        task, future = self._ring.popleft()
        self.tally.stages["plan"] += time.perf_counter() - began
        outcome = future.result()
        if outcome.halted_at:
            outcome = self._up_to_halt(task, outcome.halted_at, outcome, executor)
        done = len(outcome.batches)
        if outcome.error is None:
            self._run = next_run(self._run, outcome)
            if done < len(task):
                self._resubmit(task, done, executor)
        return task, outcome

    def _resubmit(self, task: Task, done: int, executor: Executor) -> None:
        """The rest of a task that proved too costly, shared among the workers."""
        size = max(self._run, math.ceil((len(task) - done) / max(executor.workers, 1)))
        parts = [task.part(at, min(at + size, len(task))) for at in range(done, len(task), size)]
        self._ring.extendleft(reversed([(part, executor.submit(part)) for part in parts]))

    def _up_to_halt(self, task: Task, halt: Marker, halted: Outcome, executor: Executor) -> Outcome:
        """Makes the batches before the one at fault again, so that the error has its own step."""
        assert halted.error is not None
        rows = task.batch_rows(halt.batch)
        for row in np.flatnonzero(rows.ids == halt.sample)[:1].tolist():
            halted.error.add_note(f"Raised at {self.step.source.name_row(rows, row)}")
        halted.error.add_note(f"Raised {whereabouts(task, halt.batch)}")
        if not halt.batch:
            return halted
        before = task.part(0, halt.batch)
        outcome = executor.submit(before).result()
        if outcome.halted_at:
            return self._up_to_halt(before, outcome.halted_at, outcome, executor)
        if outcome.error is None and len(outcome.batches) == halt.batch:
            outcome.error = halted.error
        return outcome

    def _run_length(self, executor: Executor) -> int:
        if self._choice.in_turn:
            return 1
        if self._prefetch is None:
            return self._run
        return max(1, min(self._run, (self._prefetch + 1) // (2 * executor.workers + 1)))

    def _fill(self, plan: Plan, executor: Executor) -> None:
        """Tops the ring up: the task to deliver now and, by default, two for each worker."""
        run = self._run_length(executor)
        if self._prefetch is None:
            wanted = 2 * executor.workers + 1 - len(self._ring)
        else:
            wanted = (self._prefetch + 1 - sum(len(task) for task, _ in self._ring)) // run
        for _ in range(wanted):
            try:
                task = plan.next(self._ring[-1][0].end, run, executor, False)
            except Exception:  # It is raised again when its step has come.
                return
            if task is None:
                return
            self._ring.append((task, executor.submit(task)))

    def _observe(
        self, tuner: Tuner, plan: Plan, task: Task, done: int, waits: tuple[float, float]
    ) -> None:
        executor = tuner.executor
        tuner.observe(
            Timing(done, *waits, lambda: plan.probes(task), lambda: plan.length(task.start))
        )
        if tuner.executor is not executor:
            self._ring.clear()

    def discard(self) -> None:
        self._failure = None
        while self._ring:
            self._ring.pop()[1].cancel()
