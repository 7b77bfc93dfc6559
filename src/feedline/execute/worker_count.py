"""Searches for the number of workers that gives the most batches a second."""

import math
from collections.abc import Callable

from feedline.execute.protocol import WorkerPool
from feedline.execute.threads import Threads
from feedline.execute.timing import Measuring, Window, time_trial, time_workers

# Fewer workers are tried only while the consumer waits for this share of its time.
_STARVED_SHARE = 0.1
# Fewer workers are kept below the first share of the best wait. Above the second, none are tried.
_BETTER, _HOPELESS = 0.97, 1.1
# Workers that wait this much more of their time than inline work did wait for each other.
_BLOCKED_SHARE = 0.25
# The first search of threads is repeated after so many times its own length.
_REST_FACTOR = 20


class WorkerSearch:
    """Doubles the workers for as long as that helps, and then halves them likewise.

    resize: changes the pool's size, and takes the consumer's timings until that is done.
    inline: a timing without workers, if there is one.
    """

    def __init__(
        self, pool: WorkerPool, resize: Callable[[int], Measuring], inline: Window | None
    ) -> None:
        self._pool, self._resize, self._inline = pool, resize, inline
        self._work = inline.cost if inline else None
        """The most seconds that one worker needs for an item, if that is known."""
        self._seconds = 0.0

    def run(self, best: Window | None) -> Measuring:
        """`best` is a timing of the pool as it is, if there is one."""
        pool, patience = self._pool, _REST_FACTOR
        while True:
            while best is None or best.is_negligible:
                best = yield from time_workers(pool)
            self._seconds = best.elapsed
            best = yield from self._double(best)
            best = yield from self._halve(best)  # Caches that warmed may have passed for a gain.
            if best.is_negligible:
                continue
            if not isinstance(pool, Threads):  # Processes are too costly to start again and again.
                return
            # Noise or cold caches may have misled the search, and the work may change.
            rest, patience = patience * self._seconds, 4 * patience
            pool.is_timed = False
            while rest > 0:
                rest -= (yield).elapsed
            pool.is_timed = True
            best = self._work = None

    def _double(self, best: Window) -> Measuring:
        pool = self._pool
        while not best.is_negligible and best.useful_workers > (count := pool.workers):
            yield from self._resize(min(2 * count, best.useful_workers))
            if pool.workers == count:  # Memory is short.
                break
            # The new workers must bring at least a quarter of the gain that they could.
            enough = best.cost * (1 - (1 - count / pool.workers) / 4)
            trial = yield from time_trial(pool, best, enough)
            self._seconds += trial.elapsed
            if trial.cost_beside(best) >= enough:
                yield from self._resize(count)
                break
            self._work, best = min(self._work or math.inf, count * (best.cost + best.step)), trial
        return best

    def _halve(self, best: Window) -> Measuring:
        pool, count = self._pool, self._pool.workers
        while (fewer := pool.workers // 2) and self._could_win(fewer, best):
            yield from self._resize(fewer)
            trial = yield from time_workers(pool)
            self._seconds += trial.elapsed
            if (cost := trial.cost_beside(best)) < _BETTER * best.cost:
                count, best = fewer, trial
            elif cost > _HOPELESS * best.cost:
                break
        yield from self._resize(count)
        return best

    def _could_win(self, workers: int, best: Window) -> bool:
        """Whether the workers seem to be in each other's way, so that fewer may be faster."""
        if best.waited < _STARVED_SHARE * best.elapsed:
            return False
        if self._work is None:
            return self._pool.name == "thread"
        inline = self._inline
        if inline and best.busy / best.tasks < inline.busy / inline.tasks - _BLOCKED_SHARE:
            return True
        return self._work / workers < best.cost + best.step
