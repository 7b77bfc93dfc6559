"""Notices a random generator that a job keeps, and whose copies in workers would repeat each other.

Holding one is no fault. The evidence is that a worker drew from it, that its copy began as another
did, and that the code does not reseed it before drawing.
"""

import collections
import dataclasses
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from feedline.common.generators import state_of
from feedline.execute.protocol import Executor, Outcome, Task, WorkerContext
from feedline.execute.reach import is_generator, reach

_Key: TypeAlias = tuple[str, int]
"""The path to a generator, and how many others had that path before it."""


class Draw(NamedTuple):
    """A worker's report that a task drew from a generator."""

    key: _Key
    start: bytes
    """The state in which this copy began."""
    worker: int
    is_reseeded: bool
    """Whether the worker's set-up may have given it that state, so that it is no mere copy."""


class RepeatedDraws(RuntimeError):
    """Workers would repeat each other's draws."""


def global_generators() -> list[Any]:
    """Feedline seeds these itself, so they are never copied."""
    python, numpy = random.random, np.random.random
    found = [python.__self__, numpy.__self__, np.random.get_bit_generator()]  # type: ignore[attr-defined]
    return found + ([torch.default_generator] if (torch := sys.modules.get("torch")) else [])


def _kept_by(job: Any) -> Iterator[tuple[_Key, Any]]:
    counts, shared = collections.Counter[str](), set(map(id, global_generators()))
    for value, path, *_ in reach(job):
        if is_generator(value) and id(value) not in shared:
            yield (path, counts[path]), value
            counts[path] += 1


def _engine(generator: Any) -> Any:
    """The object that holds a generator's state."""
    return getattr(generator, "bit_generator", generator)


def _seed(generator: Any) -> bytes | None:
    """What a generator was made from, if it remembers. That is the same after any draws."""
    if hasattr(generator, "initial_seed"):
        return repr(generator.initial_seed()).encode()
    seeds = getattr(_engine(generator), "seed_seq", None)
    return repr(seeds).encode() if isinstance(seeds, np.random.SeedSequence) else None


@dataclasses.dataclass
class _Copy:
    """A worker's copy of one generator."""

    generator: Any
    latest: bytes
    """Its state when it was last looked at."""
    draw: Draw

    def has_moved(self) -> bool:
        before, self.latest = self.latest, state_of(self.generator)
        return before != self.latest

    def go_on(self) -> bool:
        """If it begins as a retired copy did, it goes on where that left off."""
        if state := Copies.left_off.get(self.draw[:2]):
            _engine(self.generator).__setstate__(state)
            self.latest = state_of(self.generator)
        return bool(state)


class Copies:
    """A worker's copies of its job's generators. A worker process has one of these at a time."""

    current: "Copies | None" = None
    left_off: ClassVar[dict[tuple[_Key, bytes], Any]] = {}
    """The last states of the copies that a change of the job has retired, by where each began."""

    def __init__(self, job: Any, worker: int) -> None:
        self._job, self._worker, self._has_run = job, worker, False
        self.found: dict[_Key, _Copy] = {}
        self.find()
        Copies.current = self

    @classmethod
    def retire(cls) -> None:
        """Lets go of the current job, for a changed one."""
        old, cls.current = cls.current, None
        for copy in old.found.values() if old else ():
            cls.left_off[copy.draw[:2]] = _engine(copy.generator).__reduce__()[2]

    def find(self, is_workers_init: bool = False) -> dict[_Key, _Copy]:
        """One that is new or reseeded begins with its present state. Gives those known before."""
        known, self.found = self.found, {}
        for key, generator in _kept_by(self._job):
            state, copy = state_of(generator), known.get(key)
            if not (copy and copy.generator is generator and copy.latest == state):
                draw = Draw(key, state, self._worker, bool(copy) or is_workers_init)
                copy = _Copy(generator, state, draw)
            elif is_workers_init and not isinstance(generator, np.random.Generator):
                copy.draw = copy.draw._replace(is_reseeded=True)  # perhaps to the state that it had
            self.found[key] = copy
        return known

    def with_draws(self, outcome: Outcome, again: Callable[[], Outcome]) -> Outcome:
        """A generator that the first task made counts as drawn from.

        again: runs the task once more, for when it has repeated a retired copy's draws.
        """
        moved = [key for key, copy in self.found.items() if copy.has_moved()]
        if not self._has_run:
            known, self._has_run = self.find(), True
            made = {key: copy for key, copy in self.found.items() if copy is not known.get(key)}
            for copy in made.values():
                copy.draw = copy.draw._replace(start=_seed(copy.generator) or copy.draw.start)
            if sum(copy.go_on() for copy in made.values()):
                outcome = self.with_draws(again(), again)
            moved += made
        outcome.draws = [self.found[key].draw for key in moved if key in self.found]
        return outcome


def after_set_up(is_workers_init: bool = False) -> None:
    """Call this after code that may make or reseed generators, such as `worker_init`."""
    if copies := Copies.current:
        known = copies.find(is_workers_init)
        for key, copy in copies.found.items():
            if is_workers_init or key not in known:  # A seed from `set_epoch` is left as it is.
                copy.go_on()


@dataclasses.dataclass
class _Twice:
    """Runs a task twice. A generator that it reseeds ends in the same state both times."""

    task: Task

    @property
    def worker(self) -> int | None:
        return self.task.worker

    def __len__(self) -> int:
        return 1

    def part(self, first: int, last: int) -> Self:
        return self

    def run(self, context: WorkerContext) -> Outcome:
        copies = Copies.current
        assert copies is not None

        def whole() -> Outcome:
            for index in range(len(self.task)):
                self.task.part(index, index + 1).run(context)
            return Outcome([])

        copies.with_draws(whole(), whole)
        copies.find()
        return Outcome([[draw.key for draw in copies.with_draws(whole(), whole).draws]])


class Ledger:
    """In the loader: who began with each state of each generator."""

    def __init__(self, shares_with_loader: bool) -> None:
        """`shares_with_loader`: whether batches are also made inline, from the original."""
        self._shares_with_loader = shares_with_loader
        self._workers: dict[tuple[_Key, bytes], int] = {}
        self._sent: set[tuple[_Key, bytes]] = set()
        self._reseeded: set[_Key] = set()

    def note_sent(self, job: Any) -> None:
        self._sent.update((key, state_of(generator)) for key, generator in _kept_by(job))

    def check(self, draws: Sequence[Draw], task: Task, pool: Executor) -> None:
        """Raises `RepeatedDraws` if the task's results may hold a draw that others hold too."""
        suspects = [d.key for d in draws if d.key not in self._reseeded and self._is_shared(d)]
        if not suspects:
            return
        (moved,) = pool.submit(_Twice(task)).result().results or [suspects]
        for path, _ in filter(moved.__contains__, suspects):
            raise RepeatedDraws(
                f"the random generator {path or 'in the dataset'} is copied into each worker, and "
                "every worker would repeat its draws. Draw from random_map's rng or the global "
                "generators, give it a seed for each worker in worker_init, or use workers=0"
            )
        self._reseeded.update(suspects)

    def _is_shared(self, draw: Draw) -> bool:
        is_copy = not draw.is_reseeded and (draw.key, draw.start) in self._sent
        first = self._workers.setdefault((draw.key, draw.start), draw.worker)
        return self._shares_with_loader or is_copy or first != draw.worker
