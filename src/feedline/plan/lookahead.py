"""A sample of the rows that later steps will read, so that their blocks can be made ready."""

import numpy as np

from feedline.plan.batching import Batching
from feedline.plan.order import Order
from feedline.plan.task import Cursor, Rows, runs_of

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
        length = min(_RUN_LENGTH, -(-self._reach // stride))
        ends = stop + self._reach * np.arange(1, _RUNS + 1) // _RUNS
        later, lasts = np.divmod(ends.repeat(length), order.size(start.epoch))
        positions = (lasts // stride - np.tile(np.arange(length, 0, -1), _RUNS)) * stride
        epochs, positions = (
            start.epoch + later[positions >= 0],
            positions[positions >= 0] + self._rank,
        )
        ids = np.empty_like(positions)
        for epoch, run in runs_of(epochs):
            ids[run] = order.ids(epoch, positions[run])
        return Rows(ids, epochs, positions, order.seed, None, order.is_within) if len(ids) else None
