"""Reads the user's iterables. Only here does a stream go one record at a time."""

import abc
import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns
from feedline.batch.compare import checksum
from feedline.batch.structure import copy_record
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.epochs import has_own_set_epoch
from feedline.execute.context import Turn, current
from feedline.plan.records import Records, Values
from feedline.streams import iterables
from feedline.streams.blocks import Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.node import PartState, Producer


class Iterates(Producer):
    """Its records come from an iterable, one at a time."""

    is_users = True

    def __init__(self, *inputs: Producer) -> None:
        super().__init__(*inputs)
        self.history = iterables.History()

    @abc.abstractmethod
    def records(self, context: Context) -> Iterable[Any]:
        """A fresh iterable of one pass's records, or of one part's if it has parts."""

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return self.open_at(context, PartState(own=state))

    def open_at(self, context: Context, at: PartState) -> BlockIterator[Records]:
        return Part(PartReader(self, context, at), at, context)


class PartReader:
    """Reads one part in one pass. It opens the part when the first record is asked for."""

    def __init__(self, producer: Iterates, context: Context, at: PartState) -> None:
        self.producer, self._context = producer, context
        self.number = context.lane[0] if producer.parts is None else context.part or 0
        self.offset, self.first, self._own = at.offset - at.behind, at.first, at.own
        self._iterator: Iterator[Any] | None = None
        self.keeper: Any = None
        """The iterator, or else the iterable, if it has a state of its own."""
        by_index = (outer := current.state.turn) is not None and outer.by_index
        self._turn = Turn(context.seed ^ context.salt, context.cycle, self.number, by_index)

    def read(self, size: int, into: list[Any]) -> bool:
        """Appends `size` records, or those before an error. False if the part ended sooner.

        Whatever the iterable could still change is copied, as it may fill a buffer again.
        """
        before, state = len(into), current.state
        outer, state.turn = state.turn, self._turn
        try:
            iterator = self._iterator or self._open()
            if self.keeper is not None:  # An own state holds no count of earlier reads.
                self._turn.record = functools.partial(_counted, self.offset - before, into)
            _native.extend_unshared(into, iterator, size, _unshared)
        finally:
            state.turn = outer
            if len(into) > before and not self.offset:
                taken, into[before:] = into[before:], []
                self._note_first(taken[0])
                into += taken
            self.offset += len(into) - before
        if has_ended := len(into) - before < size:
            self.producer.history.finished(self.number)
        return not has_ended

    def own_state(self) -> Any:
        return self._own if self.keeper is None else copy.deepcopy(self.keeper.state_dict())

    def _note_first(self, record: Any) -> None:
        found = checksum(record)
        if self._context.checks_first and self.first not in (None, found):
            raise RuntimeError(
                "the stream begins with another record than it did before, so going on from its "
                "position may repeat and miss records. Make its order the same for the same epoch. "
                "If only its values have changed, or any records will do, go on with "
                "load_state_dict(state, changed=True)"
            )
        self.first = found

    def _open(self) -> Iterator[Any]:
        try:
            self._iterator = self._resumed(self.producer.records(self._context))
        except StopIteration as error:  # Among interleaved parts, it would end the pass.
            raise checks.blame(error, f"by {self.producer.name}") from error
        if self.offset and self._context.draws and self._context.checks_first:
            self._context.draws.check_replay()
        return self._iterator

    def _resumed(self, iterable: Any) -> Iterator[Any]:
        producer, context = self.producer, self._context
        producer.history.rewind(self.number, iterable)
        is_carried = self._own is not None and not self.offset and iterable is producer.iterable
        # Unless it was loaded, the iterable is in that state already, or the user has changed it.
        if is_loaded := is_carried and self._own is not context.runtime.carried:
            iterables.load_before_reading(iterable, self._own)
        if has_own_set_epoch(iterable):
            iterable.set_epoch(context.cycle)
        if is_loaded:
            self.keeper = iterable
            return iterables.next_pass(iterable)
        self._own = None if is_carried else self._own
        iterator: Iterator[Any] = iter(iterable)
        if iterables.has_exact_state(iterator):
            self.keeper = iterator
            if self._own is not None:
                self.keeper.load_state_dict(copy.deepcopy(self._own))
                return iterator
        elif iterables.has_exact_state(iterable):
            self.keeper = iterable
            if self._own is not None:
                return iterables.resumed(iterable, self._own, self.offset, self.first)
        producer.history.require_fresh(iterator)
        return iterables.after(iterator, self.offset, self._note_first)


def _counted(base: int, records: list[Any]) -> int:
    return base + len(records)


def _unshared(value: Any) -> Any:
    """For the types that the kernel leaves to Python. Nothing refills a file mapped to be read."""
    is_mapped = isinstance(value, np.memmap) and value.mode == "r"
    return value if is_mapped else copy_record(value)


class Part(BlockIterator[Records]):
    """One part's records in blocks. An iterator's own state is taken every `unit` records."""

    def __init__(self, reader: PartReader, at: PartState, context: Context) -> None:
        super().__init__(at if at.offset or at.first else None)
        self._reader: PartReader | None = reader
        self._unit, self._saved = context.unit, (reader.offset, at.own)
        """The latest state of its own, with the offset at which it was taken."""
        self._failure: Exception | None = None
        self._names_records = context.part is not None and context.runtime.skip_limit is not None
        self.skipping(at.behind)

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        if (reader := self._reader) is None:
            if self._failure:
                raise self._failure
            return None
        offset, saved, records = reader.offset, self._saved, list[Any]()
        try:
            reader.read(0, records)  # This opens it, and shows whether it has a state.
            if reader.keeper is not None:
                rows = min(rows, self._unit - offset % self._unit)
            goes_on = reader.read(rows, records)
            if goes_on and reader.keeper is not None and not reader.offset % self._unit:
                self._saved = reader.offset, reader.own_state()
        except Exception as error:
            where = f"by {reader.producer.name} after {reader.offset} records"
            if reader.producer.parts is not None:
                where += f" of part {reader.number}"
            if "thread" in str(error):
                where += ". It is read on a thread of its own, unless workers=0"
            goes_on, self._failure = False, checks.blame(error, where)
        if not goes_on:
            self.close()
        if not records:
            return self._more(rows, wait)
        after = functools.partial(_after, offset, reader.first, saved, self._saved)
        piece = Values(records)
        if self._names_records:
            piece = _OfParts(records, [(reader.number, n) for n in range(offset, reader.offset)])
        return Block(Records.of(piece, len(records)), len(records), after)

    def close(self) -> None:
        # Dropped, not closed: a generator that only we hold runs its cleanup now, on this thread.
        self._reader = None


class _OfParts(Values):
    """Records with their part and offset, by which `Skip` knows a bad one in every pass."""

    def __init__(self, values: Columns, places: list[tuple[int, int]]) -> None:
        super().__init__(values)
        self.kind, self._places = _OfParts, places

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "_OfParts":
        places = _native.pick_items([each._places for each in pieces], which, rows)
        return _OfParts(super().gather(pieces, which, rows).values, places)

    def locate(self, node: Any) -> str:
        part, offset = self._places[0]
        return f"part {part}, record {offset}"

    def compact(self) -> "_OfParts":
        return self


def _after(start: int, first: str | None, before: Any, latest: Any, rows: int) -> PartState:
    offset = start + rows
    taken_at, own = latest if latest[0] <= offset else before
    return PartState(offset, first, own, 0 if own is None else offset - taken_at)


class RoundRobin:
    """One pass over interleaved parts. Its state has a position in each open one, in turn."""

    def __init__(
        self,
        new_reader: Callable[[Context, PartState], PartReader],
        context: Context,
        parts: int,
        width: int,
    ) -> None:
        self._new_reader, self._context = new_reader, context
        self._numbers = context.part_numbers(parts)
        self._open = collections.deque(map(self._reader, self._numbers[:width]))
        self._begun = len(self._open)

    def _reader(self, number: int, *at: Any) -> PartReader:
        return self._new_reader(self._context._replace(lane=(0, 1), part=number), PartState(*at))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        taken: list[Any] = []
        while self._open:
            if self._open[0].read(1, taken):
                self._open.rotate(-1)
                return taken.pop()
            self._open.popleft()
            if self._begun < len(self._numbers):
                self._open.appendleft(self._reader(self._numbers[self._begun]))
                self._begun += 1
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        parts = [[part.number, part.offset, part.first, part.own_state()] for part in self._open]
        return {"begun": self._begun, "open": parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun = state["begun"]
        self._open = collections.deque(self._reader(*part) for part in state["open"])
