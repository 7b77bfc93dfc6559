"""A job in a worker process or a Ray actor, and what the loader must hear of its tasks."""

import sys
from collections.abc import Callable
from typing import Any

from feedline.execute.kept_generators import Copies
from feedline.execute.protocol import Outcome, Task, WorkerContext, run_timed
from feedline.execute.reach import is_users


class Resident:
    """Holds the job that `restore` gives, together with the classes that came by value."""

    def __init__(self, restore: Callable[[], tuple[Any, list[type]]], index: int) -> None:
        self._restore, self._index = restore, index
        Copies.retire()  # The old job goes first, so that memory need not hold both.
        self.job, self.classes = restore()
        self._copies = Copies(self.job, index)
        self._modules = set(sys.modules)
        self._imported: list[str] = []

    def fresh_job(self) -> Any:
        job = self._restore()[0]
        self._copies = Copies(job, self._index)
        return job

    def run(self, task: Task, context: WorkerContext) -> Outcome:
        outcome = run_timed(task, context)
        if context.keeps_state:  # Workers that iterate may also share a shuffle on purpose.
            return outcome
        outcome = self._copies.with_draws(outcome, lambda: run_timed(task, context))
        if len(sys.modules) != len(self._modules):
            known, self._modules = self._modules, set(sys.modules)
            self._imported += filter(is_users, self._modules - known)
        outcome.imported = self._imported
        return outcome
