"""Lets a dataset that opens a handle on first use reach workers after it has run inline."""

from collections.abc import Callable
from typing import Any

from feedline.common.objects import instances_in


class LazyHandles:
    """Remembers which attributes were None or absent before any sample was read."""

    def __init__(self, root: object) -> None:
        self._before = {
            id(each): (each, {name: value is None for name, value in vars(each).items()})
            for each in instances_in(root)
        }

    def without_handles(self, obj: object, fails: Callable[[Any], bool]) -> dict[str, Any] | None:
        """The object's attributes without the handles opened since, or None if it opened none."""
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
