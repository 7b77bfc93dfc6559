"""Reusable memory for batches, since fresh pages cost more than the copy that fills them."""

import collections
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.common.tensors import (
    Alloc,
    Array,
    empty,
    from_tensor,
    heap,
    is_plain,
    is_tensor,
    to_tensor,
)

POOLED_FROM = 32 * 1024
ALIGNMENT = 64


class Slab(NamedTuple):
    """A reusable region of memory that batches are written into."""

    offset: int
    """The slab's offset in the shared-memory file, if it is part of one."""
    memory: memoryview


def over_cap(slabs: int, size: int, workers: int = 1) -> bool:
    """Whether this many slabs, totalling `size` bytes, are more than a pool should hold."""
    # A task takes a slab for each of its columns, so the bounds grow with the workers.
    is_large = size > max(512, 64 * workers) * 2**20
    return slabs > max(1024, 256 * workers) or (slabs > 6 + 2 * workers and is_large)


class _Lease(weakref.ref[Array]):
    """A weak reference to a lent array, which records the slab that the array uses."""

    __slots__ = ("slab",)
    slab: Slab


class Leases:
    """Lends slabs as root arrays. Views and tensors keep a root alive; its death frees the slab."""

    def __init__(self) -> None:
        self._open: dict[int, _Lease] = {}
        self._ended: collections.deque[_Lease] = collections.deque()
        _ALL_LEASES.append(weakref.ref(self, _ALL_LEASES.remove))

    def lend(self, slab: Slab) -> Array:
        # The base is a memoryview: with an array as base, views would not reference the root.
        root = np.frombuffer(slab.memory, np.uint8)
        # The callback must be C code: a Ctrl-C inside a Python callback would be swallowed.
        lease = _Lease(root, self._ended.append)
        lease.slab = slab
        self._open[id(lease)] = lease
        return root

    def returned(self) -> Iterator[Slab]:
        while self._ended:
            try:
                lease = self._ended.popleft()
            except IndexError:  # another thread was quicker
                return
            yield self._open.pop(id(lease)).slab

    def in_use(self) -> list[Slab]:
        return [lease.slab for lease in list(self._open.values()) if lease() is not None]


_ALL_LEASES: list[weakref.ref[Leases]] = []


def slab_at(address: int) -> tuple[int, Array] | None:
    """The start and the memory of the lent slab that holds this address, if one does."""
    for leases in filter(None, [each() for each in _ALL_LEASES.copy()]):
        for slab in leases.in_use():
            memory: Any = slab.memory.obj
            if 0 <= address - (start := _native.address(memory)) < len(memory):
                return start, memory
    return None


def slab_under(root: object) -> Slab | None:
    for reference in weakref.getweakrefs(root):
        if type(reference) is _Lease:
            return reference.slab
    return None


def owned(alloc: Alloc, value: Any) -> Any:
    """An array or tensor that nothing else will write to: a copy, unless it lies in a slab."""
    if is_tensor(value):
        array = from_tensor(value) if value.is_cpu and not value.requires_grad else None
        if array is None or type(value).__name__ != "Tensor":
            return value.clone()
        return to_tensor(owned(alloc, array))
    if type(value) is not np.ndarray or slab_under(value.base):
        return value
    if not (value.flags.c_contiguous and is_plain(value.dtype)):
        return value.copy(order="K")
    copy = empty(alloc, value.shape, value.dtype)
    copy[...] = value
    return copy


class Pool:
    """A slab allocator that never blocks. Sizes are powers of two, so slabs are easy to reuse."""

    def __init__(self, grow: Callable[[int], Slab | None] | None = None) -> None:
        self._grow = grow or PrivateMemory().grow
        self._leases = Leases()
        self._free: dict[int, list[Slab]] = collections.defaultdict(list)

    def alloc(self, size: int) -> Array:
        if size < POOLED_FROM:
            return np.empty(size, np.uint8)
        for each in self._leases.returned():
            self._free[len(each.memory)].append(each)
        rounded = 1 << (size - 1).bit_length()
        try:
            slab: Slab | None = self._free[rounded].pop()
        except IndexError:
            slab = self._grow(rounded)
        return heap(size) if slab is None else self._leases.lend(slab)


class PrivateMemory:
    """Allocates aligned slabs on this process's heap, up to the pool's cap."""

    def __init__(self) -> None:
        self._slabs = self._size = 0
        self.workers = 1
        """How many threads fill the slabs. Each has two tasks in flight."""

    def grow(self, size: int) -> Slab | None:
        if over_cap(self._slabs + 1, self._size + size, self.workers):
            return None
        self._slabs, self._size = self._slabs + 1, self._size + size
        memory = heap(size + mmap.PAGESIZE)  # Whole pages, so that a GPU's driver can pin them.
        start = -memory.ctypes.data % mmap.PAGESIZE
        return Slab(0, memory[start : start + size].data)
