"""PyTorch: tensors over the same memory, or on a device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feedline.deliver.backend import Backend, framework_of, is_small_float, numbers_in


def _from_small_floats(array: Any) -> Any:
    """Converts an ml_dtypes array, such as bfloat16, to the PyTorch dtype of the same name."""
    dtype = getattr(torch, array.dtype.name, None) if is_small_float(array.dtype) else None
    bits = dtype and np.array(array).view(f"i{array.itemsize}")
    return array if dtype is None else torch.from_numpy(bits).view(dtype)


def backend_for(device: Any) -> "Torch":
    try:
        checked = None if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} is not a PyTorch device: {error}") from None
    if checked is None or checked.type != "cuda":
        return Torch(checked)
    if (checked.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device={device!r}, but PyTorch sees {count} CUDA devices")
    from feedline.deliver.torch_cuda import TorchCuda

    return TorchCuda(checked)


class Torch(Backend):
    """Delivers PyTorch tensors. Only CUDA has pinned memory and streams, in `TorchCuda`."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.transfers = device is not None and device.type != "cpu"

    def outside_modes(self, convert: Callable[[], Any]) -> Any:
        if not torch.is_inference_mode_enabled():
            return convert()
        with torch.inference_mode(False):
            return convert()

    def on_host(self, value: Any) -> Any:
        array: Any = value
        if type(value) is not np.ndarray:
            if isinstance(value, int):
                return value
            if isinstance(value, torch.Tensor):  # It may have been made ahead, in inference mode.
                return value.clone() if value.is_inference() else value
            if (array := numbers_in(value)) is None:
                return value
        try:
            return torch.from_numpy(array if array.flags.writeable else array.copy())
        except TypeError:  # PyTorch has no dtype for dates or text.
            return _from_small_floats(array)
        except ValueError:  # PyTorch refuses reversed or byte-swapped arrays.
            return self.on_host(array.astype(array.dtype.newbyteorder("="), order="C"))

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        value = self.on_host(value)
        if isinstance(value, torch.Tensor):
            return value if self.device is None else value.to(self.device)
        # Other objects with a `to` method are moved too, such as batches of graphs.
        moves = callable(getattr(value, "to", None)) and framework_of(value) is None
        return value.to(self.device) if moves and self.transfers else value
