"""Reads the files of which Pillow would drop channels, pages or bits without a word."""

import io
import math
from typing import Any

import numpy as np

from feedline import _native
from feedline.common import checks
from feedline.common.tensors import Array

MAY_BE_DEEP = ("JPEG2000", "AVIF")
"""Pillow does not say how many bits these had."""
_PACKAGES = "tifffile imagecodecs"
_PURPOSE = "keeping all channels and bits of this image"
_BITS, _SAMPLES = 258, 277  # TIFF tags


def is_tiff(data: Array) -> bool:
    return data[:4].tobytes() in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def lost_by_pillow(image: Any, data: Array) -> str | None:
    """What the file holds beyond the image that Pillow gives."""
    # A phone's JPEG has a preview or a depth map as a second frame.
    if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
        return "further pages"
    has_bytes = image.mode not in ("I", "F") and not image.mode.startswith("I;16")
    if image.format == "TIFF":
        if image.tag_v2.get(_SAMPLES, 1) > len(image.getbands()):
            return "further channels"
        bits = max(image.tag_v2.get(_BITS, [1]))
        # Pillow's integers of 32 bits stand for several types.
        return "bit depth" if (has_bytes and bits > 8) or image.mode == "I" else None
    is_deep = (image.format == "PNG" and data[24] == 16) or (
        image.format == "PPM" and image.tile[0][0] != "raw" and image.tile[0][3][-1:] > (255,)
    )
    return "bit depth" if has_bytes and is_deep else None


def read(data: Array, format: str, orientation: int) -> Array:
    """Upright pixels of shape (height, width, channels). A TIFF's pages become channels."""
    if format == "TIFF":
        pixels = _tiff(data)
    elif decoder := {"PNG": "png", "JPEG2000": "jpeg2k", "AVIF": "avif"}.get(format):
        codecs = checks.needs("imagecodecs", _PURPOSE, _PACKAGES)
        pixels = np.atleast_3d(getattr(codecs, f"{decoder}_decode")(data.tobytes()))
    if format != "TIFF" and (not decoder or pixels.ndim != 3 or b"acTL" in data[:256].tobytes()):
        raise ValueError(
            f"all frames and bits of this {format} cannot be kept. Use mode='RGB' for the first "
            "frame in 8 bits, or save it as a TIFF"
        )
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels


def _tiff(data: Array) -> Array:
    with checks.needs("tifffile", _PURPOSE, _PACKAGES).TiffFile(io.BytesIO(data.data)) as file:
        first, *others = file.series
        if math.prod(first.shape) > 4 * _native.MOST_PIXELS:
            raise ValueError(f"its shape {first.shape} is past the limit of 2**30 values")
        if others:
            checks.warn("a TIFF has pages of several shapes, and only those of the first are kept")
        pixels = np.moveaxis(first.asarray(), [first.axes.index(axis) for axis in "YX"], [0, 1])
    return np.reshape(pixels, (*pixels.shape[:2], -1))
