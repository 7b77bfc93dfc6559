"""Pickles a job for worker processes, where cloudpickle alone would fail or go wrong."""

import functools
import io
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np

from feedline.common.mapped_files import mapping_of, require_unchanged
from feedline.common.tensors import Array, is_plain, is_tensor
from feedline.execute.kept_generators import global_generators
from feedline.execute.process import wire
from feedline.execute.process.lazy_handles import LazyHandles
from feedline.execute.process.settings import Settings
from feedline.execute.reach import Part, examine
from feedline.execute.shared_block_cache import SharedBlockCache

_SHARED_FROM = 4096
_RUN_BYTES, _MOST_RUNS = 2**20, 1025
_CACHED_FUNCTION = type(functools.cache(id))


class JobPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that collects large arrays separately, and lists the classes it sends by value."""

    settings: Settings

    def __init__(self, lazy_handles: LazyHandles | None) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.arrays: list[Array] = []
        self.classes: list[type] = []
        self._lazy_handles = lazy_handles
        self.slots = 0
        """How many slots its caches of decoded blocks take."""
        self._globals = {id(each): number for number, each in enumerate(global_generators())}
        self._is_optional = False

    def optional(self, value: object) -> bytes | None:
        """A pickle of its own for a value that workers can do without. None if there is none."""
        arrays, classes, self._is_optional = len(self.arrays), len(self.classes), True
        try:
            self.dump(value)
            return self.file.getvalue()
        except Exception:
            del self.arrays[arrays:], self.classes[classes:]
            return None
        finally:
            self._is_optional = False
            self.file.truncate(self.file.seek(0))
            self.clear_memo()

    def fails(self, part: object) -> bool:
        if isinstance(part, str | bytes | int | float | None):
            return False
        try:
            JobPickler(None).dump(part)
        except Exception:
            return True
        return False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray or kind is np.memmap:
            # Workers map our own files however small they are, so that they notice a change.
            is_shared = obj.nbytes >= _SHARED_FROM or (obj.ndim and obj.size and mapping_of(obj))
            if is_shared and is_plain(obj.dtype):
                self.arrays.append(obj)
                return wire.outside, ("array", len(self.arrays) - 1)
            return NotImplemented
        if is_tensor(obj):
            if self._is_optional and not obj.is_cpu:
                raise TypeError("each worker would take memory on the device")
            return wire.reduce_tensor(obj)
        if id(obj) in self._globals:  # as in `self.draw = random.random`
            return _global_generator, (self._globals[id(obj)],)
        if kind is SharedBlockCache and sys.platform == "linux":
            self.slots += obj.slots
            return wire.outside, ("shared_blocks", obj.slots, self.slots - obj.slots)
        if kind is io.TextIOWrapper and obj not in (sys.stdout, sys.stderr):
            # cloudpickle would send its text, in which the file's byte offsets are wrong.
            raise TypeError("cannot pickle an open text file")
        if kind is _CACHED_FUNCTION and obj.__module__ == "__main__":
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if kind is functools.cached_property:
            return kind, (obj.func,), {"attrname": obj.attrname}
        if getattr(kind, "_left_out_of_workers", False) is True:
            return type(None), ()
        reduced = super().reducer_override(obj)
        if isinstance(obj, type):
            if reduced is not NotImplemented:
                self.classes.append(obj)
            return reduced
        return self._instance(obj) if reduced is NotImplemented else reduced

    def _instance(self, obj: Any) -> Any:
        state = self._lazy_handles and self._lazy_handles.without_handles(obj, self.fails)
        kind: Any = type(obj)
        # A wrapper's __getattr__ would recurse for ever when pickle looks for __setstate__.
        if state is None and not hasattr(kind, "__getattr__"):
            return NotImplemented
        methods = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"
        if any(getattr(kind, name, None) is not getattr(object, name, None) for name in methods):
            return NotImplemented
        make, arguments, own, *items = obj.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if not isinstance(own, dict):
            return NotImplemented
        return make, arguments, own if state is None else state, *items, _set_attributes


def pickle_job(
    job: object, lazy_handles: LazyHandles | None, parts: Iterable[Part] = ()
) -> JobPickler:
    """Writes two pickles to one file: the job, then the classes that it sends by value.

    Its `settings` hold the variables of modules and classes that the `parts` reach.
    """
    pickler = JobPickler(lazy_handles)
    pickler.settings = Settings.here(parts, pickler.optional)
    try:
        pickler.dump(job)
    except Exception as error:
        raise TypeError(
            f"{_unpicklable(job, pickler.fails)} cannot be sent to worker processes ({error}). "
            "Open handles inside fl.source(factory=...), or use workers=0 or executor='thread'"
        ) from error
    require_unchanged(pickler.arrays)
    # Workers refer to these classes by index, so that batches have the user's own types.
    pickler.dump(classes := list(dict.fromkeys(pickler.classes)))
    pickler.classes = classes
    return pickler


def checksums(value: object) -> list[int]:
    """Those of the value's pickle and of its arrays. An array of over 1 GiB is sampled evenly."""
    (pickler := JobPickler(None)).dump(value)
    sums = [zlib.crc32(pickler.file.getvalue())]
    for array in pickler.arrays:
        if getattr(array, "mode", None) != "r" and not mapping_of(array):
            rows = max(1, _RUN_BYTES * len(array) // array.nbytes)
            starts = range(0, len(array), rows)
            runs = (array[at : at + rows] for at in starts[:: len(starts) // _MOST_RUNS + 1])
            sums += (zlib.crc32(np.ravel(run).view(np.uint8).data) for run in runs)
    return sums


def _unpicklable(job: object, fails: Callable[[Any], bool]) -> str:
    """Names the part at fault, as in `MyData.files['a'] (a lock)`."""
    path, value, seen = "", job, {id(job): job}
    while True:
        below = examine(value, path, sys.maxsize, as_pickled=True)[1]
        found = next((each for each in below if id(each[1]) not in seen and fails(each[1])), None)
        if found is None:
            return f"{path} (a {type(value).__name__})" if path else f"a {type(value).__name__}"
        path, value = found
        seen[id(value)] = value


def unpickle_job(
    data: bytes, settings: Settings, **suppliers: Callable[..., Any]
) -> tuple[Any, list[type]]:
    """In a worker, gives the job and the classes that were sent by value."""
    settings = settings._replace(variables=dict(settings.variables))

    def set_variables() -> None:
        settings.set_variables(lambda value: wire.Reader(value, **suppliers).load(), _if_small)

    class Reader(wire.Reader):
        modules = 0

        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            if len(sys.modules) != self.modules:  # A `__setstate__` may read the variables.
                set_variables()
                self.modules = len(sys.modules)
            return found

    settings.apply()
    reader = Reader(data, **suppliers)
    job, classes = reader.load(), reader.load()
    set_variables()
    return job, classes


def _if_small(value: object) -> bytes | None:
    """The value's pickle, unless it has arrays that workers had better share."""
    data = (pickler := JobPickler(None)).optional(value)
    return None if pickler.arrays else data


def _global_generator(number: int) -> Any:
    if number >= len(global_generators()):
        import torch  # noqa: F401
    return global_generators()[number]


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
