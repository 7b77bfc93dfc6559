"""Cuts a batch into parts."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.structure import RaggedBatch, is_list_of_fields, layout_of
from feedline.common import checks


def split(batch: Any, parts: int, axis: int = 0, even: bool = True) -> list[Any]:
    """Cut a nested batch into a list of batches, whose arrays are views.

    batch: any nesting of arrays. Lists in it hold one entry for each row, and single values are
        repeated in every part.
    parts: how many batches to make.
    axis: the axis to cut along.
    even: require parts of one size. With False, extra rows go to the first parts, and there are
        fewer parts when rows run short.
    """
    parts = checks.whole("parts", parts, 1)
    axis = checks.whole("axis", axis, None)
    if is_list_of_fields(batch) and len({getattr(item, "shape", ())[:1] for item in batch}) == 1:
        raise TypeError(
            "a list of equally long arrays could be fields or rows. "
            "Split tuple(batch) for fields, or (batch,) for rows"
        )
    lengths = dict(_lengths(batch, axis, "batch"))
    if not lengths:
        raise ValueError(f"there is no array or list to split in {checks.brief(batch)}")
    (first, rows), *others = lengths.items()
    for path, length in others:
        if length != rows:
            raise ValueError(f"{first} has length {rows} on axis {axis}, but {path} has {length}")
    if rows == 0:
        raise ValueError(f"cannot split an empty batch: {first} has length 0 on axis {axis}")
    if checks.flag("even", even) and rows % parts:
        raise ValueError(
            f"{rows} rows do not split evenly into {parts} parts. "
            f"Use a batch size that is a multiple of {parts}, or pass even=False"
        )
    size, extra = divmod(rows, parts)
    cuts = [part * size + min(part, extra) for part in range(min(parts, rows) + 1)]
    return [_cut(batch, axis, start, stop) for start, stop in itertools.pairwise(cuts)]


def row_count(batch: Any) -> int:
    """The number of rows in a ready-made batch, taken from its first field."""
    fields = tuple(batch) if is_list_of_fields(batch) else batch
    return next(_lengths(fields, 0, "batch"), ("", 1))[1]


def _lengths(node: Any, axis: int, path: str) -> Iterator[tuple[str, int]]:
    if isinstance(node, RaggedBatch | list):
        if axis != 0:
            raise ValueError(f"{path} is not an array, so it splits along axis 0 only, not {axis}")
        yield path, len(node) if isinstance(node, list) else len(node.offsets) - 1
    elif layout := layout_of(node):
        for key, value in zip(layout.keys, layout.values(node)):
            yield from _lengths(value, axis, f"{path}[{key!r}]")
    elif shape := tuple(getattr(node, "shape", ())):
        if not -len(shape) <= axis < len(shape):
            raise np.exceptions.AxisError(f"{path} has shape {shape}, which has no axis {axis}")
        yield path, shape[axis]


def _cut(node: Any, axis: int, start: int, stop: int) -> Any:
    if isinstance(node, RaggedBatch):
        offsets = node.offsets[start : stop + 1]
        return RaggedBatch(node.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
    if isinstance(node, list):
        return node[start:stop]
    if layout := layout_of(node):
        return layout.rebuild(
            node, [_cut(value, axis, start, stop) for value in layout.values(node)]
        )
    if ndim := len(getattr(node, "shape", ())):
        return node[(slice(None),) * (axis % ndim) + (slice(start, stop),)]
    return node
