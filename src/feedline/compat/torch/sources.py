"""PyTorch's datasets as sources, with the worker set-up that they expect."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import worker as torch_worker

from feedline.batch.columns import Columns
from feedline.batch.compare import checksum
from feedline.batch.structure import Layout
from feedline.common import checks
from feedline.common.tensors import from_tensor
from feedline.compat.torch import replay
from feedline.datasets.base import Source
from feedline.datasets.indexing import select
from feedline.datasets.iterables import has_state, onward
from feedline.datasets.stored import Dense, Fields
from feedline.datasets.user import read_each
from feedline.execute import context
from feedline.execute.watch import IDLE, SAMPLE
from feedline.plan.randomness import OwnGenerators, derive
from feedline.plan.task import Rows

_INTEGER_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)


class Workers(NamedTuple):
    total: int
    init: Callable[[int], object] | None
    persistent: bool
    settings: dict[str, dict[str, Any]]


class _InWorker(Source):
    user_code = True

    def __init__(self, dataset: Any, workers: Workers) -> None:
        super().__init__(0)
        self.dataset, self._workers = dataset, workers
        self._pass: int | None = None
        self._generators: OwnGenerators | None = None

    def _enter(self, rows: Rows, number: int | None = None) -> None:
        """Without persistent workers, PyTorch sets them up again for every epoch."""
        count, init, persistent, settings = self._workers
        seed, now = rows.seed, int(rows.epochs[0]) if len(rows.ids) else self._pass
        if not count or self._pass == now or (persistent and self._pass is not None):
            return
        assert context.current.info is not None
        if self._pass is not None:  # What the last epoch did to this copy is forgotten.
            self.dataset = context.fresh_job().source.dataset
        for name in settings.keys() & sys.modules.keys():
            vars(sys.modules[name]).update(settings[name])
        number = context.current.info.id if number is None else number
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=count, seed=seed + number, dataset=self.dataset
        )
        with (own := OwnGenerators()):
            own.seed(derive(seed, "worker", number))
            torch.default_generator.manual_seed(seed + number)
            if init:
                init(number)
        self._pass, self._generators = now, own

    def describe(self) -> str:
        return "source"


class MapStyle(_InWorker):
    """Rows carry their keys as records, where those are not plain integers."""

    def __init__(self, dataset: Any, workers: Workers, is_batched: bool) -> None:
        super().__init__(dataset, workers)
        self._is_batched = is_batched

    def take(self, rows: Rows) -> Columns:
        samples: Iterator[Any] = iter(self._read(rows))
        return samples

    def for_collate_function(self, rows: Rows) -> Any:
        samples = self._read(rows)
        return list(samples) if isinstance(samples, Iterator) else samples

    def _read(self, rows: Rows) -> Any:
        self._enter(rows)
        keys = rows.ids.tolist() if rows.records is None else rows.records
        if rows.records is None and not self._reads_batches():
            return read_each(self.dataset, keys)  # which tells where a worker is
        return self.read(keys)

    def _reads_batches(self) -> bool:
        return self._is_batched and bool(getattr(self.dataset, "__getitems__", None))

    def read(self, keys: list[Any]) -> Any:
        if not self._reads_batches():
            return _each(self.dataset, keys)
        with checks.blaming(f"by {type(self.dataset).__name__} while reading {checks.brief(keys)}"):
            return self.dataset.__getitems__(keys)


def _each(dataset: Any, keys: list[Any]) -> Iterator[Any]:
    try:
        for key in keys:
            yield dataset[key]
    except Exception as error:
        raise checks.blame(error, f"by {type(dataset).__name__} while reading sample {key!r}")


class Iterated(_InWorker):
    """Row k is one worker's k-th batch, with what tells its place; or empty past its last.

    A worker that is replaced or resumed finds its place by reading up to it.
    """

    def __init__(
        self,
        dataset: Any,
        workers: Workers,
        number: int,
        size: int | None,
        drop_last: bool,
        collate: Any,
    ) -> None:
        super().__init__(dataset, workers)
        self._number, self._size, self._drop_last, self._collate = number, size, drop_last, collate
        self._iterator: Iterator[Any] = iter(())
        self._first: str | None = None
        self._next: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_next": None}

    def take(self, rows: Rows) -> Columns:
        self._enter(rows, self._number)
        assert rows.records is not None
        epoch, (wanted, (base, own, before)) = int(rows.epochs[0]), rows.records[0]
        is_fresh = self._next is None or self._next[0] != epoch or self._next[1] > wanted
        # Its draws go on from batch to batch, as a shuffle that all workers share needs.
        with self._generators or contextlib.nullcontext():
            if is_fresh:
                with replay.with_globals(before) if before else contextlib.nullcontext():
                    self._open(epoch, own, base)
                    self._skip_to(wanted)
            self._skip_to(wanted)
            samples = self._read()
            if not samples or (self._drop_last and len(samples) < (self._size or 1)):
                return [[]]
            state = copy.deepcopy(self.dataset.state_dict()) if has_state(self.dataset) else None
            return [[self._collate(samples if self._size else samples[0]), self._first, state]]

    def _open(self, epoch: int, own: Any, base: int) -> None:
        if own is not None:
            self.dataset.load_state_dict(copy.deepcopy(own))
        self._iterator, self._first = onward(iter(self.dataset)), None
        self._next = epoch, 0 if own is None else base

    def _skip_to(self, wanted: int) -> None:
        while self._next and self._next[1] < wanted:
            context.current.marker[SAMPLE] = IDLE - 1 - self._next[1]
            self._read()

    def _read(self) -> list[Any]:
        assert self._next is not None
        epoch, index = self._next
        self._next = epoch, index + 1
        samples = list(itertools.islice(self._iterator, self._size or 1))
        if len(samples) < (self._size or 1):
            self._iterator = iter(())
        if samples and not index:
            self._first = checksum(samples[0])
        return samples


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
