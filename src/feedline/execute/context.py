"""The surroundings in which the user's code runs: what it is told, and what is set up for it."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from feedline.common.generators import BorrowedGenerators
from feedline.execute.machine import one_math_thread
from feedline.execute.protocol import WorkerContext
from feedline.execute.watch import blank_marker

T = TypeVar("T")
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


@dataclasses.dataclass(slots=True)
class _State:
    """What one thread is running. Its fields are written for each sample, so they are slots."""

    running: "tuple[UserCode, WorkerContext] | None" = None
    marker: memoryview = dataclasses.field(default_factory=blank_marker)
    epoch: int | None = None
    """The epoch of the row being read. A Feedline dataset inside the user's code follows it."""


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


def call_in_epoch(epoch: int, function: Callable[..., T], *arguments: Any) -> T:
    state = current.state
    outer, state.epoch = state.epoch, epoch
    try:
        return function(*arguments)
    finally:
        state.epoch = outer


@dataclasses.dataclass
class UserCode:
    """How a loader's tasks run the user's code."""

    data: Any
    shard: tuple[int, int]
    worker_init: Callable[[int], object] | None = None
    is_seeded: bool = True
    """Whether the code gets seeded global generators and one math thread, where that can be."""

    def run(self, context: WorkerContext, work: Callable[[Seed], T]) -> T:
        state = current.state
        outer = state.running, state.marker, state.epoch
        state.running, state.marker = (self, context), context.marker
        try:
            # Threads share the generators and the math libraries.
            if context.executor == "thread" or not self.is_seeded:
                return work(None)
            with one_math_thread(), BorrowedGenerators() as borrowed:
                result = work(borrowed.seed)
            return self.run(context, work) if borrowed.missed_torch() else result
        finally:
            state.running, state.marker, state.epoch = outer

    def initialise(self, context: WorkerContext) -> None:
        """Called within an item, so that an error in `worker_init` has a step."""
        if self.worker_init is not None and not context.is_initialised:
            self.worker_init(context.id)
            context.is_initialised = True
