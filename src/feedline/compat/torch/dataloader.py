"""A stand-in for `torch.utils.data.DataLoader`."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

from torch.utils import data as torch_data

from feedline.common import checks
from feedline.compat.torch import sharding, state
from feedline.compat.torch.run import Run
from feedline.datasets.user import subset_rows
from feedline.engine.stats import Stats

T = TypeVar("T", covariant=True)
_ARGUMENTS = inspect.signature(torch_data.DataLoader).parameters
_OWN_PREPARE = "feedline.integrations.accelerate.prepare(accelerator, loader)"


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
        self.shard, self._rows, self._feedline_run = shard, subset_rows(dataset), Run()
        self._is_replaced = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_feedline_run": self._feedline_run.at_rest()}

    def __iter__(self) -> Any:
        return self._get_iterator()

    def _get_iterator(self) -> Any:
        return self._feedline_run.new_pass(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this, and then builds a loader of its own from this one's attributes."""
        kind = type(self)
        if sharding.may_be_split(self):
            problem = "split data that may be split already"
        elif self._feedline_run.loaded:
            problem = "ignore the state that was loaded"
        elif (kind.__iter__, kind._get_iterator) != (DataLoader.__iter__, DataLoader._get_iterator):
            problem = f"ignore how {kind.__name__} iterates"
        else:
            self._is_replaced = True
            return False
        raise ValueError(f"accelerator.prepare would {problem}. Use {_OWN_PREPARE}")

    def state_dict(self) -> dict[str, Any]:
        """Where the latest iterator stands, with the global generators as they are now."""
        return state.pack(self._identity() | self._feedline_run.save(self, False))

    def _state_before_latest(self) -> dict[str, Any]:
        """For trainers that take a batch before they train on the one before it."""
        return state.pack(self._identity() | self._feedline_run.save(self, True))

    def _end_epoch(self) -> None:
        """For trainers, which end epochs early. The next pass begins the next epoch."""
        self._feedline_run.end_epoch(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], changed: bool = False) -> None:
        """The next iterator goes on from there, and sets the global generators as saved.

        state_dict: what `state_dict()` gave on this rank.
        changed: vouches that rows whose values have changed are still in their places.
        """
        entries = state.unpack(state_dict, self._identity())
        if checks.flag("changed", changed):
            entries.pop("fingerprint", None)
        self._feedline_run.load(self, entries)

    def _identity(self) -> dict[str, Any]:
        """What a state records of the loader, which must be the one that the run reads."""
        latest = self._feedline_run.latest
        if self._is_replaced and not (latest and not latest.has_left_engine):
            raise RuntimeError(
                "accelerator.prepare has replaced this loader, so its state is not that of the "
                f"run. Use {_OWN_PREPARE}"
            )
        return state.identity(self, self._rows)

    def stats(self) -> Stats:
        """As `Loader.stats`."""
        return self._feedline_run.engines.stats(self)

    def close(self) -> None:
        """Stop the workers. Iterating starts new ones."""
        self._feedline_run.engines.close()
