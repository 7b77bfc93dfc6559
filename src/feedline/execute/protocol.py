"""What executors and the work they run know of each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from feedline.common.tensors import Alloc
from feedline.execute.watch import Marker

_LONGEST_RUN = 256
MOST_ATTEMPTS = 3
"""At one task, whose worker is lost each time."""


@dataclasses.dataclass(slots=True)
class Outcome:
    """The first batches of a task. It holds fewer than asked if it failed or ran long."""

    batches: list[Any]
    error: BaseException | None = None
    """Raised by the batch after the last one here."""
    load: float = 1.0
    """The work done, as a multiple of what one task should ideally hold."""
    cut_short: bool = False
    """Whether the error arose within the last batch here, which holds the rows before it."""
    halted_at: Marker | None = None
    """Where the worker died or hung. The batches before that were lost with it."""
    notes: Any = None
    """Whatever else the job has to say of them."""


def next_run(run: int, outcome: Outcome) -> int:
    """How many batches the next task should hold, after one of `run`."""
    ideal = int(len(outcome.batches) / max(outcome.load, 1e-9))
    return max(1, min(ideal, 4 * run, _LONGEST_RUN))


class Unsendable(TypeError):
    """A task could not be pickled for a worker process."""

    @classmethod
    def because(cls, error: Exception) -> "Unsendable":
        return cls(
            f"a record of the stream cannot be sent to worker processes ({error}). "
            "Yield plain data, or use workers=0 or executor='thread'"
        )


class WorkerContext(NamedTuple):
    executor: str
    id: int
    workers: int
    alloc: Alloc
    marker: memoryview
    """The job keeps its batch and sample up to date."""


Job = Callable[[WorkerContext], Callable[[Any], Outcome]]
"""Called once in each place that runs tasks. The function it returns never raises an Exception."""


class Future(Protocol):
    def done(self) -> bool: ...

    def result(self) -> Outcome: ...

    def cancel(self) -> object: ...


class Finished(NamedTuple):
    """The future of an outcome that is at hand."""

    outcome: Outcome

    def done(self) -> bool:
        return True

    def result(self) -> Outcome:
        return self.outcome

    def cancel(self) -> None:
        pass


class Executor(Protocol):
    name: str
    workers: int
    """0 if tasks run only when their result is asked for."""

    @property
    def restarts(self) -> int: ...

    def ready(self, wait: bool) -> bool:
        """Whether tasks may be submitted. Raises if the workers cannot start."""

    def submit(self, task: Any) -> Future: ...

    def close(self) -> None: ...
