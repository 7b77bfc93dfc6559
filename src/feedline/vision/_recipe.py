"""The checked options for decoding images, and the choice of decoder and resize code."""

import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.common import checks
from feedline.common.tensors import Array

CROPS = (None, "center", "random")
_DTYPES = ("uint8", "float16", "float32", "float64")


class Backend(NamedTuple):
    """The JPEG decoder and the resize filter in use."""

    jpeg: str
    """libjpeg-turbo with its version, or "Pillow". Other formats always go through Pillow."""
    resize: str
    """ "AVX2" or "portable". They give the same bytes."""


def backend() -> Backend:
    """Which code decodes and resizes here.

    FEEDLINE_JPEG=pillow and FEEDLINE_SIMD=0 in the environment choose the slower paths.
    """
    library = os.environ.get("FEEDLINE_JPEG", "").lower() != "pillow" and _native.jpeg_library()
    simd = os.environ.get("FEEDLINE_SIMD") != "0" and _native.has_avx2()
    return Backend(library or "Pillow", "AVX2" if simd else "portable")


class Recipe(NamedTuple):
    """The checked options of `vision.decode`, which are applied to each image."""

    size: tuple[int, int] | None
    crop: str | None
    flip: bool
    exif: bool
    resize: int
    scale: tuple[float, float]
    ratio: tuple[float, float]
    channels_first: bool
    tables: Array | None
    """For each channel, a lookup table from the 256 levels to output values. None for uint8."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if self.tables is None else self.tables.dtype


def checked_size(size: Any, crop: str | None) -> tuple[int, int] | None:
    if size is None:
        if crop:
            raise ValueError(f"crop={crop!r} needs the size of the result, as in size=224")
        return None
    pair = size if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2:
        raise ValueError(f"size must be a number or (height, width), not {checks.brief(size)}")
    height, width = (checks.whole("size", side, 1) for side in pair)
    if height * width > _native.MOST_PIXELS:
        raise ValueError(f"size={size} has more pixels than the limit of {_native.MOST_PIXELS}")
    return height, width


def checked_resize(resize: Any, size: tuple[int, int] | None, crop: str | None) -> int:
    if resize is None:
        return 0
    if crop != "center" or size is None:
        raise ValueError("resize is the short side before crop='center'. Without that, give size")
    if (side := checks.whole("resize", resize, max(size))) > 2**20:
        raise ValueError(f"resize={side} is larger than the limit of {2**20}")
    return side


def checked_range(name: str, value: Any, most: float) -> tuple[float, float]:
    low, high = _numbers(name, value, (2,))
    if not 0 < low <= high <= most:
        limit = f" <= {most}" if math.isfinite(most) else ""
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {value}")
    return float(low), float(high)


def level_tables(mean: Any, std: Any, dtype: Any) -> Array | None:
    normalises = mean is not None or std is not None
    if dtype is None:
        dtype = "float32" if normalises else "uint8"
    name = (
        str(dtype).removeprefix("torch.") if not isinstance(dtype, type) else np.dtype(dtype).name
    )
    if checks.one_of("dtype", name, _DTYPES) == "uint8":
        if normalises:
            raise ValueError("mean and std give fractions, which dtype='uint8' cannot hold")
        return None
    means = _numbers("mean", 0 if mean is None else mean, (1, 3))
    spreads = _numbers("std", 1 if std is None else std, (1, 3))
    if (spreads <= 0).any():
        raise ValueError(f"std must be positive, not {std}")
    if (means > 1).any():
        raise ValueError(f"mean={mean} is above 1, but levels run from 0 to 1. Divide both by 255")
    levels = np.broadcast_to(np.arange(256) / 255, (3, 256))
    return np.ascontiguousarray((levels - means[:, None]) / spreads[:, None], name)


def _numbers(name: str, value: Any, counts: Sequence[int]) -> Array:
    try:
        numbers = np.asarray(value, np.float64).reshape(-1)
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if len(numbers) not in counts or not np.isfinite(numbers).all():
        wanted = " or ".join(map(str, counts))
        raise ValueError(f"{name} must be {wanted} finite numbers, not {checks.brief(value)}")
    return numbers
