"""How a cache file's arrays make up the fields of its samples. A stored format."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.batch.columns import Form, dtype_when_read
from feedline.batch.structure import Layout
from feedline.common.tensors import Array, Ids
from feedline.datasets.encoded import Encoded, encode
from feedline.datasets.flatten import chunks_of, narrowest
from feedline.datasets.ragged import Ragged
from feedline.datasets.source import Source
from feedline.datasets.stored import Dense, Fields, Objects, RaggedRows

Arrays: TypeAlias = dict[str, Iterable[Array]]
"""Each array to write, in pieces that are made as they are written."""
_PIECE_VALUES = 2**19


def outline(parts: Sequence[Source], arrays: Arrays) -> dict[str, Any]:
    """Of flattened parts, end to end. It adds their arrays to `arrays`."""
    parts = [part for part in parts if len(part)]
    if not parts:
        return {}
    first = parts[0]
    if isinstance(first, Fields) and all(_names(part) == _names(first) for part in parts):
        if odd := [key for key in first.layout.keys if type(key) not in (str, int)]:
            raise TypeError(f"a cache file needs keys that are text or integers, not {odd[0]!r}")
        return {
            "container": first.layout.kind.__name__,
            "keys": first.layout.keys,
            "fields": [outline(each, arrays) for each in zip(*(part.inputs for part in parts))],
            "rows": sum(map(len, parts)),
        }
    flat = [_Flat.of(part) for part in parts if isinstance(part, Dense | RaggedRows)]
    # Lists that are all empty say nothing of the dtype.
    typed = [each for each in flat if each.values.size or each.form != "python"] or flat
    dtypes = {dtype_when_read(each.values.dtype, each.form) for each in typed}
    if len(flat) == len(parts) and len({each.kind() for each in flat}) == len(dtypes) == 1:
        return _flat_outline(flat, typed[0].values.dtype, arrays)
    return {"encoded": _encoded_outline(parts, arrays)}


def _names(part: Source) -> object:
    return isinstance(part, Fields) and (part.layout.kind.__name__, part.layout.keys)


class _Flat(NamedTuple):
    """A part's rows as runs of one array's entries, or as single numbers."""

    form: Form
    values: Array
    rows: int
    offsets: Ids | None
    width: int | None
    """The length of every row, if there are no offsets. None for single numbers."""

    @classmethod
    def of(cls, part: Dense | RaggedRows) -> "_Flat":
        if isinstance(part, RaggedRows):
            return cls(part.ragged._form, part.ragged.values, len(part), part.ragged.offsets, None)
        array = part.array
        if array.ndim == 1:
            return cls(part.form, array, len(part), None, None)
        values = array.reshape(len(part) * array.shape[1], *array.shape[2:])
        return cls(part.form, values, len(part), None, array.shape[1])

    @property
    def has_runs(self) -> bool:
        return self.offsets is not None or self.width is not None

    def kind(self) -> object:
        return self.form, self.values.shape[1:], self.has_runs


def _flat_outline(parts: Sequence[_Flat], dtype: np.dtype[Any], arrays: Arrays) -> dict[str, Any]:
    form, width = parts[0].form, parts[0].width
    if form == "python" and parts[0].has_runs and dtype_when_read(dtype, form) == np.int64:
        dtype = narrowest(part.values for part in parts)
    if all(part.offsets is None and part.width == width for part in parts):
        row = (width, *parts[0].values.shape[1:]) if width else ()
        whole = [part.values.reshape(part.rows, *row) for part in parts]
        return {"form": form, "values": _added(arrays, _pieces(whole, dtype))}
    values = _added(arrays, _pieces([part.values for part in parts], dtype))
    return {"form": form, "values": values, "offsets": _added(arrays, _offsets(parts))}


def _added(arrays: Arrays, pieces: Iterable[Array]) -> str:
    arrays[name := str(len(arrays))] = pieces
    return name


def _pieces(arrays: Iterable[Array], dtype: np.dtype[Any]) -> Iterator[Array]:
    for array in arrays:
        step = max(1, _PIECE_VALUES // max(math.prod(array.shape[1:]), 1))
        for start in range(0, max(len(array), 1), step):
            yield array[start : start + step].astype(dtype, copy=False)


def _offsets(parts: Sequence[_Flat]) -> Iterator[Ids]:
    yield np.zeros(1, np.int64)
    before = 0
    for part in parts:
        for start in range(1, part.rows + 1, _PIECE_VALUES):
            rows = np.arange(start, min(start + _PIECE_VALUES, part.rows + 1), dtype=np.int64)
            yield before + (
                rows * (part.width or 0) if part.offsets is None else part.offsets[rows]
            )
        before += len(part.values)


def _encoded_outline(parts: Sequence[Source], arrays: Arrays) -> dict[str, Any]:
    """The offsets are written second, as they are known only once the values are encoded."""
    offsets = [np.zeros(1, np.int64)]

    def encoded(part: Source) -> Iterable[Ragged]:
        if isinstance(part, Encoded) and isinstance(stored := part.inputs[0], RaggedRows):
            return [stored.ragged]
        return (Ragged.from_list(map(encode, chunk)) for chunk in chunks_of(part))

    def values() -> Iterator[Array]:
        for ragged in (each for part in parts for each in encoded(part)):
            offsets.append(offsets[-1][-1] + ragged.offsets[1:])
            yield ragged.values

    return {"form": "bytes", "values": _added(arrays, values()), "offsets": _added(arrays, offsets)}


def restored(outline: Mapping[str, Any], arrays: Mapping[str, Array]) -> Source:
    if not outline:
        return Objects([])
    if "encoded" in outline:
        return Encoded(restored(outline["encoded"], arrays))
    if "container" in outline:
        keys = tuple(outline["keys"])
        fields = [restored(field, arrays) for field in outline["fields"]]
        return Fields(Layout(_container(outline["container"], keys), keys), fields, outline["rows"])
    if "offsets" not in outline:
        return Dense(arrays[outline["values"]], outline["form"])
    ragged = Ragged(arrays[outline["values"]], arrays[outline["offsets"]])
    ragged._form = outline["form"]
    return RaggedRows(ragged)


@functools.cache
def _container(name: str, keys: tuple[Any, ...]) -> type:
    return {"dict": dict, "tuple": tuple}.get(name) or collections.namedtuple(name, keys)
