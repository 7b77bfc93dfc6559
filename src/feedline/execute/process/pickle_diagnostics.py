"""Names the part of an object that cannot be pickled."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from feedline.common import checks


def find_unpicklable(root: object, fails: Callable[[Any], bool]) -> str:
    """The path to the unpicklable part, such as `MyData.files['a']`, from the first user object."""
    path, node, seen = "", root, {id(root)}
    while True:
        for step, part in _parts(node):
            if id(part) not in seen and fails(part):
                is_ours = type(node).__module__.startswith("feedline.")
                if path or not (is_ours or isinstance(node, dict | list | tuple)):
                    path = (path or checks.name_of(node)) + step
                node = part
                seen.add(id(part))
                break
        else:
            return f"{path} (a {type(node).__name__})" if path else f"a {type(node).__name__}"


def _parts(node: object) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        yield from ((f"[{key!r}]", value) for key, value in node.items())
    elif isinstance(node, list | tuple):
        yield from ((f"[{index}]", value) for index, value in enumerate(node))
    elif isinstance(node, types.FunctionType):
        used = inspect.getclosurevars(node)
        yield from ((f" -> {name}", v) for name, v in {**used.globals, **used.nonlocals}.items())
    elif isinstance(node, types.MethodType):
        yield ".__self__", node.__self__
    elif isinstance(node, functools.partial):
        yield from ((f".{name}", getattr(node, name)) for name in ("func", "args", "keywords"))
    else:
        yield from ((f".{name}", value) for name, value in getattr(node, "__dict__", {}).items())
        if not isinstance(node, type):
            yield "", type(node)
