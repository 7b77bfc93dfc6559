"""What executors and the tasks that they run know of each other."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

from feedline.common.tensors import Alloc
from feedline.execute.machine import run_queue_seconds
from feedline.execute.watch import BATCH, IDLE, SAMPLE, Marker

MOST_ATTEMPTS = 3
"""How often a task is tried when its worker is lost each time."""
WAITING_BELOW = 0.5
"""Work that needs a core for less than this share of its time counts as waiting."""


@dataclasses.dataclass(slots=True)
class WorkerContext:
    """What a task may use of the worker that runs it. Inline counts as one worker."""

    job: Any
    """What all tasks share, such as the dataset. It is sent to each worker once."""
    executor: str
    id: int
    workers: int
    alloc: Alloc
    marker: memoryview
    """The task keeps its batch and sample up to date here, to locate a hang or a crash."""
    reload: Callable[[], Any] | None = None
    """In a worker process, gives a fresh copy of the job as it was sent."""
    is_initialised: bool = False
    """Whether the user's `worker_init` has run here."""
    keeps_state: bool = False
    """Set by work that goes on where its last task left off, and so can never be run twice."""
    run_queue_seconds: float = 0.0
    """The last reading of how long this worker has waited for a free core."""


@dataclasses.dataclass(slots=True)
class Outcome:
    """The results of a task's first items. Some are missing if it failed or ran long."""

    results: list[Any]
    error: BaseException | None = None
    """Raised by the item after the last result."""
    load: float = 1.0
    """The work done, as a multiple of what one task should ideally hold."""
    cut_short: bool = False
    """Whether the error arose within the last item instead, whose result is then partial."""
    halted_at: Marker | None = None
    """Where the worker died or hung. The results before that were lost with it."""
    notes: Any = None
    """Anything else that the task reports."""
    busy: float = 1.0
    """The share of the task's time that it needed a core, as opposed to waiting for I/O."""
    draws: Sequence[Any] = ()
    """From a worker process: a `Draw` for each generator of the job's that the task drew from."""
    imported: Sequence[str] = ()
    """From a worker process: the modules of the user's that it first imported within a task."""


class Task(Protocol):
    """A run of items, such as batches or blocks of records, that one worker takes in turn."""

    @property
    def worker(self) -> int | None:
        """The worker process that must run it, or None for any."""

    def __len__(self) -> int: ...

    def part(self, first: int, last: int) -> Self: ...

    def run(self, context: WorkerContext) -> Outcome:
        """An Exception goes into the outcome, and is not raised."""


class Future(Protocol):
    """A submitted task."""

    def done(self) -> bool: ...

    def result(self) -> Outcome: ...

    def cancel(self) -> object: ...


class Finished(NamedTuple):
    """The future of an outcome that is already known."""

    outcome: Outcome

    def done(self) -> bool:
        return True

    def result(self) -> Outcome:
        return self.outcome

    def cancel(self) -> None:
        pass


class Executor(Protocol):
    """Runs tasks. It notices timeouts and lost workers, and knows nothing of datasets."""

    name: str
    workers: int
    """0 if a task runs only when its result is asked for."""

    @property
    def restarts(self) -> int: ...

    def submit(self, task: Task) -> Future: ...

    def close(self) -> None: ...


class WorkerPool(Executor, Protocol):
    """An executor with workers."""

    def ready(self, wait: bool) -> bool:
        """Whether all workers have started. Raises if they cannot."""

    def resize(self, workers: int) -> None:
        """Starts or retires workers. It may start fewer than asked, if memory is short."""

    def load(self, job: Any) -> None:
        """Gives the workers a changed job. The futures of earlier tasks must then be dropped."""


class Unsendable(TypeError):
    """A task could not be pickled for a worker process."""

    @classmethod
    def because(cls, error: Exception) -> "Unsendable":
        return cls(
            f"a record of the stream cannot be sent to worker processes ({error}). "
            "Yield plain data, or use workers=0 or executor='thread'"
        )


def run_timed(task: Task, context: WorkerContext) -> Outcome:
    """Runs the task, and notes how busy it kept its core."""
    context.marker[BATCH], context.marker[SAMPLE] = 0, IDLE
    # The work may be done on a library's own threads, as a tokenizer's is.
    cpu_time = time.thread_time if context.executor == "thread" else time.process_time
    began, cpu_before = time.perf_counter(), cpu_time()
    outcome = task.run(context)
    busy, elapsed = cpu_time() - cpu_before, max(time.perf_counter() - began, 1e-9)
    # On a crowded machine, CPU work would pass for waiting. Threads do not check for that, as
    # reading a file would cost them the GIL.
    if busy < WAITING_BELOW * elapsed and context.executor != "thread":
        before, context.run_queue_seconds = context.run_queue_seconds, run_queue_seconds()
        busy += max(context.run_queue_seconds - before, 0)
    outcome.busy = min(busy / elapsed, 1.0)
    return outcome
