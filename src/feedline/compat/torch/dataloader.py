"""A stand-in for `torch.utils.data.DataLoader`."""

import contextlib
import copy
import inspect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from torch.utils import data as torch_data

from feedline.common import checks
from feedline.common.objects import instances_in
from feedline.compat.torch import datapipes, epoch_seeded, replay, sharding, state
from feedline.compat.torch.engines import Engines, is_direct, worker_count
from feedline.compat.torch.epoch import Epoch, TorchPlan
from feedline.compat.torch.epoch_start import EpochStart, first_keys, resumed_keys
from feedline.compat.torch.round_robin import RoundRobin
from feedline.compat.torch.sampler_plan import END, DirectPlan, SamplerPlan
from feedline.compat.torch.sources import EpochSetup
from feedline.datasets.epochs import FollowsEpochs
from feedline.datasets.user import subset_rows
from feedline.engine.passes import Pass, Ready
from feedline.engine.stats import Stats
from feedline.execute.context import current
from feedline.plan.ranks import of_job
from feedline.plan.task import Cursor
from feedline.streams.iterables import has_exact_state, load_before_reading, state_before_reading

T = TypeVar("T", covariant=True)
Seeds = tuple[int, int | None]
"""An epoch's seed, and that of its DataPipes."""
_ARGUMENTS = inspect.signature(torch_data.DataLoader).parameters
_SERIALS = itertools.count()
_OWN_PREPARE = "feedline.integrations.accelerate.prepare(accelerator, loader)"


class _Pass(Pass):
    """As PyTorch's iterators do, it has the loader's length."""

    def __init__(self, loader: "DataLoader[Any]", seeds: Seeds | None) -> None:
        super().__init__(lambda: loader._begin(seeds), None)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)


class _Unused(NamedTuple):
    """The newest iterator, what it drew when it was made, and where the one before it stood."""

    ready: Ready
    seeds: Seeds
    earlier: Cursor | None


class DataLoader(torch_data.DataLoader[T]):  # type: ignore[misc]
    """Takes the arguments of PyTorch's, has its attributes, and yields the same batches.

    It adds `state_dict`, `load_state_dict`, `stats` and `close`.

    dataset: a map-style or an iterable dataset. With workers, it must be picklable.
    batch_size: the samples in each batch. With None, samples are not batched.
    shuffle: take the samples in a new order every epoch.
    sampler: an iterable of the keys to load, in place of `shuffle`.
    batch_sampler: an iterable of lists of keys, one list for each batch.
    num_workers: how many processes load batches. With 0, your own does.
    collate_fn: a function from a list of samples to a batch.
    pin_memory: copy batches to pinned memory.
    pin_memory_device: ignored, as in recent versions of PyTorch.
    drop_last: leave out a short final batch.
    timeout: the seconds to wait for a worker's batch before a `TimeoutError`. 0 is no limit.
    worker_init_fn: `fn(worker_id)`, run in each worker before it loads.
    multiprocessing_context: ignored. Workers are always fresh interpreters.
    generator: the `torch.Generator` behind the shuffle and the workers' seeds.
    prefetch_factor: how many batches are made ahead for each worker.
    persistent_workers: keep each worker's copy of the dataset from one epoch to the next.
    in_order: ignored. Batches always come in order.
    shard: `(0, 1)` says that this rank is to load all that its sampler and dataset give. On several
        ranks it is needed unless one of those shows that it is split, as `DistributedSampler` does.
    """

    _left_out_of_workers = True
    _engines: Engines
    _latest: Epoch | None
    _unused: _Unused | None
    _before_look: state.Run | None
    """The run before the latest iterator began, to go back to if that takes only one batch."""
    _has_undone_look = False
    _followers: list[FollowsEpochs] | None
    _is_split: bool | None

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Any = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        shard: tuple[int, int] | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        super().__init__(**options)
        if shard not in (None, (0, 1), [0, 1]):
            raise ValueError(
                f"shard must be None or (0, 1), not {checks.brief(shard)}. To split the data, "
                "pass a DistributedSampler, or use fl.Loader"
            )
        self.shard, self._rows, self._run = shard, subset_rows(dataset), state.Run()
        self._is_replaced = False
        vars(self).update(self._not_running())

    @staticmethod
    def _not_running() -> dict[str, Any]:
        unset = "_latest", "_unused", "_before_look", "_followers", "_is_split"
        return {"_engines": Engines(), **dict.fromkeys(unset)}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **self._not_running(), "_run": copy.copy(self._run)}

    def __iter__(self) -> Any:
        return self._get_iterator()

    def _get_iterator(self) -> Any:
        if self._latest and self._latest.was_a_look and self._before_look:
            self._undo_look(self._before_look)
        seeds = None if self._run.loaded else self._run.draw_seeds(self)
        batches = _Pass(self, seeds)
        self._unused = seeds and _Unused(batches.ready, seeds, self._latest and self._latest.cursor)
        return batches

    def _undo_look(self, before: state.Run) -> None:
        """The seeds that it drew stay drawn, as in PyTorch, unless it began from a state."""
        self._run.next_epoch, self._before_look = before.next_epoch, None
        if before.loaded:
            self._load(before.loaded, epochs_too=False)
            self._has_undone_look = True

    def _begin(self, seeds: Seeds | None) -> Epoch:
        """Called at an iterator's first `next`, with the seeds that it drew when it was made."""
        self._is_split = self._is_split or sharding.require_split(self)
        run, is_iterable = self._run, isinstance(self.dataset, torch_data.IterableDataset)
        before, loaded = copy.copy(run), run.loaded
        if loaded:
            replay.set_globals(loaded["generators"])
        if loaded and (given := loaded["given"]):
            seed, pipe_seed, number = loaded["seed"], loaded["pipe seed"], run.next_epoch
            samplers, at_start = loaded["samplers"], loaded["at the start"]
            keys, workers = resumed_keys(self, loaded), copy.deepcopy(loaded.get("workers"))
        else:
            if loaded:
                replay.restore_own(self, loaded["samplers"], epochs_too=False)
                seeds = loaded.get("drawn seeds")
            (seed, pipe_seed), number, given = seeds or run.draw_seeds(self), self._number(), 0
            samplers, at_start = replay.own_states(self), replay.global_states()
            keys, workers = None, self._first_places()
        run.places = workers["places"] if workers else []
        if not self.persistent_workers or run.worker_seed is None:
            run.worker_seed = seed
        # A persistent worker that has lost its generators would repeat its first epoch's draws.
        is_lost = any(not place.get("generators") for place in run.places)
        setup = EpochSetup(
            next(_SERIALS),
            number,
            seed,
            seed if is_lost else run.worker_seed,
            loaded is not None,
            run.keeps_init_seeds,
            run.draws_by_index,
            of_job()[:2] if self._is_split else (0, 1),
            datapipes.setup_for(self.dataset, pipe_seed),
        )
        start, engine = EpochStart(setup, samplers, at_start), self._engines.idle_for(self)
        plan: TorchPlan
        if is_iterable:
            plan = RoundRobin(engine, start, self, workers, given)
        else:
            kind = DirectPlan if is_direct(engine) else SamplerPlan
            plan = kind(engine, setup, keys or first_keys(self), given, self._length())
        # Only one look in a row is undone, so that a program which only looks gets new batches.
        follows_look = self._has_undone_look or (self._latest and self._latest.was_a_look)
        self._before_look, self._has_undone_look = None if follows_look else before, False
        run.loaded, run.next_epoch, self._is_replaced = None, number + 1, False
        self._latest = epoch = self._engines.lend(Epoch(plan, engine, start, given))
        return epoch

    def _number(self) -> int:
        """The epoch for Feedline's datasets: the count so far, or a later one that the user set."""
        if turn := current.state.turn:  # Another loader reads this one, and resumes it.
            return turn.epoch
        if self._followers is None:
            inner = instances_in(self.dataset)
            self._followers = [each for each in inner if isinstance(each, FollowsEpochs)]
        told = [each.epoch for each in replay.holders(self) if replay.has_epoch(each)]
        told += [each._epoch.number or 0 for each in self._followers]
        return int(max([self._run.next_epoch, *told]))

    def _length(self) -> int | None:
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(self._index_sampler)
        return None

    def _first_places(self) -> Any:
        if not isinstance(self.dataset, torch_data.IterableDataset):
            return {}
        return self._run.first_places(max(worker_count(self), 1), self.persistent_workers)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this, and then builds a loader of its own from this one's attributes."""
        kind = type(self)
        if sharding.may_be_split(self):
            problem = "split data that may be split already"
        elif self._run.loaded:
            problem = "ignore the state that was loaded"
        elif (kind.__iter__, kind._get_iterator) != (DataLoader.__iter__, DataLoader._get_iterator):
            problem = f"ignore how {kind.__name__} iterates"
        else:
            self._is_replaced = True
            return False
        raise ValueError(f"accelerator.prepare would {problem}. Use {_OWN_PREPARE}")

    def _require_in_use(self) -> None:
        if self._is_replaced and (not self._latest or self._latest.has_left_engine):
            raise RuntimeError(
                "accelerator.prepare has replaced this loader, so its state is not that of the "
                f"run. Use {_OWN_PREPARE}"
            )

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, with the global generators as they are now."""
        return state.pack(self._entries())

    def _entries(self, back: bool = False) -> dict[str, Any]:
        """With `back`, those of the state before the latest batch."""
        self._require_in_use()
        if self._run.loaded:
            return self._run.loaded
        entries = self._identity() | self._run.saved() | {"generators": replay.global_states()}
        entries["order seed"] = epoch_seeded.seed_of(self)
        latest, unused = self._latest, self._unused
        cursor, drawn = latest.cursor if latest else END, None
        if back and latest and (before := latest.before_latest()):
            entries |= latest.saved(before)
            if not before.position:  # The epoch will begin again, and must draw the same order.
                drawn = [entries["seed"], entries["pipe seed"]]
                entries |= {"generators": entries["at the start"], "drawn seeds": drawn}
            return entries
        is_waiting = unused and not (unused.ready.epoch is not None or unused.ready.is_dropped)
        if unused and is_waiting and unused.earlier == (latest and cursor):
            drawn = list(unused.seeds)
        elif latest and cursor.position:
            return entries | latest.saved(cursor)
        dataset = self.dataset
        has_own = isinstance(dataset, torch_data.IterableDataset) and has_exact_state(dataset)
        return entries | {
            "given": 0,
            "drawn seeds": drawn,
            "epoch": self._run.next_epoch,
            "samplers": replay.own_states(self),
            "dataset": state_before_reading(dataset) if has_own else None,
            "workers": self._first_places(),
        }

    def _state_before_latest(self) -> dict[str, Any]:
        """For trainers that take a batch before they train on the one before it."""
        return state.pack(self._entries(back=True))

    def _end_epoch(self) -> None:
        """For trainers, which end epochs early. The next pass begins the next, from no state."""
        if self._run.loaded and self._run.loaded["given"]:
            self._begin(None).ready.is_dropped = True
        self._before_look = None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next iterator goes on from there, and sets the global generators as saved.

        state_dict: what `state_dict()` gave on this rank.
        """
        self._require_in_use()
        # The samplers' epochs are set now, so that a later set_epoch has the last word.
        self._load(state.unpack(state_dict, self._identity()), epochs_too=True)

    def _load(self, entries: dict[str, Any], epochs_too: bool) -> None:
        epoch_seeded.set_seed(self, entries.get("order seed"))
        self._run, self._latest, self._unused = state.Run.of(entries), None, None
        self._has_undone_look = False
        replay.restore_own(self, entries["samplers"], epochs_too)
        if entries.get("dataset") is not None:
            load_before_reading(self.dataset, entries["dataset"])

    def _identity(self) -> dict[str, Any]:
        return state.identity(self, self._rows, worker_count(self))

    def stats(self) -> Stats:
        """As `Loader.stats`."""
        return self._engines.stats(self)

    def close(self) -> None:
        """Stop the workers. Iterating starts new ones."""
        self._engines.close()
