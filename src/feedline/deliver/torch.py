"""Arrays as PyTorch tensors over the same memory."""

from typing import Any

import numpy as np
import torch


def convert(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    try:
        return torch.from_numpy(value if value.flags.writeable else value.copy())
    except TypeError:  # PyTorch has no dtype for dates or text.
        return value
    except ValueError:  # Nor does it take the reversed or byte-swapped arrays of user code.
        return convert(value.astype(value.dtype.newbyteorder("="), order="C"))
