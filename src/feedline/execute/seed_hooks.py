"""Objects with generators of their own and a method that seeds them.

Albumentations' transforms have `set_random_seed`, and MONAI's have `set_random_state`.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from feedline.common.generators import derive, state_of
from feedline.execute.reach import is_generator, reach


def has_seed_hook(value: object) -> bool:
    """A dataset's own method of that name may shuffle its rows, so only transforms' count."""
    kind = type(value)
    hook = getattr(kind, "set_random_seed", None) or getattr(kind, "set_random_state", None)
    if not (inspect.isfunction(hook) and (callable(value) or hook.__module__.startswith("monai."))):
        return False
    return hook.__name__ == "set_random_seed" or "seed" in inspect.signature(hook).parameters


def generators_of(owner: object) -> list[Any]:
    """Those among its attributes. MONAI's transforms share their class's until they are seeded."""
    places = (getattr(each, "__dict__", {}) for each in (owner, *type(owner).__mro__))
    return [value for place in places for value in list(place.values()) if is_generator(value)]


class SeedHooks:
    """Seeds all such objects that the roots reach. They are looked for once."""

    def __init__(self, *roots: object) -> None:
        self.found = _hooked(roots)
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def seed(self, key: int) -> None:
        if not self._before:
            attributes = (getattr(owner, "__dict__", {}) for owner, _, _ in self.found)
            self._before = [(own, _seed_attributes(own)) for own in attributes]
        for owner, *numbers in self.found:
            seed = derive(key, "hook", *numbers) >> 33
            if hasattr(owner, "set_random_seed"):
                owner.set_random_seed(seed)
            else:
                owner.set_random_state(seed=seed)

    def restore(self) -> None:
        """Gives the objects back the generators that they had before they were seeded."""
        while self._before:
            attributes, before = self._before.pop()
            attributes.update(before)


def _seed_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    return {k: value for k, value in attributes.items() if k == "seed" or is_generator(value)}


def _hooked(roots: Iterable[object]) -> list[tuple[Any, int, int]]:
    """Each pipeline and then its members, each with two numbers that set its seed apart.

    The members get seeds of their own, as Albumentations would give all the same one. Pipelines
    that the user has seeded alike, such as an image's and its mask's, stay alike.
    """
    owners = _reached(*roots)
    members = {id(owner): _reached(owner) for owner in owners}
    found: dict[int, tuple[Any, int, int]] = {}
    groups: dict[object, int] = {}
    for owner in sorted(owners, key=lambda each: -len(members[id(each)])):
        if id(owner) not in found:
            own = filter(is_generator, getattr(owner, "__dict__", {}).values())
            group = groups.setdefault(tuple(map(state_of, own)) or id(owner), len(groups))
            for number, member in enumerate(members[id(owner)]):
                found.setdefault(id(member), (member, group, number))
    return list(found.values())


def _reached(*roots: object) -> list[Any]:
    return [part.value for part in reach(*roots) if has_seed_hook(part.value)]
