"""Opens one pass over any node: its producer's parts, the shuffle window, and then its chain."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline import _native
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.plan.randomness import derive
from feedline.plan.records import Records
from feedline.plan.stream_position import START, State, rows_behind, unless_start, without
from feedline.plan.task import Rows, Skipped
from feedline.streams.blocks import NOT_READY, Block, BlockIterator, Late, resolved
from feedline.streams.context import Context
from feedline.streams.leaving_out import LeavingOut
from feedline.streams.node import PartState, Producer, StreamNode, runs_users_code
from feedline.streams.read_ahead import ReadAhead
from feedline.streams.stage import Stage, StageInOrder, unit_of

_READ_KEYS = ("records", "part", *PartState._fields, "drew")


def open_records(node: Node, context: Context, state: State | None) -> BlockIterator[Rows]:
    """The records that the node's chain takes, from the state's "index" on."""
    state = state and without(state, "done") | {"skip": 0}
    if isinstance(node, Source):
        return _DatasetOrder(node, context, state)
    assert isinstance(node, StreamNode)
    context = context._replace(stacks=context.stacks and node is node.producer)
    return _Window(node.producer, context, state)


def open_rows(node: Node, context: Context, state: State | None) -> BlockIterator[Rows]:
    """The same for a chain without a filter, which makes one row of each record."""
    state = state and state | {"index": state["index"] + rows_behind(state)}
    return open_records(node, context, state)


def open_made(node: Node, context: Context, state: State | None) -> BlockIterator[Rows]:
    """Rows whose records are the chain's results. `node` is one of a producer's `staged_inputs`."""
    runtime, unit = context.runtime, unit_of(node, is_ahead_of_join=True)
    records = open_records(node, context._replace(unit=unit, stacks=False), state)
    if context.in_order:
        return StageInOrder(records, node, state)
    assert runtime.workers is not None
    return Stage(records, context, state, unit, runtime.workers, runtime.numbers[id(node)])


class _Parts(BlockIterator[Records]):
    """A producer's records as they come, part after part."""

    def __init__(self, producer: Producer, context: Context, state: State | None) -> None:
        super().__init__(unless_start(state))
        self._producer, self._context, start = producer, context, state or START
        parts = producer.parts
        self._numbers = [context.lane[0]] if parts is None else context.part_numbers(len(parts))
        self._records, self._done, self._at = start["records"], start["part"], PartState.of(start)
        self._part: BlockIterator[Records] | None = None
        self.of_empty_parts: list[Skipped] = []
        """The bad records of the parts that gave no row."""

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        while self._done < len(self._numbers):
            block = (self._part or self._open()).some(rows, wait)
            if block is NOT_READY:
                return block
            if block:
                mark = self._records, self._done, self._at.offset
                self._records += block.size
                self._at = PartState(self._at.offset + block.size)
                return block._replace(after=functools.partial(_in_part, block.after, *mark))
            if self._part and self._producer.staged_inputs and not self._at.offset:
                self.of_empty_parts += self._part.unnoted()
            self._done, self._at, self._part = self._done + 1, PartState(), None
        return None

    def _open(self) -> BlockIterator[Records]:
        context, number = self._context, self._numbers[self._done]
        if context.draws:
            context.draws.seed(derive(context.seed, "stream", context.cycle, number))
        if self._producer.parts is not None:
            context = context._replace(lane=(0, 1), part=number)
        if not self._producer.is_users:
            context = context._replace(draws=None)
        self._part = self._producer.open_at(context, self._at)
        self.inputs = [self._part]
        return self._part


class _PartsUnderSkip(LeavingOut[Records]):
    """A part that has only bad records cannot note them on a row of its own."""

    def __init__(self, parts: _Parts, state: State | None, limit: int) -> None:
        super().__init__(unless_start(state), limit)
        self.inputs, self._parts = [parts], parts

    def _collect(self, rows: int, wait: bool) -> Block[Records] | None:
        try:
            block = self._parts._more(rows, wait)
        except Exception as error:
            self._failure = error
            return None
        self._unnoted += self._parts.of_empty_parts
        self._parts.of_empty_parts.clear()
        if block and block.size:
            self._note(block.data, 0)
        return block


def _in_part(after: Callable[[int], Any], records: int, part: int, offset: int, rows: int) -> State:
    own = after(rows)
    at = own if isinstance(own, PartState) else PartState(offset + rows, own=own)
    state = {"records": records + rows, "part": part, **at._asdict()}
    return state if at.behind else without(state, "behind")


def _must_go_in_order(producer: Producer, state: State | None) -> bool:
    """Version 0.2 saved no state of a join's own if the code ahead of it drew."""
    if not state or "drew" not in state or state["own"] is not None or producer.row_inputs:
        return False
    return runs_users_code(producer)


class _Window(BlockIterator[Rows]):
    """Numbers the records, and permutes each run of `window` of them.

    It reads the next run as this one goes out. So one window's worth is held, and resuming reads
    only one window again.
    """

    def __init__(self, producer: Producer, context: Context, state: State | None) -> None:
        super().__init__(unless_start(state))
        self._context, self._first = context, state["records"] if state else 0
        self._most = producer.window if context.shuffle else 1
        self._least = min(producer.first_window or self._most, self._most)
        read = state and {key: state[key] for key in _READ_KEYS if key in state}
        self._records = self._open(producer, read)
        self.inputs = [self._records]
        self._is_read_in_parts = True
        """Whether its reader takes less than a window at a time, and so asks for none ahead."""
        self.skipping(state["index"] - self._first if state else 0)

    def _open(self, producer: Producer, state: State | None) -> BlockIterator[Records]:
        context, runtime = self._context, self._context.runtime
        if producer.is_users and self._most > 1:
            context = context._replace(unit=self._most)
        in_order = not producer.is_users and _must_go_in_order(producer, state)
        if runtime.code and not context.in_order and (producer.is_users or in_order):
            opened = functools.partial(_Parts, producer, state=state)
            context = context._replace(in_order=in_order, stacks=context.stacks and not in_order)
            return ReadAhead(producer, context, state, opened, self._context.unit)
        parts = _Parts(producer, context, state)
        is_staged_by_part = producer.parts and producer.staged_inputs and not context.in_order
        if runtime.skip_limit is not None and is_staged_by_part:
            return _PartsUnderSkip(parts, state, runtime.skip_limit)
        return parts

    def _size(self, first: int) -> int:
        """Of the window that begins with that record."""
        return min(self._most, max(self._least, first))

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        records, first = self._records, self._first
        self._is_read_in_parts = rows < self._most or self._context.in_order
        starts = [first]
        if self._most == 1:
            count = min(rows, records.ready(rows, wait))
        else:
            while starts[-1] < min(first + rows, self._most):  # The first windows may be smaller.
                starts.append(starts[-1] + self._size(starts[-1]))
            starts += range(starts[-1] + self._most, first + rows + self._most, self._most)
            stop = first + records.ready(starts[-1] - first, wait)
            if stop < starts[-1] and records.has_ended:  # The last window is short.
                starts = [*(start for start in starts if start < stop), stop]
            elif stop < starts[-1]:
                starts = [start for start in starts if start <= stop]
            count = starts[-1] - first
        if not count:
            return records.stalled()
        data, _, after = records.take(count, late=True)
        self._first, cuts = first + count, starts if self._most > 1 else None
        made: Any = Late(functools.partial(_numbered, self._context, data, first, cuts))
        return Block(made, count, functools.partial(_in_window, after, first, starts[1:]))

    def drop(self, rows: int) -> None:
        super().drop(rows)
        if self._most > 1 and self._is_read_in_parts:
            self._records.ready(self._size(self._first) - self.held, self._context.in_order)


def _numbered(context: Context, data: Records, first: int, cuts: list[int] | None) -> Rows:
    """The records from the number `first` on, shuffled within the windows between the cuts."""
    records, (lane, _), seed, cycle = resolved(data), context.lane, context.seed, context.cycle
    if cuts is None:
        ids = np.arange(first, first + len(records), dtype=np.int64)
    else:
        keys = [derive(seed, "window", cycle, start, lane) for start in cuts[:-1]]
        ids, refs = _native.permute_runs(keys, np.array(cuts, np.int64), records.refs)
        records = Records(refs, records.pieces, records.notes)
    # Lanes count alike, but must not draw alike.
    positions, epochs = ids + (lane << 44) if lane else ids, np.full(len(ids), cycle, np.int64)
    return Rows(ids, epochs, positions, seed, records, context.shuffle, context.salt)


def _in_window(after: Callable[[int], State], first: int, ends: list[int], rows: int) -> State:
    """`ends` are those of the block's windows, if it is shuffled."""
    index = first + rows
    start = max((end for end in ends if end <= index), default=first) if ends else index
    return {"index": index, "skip": 0, **after(start - first)}


class _DatasetOrder(BlockIterator[Rows]):
    """One epoch of an indexable dataset that is joined with a stream."""

    def __init__(self, source: Source, context: Context, state: State | None) -> None:
        super().__init__(state)
        self._context, self._index = context, state["index"] if state else 0
        self._order = source.order(context.seed, context.shuffle)

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        order, context, first = self._order, self._context, self._index
        if (stop := min(first + rows, order.rows)) <= first:
            return None
        self._index, positions = stop, np.arange(first, stop, dtype=np.int64)
        ids, epochs = order.ids(context.cycle, positions), np.full_like(positions, context.cycle)
        made = Rows(ids, epochs, positions, context.seed, None, order.is_within, context.salt)
        return Block(made, stop - first, lambda count: START | {"index": first + count})
