"""The stand-in `DataLoader` in an Accelerate loop. Its sampler or dataset splits the data."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import DistributedSampler, IterableDataset

from feedline.compat.torch import epoch_seeded, replay
from feedline.compat.torch.dataloader import DataLoader
from feedline.datasets.epochs import FollowsEpochs
from feedline.integrations._prepared import Prepared

_END = object()


class PreparedStandIn(Prepared, DataLoaderShard):  # type: ignore[misc]
    """Accelerate's base forwards attributes, and has `skip_first_batches` keep device and epoch."""

    _is_accelerate_prepared = True
    rng_types = synchronized_generator = torch_device_mesh = None
    _drop_last = True  # So that `gather_for_metrics` cuts no rows off a skipping loader.
    use_stateful_dataloader = False  # Accelerate would keep one rank's state.

    def __init__(self, accelerator: Any, loader: DataLoader[Any]) -> None:
        super().__init__(accelerator, loader)
        self.base_dataloader, self._run = loader, loader._feedline_run
        loader._is_replaced = self._is_ahead = False
        self._iteration, self._own_state = 0, None
        self.device = accelerator.device if accelerator.device_placement else None
        self._non_blocking = accelerator.non_blocking
        if accelerator.use_seedable_sampler and not self._run.loaded:
            seed = accelerator.dataloader_config.data_seed
            epoch_seeded.set_seed(loader, torch.initial_seed() if seed is None else seed)
        if self._run.loaded:
            self._tell(self._run.loaded.get("iteration"))
        if accelerator.num_processes > 1:
            with contextlib.suppress(AttributeError):  # `join_uneven_inputs` reads it.
                loader.batch_sampler.even_batches = False
        self._number, self._rank = len(accelerator._dataloaders), accelerator.process_index
        accelerator.prepare_data_loader(self)
        accelerator.register_save_state_pre_hook(self._save_file)
        accelerator.register_load_state_pre_hook(self._load_file)

    def __iter__(self) -> Iterator[Any]:
        # `load_state` has set the global generators. An evaluation would set them back again.
        if self._own_state and (loaded := self._run.loaded) and not loaded["given"]:
            loaded["generators"] = replay.global_states()
        self._own_state = None
        return self._while_active(self._with_ends(iter(self.loader)))

    @property
    def collate_fn(self) -> Any:
        """`skip_first_batches` reads it, to build a loader of PyTorch's that knows of no state."""
        if self._run.loaded:
            raise ValueError("the loaded state has the loader's position, so skip no batches")
        return self.loader.collate_fn

    def set_epoch(self, epoch: int) -> None:
        """Passes it on to the samplers and the dataset."""
        if hasattr(self.loader, "set_epoch"):
            self.loader.set_epoch(epoch)
        self._tell(epoch)
        self._run.set_epoch(self.loader, epoch)

    def state_dict(self) -> dict[str, Any]:
        state = self.loader._state_before_latest() if self._is_ahead else self.loader.state_dict()
        return {"iteration": self.iteration, **state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # After `register_for_checkpointing`, `load_state` passes every rank the state of rank 0.
        state, self._own_state, self._is_ahead = self._own_state or state_dict, None, False
        self.loader.load_state_dict(state)
        self._tell(state.get("iteration"))

    def _file(self, folder: str) -> Path:
        return Path(folder, f"feedline_loader_{self._number}_{self._rank}.pt")

    def _save_file(self, models: Any, weights: Any, folder: str) -> None:
        torch.save(self.state_dict(), self._file(folder))

    def _load_file(self, models: Any, folder: str) -> None:
        # With `use_stateful_dataloader`, version 0.2 left a single process's state to Accelerate.
        older = Path(folder, f"dl_state_dict{f'_{self._number}' if self._number else ''}.bin")
        self._own_state = None
        for path in filter(Path.exists, [self._file(folder), older]):
            # As Accelerate reads such a state: a sampler's or a dataset's may hold any object.
            self.load_state_dict(state := torch.load(path, weights_only=False))
            self._own_state = state
            break

    def _while_active(self, batches: Iterator[tuple[Any, bool]]) -> Iterator[Any]:
        self._is_ahead, moves = False, self.device is not None and self.device.type != "cpu"
        with self._active():
            for batch, is_last in batches:
                if is_last:
                    self._end()
                yield send_to_device(batch, self.device, self._non_blocking) if moves else batch
            self._end()

    def _with_ends(self, batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
        """Each batch, and whether it is known to be the last."""
        loader, length = self.loader, None
        if not isinstance(loader.dataset, IterableDataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                length = len(loader) - (self._run.loaded or {"given": 0})["given"]
        # Only `accumulate` needs to know the last batch in time, so only it pays for reading ahead.
        if length is not None or self._accelerator.gradient_accumulation_steps == 1:
            yield from ((batch, count == length) for count, batch in enumerate(batches, 1))
            return
        batch = next(batches, _END)
        while batch is not _END:
            ahead = next(batches, _END)
            self._is_ahead = ahead is not _END
            yield batch, ahead is _END
            batch = ahead

    def _places(self) -> list[int] | None:
        """A `DistributedSampler` levels the ranks with a copy at the end of some."""
        sampler, size = self.loader.sampler, self.loader.batch_size
        is_levelled = type(sampler) is DistributedSampler and size and self.end_of_dataloader
        if not is_levelled or sampler.total_size <= len(sampler.dataset):
            return None
        own = range(sampler.rank, sampler.total_size, sampler.num_replicas)
        last = enumerate(own[(len(self) - 1) * size :][:size], self._rank * size)
        return [place if at < len(sampler.dataset) else -1 for place, at in last]

    def _end(self) -> None:
        """The epoch moves on now, so that a state has it and the user's `set_epoch` comes later."""
        if not self.end_of_dataloader:
            self.end_of_dataloader = True
            self.loader._end_epoch()
            self._tell(self.iteration + 1)

    @property
    def iteration(self) -> int:
        told = (each.epoch for each in self._followers() if replay.has_epoch(each))
        return int(next(told, self._iteration))

    def _tell(self, epoch: int | None) -> None:
        if epoch is not None:
            self._iteration = epoch
            for each in self._followers():
                each.set_epoch(epoch)

    def _followers(self) -> list[Any]:
        """Feedline's datasets are left out, as they follow the loader without being told."""
        found = *replay.holders(self.loader)[1:], self.loader.dataset
        return [f for f in found if hasattr(f, "set_epoch") and not isinstance(f, FollowsEpochs)]
