"""Reads the user's iterables ahead, on a thread of their own.

A generator stays on that one thread, as database handles need. It gets seeded global generators,
but only while the caller waits, so one that draws from them is read in step instead.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

from feedline.batch.columns import samples_of
from feedline.batch.structure import rough_size
from feedline.common import checks
from feedline.datasets.user import opened
from feedline.execute.context import Turn, current
from feedline.execute.inline import Inline
from feedline.execute.prefetch import Prefetch
from feedline.execute.protocol import WorkerContext
from feedline.execute.seed_hooks import SeedHooks
from feedline.plan.records import Records
from feedline.plan.stream_position import State, unless_start, without
from feedline.streams.blocks import NOT_READY, Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.draws import StreamDraws
from feedline.streams.node import Producer
from feedline.streams.stacked import stacked

_FEWEST_UNITS_AHEAD, _MOST_UNITS_AHEAD = 4, 128
_AHEAD_RECORDS = 8192
_AHEAD_BYTES = 64 * 2**20
_MOST_UNITS, _MOST_RECORDS = 32, 1024  # In one read.
_BURST_UNITS = 512  # Lending the global generators costs as much as reading 50 light units.
_QUICK_SECONDS = 0.002
_ADVICE_SECONDS = 2


class _Reader:
    """The part that runs on the thread."""

    def __init__(
        self, records: BlockIterator[Records], context: Context, unit: int, most: int
    ) -> None:
        """One read takes up to `most` units."""
        assert context.draws is not None
        self._records, self._unit = records, unit
        self._draws, self._stacks = context.draws, context.stacks
        self._most, code = unit * max(1, most), context.runtime.code
        self.size = unit
        """How many records the next read should take: one unit, or several if they come quickly."""
        self._turn = Turn(context.seed, context.cycle, by_index=bool(code and code.draws_by_index))

    def run(self, context: WorkerContext, call: tuple[Callable[..., Any], int]) -> Any:
        state, (method, rows) = current.state, call
        outer, state.marker = state.marker, context.marker
        try:
            with self._turn:
                return method(self, rows)
        finally:
            state.marker = outer

    def one(self, rows: int) -> tuple[Block[Records] | None, bool]:
        """Gives a block, and whether the pass is known to end with it."""
        self._read(rows)
        return self._taken()

    def begin(self, most: int) -> tuple[Block[Records] | None, bool]:
        """The first burst. If it draws, a second tells whether it does so only as it opens."""
        self._lent(most)
        if self._draws.has_drawn:
            self._draws.draws_on |= self._records.held > self._unit
            self._lent(1)
        return self._taken()

    def burst(self, most: int) -> tuple[Block[Records] | None, bool]:
        """As `one`, with the global generators lent to the stream. The caller waits."""
        self._lent(most)
        return self._taken()

    def _lent(self, most: int) -> None:
        """Reads up to about `most` records, or as many as come in a moment."""
        records, deadline = self._records, time.perf_counter() + _QUICK_SECONDS
        with self._draws:
            while not records.has_stopped:
                self._read(min(self.size, -(-most // self._unit) * self._unit))
                if records.held >= most or time.perf_counter() > deadline:
                    break
            if records.has_stopped:
                self._draws.end()

    def close(self, _: int) -> None:
        self._records.close()
        self._draws.close()

    def _read(self, rows: int) -> None:
        began = time.perf_counter()
        self._records.ready(self._records.held + rows)
        is_quick = time.perf_counter() - began < _QUICK_SECONDS
        halved = max(1, rows // self._unit // 2) * self._unit
        self.size = min(2 * rows, self._most) if is_quick else halved

    def _taken(self) -> tuple[Block[Records] | None, bool]:
        records = self._records
        block = records.take(records.held) if records.held else records.stalled()
        if block and self._stacks:
            block = block._replace(data=stacked(block.data))
        return block, records.has_ended


class ReadAhead(BlockIterator[Records]):
    """One pass over the user's iterable."""

    def __init__(
        self,
        producer: Producer,
        context: Context,
        state: State | None,
        open_records: Callable[[Context], BlockIterator[Records]],
        unit: int,
    ) -> None:
        """`unit` is how many records one step takes."""
        super().__init__(unless_start(state))
        runtime = self._runtime = context.runtime
        self._producer, self._unit, key = producer, unit, id(producer)
        is_known = key in runtime.hooks
        hooks = runtime.hooks[key] = runtime.hooks.get(key) or SeedHooks(opened(producer))
        drew = state.get("drew") if state else None  # It is absent if not, and False if not known.
        self._draws = StreamDraws(hooks, drew is True or key in runtime.drawing, drew is False)
        self._begins_slowly = self._draws.has_drawn or not is_known
        """Whether the first burst is one unit, as it may draw."""
        context = context._replace(draws=self._draws)
        executor, _, self._prefetch, timeout = runtime.options
        most = _MOST_UNITS if self._prefetch is None else min(self._prefetch // 4, _MOST_UNITS)
        # A counted stream of single records may wait for the loop's answer to each.
        most = 1 if unit == 1 and producer.epoch_size else min(most, _MOST_RECORDS // unit)
        self._reader = _Reader(open_records(context), context, unit, most)
        self._may_read_ahead = executor != "inline" and self._prefetch != 0
        has_thread = self._may_read_ahead or timeout
        self._queue = Prefetch(runtime.threads("the stream", 1) if has_thread else Inline(None))
        self._asked = self._ahead = 0
        """How many records it has asked for and, once it has seen one, how many it may ask for."""
        self._is_over, self._seconds_in_step = False, 0.0
        if runtime.is_starting:
            runtime.after_start.append(self._top_up)

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        queue, runtime, began = self._queue, self._runtime, time.perf_counter()
        if self._is_over:
            return None
        if not (wait or (queue.peek() if queue else runtime.has_time)):
            return NOT_READY
        if not queue:
            units = _BURST_UNITS if self._prefetch is None else max(self._prefetch, 1)
            most = rows if runtime.is_starting else units * self._unit
            if self._ahead:
                self._ask(_Reader.burst, most)
            else:
                self._ask(_Reader.begin, 1 if self._begins_slowly else most)
        ((_, asked),) = queue[0].items
        self._asked -= asked
        block, is_last = queue.oldest()
        self._note_read(time.perf_counter() - began)
        if is_last:
            self.close()
        if block is None:
            return None
        if not (self._ahead or is_last):
            self._ahead = self._unit * (self._prefetch or self._units_that_fit(block.data))
        self._top_up()
        after = functools.partial(_after, block.after, self._draws, bool(self._producer.inputs))
        return Block(block.data, block.size, after)

    def _units_that_fit(self, records: Records) -> int:
        """How many units to read ahead, going by the size of the first record."""
        size = rough_size(list(samples_of(records.pick(slice(1)).columns(self._producer))))
        units = min(_AHEAD_RECORDS, _AHEAD_BYTES // max(size, 1)) // self._unit
        return min(max(units, _FEWEST_UNITS_AHEAD), _MOST_UNITS_AHEAD)

    def _top_up(self) -> None:
        is_in_step = self._draws.has_drawn or self._runtime.is_starting or not self._may_read_ahead
        if not (is_in_step or self._is_over):
            size = min(self._reader.size, max(1, self._ahead // self._unit // 4) * self._unit)
            for _ in range((self._ahead - self._asked) // size):
                self._ask(_Reader.one, size)

    def _ask(self, method: Callable[..., Any], rows: int) -> None:
        self._asked += rows
        self._queue.ask(self._reader.run, (method, rows))

    def _note_read(self, seconds: float) -> None:
        self._runtime.seconds["stream"] += seconds
        if self._draws.has_drawn:
            self._runtime.drawing.add(id(self._producer))
            before, self._seconds_in_step = self._seconds_in_step, self._seconds_in_step + seconds
            if self._may_read_ahead and before < _ADVICE_SECONDS <= self._seconds_in_step:
                checks.warn(
                    "The stream draws from generators that the loop may use too, so to stay "
                    "reproducible it is not read ahead. Draw in a map or a random_map after it"
                )

    def close(self) -> None:
        """Ends the stream's generator, on the thread that read it."""
        if self._is_over:
            return
        self._is_over = True
        self._queue.cancel()
        if self._queue.executor.workers:
            self._ask(_Reader.close, 0)
        else:
            self._reader.close(0)


def _after(after: Callable[[int], State], draws: StreamDraws, is_joined: bool, rows: int) -> State:
    """No own state holds the global generators, so a stream that draws resumes by counting."""
    state = after(rows)
    if not draws.has_drawn:
        return state
    if is_joined or (draws.draws_on and state["offset"]):
        state = without(state, "behind") | {"own": None}
    return state | {"drew": True}
