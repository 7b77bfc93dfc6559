"""Runs each task in the caller's thread, when its result is asked for."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.execute.buffers import Pool
from feedline.execute.protocol import Future, Outcome, Task, WorkerContext, run_timed
from feedline.execute.threads import Threads
from feedline.execute.watch import IDLE, SAMPLE, TASK, Watchdog, blank_marker


class Deferred(NamedTuple):
    """The future of a task that runs when its result is asked for."""

    result: Callable[[], Outcome]

    def done(self) -> bool:
        return False

    def cancel(self) -> None:
        pass


class Inline:
    """The executor without workers."""

    name = "inline"
    workers = restarts = 0

    def __init__(self, job: Any, timeout: float | None = None, may_hang: bool = False) -> None:
        self._context = WorkerContext(job, self.name, 0, 1, Pool().alloc, blank_marker())
        self._serial = 0
        self.is_timed = False
        """Whether outcomes must say how busy they were, which costs two system calls."""
        # A wait can be given up only if the work is on another thread.
        self._helper = Threads(job, 1, timeout, self.name) if timeout else None
        self._watchdog = Watchdog(self._context.marker) if may_hang and not timeout else None

    def submit(self, task: Task) -> Future:
        return Deferred(functools.partial(self.run, task))

    def run(self, task: Task) -> Outcome:
        if self._helper:
            self._helper.is_timed = self.is_timed
            return self._helper.submit(task).result()
        if self._watchdog:
            self._watchdog.watched = threading.get_ident()
        marker = self._context.marker
        self._serial += 1
        marker[TASK], marker[SAMPLE] = self._serial, IDLE
        try:
            return run_timed(task, self._context) if self.is_timed else task.run(self._context)
        finally:
            marker[TASK] = IDLE

    def free_buffers(self) -> None:
        """Those in use go when their batches do."""
        self._context.alloc = Pool().alloc

    def close(self) -> None:
        if thread := self._helper or self._watchdog:
            thread.close()
