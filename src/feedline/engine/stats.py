"""What a loader has measured of itself, and what that suggests."""

import collections
import dataclasses
from time import perf_counter

from feedline.datasets.node import Node
from feedline.datasets.pack.options import cut_documents
from feedline.engine.observers import Observer
from feedline.execute.machine import usable_cpus
from feedline.execute.tuning import Tuner
from feedline.plan.task import Skipped, StepTask

_NEGLIGIBLE_WAIT = 0.05
_ADVICE = {
    "plan": "use larger batches",
    "stream": "move heavy work from its iterator into a map, where workers share it",
    "read": "cache() what is the same every epoch, or work on whole batches with batched=True",
    "collate": "use larger batches, or fl.Collate in place of a function",
    "decode and collate": "store smaller images, or decode once and cache() before the crop",
    "batch_map": "move that work to the device",
    "deliver": "send narrower dtypes, and set to_device=False on fields that the model skips",
}


@dataclasses.dataclass(frozen=True)
class Stats:
    """What a loader has done since it was made. Only the time within passes counts."""

    rows: int
    """The rows delivered."""
    batches: int
    seconds: float
    """The time within passes, your training steps included."""
    rows_per_second: float
    wait_share: float
    """The share of that time that the loop spent waiting for batches."""
    stages: dict[str, float]
    """Seconds in each stage, summed over the workers."""
    executor: str
    """Where batches are made: "inline", "thread", "process" or "ray"."""
    workers: int
    reason: str
    """Why that executor was chosen."""
    restarts: int
    """How many workers were replaced."""
    skipped: list[Skipped]
    """The samples that `fl.Skip` has skipped."""
    advice: str
    """The bottleneck, and what to try."""
    truncated: int = 0
    """The documents that `pack` cuts short, each counted once. Of a stream, those read so far."""
    split: int = 0
    """Likewise, those that `too_long="split"` spreads over several rows."""

    def __str__(self) -> str:
        total = sum(self.stages.values()) or 1
        workers = f" x {self.workers}" if self.workers else ""
        lines = {
            "rows": f"{self.rows:,} in {self.seconds:.2f} s, {self.rows_per_second:,.0f} a second",
            "waited": f"{self.wait_share:.0%} of the time",
            "executor": f"{self.executor}{workers}: {self.reason}",
            **{name: f"{time:.3f} s, {time / total:.0%}" for name, time in self.stages.items()},
            "restarts": self.restarts,
            "skipped": len(self.skipped),
            **{
                name: f"{count:,} of the documents"
                for name, count in (("truncated", self.truncated), ("split", self.split))
                if count
            },
        }
        width = max(map(len, lines))
        return "\n".join(
            [*(f"{name:{width}}  {value}" for name, value in lines.items()), self.advice]
        )

    __repr__ = __str__


@dataclasses.dataclass
class Tally(Observer):
    """The running sums. They are added to once for each task, so they cost next to nothing."""

    executors: list[Tuner]
    """The step's executor, and after it any that runs the maps ahead of a stream's join."""
    rows: int = 0
    batches: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    stages: collections.defaultdict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )
    skipped: dict[str | int, Skipped] = dataclasses.field(default_factory=dict)
    _counted_until: float = 0.0
    """Up to when `seconds` has counted the current pass. 0 between passes."""

    def handed_over(self, task: StepTask, first: int, last: int, began: float) -> None:
        now = perf_counter()
        self.rows += task.cuts[last] - task.cuts[first]
        self.batches += last - first
        self.waited += now - began
        self.seconds += now - (self._counted_until or began)
        self._counted_until = now

    def taken_back(self, task: StepTask, first: int, last: int) -> None:
        self.rows -= task.cuts[last] - task.cuts[first]
        self.batches -= last - first

    def pass_ended(self) -> None:
        self.seconds, self._counted_until = self._seconds_until_now(), 0.0

    def _seconds_until_now(self) -> float:
        return self.seconds + (self._counted_until and perf_counter() - self._counted_until)

    def stats(self, data: Node | None = None) -> Stats:
        cut = cut_documents(data) if data else {}
        stages = {name: self.stages[name] for name in _ADVICE if self.stages.get(name)}
        seconds = self._seconds_until_now()
        share = min(self.waited / seconds, 1.0) if seconds else 0.0
        rate = self.rows / seconds if seconds else 0.0
        counts = self.rows, self.batches, seconds, rate, share, stages
        # If the maps ahead of a join have workers, those do the costly work.
        shown = self.executors[-1] if self.executors[-1].workers else self.executors[0]
        return Stats(
            *counts,
            shown.name,
            shown.workers,
            shown.reason,
            sum(each.restarts for each in self.executors),
            [*self.skipped.values()],
            self._advice(share, stages),
            cut.get("truncate", 0),
            cut.get("split", 0),
        )

    def _advice(self, share: float, stages: dict[str, float]) -> str:
        if not stages:
            return "Nothing is measured yet: iterate first."
        if share < _NEGLIGIBLE_WAIT:
            return "The bottleneck is the loop itself: it hardly waits, so tune the model."
        workers, reason = self.executors[0].workers, self.executors[0].reason
        # Workers share their stages, and the loop's own thread has the rest to itself.
        in_loop = ("plan", "stream", "deliver")
        slowest = max(stages, key=lambda n: stages[n] / (1 if n in in_loop else max(workers, 1)))
        fix = _ADVICE[slowest]
        if slowest not in in_loop and max(workers, 1) < usable_cpus() and "workers=" in reason:
            fix = f"raise workers to {usable_cpus()}, or {fix}"
        elif workers and sum(stages.values()) < self.waited / 2:
            return (
                "The bottleneck is starting the workers or moving batches from them: keep the "
                "loader for longer, and give it arrays rather than Python objects."
            )
        return f"The bottleneck is the {slowest} stage: {fix}."
