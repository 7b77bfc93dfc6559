"""Cuts the global order of indexable data into steps, and gives one rank its share."""

from typing import Any

import numpy as np

from feedline.common.tensors import Ids
from feedline.plan import state
from feedline.plan.batching import Batching, EmptyEpoch
from feedline.plan.lookahead import Lookahead
from feedline.plan.order import Order
from feedline.plan.task import LATE_ROWS, NO_ROWS, START, Cursor, LateTask, Rows, StepTask


class IndexedPlan:
    """A step takes `batch_size * world_size` positions, and rank r every world_size-th from r."""

    def __init__(
        self,
        order: Order,
        batching: Batching,
        structure: str,
        reads_ahead: float | None = None,
        first: Cursor = START,
    ) -> None:
        """`first` is where the data or the budget last changed. No step before it can be made."""
        self._lookahead = Lookahead(order, batching, reads_ahead) if reads_ahead else None
        self.order, self._batching, self._structure = order, batching, state.abridge(structure)
        self.batch_size, self.last, self.rank, self.world_size = batching
        self.stride, self.first = batching.stride, first
        if order.rows == 0:
            raise EmptyEpoch("the dataset is empty, so there is no batch to load")
        if order.name != "function":
            self._size(first.epoch, 0)

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask:
        epoch, position, step, _ = cursor
        size = self._size(epoch, position + batches * self.stride)
        left = self._batching.steps(size - position)
        count = min(batches, left)
        stop = position + count * self.stride
        end = Cursor(epoch, stop, step + count) if count < left else Cursor(epoch + 1)
        cuts = [*range(0, count * self.batch_size + 1, self.batch_size)]
        upcoming = self._lookahead.after(cursor, stop) if self._lookahead else None
        if cuts[-1] >= LATE_ROWS and stop <= size and self.order.is_pure:
            task = LateTask(cursor, end, self.stride, NO_ROWS, cuts, cuts[-1], upcoming=upcoming)
            return task.with_rows(lambda: self.order.at(epoch, self._share(position, stop)))
        if self.last == "wrap" and stop > size:
            rows, end = self._wrapped(cursor, stop)
            real = len(rows.ids)
        else:
            positions = self._share(position, min(stop, size))
            real = len(positions)
            if stop > size:
                positions = self._filled(positions, stop - self.stride, size, count)
            rows = self.order.at(epoch, positions)
        cuts[-1] = len(rows.ids)
        return StepTask(cursor, end, self.stride, rows, cuts, real, upcoming=upcoming)

    def length(self, cursor: Cursor) -> int:
        return cursor.step + self._batching.steps(self.order.size(cursor.epoch) - cursor.position)

    def rough_length(self, cursor: Cursor) -> int:
        return self.length(cursor)

    def ahead(self, cursor: Cursor, steps: int) -> tuple[Cursor, int]:
        epoch, position, step, _ = cursor
        size = self._size(epoch, position + steps * self.stride)
        left, steady_from = self._batching.steps(size - position), self.order.steady_from
        if steps < left:
            return Cursor(epoch, position + steps * self.stride, step + steps), steps
        if steady_from is None or epoch < steady_from:
            stop = position + left * self.stride if self.last == "wrap" else size
            return self._carried(epoch, stop), left
        if self.last == "wrap":
            epochs, position = divmod(position + steps * self.stride, size)
            return Cursor(epoch + epochs, position, position // self.stride), steps
        epochs, step = divmod(steps - left, self._batching.steps(size))
        return Cursor(epoch + 1 + epochs, step * self.stride, step), steps

    def steps_until(self, cursor: Cursor, epoch: int) -> int | None:
        order, steps = self.order, self._batching.steps
        if order.steady_from is None or cursor.epoch + 1 < order.steady_from:
            return None
        if self.last == "wrap":
            return steps(order.rows_between(cursor.epoch, epoch) - cursor.position)
        later = (epoch - cursor.epoch - 1) * steps(order.size(cursor.epoch + 1))
        return steps(order.size(cursor.epoch) - cursor.position) + later

    def delivered(self, cursor: Cursor) -> tuple[int, Ids]:
        """How many of the epoch's first rows are delivered, and the positions of any later ones."""
        return cursor.position, np.empty(0, np.int64)

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        raise ValueError(
            f"size={size} applies to streams. For indexable data, use select, Weighted or an order"
        )

    def start_of(self, epoch: int, now: Cursor) -> Cursor:
        first = self.first
        if epoch <= first.epoch:
            return state.not_before(first, epoch)
        if self.last != "wrap":
            return Cursor(epoch)
        carried = (first.position - self.order.rows_between(first.epoch, epoch)) % self.stride
        return Cursor(epoch, carried if carried < self.order.size_up_to(epoch, self.stride) else 0)

    def fraction(self, cursor: Cursor) -> float:
        return cursor.position and cursor.position / self.order.size(cursor.epoch)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        saved = state.save(cursor, self.identity)
        if cursor.position and (checksum := self.order.checksum(cursor.epoch)):
            saved["ids"] = checksum
        return saved

    def load(self, saved: Any) -> Cursor:
        cursor = state.load(saved, self.identity)
        if not cursor.position:
            return cursor
        if saved.get("ids") != self.order.checksum(cursor.epoch):
            raise ValueError(
                "the state is from another order: "
                f"order() now gives other ids for epoch {cursor.epoch}"
            )
        state.require_within(cursor, size := self._size(cursor.epoch, cursor.position))
        # Under another batch size or policy, the epoch may have no batch left.
        return cursor if self._batching.steps(size - cursor.position) else Cursor(cursor.epoch + 1)

    def release(self, cursor: Cursor) -> None:
        pass

    def close(self) -> None:
        pass

    @property
    def identity(self) -> state.Identity:
        return state.Identity(self.order.rows, self.order.seed, self.order.name, self._structure)

    def _size(self, epoch: int, position: int) -> int:
        """The epoch's size, or a lesser number that leaves whole steps after the position."""
        size = self.order.size_up_to(epoch, position + 2 * self.stride)
        if self.last == "drop" and size < self.stride:
            raise self._batching.nothing_left_by_drop(size)
        return size

    def _share(self, start: int, stop: int) -> Ids:
        return np.arange(start + self.rank, stop, self.world_size, dtype=np.int64)

    def _filled(self, positions: Ids, last_start: int, size: int, count: int) -> Ids:
        have = len(positions) - (count - 1) * self.batch_size
        slots = self._batching.filler(have, size - last_start)
        return np.concatenate([positions, last_start + np.array(slots)]) if slots else positions

    def _wrapped(self, cursor: Cursor, stop: int) -> tuple[Rows, Cursor]:
        """Rows up to `stop`, which lies in a later epoch, and the cursor there."""
        end, positions = self._carried(cursor.epoch, stop), self._share(cursor.position, stop)
        pieces = []
        for epoch in range(cursor.epoch, end.epoch + bool(end.position)):
            size = self.order.size_up_to(epoch, stop)
            inside = int(np.searchsorted(positions, size))
            pieces.append(self.order.at(epoch, positions[:inside]))
            positions = positions[inside:] - size
        return Rows.joined(pieces), end

    def _carried(self, epoch: int, position: int) -> Cursor:
        """The cursor at a position that lies past the end of its epoch."""
        while position and position >= (size := self.order.size_up_to(epoch, position + 1)):
            epoch, position = epoch + 1, position - size
        return Cursor(epoch, position)
