"""The loop that runs a task's items, and the plainest task."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, Self

from feedline.common import checks
from feedline.execute.protocol import Outcome, WorkerContext
from feedline.execute.watch import BATCH

# A task should outweigh its planning and hand-off, yet keep latency and cache use low.
IDEAL_SECONDS = {"inline": 0.004, "thread": 0.002, "process": 0.06, "ray": 0.06}
# A task this much over its ideal time stops early, because its items have become costlier.
_OVERTIME_SECONDS = 0.1


class Incomplete(Exception):
    """Raised by an item that failed part of the way, to hand over what it had made by then."""

    def __init__(self, result: Any, error: Exception) -> None:
        self.result, self.error = result, error


def run_items(
    context: WorkerContext,
    count: int,
    make: Callable[[int], Any],
    where: Callable[[int], str] | None = None,
) -> Outcome:
    """`make(index)` for each item, until one fails or the task runs long.

    `where(index)` words the note on an item's error.
    """
    outcome, began = Outcome([]), time.perf_counter()
    ideal = IDEAL_SECONDS[context.executor]
    for index in range(count):
        context.marker[BATCH] = index
        try:
            outcome.results.append(make(index))
        except Incomplete as partial:
            outcome.results.append(partial.result)
            outcome.error, outcome.cut_short = partial.error, True
        except Exception as error:
            outcome.error = checks.blame(error, where(index)) if where else error
        spent = time.perf_counter() - began
        outcome.load = spent / ideal
        if outcome.error is not None or spent > ideal + _OVERTIME_SECONDS:
            break
    return outcome


@dataclasses.dataclass(slots=True)
class Each:
    """A task that calls `function(context, item)` for each of its items."""

    function: Callable[[WorkerContext, Any], Any]
    items: list[Any]
    worker: int | None = None

    def __len__(self) -> int:
        return len(self.items)

    def part(self, first: int, last: int) -> Self:
        return dataclasses.replace(self, items=self.items[first:last])

    def run(self, context: WorkerContext) -> Outcome:
        return run_items(context, len(self), lambda n: self.function(context, self.items[n]))
