"""What a job can reach: attributes, items, closures, and the variables of the user's code."""

import collections
import contextlib
import functools
import itertools
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.common import checks
from feedline.common.objects import is_a
from feedline.common.tensors import is_tensor

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
LONG = 256
"""Of a container with more items, only this many are searched, evenly spaced."""
_MANY_OBJECTS = 20_000
_FEW_ITEMS = 8
"""Takes the place of LONG once a search has met _MANY_OBJECTS, which bounds its cost."""
_STANDARD_LIBRARY = os.path.dirname(random.__file__)
_LINKS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(id)): ("__wrapped__",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Part(NamedTuple):
    """One object that a job reaches."""

    value: Any
    path: str
    """How it is reached, such as `MyData.files['a']`. Empty within Feedline's own objects."""
    variables: Mapping[str, Any] | None = None
    """Its `__dict__`, if the user may set what is in it."""
    readers: Iterable[Callable[[], Any]] = ()
    """Each reads one more place that the user may set, such as a slot or a closure's variable."""


def reach(
    *roots: object, as_pickled: bool = False, without: Iterable[object] = ()
) -> Iterator[Part]:
    """Each object once, nearest first. Numbers and text are left out.

    as_pickled: leave out what Feedline's own objects have opened or kept for themselves.
    without: objects to leave out, with all that only they lead to.
    """
    waiting: collections.deque[tuple[str, Any]] = collections.deque(("", root) for root in roots)
    seen = {id(each): each for each in without}  # It holds them, so that no id is used twice.
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            most = LONG if len(seen) < _MANY_OBJECTS else _FEW_ITEMS
            try:
                part, below = examine(value, path, most, as_pickled)
            except Exception:  # A proxy may raise at any question, and then has no parts.
                continue
            waiting += (each for each in below if type(each[1]) not in ATOMS)
            yield part


def examine(
    value: Any, path: str, most: int = LONG, as_pickled: bool = False
) -> tuple[Part, list[tuple[str, Any]]]:
    """The object as a part, and the path and value of each object that it leads to."""
    kind = type(value)
    if kind is types.FunctionType:
        return _function(value, path)
    if kind in _LINKS:
        links = [(path or checks.name_of(value), getattr(value, name)) for name in _LINKS[kind]]
        return Part(value, path), links
    if issubclass(kind, type | types.ModuleType):
        return _namespace(value, path)
    below = _items(value, path, most) if issubclass(kind, CONTAINERS) else []
    if kind in CONTAINERS or _is_opaque(value):
        return Part(value, path), below
    is_ours = kind.__module__.startswith("feedline.")
    if is_ours and not callable(value):
        state = _pickled_state(value) if as_pickled else object.__getstate__(value)
        return Part(value, ""), below + [("", each) for each in _values(state)]
    path = path or kind.__name__
    below.append((path, kind))
    variables, slots = getattr(value, "__dict__", None) if kind.__dictoffset__ else None, {}
    with contextlib.suppress(TypeError):  # A native type may refuse.
        if isinstance(state := object.__getstate__(value), tuple):
            slots = state[1]
    variables = variables if isinstance(variables, dict) else None
    below += [(f"{path}.{name}", each) for name, each in {**(variables or {}), **slots}.items()]
    return Part(
        value, path, variables, [functools.partial(getattr, value, n) for n in slots]
    ), below


def is_users(name: object) -> bool:
    """Whether the module of this name is the user's own, and not installed."""
    if not isinstance(name, str) or name.partition(".")[0] == "feedline":
        return False
    if name == "__main__" or (module := sys.modules.get(name)) is None:
        return True
    variables: Any = getattr(module, "__dict__", {})
    place = variables.get("__file__") or next(iter(variables.get("__path__", ())), "")
    return bool(place) and "-packages" not in place and not place.startswith(_STANDARD_LIBRARY)


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state, which `random.SystemRandom` has not."""
    kinds = np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random
    torch = sys.modules.get("torch")
    is_one = issubclass(type(value), (*kinds, torch.Generator) if torch else kinds)
    return is_one and not isinstance(value, random.SystemRandom)


def _is_opaque(value: Any) -> bool:
    """Whether to pass over an object's attributes, as for a logger, which caches in them."""
    kind: Any = type(value)
    if getattr(kind, "_left_out_of_workers", False) is True or is_generator(value):
        return True
    if issubclass(kind, np.ndarray) or is_tensor(value) or is_a(value, "NDFrame"):
        return True
    is_plain = kind.__reduce__ is object.__reduce__ or kind is types.SimpleNamespace
    return not (is_plain or kind.__module__.startswith("feedline.") or is_users(kind.__module__))


def _pickled_state(value: Any) -> Any:
    kind: Any = type(value)
    # An image recipe is pickled without the user's operations, but follows their changes.
    if hasattr(kind, "made_from") and value.made_from is not None:
        return value.made_from
    if kind.__reduce__ is object.__reduce__:
        return value.__getstate__()
    return value.__reduce__()[1:]


def _values(state: Any) -> Iterator[Any]:
    """The values in the state of one of our objects: a dict, or a tuple of dicts and arguments."""
    if isinstance(state, tuple):
        for each in state:
            yield from _values(each)
    elif not isinstance(state, dict):
        yield state
    else:
        for name, value in list(state.items()):
            # A private dict may be a cache, so only what it holds counts.
            is_private = type(value) is dict and str(name).startswith("_")
            yield from (item for _, item in _items(value, "", LONG)) if is_private else [value]


def _items(container: Any, path: str, most: int) -> list[tuple[str, Any]]:
    # The base's methods are used, as a subclass may be a dataset whose items are costly.
    base: Any = next(kind for kind in CONTAINERS if isinstance(container, kind))
    step = -(-base.__len__(container) // most) or 1
    if base is dict:
        pairs = list(itertools.islice(dict.items(container), 0, None, step))
    else:
        items = list(itertools.islice(base.__iter__(container), 0, None, step))
        pairs = list(zip(itertools.count(0, step), items))
    return [(path and f"{path}[{key!r}]", item) for key, item in pairs if type(item) not in ATOMS]


def _namespace(owner: Any, path: str) -> tuple[Part, list[tuple[str, Any]]]:
    """A class or a module. Only the user's own are searched."""
    is_class = isinstance(owner, type)
    if not is_users(owner.__module__ if is_class else owner.__name__):
        return Part(owner, path), []
    below = [
        (f"{owner.__name__}.{name}", value)
        for name, value in list(vars(owner).items())
        if not name.startswith("__") or type(value) is types.FunctionType
    ]
    below += [("", base) for base in (owner.__bases__ if is_class else ())]
    return Part(owner, owner.__name__, vars(owner)), below


def _function(function: types.FunctionType, path: str) -> tuple[Part, list[tuple[str, Any]]]:
    module, path = function.__globals__.get("__name__"), path or checks.name_of(function)
    if not (is_users(module) or "<locals>" in function.__code__.co_qualname):
        return Part(function, path), []
    bind = functools.partial
    places = [(path, bind(getattr, function, n)) for n in ("__defaults__", "__kwdefaults__")]
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    places += [(f"{path} -> {name}", bind(_contents, cell)) for name, cell in cells]
    places += [(f"{module}.{n}", bind(function.__globals__.get, n)) for n in globals_used(function)]
    below = [(f"{path}.{name}", value) for name, value in vars(function).items()]
    below += [(where, read()) for where, read in places]
    return Part(function, path, vars(function), [read for _, read in places]), below


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def globals_used(function: types.FunctionType) -> list[str]:
    """The variables of its module that a function of the user's names."""
    if not is_users(function.__globals__.get("__name__")):
        return []
    return _sent_with(function.__code__, tuple(function.__globals__))


@functools.lru_cache(1024)
def _sent_with(code: types.CodeType, variables: tuple[str, ...]) -> list[str]:
    """cloudpickle sends only the variables that a function uses, so those survive a round trip."""
    import cloudpickle

    # A function of `__main__` is always sent by value.
    blanks = dict.fromkeys(variables) | {"__name__": "__main__"}
    copy = types.FunctionType(
        code, blanks, closure=tuple(types.CellType() for _ in code.co_freevars)
    )
    sent = cloudpickle.loads(cloudpickle.dumps(copy)).__globals__
    return [name for name in sent if not name.startswith("__")]
