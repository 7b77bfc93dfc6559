"""Streams made of the rows of other data: `select`, `concat` and `zip`, and what `mix` shares."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from feedline.batch.columns import Columns, Record, offsets_of
from feedline.batch.structure import Layout
from feedline.common.tensors import Ids
from feedline.datasets.node import Node, Traits
from feedline.plan.randomness import derive
from feedline.plan.records import Piece, Records
from feedline.plan.task import Rows
from feedline.streams.blocks import NOT_READY, Block, BlockIterator
from feedline.streams.context import JOINED_UNIT, Context
from feedline.streams.filter import last_filter
from feedline.streams.node import Producer, Received, StreamNode, for_workers
from feedline.streams.passes import open_made, open_rows


class Join(Producer):
    """Its records refer to its inputs' rows, whose maps then run in the step, as a dataset's do.

    Only an input with a filter is made earlier, since the join must count its rows.
    """

    name = "the stream"

    def __init__(self, inputs: Sequence[Node], structure: str, **traits: Any) -> None:
        self._structure, self._is_staged = structure, [bool(last_filter(each)) for each in inputs]
        later = Traits.inherited([each for each in inputs if not last_filter(each)])
        work = {"user_code": later.user_code, "cost": later.cost, "decodes": later.decodes}
        super().__init__(*inputs, **work, **traits)

    @property
    def staged_inputs(self) -> Sequence[Node]:
        return [each for each, is_staged in zip(self.inputs, self._is_staged) if is_staged]

    def open_input(self, number: int, context: Context, state: Any) -> BlockIterator[Rows]:
        is_made = self._is_staged[number] or context.in_order
        opener = open_made if is_made else open_rows
        return opener(self.inputs[number], context._replace(unit=JOINED_UNIT), state)

    def records_of(self, number: int, context: Context, rows: Rows) -> Records:
        piece = _Taken(number, rows, self._is_staged[number] or context.in_order)
        notes = {
            row: [each._replace(path=self.place(number, each.id, each.path)) for each in skipped]
            for row, skipped in (rows.records.notes_by_row() if rows.records else {}).items()
        }
        return Records.of(piece, len(rows.ids), notes)

    def place(self, number: int, sample: int, path: str | None) -> str:
        """Names a record of an input. Unlike its number in the join, that is so in every pass."""
        return self._prefix(number) + (path or f"sample {sample}")

    def _prefix(self, number: int) -> str:
        return f"from input {number}, " if len(self.inputs) > 1 else ""

    def finished(self, number: int, columns: Columns, count: int) -> Columns:
        """Its own columns, from those of `count` rows of an input."""
        return columns

    def for_workers(self) -> StreamNode:
        twin = copy.copy(self)
        twin.inputs = tuple(
            Received() if is_staged else for_workers(each)
            for each, is_staged in zip(self.inputs, self._is_staged)
        )
        return twin

    def describe(self) -> str:
        return self._structure


class _Taken(Piece):
    """Rows of one input of a join. If they are made, their records are the chain's results."""

    def __init__(self, number: int, rows: Rows, is_made: bool) -> None:
        self._number, self._rows, self._is_made = number, rows, is_made
        self.kind = _Taken, number, is_made, rows.seed, rows.shuffled

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "_Taken":
        whole = self._rows
        if len(pieces) > 1:
            whole = Rows.joined([each._rows for each in pieces])
            rows = rows + offsets_of(np.array([len(each._rows.ids) for each in pieces]))[which]
        return _Taken(self._number, whole.pick(rows), self._is_made)

    def columns(self, node: Join) -> Columns:
        number, rows = self._number, self._rows
        columns = rows.records.columns() if self._is_made else node.inputs[number].take(rows)
        return node.finished(number, columns, len(rows.ids))

    def locate(self, node: Join) -> str:
        path = None if self._is_made else node.inputs[self._number].locate(self._rows)
        return node.place(self._number, self._rows.ids.item(0), path)


class _ReadOnce(Join):
    """Reads each input once, unshuffled, with a seed of its own."""

    def __init__(self, inputs: Sequence[Node], structure: str) -> None:
        super().__init__(inputs, structure)
        producers = [each.producer for each in inputs if isinstance(each, StreamNode)]
        sizes = {producer.epoch_size for producer in producers}
        if len(sizes) > 1:
            shown = sorted(map(str, sizes))
            raise ValueError(f"joined streams need the same epoch_size, not {shown}")
        self.epoch_size, self.window = sizes.pop(), max(each.window for each in producers)
        self.sides: list[tuple[int, ...]] = [(side,) for side in range(len(inputs))]
        """For each input, the numbers from which its seed is derived."""

    def open_input(self, number: int, context: Context, state: Any) -> BlockIterator[Rows]:
        seed = functools.reduce(
            lambda key, n: derive(key, "side", n), self.sides[number], context.seed
        )
        own = context._replace(seed=seed, shuffle=False, lane=(0, 1), part=None)
        return super().open_input(number, own, state)


class Head(_ReadOnce):
    """The first rows of a stream."""

    def __init__(self, parent: StreamNode, count: int) -> None:
        super().__init__([parent], f"{parent.describe()}.select({count})")
        self._count = count

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return _Chain(self, context, state, self._count)


class Concat(_ReadOnce):
    """One input after another. It takes over the inputs of a nested one, so depth costs nothing."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        flat = [
            (node, (side, *sides))
            for side, each in enumerate(inputs)
            for node, sides in (
                zip(each.inputs, each.sides) if isinstance(each, Concat) else [(each, ())]
            )
        ]
        super().__init__([node for node, _ in flat], _described("concat", inputs))
        self.sides = [sides for _, sides in flat]

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return _Chain(self, context, state, 2**63)


_CHAIN_START: list[Any] = [0, 0, None]


class _Chain(BlockIterator[Records]):
    """Up to `most` rows of the inputs in turn. Its state has a position in the open one."""

    def __init__(self, join: Join, context: Context, state: Any, most: int) -> None:
        super().__init__(state)
        self._join, self._context, self._most = join, context, most
        self._given, self._side, at = state or _CHAIN_START
        self._open(at)

    def _open(self, at: Any) -> None:
        self._input = self._join.open_input(self._side, self._context, at)
        self.inputs = [self._input]

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        if not (rows := min(rows, self._most - self._given)):
            self.close()
            return None
        while not (block := self._input.next(rows, wait)):
            if self._side + 1 == len(self._join.inputs):
                return None
            self._side += 1
            self._open(None)
        if not block.size:
            return NOT_READY
        (data, size, after), given, side = block, self._given, self._side
        self._given += size
        records = self._join.records_of(side, self._context, data)
        return Block(records, size, lambda count: [given + count, side, after(count)])


class Zip(_ReadOnce):
    """Inputs of one length, side by side."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs, _described("zip", inputs))

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return _Zipper(self, context, state)


class _Zipper(BlockIterator[Records]):
    """Its state holds the number of rows given, and a position in each input."""

    inputs: list[BlockIterator[Rows]]

    def __init__(self, join: Zip, context: Context, state: Any) -> None:
        super().__init__(state)
        self._join, self._context = join, context
        self._given, *states = state or (0, *[None] * len(join.inputs))
        self.inputs = [join.open_input(side, context, at) for side, at in enumerate(states)]

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        rows = 1 if self._context.in_order else rows
        if not (size := min(rows, *(each.ready(rows, wait) for each in self.inputs))):
            if NOT_READY in [each.stalled() for each in self.inputs if not each.held]:
                return NOT_READY
            if any(each.held for each in self.inputs):
                raise ValueError(
                    "zip needs datasets of one length, but one is shorter, ending after "
                    f"{self._given} rows. Cut the others with .select(slice({self._given}))"
                )
            return None
        data, _, afters = zip(*(each.take(size) for each in self.inputs))
        sides = [self._join.records_of(n, self._context, each) for n, each in enumerate(data)]
        notes: dict[int, list[Any]] = {}
        for row, skipped in (pair for side in sides for pair in side.notes_by_row().items()):
            notes.setdefault(row, []).extend(skipped)
        given, self._given = self._given, self._given + size
        records = Records.of(_Zipped(sides), size, notes)
        return Block(records, size, functools.partial(_after_each, given, afters))


def _after_each(given: int, afters: Sequence[Callable[[int], Any]], rows: int) -> list[Any]:
    return [given + rows, *(after(rows) for after in afters)]


class _Zipped(Piece):
    """The records of each input of a zip."""

    def __init__(self, sides: list[Records]) -> None:
        self._sides = sides

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "_Zipped":
        return _Zipped([side.pick(rows) for side in self._sides])

    def columns(self, node: Join) -> Columns:
        layout = Layout(tuple, tuple(range(len(self._sides))))
        return Record(layout, [side.columns(node) for side in self._sides], len(self._sides[0]))

    def locate(self, node: Join) -> str | None:
        return next(filter(None, (side.locate(node) for side in self._sides)), None)


def _described(name: str, inputs: Sequence[Node]) -> str:
    return f"{name}({', '.join(each.describe() for each in inputs)})"
