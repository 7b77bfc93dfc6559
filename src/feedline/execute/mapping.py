"""A function over an iterator's items, run through the ordered queue."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from feedline.execute.protocol import WorkerContext
from feedline.execute.queue import OrderedQueue
from feedline.execute.tasks import Each
from feedline.execute.tuning import Tuner


def ordered_map(
    executor: Tuner, function: Callable[[WorkerContext, Any], Any], items: Iterable[Any]
) -> Iterator[Any]:
    """`function(context, item)` for each item, in order. An error is raised in its item's place."""
    queue, items = OrderedQueue[Each](executor), iter(items)
    try:
        while True:
            size = queue.task_size if executor.workers else 1
            while queue.room > 0 and (group := list(itertools.islice(items, size))):
                queue.submit(Each(function, group))
            if not queue:
                return
            began = executor.clock()
            _, outcome = queue.take()
            if outcome.error is not None:
                raise outcome.error
            if executor.is_measuring:
                executor.observe(outcome, executor.clock() - began)
            yield from outcome.results
    finally:
        queue.cancel()
