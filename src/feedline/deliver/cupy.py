"""CuPy: arrays on a CUDA device, copied from pinned memory on a side stream."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import cupyx

from feedline import _native
from feedline.deliver.backend import Backend, Transfer, numbers_in
from feedline.deliver.pinned import PinnedSlabs

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned on every device.


@functools.cache
def _side_stream(index: int) -> Any:
    """The device's one stream for copies. It is shared, as each stream has its own memory pool."""
    with cupy.cuda.Device(index):
        return cupy.cuda.Stream(non_blocking=True)


def _register(address: int, size: int) -> bool:
    try:
        cupy.cuda.runtime.hostRegister(address, size, _PORTABLE)
    except RuntimeError:
        return False
    return True


@functools.cache
def _pinned_slabs(index: int) -> PinnedSlabs:
    def unregister(address: int) -> None:
        with cupy.cuda.Device(index):  # Any thread may free a slab.
            cupy.cuda.runtime.hostUnregister(address)

    return PinnedSlabs(_register, unregister)


def backend_for(device: Any) -> "Cupy":
    index = device
    try:
        if isinstance(device, str):
            kind, _, number = device.partition(":")
            if kind not in ("cuda", "gpu"):
                raise ValueError("CuPy has only CUDA devices")
            index = int(number) if number else None
        index = None if index is None else int(index)
        if not 0 <= (index or 0) < (count := cupy.cuda.runtime.getDeviceCount()):
            raise ValueError(f"CuPy sees {count} devices")
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"device={device!r} is not a CuPy device: {error}") from None
    return Cupy(index)


class Cupy(Backend):
    """Delivers CuPy arrays on one CUDA device, given by its number."""

    transfers = in_background = True

    def __init__(self, device: int | None, is_leased: bool = False) -> None:
        self.device, self._is_leased = device, is_leased
        self._consumer: Any = None
        self._held: list[Any] = []

    def bound(self, is_leased: bool) -> "Cupy":
        backend = Cupy(index := cupy.cuda.Device(self.device).id, is_leased)
        with cupy.cuda.Device(index):
            backend._consumer = cupy.cuda.get_current_stream()
        return backend

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        if isinstance(value, cupy.ndarray):
            return cupy.asarray(value)
        array = numbers_in(value)
        if array is None:
            return value
        target, side = cupy.empty(array.shape, array.dtype), _side_stream(self.device)
        if array.size:
            is_direct = self._is_leased and array.flags.c_contiguous
            if not (is_direct and _pinned_slabs(self.device).hold(_native.address(array))):
                pageable, array = array, cupyx.empty_pinned(array.shape, array.dtype)
                array[...] = pageable
            # The target's memory is from the consumer's pool, so queued kernels may still use it.
            side.wait_event(self._consumer.record())
            target.set(array, side)
            self._held += array, target
        return target

    def begin(self, convert: Callable[[], Any]) -> Transfer:
        if self._is_leased:  # On the stage's own thread, leaving a `with` would go back to GPU 0.
            cupy.cuda.Device(self.device).use()
        held = self._held = []
        side = _side_stream(self.device)
        with cupy.cuda.Device(self.device), self._consumer:
            try:
                batch = convert()
            except BaseException:  # The fields before the bad one are still being read.
                side.synchronize()
                raise
            copied = side.record(cupy.cuda.Event(block=True, disable_timing=True))

        def wait() -> None:
            copied.synchronize()
            held.clear()

        def finish() -> Any:
            if not self._is_leased:  # Nothing else would keep the staging buffers until then.
                wait()
            with cupy.cuda.Device(self.device):
                cupy.cuda.get_current_stream().wait_event(copied)
            return batch

        return Transfer(finish, wait)
