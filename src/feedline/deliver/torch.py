"""PyTorch: tensors over the same memory, or on a device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feedline.deliver.backend import Backend, Transfer, framework_of, is_small_float, numbers_in
from feedline.deliver.pinned import PinnedSlabs

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned on every device.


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


@functools.cache
def _side_stream(index: int) -> Any:
    """The device's one stream for copies. It is shared, as each stream has its own memory pool."""
    return torch.cuda.Stream(index)


@functools.cache
def _pinned_slabs(index: int) -> PinnedSlabs:
    runtime = torch.cuda.cudart()

    def unregister(address: int) -> None:
        with torch.cuda.device(index):  # Any thread may free a slab.
            runtime.cudaHostUnregister(address)

    return PinnedSlabs(
        lambda address, size: not int(runtime.cudaHostRegister(address, size, _PORTABLE)),
        unregister,
    )


class TorchCuda(Torch):
    """It makes its own device the current one for all its calls, so as to touch no other GPU."""

    in_background = True

    def __init__(self, device: Any, is_leased: bool = False, consumer: Any = None) -> None:
        super().__init__(device)
        self._is_leased, self._consumer = is_leased, consumer
        self._copies: list[Any] = []

    def bound(self, is_leased: bool) -> "TorchCuda":
        index = self.device.index
        index = torch.cuda.current_device() if index is None else index
        return TorchCuda(torch.device("cuda", index), is_leased, torch.cuda.current_stream(index))

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        tensor = self.on_host(value)
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not (is_plain and tensor.is_cpu) or tensor.is_nested or tensor.is_quantized:
            # Their own `to` keeps a subclass. Its memory must belong to the stream that uses it.
            with torch.cuda.stream(self._consumer):
                return super().on_device(tensor, where, has_rows)
        is_direct = self._is_leased and tensor.is_contiguous()
        if not (is_direct and _pinned_slabs(self.device.index).hold(tensor.data_ptr())):
            # PyTorch reuses pinned buffers, and keeps each until the copy from it has finished.
            # A tensor that the user pinned is copied too, as they may refill it before then.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(_side_stream(self.device.index)):
            self._copies.append(tensor.to(self.device, non_blocking=True))
        return self._copies[-1]

    def begin(self, convert: Callable[[], Any]) -> Transfer:
        copies = self._copies = []
        with torch.cuda.device(self.device):
            try:
                batch = convert()
            except BaseException:  # The fields before the bad one are still being read.
                _side_stream(self.device.index).synchronize()
                raise
            copied = torch.cuda.Event(blocking=True)  # Waiting for it leaves the core free.
            copied.record(_side_stream(self.device.index))

        def finish() -> Any:
            with torch.cuda.device(self.device):
                consumer = torch.cuda.current_stream()
                consumer.wait_event(copied)
                for tensor in copies:
                    # Stops the allocator from reusing the memory while a kernel still reads it.
                    tensor.record_stream(consumer)
            return batch

        return Transfer(finish, copied.synchronize)
