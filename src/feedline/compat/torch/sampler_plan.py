"""A plan whose batches come from one of PyTorch's samplers."""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline import _native
from feedline.common.tensors import heap
from feedline.plan.protocol import Exhausted
from feedline.plan.task import Cursor, Rows, Task


class SamplerPlan:
    """Each pass is given its iterator of lists of keys. Those are kept until they are delivered."""

    first = Cursor()
    rows = None
    can_drift = False
    read_seconds = 0.0

    def __init__(self) -> None:
        self._pass, self._seed, self._position = 0, 0, 0
        self._batches: Iterator[Any] = iter(())
        self._kept: collections.deque[Any] = collections.deque()
        self._error: Exception | None = None

    def begin(self, batches: Iterator[Any], seed: int, position: int) -> None:
        """`batches` starts at that position."""
        self._pass += 1
        self._batches, self._seed, self._position, self._error = batches, seed, position, None
        self._kept.clear()

    def has(self, position: int) -> bool:
        """Whether there is a batch there. Raises what the sampler raised in making it."""
        self._draw(position + 1)
        if self._error and position >= self._position + len(self._kept):
            error, self._error = self._error, None
            raise error
        return position < self._position + len(self._kept)

    def take(self, position: int) -> list[Any] | None:
        """The keys there, for a caller that has delivered all before."""
        while self._kept and self._position < position:
            self._kept.popleft()
            self._position += 1
        return self._kept[0] if self.has(position) else None

    def ends_at(self, position: int) -> bool:
        self._draw(position + 1)
        return self.keys_at(position) is None and self._error is None

    def keys_at(self, position: int) -> list[Any] | None:
        index = position - self._position
        return self._kept[index] if 0 <= index < len(self._kept) else None

    def _draw(self, stop: int) -> None:
        wanted = stop - self._position - len(self._kept)
        try:
            # Copied, as some samplers fill the same list again.
            self._kept += map(list, itertools.islice(self._batches, max(wanted, 0)))
        except Exception as error:
            self._error = error

    def next(self, cursor: Cursor, batches: int, executor: object, wait: bool) -> Task | None:
        start = cursor.position - self._position
        self._draw(cursor.position + batches)
        lists = list(itertools.islice(self._kept, start, start + batches))
        if not lists:
            if wait and not self.has(cursor.position):
                raise Exhausted
            return None
        keys = list(itertools.chain.from_iterable(lists))
        stacked = _native.stack(keys, heap) if keys and type(keys[0]) is int else None
        is_plain = stacked is not None and stacked.dtype == np.int64
        ids = stacked if stacked is not None and is_plain else np.arange(len(keys))
        rows = Rows(ids, np.full_like(ids, self._pass), ids, self._seed, None if is_plain else keys)
        stop = cursor.position + len(lists)
        end = Cursor(0, stop, stop)  # Every pass is epoch 0, with a seed of its own.
        return Task(cursor, end, 1, rows, [0, *itertools.accumulate(map(len, lists))], len(ids))

    def delivered(self, cursor: Cursor) -> None:
        while self._kept and self._position < cursor.position - 1:
            self._kept.popleft()
            self._position += 1

    def length(self, cursor: Cursor) -> None:
        return None

    def probes(self, task: Task) -> list[Any]:
        return [task.part(0, 1)]

    def close(self) -> None:
        pass
