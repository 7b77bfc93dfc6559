"""CuPy: arrays on a CUDA device, copied from pinned memory on a side stream."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import cupy
import cupyx

from feedline.deliver.backend import Backend, numbers_in

# Keeps each copy's source and target alive until it ends, even if the batch or loader is dropped.
_IN_FLIGHT: collections.deque[tuple[Any, Any, Any]] = collections.deque()
_LOCK = threading.Lock()


class Cupy(Backend):
    """Delivers CuPy arrays on one CUDA device."""

    transfers = True

    def __init__(self, device: Any) -> None:
        try:
            if isinstance(device, str):
                kind, _, index = device.partition(":")
                if kind not in ("cuda", "gpu"):
                    raise ValueError("CuPy has only CUDA devices")
                device = int(index) if index else None
            self._device = cupy.cuda.Device(device)
            with self._device:
                self._side = cupy.cuda.Stream(non_blocking=True)
        except (RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"device={device!r} is not a CuPy device: {error}") from None

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        if isinstance(value, cupy.ndarray):
            return cupy.asarray(value)
        array = numbers_in(value)
        if array is None:
            return value
        target = cupy.empty(array.shape, array.dtype)
        if array.size:
            pinned = cupyx.empty_pinned(array.shape, array.dtype)
            pinned[...] = array
            # The target's memory is from the consumer's pool, so queued kernels may still use it.
            self._side.wait_event(cupy.cuda.get_current_stream().record())
            target.set(pinned, self._side)
            _IN_FLIGHT.append((self._side.record(), pinned, target))
        return target

    def begin(self, convert: Callable[[], Any]) -> Callable[[], Any]:
        with self._device, _LOCK:
            while _IN_FLIGHT and _IN_FLIGHT[0][0].done:
                _IN_FLIGHT.popleft()
            batch, copied = convert(), self._side.record()

        def finish() -> Any:
            with self._device:
                cupy.cuda.get_current_stream().wait_event(copied)
            return batch

        return finish
