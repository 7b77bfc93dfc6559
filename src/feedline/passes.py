"""Where a loader stands, and the iterators that move it."""

import collections
import math
from collections.abc import Callable
from typing import Any, Self

from feedline import checks
from feedline.batch.structure import map_leaves
from feedline.datasets.base import Source
from feedline.pipeline import Pipeline
from feedline.plan.indexed import IndexedPlan
from feedline.plan.task import Cursor, Task
from feedline.tensors import is_tensor


class Pass:
    """One `for` loop: an epoch, or a number of steps. It begins at its first `next`."""

    def __init__(self, feed: "Feed", steps: float | None) -> None:
        self._feed = feed
        self.ready: collections.deque[Any] = collections.deque()
        self.is_epoch = steps is None
        self.steps_left = math.inf if steps is None else steps
        self.epoch: int | None = None
        self.finished = False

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
        source: Source,
        make_plan: Callable[[], IndexedPlan],
        pipeline: Pipeline,
        deliver: Callable[[list[Any]], list[Any]],
        *,
        with_info: bool,
        marks_filler: bool,
        progress: bool,
    ) -> None:
        self._source, self._make_plan, self._pipeline = source, make_plan, pipeline
        self._deliver, self._with_info = deliver, with_info
        self._marks_filler, self._progress = marks_filler, progress
        self.plan = make_plan()
        self._start = Cursor()
        """The position, while no task is at hand."""
        self._task: Task | None = None
        self._batches: list[Any] = []
        self._handed = 0
        """How many of the task's batches have gone to a pass."""
        # The pass itself is not held, so that dropping a loader frees its workers at once.
        self._ready: collections.deque[Any] = collections.deque()
        self._unfinished_epoch: int | None = None
        self._resumed_at: Cursor | None = None
        self._bar: Any = None

    @property
    def cursor(self) -> Cursor:
        if self._task is None:
            return self._start
        return self._task.cursor(self._handed - len(self._ready))

    def restore(self, cursor: Cursor) -> None:
        self._move_to(self.plan.settle(cursor))
        self._resumed_at = self.cursor

    def set_epoch(self, epoch: int) -> None:
        cursor = self.cursor
        stays = cursor.epoch == epoch and (cursor.step == 0 or cursor == self._resumed_at)
        self._move_to(cursor if stays else self.plan.start_of(epoch))

    def refresh(self) -> None:
        plan, cursor = self._make_plan(), self.cursor
        if plan.order.rows != self.plan.order.rows:
            if cursor.step:
                raise RuntimeError(
                    f"the dataset went from {self.plan.order.rows} to {plan.order.rows} rows in "
                    "the middle of an epoch. Call set_epoch first, to start one"
                )
            self._move_to(Cursor(cursor.epoch))
        self.close()
        self.plan = plan

    def peek(self) -> Any:
        if not self._ready and self._handed == len(self._batches):
            self._fetch()
        index = self._handed - len(self._ready)
        return self._present(index, [map_leaves(_copied, self._batches[index])])[0]

    def close(self) -> None:
        self._drop_task(self.cursor)
        self._pipeline.close()
        self._close_bar()

    def refill(self, current: Pass) -> None:
        """Gives the pass more batches, or ends it."""
        if current.epoch is None and not current.finished and current.steps_left:
            self._begin(current)
        if current.finished or not current.steps_left:
            self._end(current)
        if current.ready is not self._ready:
            raise RuntimeError(
                "this iterator was superseded by a newer one, by set_epoch or by load_state_dict"
            )
        if self._handed == len(self._batches):
            try:
                self._fetch()
            except BaseException:
                self._unfinished_epoch = None  # A failed pass is not abandoned: the next retries.
                raise
        self._hand_over(current)

    def _begin(self, current: Pass) -> None:
        if len(self._source) != self.plan.order.rows:
            raise RuntimeError(
                f"the dataset went from {self.plan.order.rows} to {len(self._source)} rows. "
                "Call loader.refresh() after changing it"
            )
        cursor = self.cursor
        if current.is_epoch and self._unfinished_epoch == cursor.epoch:
            if self.plan.world_size > 1 and self.plan.order.name != "sequential":
                checks.warn(
                    f"Epoch {cursor.epoch} was left unfinished, so this rank goes on to the next. "
                    "Unless every rank did the same, they now disagree: call set_epoch on each"
                )
            cursor = self.plan.start_of(cursor.epoch + 1)
        self._move_to(cursor)
        self._source.begin_epoch(cursor.epoch)
        self._ready, current.epoch = current.ready, cursor.epoch
        if self._progress:
            from tqdm.auto import tqdm

            if current.is_epoch:
                total, done, title = self.plan.length(cursor), cursor.step, f"epoch {cursor.epoch}"
                self._bar = tqdm(desc=title, total=total, initial=done, unit="batch")
            else:
                self._bar = tqdm(
                    total=None if math.isinf(current.steps_left) else current.steps_left,
                    unit="batch",
                )

    def _end(self, current: Pass) -> None:
        current.finished = True
        raise StopIteration

    def _hand_over(self, current: Pass) -> None:
        task, first = self._task, self._handed
        assert task is not None
        count = int(min(len(self._batches) - first, current.steps_left))
        ends_epoch = first + count == len(task) and task.end.epoch != task.start.epoch
        # A pass's last batch goes alone, so that delivering it is what finishes the pass.
        is_last = count == current.steps_left or (current.is_epoch and ends_epoch)
        if count > 1 and (is_last or self._bar is not None):
            count, is_last = (count - 1 if self._bar is None else 1), False
        if task.real < task.cuts[first + count] and not self._marks_filler:
            self._marks_filler = True
            checks.warn(
                "This batch has filler rows that repeat real samples. To count each sample once, "
                "pass valid='valid' or with_info=True and ignore the rows marked False"
            )
        batches = self._present(first, self._batches[first : first + count])
        self._ready.extend(batches)
        self._handed += count
        current.steps_left -= count
        current.finished = is_last
        self._unfinished_epoch = current.epoch if current.is_epoch else None
        if self._bar is not None:
            self._bar.update()
            if is_last:
                self._close_bar()

    def _present(self, first: int, batches: list[Any]) -> list[Any]:
        batches = self._deliver(batches)
        if not self._with_info:
            return batches
        assert self._task is not None
        return [(b, self.plan.info(self._task, index)) for index, b in enumerate(batches, first)]

    def _fetch(self) -> None:
        self._drop_task(self.cursor)
        self._task, self._batches = self._pipeline.take(self.plan, self._start)

    def _drop_task(self, cursor: Cursor) -> None:
        self._start, self._task, self._batches, self._handed = cursor, None, [], 0
        self._ready.clear()

    def _move_to(self, cursor: Cursor) -> None:
        """Supersedes the current pass."""
        if cursor == self.cursor:
            self._handed -= len(self._ready)
            self._ready.clear()
        else:
            self._drop_task(cursor)
            self._resumed_at = None
        self._ready = collections.deque()
        self._unfinished_epoch = None
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _copied(value: Any) -> Any:
    if is_tensor(value):
        return value.clone()
    return value.copy() if hasattr(value, "ndim") and hasattr(value, "copy") else value
