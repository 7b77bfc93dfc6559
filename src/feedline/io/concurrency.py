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
    function: Callable[[T], R], items: Iterable[T], width: int = WIDTH, ahead: int | None = None
) -> Generator[R, None, None]:
    """`function(item)` for each item, in order, on up to `width` threads.

    At most `ahead` results are under way or waiting: by default, twice the width.
    """
    threads = Threads(None, 0, None, who="reading a file")
    with contextlib.closing(Prefetch(threads)) as queue:
        for item in items:
            threads.resize(min(threads.workers + 1, width))
            queue.ask(lambda _, item: function(item), item)
            if len(queue) >= (ahead or 2 * width):
                yield queue.oldest()
        while queue:
            yield queue.oldest()
