"""What executors and the work they run know of each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from feedline.tensors import Alloc


@dataclasses.dataclass(slots=True)
class Outcome:
    """The first batches of a task. It holds fewer than asked if it failed or ran long."""

    batches: list[Any]
    error: BaseException | None = None
    """Raised by the batch after the last one here."""
    load: float = 1.0
    """The work done, as a multiple of what one task should ideally hold."""


class Place(NamedTuple):
    executor: str
    id: int
    workers: int
    alloc: Alloc


Job = Callable[[Place], Callable[[Any], Outcome]]
"""Called once in each place that runs tasks. The function it returns never raises an Exception."""


class Future(Protocol):
    def done(self) -> bool: ...

    def result(self) -> Outcome: ...

    def cancel(self) -> object: ...


class Executor(Protocol):
    name: str
    workers: int
    """0 if tasks run only when their result is asked for."""

    def ready(self, wait: bool) -> bool:
        """Whether tasks may be submitted. Raises if the workers cannot start."""

    def submit(self, task: Any) -> Future: ...

    def close(self) -> None: ...
