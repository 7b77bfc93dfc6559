"""What watches a loader's passes without steering them."""

from typing import Any

from feedline.plan.task import StepTask


class Observer:
    """A position calls these hooks on the loop's thread."""

    sees_each_batch = False
    """Whether batches must be handed over singly, and so only as the loop takes them."""

    def handed_over(self, task: StepTask, first: int, last: int, began: float) -> None:
        """Runs when a pass gets these batches. It asked at `began`, by `time.perf_counter`."""

    def taken_back(self, task: StepTask, first: int, last: int) -> None:
        """Runs when batches that were handed over will not be delivered after all."""

    def pass_ended(self) -> None:
        """Runs when a pass ends, is dropped or is superseded. It may run more than once."""


class ProgressBar(Observer):
    """One bar for each pass."""

    sees_each_batch = True
    _bar: Any = None

    def begin(self, **shown: Any) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(unit="batch", **shown)

    def handed_over(self, task: StepTask, first: int, last: int, began: float) -> None:
        if self._bar is not None:
            self._bar.update(last - first)

    def pass_ended(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
