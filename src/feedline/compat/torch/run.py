"""What the stand-in keeps from epoch to epoch, and how each epoch begins from that."""

import contextlib
import copy
import functools
import itertools
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from feedline.common.objects import instances_in
from feedline.compat.torch import datapipes, epoch_seeded, replay, sharding
from feedline.compat.torch.direct_plan import DirectPlan
from feedline.compat.torch.engines import Engines, is_direct, worker_count
from feedline.compat.torch.epoch import Epoch, TorchPlan
from feedline.compat.torch.epoch_start import EpochStart, first_keys, resumed_keys
from feedline.compat.torch.round_robin import RoundRobin
from feedline.compat.torch.sampler_plan import END, SamplerPlan
from feedline.compat.torch.sources import EpochSetup
from feedline.datasets.epochs import FollowsEpochs, needs_the_epoch
from feedline.engine import refusals
from feedline.engine.fingerprint import changed_kinds, fingerprint, refuse_changed
from feedline.engine.passes import Pass, Ready
from feedline.execute.context import current
from feedline.plan.randomness import derive
from feedline.plan.task import Cursor
from feedline.streams.iterables import has_exact_state, load_before_reading, state_before_reading

Seeds = tuple[int, int | None]
"""An epoch's seed, and that of its DataPipes."""
_SERIALS = itertools.count()


class _Pass(Pass):
    """As PyTorch's iterators do, it has the loader's length."""

    def __init__(self, loader: Any, seeds: Seeds | None) -> None:
        super().__init__(lambda: loader._feedline_run.begin(loader, seeds), None)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)


class _Unused(NamedTuple):
    """The newest iterator, what it drew when it was made, and where the one before it stood."""

    ready: Ready
    seeds: Seeds
    earlier: Cursor


class Run:
    """Its methods are passed the loader: in a cycle, workers would outlive its last reference."""

    def __init__(self) -> None:
        self.loaded: dict[str, Any] | None = None
        """The entries of a state, until an iterator has begun from it."""
        self._next_epoch, self._keeps_init_seeds, self._draws_by_index = 0, True, False
        self._was_told_epoch = False
        self._seeds: list[int] = []
        """The latest epoch's seed, once persistent workers have had one."""
        self._worker_seed: int | None = None
        self._places: list[dict[str, Any]] = []
        """Where an IterableDataset's workers stood last."""
        self._set_not_running()

    def _set_not_running(self) -> None:
        self.engines = Engines()
        self.latest: Epoch | None = None
        self._unused: _Unused | None = None
        self._before_look: tuple[int, dict[str, Any] | None] | None = None
        """The next epoch and the loaded state before the latest iterator, which may be a look."""
        self._follows_look = False
        self._followers: list[FollowsEpochs] | None = None
        self._shard = 0, 1

    def at_rest(self) -> "Run":
        """A copy without iterators or workers."""
        twin = copy.copy(self)
        twin._set_not_running()
        return twin

    def new_pass(self, loader: Any) -> Pass:
        self._undo_look(loader)
        seeds = None if self.loaded else self._draw_seeds(loader)
        batches = _Pass(loader, seeds)
        self._unused = seeds and _Unused(batches.ready, seeds, self._cursor())
        return batches

    def begin(self, loader: Any, seeds: Seeds | None) -> Epoch:
        """Called at an iterator's first `next`, with the seeds that it drew when it was made."""
        if self._shard[1] == 1:
            self._shard = sharding.checked_shard(loader)
        if loaded := self.loaded:
            if loaded["given"] and (rows := loaded.get("fingerprint")):
                refuse_changed(changed_kinds(rows, fingerprint(loader.dataset)))
            replay.set_globals(loaded["generators"])
        if loaded and (given := loaded["given"]):
            seed, pipe_seed, number = loaded["seed"], loaded["pipe seed"], self._next_epoch
            samplers, at_start = loaded["samplers"], loaded["at the start"].copy
            keys, workers = resumed_keys(loader, loaded), copy.deepcopy(loaded.get("workers"))
        else:
            if loaded:
                replay.restore_own(loader, loaded["samplers"], epochs_too=False)
                seeds = loaded.get("drawn seeds")
            (seed, pipe_seed), number = seeds or self._draw_seeds(loader), self._number(loader)
            samplers = replay.own_states(loader)
            at_start = functools.partial(replay.as_saved, replay.capture())
            given, keys, workers = 0, None, self._first_places(loader)
        self._places = workers["places"] if workers else []
        start = EpochStart(self._setup(loader, number, seed, pipe_seed), samplers, at_start)
        engine = self.engines.idle_for(loader)
        plan: TorchPlan
        if workers:
            plan = RoundRobin(engine, start, loader, workers, given)
        else:
            kind = DirectPlan if is_direct(engine) else SamplerPlan
            plan = kind(engine, start.setup, keys or first_keys(loader), given, _length(loader))
        # Only one look in a row is undone, so that a program which only looks gets new batches.
        self._before_look = None if self._follows_look else (self._next_epoch, loaded)
        self.loaded, self._next_epoch = None, number + 1
        self.latest = self.engines.lend(Epoch(plan, engine, start, given))
        return self.latest

    def set_epoch(self, loader: Any, epoch: int) -> None:
        """The next pass is that epoch, unless a loaded state says otherwise."""
        self._was_told_epoch = True
        if self._before_look and self._before_look[0] == epoch:
            self._undo_look(loader)
        if not self.loaded:
            self._next_epoch, self._before_look = epoch, None

    def end_epoch(self, loader: Any) -> None:
        if self.loaded and self.loaded["given"]:
            self.loaded.pop("fingerprint", None)  # No row of that epoch will be read.
            self.begin(loader, None).ready.is_dropped = True
        self._before_look = None

    def save(self, loader: Any, before_latest: bool) -> dict[str, Any]:
        """A state's entries, but for the loader's identity."""
        if self.loaded:
            return self.loaded
        entries: dict[str, Any] = {
            "seeds": self._seeds,
            "worker seed": self._worker_seed,
            "init seeds": self._keeps_init_seeds,
            "draws by index": self._draws_by_index,
            "order seed": epoch_seeded.seed_of(loader),
            "generators": replay.global_states(),
        }
        latest, unused = self.latest, self._unused
        if before_latest and latest and (before := latest.before_latest()):
            entries |= latest.saved(before, loader.dataset)
            if not before.position:  # The epoch will begin again, and must draw the same order.
                seeds = [entries["seed"], entries["pipe seed"]]
                entries |= {"generators": entries["at the start"], "drawn seeds": seeds}
            return entries
        cursor, drawn = self._cursor(), None
        is_waiting = unused and unused.ready.epoch is None and not unused.ready.is_dropped
        if unused and is_waiting and unused.earlier == cursor:
            drawn = list(unused.seeds)
        elif latest and cursor.position:
            return entries | latest.saved(cursor, loader.dataset)
        has_own = isinstance(loader.dataset, IterableDataset) and has_exact_state(loader.dataset)
        return entries | {
            "given": 0,
            "drawn seeds": drawn,
            "epoch": self._next_epoch,
            "samplers": replay.own_states(loader),
            "dataset": state_before_reading(loader.dataset) if has_own else None,
            "workers": self._first_places(loader),
        }

    def load(self, loader: Any, entries: dict[str, Any], epochs_too: bool = True) -> None:
        """The samplers' epochs are set now, so that a later `set_epoch` has the last word."""
        epoch_seeded.set_seed(loader, entries.get("order seed"))
        self.loaded, self.latest, self._unused, self._before_look = entries, None, None, None
        self._next_epoch, self._seeds = entries["epoch"], entries["seeds"]
        self._keeps_init_seeds = entries["init seeds"]
        self._draws_by_index = entries["draws by index"]
        self._worker_seed, self._follows_look = entries["worker seed"], False
        self._places = entries.get("workers", {}).get("places", [])
        replay.restore_own(loader, entries["samplers"], epochs_too)
        if entries.get("dataset") is not None:
            load_before_reading(loader.dataset, entries["dataset"])

    def __del__(self) -> None:
        if self._next_epoch == 1 and self.latest and self.latest.ready.is_over:
            for data in self._followers or ():
                refusals.note_spent(data, Run)

    def _cursor(self) -> Cursor:
        return self.latest.cursor if self.latest else END

    def _undo_look(self, loader: Any) -> None:
        """The seeds that a look drew stay drawn, as in PyTorch, unless it began from a state."""
        if self.latest is None:
            return
        if (was_a_look := self.latest.was_a_look) and self._before_look:
            (self._next_epoch, loaded), self._before_look = self._before_look, None
            if loaded:
                self.load(loader, loaded, epochs_too=False)
        self._follows_look = was_a_look

    def _draw_seeds(self, loader: Any) -> Seeds:
        """They are drawn just when PyTorch would draw them."""
        pipe_seed = datapipes.shared_seed(loader)
        if self._seeds:
            self._seeds = [derive(self._seeds[0], "epoch") >> 1]
            return self._seeds[0], pipe_seed
        seed = datapipes.draw_seed(loader.generator)
        if loader.num_workers:
            datapipes.shared_seed(loader)
        self._seeds = [seed] if loader.persistent_workers else []
        return seed, pipe_seed

    def _number(self, loader: Any) -> int:
        """The epoch for Feedline's datasets: the count so far, or a later one that the user set."""
        if turn := current.state.turn:  # Another loader reads this one, and resumes it.
            return turn.epoch
        if self._followers is None:
            inner = instances_in(loader.dataset)
            self._followers = [each for each in inner if isinstance(each, FollowsEpochs)]
        told = [each.epoch for each in replay.holders(loader) if replay.has_epoch(each)]
        told += [n for each in self._followers if (n := each._epoch.number) is not None]
        is_known = told or self._next_epoch or self.loaded or self._was_told_epoch
        for data in () if is_known else self._followers:
            if needs_the_epoch(data._node) and refusals.is_spent(data, Run):
                raise ValueError(
                    "an earlier DataLoader gave one epoch of this mix, and this one would repeat "
                    "its rows. Keep one loader for all epochs, or call the data's set_epoch(epoch)"
                )
        return int(max([self._next_epoch, *told]))

    def _setup(self, loader: Any, number: int, seed: int, pipe_seed: int | None) -> EpochSetup:
        if not loader.persistent_workers or self._worker_seed is None:
            self._worker_seed = seed
        # A persistent worker that has lost its generators would repeat its first epoch's draws.
        is_lost = any(not place.get("generators") for place in self._places)
        return EpochSetup(
            serial=next(_SERIALS),
            number=number,
            seed=seed,
            worker_seed=seed if is_lost else self._worker_seed,
            is_resumed=self.loaded is not None,
            keeps_init_seeds=self._keeps_init_seeds,
            draws_by_index=self._draws_by_index,
            shard=self._shard,
            pipes=datapipes.setup_for(loader.dataset, pipe_seed),
        )

    def _first_places(self, loader: Any) -> Any:
        """Where an IterableDataset's workers begin the next epoch. Persistent ones carry on."""
        if not isinstance(loader.dataset, IterableDataset):
            return {}
        places: list[dict[str, Any]] = [
            {"given": 0, "first": None, "own": None} for _ in range(max(worker_count(loader), 1))
        ]
        for place, last in zip(places, self._places if loader.persistent_workers else ()):
            if last.get("ended") or not last["given"]:
                place.update(copy.deepcopy({key: last.get(key) for key in ("own", "generators")}))
        return {"turn": 0, "places": places}


def _length(loader: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(loader._index_sampler)
    return None
