"""Cuts the global order of indexable data into steps, and gives one rank its share."""

from typing import Any

import numpy as np

from feedline.common.tensors import Ids
from feedline.plan import state
from feedline.plan.batching import Batching, EmptyEpoch
from feedline.plan.lookahead import Lookahead
from feedline.plan.order import Order
from feedline.plan.task import Cursor, Rows, StepTask, joined


class IndexedPlan:
    """A step takes `batch_size * world_size` positions, and rank r every world_size-th from r."""

    def __init__(
        self, order: Order, batching: Batching, structure: str, reads_ahead: float | None = None
    ) -> None:
        self._lookahead = Lookahead(order, batching, reads_ahead) if reads_ahead else None
        self.order, self._batching, self._structure = order, batching, state.abridge(structure)
        self.batch_size, self.last, self.rank, self.world_size = batching
        self.stride, self.first = batching.stride, Cursor()
        if order.rows == 0:
            raise EmptyEpoch("the dataset is empty, so there is no batch to load")
        if order.name != "function":
            self._size(0)

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask:
        epoch, position, step, _ = cursor
        left = self._steps_left(cursor)
        count = min(batches, left)
        stop = position + count * self.stride
        size = self.order.size(epoch)
        end = Cursor(epoch, stop, step + count) if count < left else Cursor(epoch + 1)
        if self.last == "wrap" and stop > size:
            rows, end = self._wrapped(cursor, stop)
            real = len(rows.ids)
        else:
            positions = self._share(position, min(stop, size))
            real = len(positions)
            if stop > size:
                positions = self._filled(positions, stop - self.stride, size, count)
            rows = self._rows(epoch, positions)
        cuts = [*range(0, count * self.batch_size, self.batch_size), len(rows.ids)]
        upcoming = self._lookahead.after(cursor, stop) if self._lookahead else None
        return StepTask(cursor, end, self.stride, rows, cuts, real, upcoming=upcoming)

    def length(self, cursor: Cursor) -> int:
        return cursor.step + self._steps_left(cursor)

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        raise ValueError(
            f"size={size} applies to streams. For indexable data, use select, Weighted or an order"
        )

    def start_of(self, epoch: int, now: Cursor) -> Cursor:
        if self.last != "wrap":
            return Cursor(epoch)
        carried = -self.order.rows_before(epoch) % self.stride
        return Cursor(epoch, carried if carried < self.order.size(epoch) else 0)

    def fraction(self, cursor: Cursor) -> float:
        return cursor.position and cursor.position / self.order.size(cursor.epoch)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        saved = state.save(cursor, self._identity())
        if cursor.position and (checksum := self.order.checksum(cursor.epoch)):
            saved["ids"] = checksum
        return saved

    def load(self, saved: Any) -> Cursor:
        cursor = state.load(saved, self._identity())
        if not cursor.position:
            return cursor
        if saved.get("ids") != self.order.checksum(cursor.epoch):
            raise ValueError(
                "the state is from another order: "
                f"order() now gives other ids for epoch {cursor.epoch}"
            )
        state.require_within(cursor, self.order.size(cursor.epoch))
        # Under another batch size or policy, the epoch may have no batch left.
        return cursor if self._steps_left(cursor) else Cursor(cursor.epoch + 1)

    def release(self, cursor: Cursor) -> None:
        pass

    def close(self) -> None:
        pass

    def _identity(self) -> state.Identity:
        return state.Identity(self.order.rows, self.order.seed, self.order.name, self._structure)

    def _size(self, epoch: int) -> int:
        size = self.order.size(epoch)
        if self.last == "drop" and size < self.stride:
            raise self._batching.nothing_left_by_drop(size)
        return size

    def _steps_left(self, cursor: Cursor) -> int:
        return self._batching.steps(self._size(cursor.epoch) - cursor.position)

    def _share(self, start: int, stop: int) -> Ids:
        return np.arange(start + self.rank, stop, self.world_size, dtype=np.int64)

    def _rows(self, epoch: int, positions: Ids) -> Rows:
        epochs = np.empty(len(positions), np.int64)
        epochs.fill(epoch)
        order = self.order
        return Rows(
            order.ids(epoch, positions), epochs, positions, order.seed, None, order.is_within
        )

    def _filled(self, positions: Ids, last_start: int, size: int, count: int) -> Ids:
        have = len(positions) - (count - 1) * self.batch_size
        slots = self._batching.filler(have, size - last_start)
        return np.concatenate([positions, last_start + np.array(slots, np.int64)])

    def _wrapped(self, cursor: Cursor, stop: int) -> tuple[Rows, Cursor]:
        """Rows up to `stop`, which lies in a later epoch, and the cursor there."""
        epoch, positions = cursor.epoch, self._share(cursor.position, stop)
        pieces = []
        while stop > 0:
            size = self.order.size(epoch)
            inside = int(np.searchsorted(positions, size))
            pieces.append(self._rows(epoch, positions[:inside]))
            if stop < size:
                break
            epoch, positions, stop = epoch + 1, positions[inside:] - size, stop - size
        return joined(pieces), Cursor(epoch, stop)
