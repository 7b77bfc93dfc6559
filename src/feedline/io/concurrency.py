"""Many requests in flight. Their number is separate from that of the workers that use the CPU."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from feedline.execute.prefetch import Prefetch
from feedline.execute.threads import Threads

T = TypeVar("T")
R = TypeVar("R")
WIDTH = 16
"""How many requests one call keeps in flight."""


def concurrently(
    function: Callable[[T], R],
    items: Iterable[T],
    width: int | Callable[[], int] = WIDTH,
    ahead: int | None = None,
) -> Generator[R, None, None]:
    """`function(item)` for each item, in order, on up to `width` threads. One is the caller's.

    At most `ahead` results are under way or waiting: by default, twice the width.
    """
    threads = Threads(None, 0, None, who="reading a file")
    with contextlib.closing(Prefetch(threads)) as queue:
        for item in items:
            most = width() if callable(width) else width
            if most > 1:
                threads.resize(threads.workers + (threads.workers < most))
                queue.ask(lambda _, item: function(item), item)
            while queue and (most <= 1 or len(queue) >= (ahead or 2 * most)):
                yield queue.oldest()
            if most <= 1:
                yield function(item)
        while queue:
            yield queue.oldest()
