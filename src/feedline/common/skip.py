"""The `on_error` option of loaders and caches."""

from typing import Any

from feedline.common import checks
from feedline.common.errors import is_unskippable


class Skip:
    """As `on_error=`, lets a loader or a cache go on when a sample raises.

    A loader puts marked filler in its place, and a `cache` leaves it out.

    limit: the most different samples to skip. One more is an error.
    """

    def __init__(self, limit: int) -> None:
        self._limit = checks.whole("limit", limit)


def skip_limit(on_error: Any) -> int | None:
    if isinstance(on_error, Skip):
        return on_error._limit
    if not isinstance(on_error, str) or on_error != "raise":
        raise ValueError(
            f"on_error must be 'raise' or fl.Skip(limit), not {checks.brief(on_error)}"
        )
    return None


def too_many(limit: int, latest: Any) -> RuntimeError:
    """`latest` is the `Skipped` that passed the limit."""
    path = f" ({latest.path})" if latest.path else ""
    return RuntimeError(
        f"more samples are bad than fl.Skip({limit}) allows. The latest is sample "
        f"{latest.id}{path}, with {latest.error}. The others are in loader.stats().skipped"
    )


def is_samples_fault(error: Exception) -> bool:
    return not (isinstance(error, ImportError | MemoryError) or is_unskippable(error))
