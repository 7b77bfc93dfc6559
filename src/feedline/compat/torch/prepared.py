"""The stand-in after `Accelerator.prepare`, where Accelerate has nothing to shard."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from feedline.compat.torch import epoch_seeded, replay, sharding
from feedline.compat.torch.epoch import Epoch
from feedline.datasets.outside import FollowsEpochs

_END = object()
_HOOKED: "weakref.WeakSet[Any]" = weakref.WeakSet()


def adopt(loader: Any, accelerator: Any, device_placement: bool | None) -> bool:
    """Prepares the loader in place, unless Accelerate must split it among the ranks."""
    ranks = accelerator.num_processes
    if ranks > 1 and not sharding.is_split(loader, ranks):
        return False
    if not isinstance(loader, Prepared):
        object.__setattr__(loader, "__class__", _prepared_class(loader.__class__))
        loader._iteration, loader._is_ahead, loader._state_of_rank = 0, False, None
        if loader._loaded:
            loader._restore_iteration(loader._loaded)
        elif accelerator.use_seedable_sampler:
            seed = accelerator.dataloader_config.data_seed
            epoch_seeded.set_seed(loader, torch.initial_seed() if seed is None else seed)
    moves = accelerator.device_placement if device_placement is None else device_placement
    loader._preparation = {
        "device": accelerator.device if moves else None,
        "use_stateful_dataloader": accelerator.use_stateful_dataloader,
        "_non_blocking": accelerator.non_blocking,
        "_drop_last": True,  # So that `gather_for_metrics` cuts no rows off a skipping loader.
        **dict.fromkeys(("rng_types", "synchronized_generator", "torch_device_mesh")),
    }
    if ranks > 1:
        with contextlib.suppress(AttributeError):  # `join_uneven_inputs` reads it.
            loader.batch_sampler.even_batches = False
        if accelerator not in _HOOKED:
            _HOOKED.add(accelerator)
            owner = weakref.proxy(accelerator)
            accelerator.register_save_state_pre_hook(functools.partial(_save_own_states, owner))
            accelerator.register_load_state_pre_hook(functools.partial(_read_own_states, owner))
    return True


@functools.cache
def _prepared_class(kind: type) -> type:
    """`skip_first_batches` keeps the device and the epoch only for a `DataLoaderShard`."""
    from accelerate.data_loader import DataLoaderShard

    about = {"__module__": kind.__module__, "_unprepared": kind}
    return type(kind.__name__, (Prepared, kind, DataLoaderShard), about)


def _blank(kind: type) -> Any:
    return object.__new__(_prepared_class(kind))


class Prepared(DataLoader):  # type: ignore[misc]
    """It comes first among the bases of a prepared loader's class."""

    _unprepared: Any
    _state_of_rank: Mapping[str, Any] | None
    _preparation: dict[str, Any]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._unprepared

    def __reduce__(self) -> Any:
        return _blank, (self._unprepared,), self.__getstate__()

    def __getattr__(self, name: str) -> Any:
        """What Accelerate reads from its own loaders. A subclass's attributes come first."""
        if name == "iteration":
            told = (each.epoch for each in self._followers() if replay.has_epoch(each))
            return next(told, self._iteration)
        if name in vars(self).get("_preparation", ()):
            return self._preparation[name]
        if hasattr(self._unprepared, "__getattr__"):
            return self._unprepared.__getattr__(self, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Passes it on to the samplers and the dataset."""
        if hasattr(self._unprepared, "set_epoch"):
            self._unprepared.set_epoch(self, epoch)
        self._tell(epoch)
        if not self._loaded:
            self._next_epoch = epoch

    def state_dict(self) -> dict[str, Any]:
        state = self._state_before_latest() if self._is_ahead else self._unprepared.state_dict(self)
        return {"iteration": self.__getattr__("iteration"), **state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state, self._state_of_rank, self._is_ahead = self._state_of_rank or state_dict, None, False
        self._unprepared.load_state_dict(self, state)
        self._restore_iteration(state)

    def _restore_iteration(self, state: Mapping[str, Any]) -> None:
        if "iteration" in state:
            self._tell(state["iteration"])

    def _tell(self, epoch: int) -> None:
        self._iteration: int = epoch
        for each in self._followers():
            each.set_epoch(epoch)

    def _followers(self) -> list[Any]:
        """Feedline's datasets are left out, as they follow the loader without being told."""
        dataset = [] if isinstance(self.dataset, FollowsEpochs) else [self.dataset]
        return [each for each in replay.holders(self)[1:] + dataset if hasattr(each, "set_epoch")]


class _Pass:
    """One pass, during which the loader is the active one of Accelerate's `GradientState`."""

    _is_active = _has_ended = False

    def __init__(self, loader: Any) -> None:
        from accelerate.state import GradientState
        from accelerate.utils import send_to_device

        self._loader, self._gradients = loader, GradientState()
        self._batches = loader._unprepared.__iter__(loader)
        self._left: int | None = None
        """Counted for a subclass's own iterator, which may never end."""
        self._ahead: list[Any] = []
        has_length = False
        if not isinstance(loader.dataset, IterableDataset):
            with contextlib.suppress(TypeError, NotImplementedError):
                length, has_length = len(loader), True
                if not isinstance(self._batches, Epoch):
                    self._left = length - (loader._loaded["given"] if loader._loaded else 0)
        # Only `accumulate` needs to know the last batch in time, so only it pays for reading ahead.
        self._reads_ahead = not has_length and self._gradients.num_steps > 1
        device, non_blocking = map(loader._preparation.get, ("device", "_non_blocking"))
        moves = device is not None and device.type != "cpu"
        self._move = moves and functools.partial(
            send_to_device, device=device, non_blocking=non_blocking
        )

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if not (self._is_active or self._has_ended):
            self._is_active, loader.end_of_dataloader, loader._is_ahead = True, False, False
            self._gradients._add_dataloader(loader)
        batch = self._ahead.pop() if self._ahead else next(self._batches, _END)
        if batch is _END:
            self._end()
            self.__del__()
            raise StopIteration
        if self._is_last():
            self._end()
        return self._move(batch) if self._move else batch

    def _is_last(self) -> bool:
        if self._reads_ahead:
            self._ahead.append(next(self._batches, _END))
            self._loader._is_ahead = self._ahead[0] is not _END
            return self._ahead[0] is _END
        if self._left is not None:
            self._left -= 1
            return not self._left
        return isinstance(self._batches, Epoch) and self._batches._has_ended

    def _end(self) -> None:
        """The epoch moves on now, so that a state has it and the user's `set_epoch` comes later."""
        if not self._has_ended:
            self._has_ended = self._loader.end_of_dataloader = True
            self._loader._tell(self._loader.__getattr__("iteration") + 1)

    def __del__(self) -> None:
        if self._is_active and self._gradients.initialized:
            self._is_active = False
            self._gradients._remove_dataloader(self._loader)


def _own_state_files(accelerator: Any, folder: str) -> Iterator[tuple[Any, Path]]:
    """Accelerate keeps one rank's state of a loader, and each rank needs its own."""
    for number, loader in enumerate(accelerator._dataloaders):
        is_saved = loader in accelerator._custom_objects or accelerator.use_stateful_dataloader
        if isinstance(loader, Prepared) and is_saved:
            yield loader, Path(folder, f"feedline_loader_{number}_{accelerator.process_index}.pt")


def _save_own_states(accelerator: Any, models: Any, weights: Any, folder: str) -> None:
    for loader, path in _own_state_files(accelerator, folder):
        torch.save(loader.state_dict(), path)


def _read_own_states(accelerator: Any, models: Any, folder: str) -> None:
    for loader, path in _own_state_files(accelerator, folder):
        # As Accelerate reads the same state: a sampler's or a dataset's may hold any object.
        loader._state_of_rank = torch.load(path, weights_only=False) if path.exists() else None
