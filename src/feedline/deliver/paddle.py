"""Paddle: tensors on the host or on a place."""

from typing import Any

import numpy as np
import paddle

from feedline.batch.casting import cast
from feedline.deliver.backend import Backend, framework_of, numbers_in

# Paddle lacks these unsigned types, and would read uint16 as the bits of a bfloat16.
_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


class Paddle(Backend):
    """Delivers Paddle tensors."""

    transfers = True

    def __init__(self, device: Any) -> None:
        self._place = device
        if device is not None:
            try:
                if not isinstance(device, str) and framework_of(device) != "paddle":
                    raise TypeError("it is neither a name nor a place")
                self._place = paddle.to_tensor(0, place=device).place
            except (RuntimeError, TypeError, ValueError) as error:
                raise ValueError(f"device={device!r} is not a Paddle device: {error}") from None

    def on_host(self, value: Any) -> Any:
        return self._tensor(value, paddle.CPUPlace(), "a field")

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        return self._tensor(value, self._place, where)

    def _tensor(self, value: Any, place: Any, where: object) -> Any:
        if isinstance(value, paddle.Tensor):
            return value if place is None else value.to(place)
        array = numbers_in(value)
        if array is None:
            return value
        if array.dtype.name in _WIDER:
            array = cast(
                array, np.dtype(_WIDER[array.dtype.name]), where, advice="Paddle has no wider type"
            )
        elif array.dtype.name == "bfloat16":
            array = array.view(np.uint16)
        # Unlike to_tensor, this makes a real tensor in static mode too.
        return paddle.Tensor(np.require(array, requirements="C"), place=place or _current_place())


def _current_place() -> Any:
    return paddle.framework._current_expected_place()


backend_for = Paddle
