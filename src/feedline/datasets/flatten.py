"""Lays samples out in flat arrays, which workers share and the native kernels read.

A sample comes back with the types it had. A value that would lose its type stays a Python object.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import Form, offsets_of, samples_of
from feedline.batch.structure import Layout, layout_of
from feedline.common.tensors import Array, Ids, from_tensor, heap, is_plain, is_tensor
from feedline.datasets.encoded import Encoded, encode
from feedline.datasets.ragged import Ragged
from feedline.datasets.scan import rows_from
from feedline.datasets.source import Source
from feedline.datasets.stored import Dense, Fields, Objects, RaggedRows

_CHUNK = 256


class Collector:
    """Collects one field's values in memory."""

    encodes = False
    """Whether Python objects must be turned into bytes."""

    def __init__(self) -> None:
        self.length = 0
        self.like = np.empty(0)
        self._pieces: list[Array] = []

    def append(self, values: Array) -> None:
        self._pieces.append(values)
        self.like, self.length = values[:0].copy(), self.length + len(values)

    def joined(self) -> Array:
        """Frees each piece once it is copied, so that the data is never held twice."""
        joined, end = np.empty((self.length, *self.like.shape[1:]), self.like.dtype), self.length
        while self._pieces:
            values = self._pieces.pop()
            joined[end - len(values) : end] = values
            end -= len(values)
        return joined


def flatten(samples: Iterable[Any], new_collector: Callable[[], Collector] = Collector) -> Source:
    field, remaining = _Field(new_collector), iter(samples)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        field.add(chunk)
    return field.finish()


class _Piece(NamedTuple):
    """One chunk of a field's values, as a flat array."""

    form: Form
    values: Array
    lengths: Ids | None

    def kind(self) -> object:
        return self.form, self.values.dtype, self.values.shape[1:], self.lengths is None


class _Field:
    """Collects one field of the samples: as nested fields, flat pieces, or else plain objects."""

    def __init__(self, new_collector: Callable[[], Collector]) -> None:
        self._new_collector, self._collector = new_collector, new_collector()
        self.count = 0
        self.layout: Layout | None = None
        self.fields: list[_Field] = []
        self.pieces: list[_Piece] = []
        """Their values are in the collector."""
        self.objects: list[Any] | _Field | None = None

    def add(self, values: list[Any]) -> None:
        if self.objects is None and not self._add_flat(values):
            earlier = self.finish()
            self.objects = _Field(self._new_collector) if self._collector.encodes else []
            for start in range(0, self.count, _CHUNK):
                rows = rows_from(start, min(start + _CHUNK, self.count))
                self._add_objects(list(samples_of(earlier.take(rows))))
        if self.objects is not None:
            self._add_objects(values)
        self.count += len(values)

    def _add_objects(self, values: list[Any]) -> None:
        if isinstance(self.objects, _Field):
            self.objects.add(list(map(encode, values)))
        elif self.objects is not None:
            self.objects += values

    def _add_flat(self, values: list[Any]) -> bool:
        if len(set(map(type, values))) > 1:
            return False
        if layout := layout_of(values[0]):
            if not _rebuilds_whole(layout) or any(layout_of(value) != layout for value in values):
                return False
            if not self.count:
                self.layout, self.fields = (
                    layout,
                    [_Field(self._new_collector) for _ in layout.keys],
                )
            if layout != self.layout:
                return False
            for field, column in zip(self.fields, zip(*map(layout.values, values))):
                field.add(list(column))
            return True
        piece = _as_piece(values, self._collector.like.dtype if self.pieces else np.dtype(np.int64))
        if piece is None or (self.count and (self.layout or piece.kind() != self.pieces[0].kind())):
            return False
        self._collector.append(piece.values)
        self.pieces.append(piece._replace(values=self._collector.like))
        return True

    def finish(self) -> Source:
        if isinstance(self.objects, _Field):
            return Encoded(self.objects.finish())
        if self.objects or not self.count:
            return Objects(self.objects or [])
        if self.layout:
            return Fields(self.layout, [field.finish() for field in self.fields], self.count)
        form, values = self.pieces[0].form, self._collector.joined()
        all_lengths = [piece.lengths for piece in self.pieces if piece.lengths is not None]
        if not all_lengths:
            return Dense(values, form)
        lengths = np.concatenate(all_lengths)
        if form not in ("str", "bytes") and lengths.min() == lengths.max() > 0:
            return Dense(values.reshape(self.count, lengths[0], *values.shape[1:]), form)
        ragged = Ragged(values, offsets_of(lengths))
        ragged._form = form
        return RaggedRows(ragged)


def _rebuilds_whole(layout: Layout) -> bool:
    """Other containers may hold more than their fields, such as a default or an attribute."""
    return layout.kind is dict or issubclass(layout.kind, tuple)


def _as_piece(values: list[Any], so_far: np.dtype[Any]) -> _Piece | None:
    """Values of one type as a flat piece, if that loses nothing."""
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
