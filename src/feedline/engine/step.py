"""One task to its batches. This is the only thing that executors run."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline.batch.collate import Collate, collate_columns
from feedline.batch.columns import cut, is_packed, samples_of
from feedline.batch.field import Rule
from feedline.batch.leaves import own_copy
from feedline.batch.split import row_count
from feedline.batch.structure import map_leaves, with_fields
from feedline.common import checks
from feedline.common.tensors import Array
from feedline.datasets.base import Source
from feedline.datasets.streamed import Sifted, for_user_code, last_sift, origin_of
from feedline.engine.skipping import collated_without_bad_rows, sifted_without_bad_rows
from feedline.execute.buffers import owned
from feedline.execute.context import WorkerInfo, current
from feedline.execute.machine import one_math_thread
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.tuning import Work
from feedline.execute.watch import BATCH, IDLE, SAMPLE
from feedline.plan.randomness import BorrowedGenerators, derive, generator
from feedline.plan.task import RawBlocks, Rows, Skipped, Task

# A task should outweigh its planning and hand-off, yet keep latency and cache use low.
_IDEAL_SECONDS = {"inline": 0.004, "thread": 0.002, "process": 0.06, "ray": 0.06}
_IDEAL_BYTES = {"inline": 2**21, "thread": 2**23, "process": 2**22, "ray": 2**22}
_MOST_BYTES = 2**25
_IDEAL_NATIVE_SECONDS = 0.02
_ROW_OVERHEAD_BYTES = 128
# A task this much over its ideal time stops early, because the rows have become costlier.
_OVERTIME_SECONDS = 0.1
_MEASURED_EVERY = 64


def rule_of(collate: Any) -> Rule | None:
    """The collation options, unless the user collates with a function of their own."""
    collate = Collate() if collate is None else collate
    return (
        collate._rule if type(collate) is Collate or hasattr(collate, "_collate_columns") else None
    )


@dataclasses.dataclass
class Step:
    data: Any
    source: Source
    shard: tuple[int, int]
    collate: Callable[[list[Any]], Any] | None
    ready_batches: bool
    """Whether each sample is a batch already, or with `collate` a list of samples."""
    valid: str | None = None
    batch_map: Callable[..., Any] | None = None
    worker_init: Callable[..., Any] | None = None
    skip_limit: int | None = None
    seeds: bool = True
    """Whether user code gets seeded global generators, rather than the caller's."""

    def __post_init__(self) -> None:
        if origin_of(self.source):  # Workers get a stream's records, not the means to read them.
            self.data = None

    @property
    def skips(self) -> bool:
        return self.skip_limit is not None

    @property
    def user_code(self) -> bool:
        return (
            not (self.collate is None or type(self.collate) is Collate)
            or self.batch_map is not None
            or self.worker_init is not None
            or any(node.user_code for node in self.source.walk())
        )

    @property
    def work(self) -> Work:
        if self.user_code:
            return "user code"
        return "decoding" if any(node.decodes for node in self.source.walk()) else "copying"

    @property
    def rule(self) -> Rule | None:
        return rule_of(self.collate)

    def __call__(self, place: WorkerContext) -> Callable[[Task | RawBlocks], Outcome]:
        return _Runner(self, place).run


@dataclasses.dataclass(slots=True)
class Notes:
    """What comes back beside a task's batches."""

    seconds: dict[str, float]
    skipped: dict[int, dict[int, Skipped]]


class _Runner:
    """A step in one place."""

    def __init__(self, step: Step, place: WorkerContext) -> None:
        self._step, self._place = step, place
        self._user_code = step.user_code
        self._rule = None if step.ready_batches else step.rule
        self._collate = getattr(step.collate, "_collate_columns", collate_columns)
        self._sift = last_sift(step.source)
        # Collation copies a stream's records. A function of the user's might change them instead.
        copies = self._rule is None and step.collate is not None
        self._source = for_user_code(step.source) if copies else step.source
        self._from_user = step.batch_map is not None or step.rule is None
        self._owned = functools.partial(owned, place.alloc)
        self._info = WorkerInfo(place.id, place.workers, place.executor, *step.shard, step.data)
        self._needs_init = step.worker_init is not None
        self._last_stage = (
            "decode and collate" if any(n.decodes for n in step.source.walk()) else "collate"
        )
        self._seconds: dict[str, float] = {}
        self._counter, self._lazy_share = itertools.count(), 0.0
        """Of collating, how much goes to the user code that it pulls its samples from."""

    def run(self, task: Task | RawBlocks) -> Outcome:
        self._seconds = dict.fromkeys(("read", self._last_stage, "batch_map"), 0.0)
        self._place.marker[BATCH], self._place.marker[SAMPLE] = 0, IDLE
        if isinstance(task, Task):  # A task that is run again must find its own bad rows.
            task = dataclasses.replace(task, skipped={}) if self._step.skips else task
        outcome = self._run(task)
        outcome.notes = Notes(
            self._seconds, task.skipped if self._step.skips and isinstance(task, Task) else {}
        )
        return outcome

    def _run(self, task: Task | RawBlocks) -> Outcome:
        if not self._user_code:
            # After any failure, going batch by batch finds the step that it belongs to.
            with contextlib.suppress(Exception):
                if isinstance(task, Task) and (outcome := self._all_at_once(task)):
                    return outcome
            return self._one_by_one(task, None)
        outer = current.info, current.marker
        current.info, current.marker = self._info, self._place.marker
        try:
            # Threads share the generators and libraries.
            if self._place.executor == "thread" or not self._step.seeds:
                return self._one_by_one(task, None)
            with one_math_thread(), BorrowedGenerators() as borrowed:
                outcome = self._one_by_one(task, borrowed)
            return self._run(task) if borrowed.missed_torch() else outcome
        finally:
            current.info, current.marker = outer

    def _all_at_once(self, task: Task) -> Outcome | None:
        if self._rule is None:
            return None
        began = time.perf_counter()
        columns = self._source.take(task.rows)
        taken = time.perf_counter()
        size = len(task.rows.ids) * _ROW_OVERHEAD_BYTES

        def metered(wanted: int) -> Array:
            nonlocal size
            size += wanted
            if size > _MOST_BYTES and len(task) > 1:
                raise MemoryError
            return self._place.alloc(wanted)

        if is_packed(columns):
            batches = collate_columns(columns, task.cuts, self._rule, metered)
        else:
            batches = [
                collate_columns(part, (0, last - first), self._rule, metered)[0]
                for part, (first, last) in zip(
                    cut(columns, task.cuts), itertools.pairwise(task.cuts)
                )
            ]
        if name := self._step.valid:
            batches = [with_fields(b, {name: task.valid(index)}) for index, b in enumerate(batches)]
        ended = time.perf_counter()
        self._seconds.update({"read": taken - began, self._last_stage: ended - taken})
        load = size / _IDEAL_BYTES[self._place.executor]
        return Outcome(batches, None, max(load, (ended - began) / _IDEAL_NATIVE_SECONDS))

    def _one_by_one(self, task: Task | RawBlocks, borrowed: BorrowedGenerators | None) -> Outcome:
        outcome, began = Outcome([], None, 0.0), time.perf_counter()
        ideal = _IDEAL_SECONDS[self._place.executor]
        seed = borrowed.seed if borrowed else None
        for index in range(len(task.blocks) if isinstance(task, RawBlocks) else len(task)):
            self._place.marker[BATCH] = index
            try:
                if self._needs_init:
                    self._initialise()
                if isinstance(task, Task):
                    outcome.batches.append(self._batch(task, index, seed))
                else:
                    rows, outcome.error, skipped = self._sifted(task.blocks[index], seed)
                    outcome.batches.append((rows, skipped))
                    outcome.cut_short = outcome.error is not None
            except Exception as error:
                outcome.error = checks.blame(error, whereabouts(task, index))
            spent = time.perf_counter() - began
            outcome.load = spent / ideal
            if outcome.error is not None or spent > ideal + _OVERTIME_SECONDS:
                break
        return outcome

    def _initialise(self) -> None:
        assert self._step.worker_init is not None
        self._step.worker_init(self._place.id)
        self._needs_init = False

    def _sifted(self, rows: Rows, seed: Callable[[int], None] | None) -> Sifted:
        assert self._sift is not None
        if seed and rows.records:  # Not by rank: all ranks must keep the same records.
            seed(derive(rows.seed, "sift", int(rows.epochs[0]), int(rows.positions[0])))
        sifted = self._sift.sift(rows)
        if sifted.error is not None and self._step.skips:
            return sifted_without_bad_rows(self._sift, rows)
        return sifted

    def _batch(self, task: Task, index: int, seed: Callable[[int], None] | None) -> Any:
        step, rows = self._step, task.batch_rows(index)
        key = 0
        if seed or step.batch_map:
            epoch, position, _, _ = task.cursor(index)
            key = derive(rows.seed, "batch", epoch, position, self._info.rank)
            if seed:
                seed(key)
        try:
            batch = self._collated(rows, next(self._counter) % _MEASURED_EVERY == 0)
        except Exception as error:
            if not step.skips:
                raise

            def again(mended: Rows) -> Any:
                if seed:
                    seed(key)
                return self._collated(mended, False)

            batch, task.skipped[index] = collated_without_bad_rows(
                self._source, rows, task.spares, again, error
            )
        if step.valid:
            valid = task.valid(index)
            if step.ready_batches:
                valid = valid.repeat(row_count(batch))
            batch = with_fields(batch, {step.valid: valid})
        if step.batch_map is not None:
            began = time.perf_counter()
            batch = step.batch_map(batch, generator(key))
            self._seconds["batch_map"] += time.perf_counter() - began
            if batch is None:
                raise TypeError("batch_map returned None; it must return the batch")
        # User code may return views of the dataset, or write its next batch into the same buffer.
        return map_leaves(self._owned, batch) if self._from_user else batch

    def _collated(self, rows: Rows, measure_laziness: bool) -> Any:
        source, collate, began = self._source, self._step.collate, time.perf_counter()
        pulling = [0.0]
        if self._rule is None:
            given = self._for_function(rows)
            taken = time.perf_counter()
            batch = own_copy(given) if collate is None else collate(given)
        else:
            columns = source.take(rows)
            if measure_laziness:
                columns = _timed(columns, pulling) if isinstance(columns, Iterator) else columns
            taken = time.perf_counter()
            batch = self._collate(columns, (0, len(rows.ids)), self._rule, self._place.alloc)[0]
        spent = time.perf_counter() - taken
        if measure_laziness:
            self._lazy_share = pulling[0] / max(spent, 1e-9)
        self._seconds["read"] += taken - began + spent * self._lazy_share
        self._seconds[self._last_stage] += spent * (1 - self._lazy_share)
        return batch

    def _for_function(self, rows: Rows) -> Any:
        source = self._source
        if self._step.ready_batches:
            (ready,) = samples_of(source.take(rows))
            return ready
        return source.for_collate_function(rows)


def _timed(samples: Iterator[Any], seconds: list[float]) -> Iterator[Any]:
    began = time.perf_counter()
    for sample in samples:
        seconds[0] += time.perf_counter() - began
        yield sample
        began = time.perf_counter()


def whereabouts(task: Task | RawBlocks, index: int) -> str:
    if isinstance(task, RawBlocks):
        return "before filtering a stream"
    cursor, ids = task.cursor(index), checks.brief(task.batch_rows(index).ids.tolist())
    return f"in epoch {cursor.epoch}, step {cursor.step}, of ids {ids}"
