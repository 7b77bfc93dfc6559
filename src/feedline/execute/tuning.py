"""Chooses the executor, by the user's word or by measuring."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple, TypeAlias

from feedline.common import checks
from feedline.execute.inline import Inline
from feedline.execute.machine import spare_memory, usable_cpus
from feedline.execute.process.lazy_handles import LazyHandles
from feedline.execute.protocol import Executor, Job, Outcome
from feedline.execute.threads import Threads

EXECUTORS = ("auto", "inline", "thread", "process", "ray")
Work: TypeAlias = Literal["copying", "decoding", "user code"]
_MOST_WORKERS = {"copying": 4, "decoding": 32, "user code": 16}
# Loading time, in seconds, that must pass inline before workers are worth their start.
_PATIENCE = {"thread": 0.02, "process": 0.25}
_NEGLIGIBLE_SHARE = 0.02
# The wait with workers, as a share of that inline, below which they are kept. Threads cost little
# and overlap the user's step, so a tie goes to them.
_WORTH_KEEPING = {"thread": 1.05, "process": 0.92}
_RETRY_FACTOR = {"thread": 4, "process": 20}


class ExecutorOptions(NamedTuple):
    executor: str
    workers: int | None
    prefetch: int | None
    timeout: float | None
    in_turn: bool = False
    """Whether processes take single batches in strict turn, for code that has state in each."""

    @classmethod
    def checked(cls, executor: str, workers: Any, prefetch: Any, timeout: Any) -> "ExecutorOptions":
        ahead = checks.whole_or_auto("prefetch", prefetch)
        checks.one_of("executor", executor, EXECUTORS)
        count = checks.whole_or_auto("workers", workers)
        if executor == "inline" and count:
            raise ValueError(f"executor='inline' has no workers, but workers={count}; drop either")
        if executor == "process" and count != 0 and os.name != "posix":
            raise ValueError("worker processes need Linux or macOS; use executor='thread'")
        nothing_to_gain = (executor, count, ahead) == ("auto", None, 0)
        return cls(
            "inline" if count == 0 or nothing_to_gain else executor,
            count,
            ahead,
            checks.seconds("timeout", timeout),
        )


class Timing(NamedTuple):
    """One task, as the consumer experienced it."""

    batches: int
    waited: float
    reading: float
    """A further wait, for a stream's records. Workers cannot shorten it, but may lengthen it."""
    probes: Callable[[], list[Any]]
    """Gives small tasks that between them run all of the user's code."""
    batches_per_epoch: Callable[[], int | None]


@dataclasses.dataclass
class _Window:
    began: float = dataclasses.field(default_factory=time.perf_counter)
    tasks: int = 0
    batches: int = 0
    waited: float = 0.0
    reading: float = 0.0

    def add(self, timing: Timing) -> None:
        self.tasks += 1
        self.batches += timing.batches
        self.waited += timing.waited
        self.reading += timing.reading

    @property
    def cost(self) -> float:
        return (self.waited + self.reading) / self.batches

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began


_Measuring: TypeAlias = Generator[None, Timing, Any]


class Tuner:
    """Owns the executors. `executor` may be another one after each call of `observe`."""

    def __init__(
        self, job: Job, choice: ExecutorOptions, work: Work, same: Callable[[Any, Any], bool]
    ) -> None:
        self._job, self._same = job, same
        self._is_auto, self._in_turn = choice.executor == "auto", choice.in_turn
        self._timeout, self._earlier_restarts = choice.timeout, 0
        self.executor: Executor = Inline(job, choice.timeout, work == "user code")
        self.reason = f"as asked, with workers={choice.workers or 0}"
        self._inline = self.executor
        self._workers: Executor | None = None
        self._measuring: _Measuring | None = None
        self._lazy_handles: LazyHandles | None = None
        # User code may not be thread-safe, so only the user may put it on threads.
        user_code = work == "user code"
        natural = "process" if user_code else "thread"
        self._kind = natural if choice.executor == "auto" else choice.executor
        if self._kind == "inline" or (self._kind == "process" and os.name != "posix"):
            return
        self._wanted = choice.workers
        self._count = choice.workers or min(usable_cpus(), _MOST_WORKERS[work])
        self.reason = f"as asked, with workers={choice.workers or 'auto'}"
        if choice[:2] == ("auto", None):
            self.reason = "too little has been loaded yet for workers to pay"
            self._lazy_handles = LazyHandles(job) if user_code else None
            self._measuring = self._measure()
            next(self._measuring)
            return
        try:
            workers = self._start(float("inf"))
            workers.ready(wait=True)
            self.executor = workers
        except BaseException as error:
            if not (isinstance(error, Exception) and self.give_up_workers(error)):
                self.close()
                raise

    @property
    def settled(self) -> bool:
        return self._measuring is None

    def observe(self, timing: Timing) -> None:
        if self._measuring is None:
            return
        try:
            self._measuring.send(timing)
        except StopIteration:
            self._measuring = None
        except Exception as error:
            self.give_up_workers(error)

    def give_up_workers(self, reason: Exception) -> bool:
        """Goes inline for good, unless the user named the executor."""
        if self._is_auto:
            self._measuring, self.reason = None, str(reason)
            self._stop_workers()
            checks.warn(f"Loading stays in this process, which may be slower: {reason}")
        return self._is_auto

    @property
    def restarts(self) -> int:
        return self._earlier_restarts + (self._workers.restarts if self._workers else 0)

    def close(self) -> None:
        self._measuring = None
        self._stop_workers()
        self._inline.close()

    def _stop_workers(self) -> None:
        self._earlier_restarts = self.restarts
        workers, self._workers, self.executor = self._workers, None, self._inline
        if workers:
            workers.close()

    def _start(self, memory_limit: float) -> Executor:
        # Imported late: most loaders need neither, and every import would pay for them.
        if self._kind == "thread":
            self._workers = Threads(self._job, self._count, self._timeout)
        elif self._kind == "ray":
            from feedline.execute.ray import Actors

            self._workers = Actors(self._job, self._wanted, self._timeout)
        else:
            from feedline.execute.process.executor import Processes

            self._workers = Processes(
                self._job,
                self._count,
                self._timeout,
                memory_limit,
                self._lazy_handles,
                self._in_turn,
            )
        return self._workers

    def _measure(self) -> _Measuring:
        """Times inline, tries workers once they seem worth it, and keeps the faster."""
        patience = _PATIENCE[self._kind]
        yield  # The first task also pays for imports and cold caches.
        while True:
            inline = yield from self._time_inline(patience)
            if inline.waited < _NEGLIGIBLE_SHARE * inline.elapsed:
                self.reason = "loading takes too little of the time for workers to pay"
                continue
            self.reason = f"trying {self._kind} workers"
            workers = self._start(spare_memory() / 2)
            while not workers.ready(wait=False):
                yield
            if self._kind == "process":
                for task in (yield).probes():
                    yield from self._verify(workers, task)
            self.executor = workers
            enough = _WORTH_KEEPING[self._kind] * inline.cost
            cost = yield from self._time_workers(workers)
            if cost >= enough:  # Large buffers may still have been faulting their pages in.
                cost = yield from self._time_workers(workers)
            self.reason = (
                f"a batch meant a wait of {inline.cost * 1e3:.3g} ms inline, and "
                f"{cost * 1e3:.3g} ms with {self._kind} workers"
            )
            if cost < enough:
                return
            self._stop_workers()
            patience *= _RETRY_FACTOR[self._kind]  # The loss may have been noise.

    def _time_inline(self, patience: float) -> _Measuring:
        window = _Window()
        while window.waited < patience:
            timing = yield
            window.add(timing)
            # An epoch that is long, or of unknown length, is reason enough to start sooner.
            if (
                self._kind == "process"
                and window.waited > patience / 5
                and (window.cost * (timing.batches_per_epoch() or math.inf) > 8 * patience)
            ):
                break
        return window

    def _time_workers(self, workers: Executor) -> _Measuring:
        in_flight = 2 * workers.workers + 1
        for _ in range(3 * in_flight):  # until the ring is full and its buffers are warm
            yield
        window = _Window()
        while window.tasks < 4 * in_flight or window.elapsed < max(_PATIENCE[self._kind], 0.1):
            window.add((yield))
        return window.cost

    def _verify(self, workers: Executor, task: Any) -> _Measuring:
        """A fresh process lacks what the program set up at run time, which may change the data."""
        pending = [workers.submit(task), workers.submit(task)]
        while not all(each.done() for each in pending):
            yield
        theirs, others = (each.result() for each in pending)
        ours = self._inline.submit(task).result()
        if theirs.error and not ours.error:
            raise RuntimeError(f"a batch failed in a worker process only: {theirs.error!r}")
        # Workers that differ from each other draw fresh randomness, of which nothing is promised.
        if self._agree(ours, theirs) or not self._agree(theirs, others):
            return
        if self._agree(ours, self._inline.submit(task).result()):
            raise RuntimeError(
                "a worker process made another batch from the same rows. The dataset depends on "
                "something set at run time, such as a module's variable; set it in worker_init"
            )
        raise RuntimeError(
            "the dataset keeps state, such as a random generator, that every worker would repeat. "
            "Draw from random_map's rng or the global generators, or reseed it in worker_init"
        )

    def _agree(self, one: Outcome, other: Outcome) -> bool:
        return self._same(one.batches, other.batches)
