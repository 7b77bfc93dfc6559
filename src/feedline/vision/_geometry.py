"""The operations that move pixels. Masks and boxes follow them."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from feedline.common import checks
from feedline.vision import _arguments as arguments
from feedline.vision._spec import Op, Spec, adjustment, compose

Size: TypeAlias = int | Sequence[int]
PaddingMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric"]


class Resize(Op):
    """Resizes the short side to `size`, or the image to `(height, width)`.

    size: None makes the long side `max_size`.
    interpolation: "nearest", "bilinear" or "bicubic".
    max_size: the most that the long side may be. The short side is then less than `size`.
    antialias: widen the filter when shrinking, as Pillow always does.
    """

    def __init__(
        self,
        size: Size | None,
        interpolation: Any = "bilinear",
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self._spec = {"kind": "resize", **arguments.resampling(interpolation, antialias)}
        if isinstance(size, tuple | list) and len(size) != 1:
            if max_size is not None:
                raise ValueError(f"max_size goes with the size of the short side, not with {size}")
            self._spec["size"] = arguments.size(size)
            return
        if size is None and max_size is None:
            raise ValueError("Resize needs a size or a max_size")
        side = 0 if size is None else arguments.size(size)[0]
        most = 0 if max_size is None else arguments.side("max_size", max_size)
        if 0 < most <= side:
            raise ValueError(f"max_size={most} must be larger than the short side of {side}")
        self._spec |= {"side": side, "max_size": most}


class CenterCrop(Op):
    """Keeps the middle of the image. One that is too small is padded with 0.

    size: a number or `(height, width)`.
    """

    def __init__(self, size: Size) -> None:
        self._spec = {"kind": "center_crop", "size": arguments.size(size)}


class RandomCrop(Op):
    """Pads the image, and then crops it at a random place.

    size: a number or `(height, width)`.
    padding: pixels on every side, or `(left and right, top and bottom)`, or all four.
    pad_if_needed: pad an image that is smaller than `size`. Without it that is an error.
    fill: a number, a colour, or one for each kind, as in `{"image": 0, "mask": 255}`.
    padding_mode: "constant", "edge", "reflect" or "symmetric".
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Any = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self._spec = pad(padding, fill, padding_mode) | {
            "size": arguments.size(size),
            "pad_if_needed": checks.flag("pad_if_needed", pad_if_needed),
        }


def pad(padding: Any, fill: Any, padding_mode: str) -> Spec:
    modes = "constant", "edge", "reflect", "symmetric"
    return {
        "kind": "random_crop",
        "size": None,
        "padding": arguments.padding(padding),
        "padding_mode": checks.one_of("padding_mode", padding_mode, modes),
        **arguments.fills(fill),
    }


class RandomResizedCrop(Op):
    """Crops a random part of the image, and resizes it. Only that part of a JPEG is decoded.

    size: of the result, a number or `(height, width)`.
    scale: the range of the part's share of the area.
    ratio: the range of its width over its height.
    interpolation, antialias: as for `Resize`.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self._spec = {
            "kind": "random_resized_crop",
            "size": arguments.size(size),
            "scale": arguments.interval("scale", scale, 0),
            "ratio": arguments.positive_interval("ratio", ratio),
            **arguments.resampling(interpolation, antialias),
        }


class RandomHorizontalFlip(Op):
    """Swaps left and right, with probability `p`.

    p: the probability, from 0 to 1.
    """

    def __init__(self, p: float = 0.5) -> None:
        self._spec = compose([{"kind": "flip", "horizontal": True}], p)


class RandomVerticalFlip(Op):
    """Swaps top and bottom, with probability `p`.

    p: the probability, from 0 to 1.
    """

    def __init__(self, p: float = 0.5) -> None:
        self._spec = compose([{"kind": "flip", "horizontal": False}], p)


class RandomAffine(Op):
    """Shears, turns, scales and shifts the image. It keeps its size.

    degrees: the range of the turn, clockwise. A number stands for that far either way.
    translate: the largest shifts, as shares of the width and of the height.
    scale: the range of the factor.
    shear: the range in degrees along x, as for `degrees`; or four numbers, for x and then y.
    interpolation: "nearest", "bilinear" or "bicubic".
    fill: of what lies outside the image, as for `RandomCrop`.
    center: the `(x, y)` that stays in place. By default, the middle.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: Any = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        shifts = arguments.numbers("translate", (0, 0) if translate is None else translate, (2,))
        shears = arguments.numbers("shear", 0 if shear is None else shear, (1, 2, 4))
        self._spec = {
            "kind": "random_affine",
            "degrees": arguments.either_way("degrees", degrees),
            "translate": [arguments.number("translate", each, 0, 1) for each in shifts],
            "scale": arguments.positive_interval("scale", (1, 1) if scale is None else scale),
            "shear_x": arguments.either_way("shear", shears[:2] if shears[1:] else shears[0]),
            "shear_y": arguments.interval("shear", shears[2:] or (0, 0)),
            **warping(interpolation, fill, center),
        }


class RandomRotation(Op):
    """Turns the image by a random angle.

    degrees: the range of the turn, anticlockwise. A number stands for that far either way.
    expand: enlarge the result to hold the whole image.
    interpolation, center, fill: as for `RandomAffine`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Any = 0,
    ) -> None:
        self._spec = adjustment(
            "rotate",
            levels=arguments.either_way("degrees", degrees),
            expand=checks.flag("expand", expand),
            **warping(interpolation, fill, center),
        )


def warping(interpolation: Any, fill: Any, center: Any = None) -> Spec:
    point = None if center is None else arguments.numbers("center", center, (2,))
    return {"center": point, **arguments.resampling(interpolation), **arguments.fills(fill)}


class ScaleJitter(Op):
    """Resizes the image to fit `target_size`, times a random factor. It keeps its proportions.

    target_size: `(width, height)`, the order in which torchvision reads it.
    scale_range: the range of the factor.
    interpolation, antialias: as for `Resize`.
    """

    def __init__(
        self,
        target_size: Size,
        scale_range: Sequence[float] = (0.1, 2.0),
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        self._spec = {
            "kind": "scale_jitter",
            "target_size": arguments.size(target_size, "target_size"),
            "scale_range": arguments.positive_interval("scale_range", scale_range),
            **arguments.resampling(interpolation, antialias),
        }


class RandomShortestSize(Op):
    """Resizes the short side to one of several lengths. The image keeps its proportions.

    min_size: the lengths to pick from.
    max_size: the most that the long side may be.
    interpolation, antialias: as for `Resize`.
    """

    def __init__(
        self,
        min_size: Size,
        max_size: int | None = None,
        interpolation: Any = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        sides = list(min_size) if isinstance(min_size, Sequence) else [min_size]
        if not sides:
            raise ValueError("min_size is empty. Give the lengths to pick from")
        self._spec = {
            "kind": "random_shortest_size",
            "min_size": [arguments.side("min_size", each) for each in sides],
            "max_size": 0 if max_size is None else arguments.side("max_size", max_size),
            **arguments.resampling(interpolation, antialias),
        }
