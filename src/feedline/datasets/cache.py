"""Packs samples into flat arrays, which workers share and the native kernels read.

A packed sample comes back with the types it had. What would not stays a Python object.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, Form, offsets_of, samples_of
from feedline.batch.structure import Layout, layout_of
from feedline.datasets.base import Source, classes_of
from feedline.datasets.ragged import Ragged
from feedline.datasets.scan import scan
from feedline.datasets.stored import Dense, Fields, Objects, RaggedRows
from feedline.plan.task import Rows
from feedline.tensors import Array, Ids, from_tensor, heap, is_plain, is_tensor

_CHUNK = 256


class Cached(Source):
    """Describes itself as the dataset it was read from, so states pass between the two."""

    def __init__(self, parent: Source) -> None:
        packed = pack(scan(parent, "cache", lambda sample: sample))
        super().__init__(len(packed), packed)
        self.structure, self.classes = parent.describe(), classes_of(parent)

    def take(self, rows: Rows) -> Columns:
        return self.inputs[0].take(rows)

    def describe(self) -> str:
        return self.structure


def pack(samples: Iterable[Any]) -> Source:
    packer, remaining = _Packer(), iter(samples)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        packer.add(chunk)
    return packer.finish()


class _Piece(NamedTuple):
    form: Form
    values: Array
    lengths: Ids | None

    def kind(self) -> object:
        return self.form, self.values.dtype, self.values.shape[1:], self.lengths is None


class _Packer:
    """Collects one field. It holds fields of its own, flat pieces, or else plain objects."""

    def __init__(self) -> None:
        self.count = 0
        self.layout: Layout | None = None
        self.fields: list[_Packer] = []
        self.pieces: list[_Piece] = []
        self.objects: list[Any] = []

    def add(self, values: list[Any]) -> None:
        if self.objects or not self._add_packed(values):
            if self.count and not self.objects:
                everything = Rows.by_hand(np.arange(self.count, dtype=np.int64))
                self.objects = list(samples_of(self.finish().take(everything)))
            self.objects += values
        self.count += len(values)

    def _add_packed(self, values: list[Any]) -> bool:
        if len(set(map(type, values))) > 1:
            return False
        if layout := layout_of(values[0]):
            if not _rebuilds_whole(layout) or any(layout_of(value) != layout for value in values):
                return False
            if not self.count:
                self.layout, self.fields = layout, [_Packer() for _ in layout.keys]
            if layout != self.layout:
                return False
            for field, column in zip(self.fields, zip(*map(layout.values, values))):
                field.add(list(column))
            return True
        piece = _flatten(values)
        if piece is None or (self.count and (self.layout or piece.kind() != self.pieces[0].kind())):
            return False
        self.pieces.append(piece)
        return True

    def finish(self) -> Source:
        if self.objects or not self.count:
            return Objects(self.objects)
        if self.layout:
            return Fields(self.layout, [field.finish() for field in self.fields], self.count)
        form = self.pieces[0].form
        all_lengths = [piece.lengths for piece in self.pieces if piece.lengths is not None]
        values = self._joined()
        if not all_lengths:
            return Dense(values, form)
        lengths = np.concatenate(all_lengths)
        if form not in ("str", "bytes") and lengths.min() == lengths.max():
            return Dense(values.reshape(self.count, lengths[0], *values.shape[1:]), form)
        ragged = Ragged(values, offsets_of(lengths))
        ragged._form = form
        return RaggedRows(ragged)

    def _joined(self) -> Array:
        """Frees each piece once it is copied, so that the data is never held twice."""
        first, end = self.pieces[0].values, sum(len(piece.values) for piece in self.pieces)
        joined = np.empty((end, *first.shape[1:]), first.dtype)
        while self.pieces:
            values = self.pieces.pop().values
            joined[end - len(values) : end] = values
            end -= len(values)
        return joined


def _rebuilds_whole(layout: Layout) -> bool:
    """Other containers may hold more than their fields, such as a default or an attribute."""
    return layout.kind is dict or issubclass(layout.kind, tuple)


def _flatten(values: list[Any]) -> _Piece | None:
    """Values of one type as a flat piece, if that loses nothing."""
    kind = type(values[0])
    if kind is str or kind is bytes:
        text = Ragged.from_list(values)
        return _Piece(text._form, text.values, np.diff(text.offsets))
    if kind is list:
        items = list(itertools.chain.from_iterable(values))
        if not items or type(items[0]) not in (int, float, bool):
            return None
        numbers = _native.stack(items, heap)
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
