"""PyTorch's default collation, through the native kernels wherever they give the same."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from feedline import _native
from feedline.batch.collate import Collate
from feedline.batch.columns import Columns, samples_of
from feedline.batch.incremental_stack import WHOLE_SAMPLE, drain
from feedline.common.tensors import Alloc, Array
from feedline.engine.step import StepOptions

_Finish = Callable[[Array], Any]
_RULE = Collate()._rule
_NUMBERS = (int, float, bool, np.ndarray, np.number, np.bool_)


def for_later(receive: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it outside inference mode, as its batches may be for steps that train."""
    if not torch.is_inference_mode_enabled():
        return receive(*arguments)
    with torch.inference_mode(False), torch.no_grad():
        return receive(*arguments)


class DefaultCollate(Collate):
    """It leaves NumPy arrays, for delivery to turn into tensors."""

    def _one_batch(self, columns: Columns, count: int, alloc: Alloc) -> Any:
        return default_batch(alloc, np.asarray, samples_of(columns), count)


def local_collate(options: StepOptions, alloc: Alloc) -> Callable[[Any, int], Any]:
    """The function from a number of samples to their batch, which needs no delivery."""
    collate: Any = options.collate
    if options.ready_batches:
        return lambda samples, count: collate(*samples)
    if options.collator:
        return functools.partial(default_batch, alloc, torch.from_numpy)
    return lambda given, count: collate(list(given) if isinstance(given, Iterator) else given)


def default_batch(alloc: Alloc, finish: _Finish, given: Iterable[Any], count: int) -> Any:
    """`finish` is applied to each array that the kernels have stacked."""
    samples, stacked = drain(iter(given), count, _RULE, alloc)
    if WHOLE_SAMPLE in stacked:
        return finish(stacked[WHOLE_SAMPLE])
    return _collated(samples, alloc, finish, stacked)


def _collated(
    values: Sequence[Any], alloc: Alloc, finish: _Finish, stacked: dict[Any, Array]
) -> Any:
    first = values[0]
    kind = type(first)
    if kind is not tuple and isinstance(first, _NUMBERS):
        batch = _native.stack(values, alloc)
        if batch is not None and (dtype := batch.dtype).kind in "biufc" and dtype.isnative:
            return finish(batch)
    if (kind is tuple or kind is list) and len(set(map(len, values))) == 1:
        return [
            finish(stacked[n]) if n in stacked else _collated(field, alloc, finish, {})
            for n, field in enumerate(zip(*values))
        ]
    if kind is dict:
        return {
            key: finish(stacked[key])
            if key in stacked
            else _collated([each[key] for each in values], alloc, finish, {})
            for key in first
        }
    kinds = set(map(type, values))
    if kinds == {torch.Tensor} and first.layout == torch.strided and not first.is_nested:
        return torch.stack(values)  # default_collate would put it in /dev/shm, in a worker
    if kinds == {np.ndarray, torch.Tensor}:  # Some were moved into a batch that was given up.
        return torch.stack(list(map(torch.as_tensor, values)))
    return default_collate(values)
