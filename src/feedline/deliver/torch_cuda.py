"""PyTorch on CUDA: copies from pinned memory, on a stream beside the training one."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from feedline.deliver.backend import Transfer
from feedline.deliver.pinned import PinnedSlabs
from feedline.deliver.torch import Torch

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned on every device.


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
