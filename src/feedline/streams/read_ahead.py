"""Reads a stream's blocks of records ahead, and keeps them until they are delivered.

Keeping them lets the engine throw away any prefetched work, as it does for indexable data, without
reading a record twice.
"""

import collections
import contextlib
import functools
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from feedline.batch.structure import rough_size
from feedline.common import checks
from feedline.common.generators import OwnGenerators
from feedline.datasets.user import opened
from feedline.execute.context import Turn, UserCode, current
from feedline.execute.inline import Inline
from feedline.execute.options import ExecutorOptions
from feedline.execute.protocol import WorkerContext
from feedline.execute.queue import OrderedQueue
from feedline.execute.seed_hooks import SeedHooks
from feedline.execute.tasks import Each
from feedline.execute.threads import Threads
from feedline.plan.stream_position import RecordPosition
from feedline.streams.map_stage import DrawsUnseeded, MapWorkers
from feedline.streams.reading import Block, Reading
from feedline.streams.stacked import stacked

_AHEAD_UNITS = (4, 128)
_AHEAD_RECORDS = 8192
_AHEAD_BYTES = 64 * 2**20
_BURST_SECONDS = 0.002
_BURST_UNITS = 512  # Lending the global generators costs as much as reading 50 light units.
_QUICK_SECONDS = 0.002
_ADVICE_SECONDS = 2


class BlockSizes(NamedTuple):
    """A block holds one unit, or several if they come quickly."""

    unit: int
    """The records that one step takes."""
    most_units: int = 1
    stacks: bool = False
    """Whether the records go straight to collation, so that they may be kept as columns."""


class _Reader:
    """The job of the reading thread. A generator stays on one thread, as database handles need."""

    def __init__(
        self, reading: Reading, start: RecordPosition, sizes: BlockSizes, by_index: bool
    ) -> None:
        self.turn = Turn(reading.seed, start.cycle, by_index=by_index)
        self.reading, self.sizes, self.generators = reading, sizes, OwnGenerators()
        # The rows of `ds.stream()` are read by the step, which seeds their hooks itself.
        self.hooks = SeedHooks(*[] if reading.producer.row_inputs else [opened(reading.producer)])
        reading.draws_globals |= bool(self.hooks.found)
        self.units = 1
        """How many units the next block should hold."""
        self.is_paused = False
        """Set at the end of a cycle. Until the next is asked for, reading gives no block."""
        self.size = size = [sizes.unit]  # Not through `self`, which would make a cycle.
        self.blocks = reading.blocks(start, lambda: size[0], sizes.unit)

    def one(self, units: int) -> list[Block]:
        if self.is_paused:
            return []
        self.size[0], began = units * self.sizes.unit, time.perf_counter()
        block = next(self.blocks)
        self.is_paused = block.ends_cycle or block.error is not None
        # An iterator's own state is taken between blocks, and is wanted at every step.
        is_quick = time.perf_counter() - began < _QUICK_SECONDS and not self.reading.has_own_state
        self.units = min(2 * units, self.sizes.most_units) if is_quick else max(1, units // 2)
        if self.sizes.stacks:
            records = stacked(block.rows.records or [], block.rows.ids)
            block = block._replace(rows=block.rows._replace(records=records))
        return [block]

    def burst(self, most: int) -> list[Block]:
        """About `most` units, with the global generators lent to the stream. The caller waits."""
        blocks: list[Block] = []
        reading, deadline = self.reading, time.perf_counter() + _BURST_SECONDS
        with self.generators:
            self._lend(True)
            while not (blocks and (self.is_paused or most <= 0 or time.perf_counter() > deadline)):
                most -= self.units
                blocks += self.one(self.units)
            self._lend(False)
            if self.is_paused:
                self.generators.forget()
        reading.draws_globals |= self.generators.drawn_from
        if self.generators.drawn_from_later or self.hooks.found:
            reading.draws_on = True
        return blocks

    def _lend(self, has_generators: bool) -> None:
        self.reading.seed_globals = self._seed if has_generators else None
        if workers := self.reading.options.workers:
            workers.job.has_generators = has_generators

    def _seed(self, key: int) -> None:
        self.generators.seed(key)
        self.hooks.seed(key)

    def check_replay(self) -> None:
        """Draws that only a replay shows were made on the thread, where nothing seeds them."""
        reading = self.reading
        is_known = reading.draws_globals or reading.may_have_drawn
        if reading.seed_globals and reading.options.checks_first and not is_known:
            self.generators.note_draws()
            if self.generators.drawn_from:
                raise RuntimeError(
                    "the stream began to draw from the global random generators while it was read "
                    "ahead, so its records cannot be made again. Give it a generator of its own, "
                    "as in random.Random(0), or pass prefetch=0 from the start. To go on although "
                    "records may repeat or be missed, use load_state_dict(state, changed=True)"
                )

    def resume(self, _: int) -> list[Block]:
        self.is_paused = False
        return []

    def close(self, _: int) -> list[Block]:
        self.blocks.close()
        self.hooks.restore()
        return []


_Call = Callable[[_Reader, int], list[Block]]


def _run(context: WorkerContext, item: tuple[_Call, int]) -> list[Block]:
    state, (method, units) = current.state, item
    outer, state.marker = state.marker, context.marker
    try:
        with context.job.turn:
            return method(context.job, units)
    finally:
        state.marker = outer


class ReadAhead:
    """Gives a stream's blocks in order, from the position that it was last sent to."""

    def __init__(
        self,
        reading: Reading,
        sizes: BlockSizes,
        options: ExecutorOptions,
        new_workers: Callable[[], MapWorkers | None],
        stages: dict[str, float],
        code: UserCode,
    ) -> None:
        """The time spent waiting for records is added to `stages["stream"]`."""
        self._reading, self._sizes, self._options, self._stages = reading, sizes, options, stages
        self._new_workers, self._code = new_workers, code
        self._workers: MapWorkers | None = None
        self._kept: collections.deque[Block] = collections.deque()
        self._given = 0
        """How many of the kept blocks `next` has given since the last seek."""
        self._end = RecordPosition(0)
        """The position after the kept blocks."""
        self._reader: _Reader | None = None
        self._queue = OrderedQueue[Each](Inline(None))
        self._ahead = self._asked = 0
        """How many units the thread may read ahead, and how many it has been asked for."""
        self._opened_cycle, self._seconds_in_step = 0, 0.0
        self._draws_late = False

    def seek(self, position: RecordPosition) -> None:
        known = [*(block.start for block in self._kept), self._end]
        at = known.index(position) if self._reader and position in known else None
        # A loaded position may be of other records than those kept. Reading again will tell.
        if at is not None and position.read.first in (None, known[at].read.first):
            self._given = at
        else:
            self.stop()
            self._end = position

    def release(self, position: RecordPosition) -> None:
        """Forgets the blocks before the position."""
        while self._given and self._kept[0].start < position:
            self._kept.popleft()
            self._given -= 1

    def next(self, wait: bool, may_begin_cycle: bool) -> Block | None:
        if self._given == len(self._kept):
            begins_cycle = self._reader is None or self._end.cycle != self._opened_cycle
            # Without a thread that reads ahead, reading now takes no longer than it would later.
            is_quick = self._reader and (not self._ahead or begins_cycle or self._queue.peek())
            if (begins_cycle and not may_begin_cycle) or not (wait or is_quick):
                return None
            began = time.perf_counter()
            try:
                blocks = self._read(wait)
                if blocks and isinstance(blocks[-1].error, DrawsUnseeded):
                    self._draws_late = True
                    self._stop_reader()
                    blocks = self._start()
            except BaseException:
                self.stop()  # An interrupted generator would pass for a finished one.
                raise
            self._stages["stream"] += time.perf_counter() - began
            if not blocks:
                return None
            self._kept += blocks
            self._end = blocks[-1].end
        self._given += 1
        return self._kept[self._given - 1]

    def has_failed(self) -> bool:
        """Whether reading stopped at an error, so that trying again means reading again."""
        return bool(self._kept) and self._kept[-1].error is not None

    def stop(self) -> None:
        self._kept.clear()
        self._given = 0
        self._stop_reader()

    def _stop_reader(self) -> None:
        """Ends the stream's generator, on the thread that read it."""
        reader, queue, self._reader = self._reader, self._queue, None
        self._asked = 0
        if reader is None:
            return
        if self._workers:
            self._workers.is_interrupted = True
        queue.cancel()
        self._submit(_Reader.close, 0)
        if not queue.executor.workers:
            with contextlib.suppress(Exception):
                queue.take()
        queue.executor.close()  # A thread that is blocked in user code ends when that returns.
        self._queue = OrderedQueue(Inline(None))
        if queue and not queue.peek() and self._workers:  # That thread may still be using them.
            self._workers.close()
            self._workers = None

    def close(self) -> None:
        self.stop()
        if self._workers:
            self._workers.close()

    def _read(self, wait: bool) -> list[Block]:
        if self._reader is None:
            return self._start()
        if self._end.cycle != self._opened_cycle:
            self._opened_cycle = self._end.cycle
            while self._queue:  # These reads came after the cycle's end, so they are empty.
                self._take()
            self._call(_Reader.resume, 0)
            self._top_up(self._reader)
        if not self._ahead:
            return self._read_in_step(self._reader)
        if not (wait or self._queue.peek()):
            return []
        blocks = self._take()
        self._top_up(self._reader)
        return blocks

    def _start(self) -> list[Block]:
        executor, _, prefetch, timeout = self._options
        reads_ahead = executor != "inline" and prefetch != 0
        if reads_ahead and (workers := self._workers or self._new_workers()):
            self._workers = workers
            workers.start()
        self._reading.seed_globals, by_index = None, self._code.draws_by_index
        reader = self._reader = _Reader(self._reading, self._end, self._sizes, by_index)
        check = functools.partial(_Reader.check_replay, weakref.proxy(reader))
        options = self._reading.options._replace(workers=self._workers, after_replay=check)
        self._reading.options = options
        self._queue = OrderedQueue(
            Threads(reader, 1, timeout, who="the stream")
            if reads_ahead or timeout
            else Inline(reader)
        )
        self._opened_cycle, self._ahead = self._end.cycle, 0
        blocks = self._call(_Reader.burst, 1)
        self._reading.may_have_drawn = False
        if self._reading.draws_globals and self._reading.has_own_state and not reader.is_paused:
            blocks += self._call(_Reader.burst, 1)  # To tell whether it draws only as it opens.
        # A stream that draws from them can only be exact while the caller's code stands still.
        if reads_ahead and not (self._reading.draws_globals or self._draws_late):
            size = rough_size((blocks[0].rows.records or [])[:1])
            units = min(_AHEAD_RECORDS, _AHEAD_BYTES // max(size, 1)) // self._sizes.unit
            self._ahead = prefetch or min(max(units, _AHEAD_UNITS[0]), _AHEAD_UNITS[1])
            self._top_up(reader)
        elif self._workers:
            self._workers.close()
        return blocks

    def _read_in_step(self, reader: _Reader) -> list[Block]:
        began, prefetch = time.perf_counter(), self._options.prefetch
        blocks = self._call(_Reader.burst, _BURST_UNITS if prefetch is None else prefetch)
        if self._queue.executor.workers and self._reading.draws_globals:
            before = self._seconds_in_step
            self._seconds_in_step += time.perf_counter() - began
            if before < _ADVICE_SECONDS <= self._seconds_in_step:
                checks.warn(
                    "The stream draws from generators that the loop may use too, so to stay "
                    "reproducible it is not read ahead. Draw in a map or a random_map after it"
                )
        return blocks

    def _top_up(self, reader: _Reader) -> None:
        units = min(reader.units, max(1, self._ahead // 4))
        for _ in range((self._ahead - self._asked) // units):
            self._submit(_Reader.one, units)

    def _call(self, method: _Call, units: int) -> list[Block]:
        self._submit(method, units)
        return self._take()

    def _submit(self, method: _Call, units: int) -> None:
        self._asked += units
        self._queue.submit(Each(_run, [(method, units)]))

    def _take(self) -> list[Block]:
        task, outcome = self._queue.take()
        self._asked -= task.items[0][1]
        if outcome.error is not None:
            raise outcome.error
        blocks: list[Block] = outcome.results[0]
        return blocks
