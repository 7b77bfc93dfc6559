"""Runs tasks on actors in the user's Ray cluster."""

import functools
import os
import sys
import threading
from typing import Any

import cloudpickle

from feedline.common import checks
from feedline.common.tensors import Array
from feedline.execute.buffers import Pool
from feedline.execute.process import wire
from feedline.execute.process.errors import pack_error, unpack_error
from feedline.execute.process.pickling import JobPickler, unpickle_job
from feedline.execute.process.resident import Resident
from feedline.execute.process.settings import Settings
from feedline.execute.protocol import (
    MOST_ATTEMPTS,
    Finished,
    Future,
    Outcome,
    Task,
    Unsendable,
    WorkerContext,
)
from feedline.execute.shared_block_cache import SharedBlockCache
from feedline.execute.watch import TASK, Marker, Watch, blank_marker, stack_of

ray = checks.needs("ray", "executor='ray'")
_MOST_ACTORS = 32


def _dumps(value: Any, classes: list[type]) -> tuple[bytes, bytes]:
    """Classes of the job go by number, so that batches come back with the user's own types."""
    pickler = wire.TaskPickler(known := list(classes))
    pickler.dump(value)
    return pickler.file.getvalue(), cloudpickle.dumps(known[len(classes) :])


def _loads(message: tuple[bytes, bytes], classes: list[type]) -> Any:
    known = [*classes, *cloudpickle.loads(message[1])]
    return wire.Reader(message[0], type=known.__getitem__).load()


def _is_ready(reference: Any, seconds: float) -> bool:
    return bool(ray.wait([reference], timeout=seconds)[0])


class _Actor:
    """One worker in the cluster."""

    def __init__(self, index: int, workers: int) -> None:
        self._index, self._workers = index, workers
        self._marker, self._thread = blank_marker(), 0

    def load(self, job: tuple[bytes, Settings, list[Array]]) -> Any:
        """Gives the error that stopped the loading, if one did."""
        data, settings, arrays = job
        restore = functools.partial(
            unpickle_job,
            data,
            settings,
            array=arrays.__getitem__,
            shared_blocks=lambda slots, _: SharedBlockCache(slots),
        )
        self._failure = None
        try:
            self._resident = Resident(restore, self._index)
            self._context = WorkerContext(
                self._resident.job, "ray", self._index, self._workers, Pool().alloc, self._marker
            )
        except Exception as error:
            error.add_note("Raised while a Ray actor was loading the dataset")
            self._failure = pack_error(error, cloudpickle.dumps)
        return self._failure

    # A ray:// client refuses the group as an option of a call. Its server imports this class
    # afresh, so the group must be part of the definition.
    @ray.method(concurrency_group="report")  # type: ignore[untyped-decorator]
    def report(self) -> tuple[Marker, str]:
        return Marker(*self._marker), stack_of(self._thread)

    def run(self, serial: int, message: tuple[bytes, bytes]) -> Any:
        self._marker[TASK], self._thread = serial, threading.get_ident()
        try:
            classes = self._resident.classes
            outcome = self._resident.run(_loads(message, classes), self._context)
            error, outcome.error = outcome.error, None
            return _dumps(outcome, classes), error and pack_error(error, cloudpickle.dumps)
        except BaseException as error:
            return None, self._failure or pack_error(error, cloudpickle.dumps)


class _Pending:
    """The future of a task on one actor. It sends the task again if the actor is lost."""

    def __init__(self, pool: "Actors", serial: int, message: tuple[bytes, bytes]) -> None:
        self._pool, self._serial, self._message = pool, serial, message
        self._index = serial % pool.workers
        self._send()

    def _send(self) -> None:
        self._actor, self._started = self._pool.actors[self._index]
        self._reference = self._actor.run.remote(self._serial, self._message)

    def done(self) -> bool:
        return _is_ready(self._reference, 0)

    def result(self) -> Outcome:
        pool, attempts = self._pool, 0
        while True:
            try:
                return self._await()
            except ray.exceptions.RayError as lost:
                if self._actor is pool.actors[self._index][0]:
                    pool.replace(self._index)
                    if (attempts := attempts + 1) == MOST_ATTEMPTS:
                        return Outcome(
                            [], RuntimeError(f"a Ray actor was lost {attempts} times: {lost}")
                        )
                    checks.warn(f"Ray actor {self._index} was lost. Another now makes its batches")
                self._send()

    def _await(self) -> Outcome:
        pool = self._pool
        if not _is_ready(self._reference, 0.1):
            ray.get(self._started)  # Imports may take far longer than a batch, so are not timed.
            watch = Watch(pool.timeout, f"Ray actor {self._index}")
            # An actor that holds the GIL cannot report, so its last report stands.
            report, marker, stack = None, Marker(self._serial), "it does not answer"
            while not _is_ready(self._reference, watch.pause):
                if _is_ready(report := report or self._actor.report.remote(), watch.pause):
                    (marker, stack), report = ray.get(report), None
                if stuck := watch.check(marker, stack.__str__):
                    pool.replace(self._index)
                    if marker.task == self._serial:
                        return Outcome([], stuck, halted_at=marker)
                    self._send()
                    return self._await()
        message, error = ray.get(self._reference)
        outcome: Outcome = _loads(message, pool.classes) if message else Outcome([])
        outcome.error = error and unpack_error(error)
        return outcome

    def cancel(self) -> None:
        pass


class Actors:
    """The executor of Ray actors. Their number is fixed."""

    name = "ray"

    def __init__(self, job: JobPickler, workers: int | None, timeout: float | None) -> None:
        self.timeout, self.restarts = timeout, 0
        if not ray.is_initialized():
            _join()
        self.workers = workers or max(
            1, min(int(ray.cluster_resources().get("CPU", 1)), _MOST_ACTORS)
        )
        self._sent = 0
        self.actors: list[tuple[Any, Any]] = []
        self.load(job)
        self.actors = list(map(self._start, range(self.workers)))

    def load(self, job: JobPickler) -> None:
        self.classes = job.classes
        self._job = ray.put((job.file.getvalue(), job.settings, job.arrays))
        self.actors = [(actor, actor.load.remote(self._job)) for actor, _ in self.actors]
        self.ready(wait=True)

    def _start(self, index: int) -> tuple[Any, Any]:
        """An actor, and the reference to how its start went."""
        # They reserve no CPU, so that a second loader never waits for the first to end.
        kind = ray.remote(
            num_cpus=0, scheduling_strategy="SPREAD", concurrency_groups={"report": 1}
        )(_Actor)
        actor = kind.remote(index, self.workers)
        return actor, actor.load.remote(self._job)

    def replace(self, index: int) -> None:
        ray.kill(self.actors[index][0])
        self.actors[index] = self._start(index)
        self.restarts += 1

    def ready(self, wait: bool) -> bool:
        for failure in filter(None, ray.get([started for _, started in self.actors])):
            raise unpack_error(failure)
        return True

    def resize(self, workers: int) -> None:
        pass

    def submit(self, task: Task) -> Future:
        try:
            message = _dumps(task, self.classes)
        except Exception as error:
            return Finished(Outcome([], Unsendable.because(error)))
        self._sent += 1
        return _Pending(self, self._sent, message)

    def close(self) -> None:
        actors, self.actors = self.actors, []
        # After ray.shutdown(), any call would start a new cluster.
        for actor, _ in actors if sys.meta_path and ray.is_initialized() else ():
            ray.kill(actor)


def _join() -> None:
    if os.environ.get("RAY_ADDRESS", "") in ("", "local"):
        raise ConnectionError(
            "executor='ray' has no Ray cluster to join, and never starts one. "
            "Call ray.init() first, or set RAY_ADDRESS to a running one"
        )
    ray.init(address=os.environ["RAY_ADDRESS"])
