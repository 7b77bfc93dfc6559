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
        self._last_inline: dict[int, dict[str, Any]] = {}

    def note_executor(self, is_inline: bool) -> None:
        """What appears while workers run was put there by the user, and so is no such handle."""
        known = () if is_inline else self._before.items()
        self._last_inline = {key: dict(vars(each)) for key, (each, _) in known}

    def without_handles(self, obj: object, fails: Callable[[Any], bool]) -> dict[str, Any] | None:
        """The object's attributes without the handles opened since, or None if it opened none."""
        if id(obj) not in self._before:
            return None
        was_none, now = self._before[id(obj)][1], vars(obj)
        inline = self._last_inline.get(id(obj), now)
        new = (k for k, value in now.items() if was_none.get(k, True) and inline.get(k) is value)
        if not (opened := {k for k in new if fails(now[k])}):
            return None
        return {
            k: None if k in opened else v
            for k, v in now.items()
            if k in was_none or k not in opened
        }
