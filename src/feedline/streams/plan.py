"""Cuts a stream's rows into steps, and gives one rank its share."""

import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.execute.protocol import Executor
from feedline.plan import state
from feedline.plan.batching import Batching
from feedline.plan.stream_position import RecordPosition, RowPosition
from feedline.plan.task import SPARES, Cursor, Rows, StepTask
from feedline.streams.filter_stage import FilterStage
from feedline.streams.node import PassOptions, Producer
from feedline.streams.read_ahead import ReadAhead
from feedline.streams.reading import Reading
from feedline.streams.row_buffer import RowBuffer

_PLANNING_SECONDS = 0.001
_SKIPPED_AT_ONCE = 32


class _Step(NamedTuple):
    """How one step is cut from the front of the buffer."""

    rows: range
    """This rank's rows."""
    filler: list[int]
    used: int
    """How many rows leave the buffer."""
    after: Cursor
    """The cursor after the step, still without its position in the stream."""


class StreamPlan:
    """Unlike an indexed plan it has state. A cursor other than the expected one makes it seek."""

    def __init__(
        self,
        reading: Reading,
        batching: Batching,
        structure: str,
        new_reader: Callable[[], ReadAhead],
        filters_on: Executor | None,
        needs_spares: bool,
    ) -> None:
        self._reading, self._batching, self._new_reader = reading, batching, new_reader
        self._filters_on, self._needs_spares = filters_on, needs_spares
        self._spares: Rows | None = None
        self._unchecked: Cursor | None = None
        """A loaded position for which the user has said that the records may differ."""
        self._own_parts = reading.world_size > 1
        size, window = reading.producer.epoch_size, reading.producer.window
        order = f"shuffled in windows of {window}" if reading.shuffle else "sequential"
        self.identity = state.Identity(size, reading.seed, order, state.abridge(structure))
        self.first = Cursor(stream=RowPosition(RecordPosition(0), 0, None))
        if size is not None:
            self.first = self.resized(self.first, size)
        self._reset()

    def _reset(self) -> None:
        self._reader = self._new_reader()
        self._buffer = RowBuffer(FilterStage(self._reader, self._filters_on), self._reading)
        self._expected: Cursor | None = None
        self._process = os.getpid()

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        if self._process != os.getpid():  # A forked child has no reading thread.
            self._reset()
        expected, self._expected = self._expected, None  # After an exception it must seek.
        if expected != cursor:
            self._buffer.seek(_position(cursor))
        if self._needs_spares and self._spares is None:
            self._spares = self._first_rows()
        task = self._cut(cursor, batches, wait)
        if task is None and wait:
            assert self._buffer.error is not None
            if self._reader.has_failed():
                self._reader.stop()
            raise self._buffer.error
        self._expected = task.end if task else cursor
        return task

    def _first_rows(self) -> Rows:
        buffer = self._buffer
        while len(buffer) < SPARES and buffer.rows_in_cycle() is None and buffer.pull(True, True):
            pass
        records, keys = buffer.pick(0, SPARES)
        return self._rows(records, [keys])

    def _rows(self, records: list[Any], keys: list[Any]) -> Rows:
        ids, cycles, positions = np.concatenate(keys, axis=1)
        return Rows(ids, cycles, positions, self._reading.seed, records, self._reading.shuffle)

    def _cut(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        buffer, stride = self._buffer, self._batching.stride
        records: list[Any] = []
        keys, cursors, cuts, real = [], [cursor], [0], 0
        deadline, skipped = math.inf, {}
        while len(cursors) <= batches and time.perf_counter() < deadline:
            step = self._step(cursors[-1], wait and len(cursors) == 1)
            if step is None:
                break
            times = min(self._repeats(step, cursors[-1]), batches + 1 - len(cursors))
            own = buffer.pick(step.rows.start, step.rows.stop * times, step.rows.step)
            real = len(records) + len(own[0])
            for some, their_keys in own, *(buffer.pick(row, row + 1) for row in step.filler):
                records += some
                keys.append(their_keys)
            size = (len(records) - cuts[-1]) // times
            cuts += range(cuts[-1] + size, len(records) + 1, size)
            epoch, position, number, _ = step.after
            dropped = buffer.drop(step.used, times, _position(cursor).epoch_size)
            for index, (in_stream, lost) in enumerate(dropped):
                if lost:
                    skipped[len(cursors) - 1] = dict(enumerate(lost, -len(lost)))
                cursors.append(Cursor(epoch, position + index * stride, number + index, in_stream))
            if epoch != cursor.epoch:
                break
            deadline = min(deadline, time.perf_counter() + _PLANNING_SECONDS)
        if len(cursors) == 1:
            return None
        rows, end = self._rows(records, keys), cursors.pop()
        return StepTask(cursor, end, stride, rows, cuts, real, cursors, self._spares, skipped)

    def _repeats(self, step: _Step, before: Cursor) -> int:
        """How many steps just like this one the buffer holds, well short of the epoch's end."""
        if step.after.epoch != before.epoch:
            return 1
        stride, size = self._batching.stride, _position(before).epoch_size
        if size:
            steps_left = (size - before.position) // stride
        else:
            steps_left = (self._buffer.rows_in_cycle() or len(self._buffer)) // stride
        return max(1, min(steps_left - 1, len(self._buffer) // step.used))

    def _step(self, cursor: Cursor, wait: bool) -> _Step | None:
        size = _position(cursor).epoch_size
        if size is None:
            return self._step_of_pass(cursor, wait)
        batching = self._batching
        left, stride = size - cursor.position, batching.stride
        taken = stride if batching.last == "wrap" else min(stride, left)
        after = Cursor(cursor.epoch, cursor.position + stride, cursor.step + 1)
        if batching.steps(left) == 1:
            epochs, position = divmod(cursor.position + taken, size)
            after = Cursor(cursor.epoch + epochs, position) if epochs else Cursor(cursor.epoch + 1)
        step = self._share(taken, after)
        while len(self._buffer) < max(step.used, 1):
            if not self._buffer.pull(wait, True):
                return None
        return step

    def _step_of_pass(self, cursor: Cursor, wait: bool) -> _Step | None:
        """Without an epoch size, only reading on tells whether a step is the epoch's last."""
        buffer, batching, stride = self._buffer, self._batching, self._batching.stride
        enough = 2 * stride if batching.last == "drop" else stride + 1
        while (left := buffer.rows_in_cycle()) is None and len(buffer) < enough:
            # A new pass is begun only on demand, so that it sees what was changed between epochs.
            if not buffer.pull(wait, wait):
                if buffer.error is None or len(buffer) < stride:
                    return None
                break
        if left is None or left >= enough:
            return self._share(
                stride, Cursor(cursor.epoch, cursor.position + stride, cursor.step + 1)
            )
        if batching.last == "wrap":
            return self._wrapped_step(wait)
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

    def _wrapped_step(self, wait: bool) -> _Step | None:
        buffer, stride = self._buffer, self._batching.stride
        # The row after the step tells which epoch comes next, unless the step ends one exactly.
        while len(buffer) <= stride and not buffer.ends_at(stride):
            if not buffer.pull(wait, wait):
                return None
        cycles = buffer.pick(0, stride)[1][1].tolist()
        if buffer.ends_at(stride):
            return self._share(stride, Cursor(cycles[-1] + 1))
        return self._share(stride, Cursor(cycles[-1], cycles.count(cycles[-1])))

    def _share(self, taken: int, after: Cursor) -> _Step:
        """This rank's share of a step that takes `taken` rows over all ranks."""
        batching = self._batching
        have = len(range(batching.rank, taken, batching.world_size))
        filler = batching.filler(have, taken) if taken < batching.stride else []
        if self._own_parts:
            return _Step(range(have), [slot % max(have, 1) for slot in filler], have, after)
        return _Step(range(batching.rank, taken, batching.world_size), filler, taken, after)

    def make_again(self, cursor: Cursor) -> None:
        """Has the filters, and the maps ahead of joins, run again on what was read ahead.

        A join keeps no records as they were read, so they must be read again. Within a pass over
        the user's iterable that could take long or lose records, and what it has made then stays.
        """
        self._expected, producer, at = None, self._reading.producer, _position(cursor)
        leaves = [each for each in producer.walk() if not each.inputs]
        users = [each for each in leaves if isinstance(each, Producer) and not each.opens_ahead]
        is_start = not (at.record.index or at.skip)
        can_restart = is_start and not any(isinstance(each.iterable, Iterator) for each in users)
        if producer.inputs and (can_restart or not users):
            self._reader.stop()

    def release(self, cursor: Cursor) -> None:
        self._reader.release(_position(cursor).record)

    def length(self, cursor: Cursor) -> int | None:
        size, claimed = _position(cursor).epoch_size, self._reading.producer.claimed_length
        if size is None and claimed and not self._filters_on:
            size = claimed()
        return None if size is None else cursor.step + self._batching.steps(size - cursor.position)

    rough_length = length

    def ahead(self, cursor: Cursor, steps: int) -> tuple[Cursor, int]:
        task = self.next(cursor, min(steps, _SKIPPED_AT_ONCE), True)
        assert task is not None
        return task.end, len(task)

    def steps_until(self, cursor: Cursor, epoch: int) -> int | None:
        size, steps = _position(cursor).epoch_size, self._batching.steps
        if size is None:
            return None
        later = epoch - cursor.epoch - 1
        if self._batching.last == "wrap":
            return steps(size - cursor.position + later * size)
        return steps(size - cursor.position) + later * steps(size)

    def fraction(self, cursor: Cursor) -> float:
        size = _position(cursor).epoch_size
        return cursor.position / size if size else 0.0

    def start_of(self, epoch: int, now: Cursor) -> Cursor:
        at = _position(now)
        return Cursor(
            epoch, stream=at if at.epoch_size else RowPosition(RecordPosition(epoch), 0, None)
        )

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        if self._batching.steps(size) == 0:
            raise self._batching.nothing_left_by_drop(size)
        at = _position(cursor)._replace(epoch_size=size)
        if self._batching.steps(size - cursor.position) <= 0:
            return Cursor(cursor.epoch + 1, stream=at)
        return cursor._replace(stream=at)

    def pass_options(self, cursor: Cursor) -> PassOptions:
        return self._reading.options._replace(cycle=_position(cursor).record.cycle)

    def save(self, cursor: Cursor) -> dict[str, Any]:
        at, reading = _position(cursor), self._reading
        if at.skip and at.record.marks and not self._filters_on:
            # The sizes of blocks depend on timing, and a state must not.
            at = RowPosition(reading.position_after(at.record, at.skip), 0, at.epoch_size)
        saved = {**state.save(cursor, self.identity), "stream": state.save_stream(at)}
        if at.record.read.records and (reading.draws_globals or reading.may_have_drawn):
            saved["stream"]["drew"] = reading.draws_globals
        if not reading.trusts_own_state and (at.record.read.offset or reading.producer.inputs):
            saved["stream"]["own"] = None
        elif cursor == self.first and at.record.read.own is None:
            saved["stream"]["own"] = reading.first_state()
        if reading.producer.parts is not None or self._own_parts:
            saved["shard"] = [self._reading.rank, self._reading.world_size]
        return saved | {"unchecked": True} if cursor == self._unchecked else saved

    def load(self, saved: Any) -> Cursor:
        cursor = state.load(saved, self.identity)
        at = state.load_stream(state.entry(saved, "stream"))
        shard = [self._reading.rank, self._reading.world_size]
        if (theirs := saved.get("shard", [0, 1])) != shard:
            raise ValueError(
                f"the state is of (rank, world_size) {theirs}, and this is {shard}. A "
                "stream with parts has a state for each rank, and needs the same number of ranks. "
                "Ranks that share one stream count as [0, 1], as they do while a source has "
                "fewer files than there are ranks"
            )
        drew = saved["stream"].get("drew")  # It is absent if it did not, and False if not known.
        self._reading.draws_globals |= drew is True
        self._reading.may_have_drawn = drew is not None
        cursor = cursor._replace(stream=at)
        if at.epoch_size is not None:
            state.require_within(cursor, at.epoch_size)
            cursor = self.resized(cursor, at.epoch_size)
        self._unchecked = cursor if saved.get("unchecked") else None
        self._reading.options = self._reading.options._replace(checks_first=not self._unchecked)
        return cursor

    def close(self) -> None:
        if self._process == os.getpid():
            self._reader.close()
        self._expected = None


def _position(cursor: Cursor) -> RowPosition:
    assert cursor.stream is not None
    return cursor.stream
