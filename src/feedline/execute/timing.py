"""Times runs of tasks as their consumer experiences them, for the tuner."""

import dataclasses
import math
from collections.abc import Generator
from typing import Any, TypeAlias

from feedline.execute.machine import usable_cpus
from feedline.execute.protocol import WAITING_BELOW, Executor

# Loading time, in seconds, that must pass inline before workers are worth their start.
INLINE_SECONDS = {"thread": 0.02, "process": 0.25}
_NEGLIGIBLE_SHARE = 0.02
_STEP_NOISE = 0.1
_KEPT_STEPS = 256
_MOST_WORKERS_PER_CORE = 16


@dataclasses.dataclass
class Window:
    """The sums of some tasks, as their consumer experienced them."""

    tasks: int = 0
    items: int = 0
    waited: float = 0.0
    reading: float = 0.0
    """A further wait, for a stream's records. Workers cannot shorten it, but may lengthen it."""
    busy: float = 0.0
    items_ahead: float = math.inf
    elapsed: float = 0.0
    """All the time that passed, the consumer's own included."""
    steps: list[float] = dataclasses.field(default_factory=list)
    """The consumer's own time for an item, in each of the latest tasks."""

    def add(self, other: "Window") -> None:
        self.tasks += other.tasks
        self.items += other.items
        self.waited += other.waited
        self.reading += other.reading
        self.busy += other.busy
        self.elapsed += other.elapsed
        self.items_ahead = other.items_ahead
        self.steps.append((other.elapsed - other.waited - other.reading) / other.items)
        del self.steps[:-_KEPT_STEPS]

    @property
    def cost(self) -> float:
        """The wait for an item."""
        return (self.waited + self.reading) / self.items

    @property
    def step(self) -> float:
        """The consumer's usual time for an item, which pauses between epochs do not change."""
        return sorted(self.steps)[(len(self.steps) - 1) // 2]

    def cost_beside(self, other: "Window") -> float:
        """The wait, and any clear change in the consumer's own time, as workers may slow it."""
        change, noise = self.step - other.step, _STEP_NOISE * min(self.step, other.step)
        return self.cost + math.copysign(max(abs(change) - noise, 0), change)

    @property
    def is_negligible(self) -> bool:
        return self.waited < _NEGLIGIBLE_SHARE * self.elapsed

    @property
    def useful_workers(self) -> int:
        """How many workers it would take to keep this rank's cores busy."""
        busy = max(self.busy / self.tasks, 1 / _MOST_WORKERS_PER_CORE)
        return int(usable_cpus() / busy) if busy < WAITING_BELOW else usable_cpus()

    @property
    def waiting_workers(self) -> float:
        """How many workers would hide this inline wait behind the loop, if it is for I/O."""
        if self.busy >= WAITING_BELOW * self.tasks:
            return 0
        return min(self.useful_workers, self.waited / max(self.elapsed - self.waited, 1e-9))


# The measurements are generators, which `Tuner.observe` resumes with one task's timing.
Measuring: TypeAlias = Generator[None, Window, Any]


def time_inline(kind: str, seconds: float) -> Measuring:
    window = Window()
    while window.waited < seconds:
        window.add((yield))
        # An epoch that is long, or of unknown length, is reason enough to start sooner.
        is_long = window.cost * window.items_ahead > 8 * seconds
        if kind == "process" and window.waited > seconds / 5 and is_long:
            break
    return window


def time_trial(pool: Executor, before: Window, enough: float) -> Measuring:
    """A loss is timed again, as large buffers may still have been faulting their pages in."""
    trial = yield from time_workers(pool)
    return trial if trial.cost_beside(before) < enough else (yield from time_workers(pool))


def time_workers(pool: Executor) -> Measuring:
    """The first window only fills the queue and warms its buffers. Slow tasks get fewer."""
    in_flight, least_seconds = 2 * pool.workers + 1, max(INLINE_SECONDS[pool.name], 0.1)
    for fewest, most, seconds in (1, 3, 0.0), (2, 4, least_seconds):
        window = Window()
        while (
            window.tasks < (fewest if window.elapsed > 1 else most) * in_flight
            or window.elapsed < seconds
            or window.tasks % pool.workers  # Workers that began together finish in waves.
        ):
            window.add((yield))
    return window
