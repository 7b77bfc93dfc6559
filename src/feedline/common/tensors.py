"""Array types, and PyTorch tensors seen as arrays without ever importing PyTorch first."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Ids: TypeAlias = NDArray[np.int64]
Alloc: TypeAlias = Callable[[int], Array]
"""Allocates at least the given number of bytes, which are not reused while a view of them lives."""


def heap(size: int) -> Array:
    return np.empty(size, np.uint8)


def empty(alloc: Alloc, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, alloc(math.prod(shape) * dtype.itemsize))


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether copying an element's bytes copies its value."""
    return not dtype.hasobject and dtype.itemsize > 0


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def from_tensor(tensor: Any) -> Array | None:
    """The tensor's values, as a view where possible; None if NumPy has no such type."""
    try:
        array: Array = tensor.numpy()
    except (RuntimeError, TypeError):
        try:
            return None if tensor.is_nested else tensor.numpy(force=True)
        except TypeError:
            return None
    return array


def to_tensor(array: Array) -> Any:
    import torch

    return torch.from_numpy(array)
