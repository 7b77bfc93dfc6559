"""A map-style dataset's epoch, whose batches one of PyTorch's samplers chooses."""

import collections
import dataclasses
import itertools
import operator
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from feedline import _native
from feedline.common.tensors import Ids, heap
from feedline.compat.torch.collation import default_batch, for_later
from feedline.compat.torch.keys import Keys
from feedline.compat.torch.sources import EpochSetup, TorchSource
from feedline.deliver.stage import AHEAD
from feedline.engine.engine import LoaderEngine
from feedline.execute.buffers import Pool
from feedline.execute.context import current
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
    """A cursor's position counts batches. Their lists of keys are kept until they are delivered."""

    def __init__(
        self, keys: Iterator[Keys], setup: EpochSetup, position: int, source: TorchSource | None
    ) -> None:
        self._keys, self._setup, self._position = keys, setup, position
        self._kept: collections.deque[Keys] = collections.deque()
        self._error: Exception | None = None
        self._has_workers = bool(source and source.workers.total)
        # A `worker_init_fn` may give each worker a state of its own, so they then take turns.
        self._round_robin = source.workers.total if source and source.workers.init else 0

    def ends_at(self, position: int) -> bool:
        self._draw(position + 1)
        return self.keys_at(position) is None and self._error is None

    def keys_at(self, position: int) -> Keys | None:
        index = position - self._position
        return self._kept[index] if 0 <= index < len(self._kept) else None

    def _draw(self, stop: int) -> None:
        wanted = stop - self._position - len(self._kept)
        try:
            self._kept += itertools.islice(self._keys, max(wanted, 0))
        except Exception as error:
            self._error = error

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        position, batches = cursor.position, 1 if self._round_robin else batches
        self._draw(position + batches)
        start = position - self._position
        if not (lists := list(itertools.islice(self._kept, start, start + batches))):
            if wait:
                self._raise_error()
            return None
        ids, keys = _joined(lists)
        rows = Rows(ids, np.full_like(ids, self._setup.number), ids, self._setup.seed, keys)
        # Every epoch's cursors say epoch 0, since it has a seed of its own.
        end = Cursor(0, position + len(lists), position + len(lists))
        steps = cursor, end, 1, rows, [0, *itertools.accumulate(map(len, lists))]
        if not self._has_workers:
            return StepTask(*steps, len(ids))
        worker = position % self._round_robin if self._round_robin else None
        return _SamplerTask(*steps, len(ids), worker=worker, setup=self._setup)

    def take(self, position: int) -> list[Any] | None:
        """One batch's keys, for a caller that has delivered all before it."""
        self._forget_before(position)
        self._draw(position + 1)
        if not self._kept:
            self._raise_error()
        return list(self._kept[0]) if self._kept else None

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error

    def release(self, cursor: Cursor) -> None:
        """Keeps the latest batch's keys, which a saved state holds a checksum of."""
        self._forget_before(cursor.position - 1)

    def _forget_before(self, position: int) -> None:
        while self._kept and self._position < position:
            self._kept.popleft()
            self._position += 1

    def rough_length(self, cursor: Cursor) -> None:
        return None


class SampledBatches:
    """One epoch's batches. As in PyTorch, the call after an error gives the next batch."""

    def __init__(
        self,
        engine: LoaderEngine,
        keys: Iterator[Keys],
        setup: EpochSetup,
        given: int,
        converts: bool,
    ) -> None:
        """Without `converts`, the caller turns the arrays into tensors."""
        source = engine.step.node if isinstance(engine.step.node, TorchSource) else None
        self.plan = SamplerPlan(keys, setup, given, source)
        self._engine, self.given = engine, given
        self._ready = collections.deque[tuple[Any, int]]()
        self._convert = engine.delivery if converts else list
        self._number, self._alloc = setup.number, Pool().alloc
        is_local = source is not None and not source.workers.total
        self._direct = source if is_local and engine.options.step.collator else None
        engine.discard()
        if source and is_local and setup.pipes:
            setup.pipes.apply(source.pipes, 0, 1)

    def take(self) -> tuple[Any, int] | None:
        """The next batch and its number of rows, or None at the end."""
        try:
            taken = self._make(self._direct) if self._direct else self._fetch()
        except Exception:
            self.given += 1
            raise
        self.given += taken is not None
        return taken

    def _fetch(self) -> tuple[Any, int] | None:
        if not self._ready:
            cursor = Cursor(0, self.given, self.given)
            if taken := for_later(self._engine.take, self.plan, cursor):
                cuts = taken[0].cuts
                self._ready += zip(self._convert(taken[1]), map(operator.sub, cuts[1:], cuts))
        return self._ready.popleft() if self._ready else None

    def upcoming(self) -> list[Any]:
        """The next batches, as far as they are made."""
        ready = [batch for batch, _ in itertools.islice(self._ready, AHEAD)]
        return [*ready, *for_later(self._engine.upcoming, AHEAD - len(ready))]

    def _make(self, source: TorchSource) -> tuple[Any, int] | None:
        """Without workers there is nothing to queue, and a task would cost half a light batch."""
        if (keys := self.plan.take(self.given)) is None:
            return None
        state, began = current.state, time.perf_counter()
        outer_epoch, state.epoch = state.epoch, self._number
        try:
            batch = default_batch(source.read(keys), len(keys), self._alloc, torch.from_numpy)
        finally:
            state.epoch = outer_epoch
            self._engine.tally.stages["read"] += time.perf_counter() - began
        return batch, len(keys)
