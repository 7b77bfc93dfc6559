"""What the pipeline and the passes need of a plan, for indexable data and streams alike."""

from typing import Any, Protocol

from feedline.plan.task import Cursor, Task


class Exhausted(Exception):
    """Raised by a plan that learns only by asking that it has no further step."""


class Plan(Protocol):
    first: Cursor
    rows: int | None
    """The length of the dataset when the plan was made; None for a stream."""
    can_drift: bool
    """Whether ranks that disagree on the epoch would overlap."""

    @property
    def read_seconds(self) -> float:
        """All the time spent waiting for a stream's records, which no executor could save."""

    def next(self, cursor: Cursor, batches: int, executor: Any, wait: bool) -> Task | None:
        """Up to `batches` steps from the cursor on, ending with the epoch at the latest.

        None if not even one is to be had without waiting, and `wait` is false.
        """

    def delivered(self, cursor: Cursor) -> None:
        """Says that nothing before the cursor will be planned again, short of a jump."""

    def length(self, cursor: Cursor) -> int | None:
        """The steps of the cursor's epoch, taken and to come, if that is known."""

    def fraction(self, cursor: Cursor) -> float:
        """How much of its epoch lies before the cursor."""

    def start_of(self, epoch: int, now: Cursor) -> Cursor:
        """Where the first batch of `epoch` begins."""

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        """The cursor, with epochs of `size` rows from now on."""

    def save(self, cursor: Cursor) -> dict[str, Any]: ...

    def load(self, saved: Any) -> Cursor:
        """The state's cursor, once it is certain that the same batches follow it here."""

    def probes(self, task: Task) -> list[Any]:
        """Small tasks that between them run all of the user's code."""

    def renewed(self) -> "Plan":
        """A plan that has forgotten what it learnt of the dataset and the order."""

    def close(self) -> None: ...
