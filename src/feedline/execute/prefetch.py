"""Calls that run ahead on threads of their own, and whose results are taken in order."""

import os
from collections.abc import Callable
from typing import Any

from feedline.execute.protocol import Executor, WorkerContext
from feedline.execute.queue import OrderedQueue
from feedline.execute.tasks import Each


class Prefetch(OrderedQueue[Each]):
    """A queue of single calls, `function(context, item)`. It owns its executor."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(executor)
        self._process = os.getpid()

    def ask(self, function: Callable[[WorkerContext, Any], Any], item: Any = None) -> None:
        self.submit(Each(function, [item]))

    def oldest(self) -> Any:
        """Waits for the oldest call, and gives its result or raises its error."""
        _, outcome = self.take()
        if outcome.error is not None:
            raise outcome.error
        return outcome.results[0]

    def close(self, last: Callable[[WorkerContext, Any], Any] | None = None) -> None:
        """Drops the calls that have not begun. `last` runs after those that have."""
        if self._process == os.getpid():  # In a forked child, the threads are the parent's.
            self.cancel()
            if last:
                self.ask(last)
            self.executor.close()
