"""PyTorch: tensors over the same memory, or on a device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feedline.deliver.backend import Backend, framework_of, is_small_float, numbers_in


@functools.cache
def _side_stream(index: int) -> Any:
    """The device's one stream for copies. It is shared, as each stream has its own memory pool."""
    return torch.cuda.Stream(index)


def _from_small_floats(array: Any) -> Any:
    """Converts an ml_dtypes array, such as bfloat16, to the PyTorch dtype of the same name."""
    dtype = getattr(torch, array.dtype.name, None) if is_small_float(array.dtype) else None
    bits = dtype and np.array(array).view(f"i{array.itemsize}")
    return array if dtype is None else torch.from_numpy(bits).view(dtype)


class Torch(Backend):
    """Delivers PyTorch tensors. Copies to a CUDA device run on a side stream."""

    def __init__(self, device: Any) -> None:
        try:
            self._device = None if device is None else torch.device(device)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"device={device!r} is not a PyTorch device: {error}") from None
        self.transfers = self._device is not None and self._device.type != "cpu"
        self._side: Any = None
        self._copies: list[Any] = []
        if self._device is not None and self._device.type == "cuda":
            if (self._device.index or 0) >= torch.cuda.device_count():
                raise ValueError(
                    f"device={device!r}, but PyTorch sees {torch.cuda.device_count()} CUDA devices"
                )
            index = self._device.index
            self._side = _side_stream(torch.cuda.current_device() if index is None else index)
            self._device = self._side.device

    def on_host(self, value: Any) -> Any:
        array: Any = value
        if type(value) is not np.ndarray and (
            isinstance(value, str | torch.Tensor) or (array := numbers_in(value)) is None
        ):
            return value
        try:
            return torch.from_numpy(array if array.flags.writeable else array.copy())
        except TypeError:  # PyTorch has no dtype for dates or text.
            return _from_small_floats(array)
        except ValueError:  # PyTorch refuses reversed or byte-swapped arrays.
            return self.on_host(array.astype(array.dtype.newbyteorder("="), order="C"))

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        value = self.on_host(value)
        if self._device is None:
            return value
        if not isinstance(value, torch.Tensor):
            # Other objects with a `to` method are moved too, such as batches of graphs.
            moves = callable(getattr(value, "to", None)) and framework_of(value) is None
            return value.to(self._device) if moves and self.transfers else value
        if self._side is None or not value.is_cpu or value.layout != torch.strided:
            return value.to(self._device)
        # PyTorch reuses pinned buffers, and keeps each until the copy from it has finished.
        # A tensor that the user pinned is copied too, as they may refill it before then.
        pinned = torch.empty_like(value, pin_memory=True).copy_(value)
        with torch.cuda.stream(self._side):
            self._copies.append(pinned.to(self._device, non_blocking=True))
        return self._copies[-1]

    def begin(self, convert: Callable[[], Any]) -> Callable[[], Any]:
        if self._side is None:
            return super().begin(convert)
        try:
            batch, copies = convert(), self._copies
        finally:
            self._copies = []
        copied = self._side.record_event()

        def finish() -> Any:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(copied)
            for tensor in copies:
                # Stops the allocator from reusing the memory while a kernel still reads it.
                tensor.record_stream(consumer)
            return batch

        return finish
