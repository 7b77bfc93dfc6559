"""A job as worker processes receive it: a pickle, with its large arrays laid out to be mapped."""

import mmap
import os
import pickle
import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from feedline import _native
from feedline.common.mapped_files import Version, map_file, mapping_of
from feedline.common.tensors import Array
from feedline.execute.buffers import ALIGNMENT
from feedline.execute.process.pickling import JobPickler, unpickle_job
from feedline.execute.shared_block_cache import SharedBlockCache

_WRITE_BYTES = 32 * 2**20


class _View(NamedTuple):
    """Where a worker finds one array in a mapped file, and the array's layout."""

    path: str | Version | None
    """The file that the array is mapped from, or None for the snapshot's own."""
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writable: bool


class Snapshot:
    """A pickled job and its arrays. Creating it is quick; `write` copies, on any thread."""

    def __init__(self, pickler: JobPickler) -> None:
        self._pieces: list[tuple[int, Array]] = []
        self.size = 0
        views = self._lay_out(pickler.arrays)
        index = pickle.dumps(
            (views, pickler.file.getvalue(), pickler.settings), pickle.HIGHEST_PROTOCOL
        )
        self.index_offset = self._append(np.frombuffer(index, np.uint8))

    def write(self, descriptor: int, stop: threading.Event) -> None:
        while self._pieces and not stop.is_set():
            offset, piece = self._pieces.pop()
            rows = max(1, _WRITE_BYTES * len(piece) // piece.nbytes)
            for start in range(0, len(piece), rows):
                rest = np.ascontiguousarray(piece[start : start + rows]).reshape(-1).view(np.uint8)
                while rest.size and not stop.is_set():
                    written = os.pwrite(descriptor, rest.data, offset)
                    rest, offset = rest[written:], offset + written

    def _append(self, piece: Array, misalignment: int = 0) -> int:
        offset = self.size + -self.size % ALIGNMENT + misalignment
        self._pieces.append((offset, piece))
        self.size = offset + piece.nbytes
        return offset

    def _lay_out(self, arrays: list[Array]) -> list[_View]:
        """Arrays that overlap in memory, such as slices of one, share one copy."""
        views: dict[int, _View] = {}
        spans = []
        files = _MappedFiles()
        for index, array in enumerate(arrays):
            view = _View(None, 0, array.shape, array.strides, array.dtype, array.flags.writeable)
            if found := files.find(array):
                views[index] = view._replace(path=found[0], offset=found[1])
            else:
                spans.append((*byte_bounds(array), index, view))
        spans.sort(key=lambda span: span[:3])

        first = 0
        while first < len(spans):
            low, high, last = spans[first][0], spans[first][1], first + 1
            while last < len(spans) and spans[last][0] < high:
                high, last = max(high, spans[last][1]), last + 1
            group = [(index, arrays[index], view) for _, _, index, view in spans[first:last]]
            if sum(array.nbytes for _, array, _ in group) < high - low:
                for index, array, view in group:  # sparse views: their gaps are left out
                    strides = np.ndarray(view.shape, view.dtype, strides=None).strides
                    views[index] = view._replace(offset=self._append(array), strides=strides)
            else:
                memory = np.asarray(_Memory(low, high, [array for _, array, _ in group]))
                shift = self._append(memory, low % ALIGNMENT) - low
                for index, array, view in group:
                    views[index] = view._replace(offset=array.ctypes.data + shift)
            first = last
        return [views[index] for index in range(len(arrays))]


class _Memory:
    """Exposes a range of addresses as bytes, and keeps alive the arrays that own the memory."""

    def __init__(self, low: int, high: int, owners: list[Array]) -> None:
        self._owners = owners
        self.__array_interface__ = {
            "data": (low, True),
            "shape": (high - low,),
            "typestr": "|u1",
            "version": 3,
        }


class _MappedFiles:
    """Finds the file behind a memmap, unless it has been changed privately, moved or replaced."""

    def __init__(self) -> None:
        self._paths: dict[int, str] | None = None

    def find(self, array: Array) -> tuple[str | Version, int] | None:
        if mapping := mapping_of(array):
            version = mapping.version
            return (
                (version, array.ctypes.data - mapping.address) if version.is_still_there() else None
            )
        root: Any = array
        while root is not None and not isinstance(getattr(root, "base", None), mmap.mmap):
            root = getattr(root, "base", None)
        if not isinstance(root, np.memmap) or root.filename is None or root.mode == "c":
            return None
        path, address = os.path.realpath(root.filename), root.ctypes.data
        if os.path.exists("/proc/self/maps") and self._path_at(address) != path:
            return None
        # Only the root's offset is right: NumPy copies it unchanged into slices.
        return path, root.offset + array.ctypes.data - address

    def _path_at(self, address: int) -> str | None:
        if self._paths is None:
            with open("/proc/self/maps", errors="surrogateescape") as maps:
                lines = [line.rstrip("\n").split(maxsplit=5) for line in maps]
            self._paths = {int(line[0].split("-")[0], 16): line[-1] for line in lines}
        return self._paths[max(start for start in self._paths if start <= address)]


def _map_whole(descriptor: int) -> Array:
    # The mapping is private, so a dataset that writes to its arrays changes only its own copy.
    return _native.map_file(descriptor, 0, os.fstat(descriptor).st_size, False)


def restore(
    descriptor: int, index_offset: int, block_file: int, first_slot: int
) -> tuple[Any, list[type]]:
    """Loads a snapshot in a worker. Returns the job, and the classes that were sent by value."""
    memory: dict[str | Version | None, Array] = {None: _map_whole(descriptor)}
    # Faulting the pages in now is quicker, and keeps that cost out of the tuner's trial.
    memory[None][:: mmap.PAGESIZE].max()
    views, pickled, settings = pickle.loads(memory[None][index_offset:].data)

    def mapped(index: int) -> Array:
        view: _View = views[index]
        if isinstance(view.path, Version) and view.path not in memory:
            memory[view.path] = map_file(view.path)
        elif isinstance(view.path, str) and view.path not in memory:
            with open(view.path, "rb") as file:
                memory[view.path] = _map_whole(file.fileno())
        array: Array = np.ndarray(
            view.shape, view.dtype, memory[view.path], view.offset, view.strides
        )
        array.flags.writeable = view.writable
        return array

    return unpickle_job(
        pickled,
        settings,
        array=mapped,
        shared_blocks=lambda slots, first: SharedBlockCache(slots, block_file, first_slot + first),
    )
