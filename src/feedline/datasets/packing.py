"""Forwards to `pack/options.py`."""

from feedline.datasets.pack.options import CutsDocuments, Packing, TooLong, cut_documents

__all__ = ["CutsDocuments", "Packing", "TooLong", "cut_documents"]
