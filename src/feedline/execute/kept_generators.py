"""Notices a random generator that a job keeps, and whose copies in workers would repeat each other.

Holding one is no fault. The evidence is that a worker drew from it, that its copy began as another
did, and that the code does not reseed it before drawing.
"""

import collections
import dataclasses
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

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


def _state(generator: Any) -> bytes:
    if isinstance(generator := _engine(generator), random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, np.random.BitGenerator):
        state = generator.state
    else:
        state = generator.get_state().numpy()
    return hashlib.blake2b(pickle.dumps(state), digest_size=16).digest()


def _seed(generator: Any) -> bytes | None:
    """What a generator was made from, if it remembers. That is the same after any draws."""
    if hasattr(generator, "initial_seed"):
        return repr(generator.initial_seed()).encode()
    seeds = getattr(_engine(generator), "seed_seq", None)
    return repr(seeds).encode() if isinstance(seeds, np.random.SeedSequence) else None


@dataclasses.dataclass
class _Copy:
    generator: Any
    start: bytes
    latest: bytes
    is_reseeded: bool


class Copies:
    """A worker's copies of its job's generators. A worker process has one of these at a time."""

    current: "Copies | None" = None
    left_off: ClassVar[dict[tuple[_Key, bytes], Any]] = {}
    """The last states of the copies that a change of the job has replaced, by where each began."""

    def __init__(self, job: Any, worker: int) -> None:
        self._job, self._worker, self._has_run = job, worker, False
        self._copies: dict[_Key, _Copy] = {}
        self.find()
        Copies.current = self

    @classmethod
    def retire(cls) -> None:
        """Lets go of the current job, for a changed one."""
        old, cls.current = cls.current, None
        for key, copy in old._copies.items() if old else ():
            cls.left_off[key, copy.start] = _engine(copy.generator).__reduce__()[2]

    def find(self, is_workers_init: bool = False) -> list[_Key]:
        """A generator that is new, or has been reseeded, begins with the state that it has now.

        Gives those that are new, or after `worker_init` all.
        """
        known, self._copies, new = self._copies, {}, []
        for key, generator in _kept_by(self._job):
            state, copy = _state(generator), known.get(key)
            if is_workers_init or not copy:
                new.append(key)
            if not (copy and copy.generator is generator and copy.latest == state):
                copy = _Copy(generator, state, state, bool(copy) or is_workers_init)
            elif is_workers_init and not isinstance(generator, np.random.Generator):
                copy.is_reseeded = True  # Its `seed` may have set the state that it had already.
            self._copies[key] = copy
        return new

    def go_on(self, keys: list[_Key]) -> bool:
        """Those that begin as a retired copy did go on where it left off. False if none does."""
        starts = [(key, self._copies[key].start) for key in keys]
        for key, start in (repeats := list(filter(self.left_off.__contains__, starts))):
            _engine(generator := self._copies[key].generator).__setstate__(
                self.left_off[key, start]
            )
            self._copies[key].latest = _state(generator)
        return bool(repeats)

    def with_draws(self, outcome: Outcome, again: Callable[[], Outcome]) -> Outcome:
        """A generator that the first task made counts as drawn from.

        again: runs the task once more, for when it has repeated a retired copy's draws.
        """
        moved = self._moved()
        if not self._has_run:
            known, self._has_run = self._copies, True
            self.find()
            made = [key for key, copy in self._copies.items() if copy is not known.get(key)]
            for copy in map(self._copies.__getitem__, made):
                copy.start = _seed(copy.generator) or copy.start
            moved += made
            if self.go_on(made):
                outcome = again()
                self._moved()
        copies = ((key, self._copies[key]) for key in moved if key in self._copies)
        outcome.draws = [Draw(k, copy.start, self._worker, copy.is_reseeded) for k, copy in copies]
        return outcome

    def _moved(self) -> list[_Key]:
        """Those that were drawn from since the last call."""
        moved = []
        for key, copy in self._copies.items():
            if (state := _state(copy.generator)) != copy.latest:
                copy.latest = state
                moved.append(key)
        return moved


def after_set_up(is_workers_init: bool = False) -> None:
    """Call this after code that may make or reseed generators, such as `worker_init`."""
    if copies := Copies.current:
        copies.go_on(copies.find(is_workers_init))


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
        """`shares_with_loader`: whether this process draws too, from wherever its copy stands."""
        self._shares_with_loader = shares_with_loader
        self._workers: dict[tuple[_Key, bytes], int] = {}
        self._sent: set[tuple[_Key, bytes]] = set()
        self._reseeded: set[_Key] = set()

    def note_sent(self, job: Any) -> None:
        self._sent.update((key, _state(generator)) for key, generator in _kept_by(job))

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
