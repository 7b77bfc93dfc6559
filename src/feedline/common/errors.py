"""Tells the errors of one bad sample from those that `Skip` must let through."""

from typing import TypeVar

E = TypeVar("E", bound=BaseException)


def unskippable(error: E) -> E:
    """Marks an error, such as an outage, that says nothing about the sample being read."""
    vars(error)["is_unskippable"] = True  # Unlike a subclass, this suits every built-in type.
    return error


def is_unskippable(error: BaseException) -> bool:
    cause = error.__cause__
    return "is_unskippable" in vars(error) or (
        cause is not None and "is_unskippable" in vars(cause)
    )
