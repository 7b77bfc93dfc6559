"""Divides rows into blocks, and caches the blocks that a process has decoded."""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.common.tensors import Ids, heap
from feedline.execute.buffers import Pool, Slab
from feedline.execute.machine import usable_cpus
from feedline.execute.prefetch import Prefetch
from feedline.execute.protocol import WorkerContext
from feedline.execute.shared_block_cache import SharedBlockCache
from feedline.execute.threads import Threads
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import Table, by_rows
from feedline.io.concurrency import concurrently
from feedline.plan.blocks import MOST_LANES

# Changing any of the next four values changes the shuffle order.
_WHOLE_BYTES = 512 * 2**20
_WINDOW_BYTES = 256 * 2**20
_LEAST_BLOCK_BYTES = 2**16
_LEAST_BLOCKS = 2
_REMOTE_BLOCKS_AT_ONCE = 8


def plan_blocks(reader: Reader, window: int | None) -> tuple[Ids, int]:
    """Where each block begins, and how many to mix at a time: all, if the data is small."""
    rows, size = len(reader), max(reader.nbytes, 1)
    least = _LEAST_BLOCKS if window is None else 1
    if window is None:
        window = rows if size <= _WHOLE_BYTES else rows * _WINDOW_BYTES // size
    wanted = max(min(window, rows) // MOST_LANES, 1)
    if reader.cuts is None:
        wanted = max(wanted, min(rows * _LEAST_BLOCK_BYTES // size, window))
        firsts = np.arange(0, rows, wanted, dtype=np.int64)
    else:  # Small parts are joined, since every open block costs a little for every batch.
        starts = reader.cuts[reader.cuts < rows]
        firsts = starts[np.diff(starts // (wanted if reader.joins_parts else 1), prepend=-1) > 0]
    return np.append(firsts, rows), max(least, window * len(firsts) // max(rows, 1))


class Window:
    """An LRU cache of decoded blocks. Threads and sibling processes share each block's decoding."""

    def __init__(
        self,
        reader: Reader,
        firsts: Ids,
        capacity: int,
        shared_blocks: SharedBlockCache | None = None,
    ):
        self._reader, self._firsts, self.capacity = reader, firsts, capacity
        self._shared = shared_blocks or SharedBlockCache(len(firsts))
        self._ahead: Prefetch | None = None
        self.clear()

    def __reduce__(self) -> Any:
        return Window, (self._reader, self._firsts, self.capacity, self._shared)

    def clear(self) -> None:
        self._lock, self._process = threading.Lock(), os.getpid()
        self.stop_reading_ahead()
        self._kept: collections.OrderedDict[int, Table] = collections.OrderedDict()
        self._decoding: dict[int, threading.Lock] = {}
        self._announced: set[int] = set()
        """Blocks to read ahead that no thread has decoded since."""
        # Worker processes that share the blocks use the cores already.
        cores = 1 if self._shared.is_shared else usable_cpus()
        self._width = _REMOTE_BLOCKS_AT_ONCE if self._reader.files[0].remote else cores
        """How many blocks are decoded at once."""
        # A block reuses the pages of one that has gone. `capacity` bounds how many there are.
        self._memory = Pool(lambda size: Slab(0, heap(size).data))

    def tables(self, numbers: Sequence[int]) -> list[Table]:
        if self._process != os.getpid():  # A fork may have come while a thread held a lock.
            self.clear()
        with self._lock:
            found = {number: self._touched(number) for number in numbers}
            free = [n for n in numbers if not (found[n] or self._is_decoding(n))]
        # First decode the blocks that no one else is decoding, then wait for the rest.
        get, width = functools.partial(self._get, wait=False), min(self._width, len(free))
        if free:
            found.update(zip(free, concurrently(get, free, width, len(free)), strict=True))
        tables = [table or self._get(number, wait=True) for number, table in found.items()]
        return [table for table in tables if table]

    def read_ahead(self, numbers: Sequence[int]) -> None:
        """Decodes these blocks on other threads, in this order."""
        if self._process != os.getpid():
            self.clear()
        with self._lock:
            # More would push out the blocks that are in use.
            missing = [n for n in numbers[: self.capacity - 1] if not self._touched(n)]
            self._announced.update(missing)
            if missing and self._ahead is None:
                self._ahead = Prefetch(Threads(weakref.ref(self), self._width, None))
                self._stop = weakref.finalize(self, self._ahead.close)
            if (queue := self._ahead) is not None:
                while queue.peek():
                    queue.take()  # An error is met again by the step that needs the block.
                asked = {queue[n].items[0] for n in range(len(queue))}
                for number in [n for n in missing if n not in asked][: self.capacity - len(asked)]:
                    queue.ask(_decode_ahead, number)

    def stop_reading_ahead(self) -> None:
        if self._process != os.getpid():
            self.clear()
        with self._lock:  # A worker's thread may still be asking for more.
            ahead, self._ahead = self._ahead, None
        if ahead is not None:
            self._stop()

    def _touched(self, number: int) -> Table | None:
        if number in self._kept:
            self._kept.move_to_end(number)
        return self._kept.get(number)

    def _is_decoding(self, number: int) -> bool:
        return number in self._decoding and self._decoding[number].locked()

    def _get(self, number: int, wait: bool) -> Table | None:
        with self._lock:
            lock = self._decoding.setdefault(number, threading.Lock())
        if lock.locked() and not wait:
            return None
        with lock:
            with self._lock:
                if table := self._touched(number):
                    return table
                while len(self._kept) >= self.capacity:
                    self._decoding.pop(self._kept.popitem(last=False)[0], None)
            if table := self._decode(number, wait):
                with self._lock:
                    self._kept[number] = table
                    self._announced.discard(number)
            return table

    def _decode(self, number: int, wait: bool) -> Table | None:
        def read() -> Table:
            first, stop = self._firsts[number : number + 2]
            return self._reader.read(np.arange(first, stop, dtype=np.int64))

        # Shared blocks skip `by_rows`, as pickling would separate the packed columns again.
        if self._shared.is_shared:
            return self._shared.get(number, read, wait)
        return by_rows(read(), self._memory.alloc)


def _decode_ahead(context: WorkerContext, number: int) -> None:
    # A thread that lags would bring back spent blocks, and push out those in use.
    if (window := context.job()) and number in window._announced:
        window._get(number, wait=False)
