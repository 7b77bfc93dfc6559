"""Lets a dataset that opens a handle on first use reach workers after it has run inline."""

import types
from collections.abc import Callable
from typing import Any

_MOST_OBJECTS = 2000
_LONGEST_LIST = 256


class LazyHandles:
    """Which attributes were None or absent before any sample was read."""

    def __init__(self, root: object) -> None:
        self._before: dict[int, tuple[object, dict[str, bool]]] = {}
        waiting = [root]
        for _ in range(_MOST_OBJECTS):
            if not waiting:
                break
            node = waiting.pop(0)
            if isinstance(node, list | tuple):
                waiting += node if len(node) <= _LONGEST_LIST else ()
            elif _is_instance(node) and id(node) not in self._before:
                self._before[id(node)] = node, {k: v is None for k, v in vars(node).items()}
                waiting += vars(node).values()

    def without_handles(self, obj: object, fails: Callable[[Any], bool]) -> dict[str, Any] | None:
        """The attributes, less any set since that cannot be pickled; None if there is none such."""
        if id(obj) not in self._before:
            return None
        was_none, now = self._before[id(obj)][1], vars(obj)
        opened = {k for k, value in now.items() if was_none.get(k, True) and fails(value)}
        if not opened:
            return None
        return {
            k: None if k in opened else v
            for k, v in now.items()
            if k in was_none or k not in opened
        }


def _is_instance(node: object) -> bool:
    plain = not isinstance(node, type | types.ModuleType | types.FunctionType | types.MethodType)
    return plain and bool(type(node).__dictoffset__)
