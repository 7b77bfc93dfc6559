"""The containers that samples and batches nest in: tuples, named tuples, mappings, dataclasses."""

import array
import collections
import copy
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.common.tensors import is_tensor


class RaggedBatch(NamedTuple):
    """Rows laid end to end: row i is `values[offsets[i]:offsets[i + 1]]`."""

    values: Any
    offsets: Any


class Layout(NamedTuple):
    """A container's type and keys, without its values."""

    kind: Any
    keys: tuple[Any, ...]

    @property
    def is_named_tuple(self) -> bool:
        return self.kind is not tuple and issubclass(self.kind, tuple)

    def values(self, node: Any) -> Sequence[Any]:
        if isinstance(node, tuple | list):
            return node
        if isinstance(node, Mapping):
            return [node[key] for key in self.keys]
        return [getattr(node, key) for key in self.keys]

    def build(self, values: Iterable[Any]) -> Any:
        kind = self.kind
        if kind is tuple or kind is list:
            return kind(values)
        if kind is dict:
            return dict(zip(self.keys, values))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, values)
        if issubclass(kind, Mapping):
            return _rebuild_mapping(kind, dict(zip(self.keys, values)))
        if kind is types.SimpleNamespace:
            return kind(**dict(zip(self.keys, values)))
        # __init__ is skipped: its checks and conversions are written for one sample.
        node = object.__new__(kind)
        for key, value in zip(self.keys, values):
            object.__setattr__(node, key, value)
        return node

    def rebuild(self, node: Any, values: Iterable[Any]) -> Any:
        """A copy of `node` with new field values. Its other attributes are kept."""
        if self.kind is not dict and isinstance(node, dict | collections.UserDict):
            node = copy.copy(node)
            for key, value in zip(self.keys, values):
                node[key] = value
            return node
        fresh = self.build(values)
        if not isinstance(node, Mapping) and hasattr(node, "__dict__"):
            vars(fresh).update({**vars(node), **vars(fresh)})
        return fresh

    def build_each(self, columns: Sequence[Iterable[Any]], count: int) -> Iterable[Any]:
        """One container for each row of the columns."""
        if not columns:
            return (self.build(()) for _ in range(count))
        rows = zip(*columns)
        if self.kind is dict:  # No Python code runs for a row.
            return map(dict, map(zip, itertools.repeat(self.keys), rows))
        return rows if self.kind is tuple else map(self.build, rows)

    def __str__(self) -> str:
        if self.kind is tuple or self.kind is list:
            return f"a {self.kind.__name__} of {len(self.keys)}"
        return f"a {self.kind.__name__} of {list(self.keys)}"


def _rebuild_mapping(kind: Any, items: dict[Hashable, Any]) -> Any:
    if kind is collections.defaultdict:
        return kind(None, items)
    try:
        node = kind(items)
    except (TypeError, ValueError):
        return items
    # A constructor with a different signature may have misread `items`.
    return node if node.keys() == items.keys() else items


def layout_of(node: object) -> Layout | None:
    """The layout of a container, or None for a leaf. Lists count as leaves."""
    kind = type(node)
    if kind is np.ndarray:
        return None
    if isinstance(node, tuple):
        if hasattr(kind, "_fields"):
            return Layout(kind, kind._fields)
        return Layout(tuple, tuple(range(len(node))))
    if isinstance(node, Mapping):
        return Layout(kind, tuple(node))
    if hasattr(kind, "__dataclass_fields__"):
        return Layout(kind, tuple(field.name for field in dataclasses.fields(node)))  # type: ignore[arg-type]
    if kind is types.SimpleNamespace:
        return Layout(kind, tuple(vars(node)))
    return None


def is_list_of_fields(node: object) -> bool:
    """Whether `node` is a list used as a tuple of fields, as is common in PyTorch code."""
    if not isinstance(node, list) or not node:
        return False
    kinds = set(map(type, node))
    if str in kinds and (int in kinds or float in kinds):
        return True
    if kinds <= {int, float, str}:
        return False
    arrays = [item for item in node if isinstance(item, np.ndarray) or is_tensor(item)]
    return bool(arrays) and (len(arrays) < len(node) or any(each.ndim for each in arrays))


def map_leaves(change: Callable[[Any], Any], node: Any) -> Any:
    """A copy of the containers and lists in `node`, with `change` applied to every leaf."""
    kind = type(node)
    if kind is np.ndarray:
        return change(node)
    if kind is tuple or kind is list:
        return kind([map_leaves(change, item) for item in node])
    if kind is dict:
        return {key: map_leaves(change, item) for key, item in node.items()}
    if kind is str or kind is int or kind is float:
        return change(node)
    layout = layout_of(node)
    if layout is None:
        return change(node)
    return layout.rebuild(node, [map_leaves(change, item) for item in layout.values(node)])


def leaves(node: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, node)
    return found


def copy_arrays(node: Any) -> Any:
    """Copies containers, arrays and tensors, so that in-place changes don't affect `node`."""
    return map_leaves(_copy_array, node)


_BUFFERS = frozenset({list, set, bytearray, array.array, collections.deque, np.void})


def _copy_other(node: Any) -> Any:
    return map_leaves(_copy_object, node)


copy_record: Callable[[Any], Any] = functools.partial(_native.copy_nested, _copy_other)
"""Like `copy_arrays`, but also shallow-copies other objects and copies their buffers."""


def _copy_object(value: Any) -> Any:
    kind = type(value)
    has_attributes = kind.__dictoffset__ or getattr(kind, "__slots__", None)
    # Objects with __del__ are not copied, as the copy could close a resource that both use.
    if not has_attributes or is_tensor(value) or callable(value) or hasattr(kind, "__del__"):
        return _copy_buffer(value)
    try:
        if isinstance(value, np.ndarray):
            return copy.copy(value)
        state: Any = object.__getstate__(value) or {}  # With slots, it is a pair of dicts.
        attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else state
        twin = copy.copy(value)
        for name, each in attributes.items() if twin is not value else ():
            if (own := _copy_buffer(each)) is not each:
                object.__setattr__(twin, name, own)
    except Exception:
        return value
    return twin


def _copy_buffer(value: Any) -> Any:
    """Copies an array, or anything else that is commonly filled again in place."""
    if type(value) is np.ndarray and value.dtype == object:
        return np.frompyfunc(copy_record, 1, 1)(value, out=np.empty_like(value))
    if type(value) is memoryview:
        return value if type(value.obj) is bytes else np.array(value).data
    return copy.copy(value) if type(value) in _BUFFERS else _copy_array(value)


def _copy_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def with_fields(batch: Any, extra: Mapping[str, Any]) -> Any:
    """`batch` with more fields: by name where it has names, else appended."""
    layout = layout_of(batch)
    if layout is None or layout.kind is RaggedBatch:
        return (batch, *extra.values())
    if layout.kind is tuple:
        return (*batch, *extra.values())
    fields = dict(zip(layout.keys, layout.values(batch)))
    for name in extra:
        if name in fields and not _is_placeholder(fields[name]):
            raise ValueError(f"cannot add the field {name!r}: the samples have one. Rename either")
    fields.update(extra)
    kind = layout.kind
    if len(fields) > len(layout.keys) and not issubclass(kind, Mapping | types.SimpleNamespace):
        if not issubclass(kind, tuple):
            name = list(fields)[-1]
            raise ValueError(
                f"cannot add the field {name!r} to the dataclass {kind.__name__}. "
                f"Declare it there as `{name}: Any = None`"
            )
        kind = _named_tuple(kind.__name__, tuple(fields))
    return Layout(kind, tuple(fields)).build(fields.values())


def _is_placeholder(value: object) -> bool:
    return value is None or (isinstance(value, list) and all(item is None for item in value))


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields)


def rough_size(node: Any) -> int:
    """About how many bytes a sample or batch holds."""
    sizes = (
        len(leaf) if isinstance(leaf, str | bytes) else getattr(leaf, "nbytes", 8)
        for leaf in leaves(node)
    )
    return sum(size if isinstance(size, int) else 8 for size in sizes)
