"""Decodes clips of films with PyAV, and applies the operations of `fl.vision` to them."""

from feedline.video._decoding import decode

__all__ = ["decode"]
