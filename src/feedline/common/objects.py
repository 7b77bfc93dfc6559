"""Looks inside the user's objects."""

import collections
import types
from collections.abc import Iterator

_MOST_OBJECTS = 2000
_LONGEST_LIST = 256
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


def instances_in(root: object) -> Iterator[object]:
    """The objects that attributes and short lists lead to, nearest first, up to a limit."""
    waiting, seen = collections.deque([root]), set()
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        node = waiting.popleft()
        if isinstance(node, list | tuple):
            waiting += node if len(node) <= _LONGEST_LIST else ()
        elif type(node).__dictoffset__ and not isinstance(node, _CODE) and id(node) not in seen:
            seen.add(id(node))
            waiting += vars(node).values()
            yield node


def is_a(thing: object, class_name: str) -> bool:
    """`isinstance` by name, which spares importing the library that defines the class."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)
