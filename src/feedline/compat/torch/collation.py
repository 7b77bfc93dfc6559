"""PyTorch's default collation, through the native kernels wherever they give the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from feedline import _native
from feedline.batch.collate import Collate
from feedline.batch.columns import Columns, samples_of
from feedline.batch.incremental_stack import WHOLE_SAMPLE, drain
from feedline.common.tensors import Alloc, Array

_NUMBERS = (int, float, bool, np.ndarray, np.number, np.bool_)


class DefaultCollate(Collate):
    """It leaves NumPy arrays, for delivery to turn into tensors."""

    def _one_batch(self, columns: Columns, count: int, alloc: Alloc) -> Any:
        samples, stacked = drain(iter(samples_of(columns)), count, self._rule, alloc)
        return (
            stacked[WHOLE_SAMPLE] if WHOLE_SAMPLE in stacked else _collated(samples, alloc, stacked)
        )


def _collated(values: Sequence[Any], alloc: Alloc, stacked: dict[Any, Array]) -> Any:
    first = values[0]
    kind = type(first)
    if (kind is tuple or kind is list) and len(set(map(len, values))) == 1:
        return [
            stacked[n] if n in stacked else _collated(field, alloc, {})
            for n, field in enumerate(zip(*values))
        ]
    if kind is dict:
        return {
            key: stacked[key]
            if key in stacked
            else _collated([each[key] for each in values], alloc, {})
            for key in first
        }
    if isinstance(first, _NUMBERS):
        batch = _native.stack(values, alloc)
        if batch is not None and batch.dtype.kind in "biufc" and batch.dtype.isnative:
            return batch
    kinds = set(map(type, values))
    if kinds == {torch.Tensor} and first.layout == torch.strided and not first.is_nested:
        return torch.stack(values)  # default_collate would put it in /dev/shm, in a worker
    if kinds == {np.ndarray, torch.Tensor}:  # Some were moved into a batch that was given up.
        return torch.stack(list(map(torch.as_tensor, values)))
    return default_collate(values)
