"""Writes large samples into the batch as they are made.

Each sample is copied while it is still in the CPU cache, and the next sample reuses its memory.
Collecting all of a batch's samples first would cost a page fault for every page that they fill.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.field import Rule
from feedline.common.tensors import Alloc, Array, empty, from_tensor, is_plain, is_tensor

_LARGE = 32 * 1024
WHOLE_SAMPLE = object()


def drain(
    samples: Iterator[Any], count: int, rule: Rule, alloc: Alloc
) -> tuple[list[Any], dict[Any, Array]]:
    """Returns all the samples, and by key the large fields that were stacked along the way."""
    first = next(samples)
    kind = type(first)
    stacked: dict[Any, Array] = {}
    for value in first if kind is tuple else first.values() if kind is dict else (first,):
        if value.nbytes >= _LARGE if type(value) is np.ndarray else is_tensor(value):
            break
    else:  # No field is large. This is the common case, so the check is kept cheap.
        drained = [first]
        _native.extend_prefetching(drained, samples)
        return drained, stacked
    for key, value in _top_fields(first).items():
        array = _large_array(value)
        if array is not None and (rule if key is WHOLE_SAMPLE else rule.child(key)).only_stacks:
            stacked[key] = empty(alloc, (count, *array.shape), array.dtype)
    drained = []
    for row, sample in enumerate(itertools.chain([first], samples)):
        if stacked:
            sample = _write(sample, row, kind, stacked)
        drained.append(sample)
    return drained, stacked


def _top_fields(sample: Any) -> dict[Any, Any]:
    if type(sample) is tuple:
        return dict(enumerate(sample))
    return dict(sample) if type(sample) is dict else {WHOLE_SAMPLE: sample}


def _large_array(value: Any) -> Array | None:
    array = from_tensor(value) if is_tensor(value) else value
    if type(array) is np.ndarray and array.nbytes >= _LARGE and is_plain(array.dtype):
        return array if array.dtype.isnative else None
    return None


def _write(sample: Any, row: int, kind: type, stacked: dict[Any, Array]) -> Any:
    """Copies the sample's large fields into `stacked`, and drops entries that no longer fit."""
    if type(sample) is not kind:
        stacked.clear()
        return sample
    fields = _top_fields(sample)
    for key, batch in list(stacked.items()):
        array = _large_array(fields.get(key))
        if array is not None and array.shape == batch.shape[1:] and array.dtype == batch.dtype:
            batch[row] = array
            fields[key] = batch[row]
        else:
            del stacked[key]
    if kind is tuple:
        return tuple(fields.values())
    return fields if kind is dict else fields[WHOLE_SAMPLE]
