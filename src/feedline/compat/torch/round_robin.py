"""An IterableDataset's epoch: one batch from each worker in turn, until all have ended."""

import collections
import contextlib
import itertools
from typing import Any

from feedline.compat.torch.collation import for_later
from feedline.compat.torch.epoch_start import EpochStart
from feedline.compat.torch.iterated import Made, NextBatches
from feedline.compat.torch.sampler_plan import END, NO_ROWS
from feedline.engine.engine import LoaderEngine
from feedline.engine.position import Taken
from feedline.execute.buffers import Pool
from feedline.execute.protocol import WorkerContext
from feedline.execute.queue import OrderedQueue
from feedline.execute.watch import blank_marker
from feedline.plan.task import Cursor, StepTask

_MOST_BATCHES = 256


class RoundRobin:
    """Only the workers know how many batches each has, so each has a queue of its own."""

    def __init__(
        self,
        engine: LoaderEngine,
        start: EpochStart,
        loader: Any,
        workers: dict[str, Any],
        given: int,
    ) -> None:
        """`workers` says whose turn it is, and each one's place. Its places are kept up to date."""
        self._engine, self._setup, self._given = engine, start.setup, given
        self._turn: int = workers["turn"]
        self._places: list[dict[str, Any]] = workers["places"]
        self._undo: list[tuple[int, int, dict[str, Any]]] = []
        """For each batch of the latest task: the turn before it, its worker and its place then."""
        # The loader itself is not kept: in a cycle, its workers would outlive its last reference.
        self._batching = loader.batch_size, loader.drop_last
        self._claimed_rows = loader._IterableDataset_len_called
        self._here: tuple[NextBatches, WorkerContext] | None = None
        if not loader.num_workers:
            at_start = start.generators() if given else None
            task = NextBatches(0, start.setup, self._places[0], 1, *self._batching, at_start)
            self._here = (
                task,
                WorkerContext(engine.step, "inline", 0, 1, Pool().alloc, blank_marker()),
            )
        self._queues = [OrderedQueue[NextBatches](engine.executor) for _ in self._places]
        self._ready = [collections.deque[Made | BaseException]() for _ in self._places]
        self._running = set(range(len(self._places)))
        # By default a task holds many batches. A number that the user gave counts single ones.
        ahead = engine.options.executor.prefetch
        self._most = _MOST_BATCHES if ahead is None else 1
        self._depth = 2 if ahead is None else ahead // len(self._places)

    def __del__(self) -> None:
        for queue in self._queues:
            queue.cancel()

    def take(self, cursor: Cursor) -> Taken:
        """Waits for one batch, and adds those after it that are at hand."""
        places, batches, cuts, turn = self._places, list[Any](), [0], self._turn
        self._undo = []
        while self._running:
            if (number := self._turn) not in self._running:
                self._turn = (number + 1) % len(places)
                continue
            if batches and not _is_batch(next(iter(self._ready[number]), None), places[number]):
                self._turn = turn
                break
            made, place = self._next_of(number), places[number]
            self._turn = (number + 1) % len(places)
            if isinstance(made, BaseException):  # As in PyTorch, the next call goes on after it.
                places[number] = {**place, "given": place["given"] + 1}
                self._given += 1
                raise made
            places[number] = {**place, **made.place}
            if place["first"] not in (None, places[number]["first"]):
                self._ready[number].appendleft(made)
                self._turn, places[number] = number, place
                raise RuntimeError(
                    "the IterableDataset began with another record when it was read again, so "
                    "records would repeat or be missed. Give it a fixed seed, or a state_dict"
                )
            if not made.rows:
                self._running.remove(number)
                continue
            places[number]["given"] = made.number + 1
            self._undo.append((turn, number, place))
            turn = self._turn
            batches.append(made.batch)
            cuts.append(cuts[-1] + made.rows)
        self._given += len(batches)
        if self._claimed_rows is not None and len(places) > 1:
            self._require_split()
        end = Cursor(0, self._given, self._given) if batches else END
        return StepTask(cursor, end, 1, NO_ROWS, cuts, cuts[-1]), batches

    def upcoming(self, most: int) -> list[Any]:
        ready, queue = self._ready[self._turn], self._queues[self._turn]
        with contextlib.suppress(Exception):  # A failure is reported when its batch is due.
            if not ready and queue and (outcome := for_later(queue.peek, 0)) and outcome.results:
                ready = outcome.results[0]
        first = itertools.islice(ready, min(most, 1))
        return [made.batch for made in first if isinstance(made, Made) and made.rows]

    def after_error(self, cursor: Cursor) -> Cursor:
        return Cursor(0, self._given, self._given)

    def saved(self, given: int) -> dict[str, Any]:
        turn, places = self._turn, [*self._places]
        for turn, number, place in self._undo[::-1][: self._given - given]:  # noqa: B007
            places[number] = place
        return {"latest keys": None, "workers": {"turn": turn, "places": places}}

    def _require_split(self) -> None:
        is_copied = len({place["first"] for place in self._places}) == 1
        if (
            is_copied
            and (self._given - len(self._places)) * (self._batching[0] or 1) > self._claimed_rows
        ):
            raise RuntimeError(
                f"the IterableDataset has a length of {self._claimed_rows}, but each of the "
                f"{len(self._places)} workers gives all of its records. Split them by "
                "torch.utils.data.get_worker_info(), or pass num_workers=1"
            )

    def _next_of(self, number: int) -> Made | BaseException:
        ready, queue = self._ready[number], self._queues[number]
        if self._here and not ready:
            task, context = self._here
            task.place = self._places[0]
            return task.one_here(context)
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
                _, outcome = for_later(queue.take)
                self._top_up(number, self._depth)
            except BaseException:
                self._engine.close()  # A Ctrl-C may have left a message half sent.
                raise
            if outcome.error is not None and not outcome.results:  # No batch was used up.
                raise outcome.error
            ready += [*outcome.results[0], *filter(None, [outcome.error])]

    def _top_up(self, number: int, depth: int) -> None:
        queue = self._queues[number]
        while len(queue) < depth:
            how = self._most, *self._batching, None
            queue.submit(NextBatches(number, self._setup, self._places[number], *how))


def _is_batch(made: Made | BaseException | None, place: dict[str, Any]) -> bool:
    """Whether it is the worker's next batch, and will be taken without a wait or an error."""
    if not (isinstance(made, Made) and made.rows and made.number >= place["given"]):
        return False
    return place["first"] in (None, made.place.get("first", place["first"]))
