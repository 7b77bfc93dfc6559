"""Where a loader stands."""

import copy
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from feedline.batch.structure import copy_arrays
from feedline.datasets.node import Leaf, Origin
from feedline.datasets.source import Source
from feedline.datasets.user import begin_epoch
from feedline.deliver.stage import AHEAD
from feedline.engine.changes import data_standing
from feedline.engine.engine import LoaderEngine, close_at_exit
from feedline.engine.observers import ProgressBar, Warnings
from feedline.engine.passes import Pass, Ready
from feedline.engine.planning import PlanOptions, choose_plan
from feedline.engine.skipping import SkipCount
from feedline.engine.stats import Stats, Tally
from feedline.engine.timeline import Timeline
from feedline.plan import state
from feedline.plan.task import Cursor, StepTask
from feedline.streams.node import StreamNode

# A peek keeps this many steps of a stream that it passes, so that they need no second reading.
_KEPT_STEPS = 32


class Position:
    """Holds the task being delivered, and so knows the cursor after the last batch delivered."""

    def __init__(
        self,
        node: Source | StreamNode,
        engine: LoaderEngine,
        options: PlanOptions,
        with_info: bool,
        progress: bool,
    ) -> None:
        self._node, self._engine, self._options = node, engine, options
        self.plan = choose_plan(node, options, engine)
        self._timeline, self._skips = Timeline(self.plan, options.batching), SkipCount({})
        self._rows = len(node) if isinstance(node, Source) else None
        self._tally, self._delivery, self._with_info = engine.tally, engine.delivery, with_info
        self._bar = ProgressBar(progress)
        self.warnings = Warnings(options.can_drift, with_info or bool(engine.options.step.valid))
        self.lock = threading.RLock()
        self._clock = 0.0
        """Up to when the tally has counted, if a pass is under way."""
        self._start = self.plan.first
        """The cursor, while there is no task."""
        self._task: StepTask | None = None
        self._batches: list[Any] = []
        self._handed = 0
        """How many of the task's batches have gone to a pass."""
        # The pass itself is not held, so that dropping a loader frees its workers at once.
        self._ready = Ready()
        self._unfinished_epoch: int | None = None
        self._resumed_at: Cursor | None = None
        self._loaded: tuple[Any, bool] | None = None
        self._sought: tuple[int, int | None] | None = None
        """With `_loaded`, the calls that led there. They mean other rows on other ranks."""
        close_at_exit(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_resumed_at"):
            self.close()

    @property
    def cursor(self) -> Cursor:
        if self._task is None:
            return self._start
        return self._task.cursor(self._handed - len(self._ready))

    @property
    def is_resumed(self) -> bool:
        """Whether it stands where a loaded state put it."""
        return self.cursor == self._resumed_at

    def length(self) -> int:
        if (length := self.plan.length(self.cursor)) is None:
            raise TypeError("a stream's length is unknown, unless it is given an epoch_size")
        return length

    def latest(self) -> tuple[StepTask, int]:
        """The batch delivered last, as its task and its index there."""
        assert self._task is not None
        return self._task, self._handed - len(self._ready) - 1

    def save(self, cursor: Cursor) -> dict[str, Any]:
        _, budget, _, _, order, _, change = self._options
        saved = self.plan.save(cursor) | self._timeline.saved(cursor) | self._skips.saved()
        if budget:
            saved["budget"] = {**saved.get("budget", {}), **budget._saved()}
        if data := data_standing(self._node, self.plan, cursor, order):
            saved["data"] = data
        return state.numbered(saved | {"changed": change.saved()} if change else saved)

    def restore(self, saved: Any, is_change: bool = False) -> None:
        cursor = self.plan.load(saved)
        timeline = self._timeline.loaded(saved, cursor, is_change)
        self._timeline, self._skips = timeline, SkipCount(saved)
        self._move_to(cursor)
        self._resumed_at = self.cursor
        self._loaded, self._sought = (copy.deepcopy(saved), is_change), None

    def copied(self) -> tuple[Any, bool, int | None]:
        """What `take_copied` needs to stand at the same place."""
        is_fresh = self.cursor == self.plan.first and not self._options.change
        return None if is_fresh else self.save(self.cursor), self.is_resumed, self._unfinished_epoch

    def take_copied(self, saved: Any, is_resumed: bool, unfinished_epoch: int | None) -> None:
        if saved is not None:
            self.restore(saved)
        self._resumed_at = self._start if is_resumed else None
        self._unfinished_epoch = unfinished_epoch

    def take_over(self, old: "Position") -> None:
        """Goes on from where the loader stood before its rank or world size became known."""
        was = old.cursor
        try:
            if loaded := (old._loaded if old.is_resumed else (old.save(was), False)):
                self.restore(*loaded)
            if old.is_resumed and old._sought:
                self.seek(*old._sought)
            cursor = self.cursor
        except ValueError:  # This rank now reads parts of its own, from their start.
            if old.is_resumed:
                raise
            size, cursor = was.stream and was.stream.epoch_size, self.plan.first
            cursor = self.plan.resized(cursor, size) if size else cursor
        if not (cursor.step or old.is_resumed):
            cursor = self.plan.start_of(max(was.epoch, cursor.epoch), cursor)
            if not old._loaded:  # Its earlier epochs were counted for the wrong number of ranks.
                self._timeline = Timeline(self.plan, self._options.batching)
        self._jump_to(cursor)
        self.take_copied(None, old.is_resumed, old._unfinished_epoch)
        old.retire()

    def retire(self) -> None:
        self._move_to(self.cursor)
        self.close()

    def skip_to(self, epoch: int, step: int) -> None:
        """Goes forward without making batches. Only a stream's records are read on the way."""
        cursor = self._timeline.forward(self.cursor, epoch, step, self._engine.walker(self.plan))
        if cursor != self.cursor:
            self._move_to(cursor)

    def seek(self, step: int, epoch: int | None) -> None:
        """A pass that is under way goes on from there."""
        with self.lock:
            self._drop_task(cursor := self._find(step, epoch))
            self._resumed_at, self._sought, self._unfinished_epoch = cursor, (step, epoch), None

    def peek_at(self, step: int, epoch: int | None) -> Any:
        with self.lock:
            cursor = self._find(step, epoch, _KEPT_STEPS)
            task, batch = self._engine.make_one(self.plan, cursor)
            (batch,) = self._delivery([copy_arrays(batch)])
            return (batch, task.info(0, self.plan.fraction(task.end))) if self._with_info else batch

    def origin(self, step: int, epoch: int | None) -> list[list[Origin]]:
        if not isinstance(self._node, Source):
            raise TypeError(
                "origin needs indexable data, as a stream's records do not say where they are "
                "from. Add that to each record as a field, and peek at the step"
            )
        with self.lock:
            task = self.plan.next(self._find(step, epoch), 1, True)
        assert task is not None
        return list(map(self._node.origin, task.rows.singly()))

    def _find(self, step: int, epoch: int | None, kept_steps: int = 0) -> Cursor:
        walker = self._engine.walker(self.plan, kept_steps)
        return self._timeline.find(step, epoch, self.cursor, walker)

    def set_epoch(self, epoch: int, size: int | None) -> None:
        cursor = self.cursor
        stays = cursor.epoch == epoch and (cursor.step == 0 or self.is_resumed)
        cursor = cursor if stays else self.plan.start_of(epoch, cursor)
        self._jump_to(cursor if size is None else self.plan.resized(cursor, size))

    def refresh(self) -> None:
        self._engine.close()
        for executor in self._tally.executors:
            executor.is_stale = True
        for node in self._node.walk(across_joins=False):
            if isinstance(node, Leaf):
                node.reopen()
        if isinstance(self._node, Source):
            if self._options.lengths:
                self._options.lengths.forget()
            plan, rows = choose_plan(self._node, self._options, self._engine), len(self._node)
            if rows != self._rows:
                if self.cursor.step:
                    raise RuntimeError(
                        f"the dataset went from {self._rows} to {rows} rows in "
                        "the middle of an epoch. Call set_epoch first, to start one"
                    )
                self._move_to(Cursor(self.cursor.epoch))
            self.plan = self._timeline.plan = plan
            self._rows = rows
        self._drop_task(self.cursor)

    def peek(self) -> Any:
        if not self._ready and self._handed == len(self._batches):
            self._fetch()
        index = self._handed - len(self._ready)
        return self._with_infos(index, self._delivery([copy_arrays(self._batches[index])]))[0]

    def close(self) -> None:
        self._drop_task(self.cursor)
        self._engine.close()
        self.plan.close()
        self._clock = 0.0
        self._bar.close()

    def refill(self, current: Pass) -> None:
        """Gives the pass more batches, or ends it."""
        began = time.perf_counter()
        if current.epoch is None and not current.finished and current.ready.steps_left:
            self._begin(current)
        if current.is_epoch and current.ready is self._ready and current.epoch != self.cursor.epoch:
            current.finished = True  # `seek` has left its epoch.
        if current.finished or not current.ready.steps_left:
            current.finished = True
            raise StopIteration
        if current.ready is not self._ready:
            raise RuntimeError(
                "this iterator was superseded by a newer one, by set_epoch or by load_state_dict"
            )
        try:
            if self._handed == len(self._batches):
                self._fetch()
            self._hand_over(current)
        except BaseException:
            self._unfinished_epoch = None  # A failed pass is not abandoned: the next retries.
            raise
        now = time.perf_counter()
        self._tally.waited += now - began
        self._tally.seconds += now - (self._clock or began)
        self._clock = 0.0 if current.finished else now

    def stop_clock(self, dropped: Pass) -> None:
        if self._clock and dropped.ready is self._ready:
            self._tally.seconds += time.perf_counter() - self._clock
            self._clock = 0.0

    def stats(self) -> Stats:
        tally = copy.copy(self._tally)
        self._uncount_waiting(tally)
        if self._clock:
            tally.seconds += time.perf_counter() - self._clock
        return tally.stats(self._node)

    def _uncount_waiting(self, tally: Tally) -> None:
        """Batches are counted as they go to a pass, which may not have delivered them yet."""
        if self._task and (count := len(self._ready)):
            tally.rows -= self._task.cuts[self._handed] - self._task.cuts[self._handed - count]
            tally.batches -= count

    def _begin(self, current: Pass) -> None:
        cursor, node = self.cursor, self._node
        is_abandoned = current.is_epoch and self._unfinished_epoch == cursor.epoch
        self.warnings.pass_began(cursor if is_abandoned else None, self._resumed_at)
        if is_abandoned:
            cursor = self.plan.start_of(cursor.epoch + 1, cursor)
        self._jump_to(cursor)
        self._delivery.bind()
        if isinstance(node, Source):
            begin_epoch(node, cursor.epoch, self._options.seed)
            if len(node) != self._rows:
                raise RuntimeError(
                    f"the dataset went from {self._rows} to {len(node)} rows. "
                    "Call loader.refresh() after changing it"
                )
        if current.first_step:
            self.skip_to(cursor.epoch, current.first_step)
            current.finished, cursor = self.cursor.epoch != cursor.epoch, self.cursor
        self._ready, current.epoch = current.ready, cursor.epoch
        if self._bar.is_wanted and current.is_epoch:
            total = self.plan.length(cursor)
            self._bar.begin(desc=f"epoch {cursor.epoch}", total=total, initial=cursor.step)
        elif self._bar.is_wanted:
            self._bar.begin(total=current.ready.steps_left)

    def _hand_over(self, current: Pass) -> None:
        task, first, tally = self._task, self._handed, self._tally
        assert task is not None
        count = int(min(len(self._batches) - first, current.ready.steps_left))
        ends_epoch = first + count == len(task) and task.end.epoch != task.start.epoch
        # A pass's last batch goes alone, so that delivering it is what finishes the pass.
        is_last = count == current.ready.steps_left or (current.is_epoch and ends_epoch)
        singly = self._bar.is_wanted or self._delivery.transfers or bool(task.skipped)
        if count > 1 and (is_last or singly):
            count, is_last = (1 if singly else count - 1), False
        if skipped := task.skipped.get(first):
            found = self._skips.note(skipped.values(), self._engine.options.step.skip_limit or 0)
            for key, each in found.items():
                tally.skipped.setdefault(key, each)
        if task.real < task.cuts[first + count] or (skipped and max(skipped) >= 0):
            self.warnings.filler_delivered()
        began = time.perf_counter()
        if self._delivery.transfers:
            upcoming = self._batches[first + 1 : first + 1 + AHEAD]
            upcoming += self._engine.upcoming(AHEAD - len(upcoming))
            batches = [self._delivery.transfer(self._batches[first], upcoming)]
        else:
            batches = self._delivery(self._batches[first : first + count])
        self._ready.extend(self._with_infos(first, batches))
        self._handed += count
        tally.stages["deliver"] += time.perf_counter() - began
        tally.rows += task.cuts[first + count] - task.cuts[first]
        tally.batches += count
        current.ready.steps_left -= count
        current.finished = is_last
        self._unfinished_epoch = current.epoch if current.is_epoch else None
        self._bar.advance()
        if is_last:
            self._bar.close()

    def _with_infos(self, first: int, batches: list[Any]) -> list[Any]:
        task = self._task
        if not self._with_info or task is None:
            return batches
        return [
            (batch, task.info(index, self.plan.fraction(task.cursor(index + 1))))
            for index, batch in enumerate(batches, first)
        ]

    def _fetch(self) -> None:
        self._drop_task(self.cursor)
        taken = self._engine.take(self.plan, self._start)
        assert taken is not None, "a loader's plan has no last step"
        self._task, self._batches = taken
        self._timeline.note(self._task)

    def _drop_task(self, cursor: Cursor) -> None:
        self._take_back()
        self._start, self._task, self._batches, self._handed = cursor, None, [], 0

    def _take_back(self) -> None:
        """Withdraws the batches that the pass was handed, but has not delivered."""
        self._uncount_waiting(self._tally)
        self._handed -= len(self._ready)
        self._ready.steps_left += len(self._ready)
        self._ready.clear()

    def _jump_to(self, cursor: Cursor) -> None:
        if cursor != self.cursor:
            self._timeline.jumped(cursor)
        self._move_to(cursor)

    def _move_to(self, cursor: Cursor) -> None:
        """Supersedes the current pass."""
        if cursor == self.cursor:
            self._take_back()
        else:
            self._drop_task(cursor)
            self._resumed_at = None
        self._ready = Ready()
        self._unfinished_epoch, self._clock = None, 0.0
        self._bar.close()
