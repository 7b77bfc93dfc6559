"""Rows of an h5py dataset, read as they are needed."""

import contextlib
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, Slices
from feedline.batch.compare import array_digest
from feedline.common.mapped_files import Version, changed
from feedline.common.tensors import Array, Ids, is_plain
from feedline.datasets.ragged import describe_rows
from feedline.datasets.source import Source
from feedline.execute.options import Cost
from feedline.plan.task import Rows

_COPIED_BYTES = 16 * 2**20
_GAP_BYTES = 2**15
"""Reading this much between two rows costs about what another call does."""
_SPAN_BYTES = 2**24


def is_large_dataset(value: Any) -> bool:
    """Whether `value` is an h5py dataset that is worth leaving in its file, and can be."""
    h5py = sys.modules.get("h5py")
    if h5py is None or not isinstance(value, h5py.Dataset):
        return False
    has_rows = bool(value.shape) and is_plain(value.dtype) and value.name is not None
    return has_rows and value.nbytes > _COPIED_BYTES and value.file.driver in ("sec2", "windows")


def open_file(path: str) -> Any:
    import h5py

    try:
        return h5py.File(path, "r")
    except FileNotFoundError:
        raise
    except OSError:  # Locks come second, as all handles of one process must agree on them.
        return h5py.File(path, "r", locking=False)


def take_rows(dataset: Any, ids: Ids) -> Array:
    """`dataset[ids]` for any ids. h5py wants them rising, and is slow with a long list."""
    wanted, slots = np.unique(ids, return_inverse=True)
    row_bytes = max(math.prod(dataset.shape[1:]) * dataset.dtype.itemsize, 1)
    parts = wanted * row_bytes // _SPAN_BYTES
    apart = ((np.diff(wanted) - 1) * row_bytes > _GAP_BYTES) | (np.diff(parts) > 0)
    cuts = [0, *(np.flatnonzero(apart) + 1).tolist(), len(wanted)]
    found = np.empty((len(wanted), *dataset.shape[1:]), dataset.dtype)
    for a, b in itertools.pairwise(cuts) if len(wanted) else ():
        span = dataset[int(wanted[a]) : int(wanted[b - 1]) + 1]
        found[a:b] = span if len(span) == b - a else span[wanted[a:b] - wanted[a]]
    return found if np.array_equal(wanted, ids) else found[slots]


class Hdf5Rows(Source):
    """Reads through the user's handle while that is open, and otherwise opens the file itself."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(len(dataset), cost=Cost.CPU)
        self._dataset, self._process = dataset, os.getpid()
        self._name, self._kind = dataset.name, (dataset.shape, dataset.dtype)
        self._path = os.path.abspath(dataset.file.filename)
        self._version: Version | None = None
        if dataset.file.mode != "r":  # Closing it writes to it, so its time tells nothing.
            dataset.file.flush()
        elif os.path.exists(self._path):
            self._version = Version.of(self._path, os.stat(self._path))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_dataset": None}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        if self._version:
            self._version.is_still_there()
        if self._dataset and self._process == os.getpid():  # A closed one is false.
            yield self._dataset
            return
        with open_file(self._path) as file:
            dataset = file.get(self._name)
            if dataset is None or (dataset.shape, dataset.dtype) != self._kind:
                raise changed(self._path)
            yield dataset

    def take(self, rows: Rows) -> Columns:
        with self._opened() as dataset:
            values = take_rows(dataset, rows.ids)
        return Slices((values,), np.arange(len(values), dtype=np.int64))

    def describe(self) -> str:
        shape, dtype = self._kind
        return describe_rows(dtype.base, (*shape[1:], *dtype.shape))

    def arguments(self) -> Any:
        with self._opened() as dataset:
            # The values of a virtual or an external dataset lie in other files.
            is_in_file = self._version and not (dataset.is_virtual or dataset.external)
            return (self._version, self._name) if is_in_file else array_digest(dataset)
