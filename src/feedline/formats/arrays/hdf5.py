"""HDF5 files, through h5py. Each dataset is a column."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import Slices
from feedline.common.tensors import Array, Ids, is_plain
from feedline.datasets.hdf5 import open_file, take_rows
from feedline.datasets.ragged import describe_rows
from feedline.formats.arrays.agreement import common_length, common_schema
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Column, Faults, Table, end_to_end
from feedline.formats.text.encoding import checked_utf8
from feedline.io import limits
from feedline.io.concurrency import concurrently
from feedline.io.file import File, Seekable
from feedline.io.listing import Listing

_AHEAD_BYTES = 2**18
_MOST_CHUNKS = 2**26
_SMALL_CHUNK_BYTES = 2**14
"""A compressed chunk up to this size is cheap enough to decode for one row."""


class _Column(NamedTuple):
    """One dataset of one file."""

    kind: str | None
    """Its type in words, or None if it cannot be read."""
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int
    chunk_bytes: int
    """What is decoded to get one value. 0 without compression."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    """No handle outlives a read, so there is none to run out of, to pickle or to fork."""
    import h5py

    if file.remote:
        with h5py.File(Seekable(file.read, file.size, _AHEAD_BYTES), "r") as handle:
            yield handle
        return
    try:
        with open_file(file.path) as handle:
            yield handle
    finally:
        file.require_unchanged(os.stat(file.path))


def _kind(dataset: Any) -> str | None:
    import h5py

    dtype, shape = dataset.dtype, dataset.shape[1:]
    if is_plain(dtype):
        if not dtype.names:
            return describe_rows(dtype.base, (*shape, *dtype.shape))
        members = (f"{n}: {describe_rows(dtype[n].base, dtype[n].shape)}" for n in dtype.names)
        return None if shape else f"{{{', '.join(members)}}}"
    item = None if shape else h5py.check_vlen_dtype(dtype)
    if item in (str, bytes):
        return "string"
    return describe_rows(item, ("*",)) if item is not None and item.kind in "biuf" else None


def _columns(file: File) -> dict[str, _Column]:
    import h5py

    found: dict[str, _Column] = {}

    def visit(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape:
            is_encoded = node.chunks and node.id.get_create_plist().get_nfilters()
            size = math.prod(node.chunks) * node.dtype.itemsize if is_encoded else 0
            chunk_rows = node.chunks[0] if is_encoded else 1
            found[name] = _Column(_kind(node), node.shape, node.dtype, chunk_rows, size)

    try:
        with _opened(file) as handle:
            handle.visititems(visit)
    except OSError as error:
        if type(error) is not OSError or error.errno:
            raise
        raise ValueError(f"{file} is truncated, or no HDF5 file: {error}") from None
    if not found:
        raise ValueError(f"{file} holds no dataset with rows")
    return found


def _length(file: File, columns: dict[str, _Column]) -> int:
    first = common_length(file, {name: column.shape for name, column in columns.items()})
    for name, column in columns.items():
        if column.kind is None:
            raise ValueError(
                f"{name!r} in {file} is of a type that cannot be read ({column.dtype}, shape "
                f"{column.shape}). Leave it out with columns="
            )
        limits.require_decodable(column.row_bytes, f"a row of {name!r} in {file}")
        block = max(column.chunk_bytes, column.row_bytes * min(column.chunk_rows, first))
        limits.require_decodable(block, f"a chunk of {name!r} in {file}")
    return first


class _Hdf5(Reader):
    """Reads single rows where that is cheap, and otherwise blocks of whole chunks."""

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        each = list((concurrently if files[0].remote else map)(_columns, files))
        kinds = [{name: str(column.kind) for name, column in own.items()} for own in each]
        self.schema = names = common_schema(files, kinds, options)
        each = [{name: columns[name] for name in names} for columns in each]
        super().__init__(files, map(_length, files, each))
        self._dtypes = {name: each[0][name].dtype for name in names}
        every = [column for columns in each for column in columns.values()]
        self.nbytes = sum(column.row_bytes * column.shape[0] for column in every)
        self.seekable = not any(file.remote for file in files) and all(
            column.chunk_rows == 1 or column.chunk_bytes <= _SMALL_CHUNK_BYTES for column in every
        )
        steps = [max(columns.values(), key=lambda c: c.row_bytes).chunk_rows for columns in each]
        if not self.seekable and max(steps) > 1:  # The widest column's chunks are decoded once.
            if (count := (np.diff(self.firsts) // steps).sum()) > _MOST_CHUNKS:
                raise ValueError(
                    f"{files[0]} and its shards have {count:,} compressed chunks, and the limit is "
                    f"{_MOST_CHUNKS:,}. Read fewer files at a time, or write larger chunks"
                )
            edges = map(np.arange, self.firsts[:-1], self.firsts[1:], steps)
            self.cuts = np.concatenate([*edges, self.firsts[-1:]])

    def read(self, ids: Ids) -> Table:
        (which, rows), faults = self.split(ids), Faults(len(ids))
        numbers, arrays = np.unique(which).tolist(), dict[str, Array]()
        for number in numbers:
            places = np.flatnonzero(which == number)
            with _opened(self.files[number]) as handle:
                for name in self.schema:
                    values = _readable(handle[name], rows[places], places, faults)
                    if len(numbers) == 1:
                        arrays[name] = values.astype(self._dtypes[name].base, copy=False)
                        continue
                    shape = len(ids), *values.shape[1:]
                    arrays.setdefault(name, np.empty(shape, self._dtypes[name].base))[places] = (
                        values
                    )
        return Table({name: self._column(name, arrays[name], faults) for name in arrays}, faults)

    def _column(self, name: str, values: Array, faults: Faults) -> Column:
        import h5py

        if not values.dtype.hasobject:
            return (
                {key: values[key] for key in values.dtype.names} if values.dtype.names else values
            )
        if self.schema[name] != "string":
            nothing = np.empty(0, h5py.check_vlen_dtype(self._dtypes[name]))
            rows = [nothing if row is None else row for row in values]
            lengths = np.fromiter(map(len, rows), np.int64, len(rows))
            return end_to_end(np.concatenate(rows, dtype=nothing.dtype), lengths, "array")
        text = Slices.from_strings([row or b"" for row in values], "str")
        return checked_utf8(text, faults, name)


def _readable(dataset: Any, rows: Ids, places: Ids, faults: Faults) -> Array:
    """The rows, with a fault for each one that lies in a damaged chunk."""
    try:
        return take_rows(dataset, rows)
    except OSError as error:
        if type(error) is not OSError or error.errno:
            raise
        problem = f"{dataset.name[1:]!r} cannot be decoded here: {error}"
    values = np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
    chunks = rows // (dataset.chunks or dataset.shape)[0]
    if (chunks == chunks[0]).all():
        faults.add(places, problem)
        return values
    for chunk in np.unique(chunks):
        own = chunks == chunk
        values[own] = _readable(dataset, rows[own], places[own], faults)
    return values


FORMATS = (Format("hdf5", _Hdf5, "h5 hdf5", rb"\x89HDF\r\n\x1a\n", gives_way=True, needs="h5py"),)
