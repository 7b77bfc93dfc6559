"""Gluon's `split_data` and `split_and_load`, for NumPy, PyTorch and JAX arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.split import split
from feedline.common import checks
from feedline.deliver.transfer import to_device

__all__ = ["split_and_load", "split_data"]


def split_data(
    data: Any, num_slice: int, batch_axis: int = 0, even_split: bool = True
) -> list[Any]:
    """A list of slices along `batch_axis`, as views where the framework has them.

    With `even_split=False` extra rows go to the first slices, and there are fewer slices when
    rows run short.
    """
    array = data if hasattr(data, "shape") else np.asarray(data)
    parts = split(array, checks.whole("num_slice", num_slice, 1), batch_axis, even=False)
    size = array.shape[batch_axis]
    if even_split and size % num_slice:
        raise ValueError(
            f"data with shape {tuple(array.shape)} cannot be evenly split into {num_slice} slices "
            f"along axis {batch_axis}. Use a batch size that is a multiple of {num_slice}, "
            "or set even_split=False"
        )
    return parts


def split_and_load(
    data: Any, ctx_list: Sequence[Any], batch_axis: int = 0, even_split: bool = True
) -> list[Any]:
    """`split_data`, with each slice on its device: a framework's own, or a name for the data's."""
    if not isinstance(ctx_list, list | tuple) or not ctx_list:
        raise ValueError(f"ctx_list must be a non-empty list of devices, not {ctx_list!r}")
    parts = split_data(data, len(ctx_list), batch_axis, even_split)
    return [to_device(part, device) for part, device in zip(parts, ctx_list)]
