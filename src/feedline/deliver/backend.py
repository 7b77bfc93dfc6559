"""The interface that each framework implements to receive batches."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.common.tensors import Array, from_tensor, is_tensor

T = TypeVar("T")
_FRAMEWORK_OF_PACKAGE = {
    "torch": "torch",
    "jax": "jax",
    "jaxlib": "jax",
    "paddle": "paddle",
    "cupy": "cupy",
}


def framework_of(value: object) -> str | None:
    """The framework that an array or a device belongs to, if not NumPy."""
    packages = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next(filter(None, map(_FRAMEWORK_OF_PACKAGE.get, packages)), None)


def is_small_float(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def numbers_in(value: Any) -> Array | None:
    """Any framework's array as a NumPy one. None for dates, text and other objects."""
    if type(value) is np.ndarray:
        array: Array | None = value
    elif isinstance(value, str | bytes):
        return None
    elif isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
    elif is_tensor(value):
        array = from_tensor(value)
    elif hasattr(value, "dtype") and (framework := framework_of(value)):
        array = value.get() if framework == "cupy" else np.asarray(value)
    else:
        return None
    if array is None or not (array.dtype.kind in "biufc" or is_small_float(array.dtype)):
        return None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Transfer(NamedTuple):
    """One batch on its way to a device."""

    finish: Callable[[], Any]
    """Gives the batch. The calling thread's later work on the device waits for the copy."""
    wait: Callable[[], object] = lambda: None
    """Blocks until the device has read the batch's host memory."""


class Backend:
    """Delivers NumPy arrays. It is also the base class of the other frameworks' backends."""

    transfers = False
    """Whether delivery copies the data. A copy can fail, and is worth starting early."""
    in_background = False
    """Whether the copies may be made from another thread."""
    device: Any = None
    shard: tuple[int, int] | None = None
    """This host's (rank, world_size), if the device is spread over several hosts."""

    def __init__(self, device: Any) -> None:
        if device is not None and not (isinstance(device, str) and device == "cpu"):
            raise ValueError(
                f"device={device!r} needs a framework, as in framework='torch', or must be "
                "that framework's own device object"
            )

    def bound(self, is_leased: bool) -> "Backend":
        """The backend for the device that is current now, where the user named no particular one.

        `is_leased` promises that each batch is left unchanged until its transfer's `wait`.
        """
        return self

    def outside_modes(self, convert: Callable[[], T]) -> T:
        """Calls it without the caller's passing modes, as its batches may be for later steps."""
        return convert()

    def on_host(self, value: Any) -> Any:
        array = numbers_in(value) if framework_of(value) else None
        return value if array is None else array

    def on_device(self, value: Any, where: object, has_rows: bool) -> Any:
        """Moves `value` to the device. `has_rows` says whether its first axis is the batch axis."""
        return self.on_host(value)

    def begin(self, convert: Callable[[], Any]) -> Transfer:
        """Starts a batch's transfer. `convert` calls `on_device` for each of its fields."""
        batch = convert()
        return Transfer(lambda: batch)
