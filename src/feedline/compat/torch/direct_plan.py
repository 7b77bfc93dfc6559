"""A map-style dataset's epoch without workers."""

import itertools
from collections.abc import Iterator
from typing import Any

from feedline.compat.torch import replay
from feedline.compat.torch.collation import local_collate
from feedline.compat.torch.keys import Keys
from feedline.compat.torch.sampler_plan import END, NO_ROWS, no_batches
from feedline.compat.torch.sources import EpochSetup, TorchSource
from feedline.engine.engine import LoaderEngine
from feedline.engine.position import Taken
from feedline.execute.buffers import Pool
from feedline.execute.context import current
from feedline.plan.task import Cursor, StepTask

_new_tuple = tuple.__new__  # A named tuple's own constructor takes twice as long.


class DirectPlan:
    """It calls the dataset itself, as the queue would cost half a light batch."""

    def __init__(
        self,
        engine: LoaderEngine,
        setup: EpochSetup,
        keys: Iterator[Keys],
        given: int,
        length: int | None,
    ) -> None:
        source, options = engine.step.node, engine.options.step
        assert isinstance(source, TorchSource)
        if setup.pipes:
            setup.pipes.apply(source.pipes, 0, 1)
        self._read, self._collate = source.reader(), local_collate(options, Pool().alloc)
        self._keys, self._length = keys, length
        self._turn, self._world_size = setup.turn(given - 1), setup.shard[1]
        self._given, self._latest = given, next(keys) if given else None
        self._previous: Keys | None = None
        # One task serves every batch, which spares a tenth of the time for light ones.
        self._task = StepTask(END, END, 1, NO_ROWS, [0, 0], 0)

    def take(self, cursor: Cursor) -> Taken:
        task, turn, state = self._task, self._turn, current.state
        given = self._given = cursor[1] + 1
        turn.position, turn._spot = turn.position + self._world_size, -1
        self._previous, self._latest = self._latest, None
        if (keys := next(self._keys, None)) is None:
            return no_batches()
        self._latest, outer, state.turn = keys, state.turn, turn
        try:
            batch = self._collate(self._read(keys), count := len(keys))
        finally:
            state.turn = outer
        task.start, task.cuts[1] = cursor, count
        is_last = given == self._length and not self._has_more()
        task.end = END if is_last else _new_tuple(Cursor, (0, given, given, None))
        return task, [batch]

    def upcoming(self, most: int) -> list[Any]:
        return []

    def after_error(self, cursor: Cursor) -> Cursor:
        return Cursor(0, self._given, self._given)

    def saved(self, given: int) -> dict[str, Any]:
        keys = self._latest if given == self._given else self._previous
        return {"latest keys": None if keys is None else replay.checksum(keys)}

    def _has_more(self) -> bool:
        more = list(itertools.islice(self._keys, 1))
        self._keys = itertools.chain(more, self._keys)
        return bool(more)
