"""Saves a picture of some augmented images."""

import importlib
import os
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from feedline import vision
from feedline.common import checks, permissions, storage
from feedline.common.skip import Skip
from feedline.common.tensors import Array
from feedline.datasets.cache.identity import Identity
from feedline.datasets.dataset import Dataset
from feedline.loader import Loader
from feedline.vision._recipe import spec_of
from feedline.vision._spec import walk

_ROWS, _COLUMNS = 4, 8
_MOST_SKIPPED = 1000


def named_recipe(name: str) -> Any:
    """The object that `module:name` or `file.py:name` stands for."""
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ValueError(f"--recipe must be like module:name or file.py:name, not {name!r}")
    is_file = source.endswith(".py")
    # As if it were run, so that it finds the modules beside it.
    sys.path.insert(0, os.path.dirname(os.path.abspath(source)) if is_file else os.getcwd())
    names = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    if attribute not in names:
        raise ValueError(f"{source} has no {attribute!r}")
    return names[attribute]


def draw(data: Dataset, column: str, recipe: Any, size: int, path: str) -> None:
    """Without a recipe, it draws random crops. The views of one image lie side by side."""
    pillow = checks.needs("PIL.Image", "--grid", "pillow")
    images = data.map(lambda row: {"image": row[column]})
    views = recipe if isinstance(recipe, Mapping) else {"image": recipe or ()}
    if recipe is None:
        images = vision.decode(images, size=size, crop="random", flip=True, layout="CHW")
    else:
        images = vision.transform(images, recipe)
    across = max(_COLUMNS // len(views), 1)
    options: Any = {"last": "wrap", "on_error": Skip(_MOST_SKIPPED), "with_info": True}
    with Loader(images, _ROWS * across, shuffle=True, workers=0, collate=list, **options) as loader:
        rows, info = loader.peek()
    # A readable image takes the place of each that is skipped.
    if not info.valid[: len(images)].all():
        print("\nthe grid leaves out images that cannot be read. `feedline check` lists them")
    columns = across * len(views)
    grid = pillow.new("RGB", (columns * size, _ROWS * size))
    tiles = (_visible(row[name], ops) for row in rows for name, ops in views.items())
    for place, pixels in enumerate(tiles):
        tile = pillow.fromarray(pixels)
        tile.thumbnail((size, size))
        grid.paste(tile, (place % columns * size, place // columns * size))
    target = Path(path)
    mode = permissions.mode_for(target, Identity(data._node).sources())
    kind = pillow.registered_extensions().get(target.suffix.lower())
    if kind is None:
        raise ValueError(f"--grid needs the name of an image file, such as grid.png, not {path}")
    with storage.replacing(target, mode, durable=False) as file:
        grid.save(file, kind)
    what = "random crops" if recipe is None else "results of the recipe"
    print(f"\nsaved {_ROWS * columns} {what} in {path}")


def _visible(result: Any, ops: Any) -> Array:
    """As 8-bit pixels. `Normalize` is undone, and other floats are fitted to the range."""
    image = np.asarray(result)
    if image.ndim != 3 or len(image) not in (1, 3):
        raise ValueError(f"the grid needs results of 1 or 3 channels first, not {image.shape}")
    image = np.broadcast_to(image.transpose(1, 2, 0), (*image.shape[1:], 3))
    if image.dtype == np.uint8:
        return np.ascontiguousarray(image)
    undone = [spec for spec in walk(spec_of([ops])) if spec["kind"] == "normalize"]
    for spec in reversed(undone):
        image = image * spec["std"] + spec["mean"]
    if not undone:
        low, high = min(image.min(), 0), max(image.max(), 1)
        image = (image - low) / (high - low)
    levels: Array = np.rint(image.clip(0, 1) * 255).astype(np.uint8)
    return levels
