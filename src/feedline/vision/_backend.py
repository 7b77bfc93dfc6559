"""The choice of JPEG decoder and of instruction set."""

import os
from typing import Any, NamedTuple

from feedline import _native


class Backend(NamedTuple):
    """The JPEG decoder and the resize filter in use."""

    jpeg: str
    """libjpeg-turbo with its version, or "Pillow". Other formats always go through Pillow."""
    resize: str
    """ "AVX2", "NEON" or "portable". They give the same bytes."""


def backend() -> Backend:
    """Which code decodes and resizes here.

    FEEDLINE_JPEG=pillow and FEEDLINE_SIMD=0 in the environment choose the slower paths.
    FEEDLINE_JPEG=library leaves entropy decoding to libjpeg-turbo, which gives the same pixels.
    """
    library = os.environ.get("FEEDLINE_JPEG", "").lower() != "pillow" and _native.jpeg_library()
    best = "AVX2" if _native.has_avx2() else "NEON" if _native.has_neon() else "portable"
    resize = "portable" if os.environ.get("FEEDLINE_SIMD") == "0" else best
    return Backend(library or "Pillow", resize)


def native_paths() -> dict[str, Any]:
    """The same choice, as arguments of `_native.render`."""
    jpeg, resize = backend()
    own_huffman = os.environ.get("FEEDLINE_JPEG", "").lower() != "library"
    return {"jpeg": 0 if jpeg == "Pillow" else 1 + own_huffman, "simd": resize != "portable"}
