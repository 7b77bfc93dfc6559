"""Cuts the global order of indexable data into steps, and gives one rank its share."""

from typing import Any

import numpy as np

from feedline import checks
from feedline.plan.order import Order
from feedline.plan.task import Cursor, Info, Rows, Task
from feedline.tensors import Ids

LAST_POLICIES = ("keep", "drop", "fill", "wrap")


def check_shard(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(f"shard must be (rank, world_size), not {checks.brief(shard)}")
    rank, world_size = checks.whole("rank", shard[0]), checks.whole("world_size", shard[1], 1)
    if rank >= world_size:
        raise ValueError(f"shard={shard}: ranks count from 0, so rank must be below world_size")
    return rank, world_size


class IndexedPlan:
    """A step takes `batch_size * world_size` positions, and rank r every world_size-th from r."""

    def __init__(self, order: Order, batch_size: int, last: str, shard: tuple[int, int]) -> None:
        self.order = order
        self.batch_size = batch_size
        self.last = last
        self.rank, self.world_size = shard
        self.stride = batch_size * self.world_size
        if order.rows == 0:
            raise ValueError("the dataset is empty, so there is no batch to load")
        if order.name != "function":
            self._size(0)

    def next(self, cursor: Cursor, batches: int) -> Task:
        """Up to `batches` steps from the cursor on, ending with the epoch at the latest."""
        epoch, position, step = cursor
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
        return Task(cursor, end, self.stride, rows, cuts, real)

    def length(self, cursor: Cursor) -> int:
        """The steps of the cursor's epoch, taken and to come."""
        return cursor.step + self._steps_left(cursor)

    def start_of(self, epoch: int) -> Cursor:
        """Where an unbroken run would begin the first batch of `epoch`."""
        if self.last != "wrap":
            return Cursor(epoch)
        carried = -self.order.rows_before(epoch) % self.stride
        return Cursor(epoch, carried if carried < self.order.size(epoch) else 0)

    def settle(self, cursor: Cursor) -> Cursor:
        """A cursor saved under another batch size or policy, moved on if no batch is left."""
        if cursor.position and self._steps_left(cursor) == 0:
            return Cursor(cursor.epoch + 1)
        return cursor

    def info(self, task: Task, index: int) -> Info:
        before, after = task.cursor(index), task.cursor(index + 1)
        fraction = after.position and after.position / self.order.size(after.epoch)
        return Info(
            before.epoch,
            before.step,
            task.rows.ids[task.cuts[index] : task.cuts[index + 1]].copy(),
            task.valid(index),
            after.epoch > before.epoch,
            float(after.epoch + fraction),
        )

    def _size(self, epoch: int) -> int:
        size = self.order.size(epoch)
        if self.last == "drop" and size < self.stride:
            raise ValueError(
                f"last='drop' leaves no batch: an epoch has {size} rows and a step takes "
                f"{self.stride}. Lower batch_size, or choose another policy"
            )
        return size

    def _steps_left(self, cursor: Cursor) -> int:
        left = self._size(cursor.epoch) - cursor.position
        return left // self.stride if self.last == "drop" else -(-left // self.stride)

    def _share(self, start: int, stop: int) -> Ids:
        return np.arange(start + self.rank, stop, self.world_size, dtype=np.int64)

    def _rows(self, epoch: int, positions: Ids) -> Rows:
        epochs = np.empty(len(positions), np.int64)
        epochs.fill(epoch)
        return Rows(self.order.ids(epoch, positions), epochs, positions, self.order.seed)

    def _filled(self, positions: Ids, last_start: int, size: int, count: int) -> Ids:
        """Adds filler to the short last step. It copies that step's rows, never earlier ones."""
        have = len(positions) - (count - 1) * self.batch_size
        want = self.batch_size if self.last == "fill" else 1
        if have >= want:
            return positions
        slots = self.rank + self.world_size * np.arange(have, want, dtype=np.int64)
        return np.concatenate([positions, last_start + slots % (size - last_start)])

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
        ids, epochs, positions = (np.concatenate([p[i] for p in pieces]) for i in range(3))
        return Rows(ids, epochs, positions, self.order.seed), Cursor(epoch, stop)
