"""Messages between a loader and its worker processes."""

import collections
import ctypes
import io
import os
import pickle
import select
import socket
import struct
import sys
import tempfile
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from feedline.common.tensors import Array, is_plain, is_tensor

_HEADER = struct.Struct("<Q")
_POLL_SECONDS = 0.5
_LIBC = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None
_CLOSE_ON_EXEC = 1
_ROOM_FOR_FILES = 64


OPEN_HANDLES: set[object] = set()
"""Those of running pools. As part of a dropped cycle, they would be finalised before their pool."""


def anonymous_file() -> io.FileIO:
    """Shared memory with no name to outlive the job, and no limit from the size of /dev/shm."""
    # The C library is asked, since conda's builds of Python have no os.memfd_create.
    if _LIBC is None or not hasattr(_LIBC, "memfd_create"):
        return tempfile.TemporaryFile(buffering=0)
    if (descriptor := _LIBC.memfd_create(b"feedline", _CLOSE_ON_EXEC)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return io.FileIO(descriptor, "r+")


class Channel:
    """Whole messages over a socket. Every wait ends in EOFError once the peer is dead.

    The end of the stream alone would not tell: a forked child may hold the peer's socket open.
    """

    def __init__(self, connection: socket.socket, is_peer_alive: Callable[[], bool]) -> None:
        self._socket, self._is_peer_alive = connection, is_peer_alive
        self._unsent: collections.deque[tuple[memoryview, Sequence[int]]] = collections.deque()
        self.files: collections.deque[int] = collections.deque()
        """The descriptors that came with messages, in order."""
        self._header, self._body = bytearray(_HEADER.size), bytearray()
        self._unread = memoryview(self._header)
        """The part of the next message's header, or of its body, that has yet to arrive."""
        connection.settimeout(_POLL_SECONDS)

    def send(self, message: object) -> None:
        self.post(message)
        while self._unsent:
            self._flush()

    def post(self, message: object, files: Sequence[int] = ()) -> None:
        """Sends for as long as the peer reads. If it stops, `is_readable` sends the rest later."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent.append((memoryview(_HEADER.pack(len(data)) + data), files))
        if len(self._unsent) == 1:
            self._flush()

    def receive(self) -> Any:
        while self._unread:
            self._read()
        body, self._body, self._unread = self._body, bytearray(), memoryview(self._header)
        return pickle.loads(body)

    def is_readable(self, seconds: float = 0) -> bool:
        """Whether `receive` would return or raise without waiting for the peer."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        events = sum(event for _, event in poll.poll(1000 * seconds if self._unread else 0))
        try:
            if events == select.POLLOUT:
                self._flush()
            elif events:
                self._read()
        except EOFError:
            return True
        return not (self._unread and self._is_peer_alive())

    def close(self) -> None:
        self._socket.close()

    def _flush(self) -> None:
        while self._unsent and (moved := self._move(self._send, *self._unsent[0])):
            if rest := self._unsent.popleft()[0][moved:]:
                self._unsent.appendleft((rest, ()))

    def _send(self, data: memoryview, files: Sequence[int]) -> int:
        return socket.send_fds(self._socket, [data], files) if files else self._socket.send(data)

    def _receive(self, data: memoryview) -> int:
        size, extras, _, _ = self._socket.recvmsg_into([data], _ROOM_FOR_FILES)
        for _, _, files in extras:
            self.files += memoryview(files).cast("i")
        return size

    def _read(self) -> None:
        """Reads until a message is whole, or the peer pauses."""
        while self._unread and (moved := self._move(self._receive, self._unread)):
            self._unread = self._unread[moved:]
            if not (self._unread or self._body):
                self._body = bytearray(*_HEADER.unpack(self._header))
                self._unread = memoryview(self._body)

    def _move(self, move: Callable[..., int], *arguments: Any) -> int:
        """The bytes sent or received: 0 if the peer is alive but took no part for a while."""
        try:
            if moved := move(*arguments):
                return moved
        except TimeoutError:
            if self._is_peer_alive():
                return 0
        except ConnectionError:
            pass
        raise EOFError


def outside(kind: str, *arguments: Any) -> Any:
    """Stands in a pickle for something that travels beside it. `Reader` supplies the real one."""
    raise pickle.UnpicklingError(f"this {kind} can only be read by the process it was sent to")


class Reader(pickle.Unpickler):
    """Loads a pickle, with a supplier for each kind of value that travelled beside it."""

    def __init__(self, data: Any, **suppliers: Callable[..., Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._suppliers = suppliers

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, outside.__name__):
            suppliers = self._suppliers  # not self: the memo would make a cycle that delays leases
            return lambda kind, *arguments: suppliers[kind](*arguments)
        return super().find_class(module, name)


def brief_dtype(dtype: np.dtype[Any]) -> Any:
    return dtype.char if dtype.isbuiltin == 1 else dtype


def reduce_array(array: Array) -> Any:
    """Pickles an array several times faster than NumPy does. It is writable once loaded."""
    return _rebuild_array, (array.shape, brief_dtype(array.dtype), bytearray(array.tobytes()))


def _rebuild_array(shape: tuple[int, ...], dtype: Any, data: bytearray) -> Array:
    return np.ndarray(shape, dtype, data)


def is_named(obj: Any) -> bool:
    """Whether it is a class or a function that Feedline's modules define, and so goes by name.

    Each message holds several, and cloudpickle takes long to find that out.
    """
    is_code = type(obj) in (type, types.FunctionType) and str(obj.__module__).startswith(
        "feedline."
    )
    return is_code and vars(sys.modules[obj.__module__]).get(obj.__qualname__) is obj


class TaskPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends classes by number. One that workers have not seen yet is appended to `classes`."""

    def __init__(self, classes: list[type]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self._classes = classes

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and is_plain(obj.dtype):
            return reduce_array(obj)
        if is_tensor(obj):
            return reduce_tensor(obj)
        if is_named(obj):
            return NotImplemented
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or not isinstance(obj, type):
            return reduced
        if obj not in self._classes:
            cloudpickle.dumps(obj)  # If it cannot be sent, this is the task to fail.
            self._classes.append(obj)
        return outside, ("type", self._classes.index(obj))


def reduce_tensor(tensor: Any) -> Any:
    """A plain CPU tensor as an array, which can be shared; pickle would copy its whole storage."""
    import torch

    if type(tensor) is not torch.Tensor or tensor.requires_grad or vars(tensor):
        return NotImplemented
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized:
        return NotImplemented
    if tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return NotImplemented
    bits = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), tensor.dtype)
    try:
        return _rebuild_tensor, (tensor.view(bits).numpy(), tensor.dtype)
    except TypeError:
        return NotImplemented


def _rebuild_tensor(array: Any, dtype: Any) -> Any:
    import torch

    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor if tensor.dtype == dtype else tensor.view(dtype)
