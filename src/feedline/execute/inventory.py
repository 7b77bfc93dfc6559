"""Notices that the user has changed a job, at a cost that stays small beside an epoch."""

import array
import contextlib
import functools
import itertools
import operator
import pickle
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from feedline.common.objects import is_a
from feedline.common.tensors import Array, from_tensor, is_plain, is_tensor
from feedline.execute.reach import ATOMS, CONTAINERS, LONG, Part, is_users

_WHOLE_BYTES = {False: 2**20, True: 2**24}
"""How many bytes of arrays are compared whole, by whether the job runs the user's code."""
_SAMPLED_ROWS = 2**14
_SCATTERED = (np.arange(1024) * (5**0.5 - 1) / 2) % 1
"""Places in an array, as shares of its size. They follow no period that its rows could have."""
_flat = itertools.chain.from_iterable


class Inventory:
    """What some parts hold now.

    Attributes, variables and items are compared by identity, all in one pass of native code.
    Arrays are compared by value, the smallest whole and the others by a sample.
    """

    _left_out_of_workers = True

    def __init__(self, parts: Iterable[Part], user_code: bool = True) -> None:
        self._views: list[Any] = []
        """Containers, and live views of dicts."""
        self._attributes: tuple[list[Any], list[str]] = [], []
        self._globals: tuple[list[dict[str, Any]], list[str]] = [], []
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        """Functions that each look at one large object, with what they saw."""
        arrays: list[Array] = []
        for part in parts:
            self._add_variables(part)
            self._add_contents(part.value, arrays)
        room = _WHOLE_BYTES[user_code]
        for each in sorted(filter(_may_be_written, arrays), key=lambda each: each.nbytes):
            room -= each.nbytes
            if room >= 0 or getattr(each, "mode", "c") == "c":  # A sample would read the disk.
                look = functools.partial(_bytes if room >= 0 else _sample, np.asarray(each))
                self._probes.append((look, bytearray(look())))
        self._sizes, self._filled = list(map(len, self._views)), list(filter(None, self._views))
        self._values = list(self._now())

    def has_changed(self) -> bool:
        try:
            if list(map(len, self._views)) != self._sizes:
                return True
            is_same = all(map(operator.is_, self._now(), self._values))
            if not (is_same or all(map(_is_equal, self._now(), self._values))):
                return True
            return any(seen != look() for look, seen in self._probes)
        except Exception:  # An attribute is gone, or a new item cannot be compared with the old.
            return True

    def _now(self) -> Iterable[Any]:
        return itertools.chain(
            _flat(self._filled), map(getattr, *self._attributes), map(dict.get, *self._globals)
        )

    def _add_variables(self, part: Part) -> None:
        owner = part.value
        if part.variables is not None:
            self._views.append(part.variables.values())
        pairs = [(owner, name) for name in part.attributes]
        if type(owner) is types.FunctionType and part.variables is not None:
            for cell in owner.__closure__ or ():
                with contextlib.suppress(ValueError):  # The variable has no value yet.
                    _ = cell.cell_contents
                    pairs.append((cell, "cell_contents"))
        for holder, name in pairs:
            self._attributes[0].append(holder)
            self._attributes[1].append(name)
        for name in part.used_globals:
            self._globals[0].append(owner.__globals__)
            self._globals[1].append(name)

    def _add_contents(self, value: Any, arrays: list[Array]) -> None:
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            base: Any = next(each for each in CONTAINERS if issubclass(kind, each))
            if base is dict and dict.__len__(value) <= LONG:
                self._views += dict.values(value), *filter(None, [dict.keys(value)])
            elif kind is not base or len(value) > LONG:
                self._add_long(value, base)
            elif base not in (tuple, frozenset):
                self._views.append(value)
        elif issubclass(kind, np.ndarray):
            arrays.append(value)
        elif is_tensor(value):
            # torch counts the writes to a tensor, except those made through NumPy or `.data`.
            if not value.is_inference():
                self._probe(lambda: value._version)
            with contextlib.suppress(Exception):  # It is sparse, or lies on a device.
                if value.is_cpu and (view := from_tensor(value.detach())) is not None:
                    self._probe(value.data_ptr)
                    arrays.append(view)
        elif kind in (bytearray, array.array):
            self._probe(lambda: (len(value), value[:: len(value) // _SAMPLED_ROWS + 1]))
        elif is_a(value, "DataFrame") and hasattr(kind, "iloc"):
            self._probe(lambda: pickle.dumps(value.iloc[:: len(value) // _SAMPLED_ROWS + 1]))

    def _add_long(self, container: Any, base: Any) -> None:
        """Lists compare their items by identity first, far faster than any loop of ours."""
        if issubclass(type(container), dict):
            self._probe(lambda: list(dict.keys(container)))
        items = functools.partial(dict.values if base is dict else base.__iter__, container)
        if type(container) is list:
            self._probes.append((lambda: container, container.copy()))
        elif base not in (tuple, frozenset):
            self._probe(lambda: list(items()))
        # Records, as in a list of annotations, are also compared one level down.
        record = type(next(iter(items()), None))
        if base.__len__(container) <= LONG:
            return
        if record in (dict, list):
            fields = dict.values if record is dict else list.__iter__
            self._probe(lambda: list(_flat(map(fields, items()))))
        elif record.__dictoffset__ and is_users(record.__module__):
            self._probe(lambda: list(_flat(vars(each).values() for each in items())))

    def _probe(self, look: Callable[[], Any]) -> None:
        with contextlib.suppress(Exception):  # What cannot be looked at is not watched.
            self._probes.append((look, look()))


def _is_equal(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in ATOMS and one == other)


def _may_be_written(values: Any) -> bool:
    """False for memory that another owns and lends read-only, such as a mapped file."""
    while isinstance(values.base, np.ndarray):
        values = values.base
    return bool(values.flags.writeable or values.flags.owndata)


def _bytes(values: Array) -> Any:
    if values.flags.c_contiguous and is_plain(values.dtype):
        return values.reshape(-1).view(np.uint8).data
    return values.tobytes()


def _sample(values: Array) -> bytes:
    """One value of each row, or of evenly spaced rows, and some more from anywhere."""
    if not (values.size and values.ndim):
        return values.tobytes()
    rows = slice(None, None, (len(values) - 1) // _SAMPLED_ROWS + 1)
    column: Array = values[(rows, *(length // 2 for length in values.shape[1:]))]
    scattered: Array = values.flat[(_SCATTERED * values.size).astype(np.int64)]
    return column.tobytes() + scattered.tobytes()
