"""The surroundings in which the user's code runs: what it is told, and what is set up for it."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from feedline.common import generators
from feedline.execute.kept_generators import after_set_up
from feedline.execute.machine import one_math_thread
from feedline.execute.protocol import WorkerContext
from feedline.execute.watch import blank_marker

T = TypeVar("T")
_ODD = 0x9E37_79B9_7F4A_7C15
Seed = Callable[[int], None] | None
"""Seeds the global generators with a key. None where they are left alone."""


class WorkerInfo(NamedTuple):
    """What `worker_info()` returns."""

    id: int
    """This worker's number, from 0."""
    num_workers: int
    executor: str
    """One of "inline", "thread", "process" and "ray". Inline counts as one worker."""
    rank: int
    world_size: int
    dataset: Any
    """This worker's copy of what the loader was given."""


class Turn:
    """Where a loader stands while it runs the user's code, which does so in `with turn:`.

    A Feedline dataset that this code reads follows the epoch. Each read gets draws of its own,
    from the seed, the position and the number of reads before it. So one turn serves a batch, or
    is entered again and again for a whole pass over an iterable.
    """

    record: Callable[[], int] | None = None
    """For an iterable that resumes by its own state, and so forgets the reads before that: gives
    the number of the record or batch that is being made. Reads are counted from there."""
    _spot, _reads = -1, 0

    def __init__(self, seed: int, epoch: int, position: int = 0, by_index: bool = False) -> None:
        """`by_index` is `UserCode.draws_by_index`."""
        self.seed, self.epoch, self.position, self.by_index = seed, epoch, position, by_index

    def __enter__(self) -> Self:
        state = current.state
        self._outer, state.turn = state.turn, self
        return self

    def __exit__(self, *error: object) -> None:
        current.state.turn = self._outer

    def next_read(self, is_pass: bool) -> tuple[int, int]:
        """The epoch and the salt for one read of a row, or for one pass over all rows."""
        record = self.record() if self.record else 0
        # A pass that is opened again on resuming must get the salt that it had.
        return self.epoch, self._salt(record, self.position, 0 if is_pass else record)

    def _salt(self, spot: int, position: int, more: int) -> int:
        """Differs for each call. Calls are counted from the latest change of `spot`."""
        self._reads, self._spot = self._reads + 1 if spot == self._spot else 1, spot
        # It is hashed with the stage's name later, so it only has to keep these numbers apart.
        salt = (((self.seed * _ODD + position) * _ODD + more) * _ODD + self._reads) * _ODD
        return 0 if self.by_index else salt & 0xFFFF_FFFF_FFFF_FFFF


@dataclasses.dataclass(slots=True)
class _State:
    """What one thread is running. Its fields are written for each sample, so they are slots."""

    running: "tuple[UserCode, WorkerContext] | None" = None
    marker: memoryview = dataclasses.field(default_factory=blank_marker)
    turn: Turn | None = None
    varied: Any = None
    """The node of the latest wrapped data that changes with the epoch. Scans look here."""


class _Current(threading.local):
    """Holds each thread's own `_State`."""

    def __init__(self) -> None:
        self.state = _State()


current = _Current()


def worker_info() -> WorkerInfo | None:
    """Where the calling code runs, if a loader is running it. Otherwise None."""
    if current.state.running is None:
        return None
    code, context = current.state.running
    return WorkerInfo(context.id, context.workers, context.executor, *code.shard, code.data)


@dataclasses.dataclass
class UserCode:
    """How a loader's tasks run the user's code."""

    data: Any
    shard: tuple[int, int]
    worker_init: Callable[[int], object] | None = None
    is_seeded: bool = True
    """Whether the code gets seeded global generators and one math thread, where that can be."""
    draws_by_index: bool = False
    """For a run that an older release began: wrapped data draws by seed 0 and by its index."""

    def run(self, context: WorkerContext, work: Callable[[Seed], T]) -> T:
        state = current.state
        outer = state.running, state.marker, state.turn
        state.running, state.marker = (self, context), context.marker
        state.turn = Turn(0, 0, 0, self.draws_by_index)
        try:
            # Threads share the generators and the math libraries.
            if context.executor == "thread" or not self.is_seeded:
                return work(None)
            with one_math_thread(), generators.BorrowedGenerators() as borrowed:
                result = work(generators.seed)
            return self.run(context, work) if borrowed.missed_torch() else result
        finally:
            state.running, state.marker, state.turn = outer

    def initialise(self, context: WorkerContext) -> None:
        """Called within an item, so that an error in `worker_init` has a step."""
        if self.worker_init is not None and not context.is_initialised:
            self.worker_init(context.id)
            after_set_up(is_workers_init=True)
            context.is_initialised = True
