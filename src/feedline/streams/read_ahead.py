"""A stream's blocks of records: read ahead, and kept until delivered.

Keeping them lets the pipeline throw away any prefetched work, as it does for indexable data,
without reading a record twice.
"""

import collections
import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from feedline.batch.structure import leaves
from feedline.common import checks
from feedline.datasets.reading import Block, Reading
from feedline.datasets.stacked import stacked
from feedline.execute.tuning import ExecutorOptions
from feedline.execute.watch import Marker, Watch, stack_of
from feedline.plan.randomness import OwnGenerators
from feedline.plan.stream_position import RecordPosition

_AHEAD_UNITS = (4, 128)
_AHEAD_RECORDS = 8192
_AHEAD_BYTES = 64 * 2**20
_BURST_SECONDS = 0.002
_QUICK_SECONDS = 0.002
_CLOSE_SECONDS = 1.0


class TapeOptions(NamedTuple):
    unit: int
    """Records that one step takes. A block holds one unit, or several if they come quickly."""
    most_units: int
    choice: ExecutorOptions
    stacks: bool
    """Whether the records go straight to collation, so that they may be kept as columns."""


class _Head:
    """Reads blocks from one mark on. All its methods run on one thread."""

    def __init__(self, reading: Reading, mark: RecordPosition, options: TapeOptions) -> None:
        self.generators = OwnGenerators()
        self.units = 1
        """How many the next block should hold."""
        self._reading, self._options = reading, options
        self._borrowing = self._at_rest = False
        self._size = options.unit
        self._blocks = reading.blocks(mark, lambda: self._size, self._seed)

    def _seed(self, key: int) -> None:
        if self._borrowing:
            self.generators.seed(key)

    def one(self, units: int = 1) -> list[Block]:
        """The next block, unless it would begin a cycle: that waits for `go_on`."""
        if self._at_rest:
            return []
        self._size, began = units * self._options.unit, time.perf_counter()
        block = next(self._blocks)
        self._at_rest = block.ends_cycle or block.error is not None
        # An iterator's own state is taken between blocks, and is wanted at every step.
        is_quick = time.perf_counter() - began < _QUICK_SECONDS and not self._reading.has_own_state
        self.units = min(2 * units, self._options.most_units) if is_quick else max(1, units // 2)
        if self._options.stacks:
            block = block._replace(records=stacked(block.records, block.ids))
        return [block]

    def burst(self, most: int) -> list[Block]:
        """About `most` units, with the global generators lent to the stream. The caller waits."""
        blocks: list[Block] = []
        deadline = time.perf_counter() + _BURST_SECONDS
        with self.generators:
            self._borrowing = True
            while not blocks or (most > 0 and time.perf_counter() < deadline):
                most -= self.units
                blocks += self.one(self.units)
                if self._at_rest:
                    break
            self._borrowing = False
        self._reading.draws_globals |= self.generators.drawn_from
        return blocks

    def go_on(self) -> list[Block]:
        self._at_rest = False
        return []

    def close(self) -> list[Block]:
        self._blocks.close()
        return []


_Job = Callable[[], list[Block]]


class _Thread:
    """Runs jobs in order. A generator stays on the thread it began on, as database handles need."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self.jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[list[Block] | BaseException] = queue.SimpleQueue()
        self.pending: collections.deque[int] = collections.deque()
        """The units that each unanswered job may read."""
        self._last_job: _Job | None = None
        self._thread = threading.Thread(target=self._serve, name="feedline-reader", daemon=True)
        self._thread.start()

    def submit(self, job: _Job, units: int = 0) -> None:
        self.pending.append(units)
        self.jobs.put(job)

    def result(self) -> list[Block]:
        result, watch = None, Watch(self._timeout, "the stream")
        while result is None:
            try:
                result = self.results.get(timeout=watch.pause)
            except queue.Empty:
                if error := watch.check(Marker(), lambda: stack_of(self._thread.ident)):
                    raise error from None
        self.pending.popleft()
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self, last_job: _Job) -> None:
        self._last_job = last_job
        self.jobs.put(last_job)
        if self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)  # One blocked in user code ends when that returns.

    def _serve(self) -> None:
        while self._last_job is None:
            self._run(self.jobs.get())  # Between jobs it holds nothing that keeps the loader alive.
        with contextlib.suppress(Exception):
            self._last_job()

    def _run(self, job: _Job) -> None:
        try:
            self.results.put(job() if self._last_job is None else [])
        except BaseException as error:
            self.results.put(error)


class Tape:
    def __init__(self, reading: Reading, options: TapeOptions) -> None:
        self._reading, self._options = reading, options
        self._kept: collections.deque[Block] = collections.deque()
        self._handed = 0
        """How many of the kept blocks `next` has given since the last seek."""
        self._end = RecordPosition(0)
        """The mark after the kept blocks."""
        self._head: _Head | None = None
        self._thread: _Thread | None = None
        self._ahead = 0
        """How many units the thread may read unasked."""
        self._opened_cycle = 0
        self._seconds_in_step = 0.0
        self.read_seconds = 0.0

    def seek(self, mark: RecordPosition) -> None:
        marks = [*(block.mark for block in self._kept), self._end]
        if mark in marks and self._head:
            self._handed = marks.index(mark)
        else:
            self.close()
            self._end = mark

    def release(self, mark: RecordPosition) -> None:
        """Forgets the blocks before the mark."""
        while self._handed and (self._kept[0].mark.cycle, self._kept[0].mark.index) < (
            mark.cycle,
            mark.index,
        ):
            self._kept.popleft()
            self._handed -= 1

    def next(self, wait: bool, may_begin_cycle: bool) -> Block | None:
        if self._handed == len(self._kept):
            begins_cycle = self._head is None or self._end.cycle != self._opened_cycle
            if (begins_cycle and not may_begin_cycle) or not (wait or self._is_quick(begins_cycle)):
                return None
            began = time.perf_counter()
            try:
                blocks = self._read(wait)
            except BaseException:
                self.close()  # An interrupted generator would pass for a finished one.
                raise
            self.read_seconds += time.perf_counter() - began
            if not blocks:
                return None
            self._kept += blocks
            self._end = blocks[-1].end
        self._handed += 1
        return self._kept[self._handed - 1]

    def has_failed(self) -> bool:
        """Whether reading stopped at an error, so that trying again means reading again."""
        return bool(self._kept) and self._kept[-1].error is not None

    def close(self) -> None:
        head, thread, self._head, self._thread = self._head, self._thread, None, None
        self._kept.clear()
        self._handed = 0
        if head and thread:
            thread.stop(head.close)
        elif head:
            head.close()

    def _is_quick(self, begins_cycle: bool) -> bool:
        """Whether reading now costs no wait that a later call would be spared."""
        if self._head is None:
            return False
        return (
            not self._ahead or begins_cycle or not (self._thread and self._thread.results.empty())
        )

    def _read(self, wait: bool) -> list[Block]:
        if self._head is None:
            return self._start()
        if self._end.cycle != self._opened_cycle:
            self._opened_cycle = self._end.cycle
            self._drain()
            self._run(self._head.go_on)
            if self._ahead:
                self._top_up()
        if not (self._ahead and self._thread):
            return self._read_in_step()
        if not wait and self._thread.results.empty():
            return []
        blocks = self._thread.result()
        self._top_up()
        return blocks

    def _start(self) -> list[Block]:
        options = self._options
        head = self._head = _Head(self._reading, self._end, options)
        self._opened_cycle, self._ahead = self._end.cycle, 0
        executor, _, prefetch, timeout, _ = options.choice
        reads_ahead = executor != "inline" and prefetch != 0
        if reads_ahead or timeout:
            self._thread = _Thread(timeout)
        # On threads by the user's choice, the global generators are not managed at all.
        blocks = self._run(head.one if executor == "thread" else lambda: head.burst(1))
        # A stream that draws from them can only be exact while the caller's code stands still.
        if reads_ahead and not head.generators.drawn_from:
            self._ahead = prefetch or self._room_for(blocks[0])
            self._top_up()
        return blocks

    def _read_in_step(self) -> list[Block]:
        head, began = self._head, time.perf_counter()
        assert head is not None
        prefetch = self._options.choice.prefetch
        most = _AHEAD_UNITS[1] if prefetch is None else prefetch
        blocks = self._run(lambda: head.burst(most))
        if self._thread and head.generators.drawn_from:
            before = self._seconds_in_step
            self._seconds_in_step += time.perf_counter() - began
            if before < 2 <= self._seconds_in_step:
                checks.warn(
                    "The stream draws from the global random generators, so to stay reproducible "
                    "it is not read ahead. Give it its own generator, or pass executor='thread'"
                )
        return blocks

    def _run(self, job: _Job) -> list[Block]:
        if self._thread is None:
            return job()
        self._thread.submit(job)
        return self._thread.result()

    def _top_up(self) -> None:
        assert self._thread is not None and self._head is not None
        units = min(self._head.units, max(1, self._ahead // 4))
        for _ in range((self._ahead - sum(self._thread.pending)) // units):
            self._thread.submit(functools.partial(self._head.one, units), units)

    def _drain(self) -> None:
        """Collects the empty results of a head at rest."""
        while self._thread and self._thread.pending:
            self._thread.result()

    def _room_for(self, block: Block) -> int:
        sample = itertools.chain.from_iterable(map(leaves, block.records[:1]))
        size = sum(len(v) if isinstance(v, str | bytes) else _nbytes(v) for v in sample)
        records = min(_AHEAD_RECORDS, _AHEAD_BYTES // max(size, 1))
        return min(max(records // self._options.unit, _AHEAD_UNITS[0]), _AHEAD_UNITS[1])


def _nbytes(value: object) -> int:
    size = getattr(value, "nbytes", None)
    return size if isinstance(size, int) else 8
