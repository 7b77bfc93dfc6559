"""Calls the native kernel: on whole batches where the results' shape is known, else row by row."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, DeferredColumn
from feedline.common.tensors import Alloc, Array, Ids, empty, heap
from feedline.datasets.decoding import EncodedRows, Keys
from feedline.vision import _pixels as pixels
from feedline.vision._backend import native_paths
from feedline.vision._pixels import Reading
from feedline.vision._spec import Shape, Spec, shape_after

View = tuple[Spec, int]
"""A native recipe, and the key of its draws."""
_CHANNELS = {"RGB": 3, "L": 1, None: 0}
_FIRST = np.zeros(1, np.int64)


@dataclasses.dataclass(frozen=True)
class Renderer:
    """How pictures are read, and how the results are laid out."""

    reading: Reading
    channels_first: bool
    tables: Array | None = None
    """For each channel, what the 256 levels of the result are replaced with."""
    is_mask: bool = False
    paths: dict[str, Any] = dataclasses.field(default_factory=native_paths)

    @property
    def for_python(self) -> "Renderer":
        """For results that are not final. They keep their channels last."""
        return dataclasses.replace(self, channels_first=False)

    def pictures(self, encoded: EncodedRows, field: Any) -> list[Any]:
        """The values as the kernel takes them. It hands back the arrays that it cannot use."""
        # By their number of axes and their third: a file's bytes, and pixels with 1 or 3 channels.
        direct = {(1, ()), (3, (1,)), (3, (3,))} if self.reading.mode else set()
        return [
            value
            if type(value) is bytes
            or (type(value) is np.ndarray and (value.ndim, value.shape[2:]) in direct)
            else encoded.attempt(row, pixels.as_picture, value, self.reading)
            for row, value in enumerate(encoded.values[field])
        ]

    def measured(self, picture: Any) -> tuple[Any, tuple[int, int]]:
        """With its upright height and width. A picture is decoded if only that tells them."""
        if self.paths["jpeg"] and (size := _native.jpeg_shape(picture, self.reading.exif)):
            return picture, size
        picture = pixels.decoded(picture, self.reading)
        return picture, picture.shape[:2]

    def columns(
        self, encoded: EncodedRows, pictures: list[Any], views: Sequence[View]
    ) -> Sequence[Columns]:
        """A column for each view. A picture is decoded once for them all."""
        given = self._given(pictures)
        shapes = [shape_after(spec, given) for spec, _ in views]
        if all(shape.is_known for shape in shapes):
            return self._deferred(encoded, pictures, views, shapes)
        rows = (
            row.attempt(0, self.one, picture, views, row.keys)
            for row, picture in zip(encoded.singly(), pictures)
        )
        return [(row[0] for row in rows)] if len(views) == 1 else list(map(list, zip(*rows)))

    def one(self, picture: Any, views: Sequence[View], keys: Keys) -> list[Array]:
        """The views of one picture, each in an array of its own."""
        made: list[Array] = []

        def make(shape: tuple[int, ...], dtype: Any) -> Array:
            made.append(np.empty(self._laid_out(shape), self._dtype(dtype)))
            return self._channels_last(made[-1])

        self._render_one(picture, [(*view, make) for view in views], keys, _FIRST)
        return made

    def alike(self, pictures: list[Array], view: View, keys: Keys) -> Array:
        """Pictures of one shape, all with one row's draws, stacked."""
        (first,) = self.one(pictures[0], [view], keys)
        out = np.empty((len(pictures), *first.shape), first.dtype)
        out[0] = first
        self.write_alike(pictures[1:], view, keys, out[1:])
        return out

    def write_alike(self, pictures: list[Array], view: View, keys: Keys, out: Array) -> None:
        count, outputs = len(pictures), [(*view, self._channels_last(out))]
        same = Keys(keys.key, keys.epochs.repeat(count), keys.positions.repeat(count))
        for _, problem in self._render(pictures, outputs, same, np.arange(count, dtype=np.int64)):
            raise ValueError(problem)

    def _given(self, pictures: list[Any]) -> Shape:
        size = channels = dtype = None
        if type(pictures[0]) is np.ndarray and pictures[0].ndim == 3:
            kinds = {(getattr(p, "shape", None), getattr(p, "dtype", None)) for p in pictures}
            size = pictures[0].shape[:2] if len(kinds) == 1 else None
            if len({(shape and shape[2:], dtype) for shape, dtype in kinds}) == 1:
                channels, dtype = pictures[0].shape[2], pictures[0].dtype.name
        if mode := self.reading.mode:
            channels, dtype = _CHANNELS[mode], "uint8"
        return Shape(size, channels, dtype)

    def _deferred(
        self, encoded: EncodedRows, pictures: list[Any], views: Sequence[View], shapes: list[Any]
    ) -> Sequence[Columns]:
        def write(outs: Sequence[Array], slots: Ids) -> None:
            outputs = [(*view, self._channels_last(out)) for view, out in zip(views, outs)]
            for row, problem in self._render(pictures, outputs, encoded.keys, slots):
                if problem:
                    raise encoded.blame(row, ValueError(problem))
                keys, slot = encoded.keys.pick(row), slots[row : row + 1]
                encoded.attempt(row, self._render_one, pictures[row], outputs, keys, slot)

        kinds = [
            ((len(pictures), *self._laid_out((*size, channels))), self._dtype(dtype))
            for size, channels, dtype in shapes
        ]
        if len(views) == 1:
            return [DeferredColumn(*kinds[0], lambda out, slots: write([out], slots))]
        outs: list[Array] = []

        def draw(index: int, alloc: Alloc) -> Array:
            if not outs:
                made = [empty(alloc, *kind) for kind in kinds]
                write(made, np.arange(len(pictures), dtype=np.int64))
                outs.extend(made)
            return outs[index]

        return [_OneView(*kind, functools.partial(draw, n)) for n, kind in enumerate(kinds)]

    def _render_one(self, picture: Any, outputs: list[Any], keys: Keys, slot: Ids) -> None:
        problems = self._render([picture], outputs, keys, slot)
        if problems and not problems[0][1]:
            problems = self._render([pixels.decoded(picture, self.reading)], outputs, keys, slot)
        if problems:
            raise ValueError(problems[0][1])

    def _render(
        self, pictures: list[Any], outputs: list[Any], keys: Keys, slots: Ids
    ) -> list[tuple[int, str]]:
        mode, exif, _ = self.reading
        rows = keys.epochs, keys.positions, slots
        options = {"channels": _CHANNELS[mode], "is_mask": self.is_mask, "exif": exif, **self.paths}
        return _native.render(pictures, outputs, *rows, tables=self.tables, **options)[0]

    def _dtype(self, name: Any) -> np.dtype[Any]:
        return np.dtype(name) if self.tables is None else self.tables.dtype

    def _laid_out(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[2], *shape[:2]) if self.channels_first else shape

    def _channels_last(self, array: Array) -> Array:
        return array.swapaxes(-3, -2).swapaxes(-2, -1) if self.channels_first else array


class _OneView(DeferredColumn):
    """The first view to be drawn draws them all, into memory from its own `alloc`."""

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], draw: Callable[[Alloc], Array]
    ) -> None:
        super().__init__(shape, dtype, lambda out, slots: out.__setitem__(slots, draw(heap)))
        self._draw = draw

    def draw(self, alloc: Alloc) -> Array:
        return self._draw(alloc)
