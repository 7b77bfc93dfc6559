"""What the engine needs of a plan, and what a `Loader` needs beyond that."""

from collections.abc import Callable
from typing import Any, Protocol

from feedline.plan.state import Identity
from feedline.plan.task import Cursor, StepTask

Ahead = Callable[[Cursor, int], tuple[Cursor, int]]
"""As `EpochPlan.ahead`."""


class Plan(Protocol):
    """Turns a position into the rows of the steps that follow it."""

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        """Up to `batches` steps from the cursor on, ending with the epoch at the latest.

        None if there is no further step, or none without waiting and `wait` is false.
        """

    def release(self, cursor: Cursor) -> None:
        """Says that all before the cursor is delivered, so that the plan may forget it."""

    def rough_length(self, cursor: Cursor) -> int | None:
        """The steps of the cursor's epoch, or a guess where counting them would take long."""


class EpochPlan(Plan, Protocol):
    """A plan of endless epochs, with positions that can be saved and jumped to."""

    first: Cursor

    @property
    def identity(self) -> Identity: ...

    def length(self, cursor: Cursor) -> int | None:
        """The steps of the cursor's epoch, taken and to come, if that is known."""

    def ahead(self, cursor: Cursor, steps: int) -> tuple[Cursor, int]:
        """Moves by that many steps, or by fewer but at least one, and says by how many.

        It moves past an epoch's end only where `steps_until` has an answer.
        """

    def steps_until(self, cursor: Cursor, epoch: int) -> int | None:
        """The steps from the cursor to the start of a later epoch, if arithmetic can tell."""

    def fraction(self, cursor: Cursor) -> float:
        """How much of its epoch lies before the cursor."""

    def start_of(self, epoch: int, now: Cursor) -> Cursor:
        """Where the first batch of `epoch` begins."""

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        """The cursor, with epochs of `size` rows from now on."""

    def save(self, cursor: Cursor) -> dict[str, Any]: ...

    def load(self, saved: Any) -> Cursor:
        """The state's cursor, once it is certain that the same batches follow it here."""

    def close(self) -> None: ...
