"""Many requests in flight. Their number is separate from that of the workers that use the CPU."""

import contextlib
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from feedline.execute.queue import OrderedQueue
from feedline.execute.tasks import Each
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
    queue = OrderedQueue[Each](threads)

    def oldest() -> R:
        _, outcome = queue.take()
        if outcome.error is not None:
            raise outcome.error
        result: R = outcome.results[0]
        return result

    with contextlib.closing(threads):
        try:
            for item in items:
                threads.resize(min(threads.workers + 1, width))
                queue.submit(Each(lambda _, item: function(item), [item]))
                if len(queue) >= (ahead or 2 * width):
                    yield oldest()
            while queue:
                yield oldest()
        finally:
            queue.cancel()
