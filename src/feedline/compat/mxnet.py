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
    """A list of slices, as views where the framework has them.

    data: the array to cut.
    num_slice: how many slices to make.
    batch_axis: the axis to cut along.
    even_split: require slices of one size. With False, extra rows go to the first slices, and
        there are fewer slices when rows run short.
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
    """The slices of `split_data`, each on a device.

    data, batch_axis, even_split: as for `split_data`.
    ctx_list: a device for each slice: a framework's own, or the name of one for the data's.
    """
    if not isinstance(ctx_list, list | tuple) or not ctx_list:
        raise ValueError(f"ctx_list must be a non-empty list of devices, not {ctx_list!r}")
    parts = split_data(data, len(ctx_list), batch_axis, even_split)
    return [to_device(part, device) for part, device in zip(parts, ctx_list)]
