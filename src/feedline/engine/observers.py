"""What watches a loader's passes without steering them: the progress bar, and the warnings."""

from typing import Any

from feedline.common import checks
from feedline.plan.task import Cursor


class ProgressBar:
    """One bar for each pass, if the user asked for them."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self._bar: Any = None

    def begin(self, **shown: Any) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(unit="batch", **shown)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


class Warnings:
    """Tells the user of the ways in which a loop silently trains on other data than it meant to."""

    def __init__(self, can_drift: bool, marks_filler: bool) -> None:
        self._can_drift, self._knows_of_filler = can_drift, marks_filler
        self._was_asked_for_epoch = False

    def epoch_was_read(self, cursor: Cursor) -> None:
        self._was_asked_for_epoch = cursor.step == 1

    def pass_began(self, abandoned_at: Cursor | None, resumed_at: Cursor | None) -> None:
        """`abandoned_at` is where the last pass stopped, if the rest of its epoch is skipped."""
        was_asked, self._was_asked_for_epoch = self._was_asked_for_epoch, False
        if abandoned_at is None:
            return
        epoch, step = abandoned_at.epoch, abandoned_at.step
        advice = "To look at a batch without moving, call loader.peek()"
        if self._can_drift:
            checks.warn(
                f"Epoch {epoch} was left unfinished, so this rank goes on to the next. "
                "Unless every rank did the same, they now disagree: call set_epoch on each"
            )
        elif resumed_at and (resumed_at.epoch, resumed_at.step + 1) == (epoch, step):
            checks.warn(
                f"The loop that resumed epoch {epoch} took one batch, so the rest of it is now "
                f"skipped. {advice}"
            )
        elif was_asked and step == 1:
            checks.warn(
                f"Taking one batch, as next(iter(loader)) does, has used up epoch {epoch}. "
                "loader.epoch counts it, so range(loader.epoch, n) trains less than asked. "
                + advice
            )

    def filler_is_known(self) -> None:
        self._knows_of_filler = True

    def filler_delivered(self) -> None:
        if not self._knows_of_filler:
            self._knows_of_filler = True
            checks.warn(
                "This batch has filler rows that repeat real samples. To count each sample once, "
                "pass valid='valid' or with_info=True and ignore the rows marked False"
            )
