"""A run of consecutive batches: the unit of planning and of hand-off to workers."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.plan.stream_position import StreamPosition

SPARES = 8


class Cursor(NamedTuple):
    """Where the next batch starts."""

    epoch: int = 0
    position: int = 0
    """How many rows of the epoch's global order lie before it."""
    step: int = 0
    """How many batches began in this epoch before it."""
    stream: StreamPosition | None = None


START = Cursor()


class Rows(NamedTuple):
    """The rows asked of a node, with all that their randomness may depend on."""

    ids: Ids
    epochs: Ids
    positions: Ids
    seed: int
    records: Any = None
    """What cannot be read by id travels with the task: a stream's `Records`, or a list of keys."""
    shuffled: bool = False
    """Tells data that shuffles itself to do so."""
    salt: int = 0
    """Changes the draws, but never which record an id stands for. Set for a wrapped dataset."""

    @property
    def draw_seed(self) -> int:
        return self.seed ^ self.salt

    @classmethod
    def by_hand(cls, ids: Ids, epoch: int = 0, salt: int = 0) -> "Rows":
        """The rows as an unshuffled epoch with seed 0 would ask for them."""
        epochs = np.full(len(ids), epoch, np.int64) if epoch else np.zeros(len(ids), np.int64)
        return cls(ids, epochs, ids, 0, None, False, salt)

    def pick(self, which: slice | Ids) -> "Rows":
        ids, epochs, positions, seed, records, shuffled, salt = self
        records = None if records is None else records[which]
        own = ids[which]
        positions = own if positions is ids else positions[which]
        return Rows(own, epochs[which], positions, seed, records, shuffled, salt)

    def at(self, ids: Ids) -> "Rows":
        return Rows(ids, self.epochs, self.positions, self.seed, None, self.shuffled, self.salt)

    def singly(self) -> Iterator["Rows"]:
        return (self.pick(slice(index, index + 1)) for index in range(len(self.ids)))

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        ids, epochs = (np.concatenate([part[n] for part in parts]) for n in range(2))
        are_ids = all(part.positions is part.ids for part in parts)
        positions = ids if are_ids else np.concatenate([part.positions for part in parts])
        records = parts[0].records
        records = records if records is None else records.joined([part.records for part in parts])
        return parts[0]._replace(ids=ids, epochs=epochs, positions=positions, records=records)


def runs_of(values: Ids) -> list[tuple[int, slice]]:
    """Each stretch of equal values, with that value."""
    changes = (values[1:] != values[:-1]).nonzero()[0].tolist()
    if not changes:
        return [(int(values[0]), slice(None))] if len(values) else []
    cuts = [0, *(change + 1 for change in changes), len(values)]
    return [(int(values[a]), slice(a, b)) for a, b in itertools.pairwise(cuts)]


class Skipped(NamedTuple):
    """A sample that raised, under `on_error=fl.Skip(limit)`."""

    id: int
    epoch: int
    path: str | None
    """Its file and its place there, if it has one."""
    error: str


class Info(NamedTuple):
    """What `with_info=True` yields beside each batch."""

    epoch: int
    """The epoch of the batch's first row."""
    step: int
    """The batch's number within that epoch, from 0."""
    ids: Ids
    """Each row's index in the dataset, or its record's number in a stream's pass."""
    valid: NDArray[np.bool_]
    """False on filler rows."""
    is_new_epoch: bool
    """Whether this batch finished an epoch."""
    epoch_detail: float
    """Epochs done after this batch, with their fraction."""


@dataclasses.dataclass(slots=True)
class StepTask:
    """One rank's share of some steps. Only its last batch can end an epoch or hold filler."""

    start: Cursor
    end: Cursor
    stride: int
    """Rows that one step takes from the global order."""
    rows: Rows
    cuts: list[int]
    """Batch i holds the rows from cuts[i] to cuts[i + 1]."""
    real: int
    """The rows from here on are filler."""
    within: StreamPosition | None = None
    """A stream's position before the task, from which those within it follow."""
    spares: Rows | None = None
    """Filler for a batch whose rows are all bad, where the next ids cannot serve as that."""
    skipped: dict[int, dict[int, Skipped]] = dataclasses.field(default_factory=dict)
    """By batch and row. Records that failed in a stream's filter have negative rows."""
    worker: int | None = None
    upcoming: Rows | None = None
    """Some rows of later steps, whose blocks are worth reading ahead."""

    def run(self, context: WorkerContext) -> Outcome:
        outcome: Outcome = context.job.run(self, context)
        return outcome

    def __len__(self) -> int:
        return len(self.cuts) - 1

    def cursor(self, done: int) -> Cursor:
        if done == len(self.cuts) - 1:
            return self.end
        if not done:
            return self.start
        epoch, position, step, _ = self.start
        stream = self.within and self.within.later(done)
        return Cursor(epoch, position + done * self.stride, step + done, stream)

    def place(self, index: int) -> tuple[int, int]:
        """The epoch and the position before a batch. This is quicker than `cursor`."""
        return self.start.epoch, self.start.position + index * self.stride

    def batch_rows(self, index: int) -> Rows:
        if len(self.cuts) == 2:
            return self.rows
        return self.rows.pick(slice(self.cuts[index], self.cuts[index + 1]))

    def valid(self, index: int) -> NDArray[np.bool_]:
        valid = np.arange(self.cuts[index], self.cuts[index + 1]) < self.real
        if index in self.skipped:
            valid[[row for row in self.skipped[index] if row >= 0]] = False
        return valid

    def part(self, first: int, last: int) -> Self:
        """The task of the batches from `first` up to `last`."""
        base, top = self.cuts[first], self.cuts[last]
        return dataclasses.replace(
            self,
            start=self.cursor(first),
            end=self.cursor(last),
            rows=self.rows.pick(slice(base, top)),
            cuts=[cut - base for cut in self.cuts[first : last + 1]],
            real=min(self.real, top) - base,
            within=self.within and self.within.later(first),
            skipped={n - first: rows for n, rows in self.skipped.items() if first <= n < last},
        )

    def where(self, index: int) -> str:
        """Names a batch in an error's note."""
        cursor, ids = self.cursor(index), checks.brief(self.batch_rows(index).ids.tolist())
        return f"in epoch {cursor.epoch}, step {cursor.step}, of ids {ids}"

    def info(self, index: int, fraction: float) -> Info:
        """`fraction` is how much of its epoch lies before the cursor after this batch."""
        before, after = self.cursor(index), self.cursor(index + 1)
        return Info(
            before.epoch,
            before.step,
            self.rows.ids[self.cuts[index] : self.cuts[index + 1]].copy(),
            self.valid(index),
            after.epoch > before.epoch,
            float(after.epoch + fraction),
        )


LATE_ROWS = 4096
"""From this many on, finding a task's rows is worth leaving to a worker."""
NO_ROWS = Rows.by_hand(np.empty(0, np.int64))


class LateTask(StepTask):
    """A task whose rows are found when they are first used, and so by the thread that runs it."""

    _find_rows: Callable[[], Rows]

    def with_rows(self, find_rows: Callable[[], Rows]) -> Self:
        self._find_rows = find_rows
        del self.rows
        return self

    def __getattr__(self, name: str) -> Rows:
        if name != "rows":
            raise AttributeError(name)
        self.rows = self._find_rows()
        return self.rows

    def __reduce__(self) -> Any:
        return StepTask, tuple(getattr(self, field.name) for field in dataclasses.fields(self))
