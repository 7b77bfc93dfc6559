"""Where a loader stands: after the last batch that it delivered."""

import copy
import threading
from time import perf_counter
from typing import Any, Generic, TypeVar

from feedline.datasets.node import Node
from feedline.deliver.stage import AHEAD
from feedline.engine.engine import LoaderEngine
from feedline.engine.observers import Observer
from feedline.engine.passes import Ready
from feedline.engine.stats import Stats
from feedline.plan.task import Cursor, StepTask

P = TypeVar("P")
Taken = tuple[StepTask, list[Any]]
"""A task, and its first batches."""


class Position(Generic[P]):
    """Holds the task being delivered, and hands its batches to the current pass.

    A subclass says how a pass begins, and how the batches after a cursor are had from its plan.
    """

    def __init__(self, plan: P, engine: LoaderEngine, start: Cursor, *observers: Observer) -> None:
        self.plan, self.engine, self.lock = plan, engine, threading.RLock()
        self.ready = Ready()
        """The current pass's batches."""
        self._observers = engine.tally, *observers
        self._is_singly = engine.delivery.transfers or any(o.sees_each_batch for o in observers)
        self._is_plain = not (engine.delivery.converts or engine.delivery.transfers)
        """Whether the loop gets the batches as they were made."""
        self._start = start
        """The cursor, while there is no task."""
        self._task: StepTask | None = None
        self._batches: list[Any] = []
        self._handed = 0
        """How many of the task's batches have gone to a pass."""

    @property
    def cursor(self) -> Cursor:
        if self._task is None:
            return self._start
        return self._task.cursor(self._handed - len(self.ready))

    def latest(self) -> tuple[StepTask, int]:
        """The batch delivered last, as its task and its index there."""
        assert self._task is not None
        return self._task, self._handed - len(self.ready) - 1

    def before_latest(self) -> Cursor | None:
        """The cursor before that batch. None if the latest request gave none."""
        index = self._handed - len(self.ready) - 1
        return None if self._task is None or index < 0 else self._task.cursor(index)

    def refill(self, ready: Ready) -> None:
        """Gives the pass more batches, or ends it."""
        began = perf_counter()
        if ready is not self.ready or ready.is_over:
            self._take_up(ready)
        try:
            if self._handed == len(self._batches):
                self._fetch()
            if self._batches:
                self._hand_over(ready, began)
            else:
                ready.is_over = True
        except BaseException:
            ready.has_failed = True
            raise
        if ready.is_over:
            self._end_pass()

    def drop(self, ready: Ready) -> None:
        """Notes that a pass is gone."""
        if ready is self.ready:
            self._end_pass()

    def stats(self, data: Node | None = None) -> Stats:
        tally = copy.copy(self.engine.tally)
        if self._task is not None:
            tally.taken_back(self._task, self._handed - len(self.ready), self._handed)
        return tally.stats(data)

    def _begin(self, ready: Ready) -> None:
        """Makes a new pass the current one."""
        self.ready, ready.epoch = ready, self.cursor.epoch

    def _take(self, cursor: Cursor) -> Taken:
        """The batches from the cursor on. There are none if the epoch turns out to be over."""
        raise NotImplementedError

    def _upcoming(self, most: int) -> list[Any]:
        """The batches after the task's, as far as they are made."""
        return self.engine.upcoming(most)

    def _take_up(self, ready: Ready) -> None:
        if ready.epoch is None and ready.steps_left:
            if self.ready and self.ready.is_over:  # An interrupt kept its last batch from the loop.
                self.ready.is_over, self.ready.has_failed = False, True
            self._begin(ready)
        if ready.is_over or not ready.steps_left:
            ready.was_exhausted = True
            raise StopIteration
        if ready is not self.ready:
            raise RuntimeError(
                "this iterator was superseded by a newer one, by set_epoch or by load_state_dict"
            )

    def _fetch(self) -> None:
        if self._task is not None:
            self._start = self._task.cursor(self._handed)
            self._task, self._batches, self._handed = None, [], 0
        self._task, self._batches = self._take(self._start)

    def _hand_over(self, ready: Ready, began: float) -> None:
        task, first, last = self._task, self._handed, len(self._batches)
        assert task is not None
        if last - first > ready.steps_left:
            last = first + int(ready.steps_left)
        is_over = last - first == ready.steps_left or (
            task.end.epoch != task.start.epoch and ready.is_epoch and last == len(task)
        )
        if last - first > 1:
            if self._is_singly or ready.is_singly or task.skipped:
                last, is_over = first + 1, False
            elif is_over:  # A pass's last batch goes alone, so that delivering it ends the pass.
                last, is_over = last - 1, False
        ready += self._batches[first:last] if self._is_plain else self._delivered(task, first, last)
        self._handed, ready.is_over, ready.has_failed = last, is_over, False
        ready.handed += last - first
        ready.steps_left -= last - first
        for observer in self._observers:
            observer.handed_over(task, first, last, began)

    def _delivered(self, task: StepTask, first: int, last: int) -> list[Any]:
        """What the loop gets for these batches."""
        began, delivery = perf_counter(), self.engine.delivery
        if delivery.transfers:
            upcoming = self._batches[last : last + AHEAD]
            upcoming += self._upcoming(AHEAD - len(upcoming))
            batches = [delivery.transfer(self._batches[first], upcoming)]
        else:
            batches = delivery(self._batches[first:last])
        self.engine.tally.stages["deliver"] += perf_counter() - began
        return batches

    def _end_pass(self) -> None:
        for observer in self._observers:
            observer.pass_ended()

    def _take_back(self) -> None:
        """Withdraws the batches that the pass was handed, but has not delivered."""
        if self._task is not None and (count := len(self.ready)):
            self.ready.clear()
            self._handed -= count
            self.ready.handed -= count
            self.ready.steps_left += count
            for observer in self._observers:
                observer.taken_back(self._task, self._handed, self._handed + count)

    def _drop_task(self, cursor: Cursor) -> None:
        """The current pass goes on from the cursor."""
        self._take_back()
        self._start, self._task, self._batches, self._handed = cursor, None, [], 0
