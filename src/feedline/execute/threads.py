"""Runs tasks on threads of this process."""

import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from feedline.execute.buffers import Pool
from feedline.execute.protocol import Future, Job, Outcome, WorkerContext
from feedline.execute.watch import IDLE, TASK, Marker, Watch, blank_marker, stack_of

_CLOSE_SECONDS = 0.5


class _Pending:
    """A future of one lock: concurrent.futures costs as much as a whole small task."""

    def __init__(self, task: Any, serial: int, pool: "Threads") -> None:
        self._task, self._serial, self._pool = task, serial, pool
        self._outcome: Outcome | None = None
        self._finished = threading.Lock()
        self._finished.acquire()

    def run(self, index: int, marker: memoryview) -> None:
        if (task := self._task) is not None:
            marker[TASK] = self._serial
            try:
                self._outcome = self._pool.runners[index](task)
            except BaseException as error:  # such as SystemExit, which would end only this thread
                self._outcome = Outcome([], error)
            marker[TASK] = IDLE
        self._finished.release()

    def done(self) -> bool:
        return self._outcome is not None

    def result(self) -> Outcome:
        watch = None
        while self._outcome is None:
            watch = watch or Watch(self._pool.timeout, "a loading thread")
            if not self._finished.acquire(timeout=watch.pause):
                # Until it is begun, it waits for a thread that is busy with another.
                workers = self._pool.threads
                worker = next((w for w in workers if w.marker[TASK] == self._serial), workers[0])
                marker = Marker(*worker.marker)
                if error := watch.check(marker, lambda: stack_of(worker.ident)):  # noqa: B023
                    self._pool.replace(worker)
                    if marker.task == self._serial:
                        return Outcome([], error, halted_at=marker)
                    watch = None
        return self._outcome

    def cancel(self) -> None:
        self._task = None


class _Worker(threading.Thread):
    def __init__(self, tasks: "queue.SimpleQueue[_Pending | None]", index: int) -> None:
        super().__init__(name=f"feedline-{index}", daemon=True)
        self._tasks, self.index, self.marker = tasks, index, blank_marker()
        self.is_replaced = False

    def run(self) -> None:
        while not self.is_replaced and (pending := self._tasks.get()):
            pending.run(self.index, self.marker)
            del pending  # A waiting thread must keep neither batches nor the loader alive.


class Threads:
    restarts = 0

    def __init__(self, job: Job, workers: int, timeout: float | None, name: str = "thread") -> None:
        self.name, self.workers, self.timeout = name, workers, timeout
        self._job, self._alloc, self._serials = job, Pool().alloc, itertools.count()
        self._tasks: queue.SimpleQueue[_Pending | None] = queue.SimpleQueue()
        self.runners: dict[int, Callable[[Any], Outcome]] = {}
        self.threads = list(map(self._start, range(workers)))

    def _start(self, index: int) -> _Worker:
        worker = _Worker(self._tasks, index)
        self.runners[index] = self._job(
            WorkerContext(self.name, index, self.workers, self._alloc, worker.marker)
        )
        worker.start()
        return worker

    def replace(self, worker: _Worker) -> None:
        """A thread cannot be stopped, so one that hangs in user code is left behind."""
        worker.is_replaced = True
        self.threads[worker.index] = self._start(worker.index)
        self.restarts += 1

    def ready(self, wait: bool) -> bool:
        return True

    def submit(self, task: Any) -> Future:
        pending = _Pending(task, next(self._serials), self)
        self._tasks.put(pending)
        return pending

    def close(self) -> None:
        for _ in self.threads:
            self._tasks.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self.threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
