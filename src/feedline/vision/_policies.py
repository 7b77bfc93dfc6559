"""The operations that pick among a list of adjustments, with torchvision's magnitudes."""

from typing import Any, NamedTuple

import numpy as np

from feedline.common import checks
from feedline.vision._geometry import warping
from feedline.vision._spec import Op, Spec, adjustment, choose, compose


class Strongest(NamedTuple):
    """How far each kind of adjustment goes in a policy's last bin."""

    shear: float = 0.3
    shift: float = 150 / 331
    """A share of the side if it is below 1, and otherwise pixels."""
    degrees: float = 30
    factor: float = 0.9
    bits: int = 4


def adjustments(strongest: Strongest, bins: Any, count: int, warp: Spec) -> dict[str, Spec]:
    """By torchvision's names. Each takes its magnitude from one of `bins`, out of `count`."""
    shares = np.asarray(bins, np.float64) / (count - 1)
    signed = {"values": shares.tolist(), "signed": True}
    shift = {"scale": strongest.shift, "relative": strongest.shift < 1, "whole": True}
    factor = {**signed, "scale": strongest.factor, "offset": 1}
    return {
        "Identity": compose([]),
        "ShearX": adjustment("shear_x", scale=strongest.shear, **signed, **warp),
        "ShearY": adjustment("shear_y", scale=strongest.shear, **signed, **warp),
        "TranslateX": adjustment("translate_x", **shift, **signed, **warp),
        "TranslateY": adjustment("translate_y", **shift, **signed, **warp),
        "Rotate": adjustment("rotate", scale=strongest.degrees, **signed, **warp),
        "Brightness": adjustment("brightness", **factor),
        "Color": adjustment("saturation", **factor),
        "Contrast": adjustment("contrast", **factor),
        "Sharpness": adjustment("sharpness", **factor),
        "Posterize": adjustment("posterize", values=np.rint(8 - shares * strongest.bits).tolist()),
        "Solarize": adjustment("solarize", values=(255 * (1 - shares)).tolist()),
        "AutoContrast": adjustment("autocontrast"),
        "Equalize": adjustment("equalize"),
    }


class RandAugment(Op):
    """Applies `num_ops` of 14 adjustments, picked at random.

    num_ops: how many are applied, one after another.
    num_magnitude_bins: how many magnitudes there are.
    magnitude: how far each goes, from 0 to `num_magnitude_bins - 1`.
    interpolation, fill: for those that shear, shift or turn, as for `RandomAffine`.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Any = "nearest",
        fill: Any = None,
    ) -> None:
        count = checks.whole("num_magnitude_bins", num_magnitude_bins, 2)
        if checks.whole("magnitude", magnitude) >= count:
            raise ValueError(f"magnitude must be less than the {count} bins, not {magnitude}")
        each = adjustments(Strongest(), [magnitude], count, warping(interpolation, fill))
        self._spec = choose(list(each.values()), checks.whole("num_ops", num_ops))


class TrivialAugmentWide(Op):
    """Applies one of 14 adjustments, at a random magnitude.

    num_magnitude_bins: how many magnitudes there are.
    interpolation, fill: for those that shear, shift or turn, as for `RandomAffine`.
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Any = "nearest", fill: Any = None
    ) -> None:
        count = checks.whole("num_magnitude_bins", num_magnitude_bins, 2)
        strongest = Strongest(0.99, 32, 135, 0.99, 6)
        each = adjustments(strongest, range(count), count, warping(interpolation, fill))
        self._spec = choose(list(each.values()))
