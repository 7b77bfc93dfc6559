"""An `fl.Loader` in an Accelerate loop."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.batch.structure import leaves
from feedline.common import checks
from feedline.common.tensors import is_tensor
from feedline.integrations import _rank_states
from feedline.loader import Loader

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Loader) -> "PreparedLoader":
    """The loader as `accelerator` must see it. Loop over the result, which has its methods.

    `accumulate` then steps at an epoch's end, `gather_for_metrics` gives each sample once and in
    order, and `save_state` holds every rank's position.
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"prepare takes an fl.Loader, not {checks.brief(loader)}. "
            "Pass other loaders to accelerator.prepare"
        )
    prepared = PreparedLoader(accelerator, loader)
    accelerator.register_for_checkpointing(prepared)
    return prepared


class PreparedLoader:
    """While it is looped over, it is the active loader of Accelerate's `GradientState`."""

    _left_out_of_workers = True
    remainder = -1

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self.loader, self._accelerator = loader, accelerator
        self.end_of_dataloader = False
        # Accelerate's own takes a rank's rows to be consecutive, and drops filler from the end.
        usual = functools.partial(type(accelerator).gather_for_metrics, accelerator)
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator, usual)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        with self._active():
            yield from map(self._noted, self.loader)

    @property
    def batch_sampler(self) -> "_ActiveSteps":
        return _ActiveSteps(self)

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        next_batch = self.loader.collate_fn
        return lambda samples: self._noted(next_batch(samples))

    def state_dict(self) -> dict[str, Any]:
        """All ranks must call it, since Accelerate saves only the main process's result."""
        return {"ranks": _rank_states.gathered(self.loader.state_dict())}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        place = self._accelerator.process_index, self._accelerator.num_processes
        self.loader.load_state_dict(_rank_states.of_rank(state.get("ranks", [state]), *place))

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        self.end_of_dataloader = False
        self.loader._current().warnings.filler_is_known()
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def _noted(self, batch: Any) -> Any:
        task, index = self.loader._position.latest()
        self.end_of_dataloader = task.cursor(index + 1).epoch != task.cursor(index).epoch
        return batch

    def _places(self) -> list[int]:
        """Where each row of the latest batch comes in its step, over all ranks. -1 for filler."""
        task, index = self.loader._position.latest()
        valid, (rank, world_size) = task.valid(index), self.loader._ranks.shard
        places: list[int] = np.where(valid, np.arange(len(valid)) * world_size + rank, -1).tolist()
        return places


class _ActiveSteps:
    """Keeps the loader active under `skip_first_batches`, which loops over this in its place."""

    def __init__(self, prepared: PreparedLoader) -> None:
        self._prepared, self._steps = prepared, prepared.loader.batch_sampler
        self.set_epoch = self._steps.set_epoch

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Any]:
        with self._prepared._active():
            yield from self._steps


def _gather_for_metrics(
    accelerator: Any, usual: Callable[..., Any], input_data: Any, use_gather_object: bool = False
) -> Any:
    from accelerate import utils

    prepared = accelerator.gradient_state.active_dataloader
    if not isinstance(prepared, PreparedLoader):
        return usual(input_data, use_gather_object=use_gather_object)
    places, size = prepared._places(), prepared.loader.batch_size

    def rows_to_keep(every: list[tuple[list[int], int]], starts: Any) -> Any:
        """`every` holds each process's places and its number of values."""
        # A value may be repeated to the batch size, as is usual for a loss.
        if any(count not in (len(own), size) for own, count in every):
            return [start + n for start, (_, count) in zip(starts, every) for n in range(count)]
        found = {
            place: start + n
            for start, (own, _) in zip(starts, every)
            for n, place in enumerate(own)
        }
        return [found[place] for place in sorted(found) if place >= 0]

    def gather_tensor(tensor: Any) -> Any:
        tensor = tensor.reshape(1) if tensor.ndim == 0 else tensor
        every = _rank_states.gathered((places, len(tensor)))
        whole = accelerator.gather(accelerator.pad_across_processes(tensor))
        most = len(whole) // len(every)
        return whole[rows_to_keep(every, [n * most for n in range(len(every))])]

    if not use_gather_object and _holds_only_tensors(input_data):
        return utils.recursively_apply(gather_tensor, input_data)
    lists = _rank_states.gathered((places, list(input_data)))
    values = [value for _, own in lists for value in own]
    starts = np.cumsum([0, *(len(own) for _, own in lists)])
    return [values[n] for n in rows_to_keep([(at, len(own)) for at, own in lists], starts)]


def _holds_only_tensors(data: Any) -> bool:
    return all(map(is_tensor, leaves(data)))
