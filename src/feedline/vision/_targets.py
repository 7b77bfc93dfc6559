"""Masks, boxes and their labels, which follow an image's geometry."""

from typing import Any

import numpy as np

from feedline import _native
from feedline.common import checks
from feedline.common.tensors import Array, from_tensor, is_tensor
from feedline.datasets.decoding import Keys
from feedline.vision import _pixels as pixels
from feedline.vision._recipe import Recipe
from feedline.vision._render import Renderer, View

_EXIF_HINT = "If it ignores the image's EXIF orientation, give exif=False"


def as_mask(value: Any, size: tuple[int, int], recipe: Recipe, exif: bool) -> Array:
    """The class ids, of shape (height, width) or (planes, height, width)."""
    value = pixels.unwrapped(value)
    if pixels.is_file(value):
        with pixels.opened(value) as image:
            mask = np.asarray(pixels.upright(image, exif))
    elif isinstance(value, np.ndarray | list) or hasattr(value, "getbands"):
        mask = np.asarray(pixels.upright(value, exif) if hasattr(value, "getbands") else value)
    else:
        advice = ". For a path, call read_files first" * isinstance(value, str)
        raise TypeError(f"a mask must be bytes or an array, not {checks.brief(value)}{advice}")
    if mask.dtype.kind not in "biuf":
        raise TypeError(f"a mask must hold numbers, not {mask.dtype}")
    if mask.ndim == 3 and mask.shape[1:] != size and mask.shape[:2] == size:
        mask = mask.transpose(2, 0, 1)
    if mask.ndim > 3 or mask.shape[-2:] != size:
        hint = f". {_EXIF_HINT}" * (mask.shape[:-3:-1] == size)
        raise ValueError(f"its mask has shape {mask.shape}, but the image is {size}{hint}")
    for fill in recipe.mask_fills if mask.dtype.kind in "iu" else ():
        if not np.iinfo(mask.dtype).min <= fill <= np.iinfo(mask.dtype).max:
            raise TypeError(f"a mask of {mask.dtype} cannot hold the fill {fill:g}")
    return mask


def mask_picture(mask: Array) -> Array:
    """As the kernel takes it: with its planes last, in a type that it copies."""
    kind = np.uint8 if mask.dtype.kind == "b" else np.float32 if mask.dtype.kind == "f" else None
    if not mask.size:  # No instances, which still have a height and a width.
        mask = np.zeros(mask.shape[-2:], mask.dtype)
    mask = np.require(mask, kind or mask.dtype.newbyteorder("="), "A")
    return mask[..., None] if mask.ndim == 2 else mask.transpose(1, 2, 0)


def moved_mask(renderer: Renderer, mask: Array, view: View, keys: Keys) -> Array:
    picture = mask_picture(mask)
    moved = renderer.one(picture, [view], keys)[0].view(picture.dtype)
    moved = moved[0] if mask.ndim == 2 else moved[: len(mask)]
    if mask.dtype.kind == "b":  # A fill such as 255 means "no class", not "part of the object".
        moved = moved == 1
    return moved.astype(mask.dtype.newbyteorder("="), copy=False)


def as_boxes(value: Any) -> Array:
    if (format := getattr(getattr(value, "format", None), "name", "XYXY")) != "XYXY":
        raise TypeError(f"boxes must be XYXY, not {format}. Convert them in a map first")
    try:
        boxes = np.array(from_tensor(value) if is_tensor(value) else value, np.float64, order="C")
    except (TypeError, ValueError):
        boxes = np.empty(1)
    if not boxes.size:
        return np.empty((0, 4))
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise TypeError(f"boxes must have shape (boxes, 4), not be {checks.brief(value)}")
    if len(wrong := boxes[~(np.isfinite(boxes).all(1) & (boxes[:, :2] <= boxes[:, 2:]).all(1))]):
        raise ValueError(
            f"the box {wrong[0].tolist()} is not (left, top, right, bottom). "
            "COCO's are (left, top, width, height): add the corner to the size in a map first"
        )
    return boxes


def move_boxes(boxes: Array, size: Any, view: View, keys: Keys) -> Array:
    """Changes the boxes, and says which are still in the picture."""
    return _native.move_boxes(boxes, *view, keys.epochs.item(), keys.positions.item(), size)


def kept_entries(name: Any, values: Any, kept: Array) -> Any:
    """Those of a field with one entry for each box, in the same type."""
    is_sized = isinstance(values, list | tuple) or np.ndim(values) > 0
    count = len(values) if is_sized else None
    if count != len(kept):
        has = checks.brief(values) if count is None else f"{count} entries"
        raise ValueError(f"it has {len(kept)} boxes, but its field {name!r} has {has}")
    if isinstance(values, list | tuple):
        return [value for value, stays in zip(values, kept.tolist()) if stays]
    return values[kept]
