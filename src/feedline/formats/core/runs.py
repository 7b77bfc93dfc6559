"""What a format gives when a file is read from front to back."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias

from feedline.formats.core.options import Options
from feedline.io.listing import Listing


class Run(NamedTuple):
    """Consecutive samples of one file."""

    start: Any
    """Where to begin reading to get them again. Saved states hold it, so it is JSON-safe."""
    samples: Iterable[Any]
    """Runs are fetched on a thread of their own. Work in Python is best left to this iterable."""


class BadRecord(NamedTuple):
    """Takes the place of a sample that cannot be read, to be an error at its own step."""

    problem: str


FileRuns: TypeAlias = Generator[Run, None, None]
ReadRuns: TypeAlias = Callable[[Listing, Options, Any], FileRuns]
"""Takes the listing of one file, and a run's `start` or None."""
