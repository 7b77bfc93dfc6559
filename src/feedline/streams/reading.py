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
from feedline.datasets.outside import has_own_set_epoch
from feedline.execute.context import Seed, current
from feedline.plan.randomness import derive
from feedline.plan.stream_position import ReadPosition, RecordPosition
from feedline.plan.task import Rows
from feedline.streams import iterables
from feedline.streams.node import PassOptions, Producer

_CYCLES_IN_FLIGHT = 2**14


class Block(NamedTuple):
    """Consecutive records of one cycle."""

    start: RecordPosition
    end: RecordPosition
    rows: Rows
    error: BaseException | None = None
    """What stopped the stream after these records."""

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
        self.after_pass: Any = None
        """The state in which the latest pass left the user's iterable."""
        self.firsts: dict[int, str] = {}
        """The checksum of the first record of recent cycles."""

    @property
    def trusts_own_state(self) -> bool:
        """A join's state holds no global generator, so one that draws resumes by counting."""
        return not (self.producer.inputs and self.draws_globals)

    def blocks(
        self, start: RecordPosition, next_size: Callable[[], int]
    ) -> Generator[Block, None, None]:
        """Blocks of `next_size()` records, cycle after cycle, until one holds an error."""
        while True:
            records, cycle = _Records(self, start), start.cycle
            is_windowed = self.shuffle and self.producer.window > 1
            order = _Window(self, records, start) if is_windowed else records
            try:
                while start.cycle == cycle:
                    size, end, error = next_size(), RecordPosition(cycle + 1), None
                    taken: list[Any] = []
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
                    yield Block(start, end, self._rows(cycle, order.ids(len(taken)), taken), error)
                    if error:
                        return
                    start = end
            finally:
                records.close()

    def carried_state(self) -> Any:
        """An iterable that serves every pass may carry its state from one into the next."""
        data = self.producer.iterable
        is_usable = iterables.has_exact_state(data) and not iterables.is_feedlines(data)
        return iterables.state_before_reading(data) if is_usable else None

    def _rows(self, cycle: int, ids: Ids, records: list[Any]) -> Rows:
        # Ranks with their own parts count alike, but must not draw alike.
        positions = ids + (self.rank << 44) if self.rank else ids
        return Rows(ids, np.full_like(ids, cycle), positions, self.seed, records, self.shuffle)

    def position_after(self, start: RecordPosition, records: int) -> RecordPosition:
        """Only for a stream without parts or a state of its own, where a count says everything."""
        index = start.index + records
        read = index - index % self.producer.window if self.shuffle else index
        first = (start.read.first or self.firsts.get(start.cycle)) if read else None
        return RecordPosition(start.cycle, index, ReadPosition(read, 0, read, first))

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

    def read(self, size: int, into: list[Any]) -> bool:
        """Appends `size` records, or those before an error. False if the part ended sooner."""
        reading, before, state = self._reading, len(into), current.state
        outer_epoch, state.epoch = state.epoch, self._cycle
        try:
            into.extend(itertools.islice(self._iterator or self.open(), size))
        finally:
            state.epoch = outer_epoch
            if len(into) > before and not self.offset:
                self.first = reading.firsts[self._cycle] = checksum(into[before])
                reading.firsts.pop(self._cycle - _CYCLES_IN_FLIGHT, None)
            self.offset += len(into) - before
        if has_ended := len(into) - before < size:
            reading.producer.history.finished(self.number)
        return not has_ended

    def open(self) -> Iterator[Any]:
        self._iterator = iterables.unshared(self._open(), self._reading.copies)
        return self._iterator

    def own_state(self) -> Any:
        return self._own if self._keeper is None else copy.deepcopy(self._keeper.state_dict())

    def _open(self) -> Iterator[Any]:
        reading, producer = self._reading, self._reading.producer
        options, key = reading.options._replace(cycle=self._cycle), reading.rank
        if producer.parts is not None:
            options, key = options._replace(shard=(0, 1), part=self.number), self.number
        if reading.seed_globals:
            reading.seed_globals(derive(reading.seed, "stream", self._cycle, key))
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
        return iterables.after(iterator, self.offset, self.first)


class _Records:
    """One cycle's records as they come, part after part."""

    def __init__(self, reading: Reading, start: RecordPosition) -> None:
        self._reading, self._cycle = reading, start.cycle
        self._numbers = reading.part_numbers(start.cycle)
        self.count, self._parts_done, *within_part = start.read
        self._part = self._next_part(*within_part)

    def _next_part(self, *position: Any) -> PartReader | None:
        if self._parts_done >= len(self._numbers):
            return None
        return PartReader(self._reading, self._cycle, self._numbers[self._parts_done], *position)

    def read(self, size: int, into: list[Any]) -> None:
        """Appends up to `size` records. Those before an error are appended too."""
        before = len(into)
        try:
            while size and self._part and not self._part.read(before + size - len(into), into):
                self._parts_done += 1
                self._part = self._next_part()
        finally:
            self.count += len(into) - before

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
        self._error: Exception | None = None

    def read(self, size: int, into: list[Any]) -> None:
        self._latest = []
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
        self._start, self._next_start = self._next_start, self._records.position()
        first = self._start.records
        key = derive(self._reading.seed, "window", self._cycle, first, self._reading.rank)
        places = np.arange(len(records) - 1, self._skip - 1, -1, dtype=np.int64)
        order = _native.permute(key, len(records), places).tolist()
        self._left, self._skip = [(first + at, records[at]) for at in order], 0
        return bool(self._left)
