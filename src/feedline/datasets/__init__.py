"""Lazy, immutable descriptions of data."""
