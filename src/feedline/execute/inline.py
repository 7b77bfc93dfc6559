"""Runs each task in the caller's thread, when its result is asked for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.execute.buffers import Pool
from feedline.execute.protocol import Future, Job, Outcome, Place


class _Deferred(NamedTuple):
    result: Callable[[], Outcome]

    def done(self) -> bool:
        return False

    def cancel(self) -> None:
        pass


class Inline:
    name = "inline"
    workers = 0

    def __init__(self, job: Job) -> None:
        self._run = job(Place(self.name, 0, 1, Pool().alloc))

    def ready(self, wait: bool) -> bool:
        return True

    def submit(self, task: Any) -> Future:
        return _Deferred(functools.partial(self._run, task))

    def close(self) -> None:
        pass
