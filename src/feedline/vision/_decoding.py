"""The transform that decodes one field of images."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, overload

from feedline import _native
from feedline.batch.columns import Columns, DeferredColumn, Record, Slices, samples_of
from feedline.batch.transpose import transpose
from feedline.common import checks
from feedline.common.tensors import Array, Ids, heap
from feedline.datasets.dataset import Dataset
from feedline.datasets.node import Node, Transform
from feedline.plan.randomness import derive
from feedline.plan.task import Rows
from feedline.streams.combine import as_node, as_public
from feedline.streams.stream import Stream
from feedline.vision import _pixels as pixels
from feedline.vision import _recipe as recipe
from feedline.vision._recipe import Recipe


@overload
def decode(ds: Dataset, *options: Any, **named: Any) -> Dataset: ...
@overload
def decode(ds: Stream, *options: Any, **named: Any) -> Stream: ...
@overload
def decode(ds: object, *options: Any, **named: Any) -> Dataset | Stream: ...
def decode(
    ds: Any,
    field: Any = "image",
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = None,
    flip: bool = False,
    mean: Any = None,
    std: Any = None,
    layout: Literal["HWC", "CHW"] = "HWC",
    *,
    dtype: Any = None,
    resize: int | None = None,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    exif: bool = True,
) -> Dataset | Stream:
    """The dataset or stream with one field turned into RGB pixels, lazily.

    field: a key or tuple index, holding files' bytes, Pillow images or arrays of pixels.
    size: of the result, or (height, width). Without it, each image keeps its own, and
        images of different sizes need padding to make a batch.
    crop: None stretches the whole image, "center" keeps its proportions, and "random" is
        a random resized crop, with `scale` for its share of the area and `ratio` for its shape.
    flip: mirror half of the images, at random.
    mean, std: for each channel, of levels from 0 to 1.
    layout: "HWC" is (height, width, channel). PyTorch's convolutions want "CHW", channels first.
    dtype: "uint8" or a float type. By default float32 if there is a mean or std, else uint8.
    resize: the length of the short side before a centre crop. By default, just enough.
    exif: turn each image upright as its EXIF orientation says.
    """
    checks.one_of("crop", crop, recipe.CROPS)
    shape = recipe.checked_size(size, crop)
    steps = Recipe(
        shape,
        crop,
        checks.flag("flip", flip),
        checks.flag("exif", exif),
        recipe.checked_resize(resize, shape, crop),
        recipe.checked_range("scale", scale, 1),
        recipe.checked_range("ratio", ratio, math.inf),
        checks.one_of("layout", layout, ("HWC", "CHW")) == "CHW",
        recipe.level_tables(mean, std, dtype),
    )
    node = as_node(ds)
    return as_public(node.transformed(_Decode(node, field, steps)))


class _Decode(Transform):
    """Decodes one field. Its stage, the count of random ones before it, keeps their draws apart."""

    name, decodes = "decode", True

    def __init__(self, parent: Node, field: Any, steps: Recipe) -> None:
        self._field, self._recipe, self._backend = field, steps, recipe.backend()
        self.writes = field
        self._stage = sum(isinstance(t, _Decode) and bool(t.varies) for t in parent.transforms())
        if steps.crop == "random" or steps.flip:
            self.varies = "a random crop or flip"

    def apply(self, parent: Node, rows: Rows) -> Columns:
        columns = parent.take(rows)
        if not isinstance(columns, Record | Slices | DeferredColumn):
            samples = list(columns)
            columns = transpose(samples, "decode", True) or samples
        if self._field is None or not isinstance(columns, Record):
            if question := _meant_as_size(self._field):
                raise KeyError(
                    f"decode has field={self._field!r}, but the samples have no fields{question}"
                )
            return self._images(parent, columns, rows)
        keys = columns.layout.keys
        if self._field not in keys:
            raise KeyError(
                f"decode has field={self._field!r}, but the fields are {list(keys)}"
                + _meant_as_size(self._field)
            )
        fields = [
            self._images(parent, column, rows) if key == self._field else column
            for key, column in zip(keys, columns.fields)
        ]
        return dataclasses.replace(columns, fields=fields)

    def _images(self, parent: Node, column: Columns, rows: Rows) -> Columns:
        key = derive(rows.seed, "decode", self._stage)
        words = _native.random_words(key, rows.epochs, rows.positions, _native.RANDOM_WORDS)
        pictures = []
        for row, value in enumerate(_values(column)):
            with _NamingSample(parent, rows, row, is_damage=False):
                pictures.append(pixels.as_picture(value, self._recipe.exif))
        if size := self._recipe.size:
            return self._deferred(parent, pictures, words, rows, size)
        return (
            self._at_own_size(parent, picture, words[row : row + 1], rows.pick(slice(row, row + 1)))
            for row, picture in enumerate(pictures)
        )

    def _at_own_size(self, parent: Node, picture: Array, words: Array, row: Rows) -> Array:
        with _NamingSample(parent, row, 0, is_damage=True):
            size = None
            if picture.ndim == 1 and self._backend.jpeg != "Pillow":
                size = _native.jpeg_shape(picture, self._recipe.exif)
            if size is None and picture.ndim == 1:
                picture = pixels.decoded(picture, self._recipe.exif)
        image: Array = self._deferred(
            parent, [picture], words, row, size or picture.shape[:2]
        ).draw(heap)[0]
        return image

    def _deferred(
        self, parent: Node, pictures: list[Array], words: Array, rows: Rows, size: tuple[int, ...]
    ) -> DeferredColumn:
        steps = self._recipe

        def write(batch: Array, slots: Ids) -> None:
            out = batch.transpose(0, 2, 3, 1) if steps.channels_first else batch
            for row, problem in self._render(pictures, words, out, slots):
                with _NamingSample(parent, rows, row, is_damage=True):
                    if problem:
                        raise ValueError(problem)
                    picture = pixels.decoded(pictures[row], steps.exif)
                    self._render([picture], words[row : row + 1], out, slots[row : row + 1])

        shape = (3, *size) if steps.channels_first else (*size, 3)
        return DeferredColumn((len(pictures), *shape), steps.dtype, write)

    def _render(
        self, pictures: list[Array], words: Array, out: Array, slots: Ids
    ) -> list[tuple[int, str]]:
        steps, backend = self._recipe, self._backend
        geometry = recipe.CROPS.index(steps.crop), steps.flip, steps.exif, steps.resize
        paths = backend.jpeg != "Pillow", backend.resize == "AVX2"
        return _native.render(
            pictures, words, out, slots, steps.tables, *geometry, steps.scale, steps.ratio, *paths
        )


@dataclasses.dataclass(slots=True)
class _NamingSample:
    """Puts the sample and its file into the message of what is wrong with an image."""

    source: Node
    rows: Rows
    row: int
    is_damage: bool
    """Whether a failure lies in the file, rather than in what kind of value was given."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, ImportError | MemoryError):
            message = f"cannot decode {self.source.name_row(self.rows, self.row)}: {error}"
            failure = (TypeError if kind is TypeError else ValueError)(message)
            if self.is_damage:  # As a note, to keep it out of the lists of bad samples.
                failure.add_note(
                    "To go on without such images, give the Loader on_error=fl.Skip(n). "
                    "`feedline check PATH` lists them all"
                )
            raise failure from None


def _meant_as_size(field: Any) -> str:
    """A hint for users who passed the size as the second argument, which is the field."""
    could_be = field and isinstance(field, int | tuple | list)
    return f". Did you mean size={field!r}?" if could_be else ""


def _values(column: Columns) -> Iterable[Any]:
    """Views where the values lie in arrays, since nothing here changes them."""
    if isinstance(column, Record) and "bytes" in column.layout.keys:
        column = column.fields[column.layout.keys.index("bytes")]
    if not isinstance(column, Slices) or column.form in ("str", "python"):
        return samples_of(column)
    which = [0] * len(column) if column.which is None else column.which.tolist()
    places = zip(map(column.arrays.__getitem__, which), column.starts.tolist())
    if column.lengths is None:
        return [array[start] for array, start in places]
    return [a[start : start + n] for (a, start), n in zip(places, column.lengths.tolist())]
