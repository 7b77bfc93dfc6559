"""Arrays as PyTorch tensors over the same memory."""

from typing import Any

import numpy as np
import torch


def convert(value: Any) -> Any:
    """Arrays that PyTorch has no dtype for, such as dates and text, stay as they are."""
    if not isinstance(value, np.ndarray) or value.dtype.char not in "?bBhHiIlLqQefdFD":
        return value
    if not (value.flags.carray and value.dtype.isnative):
        # Only user code makes these. PyTorch takes no read-only, reversed or swapped arrays.
        usable = value.flags.behaved and value.dtype.isnative and min(value.strides, default=0) >= 0
        value = value if usable else value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)
