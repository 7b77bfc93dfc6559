"""A property that gives way to an attribute of the same name."""

import functools
from typing import Any, TypeVar

T = TypeVar("T")


class overridable(functools.cached_property[T]):
    """For names that a released subclass may already assign. The value is never kept."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else self.func(instance)
