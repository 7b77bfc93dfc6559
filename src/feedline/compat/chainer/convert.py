"""Examples to arrays, and arrays to devices."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.collate import Collate
from feedline.batch.field import Field
from feedline.batch.structure import map_leaves
from feedline.deliver import transfer

_SEQUENCES = frozenset((tuple, list))


def to_device(device: Any, x: Any) -> Any:
    """An array on a device.

    device: None leaves `x` alone, a negative id means NumPy, and any other id that GPU under CuPy.
        A Chainer, PyTorch, JAX or Paddle device gives that framework's array.
    x: the array.
    """
    if device is None:
        return x
    packages = {base.__module__.partition(".")[0] for base in type(device).__mro__}
    if not packages.isdisjoint(("chainer", "chainerx")):
        return map_leaves(sys.modules["chainer"].get_device(device).send, x)
    if isinstance(device, str) and device.startswith(("@numpy", "@cupy:")):
        device = -1 if device == "@numpy" else int(device.removeprefix("@cupy:"))
    if not isinstance(device, int | np.integer):
        return transfer.to_device(x, device)
    if device < 0:
        return transfer.to_device(x, None, "numpy")
    return transfer.to_device(x, f"cuda:{device}", "cupy")


def concat_examples(batch: Sequence[Any], device: Any = None, padding: Any = None) -> Any:
    """Stack examples into a batch.

    batch: a list of arrays, or of tuples or dicts of them.
    device: as for `to_device`.
    padding: fills the gaps between shapes. One value, or one for each field.
    """
    if len(batch) == 0:
        raise ValueError("the batch is empty")
    first = batch[0]
    if isinstance(first, list):
        return concat_examples([(example,) for example in batch], device, (padding,))[0]
    if not isinstance(first, tuple | dict):
        return to_device(device, _collate(padding)(batch))
    keys = range(len(first)) if isinstance(first, tuple) else first.keys()
    per_field = isinstance(padding, tuple | dict)
    if not _SEQUENCES.isdisjoint(map(type, first.values() if isinstance(first, dict) else first)):
        batch = [_inner_tuples_as_lists(example) for example in batch]
        # Per-field options make Collate stack a list of arrays, not treat it as more fields.
        padding, per_field = padding if per_field else dict.fromkeys(keys, padding), True
    if per_field:
        pads = padding if isinstance(padding, dict) else dict(enumerate(padding))
        if pads.keys() != set(keys):
            raise ValueError(f"padding is for {list(pads)}, but the examples have {list(keys)}")
        result = _collate_fields(tuple(pads.items()))(batch)
    else:
        result = _collate(padding)(batch)
    return to_device(device, result)


def _concat_arrays(arrays: Sequence[Any], padding: Any = None) -> Any:
    """One field's values as one array. Converters written for Chainer call it by this name."""
    return concat_examples([(array,) for array in arrays], None, (padding,))[0]


def _inner_tuples_as_lists(example: Any) -> Any:
    """Turns tuples within fields into lists, as Chainer treats such a tuple as one array."""
    if isinstance(example, dict):
        return dict(zip(example, _inner_tuples_as_lists(tuple(example.values()))))
    return tuple(list(field) if type(field) is tuple else field for field in example)


def _collate(padding: Any) -> Collate:
    return _cached_collate(padding) if padding.__hash__ else Collate(pad_value=padding)


@functools.lru_cache(32, typed=True)
def _cached_collate(padding: Any) -> Collate:
    return Collate(pad_value=padding)


def _collate_fields(pads: tuple[tuple[Any, Any], ...]) -> Collate:
    return Collate(fields={(key,): Field(pad_value=value) for key, value in pads})
