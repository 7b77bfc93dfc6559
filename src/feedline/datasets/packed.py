"""Forwards to `pack/node.py`."""

from feedline.datasets.pack.node import Packed

__all__ = ["Packed"]
