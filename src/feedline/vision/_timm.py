"""timm's own transforms as specs. They are known by their class names, and timm is not imported."""

import math
from collections.abc import Callable
from typing import Any

from feedline.vision._arguments import LARGEST, resampling
from feedline.vision._colour import RandomErasing
from feedline.vision._geometry import RandomResizedCrop, warping
from feedline.vision._spec import Spec, adjustment, choose, compose

_TOP_LEVEL = 10
_ENHANCERS = {
    "Color": "saturation",
    "Contrast": "contrast",
    "Brightness": "brightness",
    "Sharpness": "sharpness",
}


def _amounts(settings: dict[str, Any]) -> dict[str, tuple[str, float, Spec]]:
    """For each of timm's names: the adjustment, its change at the top level, and the rest."""
    signed, whole = {"signed": True}, {"whole": True}
    share = settings.get("translate_pct", 0.45), signed | {"relative": True}
    pixels = settings.get("translate_const", 0), signed
    growing = signed | {"offset": 1, "limits": (0.1, LARGEST)}
    return {
        "AutoContrast": ("autocontrast", 0, {}),
        "Equalize": ("equalize", 0, {}),
        "Invert": ("invert", 0, {}),
        "Rotate": ("rotate", 30, signed),
        "ShearX": ("shear_x", 0.3, signed),
        "ShearY": ("shear_y", 0.3, signed),
        "TranslateX": ("translate_x", *pixels),
        "TranslateY": ("translate_y", *pixels),
        "TranslateXRel": ("translate_x", *share),
        "TranslateYRel": ("translate_y", *share),
        "Posterize": ("posterize", 4, whole),
        "PosterizeIncreasing": ("posterize", -4, whole | {"offset": 4}),
        "PosterizeOriginal": ("posterize", 4, whole | {"offset": 4}),
        "Solarize": ("solarize", 256, whole),
        "SolarizeIncreasing": ("solarize", -256, whole | {"offset": 256}),
        "SolarizeAdd": ("solarize_add", 110, whole | {"limits": (0, 128)}),
        "Desaturate": ("saturation", -0.5, {"offset": 0.5, "limits": (0, 0.5)}),
        **{key: (name, 1.8, {"offset": 0.1}) for key, name in _ENHANCERS.items()},
        **{f"{key}Increasing": (name, 0.9, growing) for key, name in _ENHANCERS.items()},
    }


def _filter(resample: Any) -> tuple[Any, Spec]:
    """timm gives a pair of filters where it picks one for each image."""
    if not isinstance(resample, tuple | list):
        return resample, {}
    if sorted(resampling(each)["interpolation"] for each in resample) != ["bicubic", "bilinear"]:
        raise ValueError("only bilinear and bicubic can be picked from")
    return "bilinear", {"interpolation": "random"}


def _augment(op: Any) -> Spec:
    name, change, rest = _amounts(op.hparams)[op.name]
    top = op.magnitude_max or _TOP_LEVEL
    level: Spec = {"levels": [max(0, min(op.magnitude, top))] * 2}
    if op.magnitude_std == math.inf:
        if op.magnitude > top:
            raise ValueError("a clipped uniform level has no spec")
        level = {"levels": (0, op.magnitude)}
    elif op.magnitude_std > 0:
        level = {"levels": (0, top), "normal": (op.magnitude, op.magnitude_std)}
    interpolation, picked = _filter(op.kwargs["resample"])
    warp = warping(interpolation, op.kwargs["fillcolor"]) | picked
    return compose([adjustment(name, scale=change / _TOP_LEVEL, **rest, **level, **warp)], op.prob)


def _crop(op: Any) -> Spec:
    interpolation, picked = _filter(op.interpolation)
    return RandomResizedCrop(op.size, op.scale, op.ratio, interpolation)._spec | picked


def _erasing(op: Any) -> Spec:
    ratio = [math.exp(each) for each in op.log_aspect_ratio]
    spec = RandomErasing(op.probability, (op.min_area, op.max_area), ratio)._spec
    noise = "pixel" if op.per_pixel else "channel" if op.rand_color else "none"
    spec["ops"][0] |= {"count": (op.min_count, op.max_count), "noise": noise}
    return spec


CONVERTERS: dict[str, Callable[[Any], Spec]] = {
    "RandomResizedCropAndInterpolation": _crop,
    "RandomErasing": _erasing,
    "AugmentOp": _augment,
    "RandAugment": lambda op: choose(
        list(map(_augment, op.ops)), op.num_layers, op.choice_weights, op.choice_weights is None
    ),
    "AutoAugment": lambda op: choose([compose(list(map(_augment, each))) for each in op.policy]),
    "MaybeToTensor": lambda op: {"kind": "to_float", "scale": True, "form": "tensor"},
    "MaybePILToTensor": lambda op: compose([]) | {"form": "tensor"},
}
