"""The one queue of work. Everything that runs on an executor goes through it."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import Generic, TypeVar

from feedline.execute.protocol import Executor, Finished, Future, Outcome, Task, Unsendable

T = TypeVar("T", bound=Task)
_LONGEST_TASK = 256


class OrderedQueue(Generic[T]):
    """Takes tasks, and gives their results back in the same order.

    A task may stop early, so its rest can run after later tasks. Work that keeps state from one
    item to the next must therefore come in tasks of one item.
    """

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.task_size = 1
        """How many items the next task should hold, going by what the last one cost."""
        self._pending: collections.deque[tuple[T, Future]] = collections.deque()

    def __len__(self) -> int:
        return len(self._pending)

    def __getitem__(self, index: int) -> T:
        return self._pending[index][0]

    @property
    def room(self) -> int:
        """How many more tasks it should hold: the one to take next, and two for each worker."""
        return 2 * self.executor.workers + 1 - len(self._pending)

    def submit(self, task: T) -> None:
        self._pending.append((task, self.executor.submit(task)))

    def peek(self, index: int = 0) -> Outcome | None:
        """A task's outcome, by default the oldest's, if it is finished. The task stays queued."""
        if not (index < len(self._pending) and self._pending[index][1].done()):
            return None
        task, future = self._pending[index]
        self._pending[index] = task, Finished(outcome := future.result())
        return outcome

    def take(self) -> tuple[T, Outcome]:
        """Waits for the oldest task. Gives results for its first items, or its first item's error.

        Whatever is left of the task, an error included, stays at the front of the queue.
        """
        task, future = self._pending[0]
        outcome = future.result()
        self._pending.popleft()
        done, error, halt = len(outcome.results), outcome.error, outcome.halted_at
        if error is None:
            ideal = int(done / max(outcome.load, 1e-9))
            self.task_size = max(1, min(ideal, 4 * self.task_size, _LONGEST_TASK))
            if done < len(task):  # It proved too costly, so its rest is shared among the workers.
                share = math.ceil((len(task) - done) / max(self.executor.workers, 1))
                self._resubmit(task, range(done, len(task), max(self.task_size, share)), len(task))
        elif halt and 0 < halt.batch < len(task):  # The items before it were lost with the worker.
            self._fail_at(task, halt.batch, Outcome([], error, halted_at=halt))
            self._resubmit(task, [0], halt.batch)
            return self.take()
        elif isinstance(error, Unsendable) and len(task) > 1:  # Halving finds the item at fault.
            self._resubmit(task, [0, len(task) // 2], len(task))
            return self.take()
        elif done and not outcome.cut_short:
            self._fail_at(task, done, Outcome([], error))
            outcome = dataclasses.replace(outcome, error=None)
        return task, outcome

    def cancel(self) -> None:
        while self._pending:
            self._pending.pop()[1].cancel()

    def _fail_at(self, task: T, index: int, failure: Outcome) -> None:
        self._pending.appendleft((task.part(index, len(task)), Finished(failure)))

    def _resubmit(self, task: T, starts: Iterable[int], stop: int) -> None:
        parts = [task.part(first, last) for first, last in itertools.pairwise([*starts, stop])]
        self._pending.extendleft(reversed([(part, self.executor.submit(part)) for part in parts]))
