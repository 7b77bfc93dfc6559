"""What the iterators of a stream are opened with."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.execute.context import UserCode
from feedline.execute.options import INLINE, ExecutorOptions
from feedline.execute.seed_hooks import SeedHooks
from feedline.execute.threads import Threads
from feedline.execute.tuning import Tuner
from feedline.plan.randomness import derive
from feedline.streams.draws import StreamDraws

JOINED_UNIT = 32
"""How many records a join wants of an input at a time. Saved states depend on it."""

_SPARE_SECONDS = 0.002
_GOLDEN_RATIO = 0x9E3779B9  # Its fraction, in units of 2**-32. Saved states depend on it.


class Runtime:
    """The threads and workers that all passes over one stream share.

    The iterators run on the caller's thread, and move only references. They hand all else out: the
    user's iterables to one thread, files to a pool of threads, and maps and filters to workers.
    """

    def __init__(
        self,
        code: UserCode | None = None,
        options: ExecutorOptions = INLINE,
        skip_limit: int | None = None,
    ) -> None:
        """Without `code` there is no loader, and the global generators are the caller's."""
        self.code, self.options, self.skip_limit = code, options, skip_limit
        self.seconds = collections.defaultdict[str, float](float)
        """The time spent waiting for records is added under "stream"."""
        self.workers: Tuner | None = None
        """Runs the chains that are staged ahead of joins."""
        self.numbers: dict[int, int] = {}
        """By its id, each such node's number in the workers' job."""
        self.carried: Any = None
        """The state of its own in which the latest pass left the user's iterable."""
        self.drawing: set[int] = set()
        """The ids of the nodes that were seen to draw from the global generators."""
        self.hooks: dict[int, SeedHooks] = {}
        self.is_starting = False
        """Whether the first batch is being read. Draws can be noticed only until then."""
        self.after_start: list[Callable[[], None]] = []
        self._threads: dict[str, Threads] = {}
        self._deadline = 0.0

    def threads(self, who: str, count: int) -> Threads:
        """A pool that is started at first use. `who` names it in a timeout's message."""
        if who not in self._threads:
            self._threads[who] = Threads(None, count, self.options.timeout, who=who)
        return self._threads[who]

    def end_start(self) -> None:
        self.is_starting = False
        while self.after_start:
            self.after_start.pop()()

    def spare_time(self) -> None:
        """Lets iterators that must not wait work on this thread for a moment from now."""
        self._deadline = time.perf_counter() + _SPARE_SECONDS

    @property
    def has_time(self) -> bool:
        return time.perf_counter() < self._deadline

    def stop_reading(self) -> None:
        """A thread that is blocked in the user's code ends when that returns."""
        self.after_start.clear()
        while self._threads:
            self._threads.popitem()[1].close()

    def close(self, is_forked: bool = False) -> None:
        if is_forked:  # The threads are the parent's.
            self._threads.clear()
        self.stop_reading()
        if self.workers:
            self.workers.close()


class Context(NamedTuple):
    """Says which pass over a stream to open. A state says where to begin in it."""

    runtime: Runtime
    seed: int = 0
    cycle: int = 0
    """How often the stream has started again."""
    shuffle: bool = False
    lane: tuple[int, int] = (0, 1)
    """The lane's number, and how many there are."""
    part: int | None = None
    """The number of the only part to read."""
    salt: int = 0
    """The `Rows.salt` of the pass."""
    unit: int = JOINED_UNIT
    """How many records are wanted at a time. An iterator's own state is taken so often."""
    stacks: bool = False
    """Whether the records go straight to collation, so that they may be kept as columns."""
    checks_first: bool = True
    """Whether to refuse a saved position if the pass now begins with another record."""
    in_order: bool = False
    """For a run that version 0.2 began, in which all code ahead of a join shares the global
    generators. Its draws stay the same only if joins take one row at a time, and none reads ahead.
    """
    draws: StreamDraws | None = None
    """Those of the user's iterable, while a loader reads that."""

    @property
    def is_of_old_run(self) -> bool:
        return bool(self.runtime.code and self.runtime.code.draws_by_index)

    def part_numbers(self, count: int) -> list[int]:
        """Which of so many parts this lane reads in this pass, in order.

        A hand is every `lanes`-th part, so appended parts move no other. In each pass the hands go
        round the lanes by the golden ratio. Each lane thus gets its share of the long ones soon,
        which keeps the lanes' passes in step, and all parts come equally often.
        """
        if self.part is not None:
            return [self.part]
        lane, lanes = self.lane
        turn = 0 if self.is_of_old_run else (self.cycle * _GOLDEN_RATIO % 2**32 * lanes) >> 32
        own = np.arange((lane + turn) % lanes, count, lanes)
        if self.shuffle:
            key = derive(self.seed, "parts", self.cycle, lane)
            own = own[_native.permute(key, len(own), np.arange(len(own), dtype=np.int64))]
        numbers: list[int] = own.tolist()
        return numbers
