"""MixUp and CutMix, which mix each image of a batch with the one before it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from feedline.batch.structure import Layout, layout_of
from feedline.common import checks
from feedline.common.tensors import Array, from_tensor, is_tensor, to_tensor
from feedline.vision import _arguments as arguments

if TYPE_CHECKING:
    from numpy.random import Generator


class _Mixer:
    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: Any = "default",
        field: Any = "image",
        layout: Literal["CHW", "HWC"] = "CHW",
    ) -> None:
        self._alpha = arguments.number("alpha", alpha, 0)
        if not self._alpha:
            raise ValueError("alpha must be above 0. To mix nothing, leave the batch_map out")
        self._classes = (
            num_classes if num_classes is None else checks.whole("num_classes", num_classes, 1)
        )
        self._labels, self._field = labels_getter, field
        self._channels_last = checks.one_of("layout", layout, ("CHW", "HWC")) == "HWC"

    def __call__(self, batch: Any, rng: "Generator") -> Any:
        """The batch with its images mixed in place, and its labels as float32 probabilities."""
        layout = Layout(list, tuple(range(len(batch)))) if type(batch) is list else layout_of(batch)
        if layout is None:
            raise TypeError(f"a batch to mix needs images and labels, not {checks.brief(batch)}")
        fields = dict(zip(layout.keys, layout.values(batch)))
        image_key = 0 if self._field == "image" and 0 in fields else self._field
        label_key = self._label_key(batch, fields)
        for key in image_key, label_key:
            if key not in fields:
                raise KeyError(
                    f"{type(self).__name__} needs the field {key!r}, but the batch has "
                    f"{list(fields)}. Give field= for the images, or labels_getter="
                )
        images = np.require(_array(fields[image_key]), requirements="W")
        labels = self._probabilities(_array(fields[label_key]))
        if images.ndim < 4 or len(images) != len(labels):
            raise ValueError(f"{len(labels)} labels need as many images, not shape {images.shape}")
        share = self._mix(images, float(rng.beta(self._alpha, self._alpha)), rng)
        mixed = {image_key: images, label_key: share * labels + (1 - share) * np.roll(labels, 1, 0)}
        fields |= {k: to_tensor(v) if is_tensor(fields[k]) else v for k, v in mixed.items()}
        return layout.rebuild(batch, fields.values())

    def _mix(self, images: Array, share: float, rng: "Generator") -> float:
        """Returns the share of its own that each image has kept."""
        raise NotImplementedError

    def _label_key(self, batch: Any, fields: dict[Any, Any]) -> Any:
        if callable(self._labels):
            labels = self._labels(batch)
            return next((key for key, value in fields.items() if value is labels), self._labels)
        if self._labels != "default":
            return self._labels
        return next((key for key in ("labels", "label", 1) if key in fields), "label")

    def _probabilities(self, labels: Array) -> Array:
        if labels.ndim == 2 and self._classes in (None, labels.shape[1]):
            return labels.astype(np.float32)
        if self._classes is None:
            raise ValueError("labels that are class numbers need num_classes=")
        is_numbers = labels.ndim == 1 and labels.dtype.kind in "iu"
        if not is_numbers or not 0 <= labels.min() <= labels.max() < self._classes:
            raise ValueError(
                f"labels must be class numbers below num_classes={self._classes}, or that many "
                f"probabilities for each image, not {checks.brief(labels.tolist())}"
            )
        return np.asarray(labels[:, None] == np.arange(self._classes), np.float32)


def _array(value: Any) -> Array:
    return np.asarray(from_tensor(value) if is_tensor(value) else value)


def _with_the_one_before(images: Array) -> Iterator[tuple[Array, Array]]:
    """From the last to the first, so that each is read before it is changed."""
    last = images[-1].copy()
    return ((images[row], images[row - 1] if row else last) for row in reversed(range(len(images))))


class MixUp(_Mixer):
    """A `batch_map` that blends each image with the one before it, and their labels alike.

    alpha: the share that an image keeps is drawn from Beta(alpha, alpha), once for the batch.
    num_classes: needed if the labels are class numbers.
    labels_getter: the labels' field. By default "labels", "label", or the second of a tuple.
    field: the images' field. In a tuple it is the first by default.
    layout: that of the images.
    """

    def _mix(self, images: Array, share: float, rng: "Generator") -> float:
        is_float = images.dtype.kind == "f"
        change = np.empty(images.shape[1:], images.dtype if is_float else np.float32)
        # An image at a time stays in the cache.
        for image, other in _with_the_one_before(images):
            np.subtract(other, image, out=change, dtype=change.dtype)
            change *= 1 - share
            np.add(image, change if is_float else np.rint(change), out=image, casting="unsafe")
        return share


class CutMix(_Mixer):
    """A `batch_map` that pastes a rectangle of each image into the next, and mixes their labels.

    The labels are mixed by area.

    alpha, num_classes, labels_getter, field, layout: as for `MixUp`.
    """

    def _mix(self, images: Array, share: float, rng: "Generator") -> float:
        planes = np.moveaxis(images, -1, -3) if self._channels_last else images
        layout, axis = ("CHW", -3) if self._channels_last else ("HWC", -1)
        if planes.shape[-3] > 4 and images.shape[axis] in (1, 3):
            raise ValueError(f"the images have shape {images.shape}. Give CutMix {layout=}")
        spans = []
        for side in planes.shape[-2:]:
            centre, reach = int(rng.integers(side)), int(0.5 * math.sqrt(1 - share) * side)
            spans.append(slice(max(centre - reach, 0), centre + reach))
        patches = planes[..., spans[0], spans[1]]
        for patch, other in _with_the_one_before(patches):
            patch[...] = other
        return 1 - patches.size / planes.size
