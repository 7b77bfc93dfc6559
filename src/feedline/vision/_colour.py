"""The operations that change values. Masks and boxes stay as they are."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline.common import checks
from feedline.vision import _arguments as arguments
from feedline.vision._spec import Op, adjustment, choose, compose

Jitter: TypeAlias = float | Sequence[float] | None
_WIDEST_KERNEL = 1023


class ColorJitter(Op):
    """Changes brightness, contrast, saturation and hue at random, in a random order.

    brightness, contrast, saturation: the range of a factor. A number is that far either side of 1.
    hue: the range of a turn, within -0.5 to 0.5 of the circle. A number is that far either way.
    """

    def __init__(
        self,
        brightness: Jitter = None,
        contrast: Jitter = None,
        saturation: Jitter = None,
        hue: Jitter = None,
    ) -> None:
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        ranges = {name: _factors(name, value) for name, value in factors.items()}
        ranges = {name: each for name, each in ranges.items() if each != [1, 1]}
        if (turns := arguments.either_way("hue", 0 if hue is None else hue, 0.5)) != [0, 0]:
            ranges["hue"] = turns
        changes = [adjustment(name, levels=each) for name, each in ranges.items()]
        self._spec = choose(changes, len(changes), replace=False) if changes else compose([])


def _factors(name: str, value: Any) -> list[float]:
    if np.ndim(value):
        return arguments.interval(name, value, 0)
    reach = arguments.number(name, value or 0, 0)
    return [max(1 - reach, 0), 1 + reach]


class RandomGrayscale(Op):
    """Turns the image grey, with probability `p`. It keeps its number of channels.

    p: the probability, from 0 to 1.
    """

    def __init__(self, p: float = 0.1) -> None:
        self._spec = compose([adjustment("grey")], p)


class GaussianBlur(Op):
    """Blurs the image, which is mirrored at its edges.

    kernel_size: an odd number of pixels, or `(width, height)`.
    sigma: the standard deviation in pixels, or its range.
    """

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)
    ) -> None:
        width, height = arguments.size(kernel_size, "kernel_size")
        if not width & height & 1 or max(width, height) > _WIDEST_KERNEL:
            raise ValueError(
                f"kernel_size must be odd and at most {_WIDEST_KERNEL}, not {kernel_size}"
            )
        sigmas = arguments.numbers("sigma", sigma, (1, 2))
        self._spec = {
            "kind": "blur",
            "kernel": (height, width),
            "sigma": arguments.positive_interval("sigma", (sigmas[0], sigmas[-1])),
        }


class RandomSolarize(Op):
    """Inverts every value of `threshold` or more, with probability `p`.

    threshold: the lowest value that is inverted.
    p: the probability, from 0 to 1.
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        least = arguments.number("threshold", threshold, 0)
        self._spec = compose([adjustment("solarize_at", values=[least])], p)


class Normalize(Op):
    """Makes the image float32, as `(value - mean) / std`. Integers are first scaled to 0 to 1.

    mean, std: one number, or one for each channel.
    inplace: has no effect.
    """

    def __init__(self, mean: Any, std: Any, inplace: bool = False) -> None:
        means, spreads = arguments.numbers("mean", mean), arguments.spreads(std)
        self._spec = {"kind": "normalize", "mean": means, "std": spreads}


class RandomErasing(Op):
    """Overwrites a random rectangle, with probability `p`. It usually follows `Normalize`.

    p: the probability, from 0 to 1.
    scale: the range of the rectangle's share of the area.
    ratio: the range of its height over its width.
    value: a number, one for each channel, or "random" for standard normal noise.
    inplace: has no effect.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: Any = 0.0,
        inplace: bool = False,
    ) -> None:
        is_noise = isinstance(value, str) and bool(checks.one_of("value", value, ("random",)))
        patch = {
            "kind": "erase",
            "scale": arguments.interval("scale", scale, 0, 1),
            "ratio": arguments.positive_interval("ratio", ratio),
            "count": (1, 1),
            "noise": "pixel" if is_noise else "none",
            "value": arguments.numbers("value", 0 if is_noise else value),
        }
        self._spec = compose([patch], p)
