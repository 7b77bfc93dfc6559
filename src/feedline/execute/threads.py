"""Runs tasks on threads of this process."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from feedline.execute.buffers import Pool
from feedline.execute.protocol import Future, Job, Outcome, Place

_CLOSE_SECONDS = 2.0


class _Pending:
    """A future of one lock: concurrent.futures costs as much as a whole small task."""

    def __init__(self, task: Any, runners: list[Callable[[Any], Outcome]]) -> None:
        self._task, self._runners = task, runners
        self._outcome: Outcome | None = None
        self._finished = threading.Lock()
        self._finished.acquire()

    def run(self, index: int) -> None:
        if (task := self._task) is not None:
            try:
                self._outcome = self._runners[index](task)
            except BaseException as error:  # such as SystemExit, which would end only this thread
                self._outcome = Outcome([], error)
        self._finished.release()

    def done(self) -> bool:
        return self._outcome is not None

    def result(self) -> Outcome:
        while self._outcome is None:
            self._finished.acquire()
        return self._outcome

    def cancel(self) -> None:
        self._task = None


def _serve(tasks: "queue.SimpleQueue[_Pending | None]", index: int) -> None:
    while pending := tasks.get():
        pending.run(index)
        del pending  # A waiting thread must keep neither batches nor the loader alive.


class Threads:
    name = "thread"

    def __init__(self, job: Job, workers: int) -> None:
        self.workers = workers
        self._tasks: queue.SimpleQueue[_Pending | None] = queue.SimpleQueue()
        alloc = Pool().alloc
        self._runners = [job(Place(self.name, index, workers, alloc)) for index in range(workers)]
        self._threads = [
            threading.Thread(
                target=_serve,
                args=(self._tasks, index),
                name=f"feedline-{index}",
                daemon=True,
            )
            for index in range(workers)
        ]
        for thread in self._threads:
            thread.start()

    def ready(self, wait: bool) -> bool:
        return True

    def submit(self, task: Any) -> Future:
        pending = _Pending(task, self._runners)
        self._tasks.put(pending)
        return pending

    def close(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        # A thread cannot be stopped, so one that hangs in user code is left behind.
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
