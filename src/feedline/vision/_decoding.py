"""`vision.decode`, the short form for a crop, a flip and normalising."""

from collections.abc import Mapping
from typing import Any, Literal, overload

import numpy as np

from feedline.batch.columns import Columns
from feedline.common import checks
from feedline.common.tensors import Array
from feedline.datasets.dataset import Dataset
from feedline.datasets.decoding import Decode, Decoder, EncodedRows
from feedline.streams.combine import as_node, as_public
from feedline.streams.stream import Stream
from feedline.vision import _arguments as arguments
from feedline.vision._pixels import Reading
from feedline.vision._render import Renderer
from feedline.vision._spec import Spec

_DTYPES = ("uint8", "float16", "float32", "float64")


@overload
def decode(ds: Dataset, *options: Any, **named: Any) -> Dataset: ...
@overload
def decode(ds: Stream, *options: Any, **named: Any) -> Stream: ...
@overload
def decode(ds: object, *options: Any, **named: Any) -> Dataset | Stream: ...
def decode(
    ds: Any,
    field: Any = "image",
    size: int | tuple[int, int] | None = None,
    crop: Literal["center", "random"] | None = None,
    flip: bool = False,
    mean: Any = None,
    std: Any = None,
    layout: Literal["HWC", "CHW"] = "HWC",
    *,
    dtype: Any = None,
    resize: int | None = None,
    scale: tuple[float, float] = (0.08, 1.0),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    exif: bool = True,
) -> Dataset | Stream:
    """The dataset or stream with one field turned into RGB pixels, lazily.

    ds: the dataset or stream.
    field: a key or tuple index, holding files' bytes, Pillow images or arrays of pixels.
    size: of the result, or (height, width). Without it, each image keeps its own, and
        images of different sizes need padding to make a batch.
    crop: None stretches the whole image, "center" keeps its proportions, and "random" is
        a random resized crop.
    scale: the range of a random crop's share of the area.
    ratio: the range of its width over its height.
    flip: mirror half of the images, at random.
    mean, std: for each channel, of levels from 0 to 1.
    layout: "HWC" is (height, width, channel). PyTorch's convolutions want "CHW", channels first.
    dtype: "uint8" or a float type. By default float32 if there is a mean or std, else uint8.
    resize: the length of the short side before a centre crop. By default, just enough.
    exif: turn each image upright as its EXIF orientation says.
    """
    checks.one_of("crop", crop, (None, "center", "random"))
    if size is None and crop:
        raise ValueError(f"crop={crop!r} needs the size of the result, as in size=224")
    shape = None if size is None else arguments.size(size)
    spec = {
        "kind": "short_form",
        "size": shape,
        "crop": crop or "whole",
        "flip": checks.flag("flip", flip),
        "resize": _short_side(resize, shape, crop),
        "scale": arguments.positive_interval("scale", scale, 1),
        "ratio": arguments.positive_interval("ratio", ratio),
    }
    renderer = Renderer(
        Reading("RGB", checks.flag("exif", exif), expected_losses=("transparency", "bit depth")),
        checks.one_of("layout", layout, ("HWC", "CHW")) == "CHW",
        _level_tables(mean, std, dtype),
    )
    node = as_node(ds)
    return as_public(node.transformed(Decode(node, _ShortForm(field, spec, renderer))))


class _ShortForm(Decoder):
    name = "decode"

    def __init__(self, field: Any, spec: Spec, renderer: Renderer) -> None:
        self.fields, self._spec, self._renderer = [field], spec, renderer
        if spec["crop"] == "random" or spec["flip"]:
            self.varies = "a random crop or flip"

    def decode(self, encoded: EncodedRows) -> Mapping[Any, Columns]:
        (field,) = self.fields
        pictures = self._renderer.pictures(encoded, field)
        return {field: self._renderer.columns(encoded, pictures, [(self._spec, encoded.key)])[0]}

    def hint(self) -> str:
        """For users who passed the size as the second argument, which is the field."""
        (field,) = self.fields
        could_be = field and isinstance(field, int | tuple | list)
        return f". Did you mean size={field!r}?" if could_be else ""


def _short_side(resize: Any, size: tuple[int, int] | None, crop: str | None) -> int:
    if resize is None:
        return 0
    if crop != "center" or size is None:
        raise ValueError("resize is the short side before crop='center'. Without that, give size")
    return arguments.side("resize", checks.whole("resize", resize, max(size)))


def _level_tables(mean: Any, std: Any, dtype: Any) -> Array | None:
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
    means = np.array(arguments.numbers("mean", 0 if mean is None else mean, (1, 3)))
    spreads = np.array(arguments.spreads(1 if std is None else std, (1, 3)))
    if (means > 1).any():
        raise ValueError(f"mean={mean} is above 1, but levels run from 0 to 1. Divide both by 255")
    levels = np.broadcast_to(np.arange(256) / 255, (3, 256))
    return np.ascontiguousarray((levels - means[:, None]) / spreads[:, None], name)
