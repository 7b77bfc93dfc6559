"""A stand-in for `torch.utils.data.DataLoader`."""

import copy
import inspect
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils import data as torch_data

from feedline.common import checks
from feedline.compat.torch import datapipes, epoch_seeded, prepared, replay
from feedline.compat.torch.engines import engine_for
from feedline.compat.torch.epoch import Epoch
from feedline.compat.torch.progress import Progress
from feedline.compat.torch.round_robin import RoundRobin
from feedline.compat.torch.sampler_plan import SampledBatches
from feedline.datasets.outside import FollowsEpochs
from feedline.datasets.user import subset_rows
from feedline.engine.engine import LoaderEngine
from feedline.engine.stats import Stats
from feedline.plan.randomness import derive
from feedline.streams.iterables import has_exact_state, load_before_reading, state_before_reading

T = TypeVar("T", covariant=True)
FORMAT = 1
_ARGUMENTS = inspect.signature(torch_data.DataLoader).parameters
_NOT_RUNNING = dict.fromkeys(("_engine", "_running", "_at_its_length", "_drawn_seeds"))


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
    """

    _left_out_of_workers = True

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
    ) -> None:
        options = {name: value for name, value in locals().items() if name in _ARGUMENTS}
        super().__init__(**options)
        self._rows = subset_rows(dataset)
        self._set_unused()

    def _set_unused(self) -> None:
        self._idle: list[tuple[object, LoaderEngine]] = []
        """Engines that no iterator holds, each with the fingerprint of what it was built from."""
        self._engine: LoaderEngine | None = None
        self._running: tuple[Progress, SampledBatches | RoundRobin] | None = None
        """The latest iterator's epoch, until it ends."""
        self._at_its_length: tuple[Progress, int] | None = None
        """The latest epoch and its length, if it ended as its last batch was given."""
        self._loaded: dict[str, Any] | None = None
        self._seeds: list[int] = []
        """The latest epoch's seed, once persistent workers have had one."""
        self._drawn_seeds: tuple[int, int | None] | None = None
        """What the latest iterator drew when it was made, until it is dropped or any is used."""
        self._worker_seed: int | None = None
        self._last_workers: dict[str, Any] = {}
        self._next_epoch, self._keeps_init_seeds = 0, True
        self._epoch_datasets: list[FollowsEpochs] | None = None
        self._has_checked_ranks = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **_NOT_RUNNING, "_idle": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In older pickles one of PyTorch's loaders holds the attributes.
        older = getattr(state.pop("_settings", None), "__dict__", {})
        self._set_unused()
        self.__dict__.update(older | _NOT_RUNNING | state, _has_checked_ranks=False)

    def __iter__(self) -> Any:
        return self._get_iterator()

    def _get_iterator(self) -> Any:
        return Epoch(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate keeps a loader that says yes. This question is all that it tells one."""
        caller = sys._getframe(1)
        if caller.f_code.co_qualname != "Accelerator.prepare_data_loader":
            return isinstance(self, prepared.Prepared)
        arguments = caller.f_locals
        return prepared.adopt(self, arguments["self"], arguments.get("device_placement"))

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, with the global generators as they are now."""
        if self._loaded:
            return copy.deepcopy(self._loaded)
        state = self._lasting_state()
        if self._running and (batches := self._running[1]).given and not self._drawn_seeds:
            plan = batches.plan if isinstance(batches, SampledBatches) else None
            latest = plan.keys_at(batches.given - 1) if plan else None
            return state | self._running[0].saved(batches.given, latest)
        dataset = self.dataset
        has_own = isinstance(dataset, torch_data.IterableDataset) and has_exact_state(dataset)
        return state | {
            "given": 0,
            "drawn seeds": self._drawn_seeds and [*self._drawn_seeds],
            "epoch": self._next_epoch,
            "samplers": replay.own_states(self),
            "dataset": state_before_reading(dataset) if has_own else None,
            "workers": self._first_places(),
        }

    def _state_before_latest(self) -> dict[str, Any]:
        """The state for a trainer that has read one batch ahead."""
        running = self._running
        latest = (running[0], running[1].given) if running else self._at_its_length
        if not latest or latest[1] == latest[0].given:
            return DataLoader.state_dict(self)
        progress, given = latest
        state = self._lasting_state() | progress.saved(given - 1, None)
        if running and isinstance(running[1], RoundRobin):
            state["workers"] = running[1].workers_before_latest()
        if given == 1:  # The epoch will begin again, and must draw the same order.
            state["generators"] = progress.at_start
        # That batch's keys are forgotten by now, so the order goes unchecked.
        return state | {"latest keys": None, "drawn seeds": [state["seed"], state["pipe seed"]]}

    def _lasting_state(self) -> dict[str, Any]:
        order_seed = epoch_seeded.seed_of(self)
        return {
            **self._identity(),
            **({} if order_seed is None else {"order seed": order_seed}),
            "generators": replay.global_states(),
            "seeds": [*self._seeds],
            "worker seed": self._worker_seed,
            "init seeds": self._keeps_init_seeds,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next iterator goes on from there, and sets the global generators as saved.

        state_dict: what `state_dict()` gave on this rank.
        """
        if not isinstance(state_dict, Mapping) or "feedline dataloader" not in state_dict:
            raise ValueError(f"this is no state of a DataLoader: {checks.brief(state_dict)}")
        differences = [
            f"{key} {state_dict.get(key)!r} in the state, but {value!r} here"
            for key, value in self._identity().items()
            if state_dict.get(key) != value
        ]
        if differences:
            raise ValueError(f"the state is from another loader: {'; '.join(differences)}")
        epoch_seeded.set_seed(self, state_dict.get("order seed"))
        state = self._loaded = copy.deepcopy(dict(state_dict))
        self._running, self._at_its_length, self._seeds = None, None, state["seeds"]
        # A state may lack these keys, and then goes on as it would have without them.
        self._next_epoch, self._worker_seed = state.get("epoch", 0), state.get("worker seed")
        self._keeps_init_seeds = state.get("init seeds", False)
        self._last_workers = state.get("workers", {})
        # Now, so that a later set_epoch has the last word between epochs.
        replay.restore_own(self, state["samplers"], epochs_too=True)
        if state.get("dataset") is not None:
            load_before_reading(self.dataset, state["dataset"])

    def stats(self) -> Stats:
        """As `Loader.stats`."""
        return (self._engine or engine_for(self)).tally.stats()

    def close(self) -> None:
        """Stop the workers. Iterating starts new ones."""
        for engine in filter(None, (self._engine, *(engine for _, engine in self._idle))):
            engine.close()
        self._idle.clear()

    def _draw_seeds(self) -> tuple[int, int | None]:
        """An epoch's seed, and that of its DataPipes, drawn just when PyTorch would draw them."""
        pipe_seed = datapipes.shared_seed(self)
        if self._seeds:
            self._seeds = [derive(self._seeds[0], "epoch") >> 1]
            return self._seeds[0], pipe_seed
        seed = datapipes.draw_seed(self.generator)
        if self.num_workers:
            datapipes.shared_seed(self)
        self._seeds = [seed] if self.persistent_workers else []
        return seed, pipe_seed

    def _first_places(self) -> dict[str, Any]:
        """Where an IterableDataset's workers begin the next epoch. Persistent ones carry on."""
        if not isinstance(self.dataset, torch_data.IterableDataset):
            return {}
        places: list[dict[str, Any]] = [
            {"given": 0, "first": None, "own": None} for _ in range(max(self.num_workers, 1))
        ]
        for place, last in zip(places, self._last_workers.get("places", ())):
            if self.persistent_workers and (last.get("ended") or not last["given"]):
                place.update(copy.deepcopy({key: last.get(key) for key in ("own", "generators")}))
        return {"turn": 0, "places": places}

    def _identity(self) -> dict[str, Any]:
        is_iterable = isinstance(self.dataset, torch_data.IterableDataset)
        has_length = hasattr(self.dataset, "__len__") and not is_iterable
        return {
            "feedline dataloader": FORMAT,
            "length": len(self.dataset) if has_length else None,
            "rows": self._rows,
            "batch_size": self.batch_size,
            "iterating workers": max(self.num_workers, 1) if is_iterable else None,
            "kinds": [
                [s["type"], "generator" in s]
                for s in replay.own_states(self)[1:]
                if s["type"] != epoch_seeded.EpochSeeded.__name__
            ],
        }
