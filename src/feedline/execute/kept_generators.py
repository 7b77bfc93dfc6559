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
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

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


class Repeats(RuntimeError):
    """Workers would repeat each other's draws."""


def global_generators() -> list[Any]:
    """Feedline seeds these itself, so they are never copied."""
    python, numpy = random.random, np.random.random
    found = [python.__self__, numpy.__self__, np.random.get_bit_generator()]  # type: ignore[attr-defined]
    return found + ([torch.default_generator] if (torch := sys.modules.get("torch")) else [])


def _kept_by(job: Any) -> Iterator[tuple[_Key, Any]]:
    counts, shared = collections.Counter[str](), set(map(id, global_generators()))
    for value, path, *_ in reach(job):
        is_kept = is_generator(value) and not isinstance(value, random.SystemRandom)
        if is_kept and id(value) not in shared:
            yield (path, counts[path]), value
            counts[path] += 1


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif isinstance(generator, np.random.BitGenerator):
        state = generator.state
    else:
        state = generator.get_state().numpy()
    return hashlib.blake2b(pickle.dumps(state), digest_size=16).digest()


def _seed(generator: Any) -> bytes | None:
    """What a generator was made from, if it remembers. That is the same after any draws."""
    if hasattr(generator, "initial_seed"):
        return repr(generator.initial_seed()).encode()
    seeds = getattr(getattr(generator, "bit_generator", generator), "seed_seq", None)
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

    def __init__(self, job: Any, worker: int) -> None:
        self._job, self._worker, self._has_run = job, worker, False
        self._copies: dict[_Key, _Copy] = {}
        self.find()
        Copies.current = self

    def find(self, is_workers_init: bool = False) -> None:
        """A generator that is new, or has been reseeded, begins with the state that it has now."""
        known, self._copies = self._copies, {}
        for key, generator in _kept_by(self._job):
            state, copy = _state(generator), known.get(key)
            if not (copy and copy.generator is generator and copy.latest == state):
                copy = _Copy(generator, state, state, bool(copy) or is_workers_init)
            elif is_workers_init and not isinstance(generator, np.random.Generator):
                copy.is_reseeded = True  # Its `seed` may have set the state that it had already.
            self._copies[key] = copy

    def states(self) -> dict[_Key, bytes]:
        return {key: _state(copy.generator) for key, copy in self._copies.items()}

    def draws(self) -> list[Draw]:
        """Those since the last call. A generator that the first task made counts as drawn from."""
        moved = []
        for key, state in self.states().items():
            if state != self._copies[key].latest:
                self._copies[key].latest = state
                moved.append(key)
        if not self._has_run:
            known, self._has_run = self._copies, True
            self.find()
            for key, copy in self._copies.items():
                if copy is not known.get(key):
                    copy.start = _seed(copy.generator) or copy.start
                    moved.append(key)
        copies = ((key, self._copies[key]) for key in moved if key in self._copies)
        return [Draw(key, copy.start, self._worker, copy.is_reseeded) for key, copy in copies]


def after_set_up(is_workers_init: bool = False) -> None:
    """Call this after code that may make or reseed generators, such as `worker_init`."""
    if Copies.current:
        Copies.current.find(is_workers_init)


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
        self._run_whole(context)
        copies.draws()
        copies.find()
        self._run_whole(context)
        return Outcome([[draw.key for draw in copies.draws()]])

    def _run_whole(self, context: WorkerContext) -> None:
        for index in range(len(self.task)):
            self.task.part(index, index + 1).run(context)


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
        """Raises `Repeats` if the task's results may hold a draw that others hold too."""
        suspects = [d.key for d in draws if d.key not in self._reseeded and self._is_shared(d)]
        if not suspects:
            return
        (moved,) = pool.submit(_Twice(task)).result().results or [suspects]
        for path, _ in filter(moved.__contains__, suspects):
            raise Repeats(
                f"the random generator {path or 'in the dataset'} is copied into each worker, and "
                "every worker would repeat its draws. Draw from random_map's rng or the global "
                "generators, give it a seed for each worker in worker_init, or use workers=0"
            )
        self._reseeded.update(suspects)

    def _is_shared(self, draw: Draw) -> bool:
        is_copy = not draw.is_reseeded and (draw.key, draw.start) in self._sent
        first = self._workers.setdefault((draw.key, draw.start), draw.worker)
        return self._shares_with_loader or is_copy or first != draw.worker
