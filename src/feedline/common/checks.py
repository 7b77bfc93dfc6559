"""Argument checks, and the wording that errors share."""

import importlib
import inspect
import operator
import os
import reprlib
import sys
import warnings
from collections.abc import Callable, Collection
from types import FunctionType, MethodType
from typing import Any, TypeVar

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def brief(value: object) -> str:
    return reprlib.repr(value)


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def whole(name: str, value: Any, minimum: int | None = 0) -> int:
    """`value` as a Python int of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {brief(value)}")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def whole_or_auto(name: str, value: Any) -> int | None:
    """A count, or None for "auto"."""
    if not isinstance(value, str):
        return whole(name, value)
    if value != "auto":
        raise ValueError(f"{name} must be an integer or 'auto', not {value!r}")
    return None


def seconds(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"{name} must be a positive number of seconds or None, not {brief(value)}")
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool) and getattr(value, "dtype", None) != "bool":
        raise TypeError(f"{name} must be True or False, not {brief(value)}")
    return bool(value)


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, choices))}, not {brief(value)}"
        )
    return value


def function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {brief(value)}")
    checked: Callable[..., Any] = value
    return checked


def function_or_none(name: str, value: Any, *parameters: str) -> Callable[..., Any] | None:
    """Checks for None or a function that takes `parameters`, before a worker fails on it."""
    if value is None:
        return None
    # Other callables may report a wrong signature, so they are not checked.
    if type(value) in (FunctionType, MethodType, type):
        try:
            inspect.signature(value, follow_wrapped=False).bind(*parameters)
        except ValueError:  # Many built-in classes have no signature.
            pass
        except TypeError:
            hint = f". Pass {value.__name__}(...), not the class" if type(value) is type else ""
            raise TypeError(
                f"{name} is called as fn({', '.join(parameters)}), "
                f"which {name_of(value)} does not take{hint}"
            ) from None
    return function(name, value)


def field_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise TypeError(f"{name} names the field to add, as in {name}={name!r}; got {brief(value)}")
    return value


def needs(module: str, purpose: str, package: str | None = None) -> Any:
    """Imports an optional dependency, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        install = f"pip install {package or module.partition('.')[0]}"
        raise ImportError(f"{purpose} needs a package that is not installed: {install}") from error


def blame(error: Exception, where: str) -> Exception:
    """`error` with a note of where it arose, ready to be raised again."""
    if isinstance(error, StopIteration):
        # The caller's loop would mistake a StopIteration for the end of the epoch.
        cause, error = error, RuntimeError(f"StopIteration was raised {where}")
        error.__cause__ = cause
    else:
        error.add_note(f"Raised {where}")
    return error


class blaming:
    """Applies `blame` to a `with` block. @contextmanager could not replace a StopIteration."""

    def __init__(self, where: str) -> None:
        self._where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and (blamed := blame(error, self._where)) is not error:
            raise blamed


def warn(message: str) -> None:
    """From Python 3.12 on, the warning points at the user's line, however deep its cause."""
    if sys.version_info >= (3, 12):
        warnings.warn(message, skip_file_prefixes=(_PACKAGE,), stacklevel=2)
    else:
        warnings.warn(message, stacklevel=2)
