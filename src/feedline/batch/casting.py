"""Changes of dtype and shape that refuse to lose information."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.common.tensors import Alloc, Array, empty, heap

_NUMERIC = "biufc"


def cast(
    array: Array,
    dtype: np.dtype[Any],
    where: object,
    alloc: Alloc = heap,
    advice: str = "Declare a wider dtype",
) -> Array:
    """`array` as `dtype`. A float dtype may round; any other change of value is an error."""
    source = array.dtype
    if source == dtype:
        return array
    if source.kind != dtype.kind and not (source.kind in _NUMERIC and dtype.kind in _NUMERIC):
        raise TypeError(f"{where}: cannot turn {source} into {dtype}")
    result = empty(alloc, array.shape, dtype)
    if np.can_cast(source, dtype):
        result[...] = array
        return result
    drops_imaginary = source.kind == "c" and dtype.kind != "c"
    with np.errstate(all="ignore"):
        result[...] = array.real if drops_imaginary else array
        lost = np.isinf(result) & ~np.isinf(array) if dtype.kind in "fc" else result != array
    if drops_imaginary:
        lost |= array.imag != 0
    if lost.any():
        raise ValueError(f"{where}: the value {array[lost][0]} does not fit {dtype}. {advice}")
    return result


def common_dtype(arrays: Sequence[Array], where: object) -> np.dtype[Any]:
    """The dtype that NumPy promotes to, provided that it holds every value."""
    dtypes = {array.dtype for array in arrays}
    if len({"number" if dtype.kind in _NUMERIC else dtype.kind for dtype in dtypes}) > 1:
        raise TypeError(
            f"{where}: {' and '.join(sorted(map(str, dtypes)))} have no common dtype. "
            "Convert the samples to one, or set stack=False"
        )
    common = np.result_type(*dtypes).newbyteorder("=")
    if common.kind in "fc" and len(dtypes) > 1:
        for array in arrays:
            if array.dtype.kind in "iu" and array.itemsize == 8 and array.size:
                for value in (int(array.min()), int(array.max())):
                    if abs(value) > 2**53:
                        raise ValueError(
                            f"{where}: mixed dtypes promote to {common}, which cannot hold the "
                            f"integer {value} exactly. Declare a dtype for the field"
                        )
    return common


def fit_shape(actual: tuple[int, ...], declared: tuple[int, ...], where: object) -> tuple[int, ...]:
    """The declared shape with its free lengths filled in from a sample's."""
    if len(actual) == len(declared):
        if all(want in (-1, have) for have, want in zip(actual, declared)):
            return actual
    else:
        # Only a sample of another rank is reshaped: (3, 2) for (2, 3) is probably transposed.
        size, fixed = math.prod(actual), math.prod(want for want in declared if want != -1)
        if declared.count(-1) == 0 and size == fixed:
            return declared
        if (
            (declared.count(-1) == 1 or size == 0)
            and fixed
            and size % fixed == 0
            and -1 in declared
        ):
            return tuple(size // fixed if want == -1 else want for want in declared)
    raise ValueError(f"{where}: a sample of shape {actual} does not fit the declared {declared}")
