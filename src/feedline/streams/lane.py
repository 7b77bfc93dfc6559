"""One lane's rows for a loader, pass after pass."""

import collections
import functools
import math
from collections.abc import Callable
from typing import Any

from feedline.common import checks
from feedline.execute.tuning import Tuner
from feedline.plan.batching import EmptyEpoch
from feedline.plan.stream_position import START, State, is_same_record, rows_behind, without
from feedline.plan.task import Rows
from feedline.streams.blocks import NOT_READY, Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.filter import last_filter
from feedline.streams.node import StreamNode, producers_in
from feedline.streams.passes import open_records, open_rows
from feedline.streams.stage import Stage


class Kept(BlockIterator[Rows]):
    """A pass's records, kept until they are delivered.

    So the engine can throw away any prefetched work, as it does for indexable data, and no record
    is read twice.
    """

    def __init__(self, records: BlockIterator[Rows], index: int) -> None:
        super().__init__(None)
        self.inputs, self._records, self._end = [records], records, index
        self._kept: collections.deque[tuple[int, Block[Rows]]] = collections.deque()
        """Each block with the index of its first record."""

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        block = self._records.some(rows, wait)
        if block and block.size:
            self._kept.append((self._end, block))
            self._end += block.size
        return block

    def holds(self, state: State) -> bool:
        """Whether it has the records from the state's index on."""
        index = state["index"]
        for first, block in self._kept:
            if first <= index <= first + block.size:
                return is_same_record(state, block.after(index - first))
        return False

    def rewind(self, index: int) -> None:
        """Gives the records from there on again."""
        self.drop(self.held)
        self._is_at_start = True
        for first, block in self._kept:
            if first + block.size > index:
                self.skipping(max(0, index - first))._add(block)
        self.skipping(max(0, index - self._end))

    def release(self, index: int) -> None:
        """Forgets the records before the index."""
        while len(self._kept) > 1 and self._kept[1][0] <= index:
            self._kept.popleft()

    def close(self) -> None:
        """It outlives the iterators that read from it."""


class Lane(BlockIterator[Rows]):
    """Its states also have the number of their pass, under "cycle"."""

    def __init__(
        self,
        node: StreamNode,
        context: Context,
        workers: Tuner,
        kept: dict[int, Kept],
        state: State,
    ) -> None:
        """`workers` run the node's filters. `kept` has the passes that are open, by number."""
        super().__init__(state)
        self._node, self._context, self._workers, self.kept = node, context, workers, kept
        self.start = state
        """Where the next pass that it opens begins."""
        self._rows: BlockIterator[Rows] | None = None
        self._has_rows = False
        """Whether the current pass has given any."""
        self.may_begin = math.inf
        """How many more passes it may open."""
        self._ends: collections.deque[tuple[int, State]] = collections.deque()
        """For each pass that has ended, the rows given until then, and where the next begins."""
        self._given = self._taken = 0

    def ends(self) -> dict[int, State]:
        """By the number of rows before it, the start of each later pass that is known."""
        return {count - self._taken: start for count, start in self._ends}

    def drop(self, rows: int) -> None:
        super().drop(rows)
        self._taken += rows
        while self._ends and self._ends[0][0] <= self._taken:
            self._ends.popleft()

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        while self._rows or self.may_begin:
            block, cycle = (self._rows or self._open()).some(rows, wait), self.start["cycle"]
            if block is NOT_READY:
                return block
            if block:
                self._given, self._has_rows = self._given + block.size, True
                return block._replace(after=functools.partial(_in_cycle, block.after, cycle))
            if not self._has_rows:
                raise self._no_rows(cycle)
            runtime, producer = self._context.runtime, self._node.producer
            runtime.carried = producer.carried_state()
            self.start = START | {"cycle": cycle + 1, "own": runtime.carried}
            if id(producer) in runtime.drawing:
                self.start["drew"] = True
            self._ends.append((self._given, self.start))
            self._rows = None
        return NOT_READY

    def _open(self) -> BlockIterator[Rows]:
        state = without(self.start, "cycle")
        cycle = self.start["cycle"]
        context = self._context._replace(cycle=cycle)
        index, has_filter = state["index"], last_filter(self._node)
        behind = rows_behind(state)
        self._has_rows = bool(index or behind)
        self.may_begin -= 1
        if not has_filter:
            index += behind
        if rows := self.kept.get(cycle):
            rows.rewind(index)
        else:
            opened = (open_records if has_filter else open_rows)(self._node, context, state)
            rows = self.kept[cycle] = Kept(opened, index)
        self._rows = (
            Stage(rows, context, state, context.unit, self._workers, 0) if has_filter else rows
        )
        self.inputs = [self._rows]
        return self._rows

    def _no_rows(self, cycle: int) -> EmptyEpoch:
        lane, lanes = self._context.lane
        if lanes == 1:
            return EmptyEpoch(
                f"the stream gave no rows on pass {cycle}. If it is an iterator that was already "
                "spent, pass fl.stream a function that makes a fresh one"
            )
        names = producers_in(self._node)[-1].file_list.names
        own = [names[n] for n in self._context._replace(cycle=cycle).part_numbers(len(names))]
        return EmptyEpoch(
            f"lane {lane} of {lanes} got no rows on pass {cycle} from its parts "
            f"{checks.brief(own)}, so the other ranks would wait for it. Leave out the parts "
            "without rows, or pass lanes=1, and every rank reads them all"
        )


def _in_cycle(after: Callable[[int], Any], cycle: int, rows: int) -> State:
    return {"cycle": cycle, **after(rows)}
