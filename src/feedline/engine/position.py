"""Where a loader stands, and the iterators that move it."""

import atexit
import collections
import copy
import math
import time
import weakref
from typing import Any, Self

from feedline.batch.structure import copy_arrays
from feedline.common import checks
from feedline.deliver.transfer import Delivery
from feedline.engine.engine import Pipeline
from feedline.engine.skipping import note_skipped
from feedline.engine.stats import Stats, Tally
from feedline.plan.protocol import Plan
from feedline.plan.task import Cursor, Task


class _Ready(collections.deque[Any]):
    """The batches handed to a pass, and how many more it may have."""

    steps_left = math.inf


class Pass:
    """One `for` loop: an epoch, or a number of steps. It begins at its first `next`."""

    def __init__(self, feed: "Feed", steps: float | None) -> None:
        self._feed = feed
        self.ready = _Ready()
        self.is_epoch = steps is None
        self.ready.steps_left = math.inf if steps is None else steps
        self.epoch: int | None = None
        self.finished = False

    def __del__(self) -> None:
        self._feed.stop_clock(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # The position is worked out from what is left here, so a batch costs only this.
        if not self.ready:
            self._feed.refill(self)
        return self.ready.popleft()


class Feed:
    def __init__(
        self,
        plan: Plan,
        pipeline: Pipeline,
        delivery: Delivery,
        seed: int = 0,
        *,
        with_info: bool = False,
        progress: bool = False,
    ) -> None:
        self.plan, self._pipeline, self._delivery, self._seed = plan, pipeline, delivery, seed
        self._source, self._tally = pipeline.step.source, pipeline.tally
        self._with_info, self._progress = with_info, progress
        self._marks_filler = with_info or pipeline.step.valid is not None
        self._clock = 0.0
        """Up to when the tally has counted, if a pass is under way."""
        self._start = plan.first
        """The position, while no task is at hand."""
        self._task: Task | None = None
        self._batches: list[Any] = []
        self._handed = 0
        """How many of the task's batches have gone to a pass."""
        # The pass itself is not held, so that dropping a loader frees its workers at once.
        self._ready = _Ready()
        self._unfinished_epoch: int | None = None
        self._resumed_at: Cursor | None = None
        self._bar: Any = None
        _LIVE.add(self)

    def __del__(self) -> None:
        # A net for loaders dropped unclosed. weakref.finalize would keep alive one in a cycle.
        self.close()

    @property
    def cursor(self) -> Cursor:
        if self._task is None:
            return self._start
        return self._task.cursor(self._handed - len(self._ready))

    def length(self) -> int:
        length = self.plan.length(self.cursor)
        if length is None:
            raise TypeError("a stream's length is unknown, unless it is given an epoch_size")
        return length

    def restore(self, saved: Any) -> None:
        self._move_to(self.plan.load(saved))
        self._resumed_at = self.cursor

    def start_afresh(self, cursor: Cursor) -> None:
        """For a plan that now gives other batches from the same cursors."""
        self._drop_task(cursor)
        self._move_to(cursor)
        self._pipeline.discard()

    def set_epoch(self, epoch: int, size: int | None) -> None:
        cursor = self.cursor
        stays = cursor.epoch == epoch and (cursor.step == 0 or cursor == self._resumed_at)
        cursor = cursor if stays else self.plan.start_of(epoch, cursor)
        self._move_to(cursor if size is None else self.plan.resized(cursor, size))

    def refresh(self) -> None:
        self._pipeline.close()
        for node in self._source.walk():
            node.reopen()
        plan, cursor = self.plan.renewed(), self.cursor
        if plan.rows != self.plan.rows:
            if cursor.step:
                raise RuntimeError(
                    f"the dataset went from {self.plan.rows} to {plan.rows} rows in "
                    "the middle of an epoch. Call set_epoch first, to start one"
                )
            self._move_to(Cursor(cursor.epoch))
        self._drop_task(self.cursor)
        self.plan = plan

    def peek(self) -> Any:
        if not self._ready and self._handed == len(self._batches):
            self._fetch()
        index = self._handed - len(self._ready)
        return self._with_infos(index, self._delivery([copy_arrays(self._batches[index])]))[0]

    def close(self) -> None:
        self._drop_task(self.cursor)
        self._pipeline.close()
        self._delivery.drop_staged()
        self.plan.close()
        self._clock = 0.0
        self._close_bar()

    def refill(self, current: Pass) -> None:
        """Gives the pass more batches, or ends it."""
        began = time.perf_counter()
        if current.epoch is None and not current.finished and current.ready.steps_left:
            self._begin(current)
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
        return tally.stats()

    def _uncount_waiting(self, tally: Tally) -> None:
        """Batches are counted as they go to a pass, which may not have delivered them."""
        if self._task and (count := len(self._ready)):
            tally.rows -= self._task.cuts[self._handed] - self._task.cuts[self._handed - count]
            tally.batches -= count

    def _begin(self, current: Pass) -> None:
        cursor = self.cursor
        if current.is_epoch and self._unfinished_epoch == cursor.epoch:
            if self.plan.can_drift:
                checks.warn(
                    f"Epoch {cursor.epoch} was left unfinished, so this rank goes on to the next. "
                    "Unless every rank did the same, they now disagree: call set_epoch on each"
                )
            elif (was := self._resumed_at) and (cursor.epoch, cursor.step - 1) == (
                was.epoch,
                was.step,
            ):
                checks.warn(
                    f"The loop that resumed epoch {cursor.epoch} took one batch, so the rest of it "
                    "is now skipped. To look at a batch without moving, call loader.peek()"
                )
            cursor = self.plan.start_of(cursor.epoch + 1, cursor)
        self._move_to(cursor)
        self._source.begin_epoch(cursor.epoch, self._seed)
        if self.plan.rows is not None and len(self._source) != self.plan.rows:
            raise RuntimeError(
                f"the dataset went from {self.plan.rows} to {len(self._source)} rows. "
                "Call loader.refresh() after changing it"
            )
        self._ready, current.epoch = current.ready, cursor.epoch
        if self._progress:
            from tqdm.auto import tqdm

            shown: dict[str, Any] = {"total": current.ready.steps_left}
            if current.is_epoch:
                total = self.plan.length(cursor)
                shown = {"desc": f"epoch {cursor.epoch}", "total": total, "initial": cursor.step}
            self._bar = tqdm(unit="batch", **shown)

    def _hand_over(self, current: Pass) -> None:
        task, first = self._task, self._handed
        assert task is not None
        count = int(min(len(self._batches) - first, current.ready.steps_left))
        ends_epoch = first + count == len(task) and task.end.epoch != task.start.epoch
        # A pass's last batch goes alone, so that delivering it is what finishes the pass.
        is_last = count == current.ready.steps_left or (current.is_epoch and ends_epoch)
        singly = self._bar is not None or self._delivery.transfers or bool(task.skipped)
        if count > 1 and (is_last or singly):
            count, is_last = (1 if singly else count - 1), False
        has_filler = task.real < task.cuts[first + count]
        if skipped := task.skipped.get(first):
            note_skipped(self._tally.skipped, skipped.values(), self._pipeline.step.skip_limit or 0)
            has_filler = has_filler or max(skipped) >= 0
        if has_filler and not self._marks_filler:
            self._marks_filler = True
            checks.warn(
                "This batch has filler rows that repeat real samples. To count each sample once, "
                "pass valid='valid' or with_info=True and ignore the rows marked False"
            )
        began = time.perf_counter()
        batches = self._delivery(self._batches[first : first + count])
        if self._delivery.transfers:
            self._delivery.stage(self._batches[first + 1 : first + 2] or self._pipeline.upcoming())
        self._ready.extend(self._with_infos(first, batches))
        self._handed += count
        self._tally.stages["deliver"] += time.perf_counter() - began
        self._tally.rows += task.cuts[first + count] - task.cuts[first]
        self._tally.batches += count
        current.ready.steps_left -= count
        current.finished = is_last
        self._unfinished_epoch = current.epoch if current.is_epoch else None
        if self._bar is not None:
            self._bar.update()
            if is_last:
                self._close_bar()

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
        self._task, self._batches = self._pipeline.take(self.plan, self._start)

    def _drop_task(self, cursor: Cursor) -> None:
        self._take_back()
        self._start, self._task, self._batches, self._handed = cursor, None, [], 0

    def _take_back(self) -> None:
        self._uncount_waiting(self._tally)
        self._handed -= len(self._ready)
        self._ready.steps_left += len(self._ready)
        self._ready.clear()

    def _move_to(self, cursor: Cursor) -> None:
        """Supersedes the current pass."""
        if cursor == self.cursor:
            self._take_back()
        else:
            self._drop_task(cursor)
            self._resumed_at = None
        self._ready = _Ready()
        self._unfinished_epoch, self._clock = None, 0.0
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


_LIVE: "weakref.WeakSet[Feed]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Before the interpreter goes, since a thread still in a kernel would then abort it."""
    for feed in list(_LIVE):
        feed.close()
