"""The iterator of the stand-in `DataLoader`."""

import contextlib
import copy
import itertools
import threading
import time
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

from feedline.common import checks
from feedline.common.objects import instances_in
from feedline.compat.torch import datapipes, pinning, replay, sharding
from feedline.compat.torch.engines import engine_for
from feedline.compat.torch.inherited import fingerprint
from feedline.compat.torch.progress import Progress
from feedline.compat.torch.round_robin import RoundRobin
from feedline.compat.torch.sampler_plan import SampledBatches
from feedline.compat.torch.sources import EpochSetup
from feedline.datasets.outside import FollowsEpochs
from feedline.deliver.stage import TransferStage
from feedline.engine.engine import LoaderEngine
from feedline.execute.context import current

if TYPE_CHECKING:
    from feedline.compat.torch.dataloader import DataLoader

_SERIALS = itertools.count()


class Epoch:
    """It begins at its first `next`. Any number may run at once, each with an engine of its own."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self._loader = loader
        self._held: tuple[object, LoaderEngine] | None = None
        self._batches: SampledBatches | RoundRobin | None = None
        self._stage: TransferStage | None = None
        self._length: int | None = None
        self._seeds: tuple[int, int | None] | None = None
        self._has_ended, self._clock, self._lock = False, 0.0, threading.RLock()
        self._pins = loader.pin_memory and pinning.is_possible()
        self._seeds = loader._drawn_seeds = None if loader._loaded else loader._draw_seeds()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            began = time.perf_counter()
            if self._loader._drawn_seeds and not self._has_ended:
                self._loader._drawn_seeds = None  # A state is that of the iterator in use.
            try:
                batches = None if self._has_ended else self._batches or self._begin()
                taken = batches and batches.take()
            except TypeError as error:
                if "cannot be sent to worker" in str(error):
                    error.add_note(
                        "With this DataLoader: open it in worker_init_fn, or pass num_workers=0"
                    )
                raise
            if not (batches and taken and self._held):
                self._end()
                raise StopIteration
            batch = taken[0]
            if self._pins:
                batch = (
                    self._stage.take(batch, batches.upcoming())
                    if self._stage
                    else pin_memory(batch)
                )
            tally, now = self._held[1].tally, time.perf_counter()
            tally.rows, tally.batches = tally.rows + taken[1], tally.batches + 1
            tally.waited += now - began
            tally.seconds, self._clock = tally.seconds + now - (self._clock or began), now
            if batches.given == self._length:
                self._at_length(batches)
        return batch

    def _at_length(self, batches: SampledBatches | RoundRobin) -> None:
        if isinstance(batches, RoundRobin):
            checks.warn(
                f"The IterableDataset has given {batches.given} batches, although its length is "
                f"{batches.given - 1}. Each worker reads a copy of it, so with several it must "
                "split its records by torch.utils.data.get_worker_info()"
            )
        elif batches.plan.ends_at(batches.given):  # Trainers stop without asking for one more.
            self._loader._at_its_length = self._running[0], batches.given
            self._end()

    def _begin(self) -> SampledBatches | RoundRobin:
        loader = self._loader
        if not loader._has_checked_ranks:
            loader._has_checked_ranks = sharding.warn_if_unsharded(loader)
        loaded, is_resumed = loader._loaded, loader._loaded is not None
        if loaded:
            replay.set_globals(loaded["generators"])
            if not loaded["given"]:
                replay.restore_own(loader, loaded["samplers"], epochs_too=False)
                self._seeds, loaded = loaded.get("drawn seeds"), None
        if loaded:
            seed, pipe_seed, number = loaded["seed"], loaded.get("pipe seed"), loader._next_epoch
        else:
            (seed, pipe_seed), number = self._seeds or loader._draw_seeds(), self._number()
        workers = copy.deepcopy(loaded["workers"]) if loaded else loader._first_places()
        # A persistent worker that has lost its generators would repeat its first epoch's draws.
        is_lost = any(not place.get("generators") for place in workers.get("places", ()))
        if not loader.persistent_workers or loader._worker_seed is None:
            loader._worker_seed = seed
        pipes = datapipes.setup_for(loader.dataset, pipe_seed)
        how = seed if is_lost else loader._worker_seed, is_resumed, loader._keeps_init_seeds, pipes
        progress = Progress(loader, EpochSetup(next(_SERIALS), number, seed, *how), workers, loaded)
        engine = self._hold_engine()
        is_iterable = isinstance(loader.dataset, IterableDataset)
        if self._pins and loader.num_workers and torch.cuda.is_available():
            self._stage = pinning.stage(list if is_iterable else engine.delivery)
        if is_iterable:
            self._batches = RoundRobin(engine, loader, progress)
            claimed = loader._IterableDataset_len_called
            self._length = None if claimed is None else claimed + 1
        else:
            self._batches = SampledBatches(
                engine, progress.keys, progress.setup, progress.given, not self._stage
            )
            with contextlib.suppress(TypeError, NotImplementedError):
                self._length = len(loader._index_sampler)
        self._running = loader._running = progress, self._batches
        loader._loaded, loader._next_epoch, loader._last_workers = None, number + 1, workers
        loader._at_its_length = None
        return self._batches

    def _number(self) -> int:
        """The epoch for Feedline's datasets: the count so far, or a later one that the user set."""
        if current.state.epoch is not None:  # Another loader reads this one, and resumes it.
            return current.state.epoch
        loader = self._loader
        if loader._epoch_datasets is None:
            inner = instances_in(self._loader.dataset)
            loader._epoch_datasets = [each for each in inner if isinstance(each, FollowsEpochs)]
        told = [each.epoch for each in replay.holders(self._loader) if replay.has_epoch(each)]
        told += [each._record.epoch for each in loader._epoch_datasets]
        return max([loader._next_epoch, *told])

    def _hold_engine(self) -> LoaderEngine:
        loader, now = self._loader, fingerprint(self._loader)
        while loader._idle and not self._held:
            built_from, engine = loader._idle.pop()
            self._held = (built_from, engine) if built_from == now else None
        self._held = self._held or (now, engine_for(self._loader))
        loader._engine = self._held[1]
        return self._held[1]

    def _end(self) -> None:
        if self._batches and self._loader._running is self._running:
            self._loader._running = None
        self._has_ended = True
        self.__del__()

    def __del__(self) -> None:
        if self._loader._drawn_seeds is self._seeds:
            self._loader._drawn_seeds = None
        if self._held:
            self._loader._idle.append(self._held)
        if self._stage:
            self._stage.close()
        self._held, self._batches, self._stage = None, None, None
