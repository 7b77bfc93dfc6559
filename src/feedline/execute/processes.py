"""Runs tasks in fresh Python processes.

They are started with subprocess, not multiprocessing: nothing is forked, the user's script is
not run again, and a daemon process may have them.
"""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

import cloudpickle

from feedline.execute import wire
from feedline.execute.buffers import over_cap
from feedline.execute.errors import unpack_error
from feedline.execute.machine import THREAD_VARIABLES
from feedline.execute.pristine import Pristine
from feedline.execute.protocol import Finished, Future, Job, Outcome, Unsendable
from feedline.execute.replies import Receiver, Reply
from feedline.execute.snapshot import Snapshot
from feedline.execute.worker import Request, Start

_BOOT = (
    "import sys; sys.path[:] = sys.argv[6:]; "
    "from feedline.execute.worker import main; main(*map(int, sys.argv[1:6]))"
)
_DEFAULTS = {
    # glibc would otherwise hand each large sample's pages back, and fault them in for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
    "PYTHONHASHSEED": "0",  # so that all workers agree on hash() and on the order of sets
}


class _Worker:
    def __init__(self, index: int, shared_files: list[int], classes: list[type]) -> None:
        self.index = index
        self.started = False
        self.classes_known = len(classes)
        self.receiver = Receiver(classes)
        self.replies: dict[int, Reply] = {}
        self.unwanted: set[int] = set()
        self.newly_cancelled: list[int] = []
        ours, theirs = socket.socketpair()
        descriptors = theirs.fileno(), *shared_files, self.receiver.file.fileno()
        arguments = [*map(str, (os.getpid(), *descriptors)), *map(str, sys.path)]
        with theirs:
            process = self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env={**_DEFAULTS, **os.environ, **dict.fromkeys(THREAD_VARIABLES, "1")},
                process_group=0,  # Ctrl-C goes to the training process alone
            )
        self.channel = wire.Channel(ours, lambda: process.poll() is None)

    @contextlib.contextmanager
    def watched(self) -> Iterator[wire.Channel]:
        try:
            yield self.channel
        except EOFError:
            raise RuntimeError(f"worker process {self.index} {self._fate()}") from None

    def collect(self) -> None:
        with self.watched() as channel:
            reply: Reply = channel.receive()
        if reply.serial in self.unwanted:
            self.unwanted.remove(reply.serial)
            self.receiver.discard(reply)
        else:
            self.replies[reply.serial] = reply

    def close(self) -> None:
        self.process.wait()
        self.channel.close()
        self.receiver.close()

    def _fate(self) -> str:
        try:
            code = self.process.wait(timeout=2)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if code >= 0:
            return f"exited with code {code}"
        hint = ", which is how the system ends one when memory runs out" * (code == -signal.SIGKILL)
        return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


class _Pending:
    def __init__(self, workers: list[_Worker], worker: _Worker, serial: int) -> None:
        self._workers, self._worker, self._serial = workers, worker, serial

    def done(self) -> bool:
        while self._serial not in self._worker.replies and self._worker.channel.has_news():
            self._worker.collect()
        return self._serial in self._worker.replies

    def result(self) -> Outcome:
        while self._serial not in self._worker.replies:
            self._worker.collect()
        slabs = size = 0
        for worker in self._workers:
            worker.receiver.count_returns()
            slabs, size = slabs + worker.receiver.slabs_held, size + worker.receiver.bytes_held
        reply = self._worker.replies.pop(self._serial)
        return self._worker.receiver.unpack(reply, copy_out=over_cap(slabs, size))

    def cancel(self) -> None:
        if reply := self._worker.replies.pop(self._serial, None):
            self._worker.receiver.discard(reply)
        else:
            self._worker.unwanted.add(self._serial)
            self._worker.newly_cancelled.append(self._serial)


class Processes:
    name = "process"

    def __init__(
        self, job: Job, workers: int, memory_limit: float, pristine: Pristine | None
    ) -> None:
        snapshot = Snapshot(job, pristine)
        if snapshot.size > memory_limit:
            raise MemoryError(
                f"sharing the data with worker processes would take {snapshot.size / 1e9:.1f} GB "
                "more memory. Keep large arrays in a memmap, which workers share at no cost"
            )
        self.workers = workers
        self._classes = snapshot.classes
        self._serials = itertools.count()
        self._workers: list[_Worker] = []
        self._file, self._shelves = wire.anonymous_file(), wire.anonymous_file()
        self._stop = threading.Event()
        self._failure: Exception | None = None
        self._writer = threading.Thread(target=self._share, args=(snapshot,), daemon=True)
        try:
            shared_files = [self._file.fileno(), self._shelves.fileno()]
            for index in range(workers):
                self._workers.append(_Worker(index, shared_files, snapshot.classes))
            self._writer.start()
        except BaseException:
            self.close()
            raise

    def _share(self, snapshot: Snapshot) -> None:
        """Copies the data while the workers boot, then tells them to load it."""
        try:
            snapshot.write(self._file.fileno(), self._stop)
            settings = wire.Settings.here()
            for worker in self._workers:
                with worker.watched() as channel:
                    channel.send(Start(worker.index, self.workers, snapshot.index_offset, settings))
        except Exception as error:
            self._failure = error

    def ready(self, wait: bool) -> bool:
        self._writer.join(None if wait else 0)
        if self._writer.is_alive():
            return False
        if self._failure:
            raise self._failure
        for worker in self._workers:
            if not worker.started and (wait or worker.channel.has_news()):
                with worker.watched() as channel:
                    failure = channel.receive()
                if failure:
                    raise unpack_error(failure)
                worker.started = True
        return all(worker.started for worker in self._workers)

    def submit(self, task: Any) -> Future:
        pickler = wire.TaskPickler(self._classes)
        try:
            pickler.dump(task)
        except Exception as error:
            return Finished(Outcome([], Unsendable.because(error)))
        serial = next(self._serials)
        worker = self._workers[serial % self.workers]
        unknown, worker.classes_known = self._classes[worker.classes_known :], len(self._classes)
        classes = cloudpickle.dumps(unknown) if unknown else None
        cancelled, worker.newly_cancelled = worker.newly_cancelled, []
        # A dead worker is reported by result(), at the step that it failed to make.
        with contextlib.suppress(EOFError):
            returns = worker.receiver.returns()
            worker.channel.send(
                Request(serial, pickler.file.getvalue(), classes, returns, cancelled)
            )
        return _Pending(self._workers, worker, serial)

    def close(self) -> None:
        self._stop.set()
        for worker in self._workers:
            worker.process.kill()
        if self._writer.is_alive() and self._writer is not threading.current_thread():
            self._writer.join()
        while self._workers:
            self._workers.pop().close()
        self._file.close()
        self._shelves.close()
