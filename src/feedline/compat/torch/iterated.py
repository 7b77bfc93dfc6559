"""An IterableDataset in one worker: its iterator, cut into batches, and how it finds its place."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from feedline.batch.compare import checksum
from feedline.batch.structure import map_leaves, rough_size
from feedline.common import checks
from feedline.compat.torch import replay
from feedline.compat.torch.sources import EpochSetup, TorchSource
from feedline.execute.buffers import owned
from feedline.execute.context import current
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.tasks import IDEAL_SECONDS
from feedline.execute.watch import BATCH
from feedline.streams import iterables

_TASK_BYTES = 2**22


class Made(NamedTuple):
    """One batch of a worker's, or the end of its records."""

    number: int
    batch: Any
    rows: int
    """0 at the end, where there is no batch."""
    place: dict[str, Any]
    """What changes in the worker's place once this is delivered."""


@dataclasses.dataclass
class NextBatches:
    """Asks a worker for its next few batches. To the queue it is one item, and is never split.

    `place` is what had been delivered when the task was sent. A worker that is new, as after a
    crash, starts there. It may then give batches again, which their numbers show.
    """

    worker: int | None
    setup: EpochSetup
    place: dict[str, Any]
    most: int
    size: int | None
    drop_last: bool
    at_start: dict[str, Any] | None
    """Without workers, the caller's generators as they were when a resumed epoch began."""

    def __len__(self) -> int:
        return 1

    def part(self, first: int, last: int) -> Self:
        return self

    def run(self, context: WorkerContext) -> Outcome:
        outcome = Outcome([made := list[Made]()], cut_short=True)
        try:
            context.job.code.run(context, lambda seed: self._make(context, made))
        except Exception as error:
            name = type(context.job.node.dataset).__name__
            outcome.error = checks.blame(error, f"by {name} in worker {context.id}")
        return outcome

    def _make(self, context: WorkerContext, made: list[Made]) -> None:
        source: TorchSource = context.job.node
        current.state.epoch = self.setup.number
        is_anew = source.enter(self.setup, context)
        # Its draws go on from batch to batch, as a shuffle that all workers share needs.
        with source.generators or contextlib.nullcontext():
            batches: _Batches | None = source.iterated
            if batches is None or batches.serial != self.setup.serial:
                source.iterated = batches = _Batches(source, self, context, is_anew)
            deadline, size = time.perf_counter() + IDEAL_SECONDS[context.executor], 0
            while len(made) < self.most and size < _TASK_BYTES:
                made.append(batches.next(context))
                size += rough_size(made[-1].batch) if self.most > 1 else 0
                if not made[-1].rows or time.perf_counter() > deadline:
                    break


class _Batches:
    """One worker's epoch."""

    def __init__(
        self, source: TorchSource, task: NextBatches, context: WorkerContext, is_anew: bool
    ) -> None:
        self.serial, self._source, self._task = task.setup.serial, source, task
        self._dataset, place = source.dataset, task.place
        self._has_state = iterables.has_exact_state(self._dataset)
        self._number, self._has_ended = place["given"], place.get("ended", False)
        self._first: str | None = None
        if is_anew and place.get("generators"):
            replay.set_globals(place["generators"])
        # A persistent worker's draws depend on earlier epochs, so its place includes them.
        self._unreported = (
            {"generators": replay.global_states()} if source.workers.persistent else {}
        )
        with replay.with_globals(task.at_start) if task.at_start else contextlib.nullcontext():
            self._records = self._open(place, context, is_anew)

    def _open(self, place: dict[str, Any], context: WorkerContext, is_anew: bool) -> Iterator[Any]:
        source, dataset, size = self._source, self._dataset, self._task.size or 1
        own = place["own"] if self._has_state else None
        if own is not None and self._number and not self._has_ended:
            return iterables.resumed(dataset, own, self._number * size, place["first"])
        if own is not None and (is_anew or self._has_ended):
            iterables.load_before_reading(dataset, own)
            source.may_be_at_end = True
        if self._has_ended:
            return iter(())
        may_be_at_end, source.may_be_at_end = source.may_be_at_end, False
        if self._has_state and (may_be_at_end or self._task.setup.is_resumed):
            self._records = iterables.next_pass(dataset)
        else:
            self._records = iterables.onward(iter(dataset))
        for context.marker[BATCH] in range(self._number):
            self._read(context.marker[BATCH])
        return self._records

    def _read(self, number: int) -> list[Any]:
        size = self._task.size or 1
        samples = [] if self._has_ended else list(itertools.islice(self._records, size))
        self._has_ended = len(samples) < size
        if samples and not number:
            self._first = checksum(samples[0])
        return samples

    def next(self, context: WorkerContext) -> Made:
        task, number = self._task, self._number
        context.marker[BATCH], self._number = number, number + 1
        try:
            samples = self._read(number)
        except BaseException as error:
            if not isinstance(error, Exception):  # The interrupted generator would seem finished.
                self._source.iterated = None
            raise
        place = {**self._unreported, "ended": self._has_ended}
        if self._has_state:
            place["own"] = copy.deepcopy(self._dataset.state_dict())
        if self._first is not None:
            place["first"] = self._first
        if self._has_ended and self._source.workers.persistent:
            place["generators"] = replay.global_states()
        if not samples or (self._has_ended and task.drop_last):
            return Made(number, None, 0, place)
        batch = context.job.options.collate(samples if task.size else samples[0])
        self._unreported = {}
        return Made(
            number, map_leaves(functools.partial(owned, context.alloc), batch), len(samples), place
        )
