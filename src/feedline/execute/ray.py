"""Runs tasks on actors in the user's Ray cluster."""

import os
import sys
from typing import Any

import cloudpickle

from feedline import checks
from feedline.execute import wire
from feedline.execute.buffers import Pool
from feedline.execute.errors import pack_error, unpack_error
from feedline.execute.pickling import pickle_job
from feedline.execute.protocol import (
    MOST_ATTEMPTS,
    Finished,
    Future,
    Job,
    Outcome,
    Place,
    Unsendable,
)
from feedline.execute.shelf import Shelf
from feedline.tensors import Array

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
    def __init__(
        self, index: int, workers: int, settings: wire.Settings, job: tuple[bytes, list[Array]]
    ) -> None:
        self._failure = None
        try:
            settings.apply()
            reader = wire.Reader(job[0], array=job[1].__getitem__, shelf=lambda n, _: Shelf(n))
            make, self._classes = reader.load(), reader.load()
            self._run = make(Place("ray", index, workers, Pool().alloc))
        except Exception as error:
            error.add_note("Raised while a Ray actor was loading the dataset")
            self._failure = pack_error(error, cloudpickle.dumps)

    def failure(self) -> Any:
        return self._failure

    def run(self, message: tuple[bytes, bytes]) -> Any:
        try:
            outcome = self._run(_loads(message, self._classes))
            error, outcome.error = outcome.error, None
            return _dumps(outcome, self._classes), error and pack_error(error, cloudpickle.dumps)
        except BaseException as error:
            return None, self._failure or pack_error(error, cloudpickle.dumps)


class _Pending:
    def __init__(self, pool: "Actors", index: int, message: tuple[bytes, bytes]) -> None:
        self._pool, self._index, self._message = pool, index, message
        self._send()

    def _send(self) -> None:
        self._actor = self._pool.actors[self._index]
        self._reference = self._actor.run.remote(self._message)

    def done(self) -> bool:
        return bool(self._pool.ray.wait([self._reference], timeout=0)[0])

    def result(self) -> Outcome:
        ray, attempts = self._pool.ray, 0
        while True:
            try:
                message, error = ray.get(self._reference)
                break
            except ray.exceptions.RayError as lost:
                if self._actor is self._pool.actors[self._index]:
                    if (attempts := attempts + 1) == MOST_ATTEMPTS:
                        raise RuntimeError(
                            f"a Ray actor was lost {attempts} times: {lost}"
                        ) from None
                    checks.warn(f"Ray actor {self._index} was lost. Its batches are made again")
                    self._pool.replace(self._index)
                self._send()
        outcome: Outcome = _loads(message, self._pool.classes) if message else Outcome([])
        outcome.error = error and unpack_error(error)
        return outcome

    def cancel(self) -> None:
        pass


class Actors:
    name = "ray"

    def __init__(self, job: Job, workers: int | None) -> None:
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
        kind = self.ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_Actor)
        return kind.remote(index, self.workers, wire.Settings.here(), self._job)

    def replace(self, index: int) -> None:
        self.ray.kill(self.actors[index])
        self.actors[index] = self._start(index)

    def ready(self, wait: bool) -> bool:
        for failure in filter(
            None, self.ray.get([actor.failure.remote() for actor in self.actors])
        ):
            raise unpack_error(failure)
        return True

    def submit(self, task: Any) -> Future:
        try:
            message = _dumps(task, self.classes)
        except Exception as error:
            return Finished(Outcome([], Unsendable.because(error)))
        self._sent += 1
        return _Pending(self, self._sent % self.workers, message)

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
