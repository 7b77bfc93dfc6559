"""Converts the images that the native decoder cannot read to RGB pixels."""

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline import _native
from feedline.common import checks
from feedline.common.tensors import Array, from_tensor, is_tensor

# Pillow's other formats are left out, as some of them start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_STRICTNESS = threading.Lock()


def as_picture(value: Any, exif: bool) -> Array:
    """A file's bytes as a flat array, or else pixels of shape (height, width, 3)."""
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, dict) and isinstance(value.get("bytes"), bytes):  # Hugging Face's format
        return np.frombuffer(value["bytes"], np.uint8)
    if hasattr(value, "getbands"):
        return _from_pillow(value, exif)
    array = from_tensor(value) if is_tensor(value) else value
    if not isinstance(array, np.ndarray):
        advice = ". For a path, read the file in a map first" * isinstance(value, str)
        raise TypeError(f"an image must be bytes or an array, not {checks.brief(value)}{advice}")
    if array.ndim == 1 and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    return _rgb(array)


def decoded(data: Array, exif: bool) -> Array:
    pillow = checks.needs("PIL.Image", "this image", "pillow")
    if not data.size:
        raise ValueError("the file is empty")
    pillow.init()
    known = [name for name in _FORMATS if name in pillow.OPEN]
    try:
        with _refusing_truncation(), pillow.open(io.BytesIO(data.data), formats=known) as image:
            _require_few_pixels(image.height, image.width)
            return _from_pillow(image, exif)
    except pillow.UnidentifiedImageError:
        start = data[:16].tobytes()
        raise ValueError(f"it is no image of a known format, and begins with {start!r}") from None
    except (OSError, SyntaxError, EOFError, pillow.DecompressionBombError) as error:
        raise ValueError(str(error)) from None


@contextlib.contextmanager
def _refusing_truncation() -> Iterator[None]:
    """Turns off Pillow's LOAD_TRUNCATED_IMAGES, which many programs set, so truncation raises."""
    from PIL import ImageFile

    with _STRICTNESS:
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
            try:
                yield
            finally:
                ImageFile.LOAD_TRUNCATED_IMAGES = True
            return
    yield


def _from_pillow(image: Any, exif: bool) -> Array:
    from PIL import ImageOps

    image.load()
    if exif and image.getexif().get(0x0112, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        # Pillow's own conversion would cut off every level above 255.
        levels = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not 0 <= levels.min() <= levels.max() <= top:
            raise ValueError(
                f"its levels run from {levels.min()} to {levels.max()}, not 0 to {top}"
            )
        return _rgb(np.rint(levels * (255 / top)).astype(np.uint8))
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _rgb(array: Array) -> Array:
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not 1 <= array.shape[2] <= 4 or not array.size:
        raise ValueError(
            f"pixels must have shape (height, width) or (height, width, channels), not "
            f"{array.shape}. Decode with layout='HWC' until the last step"
        )
    _require_few_pixels(*array.shape[:2])
    if array.dtype.kind == "u" and array.itemsize == 2:
        array = np.rint(array / 257).astype(np.uint8)
    if array.dtype != np.uint8:
        raise TypeError(f"pixels must be uint8 or uint16, not {array.dtype}. Normalise last")
    if array.shape[2] < 3:
        return array[..., :1].repeat(3, axis=2)
    return np.ascontiguousarray(array[..., :3])


def _require_few_pixels(height: int, width: int) -> None:
    if height * width > _native.MOST_PIXELS:
        raise ValueError(
            f"the image has {width} x {height} pixels, and the limit is {_native.MOST_PIXELS}"
        )
