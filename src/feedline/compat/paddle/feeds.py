"""Samples and batches as the arrays that a list of Paddle variables declares."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.collate import Collate
from feedline.common import checks
from feedline.common.tensors import Array

_COLLATE = Collate()


class Variable(NamedTuple):
    """One declared input. In `shape`, -1 is any length."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def as_variable(variable: Any) -> Variable:
    try:
        name, shape, dtype = variable.name, variable.shape, variable.dtype
    except AttributeError:
        raise TypeError(
            f"a feed_list item needs a name, shape and dtype, and {checks.brief(variable)} has "
            "not. Make one with data(name, shape, dtype)"
        ) from None
    return data(name, shape, dtype)


def data(name: str, shape: Sequence[int | None], dtype: Any = "float32") -> Variable:
    """Declares one input.

    name: its key in a feed.
    shape: its shape in a batch, with -1 or None for any length.
    dtype: the type that its values are cast to.
    """
    if type(dtype).__module__.startswith("paddle"):
        dtype = str(dtype).removeprefix("paddle.")
    sizes = (-1 if size is None else checks.whole("shape", size, -1) for size in shape)
    return Variable(name, tuple(sizes), np.dtype(dtype))


def from_samples(variables: Sequence[Variable], samples: Sequence[Any]) -> list[Array]:
    """Stacks the samples, then casts and reshapes each field as its variable declares."""
    if not isinstance(samples[0], tuple):
        samples = [tuple(each) if isinstance(each, list) else (each,) for each in samples]
    fields = _COLLATE(samples)
    _require_count(variables, fields)
    return list(map(_declared, variables, fields)) if variables else list(fields)


def from_batch(variables: Sequence[Variable], batch: Any) -> list[Array]:
    """As in Paddle, ready batches are neither cast nor reshaped."""
    fields = batch if isinstance(batch, tuple | list) else (batch,)
    _require_count(variables, fields)
    arrays = list(map(np.asarray, fields))
    for index, array in enumerate(arrays):
        if array.dtype.hasobject:
            raise TypeError(f"field {index} must hold numbers, not {checks.brief(fields[index])}")
    return arrays


def _require_count(variables: Sequence[Variable], fields: Sequence[Any]) -> None:
    if variables and len(fields) != len(variables):
        names = [variable.name for variable in variables]
        raise ValueError(f"the reader gave {len(fields)} fields, but feed_list has {names}")


def _declared(variable: Variable, field: Any) -> Array:
    name, shape, dtype = variable
    if not isinstance(field, np.ndarray):
        field = np.array(field)
        if field.dtype.kind not in "SU":
            raise TypeError(f"{name!r} must hold numbers, not {checks.brief(field.tolist())}")
        field = field.astype(dtype)  # Numbers written as text.
    array: Array = field != 0 if dtype == np.bool_ else cast(field, dtype, repr(name))
    if array.ndim == len(shape) or shape.count(-1) > 1:
        return array
    fixed = abs(math.prod(shape))
    if array.size % fixed if -1 in shape else array.size != fixed:
        raise ValueError(f"{name!r}: a batch of shape {array.shape} cannot take the shape {shape}")
    return array.reshape(shape)
