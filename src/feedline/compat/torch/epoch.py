"""One epoch of the stand-in: its plan, under the engine's `Position`."""

from typing import Any, Protocol

from torch.utils.data import IterableDataset

from feedline.compat.torch.epoch_start import EpochStart
from feedline.engine.engine import LoaderEngine
from feedline.engine.fingerprint import fingerprint
from feedline.engine.position import Position, Taken
from feedline.plan.task import Cursor


class TorchPlan(Protocol):
    """The steps of one epoch. A cursor counts batches, and is in epoch 1 once they have ended."""

    def take(self, cursor: Cursor) -> Taken: ...

    def upcoming(self, most: int) -> list[Any]:
        """The batches that the next `take` will give, as far as they are made."""

    def after_error(self, cursor: Cursor) -> Cursor:
        """Where to go on after `take` has raised."""

    def saved(self, given: int) -> dict[str, Any]:
        """What a state needs after that many batches: no fewer than the latest `take` began at."""


class Epoch(Position[TorchPlan]):
    """Any number may run at once, each with an engine of its own."""

    def __init__(self, plan: TorchPlan, engine: LoaderEngine, start: EpochStart, given: int):
        super().__init__(plan, engine, Cursor(0, given, given))
        self.start, self._has_raised = start, False
        self._fingerprint: dict[str, str] | None = None
        """The dataset's, once a state has been saved in this epoch."""

    @property
    def has_left_engine(self) -> bool:
        return self.ready.is_over or self.ready.is_dropped

    @property
    def was_a_look(self) -> bool:
        return self.ready.is_dropped and self.ready.is_look and not self._has_raised

    def saved(self, cursor: Cursor, dataset: Any) -> dict[str, Any]:
        if self._fingerprint is None:
            self._fingerprint = {} if isinstance(dataset, IterableDataset) else fingerprint(dataset)
        entries = {"given": cursor.position, "fingerprint": self._fingerprint}
        return entries | self.start.saved() | self.plan.saved(cursor.position)

    def _take(self, cursor: Cursor) -> Taken:
        try:
            return self.plan.take(cursor)
        except Exception as error:  # As in PyTorch, the next call gives the next batch.
            self._start, self._has_raised = self.plan.after_error(cursor), True
            if isinstance(error, TypeError) and "cannot be sent to worker" in str(error):
                error.add_note(
                    "With this DataLoader: open it in worker_init_fn, or pass num_workers=0"
                )
            raise

    def _upcoming(self, most: int) -> list[Any]:
        return self.plan.upcoming(most)
