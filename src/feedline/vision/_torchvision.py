"""torchvision's transforms, v1 and v2, as specs. They are known by their class names.

A spec's `form` is the type in which a later Python operation would have got the image.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from feedline.vision import _arguments as arguments
from feedline.vision import _colour as colour
from feedline.vision import _geometry as geometry
from feedline.vision import _policies as policies
from feedline.vision._spec import Op, Spec, adjustment, choose, compose

_SAME_ARGUMENTS = (
    *(geometry.Resize, geometry.CenterCrop, geometry.RandomResizedCrop, geometry.RandomAffine),
    *(geometry.RandomHorizontalFlip, geometry.RandomVerticalFlip, geometry.RandomRotation),
    *(geometry.ScaleJitter, geometry.RandomShortestSize),
    *(colour.ColorJitter, colour.RandomGrayscale, colour.GaussianBlur, colour.RandomSolarize),
    *(colour.Normalize, policies.RandAugment, policies.TrivialAugmentWide),
)


def _as(ours: type[Op], op: Any, **changed: Any) -> Spec:
    """torchvision keeps each argument in an attribute of the same name."""
    names = inspect.signature(ours.__init__).parameters.keys() - {"self"}
    return ours(**{name: getattr(op, name) for name in names} | changed)._spec


def _same(ours: type[Op]) -> Callable[[Any], Spec]:
    return lambda op: _as(ours, op)


def _random_crop(op: Any) -> Spec:
    padding = op.padding
    if padding and ".v2" in type(op).__module__:  # It keeps left, right, top and bottom.
        padding = [padding[index] for index in (0, 2, 1, 3)]
    return _as(geometry.RandomCrop, op, padding=padding)


def _auto_augment(op: Any) -> Spec:
    warp = geometry.warping(op.interpolation, op.fill)

    def one(name: str, p: float, level: int | None) -> Spec:
        known = policies.adjustments(policies.Strongest(), [level or 0], 10, warp)
        return compose([adjustment("invert") if name == "Invert" else known[name]], p)

    pairs = op._policies if ".v2" in type(op).__module__ else op.policies
    return choose([compose([one(*each) for each in pair]) for pair in pairs])


def _to_dtype(dtypes: Any, scale: bool) -> Spec:
    image, mask = dtypes, None
    if isinstance(dtypes, Mapping):
        image, mask = (
            arguments.by_kind(dtypes, "image", "tensor"),
            arguments.by_kind(dtypes, "mask"),
        )
    spec = {
        "None": compose([]),
        "torch.uint8": {"kind": "to_bytes", "scale": scale},
        "torch.float32": {"kind": "to_float", "scale": scale},
    }[str(image)]
    return spec | ({"mask_dtype": str(mask).removeprefix("torch.")} if mask else {})


def _to_pillow(op: Any) -> Spec:
    if op.mode is not None:
        raise ValueError("only Pillow knows its modes")
    return {"kind": "to_bytes", "scale": True, "form": "pillow"}


def _sometimes(name: str, attribute: str | None = None) -> Callable[[Any], Spec]:
    return lambda op: compose(
        [adjustment(name, values=[getattr(op, attribute) if attribute else 0])], op.p
    )


CONVERTERS: dict[str, Callable[[Any], Spec]] = {
    **{ours.__name__: _same(ours) for ours in _SAME_ARGUMENTS},
    "RandomCrop": _random_crop,
    "RandomErasing": lambda op: _as(
        colour.RandomErasing, op, value="random" if op.value is None else op.value
    ),
    "AutoAugment": _auto_augment,
    "Pad": lambda op: geometry.pad(op.padding, op.fill, op.padding_mode),
    "Grayscale": lambda op: {"kind": "set_channels", "count": op.num_output_channels},
    "RandomInvert": _sometimes("invert"),
    "RandomAutocontrast": _sometimes("autocontrast"),
    "RandomEqualize": _sometimes("equalize"),
    "RandomPosterize": _sometimes("posterize", "bits"),
    "RandomAdjustSharpness": _sometimes("sharpness", "sharpness_factor"),
    "ToTensor": lambda op: {"kind": "to_float", "scale": True, "form": "tensor"},
    "ToDtype": lambda op: _to_dtype(op.dtype, op.scale),
    "ConvertImageDtype": lambda op: _to_dtype(op.dtype, True),
    "PILToTensor": lambda op: compose([]) | {"form": "tensor"},
    "ToPureTensor": lambda op: compose([]) | {"form": "tensor"},
    "ToImage": lambda op: compose([]) | {"form": "tv_tensor"},
    "ToPILImage": _to_pillow,
    "Identity": lambda op: compose([]),
    "ClampBoundingBoxes": lambda op: compose([]),
    "SanitizeBoundingBoxes": lambda op: {
        "kind": "drop_small_boxes",
        "side": op.min_size,
        "area": op.min_area,
    },
}
