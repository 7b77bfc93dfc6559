"""What Accelerate's `accumulate` and `gather_for_metrics` must know of a loader."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.batch.structure import leaves
from feedline.common.tensors import is_tensor
from feedline.integrations import _rank_states
from feedline.loader import Loader


class Prepared:
    """While it is looped over, it is the active loader of Accelerate's `GradientState`."""

    _left_out_of_workers = True
    remainder, end_of_dataloader = -1, False

    def __init__(self, accelerator: Any, loader: Any) -> None:
        self.loader, self._accelerator = loader, accelerator
        # Accelerate's own takes a rank's rows to be consecutive, and drops filler from the end.
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)

    def __bool__(self) -> bool:
        return True

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        self.end_of_dataloader, gradients = False, self._accelerator.gradient_state
        gradients._add_dataloader(self)
        try:
            yield
        finally:
            if gradients.initialized:
                gradients._remove_dataloader(self)

    def _places(self) -> list[int] | None:
        """Where each row of the latest batch comes in its step, over all ranks. -1 for filler.

        None leaves the batch to Accelerate.
        """
        raise NotImplementedError


class PreparedLoader(Prepared):
    """An `fl.Loader`, with its methods."""

    loader: Loader

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        super().__init__(accelerator, loader)
        loader._allows_filler = True  # `gather_for_metrics` leaves it out.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self._while_active(self.loader)

    def steps(self, n: int | None = None) -> Iterator[Any]:
        return self._while_active(self.loader.steps(n))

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

    def load_state_dict(self, state: Mapping[str, Any], changed: bool = False) -> None:
        place = self._accelerator.process_index, self._accelerator.num_processes
        saved = _rank_states.to_load(self.loader, state.get("ranks", [state]), *place)
        self.loader.load_state_dict(saved, changed)

    def _while_active(self, batches: Iterable[Any]) -> Iterator[Any]:
        with self._active():
            yield from map(self._noted, batches)

    def _noted(self, batch: Any) -> Any:
        task, index = self._latest = self.loader._position.latest()
        self.end_of_dataloader = task.cursor(index + 1).epoch != task.cursor(index).epoch
        return batch

    def _places(self) -> list[int]:
        task, index = self._latest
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


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    from accelerate.utils import recursively_apply

    prepared = accelerator.gradient_state.active_dataloader
    if not isinstance(prepared, Prepared) or (places := prepared._places()) is None:
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    size = prepared.loader.batch_size

    def gather_tensor(tensor: Any) -> Any:
        tensor = tensor.reshape(1) if tensor.ndim == 0 else tensor
        every = _rank_states.gathered((places, len(tensor)))
        most = max(count for _, count in every)
        padded = tensor.new_zeros((most, *tensor.shape[1:]))
        padded[: len(tensor)] = tensor.detach()
        return accelerator.gather(padded)[[rank * most + n for rank, n in _to_keep(every, size)]]

    def gather(data: Any) -> Any:
        found = list(leaves(data))
        if found and all(map(is_tensor, found)) and not use_gather_object:
            return recursively_apply(gather_tensor, data)
        if isinstance(data, Mapping):
            return {key: gather(value) for key, value in data.items()}
        has_rows = isinstance(data, list | tuple) or getattr(data, "ndim", 0) > 0
        every = _rank_states.gathered((places, list(data) if has_rows else [data]))
        kept = _to_keep([(own, len(values)) for own, values in every], size)
        return [every[rank][1][n] for rank, n in kept]

    return gather(input_data)


def _to_keep(every: list[tuple[list[int], int]], size: int | None) -> list[tuple[int, int]]:
    """The values to keep, as (process, index), from each one's places and number of values."""
    # A value may be repeated to the batch size, as is usual for a loss.
    if all(count in (len(places), size) for places, count in every):
        found = {at: (rank, n) for rank, (own, _) in enumerate(every) for n, at in enumerate(own)}
        return [found[at] for at in sorted(found) if at >= 0]
    # The values are not one for each row, so only a batch that is all filler can be left out.
    counts = [count if max(places) >= 0 else 0 for places, count in every]
    return [(rank, n) for rank, count in enumerate(counts) for n in range(count)]
