"""What a worker takes over from the training process, since it imports the user's modules anew."""

import contextlib
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from feedline.execute.reach import Part, is_generator


class Variable(NamedTuple):
    """A variable of a module, or of a class in it."""

    module: str
    owner: str
    """The qualified name of the class, or "" for the module itself."""
    name: str


class Settings(NamedTuple):
    """The state of the training process that a job depends on, but does not hold."""

    path: list[str]
    argv: list[str]
    torch_dtype: str | None
    variables: dict[Variable, bytes]
    """Each has a pickle of its own, so that one which fails does not spoil the others."""

    @classmethod
    def here(cls, variables: dict[Variable, bytes]) -> "Settings":
        torch = sys.modules.get("torch")
        dtype = str(torch.get_default_dtype()).removeprefix("torch.") if torch else None
        return cls(sys.path, sys.argv, dtype, variables)

    def apply(self) -> None:
        sys.path += [folder for folder in self.path if folder not in sys.path]
        sys.argv = self.argv
        if self.torch_dtype not in (None, "float32"):
            import torch

            torch.set_default_dtype(getattr(torch, self.torch_dtype))

    def set_variables(
        self, loads: Callable[[bytes], Any], dumps: Callable[[Any], bytes | None]
    ) -> None:
        """Sets, and forgets, those of the modules that are imported by now. No other is needed.

        A value that pickles as the worker's own does is left alone, as it may be a sentinel.
        """
        while due := [each for each in self.variables if each.module in sys.modules]:
            for variable in due:
                data = self.variables.pop(variable)
                with contextlib.suppress(Exception):  # The worker then keeps its own value.
                    owner = _owner(variable.module, variable.owner)
                    value, own = loads(data), vars(owner).get(variable.name, self)
                    if own is self or (known := dumps(own)) is None or known != dumps(value):
                        setattr(owner, variable.name, value)


def variables_of(parts: Iterable[Part]) -> dict[Variable, Any]:
    """Those that the parts reach in modules and classes which a worker gets by importing them."""
    return {
        variable: value
        for part in parts
        for variable, value in _variables(part)
        if variable.module != "__main__" and _is_setting(variable, value)
    }


def _variables(part: Part) -> Iterator[tuple[Variable, Any]]:
    owner = part.value
    if part.variables is None or isinstance(owner, enum.EnumMeta):
        return
    if type(owner) is types.FunctionType:
        module = owner.__globals__.get("__name__", "")
        if getattr(sys.modules.get(module), "__dict__", None) is owner.__globals__:
            names = (name for name in part.used_globals if name in owner.__globals__)
            yield from ((Variable(module, "", name), owner.__globals__[name]) for name in names)
    elif issubclass(type(owner), type | types.ModuleType):
        is_class = isinstance(owner, type)
        module, inner = (owner.__module__, owner.__qualname__) if is_class else (owner.__name__, "")
        with contextlib.suppress(AttributeError, KeyError):  # It goes by value, with its variables.
            if _owner(module, inner) is owner:
                variables = list(part.variables.items())
                yield from ((Variable(module, inner, name), value) for name, value in variables)


def _owner(module: str, qualified_name: str) -> Any:
    return functools.reduce(getattr, filter(None, qualified_name.split(".")), sys.modules[module])


def _is_setting(variable: Variable, value: Any) -> bool:
    """False for what the import itself defines, and for a generator, whose copies would repeat."""
    kind = type(value)
    if kind is types.FunctionType or issubclass(kind, type):
        defined_as = f"{variable.owner}.{variable.name}".lstrip(".")
        return (value.__module__, value.__qualname__) != (variable.module, defined_as)
    is_code = issubclass(kind, types.ModuleType) or hasattr(kind, "__get__")
    return not (is_code or variable.name.startswith("__") or is_generator(value))
