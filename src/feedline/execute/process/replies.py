"""Outcomes on their way from a worker process. Large arrays stay where they were written."""

import contextlib
import io
import mmap
import os
import pickle
import sys
import weakref
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from feedline import _native
from feedline.common.tensors import Array, empty, is_plain, is_tensor
from feedline.execute.buffers import POOLED_FROM, Leases, Pool, Slab, slab_under
from feedline.execute.process import wire
from feedline.execute.process.errors import PackedError, pack_error, unpack_error
from feedline.execute.protocol import Outcome

# Limits on one task, however quick it is: a worker's pool grows to hold all its tasks in flight.
_TASK_BYTES, _TASK_SLABS = 2**24, 80
_LARGE_TASKS_EACH = 3  # Two in flight, and one that the loop holds.


class Reply(NamedTuple):
    """A worker's answer to one task."""

    serial: int
    slabs: list[tuple[int, int]]
    """The offset and size of each slab now lent to the loader."""
    results: bytes | tuple[int, int]
    """Their pickle or, if that is large, the offset of its slab and its length."""
    error: PackedError | None
    rest: Outcome
    """The outcome without its results and its error."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves large arrays in their slabs, which it collects in `roots`."""

    def __init__(self, sender: "Sender", roots: dict[int, Array] | None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self._sender = sender
        self._roots = roots

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is np.ndarray and self._roots is not None and is_plain(obj.dtype):
            slab = slab_under(obj.base)
            # Memory lent for an earlier batch may be the user's by now.
            if slab is None or slab.offset in self._sender.lent:
                if obj.nbytes < POOLED_FROM:
                    return wire.reduce_array(obj)
                original, obj = obj, empty(self._sender.pool.alloc, obj.shape, obj.dtype)
                obj[...] = original
                slab = slab_under(obj.base)
                assert slab is not None
            self._roots[slab.offset] = obj.base
            start = _native.address(obj) - _native.address(obj.base)
            layout = obj.shape, wire.brief_dtype(obj.dtype), start, obj.strides
            return wire.outside, ("array", slab.offset, *layout)
        if isinstance(obj, type) and id(obj) in self._sender.class_numbers:
            return wire.outside, ("type", self._sender.class_numbers[id(obj)])
        if is_tensor(obj):
            return wire.reduce_tensor(obj)
        return NotImplemented if wire.is_named(obj) else super().reducer_override(obj)


class Sender:
    """The worker's end. Its pool lies in one growing file, which the loader has open too."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = 0
        self.classes: list[type] = []
        self.class_numbers: dict[int, int] = {}
        self.pool = Pool(self._grow)
        self.lent: dict[int, Array] = {}

    def set_classes(self, classes: list[type]) -> None:
        self.classes = classes
        self.class_numbers = {id(kind): number for number, kind in enumerate(classes)}

    def reclaim(self, offsets: list[int]) -> None:
        for offset in offsets:
            del self.lent[offset]

    def pack(self, serial: int, outcome: Outcome) -> Reply:
        roots: dict[int, Array] = {}
        try:
            data = self._dumps(outcome.results, roots)
        except Exception as error:
            good = 0
            with contextlib.suppress(Exception):
                for good, batch in enumerate(outcome.results):  # noqa: B007
                    self._dumps(batch, {})
            error.add_note("Raised while sending a batch from a worker process")
            return self.pack(
                serial, Outcome(outcome.results[:good], error, outcome.load, notes=outcome.notes)
            )
        batches: bytes | tuple[int, int] = data
        if len(data) >= POOLED_FROM:  # a full socket would stall the worker until the loader reads
            root = self.pool.alloc(len(data))
            root[: len(data)] = np.frombuffer(data, np.uint8)
            slab = slab_under(root)
            assert slab is not None
            roots[slab.offset], batches = root, (slab.offset, len(data))
        self.lent.update(roots)
        packed = None if outcome.error is None else pack_error(outcome.error, self._dumps)
        slabs = [(offset, len(root)) for offset, root in roots.items()]
        load = max(
            outcome.load, sum(size for _, size in slabs) / _TASK_BYTES, len(slabs) / _TASK_SLABS
        )
        outcome.results, outcome.error, outcome.load = [], None, load
        return Reply(serial, slabs, batches, packed, outcome)

    def _dumps(self, value: object, roots: dict[int, Array] | None = None) -> bytes:
        pickler = _Pickler(self, roots)
        pickler.dump(value)
        return pickler.file.getvalue()

    def _grow(self, size: int) -> Slab:
        offset = self._size + -self._size % mmap.ALLOCATIONGRANULARITY
        self._size = offset + size
        os.ftruncate(self._descriptor, self._size)
        return Slab(offset, _native.map_file(self._descriptor, offset, size, True).data)


class Receiver:
    """The loader's end, for one worker."""

    def __init__(self, classes: list[type]) -> None:
        self.file = wire.anonymous_file()
        self._classes = classes
        self._mapped: dict[int, Slab] = {}
        self._leases = Leases()
        self._returned: list[int] = []
        self.slabs_held = self.bytes_held = self._task_bytes = 0
        _RECEIVERS.add(self)

    def unpack(self, reply: Reply, copy_out: bool) -> Outcome:
        roots = {offset: self._lend(offset, size) for offset, size in reply.slabs}
        self._task_bytes = sum(size for _, size in reply.slabs)

        def leased(slab: int, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
            array: Array = np.ndarray(shape, dtype, roots[slab], start, strides)
            return array.copy() if copy_out else array

        def loads(data: Any) -> Any:
            return wire.Reader(data, array=leased, type=self._classes.__getitem__).load()

        data, outcome = reply.results, reply.rest
        outcome.results = loads(data if isinstance(data, bytes) else roots[data[0]][: data[1]])
        outcome.error = reply.error and unpack_error(reply.error, loads)
        return outcome

    def discard(self, reply: Reply) -> None:
        self._returned += [offset for offset, _ in reply.slabs]

    def count_returns(self) -> None:
        for slab in self._leases.returned():
            self._returned.append(slab.offset)
            self.slabs_held -= 1
            self.bytes_held -= len(slab.memory)

    def is_full(self, tasks: int) -> bool:
        """Whether the worker's batches are very large, and these tasks use its share of slabs."""
        self.count_returns()
        size = self._task_bytes
        return size > _TASK_BYTES and tasks + self.bytes_held / size >= _LARGE_TASKS_EACH

    def returns(self) -> list[int]:
        """The slabs that the worker may use again."""
        self.count_returns()
        returned, self._returned = self._returned, []
        return returned

    def close(self) -> None:
        """Once the worker is gone. A kept batch keeps the whole file, so the rest is emptied."""
        kept = sorted(self._leases.in_use(), key=lambda slab: slab.offset)
        if kept and sys.platform == "linux":
            starts = [0, *(slab.offset + len(slab.memory) for slab in kept)]
            ends = [*(slab.offset for slab in kept), os.fstat(self.file.fileno()).st_size]
            for start, end in zip(starts, ends):
                if start < end:
                    _native.punch_hole(self.file.fileno(), start, end - start)
        self._mapped.clear()
        self.file.close()

    def _lend(self, offset: int, size: int) -> Array:
        if (slab := self._mapped.get(offset)) is None:
            memory = _native.map_file(self.file.fileno(), offset, size, True)
            slab = self._mapped[offset] = Slab(offset, memory.data)
        self.slabs_held += 1
        self.bytes_held += size
        root = self._leases.lend(slab)
        _LENT[id(root)] = root
        return root


_RECEIVERS: "weakref.WeakSet[Receiver]" = weakref.WeakSet()
_LENT: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()


def _unshare_batches() -> None:
    """Before a fork: a child that shared a batch's slab would see the next batch written there."""
    roots = []
    with contextlib.suppress(KeyError):  # Iterating would fail if another thread took a batch.
        while True:
            roots.append(_LENT.popitem()[1])
    for receiver in list(_RECEIVERS) if roots else ():
        receiver._mapped.clear()
    for root in roots:
        _native.make_private(root)


os.register_at_fork(before=_unshare_batches)
