"""Lays samples out in flat arrays, which workers share and the native kernels read.

A sample comes back with the types it had. A value that would lose its type stays a Python object.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, Form, Record, Slices, dtype_when_read, offsets_of
from feedline.batch.structure import Layout, layout_of
from feedline.common.tensors import Array, Ids, from_tensor, heap, is_plain, is_tensor
from feedline.datasets.encoded import Encoded, encode
from feedline.datasets.ragged import Ragged
from feedline.datasets.scan import listed, rows_from
from feedline.datasets.source import Source
from feedline.datasets.stored import Dense, Fields, Objects, RaggedRows

_CHUNK = 256
_WIDTHS = [
    (np.dtype(name), np.iinfo(name).min, np.iinfo(name).max)
    for name in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "int64")
]


def flatten(samples: Iterable[Any]) -> Source:
    flattener, remaining = Flattener(), iter(samples)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        flattener.add(chunk)
    return flattener.finish()


def narrowest(pieces: Iterable[Array]) -> np.dtype[Any]:
    """The smallest dtype that holds all of these integers."""
    bounds = [int(bound) for each in pieces if each.size for bound in (each.min(), each.max())]
    low, high = min(bounds, default=0), max(bounds, default=0)
    return next(dtype for dtype, least, most in _WIDTHS if least <= low and high <= most)


Storable: TypeAlias = Record | Slices | list[Any]
"""Samples, or columns that a `Flattener` takes without making a Python object of each number."""


def storable(columns: Columns) -> Storable:
    """Keeps the runs of numbers that lie in arrays, such as tokens, and lists all else."""
    if isinstance(columns, Record) and columns.layout.kind in (dict, tuple) and columns.fields:
        return Record(columns.layout, list(map(storable, columns.fields)), columns.count)
    if isinstance(columns, Slices) and columns.lengths is not None and columns.arrays[0].ndim == 1:
        is_ints = columns.form == "python" and columns.dtype == np.int64
        if is_ints or (columns.form == "array" and columns.dtype.kind in "biuf"):
            return columns
    return listed(columns)


def count_of(values: Storable) -> int:
    return values.count if isinstance(values, Record) else len(values)


class _Piece(NamedTuple):
    """One chunk of a field's values, as a flat array."""

    form: Form
    values: Array
    lengths: Ids | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtype_when_read(self.values.dtype, self.form)

    def kind(self) -> object:
        return self.form, self.dtype, self.values.shape[1:], self.lengths is None

    def holds_lists_of_ints(self) -> bool:
        return self.form == "python" and self.dtype == np.int64 and self.lengths is not None


class Flattener:
    """Collects samples, or one field of them: as nested fields, flat pieces, or else objects.

    narrows: store lists of ints at the width that they need.
    encodes: turn objects into bytes, for a file.
    """

    def __init__(self, narrows: bool = False, encodes: bool = False) -> None:
        self._narrows, self._encodes = narrows, encodes
        self.count = 0
        self._layout: Layout | None = None
        self._fields: list[Flattener] = []
        self._pieces: list[_Piece] = []
        self._objects: list[Any] | Flattener | None = None

    @property
    def nbytes(self) -> int:
        """Of the flat values."""
        if isinstance(self._objects, Flattener):
            return self._objects.nbytes
        own = sum(piece.values.nbytes for piece in self._pieces)
        return own + sum(field.nbytes for field in self._fields)

    def add(self, values: Storable) -> None:
        if not count_of(values):
            return
        if self._objects is None and not self._add_flat(values):
            earlier = self.finish()
            self._objects = Flattener() if self._encodes else []
            for chunk in chunks_of(earlier):
                self._add_objects(chunk)
        if self._objects is not None:
            self._add_objects(listed(values))
        self.count += count_of(values)

    def _add_objects(self, values: list[Any]) -> None:
        if isinstance(self._objects, Flattener):
            self._objects.add(list(map(encode, values)))
        elif self._objects is not None:
            self._objects += values

    def _add_flat(self, values: Storable) -> bool:
        if isinstance(values, list) and len(set(map(type, values))) > 1:
            return False
        if isinstance(values, list) and (layout := layout_of(values[0])):
            if not _rebuilds_whole(layout) or any(layout_of(value) != layout for value in values):
                return False
            values = Record(layout, list(map(list, zip(*map(layout.values, values)))), len(values))
        if isinstance(values, Record):
            if not self.count:
                self._layout = values.layout
                self._fields = [Flattener(self._narrows, self._encodes) for _ in values.fields]
            if values.layout != self._layout:
                return False
            for field, column in zip(self._fields, values.fields):
                field.add(cast(Storable, column))
            return True
        pieces = self._pieces
        piece = _as_piece(values, pieces[0].dtype if pieces else np.dtype(np.int64))
        if piece is None or (self.count and (self._layout or piece.kind() != pieces[0].kind())):
            return False
        if self._narrows and piece.holds_lists_of_ints():
            piece = piece._replace(
                values=piece.values.astype(narrowest([piece.values]), copy=False)
            )
        pieces.append(piece)
        return True

    def finish(self) -> Source:
        if isinstance(self._objects, Flattener):
            return Encoded(self._objects.finish())
        if self._objects or not self.count:
            return Objects(self._objects or [])
        if self._layout:
            return Fields(self._layout, [field.finish() for field in self._fields], self.count)
        all_lengths = [piece.lengths for piece in self._pieces if piece.lengths is not None]
        form, values = self._pieces[0].form, self._joined()
        if not all_lengths:
            return Dense(values, form)
        lengths = np.concatenate(all_lengths)
        if form not in ("str", "bytes") and lengths.min() == lengths.max() > 0:
            return Dense(values.reshape(self.count, lengths[0], *values.shape[1:]), form)
        ragged = Ragged(values, offsets_of(lengths))
        ragged._form = form
        return RaggedRows(ragged)

    def _joined(self) -> Array:
        """Frees each piece once it is copied, so that the data is never held twice."""
        pieces, dtype = self._pieces, self._pieces[0].dtype
        if self._narrows and pieces[0].holds_lists_of_ints():
            dtype = narrowest(piece.values for piece in pieces)
        end = sum(len(piece.values) for piece in pieces)
        joined = np.empty((end, *pieces[0].values.shape[1:]), dtype)
        while pieces:
            values = pieces.pop().values
            joined[end - len(values) : end] = values
            end -= len(values)
        return joined


def chunks_of(stored: Source) -> Iterator[list[Any]]:
    """The samples of data that has been laid out, a few at a time."""
    for start in range(0, len(stored), _CHUNK):
        yield listed(stored.take(rows_from(start, min(start + _CHUNK, len(stored)))))


def _rebuilds_whole(layout: Layout) -> bool:
    """Other containers may hold more than their fields, such as a default or an attribute."""
    return layout.kind is dict or issubclass(layout.kind, tuple)


def _as_piece(values: Slices | list[Any], so_far: np.dtype[Any]) -> _Piece | None:
    """Values of one type as a flat piece, if that loses nothing."""
    if isinstance(values, Slices):
        as_stored = dataclasses.replace(values, form="array")
        return _Piece(values.form, as_stored.joined(), values.lengths)
    kind = type(values[0])
    if kind is str or kind is bytes:
        text = Ragged.from_list(values)
        return _Piece(text._form, text.values, np.diff(text.offsets))
    if kind is list:
        items = list(itertools.chain.from_iterable(values))
        if items and type(items[0]) not in (int, float, bool):
            return None
        numbers = _native.stack(items, heap) if items else np.empty(0, so_far)
        return None if numbers is None else _Piece("python", numbers, _lengths(values))
    form: Form = "python" if kind in (int, float, bool) else "array"
    if is_tensor(values[0]) and kind.__name__ == "Tensor":
        form, values = "tensor", list(map(from_tensor, values))
    elif kind is np.memmap:
        values = list(map(np.asarray, values))
    if all(type(value) is np.ndarray and value.ndim for value in values):
        kinds = {(value.dtype, value.shape[1:]) for value in values}
        if len(kinds) > 1 or not is_plain(values[0].dtype):
            return None
        return _Piece(form, np.concatenate(values, dtype=values[0].dtype), _lengths(values))
    if kind is np.ndarray:  # Those without axes would come back as scalars.
        return None
    numbers = _native.stack(values, heap)
    return None if numbers is None else _Piece(form, numbers, None)


def _lengths(values: list[Any]) -> Ids:
    return np.fromiter(map(len, values), np.int64, len(values))
