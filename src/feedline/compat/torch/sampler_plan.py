"""A map-style dataset's epoch, whose batches one of PyTorch's samplers chooses."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline import _native
from feedline.common.tensors import heap
from feedline.compat.torch.sources import EpochSetup, TorchSource
from feedline.engine.engine import LoaderEngine
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.plan.task import Cursor, Rows, StepTask


@dataclasses.dataclass(slots=True)
class _SamplerTask(StepTask):
    """Steps for a worker process, which first sets itself up for the epoch as PyTorch's would."""

    setup: EpochSetup | None = None

    def run(self, context: WorkerContext) -> Outcome:
        source, setup = context.job.node, self.setup
        assert setup is not None
        try:
            context.job.code.run(context, lambda seed: source.enter(setup, context))
        except Exception as error:
            return Outcome([], error)
        # Persistent workers are seeded only once, so their epochs must differ in another way.
        source.batch_number = setup.number * source.workers.persistent, self.start.position
        return StepTask.run(self, context)


class SamplerPlan:
    """A cursor's position counts batches. Their lists of keys are kept until they are delivered."""

    def __init__(
        self, keys: Iterator[Any], setup: EpochSetup, position: int, source: TorchSource | None
    ) -> None:
        self._keys, self._setup, self._position = keys, setup, position
        self._kept: collections.deque[list[Any]] = collections.deque()
        self._error: Exception | None = None
        self._is_local = source is not None and not source.workers.total
        self._has_workers = source is not None and not self._is_local
        # A `worker_init_fn` may give each worker a state of its own, so they then take turns.
        self._turns = source.workers.total if source and source.workers.init else 0
        self._epochs = np.full(0, setup.number)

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
            self._kept += map(list, itertools.islice(self._keys, max(wanted, 0)))
        except Exception as error:
            self._error = error

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        position, batches = cursor.position, 1 if self._turns else batches
        self._draw(position + batches)
        start = position - self._position
        if not (lists := list(itertools.islice(self._kept, start, start + batches))):
            if wait and (error := self._error):
                self._error = None
                raise error
            return None
        keys = lists[0] if len(lists) == 1 else list(itertools.chain.from_iterable(lists))
        if len(self._epochs) != len(keys):
            self._epochs = np.full(len(keys), self._setup.number, np.int64)
        # Every epoch's cursors say epoch 0, since it has a seed of its own.
        end = Cursor(0, position + len(lists), position + len(lists))
        steps = cursor, end, 1, self._rows(keys), [0, *itertools.accumulate(map(len, lists))]
        if not self._has_workers:
            return StepTask(*steps, len(keys))
        worker = position % self._turns if self._turns else None
        return _SamplerTask(*steps, len(keys), worker=worker, setup=self._setup)

    def _rows(self, keys: list[Any]) -> Rows:
        ids = _native.stack(keys, heap) if keys and type(keys[0]) is int else None
        if ids is None or ids.dtype != np.int64:
            return Rows(ids := np.arange(len(keys)), self._epochs, ids, self._setup.seed, keys)
        return Rows(ids, self._epochs, ids, self._setup.seed, keys if self._is_local else None)

    def release(self, cursor: Cursor) -> None:
        """Keeps the latest batch's keys, which a saved state holds a checksum of."""
        while self._kept and self._position < cursor.position - 1:
            self._kept.popleft()
            self._position += 1

    def length(self, cursor: Cursor) -> None:
        return None


class SampledBatches:
    """One epoch's batches. As in PyTorch, the call after an error gives the next batch."""

    def __init__(
        self, engine: LoaderEngine, keys: Iterator[Any], setup: EpochSetup, given: int
    ) -> None:
        source = engine.step.node if isinstance(engine.step.node, TorchSource) else None
        self.plan = SamplerPlan(keys, setup, given, source)
        self._engine, self.given = engine, given
        self._ready: collections.deque[Any] = collections.deque()
        self._cuts: collections.deque[int] = collections.deque()
        engine.discard()
        if source and not source.workers.total and setup.pipes:
            setup.pipes.apply(source.pipes, 0, 1)

    def take(self) -> tuple[Any, int] | None:
        """The next batch and its number of rows, or None at the end."""
        if not self._ready:
            try:
                taken = self._engine.take(self.plan, Cursor(0, self.given, self.given))
            except Exception:
                self.given += 1
                raise
            if taken is None:
                return None
            self._ready += self._engine.delivery(taken[1])
            self._cuts = collections.deque(taken[0].cuts)
        self.given += 1
        return self._ready.popleft(), -self._cuts.popleft() + self._cuts[0]
