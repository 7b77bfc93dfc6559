"""Decodes, resamples and crops recordings, with soundfile and soxr."""

from feedline.audio._decoding import decode, durations

__all__ = ["decode", "durations"]
