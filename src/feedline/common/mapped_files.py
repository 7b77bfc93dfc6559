"""Files mapped as arrays, which hold no descriptor and can tell when the file has changed."""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.common.errors import unskippable
from feedline.common.tensors import Array

MOST_MAPPED = 60_000
"""Linux allows a process 65,530 mappings, unless it is set otherwise."""


def changed(path: str) -> RuntimeError:
    message = f"{path} has changed since it was opened. Build the dataset again"
    return unskippable(RuntimeError(message))


class Version(NamedTuple):
    """A file as it was when it was opened."""

    path: str
    inode: int
    size: int
    modified: int
    may_be_replaced: bool = False
    """Whether another file may take its name. The mapping then keeps the old one."""

    @classmethod
    def of(cls, path: str, status: os.stat_result, may_be_replaced: bool = False) -> "Version":
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns, may_be_replaced)

    def is_still_there(self) -> bool:
        """False if the file was deleted, which leaves a mapping whole. Raises if it has changed."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return False
        if self.may_be_replaced and status.st_ino != self.inode:
            return False
        self.require(status)
        return True

    def require(self, status: os.stat_result) -> None:
        if (status.st_ino, status.st_size, status.st_mtime_ns) != self[1:4]:
            raise changed(self.path)


class Mapping:
    """The base of every view of one mapped file."""

    def __init__(self, memory: Array, version: Version) -> None:
        self.version, self.address, self._memory = version, memory.ctypes.data, memory
        self.__array_interface__ = {**memory.__array_interface__, "data": (self.address, True)}


def map_file(version: Version) -> Array:
    """The file's bytes, read-only, provided that it is still that version."""
    with open(version.path, "rb") as file:
        version.require(os.fstat(file.fileno()))
        if not version.size:
            return np.empty(0, np.uint8)
        if hasattr(_native, "map_file"):
            memory = _native.map_file(file.fileno(), 0, version.size, False)
        else:
            memory = np.memmap(file, np.uint8, "r")
    return np.asarray(Mapping(memory, version))


def mapping_of(array: Any) -> Mapping | None:
    while type(array) is np.ndarray:
        array = array.base
    return array if type(array) is Mapping else None


def require_unchanged(arrays: Iterable[Any]) -> None:
    """Checks each file that these arrays lie in, once. Other values are ignored."""
    for mapping in set(map(mapping_of, arrays)):
        if mapping:
            mapping.version.is_still_there()
