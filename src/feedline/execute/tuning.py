"""The executor that picks another, and its number of workers, by the options or by measuring."""

import functools
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.batch.compare import same
from feedline.common import checks
from feedline.execute.inline import Deferred, Inline
from feedline.execute.inventory import Inventory
from feedline.execute.kept_generators import Ledger, RepeatedDraws
from feedline.execute.machine import spare_memory, usable_cpus
from feedline.execute.options import Cost, ExecutorOptions
from feedline.execute.process.lazy_handles import LazyHandles
from feedline.execute.protocol import (
    Executor,
    Future,
    Outcome,
    Task,
    Unsendable,
    WorkerPool,
)
from feedline.execute.reach import Part, reach
from feedline.execute.threads import Threads
from feedline.execute.timing import (
    INLINE_SECONDS,
    Measuring,
    Window,
    time_inline,
    time_trial,
)
from feedline.execute.worker_count import WorkerSearch

# Workers are kept if the wait with them is below this share of the wait inline. Threads cost
# little and overlap the user's step, so a tie goes to them.
_WORTH_KEEPING = {"thread": 1.05, "process": 0.92}
_RETRY_FACTOR = {"thread": 4, "process": 20}
# The first try has at most this many workers. `WorkerSearch` goes on from there.
_FIRST_WORKERS = {Cost.COPYING: 2, Cost.CPU: 8, Cost.WAITING: 8}
# A search over items that take this many seconds would outlast a short run.
_SLOW_ITEM = 0.1


def has_processes() -> bool:
    """Whether this system has worker processes. Without them, the user's code runs inline."""
    return os.name == "posix"


class _OnWorkers(NamedTuple):
    """A task on the workers. It is submitted again if they stop, or get a changed job, first."""

    tuner: "Tuner"
    generation: int
    task: Task
    future: Future

    def done(self) -> bool:
        return self.generation == self.tuner.generation and self.future.done()

    def result(self) -> Outcome:
        if self.generation == self.tuner.generation:
            outcome = self.tuner.vetted(self.task, self.future.result())
            if self.generation == self.tuner.generation:
                return outcome
        return self.tuner.submit(self.task).result()

    def cancel(self) -> None:
        self.future.cancel()


class Tuner:
    """An executor that hands tasks to the best one. After `close`, `start` begins afresh."""

    def __init__(
        self,
        job: Any,
        options: ExecutorOptions,
        user_code: bool,
        cost: Cost,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._job, self._options, self._user_code, self._cost = job, options, user_code, cost
        self.clock, self._observed = clock, 0.0
        # User code may not be thread-safe, so only the user may put it on threads.
        natural = "process" if user_code else "thread"
        self._kind = natural if options.executor == "auto" else options.executor
        self._is_default = options[:2] == ("auto", None)
        self.reason, self._earlier_restarts = "no batch has been made yet", 0
        self.name, self.workers = "inline", 0
        self.generation = 0
        """Counts the times that the workers' unfinished tasks became void."""
        self.checked_whole: object = None
        """A part of the job that each check for changes also pickles, reading all its arrays."""
        self._imported: set[str] = set()
        """The user's modules that its code imports only once it runs."""
        self._reset()

    def _reset(self) -> None:
        self.current: Executor = Inline(None)
        self._inline: Inline | None = None
        self._pool: WorkerPool | None = None
        self._lazy_handles: LazyHandles | None = None
        self._inventory: Inventory | None = None
        self._ledger = Ledger(self._is_default)
        self._probes: dict[type, Task] = {}
        self._set_measuring(None)
        self._process = os.getpid()
        self.generation += 1
        self._is_outdated = self._kept_results = self._is_first_task = False
        self.is_stale = False
        """Any thread may set it, to have the next `start` send the job to new workers."""

    def start(self) -> None:
        """Cheap once it has started. It takes up a change that `take_up_changes` has found."""
        if self.is_stale:
            self.close()
        if not self._inline:
            self._begin()
        if self._is_outdated:
            self._reload()

    def take_up_changes(self, keeps_results: bool = True) -> bool:
        """Whether the job has changed, so that results made ahead must be thrown away.

        The next `start` then gives the workers the job as it is. Any thread may call this.

        keeps_results: whether the caller holds results that it has yet to use, or is about to.
            If not, and there are no workers, nothing can be out of date and nothing is checked.
        """
        # The inventory is dropped only after two such calls in a row. A task may span several short
        # passes, and a new inventory at the end of each task would cost more than the checks.
        is_needed, self._kept_results = keeps_results or self._kept_results, keeps_results
        if not (is_needed or self._pool):
            self._inventory = None
            return False
        self._is_first_task = True
        if (inventory := self._inventory) is None or inventory.has_changed():
            self._is_outdated = True
        return self._is_outdated

    def overlook_changes(self) -> None:
        """Treats the job as unchanged. For what our own calls do to it, as `set_epoch` does."""
        if self._inventory and not self._is_outdated:
            self._inventory.accept_atoms()
            if self._inventory.has_changed():
                self._inventory = Inventory(self._parts(), self._user_code)

    def _begin(self) -> None:
        workers, timeout = self._options.workers, self._options.timeout
        self._inline = Inline(self._job, timeout, self._user_code)
        self._use(self._inline)
        if self._kind == "inline":
            self.reason = f"as asked, with workers={workers or 0}"
            return
        if self._kind == "process" and not has_processes():
            self.reason = "this system has no worker processes. Try executor='thread'"
            return
        if self._is_default:
            self._lazy_handles = LazyHandles(self._job) if self._user_code else None
            self.reason = "too little has been loaded yet for workers to pay"
            self._set_measuring(self._measure())
            return
        self.reason = f"as asked, with workers={workers or 'auto'}"
        try:
            pool = self._start_pool(workers or min(usable_cpus(), _FIRST_WORKERS[self._cost]))
            pool.ready(wait=True)
            self._use(pool)
        except BaseException as error:
            if not (isinstance(error, Exception) and self.fall_back(error)):
                self.close()
                raise
        if self._pool and not workers and self._kind != "ray":
            self._set_measuring(self._search(self._pool, None, None))

    def _reload(self) -> None:
        self.generation += 1
        try:
            job = self._job_for_workers(is_copied=self._pool is not None)
            if self._pool:
                self._pool.load(job)
        except BaseException as error:
            self.close()
            if not isinstance(error, Exception):
                raise
            self._begin()  # New workers may do better. If not, this reports it as any start does.

    def _parts(self) -> list[Part]:
        return list(reach(self._job, *map(sys.modules.get, self._imported), as_pickled=True))

    def _job_for_workers(self, is_copied: bool = True) -> Any:
        """The job, or its pickle if they are processes. Changes are counted from now."""
        self._is_outdated, job, parts = False, self._job, self._parts()
        if is_copied := is_copied and self._kind != "thread":
            from feedline.execute.process.pickling import checksums, pickle_job

            job = pickle_job(job, self._lazy_handles, parts)
            self._ledger.note_sent(self._job)
        self._inventory = Inventory(parts, self._user_code)  # Pickling may have filled caches.
        if is_copied and self.checked_whole is not None:
            self._inventory.watch(functools.partial(checksums, self.checked_whole))
        return job

    def submit(self, task: Task) -> Future:
        if self.is_measuring:
            self._probes[type(task)] = task
        future = self.current.submit(task)
        if self.workers:
            return _OnWorkers(self, self.generation, task, future)
        if self._is_first_task and not self._pool:
            self._is_first_task = False
            return Deferred(functools.partial(self._run_first, future))
        return future

    def _run_first(self, future: Future) -> Outcome:
        """What a pass's first inline task does to the job, as in filling a cache, is no change."""
        outcome = future.result()
        self.overlook_changes()
        return outcome

    def vetted(self, task: Task, outcome: Outcome) -> Outcome:
        """Checks a worker's reports. If that changes `generation`, the task must be run again."""
        if outcome.imported and not self._imported.issuperset(outcome.imported):
            new = set(outcome.imported) - self._imported
            self._imported |= new
            if new & sys.modules.keys():  # The worker lacked what the program has set in them.
                self._reload()
                return outcome
        if outcome.draws and self._pool:
            try:
                self._ledger.check(outcome.draws, task, self._pool)
            except RepeatedDraws as error:
                outcome = Outcome([], error)
        if isinstance(outcome.error, Unsendable | RepeatedDraws):
            self.fall_back(outcome.error)
        return outcome

    def observe(
        self, outcome: Outcome, waited: float, reading: float = 0.0, items_ahead: float = math.inf
    ) -> None:
        """Tells the tuner how long its consumer waited for an outcome. It may then switch."""
        assert self._measuring is not None
        timing = len(outcome.results), waited, reading, outcome.busy, items_ahead
        try:
            self._measuring.send(Window(1, *timing, self.clock() - self._observed))
        except StopIteration:
            self._set_measuring(None)
        except Exception as error:
            if not self.fall_back(error):
                raise
        self._observed = self.clock()

    def fall_back(self, reason: Exception) -> bool:
        """Goes inline for good, unless that is not what the user asked for."""
        is_free = self._options.executor == "auto"
        if not (self._is_default if isinstance(reason, RepeatedDraws) else is_free):
            return False
        self._set_measuring(None)
        self._stop_pool()
        self.reason = str(reason)
        checks.warn(f"Loading stays in this process, which may be slower: {reason}")
        return True

    @property
    def restarts(self) -> int:
        return self._earlier_restarts + (self._pool.restarts if self._pool else 0)

    def close(self) -> None:
        """`name`, `workers` and `reason` go on telling what was last in use."""
        self._earlier_restarts = self.restarts
        inline, pool, is_ours = self._inline, self._pool, self._process == os.getpid()
        self._reset()
        # In a forked child, the workers are the parent's.
        for executor in pool, inline:
            if executor and is_ours:
                executor.close()

    def _use(self, executor: Executor) -> None:
        if self._lazy_handles and executor is not self.current:
            self._lazy_handles.note_executor(is_inline=not executor.workers)
        self.current, self.name, self.workers = executor, executor.name, executor.workers
        if self._inline and executor.workers:
            self._inline.free_buffers()

    def _set_measuring(self, measuring: Measuring | None) -> None:
        self._measuring, self.is_measuring = measuring, measuring is not None
        self._probes.clear()
        self._observed = self.clock()
        for executor in self._inline, self._pool:
            if isinstance(executor, Inline | Threads):
                executor.is_timed = self.is_measuring
        if measuring:
            next(measuring)

    def _start_pool(self, count: int) -> WorkerPool:
        asked, timeout, job = self._options.workers, self._options.timeout, self._job_for_workers()
        # Imported late, as most loaders need neither Ray nor processes.
        if self._kind == "thread":
            self._pool = Threads(job, count, timeout)
            self._pool.is_timed = self.is_measuring
        elif self._kind == "ray":
            from feedline.execute.ray import Actors

            self._pool = Actors(job, asked, timeout)
        else:
            from feedline.execute.process.executor import Processes

            memory = math.inf if asked else spare_memory() / 2
            may_refuse = self._options.executor == "auto"
            self._pool = Processes(job, count, timeout, memory, may_refuse)
        return self._pool

    def _stop_pool(self) -> None:
        self._earlier_restarts = self.restarts
        pool, self._pool, self.generation = self._pool, None, self.generation + 1
        self._use(self._inline or self.current)
        if pool:
            pool.close()

    def _measure(self) -> Measuring:
        """Times inline, tries workers once they seem worth it, and keeps the faster."""
        seconds = INLINE_SECONDS[self._kind]
        yield  # The first task also pays for imports and cold caches.
        while True:
            inline = yield from time_inline(self._kind, seconds)
            if inline.is_negligible:
                self.reason = "loading takes too little of the time for workers to pay"
                continue
            self.reason = f"trying {self._kind} workers"
            first, needed = _FIRST_WORKERS[self._cost], inline.waiting_workers
            if self._kind == "thread" and inline.cost > _SLOW_ITEM:
                # Threads start at once, so they begin as twice the number that would hide the wait.
                hiding = math.ceil(inline.cost / max(inline.step, 1e-9))
                first = max(first, min(2 * hiding, 4 * first))
            pool = self._start_pool(min(inline.useful_workers, first))
            while not pool.ready(wait=False):
                yield
            # Processes start slowly, so if these cannot hide the wait, more follow without a trial.
            if self._kind == "process" and pool.workers == first and needed >= 2 * first:
                pool.resize(2 * first)
            for task in list(self._probes.values()) if self._kind == "process" else ():
                yield from self._verify(pool, task.part(0, 1))
            self._use(pool)
            yield from self._use_when_ready(pool)
            enough = _WORTH_KEEPING[self._kind] * inline.cost
            trial = yield from time_trial(pool, inline, enough)
            self.reason = (
                f"a batch meant a wait of {inline.cost * 1e3:.3g} ms inline, and "
                f"{trial.cost * 1e3:.3g} ms with {pool.workers} {self._kind} workers"
            )
            if trial.cost_beside(inline) < enough:
                return (yield from self._search(pool, trial, inline))
            self._stop_pool()
            seconds *= _RETRY_FACTOR[self._kind]  # The loss may have been noise.

    def _search(self, pool: WorkerPool, timing: Window | None, inline: Window | None) -> Measuring:
        def resize(workers: int) -> Measuring:
            if workers != pool.workers:
                pool.resize(workers)
                self._use(pool)
                yield from self._use_when_ready(pool)

        return WorkerSearch(pool, resize, inline).run(timing)

    def _use_when_ready(self, pool: WorkerPool) -> Measuring:
        while not pool.ready(wait=False):
            yield
        self._use(pool)

    def _verify(self, pool: Executor, task: Task) -> Measuring:
        """Compares one item, for what no search finds: the state of a library or of native code."""
        generation, pending = self.generation, [pool.submit(task), pool.submit(task)]
        while generation == self.generation and not all(each.done() for each in pending):
            yield
        if generation != self.generation:
            pending = [pool.submit(task), pool.submit(task)]
        first, second = (each.result() for each in pending)
        self._ledger.check([*first.draws, *second.draws], task, pool)
        if set(first.imported) & sys.modules.keys() - self._imported:
            return  # `vetted` sends those modules' variables before any result is used.
        inline = self.current.submit(task).result()
        if first.error and not inline.error:
            raise RuntimeError(f"a batch failed in a worker process only: {first.error!r}")
        # Workers that differ from each other draw fresh randomness, of which nothing is promised.
        if not same(inline.results, first.results) and same(first.results, second.results):
            raise RuntimeError(
                "a worker process made another batch from the same rows. The dataset keeps state, "
                "or depends on a setting of an installed library; set that up in worker_init"
            )
