"""Runs tasks in fresh Python processes, and makes them again if one is lost."""

import collections
import contextlib
import itertools
import threading
from typing import Any

import cloudpickle

from feedline.common import checks
from feedline.execute.buffers import over_cap
from feedline.execute.process import wire
from feedline.execute.process.child import Child
from feedline.execute.process.errors import unpack_error
from feedline.execute.process.lazy_handles import LazyHandles
from feedline.execute.process.replies import Reply
from feedline.execute.process.snapshot import Snapshot
from feedline.execute.process.worker import Request, Start
from feedline.execute.protocol import MOST_ATTEMPTS, Finished, Future, Job, Outcome, Unsendable
from feedline.execute.watch import SAMPLE, STALL_SECONDS, Marker, Watch

_MOST_FAILED_STARTS = 5


class _Worker:
    """One place in the pool. It outlives its processes, and knows what they still owe."""

    def __init__(self, start: Start, shared_files: list[int], classes: list[type]) -> None:
        self._start, self._shared_files = start, shared_files
        self._classes, self._classes_in_job = classes, len(classes)
        self.owed: dict[int, bytes] = {}
        self.halted: dict[int, Outcome] = {}
        self._deaths: collections.Counter[tuple[int, ...]] = collections.Counter()
        self.restarts = self._failed_starts = 0
        self._spawn()

    def _spawn(self) -> None:
        self.child = Child(self._start.id, self._shared_files, self._classes)
        self.is_ready, self._classes_known = False, self._classes_in_job
        self.replies: dict[int, Reply] = {}
        self._cancelled: list[int] = []

    def begin(self) -> None:
        """Once the snapshot is written."""
        self._send(self._start)
        for serial in self.owed:
            self._request(serial)

    def submit(self, serial: int, task: bytes) -> None:
        self.owed[serial] = task
        self._request(serial)

    def backlog(self) -> int:
        """The tasks that it has yet to finish."""
        while self.is_ready and self.child.channel.has_news():
            self.collect()
        return len(self.owed) - len(self.replies)

    def _request(self, serial: int) -> None:
        unknown, self._classes_known = self._classes[self._classes_known :], len(self._classes)
        classes = cloudpickle.dumps(unknown) if unknown else None
        cancelled, self._cancelled = self._cancelled, []
        self._send(
            Request(serial, self.owed[serial], classes, self.child.receiver.returns(), cancelled)
        )

    def _send(self, message: object) -> None:
        with contextlib.suppress(EOFError):  # A death is dealt with when a reply is awaited.
            self.child.channel.send(message)

    def cancel(self, serial: int) -> None:
        self.owed.pop(serial, None)
        self.halted.pop(serial, None)
        if reply := self.replies.pop(serial, None):
            self.child.receiver.discard(reply)
        else:
            self._cancelled.append(serial)

    def collect(self) -> None:
        try:
            message = self.child.channel.receive()
        except EOFError:
            self._mourn()
            return
        if not self.is_ready:
            if message:
                raise unpack_error(message)
            self.is_ready, self._failed_starts = True, 0
        elif message.serial in self.owed:
            self.replies[message.serial] = message
        else:
            self.child.receiver.discard(message)

    def wait(self, watch: Watch) -> None:
        """For one message, or a little while."""
        if self.child.channel.has_news(watch.pause):
            self.collect()
        elif not self.is_ready:
            if error := watch.check(Marker(), self.child.stack):
                raise error
        elif error := watch.check(marker := self.child.marker(), self.child.stack):
            self._replace(marker, error)

    def _mourn(self) -> None:
        fate, marker = self.child.fate(), self.child.marker()
        self._failed_starts += not self.is_ready
        if self._failed_starts == _MOST_FAILED_STARTS:
            raise RuntimeError(f"{fate} while loading the dataset, {self._failed_starts} times")
        self._deaths[marker[:SAMPLE]] += marker.task in self.owed
        if self._deaths[marker[:SAMPLE]] < MOST_ATTEMPTS:
            self._replace(marker, None)
            checks.warn(f"W{fate[1:]}{marker.at_sample}. Another now makes its batches")
            return
        error = RuntimeError(f"{fate}. That has happened {MOST_ATTEMPTS} times{marker.at_sample}")
        if self.child.process.poll() is not None and (stack := self.child.stack()):
            error.add_note(stack)
        self._replace(marker, error)

    def _replace(self, marker: Marker, error: Exception | None) -> None:
        if error and self.owed.pop(marker.task, None):
            self.halted[marker.task] = Outcome([], error, halted_at=marker)
        self.child.close()
        self.restarts += 1
        self._spawn()
        self.begin()


class _Pending:
    def __init__(self, pool: "Processes", worker: _Worker, serial: int) -> None:
        self._pool, self._worker, self._serial = pool, worker, serial

    def _has_come(self) -> bool:
        return self._serial in self._worker.replies or self._serial in self._worker.halted

    def done(self) -> bool:
        while not self._has_come() and self._worker.child.channel.has_news():
            self._worker.collect()
        return self._has_come()

    def result(self) -> Outcome:
        worker, child, watch = self._worker, None, None
        while not self._has_come():
            if worker.child is not child or watch is None:
                self._pool.await_start(worker)
                child, watch = worker.child, Watch(self._pool.timeout, worker.child.name)
            worker.wait(watch)
        if halted := worker.halted.pop(self._serial, None):
            return halted
        del worker.owed[self._serial]
        return worker.child.receiver.unpack(worker.replies.pop(self._serial), self._pool.is_full())

    def cancel(self) -> None:
        self._worker.cancel(self._serial)


class Processes:
    name = "process"

    def __init__(
        self,
        job: Job,
        workers: int,
        timeout: float | None,
        memory_limit: float,
        lazy_handles: LazyHandles | None,
        in_turn: bool,
    ) -> None:
        snapshot = Snapshot(job, lazy_handles)
        if snapshot.size > memory_limit:
            raise MemoryError(
                f"sharing the data with worker processes would take {snapshot.size / 1e9:.1f} GB "
                "more memory. Keep large arrays in a memmap, which workers share at no cost"
            )
        self.workers, self.timeout, self._in_turn = workers, timeout, in_turn
        self._classes = snapshot.classes
        self._serials = itertools.count()
        self._workers: list[_Worker] = []
        self._file, self._block_file = wire.anonymous_file(), wire.anonymous_file()
        self._stop = threading.Event()
        self._failure: Exception | None = None
        self._writer = threading.Thread(target=self._share, args=(snapshot,), daemon=True)
        try:
            shared_files = [self._file.fileno(), self._block_file.fileno()]
            for index in range(workers):
                start = Start(index, workers, snapshot.index_offset, wire.Settings.here())
                self._workers.append(_Worker(start, shared_files, snapshot.classes))
            self._writer.start()
        except BaseException:
            self.close()
            raise

    @property
    def restarts(self) -> int:
        return sum(worker.restarts for worker in self._workers)

    def _share(self, snapshot: Snapshot) -> None:
        """Copies the data while the workers boot, then tells them to load it."""
        try:
            snapshot.write(self._file.fileno(), self._stop)
            for worker in self._workers:
                worker.begin()
        except Exception as error:
            self._failure = error

    def ready(self, wait: bool) -> bool:
        self._writer.join(None if wait else 0)
        if self._writer.is_alive():
            return False
        if self._failure:
            raise self._failure
        for worker in self._workers:
            if wait:
                self.await_start(worker)
            elif not worker.is_ready and worker.child.channel.has_news():
                worker.collect()
        return all(worker.is_ready for worker in self._workers)

    def await_start(self, worker: _Worker) -> None:
        """Imports may take far longer than a batch, so a short timeout does not apply."""
        watch = Watch(self.timeout and max(self.timeout, STALL_SECONDS), worker.child.name)
        while not worker.is_ready:
            worker.wait(watch)

    def is_full(self) -> bool:
        """Whether the user keeps so many batches that more should be copied out."""
        slabs = size = 0
        for worker in self._workers:
            receiver = worker.child.receiver
            receiver.count_returns()
            slabs, size = slabs + receiver.slabs_held, size + receiver.bytes_held
        return over_cap(slabs, size)

    def submit(self, task: Any) -> Future:
        pickler = wire.TaskPickler(self._classes)
        try:
            pickler.dump(task)
        except Exception as error:
            return Finished(Outcome([], Unsendable.because(error)))
        serial = next(self._serials)
        worker = self._workers[serial % self.workers]
        if not self._in_turn:  # One of them may be slowed by sharing its core with the loop.
            worker = min(worker, *self._workers, key=_Worker.backlog)
        worker.submit(serial, pickler.file.getvalue())
        return _Pending(self, worker, serial)

    def close(self) -> None:
        self._stop.set()
        for worker in self._workers:
            worker.child.process.kill()
        if self._writer.is_alive() and self._writer is not threading.current_thread():
            self._writer.join()
        while self._workers:
            self._workers.pop().child.close()
        self._file.close()
        self._block_file.close()
