"""Reads a stream's records in their order, from any mark, and says where it stands."""

import collections
import copy
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.compare import checksum
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.iterables import has_state, onward, unshared
from feedline.datasets.streamed import Opening, Origin
from feedline.plan.randomness import derive
from feedline.plan.stream_position import ReadPosition, RecordPosition
from feedline.plan.task import Rows

_CYCLES_IN_FLIGHT = 2**14


class Block(NamedTuple):
    """Consecutive records of one cycle."""

    mark: RecordPosition
    end: RecordPosition
    ids: Ids
    records: list[Any]
    error: BaseException | None = None
    """What stopped the stream after these records."""

    @property
    def ends_cycle(self) -> bool:
        return self.end.cycle != self.mark.cycle

    def rows(self, seed: int, rank: int) -> Rows:
        ids = self.ids
        # Ranks with their own parts count alike, but must not draw alike.
        positions = ids + (rank << 44) if rank else ids
        return Rows(ids, np.full_like(ids, self.mark.cycle), positions, seed, self.records)


class Reading:
    """One loader's view of a stream: which parts it reads, and in what order."""

    def __init__(
        self,
        origin: Origin,
        seed: int,
        shuffle: bool = False,
        shard: tuple[int, int] = (0, 1),
        copies: bool = False,
        part: int | None = None,
    ) -> None:
        """`shard` is this rank's among those that read apart. `part` is the only one to read."""
        self.origin, self.seed, self._part = origin, seed, part
        self.shuffle = shuffle
        self.draws_globals = False
        self.copies = copies
        """For whole batches, which generators often write into one reused buffer."""
        self.has_own_state = False
        self.firsts: dict[int, str] = {}
        """The checksum of the first record of recent cycles."""
        self.rank, self.world_size = shard

    @property
    def trusts_own_state(self) -> bool:
        """Streams that we join save no global generator, so if they draw, counting is exacter."""
        return not (self.origin.made_from and self.draws_globals)

    def blocks(
        self,
        mark: RecordPosition,
        next_size: Callable[[], int],
        seed_globals: Callable[[int], None],
    ) -> Generator[Block, None, None]:
        """Blocks of `next_size()` records, cycle after cycle, until one holds an error."""
        while True:
            records = _Records(self, mark, seed_globals)
            order = (
                _Window(self, records, mark) if self.shuffle and self.origin.window > 1 else records
            )
            try:
                while True:
                    size = next_size()
                    taken: list[Any] = []
                    try:
                        order.read(size, taken)
                        end = RecordPosition(mark.cycle + 1)
                        if len(taken) == size:
                            end = RecordPosition(mark.cycle, mark.index + size, order.spot())
                    except Exception as error:
                        where = f"by {self.origin.name} after {records.count} records"
                        if "thread" in str(error):
                            where += ". It is read on a thread of its own, unless workers=0"
                        blamed = checks.blame(error, where)
                        yield Block(mark, mark, order.latest_ids(len(taken)), taken, blamed)
                        return
                    block, mark = Block(mark, end, order.latest_ids(len(taken)), taken), end
                    yield block
                    if block.ends_cycle:
                        break
            finally:
                records.close()

    def mark_after(self, mark: RecordPosition, records: int) -> RecordPosition:
        """For a stream without parts or a state of its own, where a count says everything."""
        index = mark.index + records
        start = index - index % self.origin.window if self.shuffle else index
        first = (mark.spot.first or self.firsts.get(mark.cycle)) if start else None
        return RecordPosition(mark.cycle, index, ReadPosition(start, 0, start, first))

    def part_numbers(self, cycle: int) -> list[int]:
        if self.origin.parts is None or self._part is not None:
            return [self._part or 0]
        own = np.arange(self.rank, len(self.origin.parts), self.world_size)
        if self.shuffle:
            key = derive(self.seed, "parts", cycle, self.rank)
            own = own[_native.permute(key, len(own), np.arange(len(own), dtype=np.int64))]
        numbers: list[int] = own.tolist()
        return numbers


class _Records:
    """One cycle's records as they come, part after part."""

    def __init__(
        self, reading: Reading, mark: RecordPosition, seed_globals: Callable[[int], None]
    ) -> None:
        self._reading, self._cycle, self._seed_globals = reading, mark.cycle, seed_globals
        self._numbers = reading.part_numbers(mark.cycle)
        self.count, self._part, self._offset, self._first, self._own = mark.spot
        self._iterator: Iterator[Any] | None = None
        self._keeper: Any = None
        """The iterator, or else the iterable, if it has a state of its own."""

    def read(self, size: int, into: list[Any]) -> None:
        """Appends up to `size` records. Those before an error are appended too."""
        full = len(into) + size
        while len(into) < full and self._part < len(self._numbers):
            if self._iterator is None:
                self._iterator = unshared(self._open(), self._reading.copies)
            before = len(into)
            try:
                into.extend(itertools.islice(self._iterator, full - before))
            finally:
                got = len(into) - before
                if got and not self._offset:
                    self._first = self._reading.firsts[self._cycle] = checksum(into[before])
                    self._reading.firsts.pop(self._cycle - _CYCLES_IN_FLIGHT, None)
                self.count, self._offset = self.count + got, self._offset + got
            if len(into) < full:
                self._reading.origin.history.finished(self._numbers[self._part])
                self.close()
                self._part, self._offset, self._first, self._own = self._part + 1, 0, None, None

    def latest_ids(self, count: int) -> Ids:
        return np.arange(self.count - count, self.count, dtype=np.int64)

    def spot(self) -> ReadPosition:
        own = self._own if self._keeper is None else copy.deepcopy(self._keeper.state_dict())
        return ReadPosition(self.count, self._part, self._offset, self._first, own)

    def close(self) -> None:
        # Dropped, not closed: a generator that only we hold runs its cleanup now, on this thread.
        self._iterator = self._keeper = None

    def _open(self) -> Iterator[Any]:
        reading, number = self._reading, self._numbers[self._part]
        parts = reading.origin.parts
        self._seed_globals(
            derive(reading.seed, "stream", self._cycle, reading.rank if parts is None else number)
        )
        part = None if parts is None else parts[number]
        shard = (reading.rank, reading.world_size) if parts is None else (0, 1)
        iterable = reading.origin.open(
            Opening(part, reading.seed, self._cycle, reading.shuffle, shard)
        )
        reading.origin.history.rewind(number, iterable)
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(self._cycle)
        iterator = iter(iterable)
        self._keeper = next(filter(has_state, (iterator, iterable)), None)
        reading.has_own_state = self._keeper is not None
        if self._keeper is not None and self._own is not None and reading.trusts_own_state:
            self._keeper.load_state_dict(copy.deepcopy(self._own))
            # An iterable takes up a loaded state when it is next iterated.
            return onward(iterator if self._keeper is iterator else iter(iterable))
        reading.origin.history.require_fresh(iterator)
        iterator = onward(iterator)
        if self._offset:
            self._skip(iterator)
        return iterator

    def _skip(self, iterator: Iterator[Any]) -> None:
        skipped = enumerate(itertools.islice(iterator, self._offset), 1)
        ends = [*itertools.islice(skipped, 1), *collections.deque(skipped, maxlen=1)]
        found = ends[-1][0] if ends else 0
        if found < self._offset:
            raise RuntimeError(
                f"cannot go on after record {self._offset}: the stream now ends after {found}"
            )
        if self._first not in (None, checksum(ends[0][1])):
            checks.warn(
                "The stream began with another record this time, so going on from the saved "
                "position may repeat or miss records. Make its order the same for the same epoch"
            )


class _Window:
    """Permutes each run of `window` records, and reads the next run as this one goes out.

    So one window's worth is held, and going on from a mark reads only its window again.
    """

    def __init__(self, reading: Reading, records: _Records, mark: RecordPosition) -> None:
        self._reading, self._records, self._cycle = reading, records, mark.cycle
        self._size = reading.origin.window
        self._skip = mark.index - mark.spot.records
        self._spot = self._next_spot = mark.spot
        self._left: list[tuple[int, Any]] = []
        """What is still to go out of this window, last first."""
        self._next: list[Any] = []
        self._latest: list[int] = []
        self._error: Exception | None = None

    def read(self, size: int, into: list[Any]) -> None:
        self._latest = []
        while size and (self._left or self._turn()):
            going = self._left[: -size - 1 : -1]
            del self._left[-size:]
            new_ids, records = zip(*going)
            self._latest += new_ids
            into += records
            size -= len(going)
            self._read_next(len(going))

    def latest_ids(self, count: int) -> Ids:
        return np.array(self._latest, np.int64)

    def spot(self) -> ReadPosition:
        return self._spot if self._left else self._next_spot

    def _read_next(self, size: int) -> None:
        try:
            if self._error is None:
                self._records.read(min(size, self._size - len(self._next)), self._next)
        except Exception as error:  # It is raised when its window is due.
            self._error = error

    def _turn(self) -> bool:
        self._read_next(self._size)
        if self._error is not None:
            raise self._error
        records, self._next = self._next, []
        self._spot, self._next_spot = self._next_spot, self._records.spot()
        first = self._spot.records
        key = derive(self._reading.seed, "window", self._cycle, first, self._reading.rank)
        places = np.arange(len(records) - 1, self._skip - 1, -1, dtype=np.int64)
        order = _native.permute(key, len(records), places).tolist()
        self._left, self._skip = [(first + at, records[at]) for at in order], 0
        return bool(self._left)
