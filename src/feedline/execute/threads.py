"""Runs tasks on threads of this process."""

import itertools
import queue
import threading
import time
from typing import Any

from feedline.execute.buffers import Pool, PrivateMemory
from feedline.execute.protocol import Future, Outcome, Task, WorkerContext, run_timed
from feedline.execute.watch import BATCH, IDLE, SAMPLE, TASK, Marker, Watch, blank_marker, stack_of

_CLOSE_SECONDS = 0.5


class _Pending:
    """A future made of one lock, since concurrent.futures costs as much as a whole small task."""

    def __init__(self, task: Task, serial: int, pool: "Threads") -> None:
        self._task: Task | None = task
        self._serial, self._pool = serial, pool
        self._outcome: Outcome | None = None
        self._finished = threading.Lock()
        self._finished.acquire()

    def run(self, index: int) -> None:
        if (task := self._task) is not None:
            context = self._pool.contexts[index]
            marker, is_timed = context.marker, self._pool.is_timed
            marker[TASK], marker[BATCH], marker[SAMPLE] = self._serial, 0, IDLE
            try:
                self._outcome = run_timed(task, context) if is_timed else task.run(context)
            except BaseException as error:  # such as SystemExit, which would end only this thread
                self._outcome = Outcome([], error)
            marker[TASK] = IDLE
        self._finished.release()

    def done(self) -> bool:
        return self._outcome is not None

    def result(self) -> Outcome:
        pool, watch = self._pool, None
        while self._outcome is None:
            watch = watch or Watch(pool.timeout, pool.who)
            if not self._finished.acquire(timeout=watch.pause):
                # If no thread has begun this task, all are busy with others. Any may be watched.
                tasks = [context.marker[TASK] for context in pool.contexts.values()]
                index = tasks.index(self._serial) if self._serial in tasks else 0
                marker, thread = Marker(*pool.contexts[index].marker), pool.threads[index]
                if error := watch.check(marker, lambda: stack_of(thread.ident)):  # noqa: B023
                    pool.replace(index)
                    if marker.task == self._serial:
                        return Outcome([], error, halted_at=marker)
                    watch = None
        return self._outcome

    def cancel(self) -> None:
        self._task = None


class _Worker(threading.Thread):
    """While it waits it holds nothing that would keep batches or the loader alive."""

    def __init__(self, tasks: "queue.SimpleQueue[_Pending | None]", index: int) -> None:
        super().__init__(name=f"feedline-{index}", daemon=True)
        self._tasks, self._index = tasks, index
        self.is_retired = False

    def run(self) -> None:
        while not self.is_retired and (pending := self._tasks.get()):
            pending.run(self._index)
            del pending


class Threads:
    """The executor of threads. A single one runs its tasks strictly in order."""

    def __init__(
        self,
        job: Any,
        workers: int,
        timeout: float | None,
        name: str = "thread",
        who: str = "a loading thread",
    ) -> None:
        self.name, self.timeout, self.who = name, timeout, who
        self.workers = self.restarts = self._started = 0
        self.is_timed = False
        """Whether outcomes must say how busy they were. That takes system calls under the GIL."""
        self._job, self._serials, self._memory = job, itertools.count(), PrivateMemory()
        self._alloc = Pool(self._memory.grow).alloc
        self._tasks: queue.SimpleQueue[_Pending | None] = queue.SimpleQueue()
        self.contexts: dict[int, WorkerContext] = {}
        self.threads: dict[int, _Worker] = {}
        self.resize(workers)

    def resize(self, workers: int) -> None:
        before, self.workers, self._memory.workers = self.workers, workers, workers
        for index in range(workers, before):
            self.threads[index].is_retired = True
        for index in range(workers):
            if index < before:
                self.contexts[index].workers = workers
            else:
                self._start(index)

    def _start(self, index: int) -> None:
        self.contexts[index] = WorkerContext(
            self._job, self.name, index, self.workers, self._alloc, blank_marker()
        )
        self.threads[index] = _Worker(self._tasks, index)
        self.threads[index].start()
        self._started += 1

    def replace(self, index: int) -> None:
        """A thread cannot be stopped, so one that hangs in user code is left behind."""
        self.threads[index].is_retired = True
        self._start(index)
        self.restarts += 1

    def ready(self, wait: bool) -> bool:
        return True

    def load(self, job: Any) -> None:
        """Threads use the user's own objects, and so see any change."""

    def submit(self, task: Task) -> Future:
        pending = _Pending(task, next(self._serials), self)
        self._tasks.put(pending)
        return pending

    def close(self) -> None:
        """Tasks that are not cancelled still run. It waits for them only a little while."""
        for _ in range(self._started):  # A retired thread may still be waiting, and take one.
            self._tasks.put(None)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in self.threads.values():
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))
