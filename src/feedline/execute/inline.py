"""Runs each task in the caller's thread, when its result is asked for."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.execute.buffers import Pool
from feedline.execute.protocol import Future, Job, Outcome, WorkerContext
from feedline.execute.threads import Threads
from feedline.execute.watch import IDLE, TASK, Watchdog, blank_marker


class _Deferred(NamedTuple):
    result: Callable[[], Outcome]

    def done(self) -> bool:
        return False

    def cancel(self) -> None:
        pass


class Inline:
    name = "inline"
    workers = restarts = 0

    def __init__(self, job: Job, timeout: float | None, may_hang: bool) -> None:
        self._marker, self._serials = blank_marker(), itertools.count()
        self._run = job(WorkerContext(self.name, 0, 1, Pool().alloc, self._marker))
        # A wait can be given up only if the work is on another thread. The caller still stands by.
        self._stand_in = Threads(job, 1, timeout, self.name) if timeout else None
        self._watchdog = Watchdog(self._marker) if may_hang and not timeout else None

    def ready(self, wait: bool) -> bool:
        return True

    def submit(self, task: Any) -> Future:
        return _Deferred(functools.partial(self._result, task))

    def _result(self, task: Any) -> Outcome:
        if self._stand_in:
            return self._stand_in.submit(task).result()
        if self._watchdog:
            self._watchdog.watched = threading.get_ident()
        self._marker[TASK] = next(self._serials)
        try:
            return self._run(task)
        finally:
            self._marker[TASK] = IDLE

    def close(self) -> None:
        if helper := self._stand_in or self._watchdog:
            helper.close()
