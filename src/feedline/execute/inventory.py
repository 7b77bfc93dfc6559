"""Notices that the user has changed a job, at a cost that stays small beside an epoch."""

import array
import contextlib
import functools
import gc
import itertools
import operator
import pickle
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


class Inventory:
    """What some parts hold now.

    Attributes, variables and items are compared by identity, all in one pass of native code.
    Arrays are compared by value: the smallest whole, and the others by a sample.
    """

    _left_out_of_workers = True

    def __init__(self, parts: Iterable[Part], user_code: bool = True) -> None:
        self._views: list[Any] = []
        """Containers, and live views of dicts."""
        self._readers: list[Callable[[], Any]] = []
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        """Functions that each look at one large object, with what they saw."""
        arrays: list[Array] = []
        for part in parts:
            if part.variables is not None:
                self._views.append(part.variables.values())
            self._readers += part.readers
            self._add_contents(part.value, arrays)
        room = _WHOLE_BYTES[user_code]
        for each in sorted(filter(_may_be_written, arrays), key=lambda each: each.nbytes):
            room -= each.nbytes
            if room >= 0 or getattr(each, "mode", "c") == "c":  # Workers share other memmaps.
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

    def accept_atoms(self) -> None:
        """New numbers and text count as unchanged. They lead nowhere, so no search is needed."""
        with contextlib.suppress(Exception):  # `has_changed` then says so.
            pairs = zip(list(self._now()), self._values, strict=True)
            self._values = [new if type(new) in ATOMS else old for new, old in pairs]

    def _now(self) -> Iterable[Any]:
        return itertools.chain(*self._filled, map(operator.call, self._readers))

    def _add_contents(self, value: Any, arrays: list[Array]) -> None:
        kind = type(value)
        if issubclass(kind, CONTAINERS):
            self._add_items(value, next(each for each in CONTAINERS if issubclass(kind, each)))
        elif issubclass(kind, np.ndarray):
            arrays.append(value)
        elif is_tensor(value):
            # torch counts the writes to a tensor, except those made through NumPy or `.data`.
            self.watch(lambda: value._version)
            with contextlib.suppress(Exception):  # It is sparse, or lies on a device.
                if value.is_cpu and (view := from_tensor(value.detach())) is not None:
                    self.watch(value.data_ptr)
                    arrays.append(view)
        elif kind in (bytearray, array.array):
            self.watch(lambda: (len(value), value[:: len(value) // _SAMPLED_ROWS + 1]))
        elif is_a(value, "NDFrame"):  # pandas' DataFrame and Series
            self.watch(lambda: pickle.dumps(value.iloc[:: len(value) // _SAMPLED_ROWS + 1]))

    def _add_items(self, container: Any, base: Any) -> None:
        """Long containers are compared as lists, which is far faster than any loop of ours."""
        is_long = base.__len__(container) > LONG
        items = functools.partial(dict.values if base is dict else base.__iter__, container)
        if base is dict and is_long:
            self.watch(lambda: [*dict.keys(container), *items()])
        elif base is dict:
            self._views += items(), dict.keys(container)
        elif type(container) is list and is_long:
            self._probes.append((lambda: container, container.copy()))
        elif base not in (tuple, frozenset):
            if type(container) is base and not is_long:
                self._views.append(container)
            else:
                self.watch(lambda: list(items()))
        # Records, as in a list of annotations, are also compared one level down.
        record = type(next(iter(items()), None))
        if is_long and record in (dict, list):
            self.watch(lambda: gc.get_referents(*items()))
        elif is_long and record.__dictoffset__ and is_users(record.__module__):
            self.watch(lambda: gc.get_referents(*map(vars, items())))

    def watch(self, look: Callable[[], Any]) -> None:
        """From now on, another result of `look` is a change. It is left out if it fails now."""
        with contextlib.suppress(Exception):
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
