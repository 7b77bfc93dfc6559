"""Reads the Python values of one field as arrays, where they are numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.casting import cast, common_dtype, fit_shape
from feedline.batch.field import Rule
from feedline.batch.tables import require_exact
from feedline.common import checks
from feedline.common.tensors import Array, from_tensor, heap, is_plain, is_tensor


def as_array(value: Any, rule: Rule) -> Array | None:
    """`value` as an array, or None for text and other objects."""
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, list | tuple | range):
        return _from_list(value, rule)
    elif isinstance(value, str | bytes):
        return None
    elif is_tensor(value):
        return from_tensor(value)
    elif isinstance(value, int | float | complex) or hasattr(type(value), "__array__"):
        array = np.asarray(value)
        require_exact(value, array, rule)
        if isinstance(value, int) and array.dtype.hasobject:
            raise OverflowError(f"{rule}: the integer {value} needs more than 64 bits")
        if getattr(type(value), "_baseclass", None) and np.ma.is_masked(value):
            raise ValueError(
                f"{rule}: a batch would lose a masked array's mask. Use .filled(value)"
            )
    else:
        return None
    return array if is_plain(array.dtype) else None


def _from_list(items: Sequence[Any], rule: Rule) -> Array | None:
    if not items:
        return np.empty(0)
    if (stacked := _native.stack(items, heap)) is not None:
        return stacked
    if isinstance(items[0], str):
        return None
    maybe = [as_array(item, rule) for item in items]
    arrays = [array for array in maybe if array is not None]
    if len(arrays) < len(items):
        return None
    arrays = unify(arrays, rule)
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays))]
    if not shape:
        return np.array(arrays)
    pad = padding_for(arrays, shape, rule)
    return _native.stack_padded(arrays, shape, pad, [False] * len(shape), heap)


def as_arrays(values: Sequence[Any], rule: Rule) -> list[Array] | None:
    """Each value as an array, or None if none is numeric. Raises if only some are numeric."""
    maybe = [as_array(value, rule) for value in values]
    arrays = [array for array in maybe if array is not None]
    if len(arrays) == len(values):
        return arrays
    if all(array.size == 0 for array in arrays):  # empty lists among lists of objects
        return None
    number = next(i for i, array in enumerate(maybe) if array is not None and array.size)
    other = next(i for i, array in enumerate(maybe) if array is None)
    raise TypeError(
        f"{rule}: row {number} holds numbers but row {other} holds {checks.brief(values[other])}. "
        "Give every sample the same kind of value, or set stack=False to get a list"
    )


def declare(array: Array, rule: Rule) -> Array:
    """One sample in its declared dtype and shape."""
    if rule.shape is not None:
        array = array.reshape(fit_shape(array.shape, rule.shape, rule))
    return array if rule.dtype is None else cast(array, rule.dtype, rule)


def unify(arrays: list[Array], rule: Rule) -> list[Array]:
    """The arrays in one dtype and rank. Empty lists get the dtype and rank of the others."""
    filled = [array for array in arrays if array.shape != (0,)]
    if not filled:
        return [
            np.empty(0, common_dtype(arrays, rule) if rule.dtype is None else rule.dtype)
        ] * len(arrays)
    dtype = common_dtype(filled, rule) if rule.dtype is None else rule.dtype
    first = filled[0]
    for array in filled:
        if array.ndim != first.ndim:
            raise ValueError(
                f"{rule}: samples have shapes {first.shape} and {array.shape}, with different "
                "numbers of axes. Reshape them, or set stack=False"
            )
    if len(filled) < len(arrays):
        if first.ndim == 0:
            raise ValueError(f"{rule}: some samples are single numbers and some are empty lists")
        shape = list(first.shape)
        shape[rule.axes(first.ndim)[0]] = 0
        blank = np.empty(shape, dtype)
        arrays = [blank if array.shape == (0,) else array for array in arrays]
    return [array if array.dtype == dtype else cast(array, dtype, rule) for array in arrays]


def padding_for(arrays: Sequence[Array], shape: Sequence[int], rule: Rule) -> bytes:
    """The bytes of the pad value. Raises if `arrays` need padding and the rule has no pad value."""
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    needed = shapes != [tuple(shape)]
    if needed and rule.pad_value is None:
        raise unpadded(rule, shapes[0], shapes[1] if len(shapes) > 1 else tuple(shape))
    return rule.pad_bytes(arrays[0].dtype, needed)


def unpadded(rule: Rule, one: tuple[int, ...], other: tuple[int, ...]) -> ValueError:
    is_image = len(one) == 3 and 3 in (one[0], one[-1])
    return ValueError(
        f"{rule}: shapes {one} and {other} cannot be stacked without padding. Set a pad_value, "
        "as in collate=fl.Collate(pad_value=0), or stack=False to get a list"
        + ". For images, give fl.vision.decode a size="
        * is_image
    )
