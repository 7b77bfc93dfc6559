"""Identifies what a cache is made from: the nodes with their arguments, and the files they read.

The user's code has no identity. It may open any file, and its source on disk need not be the code
that is running.
"""

import collections
import enum
import functools
import hashlib
import pathlib
import pickle
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.compare import array_digest
from feedline.common import checks
from feedline.common.mapped_files import mapping_of
from feedline.common.tensors import from_tensor, is_tensor
from feedline.datasets.node import InputFile, Node, Transform

_PLAIN_CLASSES = (bool, bytes, dict, float, int, list, range, str, collections.OrderedDict)
# The decoders of audio and video are left out, as they open any path that a sample holds.
_OWN_PACKAGES = tuple(f"feedline.{name}." for name in ("batch", "datasets", "formats", "vision"))


class Identity:
    """It is computed when it is first asked for, since that reads all data in memory."""

    def __init__(self, root: Node) -> None:
        self._root, self._files = root, list[InputFile]()
        self.unknown = ""
        """Once `fingerprint` has proved to be None, this names what has no identity."""

    @functools.cached_property
    def fingerprint(self) -> str | None:
        """A hash of the nodes' arguments, and of their files' paths, sizes and versions.

        Equal fingerprints mean equal rows. Others may mean equal rows too, as when files are moved.
        """
        hashed = hashlib.sha256()
        try:
            _Hasher(types.SimpleNamespace(write=hashed.update)).dump(self._root)
            self._files = [file for node in self._root.walk() for file in node.input_files() or ()]
        except _Unknown as error:
            self.unknown = str(error)
        except (LookupError, OSError, RecursionError, TypeError, ValueError):
            self.unknown = "a value in the rows"  # If that row is bad, the build reports it.
        if self.unknown:
            return None
        for file in self._files:
            hashed.update(ascii((file.path, file.size, file.version)).encode())
        return hashed.hexdigest()[:32]

    def sources(self) -> Iterator[str | None]:
        """The local files that the rows come from, and None for any other source."""
        leaves = (node for node in self._root.walk() if not node.inputs)
        if any(leaf.input_files() is None for leaf in leaves) or not self.fingerprint:
            yield None
        else:
            yield from (file.on_disk for file in self._files)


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
