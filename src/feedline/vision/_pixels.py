"""Converts the images that the native decoder cannot read to arrays of pixels."""

import contextlib
import io
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.common import checks
from feedline.common.tensors import Array, from_tensor, is_tensor
from feedline.vision import _bands as bands

# Pillow's other formats are left out, as some of them start external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_STRICTNESS = threading.Lock()
_MOST_PLANES_FIRST = 16


class Reading(NamedTuple):
    """How images are turned into pixels."""

    mode: str | None
    """ "RGB", "L", or None to keep every channel and the bit depth."""
    exif: bool
    expected_losses: tuple[str, ...] = ()

    def lose(self, what: str) -> None:
        if what not in self.expected_losses:
            checks.warn(
                f"an image loses its {what} in becoming 8-bit {self.mode}. "
                "fl.vision.transform(..., mode=None) keeps every channel and the bit depth"
            )


def unwrapped(value: Any) -> Any:
    """A file's bytes as a flat array, a tensor as an array, and anything else as it is."""
    if isinstance(value, dict) and value.get("bytes") is not None:  # Hugging Face's format
        value = value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return np.frombuffer(value, np.uint8)
    array = from_tensor(value) if is_tensor(value) else value
    return np.ascontiguousarray(array) if is_file(array) else array


def is_file(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8


def as_picture(value: Any, reading: Reading) -> Array:
    """A file's bytes as a flat array, or else pixels of shape (height, width, channels)."""
    if hasattr(array := unwrapped(value), "getbands"):
        return _from_pillow(array, reading)
    if not isinstance(array, np.ndarray):
        advice = ". For a path, call read_files first" * isinstance(value, str)
        raise TypeError(f"an image must be bytes or an array, not {checks.brief(value)}{advice}")
    if is_file(array):
        return array
    array = channels_last(array, reading)
    if array.ndim == 3 and array.shape[2] > 4:
        has_planes_first = array.shape[0] < min(*array.shape[1:], _MOST_PLANES_FIRST + 1)
        if reading.mode or has_planes_first:
            raise _wrong_shape(
                array, ", or use mode=None for more than 4 channels" * bool(reading.mode)
            )
    return _in_mode(array, reading, "further channels")


def channels_last(array: Array, reading: Reading) -> Array:
    """Transposed, if only its first axis can be the channels."""
    is_first = array.ndim == 3 and array.shape[2] > 4 and reading.mode and len(array) in (1, 3)
    return array.transpose(1, 2, 0) if is_first else array


def decoded(value: Any, reading: Reading) -> Array:
    """The pixels of any value that `as_picture` takes."""
    if not is_file(data := as_picture(value, reading)):
        return data
    try:
        with opened(data) as image:
            lost = bands.lost_by_pillow(image, data)
            if not reading.mode and (lost or image.format in bands.MAY_BE_DEEP):
                orientation = image.getexif().get(0x0112, 1) if reading.exif else 1
                return _in_mode(bands.read(data, image.format, orientation), reading, "")
            if lost:
                reading.lose(lost)
            return _from_pillow(image, reading)
    except UnknownFormat:
        if not bands.is_tiff(data):
            raise
    if reading.mode:
        raise ValueError("Pillow cannot read this TIFF. If it has many channels, use mode=None")
    return _in_mode(bands.read(data, "TIFF", 1), reading, "")


class UnknownFormat(ValueError):
    pass


@contextlib.contextmanager
def opened(data: Array) -> Iterator[Any]:
    """The file as a Pillow image. What goes wrong in reading it is a ValueError."""
    pillow = checks.needs("PIL.Image", "this image", "pillow")
    if not data.size:
        raise ValueError("the file is empty")
    pillow.init()
    known = [name for name in _FORMATS if name in pillow.OPEN]
    try:
        with _refusing_truncation(), pillow.open(io.BytesIO(data.data), formats=known) as image:
            require_few_pixels(image.height, image.width)
            yield image
    except pillow.UnidentifiedImageError:
        start = data[:16].tobytes()
        raise UnknownFormat(
            f"it is no image of a known format, and begins with {start!r}"
        ) from None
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


def upright(image: Any, exif: bool) -> Any:
    from PIL import ImageOps

    image.load()
    return ImageOps.exif_transpose(image) if exif and image.getexif().get(0x0112, 1) != 1 else image


def _from_pillow(image: Any, reading: Reading) -> Array:
    image = upright(image, reading.exif)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        # Pillow's own conversion would cut off every level above 255.
        levels, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if image.mode == "F" and not reading.mode:
            return levels[..., None]
        if not 0 <= levels.min() <= levels.max() <= top:
            raise ValueError(
                f"its levels run from {levels.min()} to {levels.max()}, not 0 to {top}"
            )
        if not reading.mode:
            return levels.astype(np.uint16)[..., None]
        reading.lose("bit depth")
        return np.asarray(np.rint(levels * (255 / top)), np.uint8)[..., None]
    if "transparency" in image.info or image.mode == "PA":
        image = image.convert("RGBA")
    if image.mode in ("1", "P") or (reading.mode and image.mode not in ("L", "LA", "RGB", "RGBA")):
        image = image.convert("L" if image.mode == "1" else "RGB")
    return _in_mode(np.asarray(image), reading, "transparency")


def _in_mode(array: Array, reading: Reading, last_channel: str) -> Array:
    """In a type and with channels that the kernels take. They make grey RGB, and RGB grey."""
    if array.ndim == 2:
        array = array[..., None]
    if array.ndim != 3 or not array.size:
        raise _wrong_shape(array, "")
    require_few_pixels(*array.shape[:2])
    is_deep = array.dtype.kind == "u" and array.itemsize == 2
    if not reading.mode:
        if not np.can_cast(array.dtype, np.float32):
            raise TypeError(f"pixels of {array.dtype} would lose digits. Make them float32 first")
        kept = np.uint16 if is_deep else np.uint8 if array.dtype == np.uint8 else np.float32
        return np.require(array, kept, "A")
    if is_deep:
        reading.lose("bit depth")
        array = np.rint(array / 257).astype(np.uint8)
    if array.dtype != np.uint8:
        raise TypeError(
            f"pixels must be uint8 or uint16, not {array.dtype}. Normalise last, or use "
            "fl.vision.transform(..., mode=None)"
        )
    if array.shape[2] % 2:
        return array
    if array[..., -1].min() < 255:  # An opaque alpha channel holds nothing.
        reading.lose(last_channel)
    return array[..., :-1]


def _wrong_shape(array: Array, advice: str) -> ValueError:
    return ValueError(
        f"pixels must have shape (height, width) or (height, width, channels), not "
        f"{array.shape}. Keep layout='HWC' until the last step{advice}"
    )


def require_few_pixels(height: int, width: int) -> None:
    if height * width > _native.MOST_PIXELS:
        raise ValueError(
            f"the image has {width} x {height} pixels, and the limit is {_native.MOST_PIXELS}"
        )
