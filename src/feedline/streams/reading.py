"""Reads a producer's records in their order, from any position, and says where it stands."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.compare import checksum
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.epochs import has_own_set_epoch
from feedline.execute.context import Seed, Turn, current
from feedline.plan.randomness import derive
from feedline.plan.stream_position import ReadPosition, RecordPosition
from feedline.plan.task import Rows
from feedline.streams import iterables
from feedline.streams.node import PassOptions, Producer


class Block(NamedTuple):
    """Consecutive records of one cycle."""

    start: RecordPosition
    end: RecordPosition
    rows: Rows
    error: BaseException | None = None
    """What stopped the stream after these records."""
    reads_past_end: bool = False
    """Whether its cycle ended after whole units, so that a smaller block would not have told."""

    @property
    def ends_cycle(self) -> bool:
        return self.end.cycle != self.start.cycle


class Reading:
    """One reader's view of a producer: which parts it reads, and in what order."""

    def __init__(self, producer: Producer, options: PassOptions, copies: bool = False) -> None:
        self.producer, self.options = producer, options
        self.seed, self.shuffle = options.seed, options.shuffle
        self.rank, self.world_size = options.shard
        self.copies = copies
        """Set for whole batches, which generators often write into one reused buffer."""
        self.seed_globals: Seed = None
        self.draws_globals = self.has_own_state = False
        self.draws_on = False
        """Whether it draws from the global generators also after it has opened a part."""
        self.may_have_drawn = False
        """Set by a loaded state that does not say whether it drew, until reading goes on."""
        self.after_pass: Any = None
        """The state in which the latest pass left the user's iterable."""
        self._first_state: list[Any] = []

    @property
    def trusts_own_state(self) -> bool:
        """No own state holds the global generators, so a stream that draws resumes by counting."""
        return not (self.draws_globals if self.producer.inputs else self.draws_on)

    @property
    def is_windowed(self) -> bool:
        return self.shuffle and self.producer.window > 1

    def blocks(
        self, start: RecordPosition, next_size: Callable[[], int], unit: int = 1
    ) -> Generator[Block, None, None]:
        """Blocks of `next_size()` records, cycle after cycle, until one holds an error.

        Blocks end at multiples of `unit`, so that a resumed run has those of an unbroken one.
        """
        self._first_state = [self.first_state()]
        while True:
            records, cycle = _Records(self, start), start.cycle
            order = _Window(self, records, start) if self.is_windowed else records
            try:
                while start.cycle == cycle:
                    size, end = next_size() - start.index % unit, RecordPosition(cycle + 1)
                    taken: list[Any] = []
                    error = None
                    try:
                        order.read(size, taken)
                        if len(taken) == size:
                            end = RecordPosition(cycle, start.index + size, order.position())
                        elif self.has_own_state:
                            self.after_pass = self.carried_state()
                            end = RecordPosition(cycle + 1, 0, ReadPosition(own=self.after_pass))
                    except Exception as failure:
                        where = f"by {self.producer.name} after {records.count} records"
                        if "thread" in str(failure):
                            where += ". It is read on a thread of its own, unless workers=0"
                        end, error = start, checks.blame(failure, where)
                    marks = order.marks() if size > 1 else ()
                    if marks or not start.index:
                        read = records.with_first(start.read)
                        start = RecordPosition(cycle, start.index, read, marks)
                    rows = self._rows(cycle, order.ids(len(taken)), taken)
                    past_end = len(taken) < size and not (start.index + len(taken)) % unit
                    yield Block(start, end, rows, error, past_end)
                    if error:
                        return
                    start = end
            finally:
                records.close()

    def first_state(self) -> Any:
        """The carried state from before any record was read."""
        return self._first_state[0] if self._first_state else self.carried_state()

    def carried_state(self) -> Any:
        """An iterable that serves every pass may carry its state from one into the next."""
        data = self.producer.iterable
        is_usable = iterables.has_exact_state(data) and not iterables.is_feedlines(data)
        return iterables.state_before_reading(data) if is_usable else None

    def _rows(self, cycle: int, ids: Ids, records: list[Any]) -> Rows:
        # Ranks with their own parts count alike, but must not draw alike.
        positions = ids + (self.rank << 44) if self.rank else ids
        epochs = np.full(len(ids), cycle, np.int64)
        return Rows(ids, epochs, positions, self.seed, records, self.shuffle, self.options.salt)

    def position_after(self, start: RecordPosition, records: int) -> RecordPosition:
        """Where a block from `start` on would have ended if it had held only so many records."""
        index = start.index + records
        if self.is_windowed:
            read = next(mark for mark in reversed(start.marks) if mark.records <= index)
        else:
            read = next(mark for mark in start.marks if mark.records >= index)
            read = read._replace(records=index, offset=read.offset + index - read.records)
        return RecordPosition(start.cycle, index, read)

    def part_numbers(self, cycle: int, count: int | None = None) -> list[int]:
        """Of all parts, or of the first `count`."""
        if self.producer.parts is None or self.options.part is not None:
            return [self.options.part or 0]
        own = np.arange(self.rank, count or len(self.producer.parts), self.world_size)
        if self.shuffle:
            key = derive(self.seed, "parts", cycle, self.rank)
            own = own[_native.permute(key, len(own), np.arange(len(own), dtype=np.int64))]
        numbers: list[int] = own.tolist()
        return numbers


class PartReader:
    """Reads one part in one cycle. It opens the part when the first record is asked for."""

    def __init__(
        self,
        reading: Reading,
        cycle: int,
        number: int,
        offset: int = 0,
        first: str | None = None,
        own: Any = None,
    ) -> None:
        self._reading, self._cycle, self.number = reading, cycle, number
        self.offset, self.first, self._own = offset, first, own
        self._iterator: Iterator[Any] | None = None
        self._keeper: Any = None
        """The iterator, or else the iterable, if it has a state of its own."""
        self._inner_firsts: list[str] = []
        self._key = reading.rank if reading.producer.parts is None else number
        by_index = (outer := current.state.turn) is not None and outer.by_index
        self._turn = Turn(reading.seed ^ reading.options.salt, cycle, self._key, by_index)

    def read(self, size: int, into: list[Any]) -> bool:
        """Appends `size` records, or those before an error. False if the part ended sooner."""
        reading, before, state = self._reading, len(into), current.state
        outer, state.turn = state.turn, self._turn
        try:
            iterator = self._iterator or self.open()
            # An own state holds no count of earlier reads. Files read no dataset, and need none.
            if self._keeper is not None and not reading.producer.opens_ahead:
                self._turn.record = _counter(self.offset - before, into)
            into.extend(itertools.islice(iterator, size))
        finally:
            state.turn = outer
            if len(into) > before and not self.offset:
                taken, into[before:] = into[before:], []
                self._note_first(taken[0])
                into += taken
            self.offset += len(into) - before
        if has_ended := len(into) - before < size:
            reading.producer.history.finished(self.number)
        return not has_ended

    def _note_first(self, record: Any) -> None:
        """A join goes by the first record of its inputs, so the maps in between may change."""
        options, own = self._reading.options, checksum(record)
        found = self._inner_firsts[0] if self._inner_firsts else own
        if options.checks_first and self.first not in (None, found, own):
            raise RuntimeError(
                "the stream begins with another record than it did before, so going on from its "
                "position may repeat and miss records. Make its order the same for the same epoch. "
                "If only its values have changed, or any records will do, go on with "
                "load_state_dict(state, changed=True)"
            )
        self.first = found
        if options.firsts == []:
            options.firsts.append(found)

    def open(self) -> Iterator[Any]:
        self._iterator = iterables.unshared(self._open(), self._reading.copies)
        if self.offset and self._reading.options.after_replay:
            self._reading.options.after_replay()
        return self._iterator

    def own_state(self) -> Any:
        return self._own if self._keeper is None else copy.deepcopy(self._keeper.state_dict())

    def _open(self) -> Iterator[Any]:
        reading, producer = self._reading, self._reading.producer
        options = reading.options._replace(cycle=self._cycle, firsts=self._inner_firsts)
        if producer.parts is not None:
            options = options._replace(shard=(0, 1), part=self.number)
        if reading.seed_globals:
            reading.seed_globals(derive(reading.seed, "stream", self._cycle, self._key))
        iterable = producer.open(options)
        producer.history.rewind(self.number, iterable)
        is_carried = self._own is not None and not self.offset and iterable is producer.iterable
        # Unless it was loaded, the iterable is in that state already, or the user has changed it.
        if is_loaded := is_carried and self._own is not reading.after_pass:
            iterables.load_before_reading(iterable, self._own)
        if has_own_set_epoch(iterable):
            iterable.set_epoch(self._cycle)  # type: ignore[attr-defined]
        if is_loaded:
            self._keeper, reading.has_own_state = iterable, True
            return iterables.next_pass(iterable)
        self._own = None if is_carried else self._own
        iterator = iter(iterable)
        self._keeper = next(filter(iterables.has_exact_state, (iterator, iterable)), None)
        reading.has_own_state = self._keeper is not None
        if self._keeper is not None and self._own is not None and reading.trusts_own_state:
            if self._keeper is not iterator:
                return iterables.resumed(iterable, self._own, self.offset, self.first)
            iterator.load_state_dict(copy.deepcopy(self._own))
            return iterables.onward(iterator)
        producer.history.require_fresh(iterator)
        return iterables.after(iterator, self.offset, self._note_first)


def _counter(base: int, records: list[Any]) -> Callable[[], int]:
    return lambda: base + len(records)


class _Records:
    """One cycle's records as they come, part after part."""

    def __init__(self, reading: Reading, start: RecordPosition) -> None:
        self._reading, self._cycle = reading, start.cycle
        self._numbers = reading.part_numbers(start.cycle)
        self.count, self._parts_done, *within_part = start.read
        self._part = self._next_part(*within_part)
        self._first: str | None = None
        self._part_ends: list[ReadPosition] = []
        """Those that the latest read has passed."""

    def _next_part(self, *position: Any) -> PartReader | None:
        if self._parts_done >= len(self._numbers):
            return None
        return PartReader(self._reading, self._cycle, self._numbers[self._parts_done], *position)

    def read(self, size: int, into: list[Any]) -> None:
        """Appends up to `size` records. Those before an error are appended too."""
        before, self._part_ends = len(into), []
        try:
            while size and (part := self._part) and not part.read(before + size - len(into), into):
                if part.offset:
                    count = self.count + len(into) - before
                    self._part_ends += [
                        ReadPosition(count, self._parts_done, part.offset, part.first)
                    ]
                self._parts_done += 1
                # An empty part passes on the checksum that the cycle's first record must have.
                self._part = self._next_part(0, None if part.offset else part.first)
        finally:
            if not self.count and (leading := next(iter(self._part_ends), self._part)):
                self._first = leading.first
            self.count += len(into) - before

    def with_first(self, position: ReadPosition) -> ReadPosition:
        """The cycle's start gains the checksum of its first record, once that has been read."""
        return position if position.records else position._replace(first=self._first)

    def marks(self) -> tuple[ReadPosition, ...]:
        """How far the latest read got in each part. An iterator's own state cannot be computed."""
        return () if self._reading.has_own_state else (*self._part_ends, self.position())

    def ids(self, count: int) -> Ids:
        """The numbers of the records read last."""
        return np.arange(self.count - count, self.count, dtype=np.int64)

    def position(self) -> ReadPosition:
        if (part := self._part) is None:
            return ReadPosition(self.count, self._parts_done)
        return ReadPosition(self.count, self._parts_done, part.offset, part.first, part.own_state())

    def close(self) -> None:
        # Dropped, not closed: a generator that only we hold runs its cleanup now, on this thread.
        self._part = None


class _Window:
    """Permutes each run of `window` records, and reads the next run as this one goes out.

    So one window's worth is held, and resuming reads only one window again.
    """

    def __init__(self, reading: Reading, records: _Records, start: RecordPosition) -> None:
        self._reading, self._records, self._cycle = reading, records, start.cycle
        self._skip = start.index - start.read.records
        self._start = self._next_start = start.read
        self._left: list[tuple[int, Any]] = []
        """The records of this window that have yet to go out, with their ids, last first."""
        self._next: list[Any] = []
        self._latest: list[int] = []
        self._marks: list[ReadPosition] = []
        self._error: Exception | None = None

    def read(self, size: int, into: list[Any]) -> None:
        self._latest, self._marks = [], [self._start, self._next_start]
        while size and (self._left or self._begin_next()):
            going = self._left[: -size - 1 : -1]
            del self._left[-size:]
            new_ids, records = zip(*going)
            self._latest += new_ids
            into += records
            size -= len(going)
            self._read_next(len(going))

    def ids(self, count: int) -> Ids:
        return np.array(self._latest, np.int64)

    def position(self) -> ReadPosition:
        return self._start if self._left else self._next_start

    def marks(self) -> tuple[ReadPosition, ...]:
        """Where the windows of the latest read begin and end."""
        return tuple(self._marks)

    @property
    def _size(self) -> int:
        """Of the window that is being read."""
        producer = self._reading.producer
        grown = max(producer.first_window or producer.window, self._next_start.records)
        return min(producer.window, grown)

    def _read_next(self, size: int) -> None:
        try:
            if self._error is None:
                self._records.read(min(size, self._size - len(self._next)), self._next)
        except Exception as error:  # It is raised when its window is due.
            self._error = error

    def _begin_next(self) -> bool:
        self._read_next(self._size)
        if self._error is not None:
            raise self._error
        records, self._next = self._next, []
        self._start = self._records.with_first(self._next_start)
        self._next_start = self._records.position()
        self._marks += [self._start, self._next_start] if records else []
        first = self._start.records
        key = derive(self._reading.seed, "window", self._cycle, first, self._reading.rank)
        places = np.arange(len(records) - 1, self._skip - 1, -1, dtype=np.int64)
        order = _native.permute(key, len(records), places).tolist()
        self._left, self._skip = [(first + at, records[at]) for at in order], 0
        return bool(self._left)
