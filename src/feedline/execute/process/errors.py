"""Carries an exception out of a worker process with its type and traceback."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple


class WorkerTraceback(Exception):
    """Set as the cause of an error from a worker, to show where it was raised there."""


class PackedError(NamedTuple):
    """An exception in a form that can be sent between processes."""

    attempts: list[bytes]
    """Alternative pickles of the error, from the most complete to the simplest."""
    message: str
    traceback: str


def pack_error(error: BaseException, dumps: Callable[[Any], bytes]) -> PackedError:
    kind, notes = type(error), {"__notes__": getattr(error, "__notes__", [])}
    attributes = {}
    for name, value in vars(error).items():
        with contextlib.suppress(Exception):
            dumps(value)
            attributes[name] = value
    attempts = []
    # Pickle calls __init__ with .args, which many exception classes do not accept.
    for form in (
        error,
        (kind, error.args, attributes),
        (kind, (str(error),), attributes),
        (RuntimeError, (f"{kind.__name__}: {error}",), notes),
    ):
        with contextlib.suppress(Exception):
            attempts.append(dumps(form))
    return PackedError(attempts, str(error), "".join(traceback.format_exception(error)))


def unpack_error(
    packed: PackedError, loads: Callable[[bytes], Any] = pickle.loads
) -> BaseException:
    built: list[BaseException] = []
    for attempt in packed.attempts:
        with contextlib.suppress(Exception):
            error = loads(attempt)
            if isinstance(error, tuple):
                kind, args, attributes = error
                error = kind.__new__(kind)
                error.args = args
                vars(error).update(attributes)
            says_the_same = str(error) == packed.message
            built.insert(0 if says_the_same else len(built), error)
            if says_the_same:
                break
    built[0].__cause__ = WorkerTraceback("\n" + packed.traceback.rstrip())
    return built[0]
