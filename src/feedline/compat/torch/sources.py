"""PyTorch's datasets as nodes, with the worker set-up that they expect."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import worker as torch_worker

from feedline.batch.columns import Columns
from feedline.batch.structure import Layout
from feedline.common import checks, generators
from feedline.common.tensors import from_tensor
from feedline.compat.torch import datapipes
from feedline.datasets.indexing import select
from feedline.datasets.source import Source
from feedline.datasets.stored import Dense, Fields
from feedline.datasets.user import UserSource
from feedline.execute.context import Turn, current
from feedline.execute.kept_generators import Copies, after_set_up
from feedline.execute.protocol import WorkerContext
from feedline.execute.watch import IDLE, SAMPLE
from feedline.plan.randomness import derive
from feedline.plan.task import Rows

_INTEGER_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


class Workers(NamedTuple):
    """The loader's settings for its workers."""

    total: int
    init: Callable[[int], object] | None
    persistent: bool


class EpochSetup(NamedTuple):
    """What a worker must know of an epoch. Every task carries it."""

    serial: int
    """Differs for each iterator, even for two over the same epoch."""
    number: int
    seed: int
    worker_seed: int
    """The base of the workers' seeds. Persistent ones keep that of their first epoch."""
    is_resumed: bool
    keeps_init_seeds: bool
    """False in a run whose first state was saved when `worker_init_fn` could not seed batches."""
    draws_by_index: bool
    """As `UserCode.draws_by_index`."""
    shard: tuple[int, int]
    pipes: datapipes.PipeSetup | None

    def turn(self, batch: int) -> Turn:
        """Ranks may have the same seed, and a sampler may give several of them the same row."""
        rank, world_size = self.shard
        return Turn(self.seed, self.number, batch * world_size + rank, self.draws_by_index)


class TorchSource(UserSource):
    """One worker's copy of the dataset. Keys that are not plain integers come as records."""

    def __init__(self, dataset: Any, workers: Workers, is_batched: bool) -> None:
        Source.__init__(self, 0, user_code=True)
        self.dataset, self.pipes = datapipes.unwrapped(dataset), datapipes.pipes_of(dataset)
        self.workers, self._is_batched = workers, is_batched
        self.setup: EpochSetup | None = None
        self._info: Any = None
        self.generators: generators.OwnGenerators | None = None
        """The worker's global generators, as its set-up left them."""
        self._init_keys: list[int | None] = []
        self.iterated: Any = None
        """An IterableDataset's running epoch."""
        self.may_be_at_end = False
        """Whether an IterableDataset was given the state that it had at the end of an epoch."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @contextlib.contextmanager
    def as_worker(self, context: WorkerContext) -> Iterator[None]:
        """Where there are no processes, the loop's own passes for a worker only during a task."""
        is_borrowed = self.workers.total and context.executor != "process"
        outer = torch_worker._worker_info
        if is_borrowed:
            torch_worker._worker_info = self._info
        try:
            yield
        finally:
            if is_borrowed:
                torch_worker._worker_info = outer

    def is_in(self, setup: EpochSetup) -> bool:
        return self.setup is not None and self.setup.serial == setup.serial

    def enter(self, setup: EpochSetup, context: WorkerContext) -> bool:
        """Prepares the epoch. Returns whether the worker was set up anew for it."""
        if self.is_in(setup):
            return False
        workers = self.workers
        is_anew = self.setup is None or setup.is_resumed or not workers.persistent
        if is_anew and self.setup and context.reload:
            fresh = context.reload().node  # What the last epoch did to this copy is forgotten.
            self.dataset, self.pipes = fresh.dataset, fresh.pipes
            context.job.draws.forget()
        if setup.pipes:
            setup.pipes.apply(self.pipes, context.id, max(workers.total, 1))
        if is_anew and workers.total:
            self._set_up(setup, context.id)
        self.setup = setup
        return is_anew

    def _set_up(self, setup: EpochSetup, number: int) -> None:
        count, init, persistent = self.workers
        if not persistent:  # As in PyTorch, `worker_init_fn` begins its generators anew each epoch.
            Copies.left_off.clear()
        seed = setup.worker_seed + number
        self._info = torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=count, seed=seed, dataset=self.dataset
        )
        self.generators = generators.OwnGenerators()
        with self.generators:
            self.generators.seed(derive(setup.worker_seed, "worker", number))
            torch.default_generator.manual_seed(seed)
            before = generators.capture()
            if init:
                init(number)
                after_set_up(is_workers_init=True)
            # What was seeded there gives the keys from which each batch is seeded.
            seeded = before.changed(generators.capture()) if setup.keeps_init_seeds else []
            with generators.BorrowedGenerators():
                words = random.getrandbits(62), np.random.randint(2**31), torch.randint(2**62, ())
            self._init_keys = [int(word) if was else None for word, was in zip(words, seeded)]

    def take(self, rows: Rows) -> Columns:
        samples: Iterator[Any] = iter(self._read(rows))
        return samples

    def for_collate_function(self, rows: Rows) -> Any:
        samples = self._read(rows)
        return list(samples) if isinstance(samples, Iterator) else samples

    def _read(self, rows: Rows) -> Any:
        setup, batch = self.setup, rows.positions.item(0) if rows.positions.size else 0
        assert setup is not None
        for key, seed in zip(self._init_keys, _SEEDERS):
            if key is not None:
                # Persistent workers are seeded only once, so their epochs must differ otherwise.
                seed(derive(key, "batch", setup.number * self.workers.persistent, batch) >> 32)
        current.state.turn = setup.turn(batch)  # It ends with the task, as samples are lazy.
        if rows.records is None and not self._reads_batches():
            return _each(self.dataset, _marked(rows.ids.tolist()))
        return self.reader()(rows.ids.tolist() if rows.records is None else rows.records)

    def reader(self) -> Callable[[Any], Any]:
        """The function from a batch's keys to its samples, which may be lazy."""
        return functools.partial(_together if self._reads_batches() else _each, self.dataset)

    def _reads_batches(self) -> bool:
        with Turn(0, 0):  # Outside a turn, Feedline's datasets give a method that refuses.
            return self._is_batched and bool(getattr(self.dataset, "__getitems__", None))

    def describe(self) -> str:
        return "source"


_SEEDERS: tuple[Callable[[int], object], ...] = (
    random.seed,
    np.random.seed,
    torch.default_generator.manual_seed,
)


def _marked(ids: list[int]) -> Iterator[int]:
    """Notes each id, by which a hang or a crash is located."""
    marker = current.state.marker
    for index in ids:
        marker[SAMPLE] = index
        yield index
    marker[SAMPLE] = IDLE


def _together(dataset: Any, keys: Any) -> Any:
    keys = list(keys)
    try:
        return dataset.__getitems__(keys)
    except Exception as error:
        raise checks.blame(error, f"by {type(dataset).__name__} while reading {checks.brief(keys)}")


def _each(dataset: Any, keys: Iterable[Any]) -> Iterator[Any]:
    try:
        for key in keys:
            yield dataset[key]
    except Exception as error:
        raise checks.blame(error, f"by {type(dataset).__name__} while reading sample {key!r}")


def as_columns(loader: Any) -> Source | None:
    batches = loader.batch_sampler
    is_usual = (
        type(batches) is torch_data.BatchSampler and type(batches.sampler) in _INTEGER_SAMPLERS
    )
    return _tensor_rows(loader.dataset) if is_usual and not loader.worker_init_fn else None


def _tensor_rows(dataset: Any) -> Source | None:
    """A plain TensorDataset, or a subset of one, as columns for the native gather."""
    if type(dataset) is Subset:
        inner = _tensor_rows(dataset.dataset)
        return inner and select(inner, np.asarray(dataset.indices))
    if type(dataset) is not TensorDataset or not dataset.tensors:
        return None
    if not all(
        type(t) is torch.Tensor and t.is_cpu and not t.requires_grad for t in dataset.tensors
    ):
        return None
    columns = [Dense(array) for array in map(from_tensor, dataset.tensors) if array is not None]
    if len(columns) < len(dataset.tensors):
        return None
    return Fields(Layout(list, tuple(range(len(columns)))), columns, len(dataset))
