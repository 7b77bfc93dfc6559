"""A function over an iterator's items, run through the ordered queue."""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from feedline.execute.context import current
from feedline.execute.protocol import WorkerContext
from feedline.execute.queue import OrderedQueue
from feedline.execute.tasks import Each
from feedline.execute.tuning import Tuner
from feedline.execute.watch import IDLE, SAMPLE, WAITS_FOR_WORKERS

_FILL_SECONDS = 0.02


def ordered_map(
    executor: Tuner,
    function: Callable[[WorkerContext, Any], Any],
    items: Iterable[Any],
    may_read_ahead: Callable[[], bool] = lambda: True,
) -> Generator[Any, None, None]:
    """`function(context, item)` for each item, in order. An error is raised in its item's place."""
    queue, items = OrderedQueue[Each](executor), iter(items)
    try:
        while True:
            reads_ahead = may_read_ahead()
            if executor.workers and reads_ahead:
                _fill(queue, function, items)
            elif not queue:
                for item in itertools.islice(items, 1):
                    queue.submit(Each(function, [item]))
            if not queue:
                return
            began, marker = executor.clock(), current.state.marker
            marker[SAMPLE] = WAITS_FOR_WORKERS
            try:
                _, outcome = queue.take()
            finally:
                marker[SAMPLE] = IDLE
            if outcome.error is not None:
                raise outcome.error
            if reads_ahead and executor.is_measuring:
                executor.observe(outcome, executor.clock() - began)
            yield from outcome.results
    finally:
        queue.cancel()


def _fill(queue: OrderedQueue[Each], function: Callable[..., Any], items: Iterator[Any]) -> None:
    """Tops the queue up, but does not hold a finished result back for items that come slowly."""
    deadline, is_late = time.perf_counter() + _FILL_SECONDS, False
    while queue.room > 0 and not (is_late and queue.peek()):
        group = []
        for item in itertools.islice(items, queue.task_size):
            group.append(item)
            if is_late := time.perf_counter() > deadline:
                break
        if not group:
            return
        queue.submit(Each(function, group))
