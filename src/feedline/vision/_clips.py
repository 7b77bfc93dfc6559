"""Applies a recipe to every frame of a clip, with the same draws."""

from typing import Any

import numpy as np

from feedline.common import generators
from feedline.common.tensors import Array
from feedline.datasets.decoding import Keys
from feedline.vision._pixels import Reading
from feedline.vision._recipe import LiveRecipe, warn_of_python
from feedline.vision._render import Renderer
from feedline.vision._scene import Scene
from feedline.vision._spec import Shape, shape_after


class ClipRecipe:
    """The `ops` of `video.decode`."""

    def __init__(self, ops: Any) -> None:
        self._recipe, self._renderer = LiveRecipe(ops), Renderer(Reading("RGB", exif=False), True)
        recipe = self._recipe.current()
        self.varies = "a random image operation" if recipe.is_random else None
        self.user_code = bool(recipe.in_python)
        warn_of_python([recipe])

    @property
    def frame(self) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
        """The shape and type of a resulting frame, if they are the same for every film."""
        after = shape_after(self._recipe.current().native, Shape(None, 3, "uint8"))
        if after.size and after.channels and after.is_known and not self.user_code:
            return (after.channels, *after.size), np.dtype(after.dtype)
        return None

    def write(self, frames: list[Array], keys: Keys, out: Array) -> None:
        """As `apply`, straight into `out`. It needs `frame`."""
        self._renderer.write_alike(frames, (self._recipe.current().native, keys.key), keys, out)

    def apply(self, frames: list[Array], keys: Keys) -> Array:
        """From RGB frames with their channels last, and one row's keys, to frames x C x H x W."""
        renderer, recipe = self._renderer, self._recipe.current()
        view = recipe.native, keys.key
        if not self.user_code:
            return renderer.alike(frames, view, keys)
        results, before = [], generators.capture()
        for frame in frames:
            generators.restore(before)  # A Python operation then draws the same for each frame.
            (image,) = renderer.for_python.one(frame, [view], keys)
            results.append(Scene(keys, renderer).finish(image, recipe))
        return np.stack(results)
