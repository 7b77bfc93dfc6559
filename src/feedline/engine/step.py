"""One task to its batches. Every executor runs this same function."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from feedline.batch.causal_lm import CausalLM
from feedline.batch.collate import Collate
from feedline.batch.columns import cut, is_packed, samples_of
from feedline.batch.leaves import own_copy
from feedline.batch.split import row_count
from feedline.batch.structure import map_leaves, with_fields
from feedline.common.tensors import Alloc, Array
from feedline.datasets.draws import Draws
from feedline.datasets.node import Node
from feedline.datasets.user import UserSource
from feedline.engine.skipping import collated_without_bad_rows
from feedline.execute.buffers import owned
from feedline.execute.context import Seed, Turn, UserCode, current
from feedline.execute.options import Cost
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.tasks import run_items
from feedline.plan.randomness import derive, generator
from feedline.plan.task import Rows, Skipped, StepTask
from feedline.streams.filter import filters_of
from feedline.streams.stage_task import StageJob

# The ideal size of a task that runs no user code.
_IDEAL_BYTES = {"inline": 2**21, "thread": 2**23, "process": 2**22, "ray": 2**22}
_IDEAL_NATIVE_SECONDS = 0.02
_MOST_BYTES = 2**25
_ROW_OVERHEAD_BYTES = 128
_MEASURED_EVERY = 64


@dataclasses.dataclass(slots=True)
class Notes:
    """What comes back beside a task's batches: seconds by stage, and skipped rows by batch."""

    read: float = 0.0
    collate: float = 0.0
    batch_map: float = 0.0
    skipped: dict[int, dict[int, Skipped]] | None = None


class StepOptions(NamedTuple):
    """What becomes of the rows that a step has read."""

    collate: Callable[[list[Any]], Any] | None = None
    ready_batches: bool = False
    """Whether each sample is a batch already or, with `collate`, a list of samples."""
    valid: str | None = None
    batch_map: Callable[..., Any] | None = None
    skip_limit: int | None = None

    @property
    def collator(self) -> Collate | None:
        """The `Collate` in use, unless the user collates with a function of their own."""
        collate = Collate() if self.collate is None else self.collate
        if isinstance(collate, Collate) and type(collate).__call__ is Collate.__call__:
            return collate
        return None


class Step:
    """The job of a loader's executor: it reads a batch's rows, collates them and maps the batch."""

    def __init__(self, node: Node, code: UserCode, options: StepOptions) -> None:
        self.node, self.code, self.options = node, code, options
        self.skips = options.skip_limit is not None
        self._collator = None if options.ready_batches else options.collator
        self._gives_users_arrays = options.batch_map is not None or options.collator is None
        is_plain = options.collate is None or type(options.collate) in (Collate, CausalLM)
        hooks = options.batch_map, code.worker_init
        self.user_code = node.traits.user_code or not is_plain or hooks != (None, None)
        self.cost = max(node.traits.cost, Cost.CPU if self.user_code else Cost.COPYING)
        self._batches, self._reading_share = 0, 0.0
        """Collation pulls its samples from lazy user code. This share of its time is reading."""
        self._has_late_code = not is_plain or options.batch_map is not None
        self.draws = Draws([node], options)
        self.staging = StageJob(filters_of(node)[-1:], code, self.skips, draws=self.draws)

    def run(self, task: StepTask, context: WorkerContext) -> Outcome:
        notes = Notes()
        if self.skips:  # A task that is run again must find its bad rows again.
            notes.skipped = {}
            task = dataclasses.replace(task, skipped=notes.skipped)

        def one_by_one(seed: Seed) -> Outcome:
            make = functools.partial(self._batch, task, context, seed, notes)
            return run_items(context, len(task), make, task.where)

        # `worker_init` may set what reading needs, such as credentials.
        if task.upcoming is not None and (context.is_initialised or not self.code.worker_init):
            self.node.read_ahead(task.upcoming)
        outcome = None
        if self.user_code:
            outcome = self.draws.run(self.code, context, task.start.epoch, one_by_one)
        elif self._collator:
            # After any failure, going batch by batch finds the step that it belongs to.
            with contextlib.suppress(Exception):
                outcome = self._all_at_once(task, context, self._collator, notes)
        outcome = outcome or one_by_one(None)
        outcome.notes = notes
        return outcome

    def _all_at_once(
        self, task: StepTask, context: WorkerContext, collator: Collate, notes: Notes
    ) -> Outcome:
        """Without user code, all of a task's batches take one native call for each field."""
        began = time.perf_counter()
        columns = self.node.take(task.rows)
        taken = time.perf_counter()
        size = len(task.rows.ids) * _ROW_OVERHEAD_BYTES

        def metered(wanted: int) -> Array:
            nonlocal size
            size += wanted
            if size > _MOST_BYTES and len(task) > 1:
                raise MemoryError
            return context.alloc(wanted)

        if is_packed(columns):
            batches = collator._batches(columns, task.cuts, metered)
        else:
            parts = zip(cut(columns, task.cuts), itertools.pairwise(task.cuts))
            batches = [collator._one_batch(part, b - a, metered) for part, (a, b) in parts]
        if name := self.options.valid:
            batches = [with_fields(b, {name: task.valid(index)}) for index, b in enumerate(batches)]
        ended = time.perf_counter()
        notes.read, notes.collate = taken - began, ended - taken
        load = size / _IDEAL_BYTES[context.executor]
        return Outcome(batches, None, max(load, (ended - began) / _IDEAL_NATIVE_SECONDS))

    def _batch(
        self, task: StepTask, context: WorkerContext, seed: Seed, notes: Notes, index: int
    ) -> Any:
        _, ready_batches, valid, batch_map, _ = self.options
        rows, key = task.batch_rows(index), 0
        if self.code.worker_init:
            self.code.initialise(context)
        if seed or self._has_late_code:
            epoch, position = task.place(index)
            key = derive(rows.seed, "batch", epoch, position, self.code.shard[0])
        if self._has_late_code:  # The nodes have turns of their own.
            epoch = rows.epochs.item(0) if rows.epochs.size else 0
            current.state.turn = Turn(key, epoch, 0, self.code.draws_by_index)

        try:
            batch = self._collated(seed, key, context.alloc, notes, rows)
        except Exception as error:
            if not self.skips:
                raise
            collated = functools.partial(self._collated, seed, key, context.alloc, notes)
            batch, task.skipped[index] = collated_without_bad_rows(
                self.node, rows, task.spares, collated, error
            )
        if valid:
            marks = task.valid(index)
            marks = marks.repeat(row_count(batch)) if ready_batches else marks
            batch = with_fields(batch, {valid: marks})
        if batch_map is not None:
            began = time.perf_counter()
            batch = batch_map(batch, generator(key))
            notes.batch_map += time.perf_counter() - began
            if batch is None:
                raise TypeError("batch_map returned None; it must return the batch")
        if self._gives_users_arrays:  # They may be views of the dataset, or of a reused buffer.
            return map_leaves(functools.partial(owned, context.alloc), batch)
        return batch

    def _collated(self, seed: Seed, key: int, alloc: Alloc, notes: Notes, rows: Rows) -> Any:
        if seed:
            seed(key)
        collate, began, pulling = self.options.collate, time.perf_counter(), None
        if self._collator is None:
            given = self._for_function(rows)
            taken = time.perf_counter()
            batch = own_copy(given) if collate is None else collate(given)
        else:
            columns = self.node.take(rows)
            if self._batches % _MEASURED_EVERY == 0 and isinstance(columns, Iterator):
                columns = _timed(columns, pulling := [0.0])
            taken = time.perf_counter()
            batch = self._collator._one_batch(columns, len(rows.ids), alloc)
        spent = time.perf_counter() - taken
        self._batches += 1
        if pulling:
            self._reading_share = pulling[0] / max(spent, 1e-9)
        notes.read += taken - began + spent * self._reading_share
        notes.collate += spent * (1 - self._reading_share)
        return batch

    def _for_function(self, rows: Rows) -> Any:
        if self.options.ready_batches:
            (ready,) = samples_of(self.node.take(rows))
            return ready
        if isinstance(self.node, UserSource):
            return self.node.for_collate_function(rows)
        return list(samples_of(self.node.take(rows)))


def _timed(samples: Iterator[Any], seconds: list[float]) -> Iterator[Any]:
    began = time.perf_counter()
    for sample in samples:
        seconds[0] += time.perf_counter() - began
        yield sample
        began = time.perf_counter()
