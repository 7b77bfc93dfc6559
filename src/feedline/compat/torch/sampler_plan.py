"""A map-style dataset's epoch, whose batches one of PyTorch's samplers chooses."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline import _native
from feedline.common.tensors import Ids, heap
from feedline.compat.torch import replay
from feedline.compat.torch.collation import for_later
from feedline.compat.torch.keys import Keys
from feedline.compat.torch.sources import EpochSetup, TorchSource
from feedline.engine.engine import LoaderEngine
from feedline.engine.position import Taken
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.plan.task import Cursor, Rows, StepTask

END = Cursor(1)
NO_ROWS = Rows.by_hand(np.empty(0, np.int64))
"""For a task whose batches are made already."""


def no_batches() -> Taken:
    return StepTask(END, END, 1, NO_ROWS, [0], 0), []


@dataclasses.dataclass(slots=True)
class _SamplerTask(StepTask):
    """Its worker first sets itself up for the epoch, as PyTorch's would."""

    setup: EpochSetup | None = None

    def run(self, context: WorkerContext) -> Outcome:
        source, setup = context.job.node, self.setup
        assert setup is not None
        with source.as_worker(context):
            try:
                if not source.is_in(setup):
                    context.job.code.run(context, lambda seed: source.enter(setup, context))
            except Exception as error:
                return Outcome([], error)
            return StepTask.run(self, context)


def _joined(batches: list[Any]) -> tuple[Ids, list[Any] | None]:
    """The keys as ids. If they are not all integers: their numbers, and the keys themselves."""
    if type(batches[0]) is memoryview:
        return np.frombuffer(bytearray().join(batches), np.int64), None
    keys = list(itertools.chain.from_iterable(batches))
    ids = _native.stack(keys, heap) if keys and type(keys[0]) is int else None
    if ids is not None and ids.dtype == np.int64:
        return ids, None
    return np.arange(len(keys)), keys


class SamplerPlan:
    """Keeps each batch's keys until a later one is delivered, as a state has their checksum."""

    def __init__(
        self,
        engine: LoaderEngine,
        setup: EpochSetup,
        keys: Iterator[Keys],
        given: int,
        length: int | None,
    ) -> None:
        """If batches have been given, `keys` begins with those of the latest."""
        self._engine, self._setup, self._keys, self._length = engine, setup, keys, length
        self._kept: collections.deque[Keys] = collections.deque()
        self._first = max(given - 1, 0)
        """The position of the first kept batch."""
        self._error: Exception | None = None
        source = self._source = (
            engine.step.node if isinstance(engine.step.node, TorchSource) else None
        )
        # A `worker_init_fn` may give each worker a state of its own, so they then take turns.
        self._round_robin = source.workers.total if source and source.workers.init else 0

    def take(self, cursor: Cursor) -> Taken:
        taken: Taken | None = for_later(self._engine.take, self, cursor)
        return taken or no_batches()

    def upcoming(self, most: int) -> list[Any]:
        batches: list[Any] = for_later(self._engine.upcoming, most)
        return batches

    def after_error(self, cursor: Cursor) -> Cursor:
        return Cursor(0, cursor.position + 1, cursor.position + 1)

    def saved(self, given: int) -> dict[str, Any]:
        self._draw(given)
        index = given - 1 - self._first
        is_kept = 0 <= index < len(self._kept)
        return {"latest keys": replay.checksum(self._kept[index]) if is_kept else None}

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        if cursor == END:
            return None
        position, setup, source = cursor.position, self._setup, self._source
        stop = position + (1 if self._round_robin else batches)
        self._draw(stop)
        lists = list(itertools.islice(self._kept, position - self._first, stop - self._first))
        if not lists:
            if wait:
                self._raise_error()
            return None
        (ids, keys), sizes, stop = _joined(lists), list(map(len, lists)), position + len(lists)
        # A row's position is the number of its batch.
        positions = np.arange(position, stop).repeat(sizes) if source else ids
        rows = Rows(ids, np.full_like(ids, setup.number), positions, setup.seed, keys)
        steps = cursor, self._cursor(stop), 1, rows, [0, *itertools.accumulate(sizes)], len(ids)
        if not source:
            return StepTask(*steps)
        worker = position % self._round_robin if self._round_robin else None
        return _SamplerTask(*steps, worker=worker, setup=setup)

    def release(self, cursor: Cursor) -> None:
        while self._first < cursor.position - 1 and self._kept:
            self._kept.popleft()
            self._first += 1

    def rough_length(self, cursor: Cursor) -> None:
        return None

    def _cursor(self, position: int) -> Cursor:
        """Trainers stop at the sampler's length, so the end must be known without another call."""
        if position == self._length:
            self._draw(position + 1)
            if self._first + len(self._kept) == position and self._error is None:
                return END
        return Cursor(0, position, position)

    def _draw(self, stop: int) -> None:
        try:
            self._kept += itertools.islice(self._keys, max(stop - self._first - len(self._kept), 0))
        except Exception as error:
            self._error = error

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error
