"""Cuts a stream's rows into steps, and gives one rank its share.

Row j of a step comes from lane j % lanes, and goes to rank j % world_size. So a rank reads only the
lanes that it has rows from, and a stream that is not divided is one lane, which all ranks read.
"""

import copy
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.common.tensors import Ids
from feedline.execute.tuning import Tuner
from feedline.plan import state
from feedline.plan.batching import Batching
from feedline.plan.records import Records
from feedline.plan.stream_position import START, State, StreamPosition, without
from feedline.plan.task import LATE_ROWS, NO_ROWS, SPARES, Cursor, LateTask, Rows, Skipped, StepTask
from feedline.streams import changes
from feedline.streams.blocks import BlockIterator, Late, resolved
from feedline.streams.context import Context
from feedline.streams.filter import last_filter
from feedline.streams.lane import Kept, Lane
from feedline.streams.node import StreamNode, users_producers
from feedline.streams.stage import unit_of

_SKIPPED_AT_ONCE = 32


class _Steps(NamedTuple):
    """Some steps that the lanes hold. Only the last may be short."""

    steps: int
    rows: int
    """How many rows they take, over all ranks."""
    end: Cursor
    """The cursor after them, still without its position in the stream."""
    next_pass: State | None = None
    """Where the next pass begins, if they end one."""
    dropped: int = 0


class StreamPlan:
    """Unlike an indexed plan it has state. A cursor other than the expected one makes it seek."""

    def __init__(
        self, node: StreamNode, context: Context, batching: Batching, lanes: int, workers: Tuner
    ) -> None:
        """`workers` are the step's, which also run the node's filters."""
        self._node, self._batching, self.lanes, self._workers = node, batching, lanes, workers
        self._groups = math.gcd(lanes, batching.world_size)
        """Into how many groups the ranks fall, each of which reads the same lanes."""
        self._numbers = range(batching.rank % self._groups, lanes, self._groups)
        self._has_filter, producer = last_filter(node) is not None, node.producer
        unit = unit_of(node, False) if self._has_filter else max(1, batching.stride // lanes)
        self._context, self._runtime = context._replace(unit=unit), context.runtime
        self._spares: Rows | None = None
        self._unchecked: Cursor | None = None
        """A loaded position for which the user has said that the records may differ."""
        size, window = producer.epoch_size, producer.window
        order = f"shuffled in windows of {window}" if context.shuffle else "sequential"
        self.identity = state.Identity(size, context.seed, order, state.abridge(node.describe()))
        starts = [START | {"cycle": 0}] * len(self._numbers)
        self.first = Cursor(stream=StreamPosition.of(starts, None))
        if size is not None:
            self.first = self.resized(self.first, size)
        self._first_state: list[Any] = []
        """The state that the user's iterable had of its own before any record was read."""
        self._lanes: list[Lane] = []
        self._expected: Cursor | None = None
        self._process, self._is_sound = os.getpid(), True

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask | None:
        if not (self._is_sound and self._process == os.getpid()):
            self.close()
        self._is_sound = False  # After an interrupt, any iterator may have lost rows.
        if self._expected != cursor:
            self._seek(_position(cursor).lanes())
        self._runtime.spare_time()
        is_counted = _position(cursor).epoch_size is not None
        steps = (self._counted if is_counted else self._of_pass)(cursor, batches, wait)
        if steps is None and wait:
            failed = next(lane for lane in self._lanes if lane.error)
            if any(each.error for lane in self._lanes for each in lane.kept.values()):
                self._stop_reading()  # Trying again means reading again.
            self._expected, self._is_sound = None, True
            failed.stalled()
        task = steps and self._task(cursor, steps)
        self._runtime.end_start()
        self._expected, self._is_sound = task.end if task else cursor, True
        return task

    def _seek(self, states: Sequence[State]) -> None:
        for lane in self._lanes:
            lane.close()
        kept = [lane.kept for lane in self._lanes]
        found = [each.get(at["cycle"]) for each, at in zip(kept, states)]
        if not (kept and all(each and each.holds(at) for each, at in zip(found, states))):
            self._stop_reading()
            kept, self._runtime.is_starting = [dict[int, Kept]() for _ in states], True
            self._first_state = self._first_state or [self._node.producer.carried_state()]
        contexts = (self._context._replace(lane=(number, self.lanes)) for number in self._numbers)
        self._lanes = [
            Lane(self._node, context, self._workers, passes, at)
            for context, passes, at in zip(contexts, kept, states)
        ]

    def _stop_reading(self) -> None:
        lanes, self._lanes, self._expected = self._lanes, [], None
        for lane in lanes:
            lane.close()
            for each in lane.kept.values():
                BlockIterator.close(each)
        self._runtime.stop_reading()

    def _counted(self, cursor: Cursor, batches: int, wait: bool) -> _Steps | None:
        """With an epoch size, the stream goes on across epochs."""
        batching, stride, size = self._batching, self._batching.stride, _position(cursor).epoch_size
        assert size is not None
        for lane in self._lanes:
            lane.may_begin = math.inf
        left = size - cursor.position
        last = batching.steps(left)
        most = min(batches, last)

        def rows(steps: int) -> int:
            return steps * stride if batching.last == "wrap" else min(steps * stride, left)

        # A rank without a row in the step needs one as filler.
        least, wanted = max(1, self._own(rows(1))), self._own(rows(most))
        ready = self._filled(functools.partial(self._ready, cursor), least, wanted, wait)
        if ready < least:
            return None
        count = most if ready >= wanted else ready // self._own(stride)
        if count > 1 and self._own(rows(count)) == self._own(rows(count - 1)):
            count -= 1  # That step's filler is a row that follows it.
        if count < last:
            return self._whole(cursor, count)
        epochs, position = divmod(cursor.position + rows(count), size)
        end = Cursor(cursor.epoch + epochs, position) if epochs else Cursor(cursor.epoch + 1)
        return _Steps(count, rows(count), end)

    def _of_pass(self, cursor: Cursor, batches: int, wait: bool) -> _Steps | None:
        """Without an epoch size, only reading on tells whether a step is the epoch's last."""
        (lane,), batching, stride = self._lanes, self._batching, self._batching.stride
        enough = 2 * stride if batching.last == "drop" else stride + 1
        # A new pass is begun only on demand, so that it sees what was changed between epochs.
        lane.may_begin = int(wait and not (lane.held or lane.ends()))
        self._filled(lane.ready, enough, enough + (batches - 1) * stride, wait)
        left, next_pass = next(iter(lane.ends().items()), (lane.held, None))
        spare = stride if lane.error and not next_pass else enough
        count = min(batches, max(0, (left - spare) // stride + 1))
        if count == batches or not next_pass or (count and batching.last == "wrap"):
            return self._whole(cursor, count) if count else None
        if not left or (batching.last == "drop" and left < stride and cursor.position):
            raise ValueError(
                f"the saved position leaves {left} rows of its epoch, too few for a step of "
                f"{stride} with last={batching.last!r}. Call set_epoch({cursor.epoch + 1}) to go on"
            )
        if batching.last == "wrap":
            return self._wrapped(lane, wait)
        if batching.last == "drop" and left < stride:
            raise batching.nothing_left_by_drop(left)
        dropped = left % stride if batching.last == "drop" else 0
        return _Steps(count + 1, left - dropped, Cursor(cursor.epoch + 1), next_pass, dropped)

    def _filled(self, ready: Callable[[int, bool], int], least: int, most: int, wait: bool) -> int:
        """Has `ready` hold up to `most` rows, but waits only for the `least`."""
        if (held := ready(most, False)) >= least or not wait:
            return held
        ready(least, True)
        self._runtime.spare_time()
        return ready(most, False)

    def _wrapped(self, lane: Lane, wait: bool) -> _Steps | None:
        stride = self._batching.stride
        # The row after the step tells which epoch comes next, unless the step ends one exactly.
        while lane.held <= stride and stride not in lane.ends():
            known, lane.may_begin = len(lane.ends()), int(wait)
            if lane.ready(stride + 1, wait) <= stride and len(lane.ends()) == known:
                return None
        cycles = lane.peek(stride).data.epochs.tolist()
        if next_pass := lane.ends().get(stride):
            return _Steps(1, stride, Cursor(cycles[-1] + 1), next_pass)
        return _Steps(1, stride, Cursor(cycles[-1], cycles.count(cycles[-1])))

    def _whole(self, cursor: Cursor, count: int) -> _Steps:
        rows = count * self._batching.stride
        end = Cursor(cursor.epoch, cursor.position + rows, cursor.step + count)
        return _Steps(count, rows, end)

    def _own(self, rows: int) -> int:
        """How many of so many rows, from a step's start on, come from this rank's lanes."""
        return len(range(self._numbers.start, rows, self._groups))

    def _in_turn(self, cursor: Cursor) -> list[int]:
        """The places of this rank's lanes, in the order in which the step takes from them.

        Steps that the lanes do not divide begin at another each time, so that all get their share.
        """
        first = (cursor.epoch + cursor.step) * self._batching.stride % self.lanes // self._groups
        return [*range(first, len(self._lanes)), *range(first)]

    def _ready(self, cursor: Cursor, rows: int, wait: bool) -> int:
        """Has the lanes hold so many rows between them. Gives how many they can give in turn."""
        lanes, count = [self._lanes[place] for place in self._in_turn(cursor)], len(self._lanes)
        return min(
            lane.ready(len(range(turn, rows, count)), wait) * count + turn
            for turn, lane in enumerate(lanes)
        )

    def _task(self, cursor: Cursor, cut: _Steps) -> StepTask:
        lanes, used, turns = self._lanes, self._own(cut.rows), self._in_turn(cursor)
        if self._runtime.skip_limit is not None and self._spares is None:
            spares = lanes[0].peek(min(SPARES, lanes[0].ready(SPARES))).data
            self._spares = spares._replace(records=spares.records.compact())
        before = [lane.state for lane in lanes]
        counts = [len(range(turn, used + cut.dropped, len(lanes))) for turn in range(len(lanes))]
        blocks = [lanes[place].take(n, late=True) for place, n in zip(turns, counts) if n]
        parts = [block.data for block in blocks] if used else [lanes[turns[0]].peek(1).data]
        step, size = self._own(self._batching.stride), _position(cursor).epoch_size
        afters = [block.after for block in blocks]
        find = functools.partial(_lanes_after, before, turns, afters, step, used)
        within = StreamPosition(find, 0, size)
        end = StreamPosition.of([cut.next_pass], size) if cut.next_pass else within.later(cut.steps)
        places = cursor, cut.end._replace(stream=end), self._batching.stride
        rows, (mine, cuts, real) = Late(functools.partial(_in_turns, parts)), self._share(cut)
        if self._runtime.skip_limit is None and used >= LATE_ROWS:
            task = LateTask(*places, NO_ROWS, cuts, real, within)
            return task.with_rows(lambda: rows.get().pick(mine))
        skipped = self._skipped(rows.get().records, np.arange(cut.steps) * step) if used else {}
        return StepTask(*places, rows.get().pick(mine), cuts, real, within, self._spares, skipped)

    def _share(self, cut: _Steps) -> tuple[slice | Ids, list[int], int]:
        """Which of its lanes' rows this rank takes, where batches begin, and where filler does."""
        batching, used, whole = self._batching, self._own(cut.rows), cut.steps - 1
        mine = slice(batching.rank // self._groups, used, batching.world_size // self._groups)
        real, short = len(range(used)[mine]), cut.rows - whole * batching.stride
        is_short = short < batching.stride
        filler = batching.filler(real - whole * batching.batch_size, short) if is_short else []
        starts = range(0, cut.steps * batching.batch_size, batching.batch_size)
        cuts = [*starts, real + len(filler)]
        if not filler:
            return mine, cuts, real
        last = self._own(whole * batching.stride)
        places = last + np.array(filler) % max(used - last, 1)
        return np.concatenate([np.arange(used)[mine], places]), cuts, real

    def _skipped(self, records: Records, starts: Ids) -> dict[int, dict[int, Skipped]]:
        """By step, the records that were left out before it. `starts` are the steps' first rows."""
        found: dict[int, list[Skipped]] = {}
        for row, skipped in records.notes_by_row().items():
            found.setdefault(int(starts.searchsorted(row, "right")) - 1, []).extend(skipped)
        return {step: dict(enumerate(each, -len(each))) for step, each in found.items()}

    def make_again(self, cursor: Cursor) -> None:
        """Has the filters, and what is staged ahead of joins, run again on what was read ahead.

        A join keeps no records as they were read, so they must be read again. Within a pass over
        the user's iterable that could take long or lose records, and what it has made then stays.
        """
        self._expected, users = None, users_producers(self._node)
        is_start = not any(map(changes.records_before, _position(cursor).lanes()))
        can_restart = is_start and not any(isinstance(each.iterable, Iterator) for each in users)
        if self._runtime.workers and (can_restart or not users):
            self._stop_reading()

    def release(self, cursor: Cursor) -> None:
        for lane, at in zip(self._lanes, _position(cursor).lanes()):
            for cycle in [cycle for cycle in lane.kept if cycle < at["cycle"]]:
                if lane.kept[cycle].has_ended:
                    del lane.kept[cycle]
            if kept := lane.kept.get(at["cycle"]):
                kept.release(at["index"])

    def length(self, cursor: Cursor) -> int | None:
        size, claimed = _position(cursor).epoch_size, self._node.producer.claimed_length
        if size is None and claimed and not self._has_filter:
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
        if at.epoch_size:
            return Cursor(epoch, stream=at)
        known = {key: each for key, each in at.lanes()[0].items() if key == "drew"}
        return Cursor(epoch, stream=StreamPosition.of([START | {"cycle": epoch} | known], None))

    def resized(self, cursor: Cursor, size: int) -> Cursor:
        if self._batching.steps(size) == 0:
            raise self._batching.nothing_left_by_drop(size)
        at = _position(cursor).resized(size)
        if self._batching.steps(size - cursor.position) <= 0:
            return Cursor(cursor.epoch + 1, stream=at)
        return cursor._replace(stream=at)

    @functools.cached_property
    def _outline(self) -> dict[str, Any] | None:
        return changes.outline(self._node) if self._node.producer.can_change else None

    def save(self, cursor: Cursor) -> dict[str, Any]:
        at, saved = _position(cursor), state.save(cursor, self.identity)
        lanes = [each | {"epoch_size": at.epoch_size} for each in at.lanes()]
        if cursor == self.first and lanes[0]["own"] is None:
            lanes[0]["own"] = (self._first_state or [self._node.producer.carried_state()])[0]
        saved |= {"lanes": self.lanes, "streams": dict(zip(self._numbers, lanes))}
        if self._outline:
            saved["data"] = self._outline
        return saved | {"unchecked": True} if cursor == self._unchecked else saved

    def migrated(self, saved: Any) -> dict[int, State]:
        """The states of this rank's lanes, from a state of the stream before it changed."""
        lanes = {}
        for number, at in zip(self._numbers, self._saved_lanes(saved)):
            context = self._context._replace(cycle=at["cycle"], lane=(number, self.lanes))
            lanes[number] = changes.migrate(self._node, context, at, at.pop("data", saved["data"]))
        return lanes

    def _saved_lanes(self, saved: Any) -> list[State]:
        lanes, (rank, world_size) = state.entry(saved, "streams"), self._batching.shard
        if saved["lanes"] != self.lanes or not lanes.keys() >= set(self._numbers):
            raise ValueError(
                f"the state has lanes {sorted(lanes)} of {saved['lanes']}, but rank {rank} of "
                f"{world_size} reads lanes {list(self._numbers)} of {self.lanes}. Load the list of "
                "every rank's state, or for torch.distributed.checkpoint pass "
                f"lanes={saved['lanes']}"
            )
        return [state.checked_lane(copy.deepcopy(lanes[number])) for number in self._numbers]

    def load(self, saved: Any) -> Cursor:
        cursor, lanes = state.load(saved, self.identity), self._saved_lanes(saved)
        size = lanes[0]["epoch_size"]
        lanes = [without(each, "epoch_size", "data") for each in lanes]
        cursor = cursor._replace(stream=StreamPosition.of(lanes, size))
        if size is not None:
            state.require_within(cursor, size)
            cursor = self.resized(cursor, size)
        self._unchecked = cursor if saved.get("unchecked") else None
        self._context = self._context._replace(checks_first=not self._unchecked)
        return cursor

    def close(self) -> None:
        if self._process == os.getpid():
            self._stop_reading()
        self._runtime.close(is_forked=self._process != os.getpid())
        self._lanes, self._expected, self._process, self._is_sound = [], None, os.getpid(), True


def _position(cursor: Cursor) -> StreamPosition:
    assert cursor.stream is not None
    return cursor.stream


def _in_turns(parts: list[Rows]) -> Rows:
    """One row from each lane in turn. Earlier ones may have one more."""
    if len(lanes := list(map(resolved, parts))) == 1:
        return lanes[0]
    turns = np.concatenate([np.arange(len(each.ids)) for each in lanes])
    return Rows.joined(lanes).pick(turns.argsort(kind="stable"))


def _lanes_after(
    before: Sequence[Callable[[], State]],
    turns: Sequence[int],
    afters: Sequence[Callable[[int], State]],
    step: int,
    used: int,
    steps: int,
) -> list[State]:
    """`step` is how many rows of these lanes a whole step takes, and `used` what the task does."""
    found = {}
    for turn, (place, after) in enumerate(zip(turns, afters)):
        if count := len(range(turn, min(steps * step, used), len(turns))):
            found[place] = after(count)
    return [found.get(place) or each() for place, each in enumerate(before)]
