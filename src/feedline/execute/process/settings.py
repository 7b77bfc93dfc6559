"""What a worker takes over from the training process, since it imports the user's modules anew."""

import contextlib
import enum
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from feedline.execute.reach import Part, globals_used, is_generator


class Settings(NamedTuple):
    """The state of the training process that a job depends on, but does not hold."""

    path: list[str]
    argv: list[str]
    torch_dtype: str | None
    variables: dict[str, list[bytes]]
    """By module: for each variable of it or of its classes, a pickle of (owner, name, value).
    They are apart, so that one which fails does not spoil the others."""

    @classmethod
    def here(cls, parts: Iterable[Part], dumps: Callable[[Any], bytes | None]) -> "Settings":
        """With the variables that the parts reach in modules which a worker imports."""
        variables: dict[str, list[bytes]] = {}
        for module, owner, name in dict.fromkeys(each for p in parts for each in _variables(p)):
            value = vars(owner)[name]
            if _is_setting(name, value) and (data := dumps((owner, name, value))):
                variables.setdefault(module, []).append(data)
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
        while due := [module for module in self.variables if module in sys.modules]:
            for data in self.variables.pop(due[0]):
                with contextlib.suppress(Exception):  # The worker then keeps its own value.
                    owner, name, value = loads(data)
                    own = dumps(vars(owner)[name]) if name in vars(owner) else None
                    if own is None or own != dumps(value):
                        setattr(owner, name, value)


def _variables(part: Part) -> Iterator[tuple[str, Any, str]]:
    """The module, the owner and the name of each. What goes by value carries its own."""
    owner: Any = part.value
    names: Iterable[str] = list(part.variables or ())
    if type(owner) is types.FunctionType:
        module = owner.__globals__.get("__name__", "")
        owner, names = sys.modules.get(module), globals_used(owner)
    elif issubclass(type(owner), types.ModuleType) and names:
        module = owner.__name__
    elif issubclass(type(owner), type) and not isinstance(owner, enum.EnumMeta):
        module = "__main__" if "<locals>" in owner.__qualname__ else owner.__module__
    else:
        return
    if module != "__main__" and module in sys.modules:
        yield from ((module, owner, name) for name in names if name in vars(owner))


def _is_setting(name: str, value: Any) -> bool:
    """False for what only an import can make, and for a generator, whose copies would repeat."""
    kind = type(value)
    is_code = issubclass(kind, types.ModuleType) or hasattr(kind, "__get__")
    is_other = is_code or name.startswith("__") or is_generator(value)
    return kind is types.FunctionType or not is_other
