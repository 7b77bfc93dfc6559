"""A stand-in for `torch.utils.data.DataLoader`."""

import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

import torch
from torch.utils import data as torch_data
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.common import checks
from feedline.compat.torch import replay
from feedline.compat.torch.engines import Engine, engines_for
from feedline.compat.torch.inherited import fingerprint
from feedline.compat.torch.progress import Progress
from feedline.compat.torch.round_robin import Turns
from feedline.datasets.user import subset_rows
from feedline.engine.stats import Stats
from feedline.plan.randomness import derive
from feedline.plan.ranks import of_job

T = TypeVar("T", covariant=True)
FORMAT = 1


class DataLoader(Generic[T]):
    """Takes the arguments of PyTorch's, has its attributes, and yields the same batches.

    It adds `state_dict`, `load_state_dict`, `stats` and `close`.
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
        options = {name: value for name, value in locals().items() if name != "self"}
        # PyTorch's own checks the arguments and holds the attributes. It is never iterated.
        self._settings = torch_data.DataLoader(**options)
        self._rows = subset_rows(dataset)
        self._idle: list[tuple[object, list[Engine]]] = []
        self._engines: list[Engine] = []
        self._progress: Progress | None = None
        self._loaded: dict[str, Any] | None = None
        self._seeds: list[int] = []
        """Of the latest epoch, once persistent workers have had one."""
        _warn_if_unsharded(self._settings)

    def __getattr__(self, name: str) -> Any:
        if name == "_settings" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._settings, name)

    def __setattr__(self, name: str, value: Any) -> None:
        settings = vars(self).get("_settings")
        if not name.startswith("_") and name in getattr(settings, "__dict__", ()):
            setattr(settings, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": [], "_engines": [], "_progress": None}

    def __len__(self) -> int:
        return len(self._settings)

    def __iter__(self) -> Iterator[Any]:
        return _Epoch(self)

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, with the global generators as they are now."""
        if self._loaded:
            return copy.deepcopy(self._loaded)
        state = {**self._identity(), "generators": replay.global_states(), "seeds": [*self._seeds]}
        progress = self._progress
        if progress and progress.given and not progress.has_ended:
            latest = None if progress.workers else self._engines[0].plan.keys_at(progress.given - 1)
            return state | progress.saved(progress.latest if latest is None else latest)
        return state | {"given": 0, "samplers": replay.own_states(self._settings)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next iterator goes on from there, and sets the global generators as saved."""
        if not isinstance(state_dict, Mapping) or "feedline dataloader" not in state_dict:
            raise ValueError(f"this is no state of a DataLoader: {checks.brief(state_dict)}")
        differences = [
            f"{key} {state_dict.get(key)!r} in the state, but {value!r} here"
            for key, value in self._identity().items()
            if state_dict.get(key) != value
        ]
        if differences:
            raise ValueError(f"the state is from another loader: {'; '.join(differences)}")
        self._loaded, self._progress = copy.deepcopy(dict(state_dict)), None
        # Now, so that a later set_epoch has the last word between epochs.
        replay.restore_own(self._settings, state_dict["samplers"], epochs_too=True)

    def stats(self) -> Stats:
        """As `Loader.stats`. For an IterableDataset, those of the first worker."""
        return (self._engines or engines_for(self._settings))[0].feed.stats()

    def close(self) -> None:
        """Stop the workers. Iterating starts new ones."""
        for engine in itertools.chain(self._engines, *(engines for _, engines in self._idle)):
            engine.feed.close()
        self._idle.clear()

    def _next_seed(self) -> int:
        """DeferredColumn just when PyTorch would, so that one seed gives the same epochs."""
        settings = self._settings
        if self._seeds:
            self._seeds = [derive(self._seeds[0], "epoch") >> 1]
            return self._seeds[0]
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=settings.generator))
        self._seeds = [seed] if settings.persistent_workers else []
        return seed

    def _identity(self) -> dict[str, Any]:
        settings = self._settings
        is_iterable = isinstance(settings.dataset, torch_data.IterableDataset)
        has_length = hasattr(settings.dataset, "__len__") and not is_iterable
        return {
            "feedline dataloader": FORMAT,
            "length": len(settings.dataset) if has_length else None,
            "rows": self._rows,
            "batch_size": settings.batch_size,
            "iterating workers": max(settings.num_workers, 1) if is_iterable else None,
            "kinds": [[s["type"], "generator" in s] for s in replay.own_states(settings)[1:]],
        }


class _Epoch:
    """It begins at its first `next`. Any number may run at once, each with engines of its own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader, self._settings = loader, loader._settings
        self._held: tuple[object, list[Engine]] | None = None
        self._batches: Any = None
        self._length: int | None = None
        self._progress: Progress | None = None
        self._pins = self._settings.pin_memory and torch.accelerator.is_available()
        self._seed = None if loader._loaded else loader._next_seed()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._settings)

    def __next__(self) -> Any:
        progress = self._progress or self._begin()
        try:
            if self._batches is None:
                assert self._held is not None
                self._batches = self._held[1][0].batches_from(progress.given)
            batch = next(self._batches)
        except StopIteration:
            self._end()
            raise
        except Exception as error:  # As in PyTorch, the next call goes on with the next batch.
            _advise(error)
            progress.given += 1
            self._batches = self._batches if isinstance(self._batches, Turns) else None
            raise
        progress.given += 1
        # Trainers stop at the length, without asking for one more batch.
        if (
            progress.given == self._length
            and self._held
            and self._held[1][0].plan.ends_at(progress.given)
        ):
            self._end()
        return pin_memory(batch) if self._pins else batch

    def _begin(self) -> Progress:
        loader, settings = self._loader, self._settings
        loaded = loader._loaded
        if loaded:
            loader._seeds = loaded["seeds"]
            replay.set_globals(loaded["generators"])
            if not loaded["given"]:
                replay.restore_own(settings, loaded["samplers"], epochs_too=False)
                loaded, self._seed = None, None
        seed = (
            loaded["seed"] if loaded else loader._next_seed() if self._seed is None else self._seed
        )
        progress = Progress(settings, seed, loaded)
        try:
            now = fingerprint(settings)
        except TypeError as error:
            _advise(error)
            raise
        while loader._idle and not self._held:
            mark, engines = loader._idle.pop()
            self._held = (mark, engines) if mark == now else None
        self._held = self._held or (now, engines_for(settings))
        engines = loader._engines = self._held[1]
        if isinstance(settings.dataset, torch_data.IterableDataset):
            before = progress.at_start if loaded and not settings.num_workers else None
            self._batches = Turns(engines, seed, progress.workers, before)
        else:
            engines[0].plan.begin(progress.keys, progress.seed, progress.given)
            with contextlib.suppress(TypeError, NotImplementedError):
                self._length = len(settings)
        self._progress = loader._progress = progress
        loader._loaded = None
        return progress

    def _end(self) -> None:
        if self._progress:
            self._progress.has_ended = True
        self.__del__()

    def __del__(self) -> None:
        if self._held:
            self._loader._idle.append(self._held)
        self._held, self._batches = None, iter(())


def _advise(error: Exception) -> None:
    if "cannot be sent to worker" in str(error):
        error.add_note("With this DataLoader: open it in worker_init_fn, or pass num_workers=0")


def _warn_if_unsharded(settings: Any) -> None:
    sampler = getattr(settings.batch_sampler, "sampler", None)
    _, world_size, origin = of_job()
    if world_size > 1 and type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler):
        checks.warn(
            f"This process is one of {world_size} ranks, going by {origin}, and will load all of "
            "the data. Lightning and Accelerate do not shard this loader: pass a DistributedSampler"
        )
