"""One sample's image, masks and boxes, on their way through the Python stages of a recipe."""

import dataclasses
from typing import Any

import numpy as np

from feedline.common import checks
from feedline.common.tensors import Array, from_tensor, is_tensor, to_tensor
from feedline.datasets.decoding import EncodedRows, Keys
from feedline.vision import _pixels as pixels
from feedline.vision import _targets as targets
from feedline.vision._recipe import Recipe, is_torchs, takes_targets
from feedline.vision._render import Renderer, View
from feedline.vision._spec import Spec

_AS_IT_IS = pixels.Reading(None, exif=False)
_OTHER_COLOURS = {("HSV", 3), ("YCbCr", 3), ("LAB", 3), ("CMYK", 4)}


@dataclasses.dataclass(slots=True)
class Scene:
    """One sample, between the stages of a recipe."""

    keys: Keys
    renderer: Renderer
    row: EncodedRows | None = None
    """Names the sample in errors, unless the caller does."""
    image: Any = None
    size: tuple[int, ...] = ()
    """The height and width of the picture that the masks and boxes belong to."""
    masks: list[Array] = dataclasses.field(default_factory=list)
    boxes: Array = dataclasses.field(default_factory=lambda: np.empty((0, 4)))
    kept: Array = dataclasses.field(default_factory=lambda: np.empty(0, bool))
    """Which of the boxes are still in the picture."""
    has_boxes: bool = False
    """Whether the data has a field of them. It may be empty in this sample."""
    form: str = ""
    """The type that a Python operation gets: "pillow", "tensor", "tv_tensor" or "array"."""
    pillow_mode: str = ""
    """That of the latest Pillow image from an operation, as an array does not tell it."""
    is_from_python: bool = False
    """Whether the image is what an operation returned, rather than our own array."""

    def move_targets(self, view: View) -> None:
        keys = self.keys
        if self.masks:
            renderer = Renderer(_AS_IT_IS, True, is_mask=True, paths=self.renderer.paths)
            self.masks = [targets.moved_mask(renderer, mask, view, keys) for mask in self.masks]
        if len(self.boxes):
            self.kept &= targets.move_boxes(self.boxes, self.size, view, keys)

    def finish(self, image: Array, recipe: Recipe) -> Any:
        """Runs the rest of the recipe on what its native beginning has made."""
        self.image, self.size, self.form = image, image.shape[:2], recipe.form
        self._run(recipe.rest, self.keys)
        image = self.image
        if not (hasattr(image, "getbands") or getattr(image, "ndim", 0) == 3):
            return from_tensor(image) if is_tensor(image) else image  # It is no image any more.
        if is_tensor(image) and from_tensor(image) is None:  # NumPy has no bfloat16.
            return image if self.renderer.channels_first else image.permute(1, 2, 0)
        image = self._picture()
        return np.ascontiguousarray(
            image.transpose(2, 0, 1) if self.renderer.channels_first else image
        )

    def _run(self, stage: Spec, keys: Keys) -> None:
        if stage["kind"] == "python":
            self._call(stage["function"])
        elif stage["kind"] != "stages":
            self.row.attempt(0, self._render, stage, keys) if self.row else self._render(
                stage, keys
            )
        elif stage["p"] == 1 or keys.words(1).item() < stage["p"] * 2**64:
            for index, each in enumerate(stage["ops"]):
                self._run(each, keys.branch(f"stage {index}"))

    def _picture(self) -> Any:
        if not self.is_from_python:
            return self.image
        if isinstance(self.image, np.ndarray):
            return pixels.channels_last(self.image, self.renderer.reading)
        if is_tensor(self.image) and self.image.ndim == 3:
            array = from_tensor(tensor := self.image.permute(1, 2, 0))
            return from_tensor(tensor.float()) if array is None else array
        return pixels.as_picture(self.image, _AS_IT_IS)

    def _render(self, spec: Spec, keys: Keys) -> None:
        view, picture = (spec, keys.key), self._picture()
        if self.is_from_python and picture.dtype == np.float64:
            picture = picture.astype(np.float32)
        renderer = Renderer(_AS_IT_IS, False, paths=self.renderer.paths)
        (self.image,) = renderer.one(picture, [view], keys)
        self.move_targets(view)
        self.form, self.size = spec["form"] or self.form, self.image.shape[:2]
        self.is_from_python = False

    def _call(self, function: Any) -> None:
        image = self.image if self.is_from_python else self._in_form(function)
        has_targets = bool(self.masks) or self.has_boxes
        name = checks.name_of(function)
        try:
            if has_targets and takes_targets(function):
                self.image = self._call_with_targets(function, image)
            else:
                self.image = function(image)
        except Exception as error:
            sample = f" on {self.row.source.name_row(self.row.rows, 0)}" if self.row else ""
            raise checks.blame(error, f"by {name}{sample}")
        if self.image is None:
            raise TypeError(f"the operation {name} returned None; it must return the image")
        self.is_from_python = True
        if hasattr(self.image, "getbands"):
            self.form, self.pillow_mode, size = "pillow", self.image.mode, self.image.size[::-1]
        elif is_tensor(self.image):
            self.form = "tv_tensor" if type(self.image).__name__ == "Image" else "tensor"
            size = tuple(self.image.shape[-2:])
        else:
            is_array = isinstance(self.image, np.ndarray)
            self.form, size = "array", self._picture().shape[:2] if is_array else ()
        if has_targets and size != self.size and not takes_targets(function):
            raise TypeError(
                f"{name} changed the image from {self.size} to {size}, and the masks and boxes "
                "cannot follow it. Use an operation of fl.vision or of torchvision's v2"
            )
        self.size = size

    def _in_form(self, function: Any) -> Any:
        image, form = self.image, self.form
        if form == "pillow":
            if image.dtype == np.uint8 and image.shape[2] <= 4:
                pillow = checks.needs("PIL.Image", "an operation in Python", "pillow")
                if (self.pillow_mode, image.shape[2]) in _OTHER_COLOURS:
                    return pillow.frombytes(self.pillow_mode, image.shape[1::-1], image.tobytes())
                return pillow.fromarray(image[..., 0] if image.shape[2] == 1 else image)
            form = "tensor" if is_torchs(function) else "array"
        if form == "array":
            return image
        tensor = to_tensor(np.ascontiguousarray(image.transpose(2, 0, 1)))
        return tensor if form == "tensor" else _tv_tensors().Image(tensor)

    def _call_with_targets(self, function: Any, image: Any) -> Any:
        kinds = _tv_tensors()
        boxes = kinds.BoundingBoxes(
            to_tensor(self.boxes.astype(np.float32)), format="XYXY", canvas_size=self.size
        )
        masks = [kinds.Mask(to_tensor(np.array(mask))) for mask in self.masks]
        image, moved, *masks = function((image, boxes, *masks))
        if len(moved) != len(boxes) or moved.format != boxes.format:
            raise TypeError("it changed the number or the format of the boxes. Do that in a map")
        self.boxes = moved.numpy().astype(np.float64)
        self.kept &= (self.boxes[:, :2] < self.boxes[:, 2:]).all(1)
        self.masks = [mask.numpy() for mask in masks]
        return image


def _tv_tensors() -> Any:
    return checks.needs("torchvision.tv_tensors", "torchvision's transforms")
