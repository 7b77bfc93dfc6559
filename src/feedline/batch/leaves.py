"""Collates one field of Python values into one batch."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from feedline import _native
from feedline.batch.casting import cast, fit_shape
from feedline.batch.columns import offsets_of
from feedline.batch.field import Rule
from feedline.batch.structure import RaggedBatch, map_leaves
from feedline.batch.values import as_array, as_arrays, declare, padding_for, unify
from feedline.common import checks
from feedline.common.tensors import (
    Alloc,
    Array,
    Ids,
    empty,
    from_tensor,
    heap,
    is_tensor,
    to_tensor,
)

Siblings: TypeAlias = dict[str, Any]
"""The masks and lengths that a field adds beside itself."""


def collate_values(values: list[Any], rule: Rule, alloc: Alloc) -> tuple[Any, Siblings]:
    if rule.optional and all(value is None for value in values):
        return None, {}
    if rule.stack is False:
        return _unstacked(values, rule)
    if is_tensor(values[0]):
        originals = values
        values = [from_tensor(value) if is_tensor(value) else value for value in values]
        if values[0] is None:
            return _foreign_tensors(originals, rule, alloc)
    if not rule.uses_axis:
        stacked = _native.stack(values, heap if rule.dtype is not None else alloc)
        if stacked is not None and (stacked.size or not rule.declared):
            return conform(stacked, rule, alloc), {}

    arrays = None if isinstance(values[0], str) and _all_text(values) else as_arrays(values, rule)
    if arrays is None:
        if "dtype" in rule.own or "shape" in rule.own or rule.own_axis_option():
            raise TypeError(f"{rule}: its options need numbers, not {checks.brief(values[0])}")
        return _unstacked_copy(values), {}
    if rule.shape is not None:
        arrays = [array.reshape(fit_shape(array.shape, rule.shape, rule)) for array in arrays]
    if rule.pad_value is not None and all(isinstance(v, list) and not v for v in values):
        # Every sample is an empty list, so the pad value is the only hint of the dtype.
        arrays = [array.astype(rule.pad_value.dtype) for array in arrays]
    arrays = unify(arrays, rule)
    if arrays[0].ndim == 0:
        require_no_axis_options(rule)
        return np.array(arrays), {}
    return _joined(arrays, rule, alloc) if rule.stack == "ragged" else _padded(arrays, rule, alloc)


def collate_each(
    values: list[Any], cuts: Sequence[int], rule: Rule, alloc: Alloc
) -> tuple[list[Any], list[Siblings]]:
    """Collates one batch, with its masks and lengths, between each pair of adjacent cuts."""
    results = [collate_values(values[a:b], rule, alloc) for a, b in itertools.pairwise(cuts)]
    return [batch for batch, _ in results], [siblings for _, siblings in results]


def conform(batch: Array, rule: Rule, alloc: Alloc) -> Array:
    """A stacked batch in its declared dtype and shape."""
    if rule.shape is not None:
        batch = batch.reshape(len(batch), *fit_shape(batch.shape[1:], rule.shape, rule))
    if rule.dtype is not None or not batch.dtype.isnative:
        dtype = batch.dtype.newbyteorder("=") if rule.dtype is None else rule.dtype
        batch = cast(batch, dtype, rule, alloc)
    if "pad_value" in rule.own and batch.ndim > 1:
        rule.pad_bytes(batch.dtype, False)
    return batch


def require_no_axis_options(rule: Rule) -> None:
    if option := rule.own_axis_option():
        raise ValueError(f"{rule}: {option} needs an axis, but each sample is a single number")


def describe_axes(rule: Rule, lengths: Ids, widths: Sequence[int]) -> Siblings:
    """The mask and lengths, from each row's length on each of the rule's axes."""
    siblings: Siblings = {}
    if rule.mask and widths:
        mask = None
        for axis, width in enumerate(widths):
            places = np.arange(width - 1, -1, -1) if rule.pad_side == "left" else np.arange(width)
            real = places < lengths[:, axis, None]
            mask = (
                real
                if mask is None
                else mask[..., None] & real.reshape(len(real), *[1] * axis, width)
            )
        siblings[rule.mask] = mask
    if rule.lengths:
        siblings[rule.lengths] = (lengths[:, 0] if lengths.shape[1] == 1 else lengths).copy()
    return siblings


def _all_text(values: list[Any]) -> bool:
    return set(map(type, values)) == {str}


def _padded(arrays: list[Array], rule: Rule, alloc: Alloc) -> tuple[Array, Siblings]:
    ndim = arrays[0].ndim
    axes = rule.axes(ndim)
    shapes = np.array([array.shape for array in arrays], np.int64)
    shape = shapes.max(axis=0).tolist()
    for axis in axes:
        shape[axis] = rule.width(shape[axis])
    if rule.truncate:
        from_end = axes if rule.truncate == "left" else ()
        kept = tuple(slice(-n, None) if a in from_end else slice(n) for a, n in enumerate(shape))
        arrays, shapes = [array[kept] for array in arrays], np.minimum(shapes, shape)
    left = [rule.pad_side == "left" and axis in axes for axis in range(ndim)]
    batch = _native.stack_padded(arrays, shape, padding_for(arrays, shape, rule), left, alloc)
    return batch, describe_axes(rule, shapes[:, axes], [shape[axis] for axis in axes])


def _joined(arrays: list[Array], rule: Rule, alloc: Alloc) -> tuple[RaggedBatch, Siblings]:
    first = arrays[0]
    if rule.axes(first.ndim) != [0]:
        raise ValueError(f"{rule}: stack='ragged' joins samples along their first axis only")
    for array in arrays:
        if array.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"{rule}: stack='ragged' needs shapes that differ only in the first axis, "
                f"not {first.shape} and {array.shape}"
            )
    lengths = np.array([len(array) for array in arrays], np.int64)
    offsets = offsets_of(lengths)
    values = empty(alloc, (int(offsets[-1]), *first.shape[1:]), first.dtype)
    np.concatenate(arrays, out=values)
    return RaggedBatch(values, offsets), describe_axes(rule, lengths[:, None], ())


def _unstacked(values: list[Any], rule: Rule) -> tuple[list[Any], Siblings]:
    if rule.declared:
        arrays = [as_array(value, rule) for value in values]
        values = [v if array is None else declare(array, rule) for v, array in zip(values, arrays)]
    siblings: Siblings = {}
    if rule.lengths and ("lengths" in rule.own or all(map(_has_axis, values))):
        siblings[rule.lengths] = np.array([len(value) for value in values], np.int64)
    return _unstacked_copy(values), siblings


def _has_axis(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _unstacked_copy(values: list[Any]) -> list[Any]:
    """The values as they are, except that arrays are copied: they may be views of the dataset."""
    if isinstance(values[0], str) and _all_text(values):
        return list(values)
    return list(map(own_copy, values))


def own_copy(value: Any) -> Any:
    return map_leaves(_own_array, value)


def _own_array(value: Any) -> Any:
    if is_tensor(value):
        array = from_tensor(value)
        return value.clone() if array is None else array.copy()
    if type(value) is np.memmap:
        return np.array(value)
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def _foreign_tensors(tensors: list[Any], rule: Rule, alloc: Alloc) -> tuple[Any, Siblings]:
    """Collates tensors that NumPy cannot hold. Small floats go through float32, which is exact."""
    import torch

    dtype = tensors[0].dtype
    if not all(is_tensor(t) and t.dtype == dtype for t in tensors):
        raise TypeError(f"{rule}: {dtype} tensors cannot be mixed with other types in one field")
    if tensors[0].layout != torch.strided or not dtype.is_floating_point:
        return torch.stack(tensors), {}
    batch, siblings = collate_values([tensor.float() for tensor in tensors], rule, alloc)
    if rule.dtype is None:
        batch = map_leaves(lambda a: to_tensor(a).to(dtype) if a.dtype.kind == "f" else a, batch)
    return batch, siblings
