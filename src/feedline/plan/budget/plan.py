"""The plan of indexable data under a `Budget`. A position counts batches, not rows."""

import bisect
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Ids
from feedline.plan import state
from feedline.plan.batching import Batching
from feedline.plan.budget import Batches, Bounds
from feedline.plan.budget.windows import Windows
from feedline.plan.indexed import IndexedPlan
from feedline.plan.order import Order
from feedline.plan.task import Cursor, Rows, StepTask, runs_of

_KEPT_WINDOWS = 3
_KEPT_EPOCHS = 8


class Recut(NamedTuple):
    """A window whose undelivered rows were cut into batches again, under other bounds."""

    epoch: int
    window: int
    first: int
    """The position of the first of the new batches."""
    earlier: tuple[tuple[Bounds, int], ...]
    """Each earlier bounds in this window, and how many of their batches were delivered."""

    def saved(self) -> list[Any]:
        return [*self[:3], [[*bounds, done] for bounds, done in self.earlier]]

    @classmethod
    def loaded(cls, saved: Any) -> "Recut":
        epoch, window, first, earlier = saved
        return cls(epoch, window, first, tuple((Bounds(*each[:2]), each[2]) for each in earlier))


class _BatchOrder(Order):
    """An epoch's batches, as if each were a row. They are counted only as far as they are asked."""

    def __init__(self, windows: Windows, bounds: Bounds, recut: Recut | None, rows: int) -> None:
        super().__init__(rows, windows.seed)
        self._windows, self._bounds, self._recut = windows, bounds, recut
        if (steady_from := windows.steady_from) is not None and recut:
            steady_from = max(steady_from, recut.epoch + 1)
        self.steady_from = steady_from
        self._known: dict[int, list[tuple[int, int]]] = {}
        """By epoch: the first batch and the number of some windows, in rising order."""
        self._recent: dict[tuple[int, int], Batches] = {}

    def size(self, epoch: int) -> int:
        return self.size_up_to(epoch, 2**63)

    def size_up_to(self, epoch: int, bound: int) -> int:
        is_recut = self._recut and self._recut.epoch == epoch
        if not is_recut and (count := self._windows.batch_count(epoch, self._bounds)) is not None:
            return count
        first, window = self.find(epoch, bound)
        return first if window == self._windows.count(epoch) else bound

    def checksum(self, epoch: int) -> str | None:
        return self._windows.ids_checksum(epoch)

    def find(self, epoch: int, position: int) -> tuple[int, int]:
        """The first batch and the number of the window that holds a position, or else the end."""
        known, count = self._known_in(epoch), self._windows.count(epoch)
        at = max(0, bisect.bisect_left(known, (position + 1, 0)) - 1)
        while (window := known[at][1]) < count:
            if at + 1 == len(known) or known[at + 1][1] != window + 1:
                after = known[at][0] + len(self.batches(epoch, window).sizes)
                known.insert(at + 1, (after, window + 1))
            if position < known[at + 1][0]:
                break
            at += 1
        return known[at]

    def note(self, epoch: int, first: int, window: int) -> None:
        """With this, a resumed epoch need not be counted from its start."""
        known = self._known_in(epoch)
        if window not in (each for _, each in known):
            bisect.insort(known, (first, window))

    def _known_in(self, epoch: int) -> list[tuple[int, int]]:
        if epoch not in self._known:
            recut = self._recut
            start = (recut.first, recut.window) if recut and recut.epoch == epoch else (0, 0)
            self._known = {**dict(list(self._known.items())[-_KEPT_EPOCHS:]), epoch: [start]}
        return self._known[epoch]

    def batches(self, epoch: int, window: int) -> Batches:
        if (found := self._recent.get((epoch, window))) is None:
            windows, recut = self._windows, self._recut
            earlier = recut.earlier if recut and recut[:2] == (epoch, window) else ()
            bounds = [*(each for each, _ in earlier), self._bounds]
            found = windows.batches(epoch, window, bounds[0])
            for number, (_, done) in enumerate(earlier, 1):
                left = found.rows_of(slice(done, None))
                key = windows.key("budget again", epoch, window, number)
                found = windows.cut(epoch, left, bounds[number], key)
            kept = list(self._recent.items())[-_KEPT_WINDOWS if windows.size else -1 :]
            self._recent = {**dict(kept), (epoch, window): found}
        return found


class BudgetPlan(IndexedPlan):
    """Plans whole batches as if each were a row, and then puts their rows in."""

    def __init__(
        self,
        windows: Windows,
        bounds: Bounds,
        batching: Batching,
        structure: str,
        first: Cursor,
        recut: Recut | None,
    ) -> None:
        self._windows, self._bounds, self._whole_structure = windows, bounds, structure
        self._identity = windows.identity(structure, bounds)
        self._batches = _BatchOrder(windows, bounds, recut, self._identity.length or 0)
        self._batches.name = self._identity.order
        super().__init__(self._batches, batching, structure, None, first)

    @property
    def identity(self) -> state.Identity:
        return self._identity

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask:
        task = super().next(cursor, batches, wait)
        pieces, sizes = zip(*self._pieces(task.rows))
        rows = pieces[0] if len(pieces) == 1 else Rows.joined(pieces)
        cuts = offsets_of(np.concatenate(sizes))
        if self.last == "keep" and task.real < len(task):  # One row is enough as filler.
            cuts[-1] = cuts[-2] + 1
            rows = rows.pick(slice(cuts[-1]))
        task.spares = self._windows.spares
        return dataclasses.replace(task, rows=rows, cuts=cuts.tolist(), real=int(cuts[task.real]))

    def _pieces(self, batches: Rows) -> Iterator[tuple[Rows, Ids]]:
        """The rows and the sizes of each run of batches that lie in one window."""
        for epoch, run in runs_of(batches.epochs):
            numbers = batches.ids[run]
            while len(numbers):
                first, window = self._batches.find(epoch, numbers.item(0))
                found, own = self._batches.batches(epoch, window), numbers - first
                if self._windows.size:
                    is_inside = (own >= 0) & (own < len(found.sizes))
                    own = own[: np.logical_and.accumulate(is_inside).sum()]
                yield self._windows.rows(epoch, found.rows_of(own)), found.sizes[own]
                numbers = numbers[len(own) :]

    def rough_length(self, cursor: Cursor) -> int:
        if not self._windows.size:
            return self.length(cursor)
        after, window = self._batches.find(cursor.epoch, cursor.position)
        after += len(self._batches.batches(cursor.epoch, window).sizes)
        return self._batching.steps(after * self._windows.count(cursor.epoch) // (window + 1))

    def fraction(self, cursor: Cursor) -> float:
        if not (self._windows.size and cursor.position):
            return super().fraction(cursor)
        first, window = self._batches.find(cursor.epoch, cursor.position)
        share = (cursor.position - first) / len(self._batches.batches(cursor.epoch, window).sizes)
        return (window + share) / self._windows.count(cursor.epoch)

    def delivered(self, cursor: Cursor) -> tuple[int, Ids]:
        if not (self._windows.size and cursor.position):
            return super().delivered(cursor)
        first, window = self._batches.find(cursor.epoch, cursor.position)
        left = self._batches.batches(cursor.epoch, window).rows_of(
            slice(cursor.position - first, None)
        )
        start = window * self._windows.size
        stop = min(start + self._windows.size, self._windows.rows_in(cursor.epoch))
        return start, np.setdiff1d(np.arange(start, stop), left, assume_unique=True)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        budget: dict[str, Any] = {"lengths": self._windows.checksum(cursor.epoch)}
        if self._windows.size and cursor.position:
            budget["window"] = list(self._batches.find(cursor.epoch, cursor.position))
        return {**super().save(cursor), "budget": budget}

    def load(self, saved: Any) -> Cursor:
        cursor = state.load(saved, self.identity)
        budget = saved.get("budget", {})
        lengths = budget.get("lengths")
        if cursor.position and lengths and lengths != self._windows.checksum(cursor.epoch):
            raise ValueError("the state is from another loader: its Budget had other lengths")
        if "window" in budget:
            self._batches.note(cursor.epoch, *budget["window"])
        return super().load(saved)

    def identity_under(self, bounds: Bounds) -> state.Identity:
        return self._windows.identity(self._whole_structure, bounds)


def recut_at(saved: Mapping[str, Any], before: Recut | None) -> Recut | None:
    """How the window that a state stands in is cut again for other bounds."""
    epoch, position, budget = saved["epoch"], saved["position"], saved["budget"]
    if not position:
        return None
    first, window = budget.get("window", (0, 0))
    earlier: tuple[tuple[Bounds, int], ...] = ()
    if before and before[:2] == (epoch, window):
        first, earlier = before.first, before.earlier
    if position > first:
        earlier += ((Bounds(*budget["bounds"]), position - first),)
    return Recut(epoch, window, position, earlier)
