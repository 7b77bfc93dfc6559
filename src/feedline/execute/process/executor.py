"""Runs tasks in fresh Python processes, and makes them again if one is lost."""

import collections
import contextlib
import io
import itertools
import resource
import threading

import cloudpickle

from feedline.common import checks
from feedline.execute.buffers import over_cap
from feedline.execute.machine import spare_memory
from feedline.execute.process import wire
from feedline.execute.process.child import Child
from feedline.execute.process.errors import unpack_error
from feedline.execute.process.pickling import JobPickler
from feedline.execute.process.replies import Reply
from feedline.execute.process.snapshot import Snapshot
from feedline.execute.process.worker import Load, Request
from feedline.execute.protocol import MOST_ATTEMPTS, Finished, Future, Outcome, Task, Unsendable
from feedline.execute.watch import SAMPLE, STALL_SECONDS, Marker, Watch

_MOST_FAILED_STARTS = 5
_MOST_SLOTS = 2**28
_BARE_WORKER_BYTES = 64 * 2**20
_DESCRIPTORS_PER_WORKER = 8  # A worker takes 3, and the rest are left to the program.


class _SharedJob:
    """The files and the classes that a pool's workers share. They change with the job."""

    def __init__(self) -> None:
        self.file, self.blocks = wire.anonymous_file(), wire.anonymous_file()
        """The snapshot, and the cache of decoded blocks."""
        self.classes: list[type] = []
        self.index_offset = self.classes_sent = self.first_slot = self._slots = 0

    def replace(self, pickler: JobPickler, snapshot: Snapshot) -> None:
        """The snapshot has yet to be written. Workers may still map the old one, and its blocks."""
        _close(self.file)
        self.file, self.index_offset = wire.anonymous_file(), snapshot.index_offset
        wire.OPEN_HANDLES.update((self.file, self.blocks))
        self.classes[:], self.classes_sent = pickler.classes, len(pickler.classes)
        self.first_slot, self._slots = (self.first_slot + self._slots) % _MOST_SLOTS, pickler.slots


def _close(*files: io.FileIO) -> None:
    for file in files:
        file.close()
    wire.OPEN_HANDLES.difference_update(files)


class _Worker:
    """One worker of the pool. It replaces its process when that is lost, and resends its tasks."""

    def __init__(self, pool: "Processes", index: int) -> None:
        self._index, self._job, self._stop = index, pool.job, pool.stop
        self.assigned: dict[int, tuple[int, bytes]] = {}
        """By serial: the size of the pool when the task was submitted, and the task's pickle."""
        self.halted: dict[int, Outcome] = {}
        self.to_cancel: collections.deque[int] = collections.deque()
        """The serials of cancelled tasks. The garbage collector may add some from any thread."""
        self._deaths: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._losses: list[str] = []
        """Warnings that wait for the replacement. If it cannot load the job, its error has the
        true cause: a mapped file that is cut short kills a worker with a bus error."""
        self.restarts = self._failed_starts = 0
        self._spawn()

    def _spawn(self) -> None:
        self.child = Child(self._index, self._job.blocks.fileno(), self._job.classes)
        self.is_ready = False
        self.replies: dict[int, Reply] = {}
        self._cancelled: list[int] = []

    def begin(self) -> None:
        """Tells the process to load the snapshot, which must be written by now."""
        self._drop_cancelled()
        job, cancelled, self._cancelled = self._job, self._cancelled, []
        self.is_ready, self._classes_known = False, job.classes_sent
        self._post(
            Load(self._index, job.index_offset, job.first_slot, cancelled), job.file.fileno()
        )
        for serial in self.assigned:
            self._request(serial)

    def submit(self, serial: int, workers: int, task: bytes) -> None:
        self._drop_cancelled()
        self.assigned[serial] = workers, task
        self._request(serial)

    def backlog(self) -> tuple[bool, int]:
        """Whether another task would take much more memory, and how many are unfinished."""
        self._drop_cancelled()
        while self.is_ready and self.assigned and self.child.channel.is_readable():
            self.collect()
        tasks = len(self.assigned)
        return self.child.receiver.is_full(tasks), tasks - len(self.replies)

    def is_idle(self) -> bool:
        self._drop_cancelled()
        return not self.assigned

    def _request(self, serial: int) -> None:
        known = self._job.classes
        unknown, self._classes_known = known[self._classes_known :], len(known)
        classes = cloudpickle.dumps(unknown) if unknown else None
        cancelled, self._cancelled = self._cancelled, []
        returned = self.child.receiver.returns()
        self._post(Request(serial, *self.assigned[serial], classes, returned, cancelled))

    def _post(self, message: object, *files: int) -> None:
        with contextlib.suppress(EOFError):  # A death is dealt with when a reply is awaited.
            self.child.channel.post(message, files)

    def _drop_cancelled(self) -> None:
        while self.to_cancel:
            serial = self.to_cancel.popleft()
            self.assigned.pop(serial, None)
            self.halted.pop(serial, None)
            if reply := self.replies.pop(serial, None):
                self.child.receiver.discard(reply)
            else:
                self._cancelled.append(serial)

    def collect(self) -> None:
        try:
            message = self.child.channel.receive()
        except EOFError:
            self._handle_death()
            return
        if not isinstance(message, Reply):
            if message:
                raise unpack_error(message)
            self.is_ready, self._failed_starts = True, 0
            while self._losses:
                checks.warn(self._losses.pop(0))
        elif message.serial in self.assigned:
            self.replies[message.serial] = message
        else:
            self.child.receiver.discard(message)

    def wait(self, watch: Watch) -> None:
        """Waits for one message, or a little while. A process that is stuck is replaced."""
        if self.child.channel.is_readable(watch.pause):
            self.collect()
        elif not self.is_ready:
            if error := watch.check(Marker(), self.child.stack):
                raise error
        elif error := watch.check(marker := self.child.marker(), self.child.stack):
            self._replace(marker, error)

    def _handle_death(self) -> None:
        if self._stop.is_set():  # Another thread has closed the pool.
            raise EOFError
        reason, marker = self.child.exit_reason(), self.child.marker()
        self._failed_starts += not self.is_ready
        if self._failed_starts == _MOST_FAILED_STARTS:
            raise RuntimeError(f"{reason} while loading the dataset, {self._failed_starts} times")
        self._deaths[marker[:SAMPLE]] += marker.task in self.assigned
        if self._deaths[marker[:SAMPLE]] < MOST_ATTEMPTS:
            self._replace(marker, None)
            self._losses.append(f"W{reason[1:]}{marker.at_sample}. Another now makes its batches")
            return
        error = RuntimeError(f"{reason}. That has happened {MOST_ATTEMPTS} times{marker.at_sample}")
        if self.child.process.poll() is not None and (stack := self.child.stack()):
            error.add_note(stack)
        self._replace(marker, error)

    def _replace(self, marker: Marker, error: Exception | None) -> None:
        if error and self.assigned.pop(marker.task, None):
            self.halted[marker.task] = Outcome([], error, halted_at=marker)
        self.child.close()
        self.restarts += 1
        self._spawn()
        self.begin()


class _Pending:
    """The future of a task that is assigned to one worker."""

    def __init__(self, pool: "Processes", worker: _Worker, serial: int) -> None:
        self._pool, self._worker, self._serial = pool, worker, serial

    def _is_finished(self) -> bool:
        return self._serial in self._worker.replies or self._serial in self._worker.halted

    def done(self) -> bool:
        while not self._is_finished() and self._worker.child.channel.is_readable():
            self._worker.collect()
        return self._is_finished()

    def result(self) -> Outcome:
        worker, child, watch = self._worker, None, None
        while not self._is_finished():
            if worker.child is not child or watch is None:
                self._pool.await_start(worker)
                child, watch = worker.child, Watch(self._pool.timeout, worker.child.name)
            worker.wait(watch)
        if halted := worker.halted.pop(self._serial, None):
            return halted
        del worker.assigned[self._serial]
        return worker.child.receiver.unpack(worker.replies.pop(self._serial), self._pool.is_full())

    def cancel(self) -> None:
        self._worker.to_cancel.append(self._serial)


class Processes:
    """The executor of processes. A task goes to the least busy one, unless it names its worker."""

    name = "process"

    def __init__(
        self,
        job: JobPickler,
        workers: int,
        timeout: float | None,
        memory_limit: float,
        may_refuse: bool,
    ) -> None:
        """It starts fewer workers if memory is short: one at least, unless it `may_refuse`."""
        snapshot = Snapshot(job)
        if may_refuse and snapshot.size > memory_limit:
            raise MemoryError(
                f"sharing the data with worker processes would take {snapshot.size / 1e9:.1f} GB "
                "more memory. Keep large arrays in a memmap, which workers share at no cost"
            )
        # Python objects are copied into each worker, where they are larger than in a pickle.
        each = _BARE_WORKER_BYTES + 4 * (snapshot.size - snapshot.index_offset)
        self.workers = self._wanted = max(
            1, int(min(workers, (memory_limit - snapshot.size) / each))
        )
        self.timeout, self.job = timeout, _SharedJob()
        self.job.replace(job, snapshot)
        self.stop = threading.Event()
        self._serials = itertools.count()
        self._workers: list[_Worker] = []
        self._retired_restarts = 0
        self._failure: Exception | None = None
        self._writer = threading.Thread(target=self._share, args=(snapshot,), daemon=True)
        try:
            self._workers += (_Worker(self, index) for index in range(self.workers))
            self._writer.start()
        except BaseException:
            self.close()
            raise

    @property
    def restarts(self) -> int:
        return self._retired_restarts + sum(worker.restarts for worker in self._workers)

    def _share(self, snapshot: Snapshot) -> None:
        """Copies the data while the workers boot, then tells them to load it."""
        try:
            snapshot.write(self.job.file.fileno(), self.stop)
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
            elif not worker.is_ready and worker.child.channel.is_readable():
                worker.collect()
        if is_ready := all(worker.is_ready for worker in self._workers):
            self.workers = self._wanted
        return is_ready

    def load(self, job: JobPickler) -> None:
        self.ready(wait=True)
        if (snapshot := Snapshot(job)).size > spare_memory() / 2:
            raise MemoryError("the old job must go before the new one is shared")
        for worker in self._workers:
            worker.to_cancel += [*worker.assigned, *worker.halted]
        self.job.replace(job, snapshot)
        self._share(snapshot)
        self.ready(wait=True)

    def resize(self, workers: int) -> None:
        """New workers get tasks once `ready` has said so. Retired ones first finish theirs."""
        count = len(self._workers)
        each = max(_BARE_WORKER_BYTES, *(worker.child.memory() for worker in self._workers))
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = min(count + spare_memory() / 2 / each, descriptors / _DESCRIPTORS_PER_WORKER)
        self._wanted = int(min(workers, max(count, most)))
        self.workers = min(self.workers, self._wanted)
        for index in range(count, self._wanted):
            self._workers.append(_Worker(self, index))
            self._workers[-1].begin()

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

    def submit(self, task: Task) -> Future:
        pickler = wire.TaskPickler(self.job.classes)
        try:
            pickler.dump(task)
        except Exception as error:
            return Finished(Outcome([], Unsendable.because(error)))
        while len(self._workers) > self._wanted and self._workers[-1].is_idle():
            self._retired_restarts += self._workers[-1].restarts
            self._workers.pop().child.close()
        serial, index = next(self._serials), task.worker
        if index is None:  # The least busy, since one may be slowed by sharing the loop's core.
            in_turn = ((serial + n) % self.workers for n in range(self.workers))
            index = min(in_turn, key=lambda n: self._workers[n].backlog())
        self._workers[index].submit(serial, self.workers, pickler.file.getvalue())
        return _Pending(self, self._workers[index], serial)

    def close(self) -> None:
        self.stop.set()
        for worker in self._workers:
            worker.child.process.kill()
        if self._writer.is_alive() and self._writer is not threading.current_thread():
            self._writer.join()
        while self._workers:
            self._workers.pop().child.close()
        _close(self.job.file, self.job.blocks)
