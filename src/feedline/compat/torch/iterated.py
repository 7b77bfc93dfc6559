"""An IterableDataset in one worker: its iterator, cut into batches, and how it finds its place."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from feedline.batch.compare import checksum
from feedline.batch.structure import map_leaves, rough_size
from feedline.common import checks
from feedline.compat.torch import replay
from feedline.compat.torch.collation import local_collate
from feedline.compat.torch.sources import EpochSetup, TorchSource
from feedline.execute.buffers import owned
from feedline.execute.context import Turn, current
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.tasks import IDEAL_SECONDS
from feedline.execute.watch import BATCH
from feedline.plan.randomness import derive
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
        context.keeps_state = True  # It cannot run twice, and workers may share a shuffle.
        outcome = Outcome([made := list[Made]()], cut_short=True)
        try:
            with context.job.node.as_worker(context):
                context.job.code.run(context, lambda seed: self._make(context, made))
        except Exception as error:
            name = type(context.job.node.dataset).__name__
            outcome.error = checks.blame(error, f"by {name} in worker {context.id}")
        return outcome

    def one_here(self, context: WorkerContext) -> Made | BaseException:
        """Without workers: the next batch or its error, with no queue between."""
        source, state = context.job.node, current.state
        outer, batches = state.turn, None
        try:
            batches = self._batches(source, context, source.enter(self.setup, context))
            return batches.next(context)
        except Exception as error:
            blamed = checks.blame(error, f"by {type(source.dataset).__name__}")
            if batches is None:  # No batch was used up.
                raise blamed
            return blamed
        finally:
            state.turn = outer

    def _batches(self, source: TorchSource, context: WorkerContext, is_anew: bool) -> "Batches":
        batches: Batches | None = source.iterated
        if batches is None or batches.serial != self.setup.serial:
            source.iterated = batches = Batches(source, self, context, is_anew)
        current.state.turn = batches.turn
        return batches

    def _make(self, context: WorkerContext, made: list[Made]) -> None:
        source: TorchSource = context.job.node
        is_anew = source.enter(self.setup, context)
        # Its draws go on from batch to batch, as a shuffle that all workers share needs.
        with source.generators or contextlib.nullcontext():
            batches = self._batches(source, context, is_anew)
            deadline, size = time.perf_counter() + IDEAL_SECONDS[context.executor], 0
            while len(made) < self.most and size < _TASK_BYTES:
                made.append(batches.next(context))
                size += rough_size(made[-1].batch) if self.most > 1 else 0
                if not made[-1].rows or time.perf_counter() > deadline:
                    break


class Batches:
    """One worker's epoch."""

    def __init__(
        self, source: TorchSource, task: NextBatches, context: WorkerContext, is_anew: bool
    ) -> None:
        self.serial, self._source, self._task = task.setup.serial, source, task
        self._dataset, place = source.dataset, task.place
        self._has_state = iterables.has_exact_state(self._dataset)
        if source.workers.total and (hooks := context.job.draws.hooks()).found:
            setup = task.setup
            hooks.seed(derive(setup.seed, "hooks", setup.number, context.id, setup.shard[0]))
            self._has_state = False  # Its own state lacks their generators, so it is read again.
        self._number, self._has_ended = place["given"], place.get("ended", False)
        self._first: str | None = None
        self._collate = local_collate(context.job.options, context.alloc)
        # The same in all workers, which may each take a share of one and the same stream.
        self.turn = Turn(task.setup.seed, task.setup.number, 0, task.setup.draws_by_index)
        self._reading = self._number
        if self._has_state:
            self.turn.record = functools.partial(getattr, weakref.proxy(self), "_reading")
        current.state.turn = self.turn
        if is_anew and place.get("generators"):
            replay.set_globals(place["generators"])
        # A persistent worker's draws depend on earlier epochs, so its place includes them.
        self._unreported = (
            {"generators": replay.global_states()} if source.workers.persistent else {}
        )
        with replay.with_globals(task.at_start) if task.at_start else contextlib.nullcontext():
            self._records = self._open(place, context, is_anew)
        if place.get("drawn") and self._number:
            replay.set_globals(place["drawn"])

    def _open(self, place: dict[str, Any], context: WorkerContext, is_anew: bool) -> Iterator[Any]:
        source, dataset = self._source, self._dataset
        own = self._own = place["own"] if self._has_state else None
        if own is not None and self._number and not self._has_ended:
            return self._resumed(place)
        if own is not None and (is_anew or self._has_ended):
            iterables.load_before_reading(dataset, own)
            source.may_be_at_end = True
        if self._has_ended:
            return iter(())
        self._own = iterables.state_before_reading(dataset) if self._has_state else None
        may_be_at_end, source.may_be_at_end = source.may_be_at_end, False
        if self._has_state and (may_be_at_end or self._task.setup.is_resumed):
            self._records = iterables.next_pass(dataset)
        else:
            self._records = iterables.onward(iter(dataset))
        for context.marker[BATCH] in range(self._number):
            self._read(context.marker[BATCH])
        return self._records

    def _resumed(self, place: dict[str, Any]) -> Iterator[Any]:
        """The records after the dataset's own state. The generators are as the epoch began."""
        dataset, size, at_start = self._dataset, self._task.size or 1, replay.global_states()
        records = iterables.resumed(dataset, place["own"], self._number * size, place["first"])
        if "before" not in place or replay.global_states() == at_start:
            return records
        # Opening has drawn. A shuffle needs these generators, but the next record's own draws need
        # those of the state, so it is opened a batch earlier and that batch is thrown away.
        replay.set_globals(at_start)
        if count := (self._number - 1) * size:
            records = iterables.resumed(dataset, place["before"], count, place["first"])
        else:
            if place["before"] is not None:
                iterables.load_before_reading(dataset, place["before"])
            records = iterables.next_pass(dataset)
        collections.deque(itertools.islice(records, size), maxlen=0)
        return records

    def _read(self, number: int) -> list[Any]:
        size, self._reading = self._task.size or 1, number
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
            place["before"] = self._own
            place["own"] = self._own = copy.deepcopy(self._dataset.state_dict())
        if self._first is not None:
            place["first"] = self._first
        if self._has_ended and self._source.workers.persistent:
            place["generators"] = replay.global_states()
        if not samples or (self._has_ended and task.drop_last):
            return Made(number, None, 0, place)
        batch = self._collate(samples, len(samples))
        if self._has_state and self._source.generators:
            place["drawn"] = replay.global_states()
        self._unreported = {}
        if self._source.workers.total:  # It waits in a queue, and may be a view of a reused buffer.
            batch = map_leaves(functools.partial(owned, context.alloc), batch)
        return Made(number, batch, len(samples), place)
