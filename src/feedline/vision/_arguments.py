"""Checks the arguments of image operations, and puts them into the form that the kernels read."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from feedline import _native
from feedline.common import checks

LARGEST = _native.MOST_PIXELS
"""No argument may be larger."""
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic", "nearest-exact": "nearest"}


def numbers(name: str, value: Any, counts: Collection[int] | None = None) -> list[float]:
    """One number or several, as a list of one of those lengths."""
    try:
        found = np.asarray(value, np.float64).reshape(-1)
    except (TypeError, ValueError):
        found = np.empty(0)
    if not found.size or len(found) not in (counts or [len(found)]) or not np.isfinite(found).all():
        wanted = " or ".join(map(str, counts)) if counts else "one or more"
        raise ValueError(f"{name} must be {wanted} finite numbers, not {checks.brief(value)}")
    listed: list[float] = found.tolist()
    return listed


def number(name: str, value: Any, least: float = -LARGEST, most: float = LARGEST) -> float:
    (found,) = numbers(name, value, (1,))
    if not least <= found <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return found


def interval(name: str, value: Any, least: float = -LARGEST, most: float = LARGEST) -> list[float]:
    low, high = numbers(name, value, (2,))
    if not least <= low <= high <= most:
        limits = f"{least} <= " * (least > -LARGEST), f" <= {most}" * (most < LARGEST)
        raise ValueError(
            f"{name} must be (low, high) with {limits[0]}low <= high{limits[1]}, not {value}"
        )
    return [low, high]


def positive_interval(name: str, value: Any, most: float = math.inf) -> list[float]:
    low, high = numbers(name, value, (2,))
    if not 0 < low <= high <= most:
        limit = f" <= {most}" if math.isfinite(most) else ""
        raise ValueError(f"{name} must be (low, high) with 0 < low <= high{limit}, not {value}")
    return [min(low, LARGEST), min(high, LARGEST)]


def either_way(name: str, value: Any, most: float = LARGEST) -> list[float]:
    """An interval, or a number that stands for that far on both sides of 0."""
    if np.ndim(value):
        return interval(name, value, -most, most)
    return [-(reach := number(name, value, 0, most)), reach]


def size(value: Any, name: str = "size") -> tuple[int, int]:
    pair = list(value) if isinstance(value, tuple | list) or np.ndim(value) else [value]
    if len(pair) not in (1, 2):
        raise ValueError(f"{name} must be a number or (height, width), not {checks.brief(value)}")
    height, width = (checks.whole(name, side, 1) for side in (pair[0], pair[-1]))
    if height * width > LARGEST:
        raise ValueError(f"{name}={value} has more pixels than the limit of {LARGEST}")
    return height, width


def side(name: str, value: Any, least: int = 1) -> int:
    if (length := checks.whole(name, value, least)) > 2**20:
        raise ValueError(f"{name}={length} is larger than the limit of {2**20}")
    return length


def resampling(interpolation: Any, antialias: Any = True) -> dict[str, Any]:
    """From a name, or from torchvision's or Pillow's constant."""
    name = getattr(interpolation, "value", interpolation)
    name = _PILLOW_FILTERS.get(name, name) if isinstance(name, int | str) else name
    return {
        "interpolation": checks.one_of("interpolation", name, ("nearest", "bilinear", "bicubic")),
        "antialias": antialias is not None and checks.flag("antialias", antialias),
    }


def by_kind(choices: Mapping[Any, Any], *kinds: str) -> Any:
    """What a dict holds for images or for masks. Its keys are names, or torchvision's classes."""
    named = {str(getattr(key, "__name__", key)).lower(): each for key, each in choices.items()}
    default = getattr(choices, "default_factory", None)
    return next(
        (named[kind] for kind in (*kinds, "others") if kind in named), default and default()
    )


def fills(fill: Any) -> dict[str, Any]:
    """As in torchvision, a single number fills masks too. A colour leaves them 0."""
    if isinstance(fill, Mapping):
        known = "image", "mask", "others"
        if odd := [key for key in fill if isinstance(key, str) and key.lower() not in known]:
            raise ValueError(f"fill has the key {odd[0]!r}, but its keys are {known}")
        image, mask = by_kind(fill, "image", "tensor"), by_kind(fill, "mask")
    else:
        image, mask = fill, None if np.ndim(fill) else fill
    values = numbers("fill", 0 if image is None else image)
    return {
        "fill": [number("fill", value) for value in values],
        "mask_fill": [number("the fill of masks", 0 if mask is None else mask)],
    }


def padding(value: Any) -> list[int]:
    """Left, top, right and bottom."""
    sides = list(value) if isinstance(value, tuple | list) else [value or 0]
    if len(sides) not in (1, 2, 4):
        raise ValueError(f"padding must be 1, 2 or 4 integers, not {checks.brief(value)}")
    return [side("padding", each, 0) for each in sides] * (4 // len(sides))


def spreads(std: Any, counts: Collection[int] | None = None) -> list[float]:
    if min(found := numbers("std", std, counts)) <= 0:
        raise ValueError(f"std must be positive, not {std}")
    return found
