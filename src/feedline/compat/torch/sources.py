"""PyTorch's datasets as sources, with the worker set-up that they expect."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from torch.utils.data._utils import worker as torch_worker

from feedline import checks
from feedline.batch.columns import Columns
from feedline.batch.structure import Layout
from feedline.datasets.base import Source
from feedline.datasets.indexing import select
from feedline.datasets.iterables import onward
from feedline.datasets.stored import Dense, Fields
from feedline.datasets.user import read_each
from feedline.execute.context import current
from feedline.plan.randomness import BorrowedGenerators, derive
from feedline.plan.task import Rows
from feedline.tensors import from_tensor


class Workers(NamedTuple):
    total: int
    init: Callable[[int], object] | None
    persistent: bool


class _InWorker(Source):
    user_code = True

    def __init__(self, dataset: Any, workers: Workers) -> None:
        super().__init__(0)
        self.dataset, self._workers = dataset, workers
        self._seed: int | None = None

    def _enter(self, seed: int, number: int | None = None) -> None:
        """Without persistent workers, PyTorch sets them up again for every epoch's seed."""
        count, init, persistent = self._workers
        if not count or self._seed == seed or (persistent and self._seed is not None):
            return
        assert current.info is not None
        number = current.info.id if number is None else number
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=number, num_workers=count, seed=seed + number, dataset=self.dataset
        )
        if init:
            with BorrowedGenerators() as borrowed:
                borrowed.seed(derive(seed, "worker", number))
                torch.default_generator.manual_seed(seed + number)
                init(number)
        self._seed = seed

    def describe(self) -> str:
        return "source"


class MapStyle(_InWorker):
    """Rows carry their keys as records, where those are not plain integers."""

    def __init__(self, dataset: Any, workers: Workers, is_batched: bool) -> None:
        super().__init__(dataset, workers)
        self._is_batched = is_batched

    def take(self, rows: Rows) -> Columns:
        samples = self._read(rows)
        return samples if isinstance(samples, Iterator) else iter(samples)

    def for_collate_function(self, rows: Rows) -> Any:
        samples = self._read(rows)
        return list(samples) if isinstance(samples, Iterator) else samples

    def _read(self, rows: Rows) -> Any:
        self._enter(rows.seed)
        keys = rows.ids.tolist() if rows.records is None else rows.records
        if self._is_batched and getattr(self.dataset, "__getitems__", None):
            with checks.blaming(
                f"by {type(self.dataset).__name__} while reading {checks.brief(keys)}"
            ):
                return self.dataset.__getitems__(keys)
        if rows.records is None:
            return read_each(self.dataset, keys)
        with checks.blaming(f"by {type(self.dataset).__name__} while reading {checks.brief(keys)}"):
            return [self.dataset[key] for key in keys]


class Iterated(_InWorker):
    """Row k is one worker's k-th batch, in a list; or an empty list past its last.

    So a worker that is replaced or resumed finds its place by reading up to it.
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
        self._next: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None, "_next": None}

    def take(self, rows: Rows) -> Columns:
        self._enter(rows.seed, self._number)
        epoch, wanted = int(rows.epochs[0]), int(rows.ids[0])
        goes_on = self._next is not None and self._next[0] == epoch and self._next[1] <= wanted
        start = self._next[1] if self._next and goes_on else 0
        with BorrowedGenerators() as borrowed:
            for index in range(start, wanted + 1):
                borrowed.seed(derive(rows.seed, "iterable", self._number, index))
                if index == 0:
                    self._iterator = onward(iter(self.dataset))
                self._next = epoch, index + 1
                samples = list(itertools.islice(self._iterator, self._size or 1))
                if len(samples) < (self._size or 1):
                    self._iterator = iter(())
            if not samples or (self._drop_last and len(samples) < (self._size or 1)):
                return [[]]
            return [[self._collate(samples if self._size else samples[0])]]


def tensor_rows(dataset: Any) -> Source | None:
    """A plain TensorDataset, or a subset of one, as columns for the native gather."""
    if type(dataset) is Subset:
        inner = tensor_rows(dataset.dataset)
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
