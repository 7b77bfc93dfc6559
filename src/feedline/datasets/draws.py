"""Makes what a step's user code draws repeatable, or refuses where that cannot be done."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from feedline.batch.compare import same
from feedline.common import generators
from feedline.datasets.node import Node
from feedline.datasets.user import opened
from feedline.execute.context import Seed, UserCode
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.seed_hooks import SeedHooks

_CHECKED_EVERY = 64
_CONFIRMING_RUNS = 16
_Work = Callable[[Seed], Outcome]


class Draws:
    """Seeds the step's objects that have seed hooks whenever the global generators are seeded."""

    def __init__(self, nodes: Sequence[Node], options: object = None) -> None:
        self._nodes, self._options = nodes, options
        self._hooks: SeedHooks | None = None
        self._context: WorkerContext | None = None
        self._epoch = 0
        self._states: generators.States | None = None
        """On threads: the global generators after the latest task."""
        self._moves = [itertools.count() for _ in range(4)]
        """How many tasks have seen each of the three move, and how many have had seed hooks."""

    def __reduce__(self) -> Any:
        return Draws, (self._nodes, self._options)

    def run(self, code: UserCode, context: WorkerContext, epoch: int, work: _Work) -> Outcome:
        is_thread = context.executor == "thread"
        is_new_pool = context is not self._context and not is_thread
        if is_new_pool:
            self._hooks = None
        elif epoch != self._epoch:
            self.forget()  # The user may have swapped a transform.
        self._context, self._epoch = context, epoch
        if is_thread:
            return code.run(
                context, self._watched(work, context.workers) if code.is_seeded else work
            )
        if self._hooks and not self._hooks.found:
            return code.run(context, work)
        try:
            return code.run(context, lambda seed: work(seed and self._seed))
        finally:
            if self._hooks:
                self._hooks.restore()

    def forget(self) -> None:
        """The next batch looks for seed hooks again, if there may be any."""
        is_imported = "albumentations" in sys.modules or "monai" in sys.modules
        if is_imported or (self._hooks and self._hooks.found):
            self._hooks = None

    def hooks(self) -> SeedHooks:
        """Found late, since `worker_init` or a source's factory may make the transforms."""
        self._hooks = hooks = self._hooks or SeedHooks(*map(opened, self._nodes), self._options)
        return hooks

    def _seed(self, key: int) -> None:
        generators.seed(key)
        self.hooks().seed(key)

    def _watched(self, work: _Work, workers: int) -> _Work:
        """Threads share the generators with each other and with the loop, so none can be seeded.

        A draw may be the loop's, so it only leads to a second run, whose results tell. That is
        costly, so a generator that keeps moving without effect is followed up only now and then.
        """

        def moves_generators(seed: Seed) -> bool:
            before = generators.capture()
            work(seed)
            return before.are_outdated()

        def twice_if_drawn(seed: Seed) -> Outcome:
            before, outcome = self._states or generators.capture(), work(seed)
            self._states = now = generators.capture()
            moved = [*before.changed(now), bool(self.hooks().found)]
            counts = map(next, itertools.compress(self._moves, moved))
            # One draw shows in the task of each worker, and only one of those made it.
            if not [n for n in counts if n < 4 * workers or n % _CHECKED_EVERY == 0]:
                return outcome
            if all(map(same, outcome.results, work(seed).results)):
                return outcome
            # Results may differ for another reason, such as the clock. Code that draws does so in
            # every run, while the loop must soon wait for this task.
            if not (moved[-1] or all(moves_generators(seed) for _ in range(_CONFIRMING_RUNS))):
                return outcome
            problem = (
                "your code draws from the global random generators, or from those of "
                "Albumentations or MONAI. On executor='thread' they cannot be seeded, so no run or "
                "resume would repeat. Pass executor='process', or draw from random_map's rng"
            )
            return Outcome([], ValueError(problem))

        return twice_if_drawn
