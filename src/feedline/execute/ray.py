"""Runs tasks on actors in the user's Ray cluster."""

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
from feedline.execute.process.pickling import pickle_job
from feedline.execute.protocol import (
    MOST_ATTEMPTS,
    Finished,
    Future,
    Outcome,
    Task,
    Unsendable,
    WorkerContext,
    run_timed,
)
from feedline.execute.shared_block_cache import SharedBlockCache
from feedline.execute.watch import TASK, Marker, Watch, blank_marker, stack_of

_MOST_ACTORS = 32


def _dumps(value: Any, classes: list[type]) -> tuple[bytes, bytes]:
    """Classes of the job go by number, so that batches come back with the user's own types."""
    pickler = wire.TaskPickler(known := list(classes))
    pickler.dump(value)
    return pickler.file.getvalue(), cloudpickle.dumps(known[len(classes) :])


def _loads(message: tuple[bytes, bytes], classes: list[type]) -> Any:
    known = [*classes, *cloudpickle.loads(message[1])]
    return wire.Reader(message[0], type=known.__getitem__).load()


class _Actor:
    """One worker in the cluster."""

    def __init__(
        self, index: int, workers: int, settings: wire.Settings, job: tuple[bytes, list[Array]]
    ) -> None:
        self._failure, self._marker, self._thread = None, blank_marker(), 0
        try:
            settings.apply()
            reader = wire.Reader(
                job[0], array=job[1].__getitem__, shared_blocks=lambda n, _: SharedBlockCache(n)
            )
            loaded, self._classes = reader.load(), reader.load()
            self._context = WorkerContext(loaded, "ray", index, workers, Pool().alloc, self._marker)
        except Exception as error:
            error.add_note("Raised while a Ray actor was loading the dataset")
            self._failure = pack_error(error, cloudpickle.dumps)

    def failure(self) -> Any:
        return self._failure

    def report(self) -> tuple[Marker, str]:
        return Marker(*self._marker), stack_of(self._thread)

    def run(self, serial: int, message: tuple[bytes, bytes]) -> Any:
        self._marker[TASK], self._thread = serial, threading.get_ident()
        try:
            outcome = run_timed(_loads(message, self._classes), self._context)
            error, outcome.error = outcome.error, None
            return _dumps(outcome, self._classes), error and pack_error(error, cloudpickle.dumps)
        except BaseException as error:
            return None, self._failure or pack_error(error, cloudpickle.dumps)


class _Pending:
    """The future of a task on one actor. It sends the task again if the actor is lost."""

    def __init__(self, pool: "Actors", serial: int, message: tuple[bytes, bytes]) -> None:
        self._pool, self._serial, self._message = pool, serial, message
        self._index = serial % pool.workers
        self._send()

    def _send(self) -> None:
        self._actor = self._pool.actors[self._index]
        self._reference = self._actor.run.remote(self._serial, self._message)

    def done(self) -> bool:
        return bool(self._pool.ray.wait([self._reference], timeout=0)[0])

    def result(self) -> Outcome:
        pool, attempts = self._pool, 0
        while True:
            try:
                return self._await()
            except pool.ray.exceptions.RayError as lost:
                if self._actor is pool.actors[self._index]:
                    pool.replace(self._index)
                    if (attempts := attempts + 1) == MOST_ATTEMPTS:
                        return Outcome(
                            [], RuntimeError(f"a Ray actor was lost {attempts} times: {lost}")
                        )
                    checks.warn(f"Ray actor {self._index} was lost. Another now makes its batches")
                self._send()

    def _await(self) -> Outcome:
        pool, watch = self._pool, None
        while not pool.ray.wait([self._reference], timeout=watch.pause if watch else 0.1)[0]:
            marker, stack = pool.ray.get(self._actor.report.remote())
            watch = watch or Watch(pool.timeout, f"Ray actor {self._index}")
            if stuck := watch.check(marker, stack.__str__):
                pool.replace(self._index)
                if marker.task == self._serial:
                    return Outcome([], stuck, halted_at=marker)
        message, error = pool.ray.get(self._reference)
        outcome: Outcome = _loads(message, pool.classes) if message else Outcome([])
        outcome.error = error and unpack_error(error)
        return outcome

    def cancel(self) -> None:
        pass


class Actors:
    """The executor of Ray actors. Their number is fixed."""

    name = "ray"

    def __init__(self, job: Any, workers: int | None, timeout: float | None) -> None:
        self.timeout, self.restarts = timeout, 0
        ray = self.ray = checks.needs("ray", "executor='ray'")
        if not ray.is_initialized():
            _join(ray)
        self.workers = workers or max(
            1, min(int(ray.cluster_resources().get("CPU", 1)), _MOST_ACTORS)
        )
        pickler = pickle_job(job, None)
        self.classes = pickler.classes
        self._job = ray.put((pickler.file.getvalue(), pickler.arrays))
        self._sent = 0
        self.actors = list(map(self._start, range(self.workers)))

    def _start(self, index: int) -> Any:
        # They reserve no CPU, so that a second loader never waits for the first to end.
        # The group is set on the method, as a ray:// client refuses it as an option of a call.
        self.ray.method(concurrency_group="report")(_Actor.report)
        kind = self.ray.remote(
            num_cpus=0, scheduling_strategy="SPREAD", concurrency_groups={"report": 1}
        )(_Actor)
        return kind.remote(index, self.workers, wire.Settings.here(), self._job)

    def replace(self, index: int) -> None:
        self.ray.kill(self.actors[index])
        self.actors[index] = self._start(index)
        self.restarts += 1

    def ready(self, wait: bool) -> bool:
        for failure in filter(
            None, self.ray.get([actor.failure.remote() for actor in self.actors])
        ):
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
        for actor in actors if sys.meta_path and self.ray.is_initialized() else ():
            self.ray.kill(actor)


def _join(ray: Any) -> None:
    if os.environ.get("RAY_ADDRESS", "") in ("", "local"):
        raise ConnectionError(
            "executor='ray' has no Ray cluster to join, and never starts one. "
            "Call ray.init() first, or set RAY_ADDRESS to a running one"
        )
    ray.init(address=os.environ["RAY_ADDRESS"])
