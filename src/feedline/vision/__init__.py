"""Decodes, crops, resizes and normalises images, in one native pass where they are JPEG."""

from feedline.vision._decoding import decode
from feedline.vision._recipe import backend

__all__ = ["backend", "decode"]
