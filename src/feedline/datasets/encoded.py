"""Values that no flat array holds, as bytes in a cache file. A stored format.

It is pickle with plain containers only: no class or function is ever written or loaded.
"""

import io
import pickle
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, samples_of
from feedline.common.tensors import from_tensor, is_plain, is_tensor, to_tensor
from feedline.datasets.source import Source
from feedline.plan.task import Rows


class _Writer(pickle.Pickler):
    """Writes arrays as their bytes, and refuses any other class."""

    def persistent_id(self, value: Any) -> Any:
        array = from_tensor(value) if is_tensor(value) else value
        if not isinstance(array, np.ndarray | np.generic) or not is_plain(array.dtype):
            return None
        form = (
            "tensor" if is_tensor(value) else "scalar" if isinstance(value, np.generic) else "array"
        )
        return form, np.lib.format.dtype_to_descr(array.dtype), array.shape, array.tobytes()

    def reducer_override(self, value: Any) -> Any:
        raise TypeError(
            f"a cache file cannot hold a {type(value).__name__}. Turn it into numbers, arrays, "
            "text, bytes, lists, tuples or dicts, or use cache() without a path"
        )


class _Reader(pickle.Unpickler):
    """Reads what `_Writer` wrote, and loads no class."""

    def persistent_load(self, saved: Any) -> Any:
        form, descr, shape, data = saved
        array = np.frombuffer(bytearray(data), np.lib.format.descr_to_dtype(descr)).reshape(shape)
        return to_tensor(array) if form == "tensor" else array[()] if form == "scalar" else array

    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"the cache is damaged: it names {module}.{name}")


def encode(value: Any) -> bytes:
    stream = io.BytesIO()
    _Writer(stream, 5).dump(value)
    return stream.getvalue()


class Encoded(Source):
    """Decodes the values that another source holds as bytes."""

    def __init__(self, stored: Source) -> None:
        super().__init__(len(stored), stored)

    def take(self, rows: Rows) -> Columns:
        return [_Reader(io.BytesIO(data)).load() for data in samples_of(self.inputs[0].take(rows))]

    def describe(self) -> str:
        return "object"
