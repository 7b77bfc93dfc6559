"""Pins the slabs that batches are collated into, so that a GPU can copy straight from them."""

import os
import weakref
from collections.abc import Callable

from feedline.execute.buffers import slab_at

_ADDRESSES: set[int] = set()
"""Of the slabs that are registered. That holds for every device."""


class PinnedSlabs:
    """Registers each slab with the driver once, and unregisters it before its memory is freed."""

    def __init__(
        self, register: Callable[[int, int], bool], unregister: Callable[[int], object]
    ) -> None:
        """`register(address, size)` says whether the driver agreed."""
        self._register, self._unregister = register, unregister
        self._is_refused = False

    def hold(self, inside: int) -> bool:
        """Whether the address lies in a pinned slab. The slab is registered if it is new."""
        if (found := slab_at(inside)) is None:
            return False
        address, memory = found
        if address in _ADDRESSES:
            return True
        # A driver that refuses once, such as at its limit of locked memory, is not asked again.
        self._is_refused = self._is_refused or not self._register(address, memory.nbytes)
        if not self._is_refused:
            _ADDRESSES.add(address)
            weakref.finalize(memory, self._release, address, os.getpid()).atexit = False
        return not self._is_refused

    def _release(self, address: int, process: int) -> None:
        if process == os.getpid():  # A forked child cannot use the driver.
            _ADDRESSES.discard(address)
            self._unregister(address)
