"""Pickles of `Skip` that earlier releases wrote look for the class here."""

from feedline.engine.skipping import Skip

__all__ = ["Skip"]
