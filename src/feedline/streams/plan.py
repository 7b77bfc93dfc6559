"""Cuts a stream's rows into steps, and gives one rank its share."""

import math
import os
import time
from typing import Any, NamedTuple

import numpy as np

from feedline.datasets.reading import Reading
from feedline.datasets.streamed import last_sift
from feedline.engine.step import Step
from feedline.execute.protocol import Executor
from feedline.execute.tuning import ExecutorOptions
from feedline.plan import state
from feedline.plan.batching import Batching
from feedline.plan.stream_position import RecordPosition, RowPosition
from feedline.plan.task import SPARES, Cursor, Rows, Task
from feedline.streams.filter_stage import Sifter
from feedline.streams.read_ahead import Tape, TapeOptions
from feedline.streams.row_buffer import Backlog

_SIFTED_BLOCK = 16
_MOST_UNITS = 32
_MOST_RECORDS = 1024
_PLANNING_SECONDS = 0.001


class _Step(NamedTuple):
    rows: slice
    """This rank's, of the backlog."""
    filler: list[int]
    used: int
    """Rows that leave the backlog."""
    after: Cursor
    """Still without its place."""


class StreamPlan:
    """Unlike an indexed plan it has state, which a cursor other than the expected one rewinds."""

    def __init__(
        self, step: Step, reading: Reading, batching: Batching, choice: ExecutorOptions
    ) -> None:
        source, origin, prefetch = step.source, reading.origin, choice.prefetch
        self._batching, self._reading = batching, reading
        self._skips = step.skips
        self._spares: Rows | None = None
        self._own_parts = reading.world_size > 1
        self._sifts = last_sift(source) is not None
        unit = batching.batch_size if self._own_parts else batching.stride
        if self._sifts:  # Global generators are seeded for each block, so its size must be fixed.
            self._options = TapeOptions(_SIFTED_BLOCK, 1, choice, False)
        elif unit == 1 and not reading.copies:  # Single samples are wanted as they come.
            self._options = TapeOptions(1, 1, choice, False)
        else:
            allowed = _MOST_UNITS if prefetch is None else min(_MOST_UNITS, prefetch // 4)
            most = max(1, min(allowed, _MOST_RECORDS // unit))
            stacks = source is origin and step.rule is not None and not step.ready_batches
            self._options = TapeOptions(unit, most, choice, stacks)
        order = f"shuffled in windows of {origin.window}" if reading.shuffle else "sequential"
        structure = state.abridge(source.describe())
        self._identity = state.Identity(origin.epoch_size, reading.seed, order, structure)
        self.first = Cursor(place=RowPosition(RecordPosition(0), 0, None))
        if origin.epoch_size is not None:
            self.first = self.resized(self.first, origin.epoch_size)
        self.rows: int | None = None
        self.can_drift = batching.world_size > 1 and reading.shuffle
        self._reset()

    def _reset(self) -> None:
        self._tape = Tape(self._reading, self._options)
        self._sifter = Sifter(self._tape, self._reading.seed, self._sifts, self._reading.rank)
        self._backlog = Backlog(self._sifter)
        self._expected: tuple[Cursor, Executor] | None = None
        self._process = os.getpid()

    @property
    def read_seconds(self) -> float:
        return self._tape.read_seconds

    def next(self, cursor: Cursor, batches: int, executor: Executor, wait: bool) -> Task | None:
        if self._process != os.getpid():  # A fork has no reader thread.
            self._reset()
        expected, self._expected = self._expected, None  # An exception leaves it to be rewound.
        if expected != (cursor, executor):
            self._backlog.seek(_place(cursor))
        if self._skips and self._spares is None:
            self._spares = self._first_rows(executor)
        task = self._cut(cursor, batches, executor, wait)
        self._expected = task.end if task else cursor, executor
        if task is None and wait:
            error = self._backlog.error
            assert error is not None
            self._expected = None
            if self._tape.has_failed():
                self._tape.close()
            raise error
        return task

    def _first_rows(self, executor: Executor) -> Rows:
        backlog = self._backlog
        while len(backlog.records) < SPARES and backlog.rows_in_cycle() is None:
            if not backlog.pull(executor, True, True):
                break
        ids, cycles, positions = backlog.keys[:, :SPARES]
        return Rows(ids, cycles, positions, self._reading.seed, backlog.records[:SPARES])

    def _cut(self, cursor: Cursor, batches: int, executor: Executor, wait: bool) -> Task | None:
        backlog, stride = self._backlog, self._batching.stride
        records: list[Any] = []
        keys, cursors, cuts, real = [], [cursor], [0], 0
        deadline, skipped = math.inf, {}
        while len(cursors) <= batches and time.perf_counter() < deadline:
            step = self._step(cursors[-1], executor, wait and len(cursors) == 1)
            if step is None:
                break
            times = min(self._repeats(step, cursors[-1]), batches + 1 - len(cursors))
            mine = slice(step.rows.start, step.rows.stop * times, step.rows.step)
            records += backlog.records[mine]
            keys.append(backlog.keys[:, mine])
            real = len(records)
            if step.filler:
                records += map(backlog.records.__getitem__, step.filler)
                keys.append(backlog.keys[:, step.filler])
            size = (len(records) - cuts[-1]) // times
            cuts += range(cuts[-1] + size, len(records) + 1, size)
            epoch, position, number, _ = step.after
            places = backlog.drop(step.used, times, _place(cursor).epoch_size)
            for index, (place, lost) in enumerate(places):
                if lost:
                    skipped[len(cursors) - 1] = dict(enumerate(lost, -len(lost)))
                cursors.append(Cursor(epoch, position + index * stride, number + index, place))
            if epoch != cursor.epoch:
                break
            deadline = min(deadline, time.perf_counter() + _PLANNING_SECONDS)
        if len(cursors) == 1:
            return None
        ids, cycles, positions = np.concatenate(keys, axis=1)
        rows = Rows(ids, cycles, positions, self._reading.seed, records)
        return Task(cursor, cursors.pop(), stride, rows, cuts, real, cursors, self._spares, skipped)

    def _repeats(self, step: _Step, before: Cursor) -> int:
        """How many steps just like this one the backlog holds, well short of the epoch's end."""
        if step.after.epoch != before.epoch:
            return 1
        stride, size = self._batching.stride, _place(before).epoch_size
        if size:
            steps_left = (size - before.position) // stride
        else:
            steps_left = (self._backlog.rows_in_cycle() or len(self._backlog.records)) // stride
        return max(1, min(steps_left - 1, len(self._backlog.records) // step.used))

    def _step(self, cursor: Cursor, executor: Executor, wait: bool) -> _Step | None:
        size = _place(cursor).epoch_size
        if size is None:
            return self._step_of_pass(cursor, executor, wait)
        batching = self._batching
        left, stride = size - cursor.position, batching.stride
        taken = stride if batching.last == "wrap" else min(stride, left)
        after = Cursor(cursor.epoch, cursor.position + stride, cursor.step + 1)
        if batching.steps(left) == 1:
            epochs, position = divmod(cursor.position + taken, size)
            after = Cursor(cursor.epoch + epochs, position) if epochs else Cursor(cursor.epoch + 1)
        step = self._share(taken, after)
        while len(self._backlog.records) < max(step.used, 1):
            if not self._backlog.pull(executor, wait, True):
                return None
        return step

    def _step_of_pass(self, cursor: Cursor, executor: Executor, wait: bool) -> _Step | None:
        """Without an epoch size, only reading on tells whether a step is the epoch's last."""
        backlog, batching, stride = self._backlog, self._batching, self._batching.stride
        enough = 2 * stride if batching.last == "drop" else stride + 1
        while (left := backlog.rows_in_cycle()) is None and len(backlog.records) < enough:
            # A new pass is begun only on demand, so that it sees what was changed between epochs.
            if not backlog.pull(executor, wait, wait):
                if backlog.error is None or len(backlog.records) < stride:
                    return None
                break
        if left is None or left >= enough:
            return self._share(
                stride, Cursor(cursor.epoch, cursor.position + stride, cursor.step + 1)
            )
        if batching.last == "wrap":
            return self._wrapped_step(executor, wait)
        if batching.last != "drop":
            return self._share(left, Cursor(cursor.epoch + 1))
        if left < stride and cursor.position:
            raise ValueError(
                f"the loaded state leaves {left} rows of its epoch, too few for a step of {stride} "
                f"under last='drop'. Call set_epoch({cursor.epoch + 1}) to go on"
            )
        if left < stride:
            raise batching.nothing_left_by_drop(left)
        return self._share(stride, Cursor(cursor.epoch + 1))._replace(used=left)

    def _wrapped_step(self, executor: Executor, wait: bool) -> _Step | None:
        backlog, stride = self._backlog, self._batching.stride
        # The row after the step tells which epoch comes next, unless the step ends one exactly.
        while len(backlog.records) <= stride and not backlog.ends_at(stride):
            if not backlog.pull(executor, wait, wait):
                return None
        cycles = backlog.keys[1, :stride].tolist()
        if backlog.ends_at(stride):
            return self._share(stride, Cursor(cycles[-1] + 1))
        return self._share(stride, Cursor(cycles[-1], cycles.count(cycles[-1])))

    def _share(self, taken: int, after: Cursor) -> _Step:
        """Of a step that takes `taken` rows over all ranks."""
        batching = self._batching
        have = len(range(batching.rank, taken, batching.world_size))
        filler = batching.filler(have, taken) if taken < batching.stride else []
        if self._own_parts:
            return _Step(slice(have), [slot % max(have, 1) for slot in filler], have, after)
        return _Step(slice(batching.rank, taken, batching.world_size), filler, taken, after)

    def delivered(self, cursor: Cursor) -> None:
        self._tape.release(_place(cursor).mark)

    def length(self, cursor: Cursor) -> int | None:
        size, claimed = _place(cursor).epoch_size, self._reading.origin.claimed_length
        if size is None and claimed and not self._sifts:
            size = claimed()
        return None if size is None else cursor.step + self._batching.steps(size - cursor.position)

    def fraction(self, cursor: Cursor) -> float:
        size = _place(cursor).epoch_size
        return cursor.position / size if size else 0.0

    def start_of(self, epoch: int, now: Cursor) -> Cursor:
        place = _place(now)
        return Cursor(
            epoch, place=place if place.epoch_size else RowPosition(RecordPosition(epoch), 0, None)
        )

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        if self._batching.steps(size) == 0:
            raise self._batching.nothing_left_by_drop(size)
        place = _place(cursor)._replace(epoch_size=size)
        if self._batching.steps(size - cursor.position) <= 0:
            return Cursor(cursor.epoch + 1, place=place)
        return cursor._replace(place=place)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        place, reading = _place(cursor), self._reading
        counts_alone = not (self._sifts or reading.origin.parts or reading.has_own_state)
        if place.skip and counts_alone and place.mark.spot.own is None:
            # Blocks are cut by the clock, but ranks at the same step should save the same.
            place = RowPosition(reading.mark_after(place.mark, place.skip), 0, place.epoch_size)
        saved = {**state.save(cursor, self._identity), "stream": state.save_place(place)}
        if not reading.trusts_own_state:
            saved["stream"]["own"] = None
        if reading.origin.parts is not None or self._own_parts:
            saved["shard"] = [self._reading.rank, self._reading.world_size]
        return saved

    def load(self, saved: Any) -> Cursor:
        cursor = state.load(saved, self._identity)
        place = state.load_place(state.entry(saved, "stream"))
        shard = [self._reading.rank, self._reading.world_size]
        if (theirs := saved.get("shard", [0, 1])) != shard:
            raise ValueError(
                f"the state is of (rank, world_size) {theirs}, and this is {shard}. A "
                "stream with parts has a state for each rank, and needs the same number of ranks"
            )
        cursor = cursor._replace(place=place)
        if place.epoch_size is None:
            return cursor
        state.require_within(cursor, place.epoch_size)
        return self.resized(cursor, place.epoch_size)

    def probes(self, task: Task) -> list[Any]:
        return [task.part(0, 1), *([self._sifter.last_task] if self._sifter.last_task else [])]

    def renewed(self) -> "StreamPlan":
        return self

    def close(self) -> None:
        if self._process == os.getpid():
            self._tape.close()
        self._expected = None


def _place(cursor: Cursor) -> RowPosition:
    assert cursor.place is not None
    return cursor.place
