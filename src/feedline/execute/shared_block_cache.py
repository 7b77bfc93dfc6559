"""Values that one worker process builds and the others map. Each is kept while it is in use."""

import collections
import contextlib
import errno
import os
import pickle
import struct
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from feedline import _native
from feedline.common.tensors import Array
from feedline.execute.buffers import ALIGNMENT

T = TypeVar("T")
_SLOT_BYTES = 2**34  # The file is sparse, so unused space costs nothing.
_HEAD = struct.Struct("<QQ")
# The system's locks belong to the process, so its threads' uses of each slot are counted here.
_USERS: collections.Counter[tuple[int, int]] = collections.Counter()
_USERS_LOCK = threading.RLock()


class SharedBlockCache:
    """Numbered slots in a file that workers share. Without a `descriptor`, nothing is shared.

    Each slot has two locks, which the system frees when their holder dies: one for making the
    value, and a shared one for using it. The last user empties the slot. The descriptor
    must never be duplicated: closing any copy would free all of this process's locks.
    """

    def __init__(self, slots: int, descriptor: int | None = None, first: int = 0) -> None:
        self.slots = slots
        self._descriptor, self._first = descriptor, first
        self._held: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()

    def __reduce__(self) -> Any:
        return SharedBlockCache, (self.slots,)

    @property
    def is_shared(self) -> bool:
        return self._descriptor is not None

    def get(self, slot: int, make: Callable[[], T], wait: bool = True) -> T | None:
        """The slot's value, made if absent. None if a sibling is making it and `wait` is false."""
        import fcntl

        file, start = self._descriptor, (self._first + slot) * _SLOT_BYTES
        assert file is not None
        if (root := self._held.get(slot)) is None:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, start)
            except (BlockingIOError, PermissionError):
                return None
            except OSError as error:
                if error.errno != errno.EDEADLK:
                    raise
                # The system takes all of a process's threads for one, and so sees a deadlock
                # where a thread that reads ahead is merely busy.
                time.sleep(0.02)
                return self.get(slot, make, wait)
            with _USERS_LOCK:
                _USERS[file, start] += 1
            try:
                fcntl.lockf(file, fcntl.LOCK_SH, 1, start + 1)
                if not _head(file, start)[0]:
                    _write(file, start, make())
                size = sum(_head(file, start))
                # The base is a memoryview, or else views would not keep `root` alive.
                root = np.frombuffer(_native.map_file(file, start, size, True).data, np.uint8)
                weakref.finalize(root, _release, file, start).atexit = False
                self._held[slot] = root
            except BaseException:
                _release(file, start)
                raise
            finally:
                fcntl.lockf(file, fcntl.LOCK_UN, 1, start)
        pickled, spans = pickle.loads(root[_head(file, start)[0] :].data)
        value: T = pickle.loads(pickled, buffers=[root[a:b] for a, b in spans])
        return value


def _head(file: int, start: int) -> tuple[int, int]:
    """The offset and length of the slot's pickle. Both are zero if the slot is empty."""
    return _HEAD.unpack(os.pread(file, _HEAD.size, start).ljust(_HEAD.size, b"\0"))


def _write(file: int, start: int, value: Any) -> None:
    def put(data: memoryview, offset: int) -> int:
        while data:
            written = os.pwrite(file, data, start + offset)
            data, offset = data[written:], offset + written
        return offset

    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
    spans, end = [], _HEAD.size
    for buffer in buffers:
        offset = end + -end % ALIGNMENT
        end = put(buffer.raw(), offset)
        spans.append((offset, end))
    index = pickle.dumps((pickled, spans))
    put(memoryview(index), end)
    put(memoryview(_HEAD.pack(end, len(index))), 0)  # Last, so a partial slot reads as empty.


def _release(file: int, start: int) -> None:
    """Ends one use of a slot, and empties it if there is no other, here or in a sibling."""
    import fcntl

    with _USERS_LOCK, contextlib.suppress(OSError):
        _USERS[file, start] -= 1
        if _USERS[file, start]:
            return
        fcntl.lockf(file, fcntl.LOCK_UN, 1, start + 1)
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, start + 1)
        try:
            _native.punch_hole(file, start, _SLOT_BYTES)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN, 1, start + 1)
