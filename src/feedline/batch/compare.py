"""Tells whether two batches or records hold the same values."""

import hashlib
import math
import zlib
from typing import Any

import numpy as np

from feedline.batch.structure import layout_of, leaves
from feedline.common.tensors import from_tensor, is_tensor

_PIECE_VALUES = 2**20


def same(one: Any, other: Any) -> bool:
    """Compares arrays, numbers, text and sets exactly, and other objects by type name only."""
    if type(one).__name__ != type(other).__name__:
        return False
    if type(one) in (int, str, bytes, bytearray, set, frozenset):
        return bool(one == other)
    if is_tensor(one):
        return same(from_tensor(one), from_tensor(other))
    if isinstance(one, np.ndarray | np.generic | float):
        one, other = np.asarray(one), np.asarray(other)
        if (one.dtype, one.shape) != (other.dtype, other.shape):
            return False
        return bool(one.dtype.hasobject or one.tobytes() == other.tobytes())
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    if layout := layout_of(one):
        theirs = layout_of(other)
        return (
            theirs is not None
            and set(layout.keys) == set(theirs.keys)
            and all(map(same, layout.values(one), layout.values(other)))
        )
    return not isinstance(one, int | str | bytes) or bool(one == other)


def checksum(record: Any) -> str:
    """A CRC-32 of the record's arrays, numbers and text. Keep it stable: saved states hold it."""
    total = 0
    for value in leaves(record):
        value = from_tensor(value) if is_tensor(value) else value
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            total = zlib.crc32(value.tobytes(), total)
        elif type(value) in (int, float, bool, str, bytes):
            total = zlib.crc32(ascii(value).encode(), total)
    return f"{total:08x}"


def array_digest(array: Any) -> str:
    """A hash of every value in an array, or in anything that is sliced like one."""
    hashed = hashlib.sha256(f"{array.dtype.descr} {array.shape}".encode())
    rows = max(1, _PIECE_VALUES // max(math.prod(array.shape[1:]), 1))
    for start in range(0, len(array), rows):
        hashed.update(array[start : start + rows].tobytes())
    return hashed.hexdigest()
