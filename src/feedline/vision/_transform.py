"""`vision.transform`: whole recipes, with views, masks and boxes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np

from feedline.batch.columns import Columns, DeferredColumn, Record
from feedline.batch.structure import Layout
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.datasets.dataset import Dataset
from feedline.datasets.decoding import Decode, Decoder, EncodedRows
from feedline.streams.combine import as_node, as_public
from feedline.streams.stream import Stream
from feedline.vision import _pixels as pixels
from feedline.vision import _targets as targets
from feedline.vision._recipe import LiveRecipe, Recipe, warn_of_python
from feedline.vision._render import Renderer, View
from feedline.vision._scene import Scene


@overload
def transform(ds: Dataset, ops: Any, *options: Any, **named: Any) -> Dataset: ...
@overload
def transform(ds: Stream, ops: Any, *options: Any, **named: Any) -> Stream: ...
@overload
def transform(ds: object, ops: Any, *options: Any, **named: Any) -> Dataset | Stream: ...
def transform(
    ds: Any,
    ops: Any,
    field: Any = "image",
    *,
    masks: Any = None,
    boxes: Any = None,
    labels: Any = None,
    mode: Literal["RGB", "L"] | None = "RGB",
    layout: Literal["CHW", "HWC"] = "CHW",
    exif: bool = True,
) -> Dataset | Stream:
    """The dataset or stream with its images decoded and put through `ops`, in one native pass.

    The result is uint8, or float32 after `Normalize`. Draws are keyed by seed, epoch and position.

    ds: the dataset or stream.
    ops: a list of this module's operations, a torchvision `Compose`, or timm's transform. Any other
        function among them runs in Python. A dict of such lists gives a field for each key.
        A change that you make to them between epochs takes effect.
    field: a key or tuple index, holding files' bytes, Pillow images or arrays in HWC.
    masks: the field of a mask, or a list of them. Masks keep their ids and follow the geometry.
    boxes: the field of boxes as (left, top, right, bottom) in pixels. They are clipped, and one
        that leaves the picture is dropped.
    labels: the fields with an entry for each box, which is dropped with it. Without this, a
        dropped box brings a warning. If there are no such fields, give an empty list.
    mode: "RGB", "L" for grey, or None to keep every channel and the bit depth.
    layout: "CHW" puts channels first, as PyTorch wants. "HWC" puts them last.
    exif: turn each image upright as its EXIF orientation says.
    """
    reading = pixels.Reading(
        checks.one_of("mode", mode, ("RGB", "L", None)), checks.flag("exif", exif)
    )
    renderer = Renderer(reading, checks.one_of("layout", layout, ("CHW", "HWC")) == "CHW")
    masks, labels = _names(masks), labels if labels is None else _names(labels)
    if labels and boxes is None:
        raise ValueError(
            f"labels={labels} names fields with an entry for each box. Give boxes= too"
        )
    decoder: Decoder
    if not masks and boxes is None:
        decoder = _Images(field, ops, renderer)
    elif isinstance(ops, Mapping):
        raise ValueError("masks and boxes can follow one view only. Give ops as a list")
    else:
        decoder = _Scenes(field, LiveRecipe(ops), renderer, masks, boxes, labels)
    node = as_node(ds)
    return as_public(node.transformed(Decode(node, decoder)))


def _names(fields: Any) -> list[Any]:
    return [] if fields is None else list(fields) if isinstance(fields, list | tuple) else [fields]


class _Recipes(Decoder):
    name = "transform"

    def __init__(self, fields: Sequence[Any], recipes: Sequence[Recipe]) -> None:
        self.fields = fields
        self.user_code = any(recipe.in_python for recipe in recipes)
        if any(recipe.is_random for recipe in recipes):
            self.varies = "a random image operation"
        warn_of_python(recipes, len(fields) > 1)


class _Images(_Recipes):
    """One result of each image, or several views of it."""

    def __init__(self, field: Any, ops: Any, renderer: Renderer) -> None:
        self.splits = isinstance(ops, Mapping)
        if self.splits and not ops:
            raise ValueError("ops is an empty dict. Give a list of operations for each view")
        views = ops if self.splits else {None: ops}
        self._recipes = {name: LiveRecipe(each) for name, each in views.items()}
        self._renderer = renderer
        super().__init__([field], [each.current() for each in self._recipes.values()])

    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        (field,) = self.fields
        recipes = {name: each.current() for name, each in self._recipes.items()}
        pictures = self._renderer.pictures(encoded, field)
        keys = [encoded.keys.branch(f"view {n}") if self.splits else encoded.keys for n in recipes]
        views = [(recipe.native, each.key) for recipe, each in zip(recipes.values(), keys)]
        columns: Sequence[Columns]
        if not self.user_code:
            columns = self._renderer.columns(encoded, pictures, views)
        else:
            pairs = zip(encoded.singly(), pictures)
            rows = (self._staged(*pair, views, recipes.values()) for pair in pairs)
            columns = list(map(list, zip(*rows))) if self.splits else [(row[0] for row in rows)]
        if not self.splits:
            return {field: columns[0]}
        return {field: Record(Layout(dict, tuple(recipes)), list(columns), len(encoded))}

    def _staged(
        self, row: EncodedRows, picture: Any, views: list[View], recipes: Iterable[Recipe]
    ) -> list[Any]:
        images = row.attempt(0, self._renderer.for_python.one, picture, views, row.keys)
        return [
            Scene(row.keys._replace(key=key), self._renderer, row).finish(image, recipe)
            for image, recipe, (_, key) in zip(images, recipes, views)
        ]


class _Scenes(_Recipes):
    """Images with masks or boxes. Each is moved by the same draws."""

    def __init__(
        self,
        field: Any,
        recipe: LiveRecipe,
        renderer: Renderer,
        masks: list[Any],
        boxes: Any,
        labels: list[Any] | None,
    ) -> None:
        self._warns_of_drops, labels = labels is None, labels or []
        moved = [field, *masks, *([] if boxes is None else [boxes])]
        if len(set(moved)) < len(moved) or {field, boxes} & set(labels):
            raise ValueError(
                f"the image, masks, boxes and labels must be different fields, not {moved + labels}"
            )
        super().__init__(list(dict.fromkeys(moved + labels)), [recipe.current()])
        self._recipe, self._renderer = recipe, renderer
        self._masks, self._boxes, self._labels = masks, boxes, labels

    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        field, renderer, recipe = self.fields[0], self._renderer, self._recipe.current()
        view = recipe.native, encoded.key
        pictures = zip(encoded.singly(), renderer.pictures(encoded, field))
        scenes = [row.attempt(0, self._scene, row, picture, recipe) for row, picture in pictures]
        columns: dict[Any, Any] = {}
        if self.user_code:
            columns[field] = [self._staged(*pair, recipe) for pair in zip(encoded.singly(), scenes)]
        else:
            (columns[field],) = renderer.columns(encoded, [scene.image for scene in scenes], [view])
        for index, name in enumerate(self._masks):
            columns[name] = [scene.masks[index] for scene in scenes]
        for name in self._labels:
            columns[name] = [
                encoded.attempt(row, targets.kept_entries, name, values, scenes[row].kept)
                for row, values in enumerate(columns.get(name, encoded.values[name]))
            ]
        if self._boxes is not None:
            columns[self._boxes] = [each.boxes[each.kept].astype(np.float32) for each in scenes]
        if self._warns_of_drops and not all(each.kept.all() for each in scenes):
            checks.warn(
                "a box was dropped, so any field with an entry for each box is now out of step. "
                "Name those fields in labels=, or give labels=[] if there are none"
            )
        if dtype := recipe.mask_dtype:
            columns |= {name: _cast(columns[name], np.dtype(dtype)) for name in self._masks}
        return columns

    def _scene(self, row: EncodedRows, picture: Any, recipe: Recipe) -> Scene:
        """With the masks and boxes moved by the recipe's native start, but not yet the image."""
        picture, size = self._renderer.measured(picture)
        scene, exif = (
            Scene(row.keys, self._renderer, row, picture, size),
            self._renderer.reading.exif,
        )
        scene.masks = [
            targets.as_mask(row.values[name][0], size, recipe, exif) for name in self._masks
        ]
        if self._boxes is not None:
            scene.boxes = targets.as_boxes(row.values[self._boxes][0])
            scene.kept, scene.has_boxes = np.ones(len(scene.boxes), bool), True
        scene.move_targets((recipe.native, row.key))
        return scene

    def _staged(self, row: EncodedRows, scene: Scene, recipe: Recipe) -> Any:
        view = recipe.native, row.key
        (image,) = row.attempt(0, self._renderer.for_python.one, scene.image, [view], row.keys)
        return scene.finish(image, recipe)


def _cast(masks: list[Array], dtype: np.dtype[Any]) -> Columns:
    """Masks of one shape are widened as they are written into the batch."""
    if len({mask.shape for mask in masks}) > 1:
        return [mask.astype(dtype) for mask in masks]

    def write(out: Array, slots: Ids) -> None:
        for slot, mask in zip(slots.tolist(), masks):
            out[slot] = mask

    return DeferredColumn((len(masks), *masks[0].shape), dtype, write)
