"""Identifies what a cache is made from: the nodes with their arguments, and the files they read.

The user's code has no identity. It may open any file, and its source on disk need not be the code
that is running.
"""

import collections
import enum
import functools
import hashlib
import math
import os
import pathlib
import pickle
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.common import checks
from feedline.common.mapped_files import mapping_of
from feedline.common.tensors import from_tensor, is_tensor
from feedline.datasets.indexing import Selected, Sliced
from feedline.datasets.node import InputFile, Node, Transform

_PIECE_VALUES = 2**20
_PLAIN_CLASSES = (bool, bytes, dict, float, int, list, range, str, collections.OrderedDict)
# The decoders of audio and video are left out, as they open any path that a sample holds.
_OWN_PACKAGES = tuple(f"feedline.{name}." for name in ("batch", "datasets", "formats", "vision"))


class Identity:
    """Each part is computed when it is first asked for, since some read all of the data."""

    def __init__(self, root: Node) -> None:
        self._root, self.structure = root, root.describe()

    @functools.cached_property
    def _known(self) -> tuple[str, list[InputFile]] | str:
        """A hash of the arguments, and the files. Or else the name of what has no identity."""
        hashed = hashlib.sha256()
        try:
            _Hasher(types.SimpleNamespace(write=hashed.update)).dump(self._root)
        except _Unknown as error:
            return str(error)
        except (RecursionError, ValueError):
            return "a value that contains itself"
        try:
            files = [file for node in self._root.walk() for file in node.input_files() or ()]
        except (LookupError, OSError, TypeError, ValueError):  # The build reports bad rows.
            return "a file that the rows name"
        return hashed.hexdigest(), files

    @property
    def unknown(self) -> str | None:
        """Names a function or object that cannot be identified, if the rows depend on one."""
        return self._known if isinstance(self._known, str) else None

    @property
    def _files(self) -> list[InputFile]:
        return [] if isinstance(self._known, str) else self._known[1]

    @functools.cached_property
    def recipe(self) -> str:
        """Covers all but the files' bytes. Folders named `key=value` may be columns."""
        places = [(file.size, *_partitions(file.path)) for file in self._files]
        return _digest([self._known[0], places])

    @functools.cached_property
    def stamp(self) -> str:
        """While it is the same, so are the files' bytes."""
        return _digest([(file.path, file.size, file.version) for file in self._files])

    @functools.cached_property
    def checksum(self) -> str | None:
        """Of the files' bytes. None where reading them all could take longer than the build."""
        is_partial = any(isinstance(node, Selected | Sliced) for node in self._root.walk())
        if is_partial or not all(file.on_disk for file in self._files):
            return None
        try:
            return checksum_of(self._files)
        except OSError:
            return None

    def quick_record(self) -> dict[str, Any]:
        return {} if self.unknown else {"recipe": self.recipe, "stamp": self.stamp}

    def record(self) -> dict[str, Any]:
        """What a stored file keeps, for a later comparison."""
        return {} if self.unknown else {**self.quick_record(), "checksum": self.checksum}

    def matches(self, record: Mapping[str, Any]) -> bool | None:
        """Whether rows with that record were made from the same. None if it does not show."""
        if self.unknown or record.get("recipe") != self.recipe:
            return None
        if record["stamp"] == self.stamp:
            return True
        return record["checksum"] == self.checksum if record["checksum"] and self.checksum else None

    def sources(self) -> Iterator[str | None]:
        """The local files that the rows come from, and None for any other source."""
        leaves = (node for node in self._root.walk() if not node.inputs)
        if any(leaf.input_files() is None for leaf in leaves) or self.unknown:
            yield None
        else:
            yield from (file.on_disk for file in self._files)


def checksum_of(files: Iterable[InputFile]) -> str:
    """Cache files hold it, so it must not change."""
    total = 0
    for file in files:
        for piece in file.chunks():
            total = zlib.crc32(piece, total)
    return f"{total:08x}"


def _partitions(path: str) -> list[str]:
    return [name for name in os.path.dirname(path).replace(os.sep, "/").split("/") if "=" in name]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def array_digest(array: Any) -> str:
    """Of every value in an array, or in anything that is sliced like one."""
    hashed = hashlib.sha256(f"{array.dtype.descr} {array.shape}".encode())
    rows = max(1, _PIECE_VALUES // max(math.prod(array.shape[1:]), 1))
    for start in range(0, len(array), rows):
        hashed.update(array[start : start + rows].tobytes())
    return hashed.hexdigest()


class _Unknown(Exception):
    """Its text names the object that has no identity."""


class _Hasher(pickle.Pickler):
    """Writes plain values and Feedline's own objects. What it writes is hashed, never loaded."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # Without a memo, equal values give equal bytes.

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        return tuple, ([type(value).__name__, _plainer(value)],)


def _plainer(value: Any) -> Any:
    """What decides the effect of a value that is not of a built-in type."""
    kind = type(value)
    if isinstance(value, Node | Transform):
        return value.arguments()
    if mapping := mapping_of(value):  # Such as another cache. Its file's version is a stamp.
        place = value.ctypes.data - mapping.address, value.shape, value.strides, value.dtype
        return mapping.version, place
    if kind in (np.ndarray, np.memmap) or isinstance(value, np.generic):
        array = np.atleast_1d(value)
        return value.shape, array.tolist() if array.dtype.hasobject else array_digest(array)
    if is_tensor(value) and (view := from_tensor(value)) is not None:
        return view
    if isinstance(value, np.dtype | range | slice | complex | enum.Enum | pathlib.PurePath):
        return repr(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return value._fields, tuple(value)
    if kind is collections.OrderedDict:
        return dict(value)
    if kind is type and (value in _PLAIN_CLASSES or issubclass(value, tuple | np.generic)):
        return value.__name__
    if kind.__module__.startswith(_OWN_PACKAGES):
        return value.__getstate__()
    raise _Unknown(checks.name_of(value))
