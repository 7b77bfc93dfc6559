"""An IterableDataset's epoch: one batch from each worker in turn, until all have ended."""

import collections
import contextlib
import copy
import itertools
from typing import Any

from feedline.common import checks
from feedline.compat.torch.collation import for_later
from feedline.compat.torch.iterated import Made, NextBatches
from feedline.compat.torch.progress import Progress
from feedline.engine.engine import LoaderEngine
from feedline.execute.queue import OrderedQueue

_MOST_BATCHES = 256


class RoundRobin:
    """It keeps `progress.workers` up to date: whose turn it is, and each worker's place."""

    def __init__(self, engine: LoaderEngine, loader: Any, progress: Progress) -> None:
        self._engine, self._progress = engine, progress
        # The loader itself is not kept: in a cycle, its workers would outlive its last reference.
        self._batching, self._has_workers = (
            (loader.batch_size, loader.drop_last),
            loader.num_workers,
        )
        self._before_latest: tuple[int, dict[str, Any]] | None = None
        self._places: list[dict[str, Any]] = progress.workers["places"]
        self._queues = [OrderedQueue[NextBatches](engine.executor) for _ in self._places]
        self._ready = [collections.deque[Made | BaseException]() for _ in self._places]
        self._running = set(range(len(self._places)))
        self.given = progress.given
        # By default a task holds many batches. A number that the user gave counts single ones.
        ahead = engine.options.executor.prefetch
        self._most = _MOST_BATCHES if ahead is None else 1
        self._depth = 2 if ahead is None else ahead // len(self._places)

    def __del__(self) -> None:
        for queue in self._queues:
            queue.cancel()

    def take(self) -> tuple[Any, int] | None:
        """The next batch and its number of rows, or None at the end."""
        state = self._progress.workers
        while self._running:
            if (number := state["turn"]) not in self._running:
                state["turn"] = (number + 1) % len(self._places)
                continue
            made, place = self._next_of(number), self._places[number]
            state["turn"] = (number + 1) % len(self._places)
            if isinstance(made, BaseException):  # As in PyTorch, the next call goes on after it.
                place["given"], self.given = place["given"] + 1, self.given + 1
                raise made
            if place["first"] not in (None, made.place.get("first", place["first"])):
                checks.warn(
                    "The IterableDataset began with another record when it was read again, so "
                    "records may repeat or be missed. Give it a fixed seed, or a state_dict"
                )
            self._before_latest = number, place.copy()
            place.update(made.place)
            if made.rows:
                place["given"], self.given = made.number + 1, self.given + 1
                return made.batch, made.rows
            self._running.remove(number)
        return None

    def upcoming(self) -> list[Any]:
        """The next batch, if it is made."""
        number = self._progress.workers["turn"]
        ready, queue = self._ready[number], self._queues[number]
        with contextlib.suppress(Exception):  # A failure is reported when its batch is due.
            if not ready and queue and (outcome := for_later(queue.peek, 0)) and outcome.results:
                ready = outcome.results[0]
        first = itertools.islice(ready, 1)
        return [made.batch for made in first if isinstance(made, Made) and made.rows]

    def workers_before_latest(self) -> dict[str, Any]:
        workers = dict(self._progress.workers, places=[*self._places])
        if self._before_latest:
            number, place = self._before_latest
            workers["turn"], workers["places"][number] = number, place
        return copy.deepcopy(workers)

    def _next_of(self, number: int) -> Made | BaseException:
        ready, queue = self._ready[number], self._queues[number]
        while True:
            while ready:
                made = ready.popleft()
                if isinstance(made, BaseException) or made.number >= self._places[number]["given"]:
                    return made
            try:
                self._engine.start()
                for other in self._running:
                    self._top_up(other, self._depth)
                self._top_up(number, 1)
                _, outcome = for_later(queue.take) if self._has_workers else queue.take()
                self._top_up(number, self._depth)
            except BaseException:
                self._engine.close()  # A Ctrl-C may have left a message half sent.
                raise
            if outcome.error is not None and not outcome.results:  # No batch was used up.
                raise outcome.error
            ready += [*outcome.results[0], *filter(None, [outcome.error])]

    def _top_up(self, number: int, depth: int) -> None:
        progress, queue = self._progress, self._queues[number]
        while len(queue) < depth:
            at_start = progress.at_start if progress.given and not self._has_workers else None
            how = self._most, *self._batching, at_start
            queue.submit(NextBatches(number, progress.setup, dict(self._places[number]), *how))
