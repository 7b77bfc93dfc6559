"""A sample of the rows that later steps will read, so that their blocks can be made ready."""

import numpy as np

from feedline.plan.batching import Batching
from feedline.plan.order import Order
from feedline.plan.task import Cursor, Rows, joined

_SAMPLES_IN_REACH = 32
# Evenly spaced positions could all fall into one lane of a block shuffle, so runs are taken.
_RUNS, _RUN_LENGTH = 8, 64


class Lookahead:
    """It looks `share` of an epoch ahead, across the epoch's end too."""

    def __init__(self, order: Order, batching: Batching, share: float) -> None:
        self._order, self._rank, self._world_size = order, batching.rank, batching.world_size
        self._reach = max(1, int(share * order.rows))

    def after(self, start: Cursor, stop: int) -> Rows | None:
        """For a task from `start` up to the position `stop`. Most tasks need no new sample."""
        gap, order, stride = -(-self._reach // _SAMPLES_IN_REACH), self._order, self._world_size
        if start.step and start.position // gap == stop // gap:
            return None
        pieces = []
        for run in range(1, _RUNS + 1):
            later, last = divmod(stop + self._reach * run // _RUNS, order.rows)
            first = max(last - min(_RUN_LENGTH * stride, self._reach), 0) // stride * stride
            positions = np.arange(first + self._rank, last, stride, dtype=np.int64)
            ids = order.ids(epoch := start.epoch + later, positions)
            epochs = np.full_like(positions, epoch)
            pieces.append(Rows(ids, epochs, positions, order.seed, None, order.is_within))
        rows = joined(pieces)
        return rows if len(rows.ids) else None
