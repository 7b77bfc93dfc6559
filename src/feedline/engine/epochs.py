"""How a `Loader` moves: each pass goes on from the last, unless the user steers it."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from feedline.batch.structure import copy_arrays
from feedline.datasets.node import Origin
from feedline.datasets.source import Source
from feedline.datasets.user import begin_epoch
from feedline.engine import refusals
from feedline.engine.engine import LoaderEngine, close_at_exit
from feedline.engine.observers import ProgressBar
from feedline.engine.passes import Ready
from feedline.engine.planned_code import PlannedCode
from feedline.engine.planning import PlanOptions, choose_plan
from feedline.engine.position import Position, Taken
from feedline.engine.skipping import SkipCount
from feedline.engine.timeline import Timeline
from feedline.plan.protocol import EpochPlan
from feedline.plan.task import Cursor, StepTask
from feedline.streams.node import StreamNode
from feedline.streams.plan import StreamPlan

# A peek keeps this many steps of a stream that it passes, so that they need no second reading.
_KEPT_STEPS = 32


class _Looks(NamedTuple):
    """A look is a pass that takes one batch. Each pass is noted, as it may turn out to be one."""

    start: Cursor
    """Where the pass began, or the first of the looks just before it."""
    was_resumed: bool
    earlier: int
    """How many looks came just before the pass."""
    is_counted: bool = False
    """Whether the program has read the epoch since, as for `range(loader.epoch, n)`."""


class Epochs(Position[EpochPlan]):
    """The position of a `Loader`."""

    def __init__(
        self,
        node: Source | StreamNode,
        engine: LoaderEngine,
        options: PlanOptions,
        with_info: bool,
        progress: bool,
    ) -> None:
        plan, self._bar = choose_plan(node, options, engine), ProgressBar() if progress else None
        super().__init__(plan, engine, plan.first, *filter(None, [self._bar]))
        self.node, self.options, self._with_info = node, options, with_info
        self._is_plain &= not with_info
        self.timeline, self.skips = Timeline(plan, options.batching), SkipCount({})
        self._rows = len(node) if isinstance(node, Source) else None
        self._planned_code = PlannedCode.of(node, options)
        self._looks: _Looks | None = None
        """None once the user has steered the loader since the current pass began."""
        self.check_task: Callable[[Epochs, StepTask], None] | None = None
        """Called with each task, until it has passed one."""
        self.fingerprints: dict[int, dict[str, str]] = {}
        """The data's latest fingerprint, under the number of epochs that had begun by then."""
        self.resumed_at: Cursor | None = None
        self.loaded: tuple[Any, bool] | None = None
        self.sought: tuple[int, int | None] | None = None
        """Arguments of the last load and `seek`, replayed if the rank or world size changes."""
        close_at_exit(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "sought"):
            self.close()

    @property
    def is_resumed(self) -> bool:
        """Whether it stands where a loaded state or `seek` put it."""
        return self.cursor == self.resumed_at

    @property
    def epoch(self) -> int:
        look = self._look() if self.ready.is_dropped else None
        if look:
            self._looks = look._replace(is_counted=True)
        return (look.start if look and not look.earlier else self.cursor).epoch

    def length(self) -> int:
        if (length := self.plan.length(self.cursor)) is None:
            raise TypeError("a stream's length is unknown, unless it is given an epoch_size")
        return length

    def skip_to(self, epoch: int, step: int) -> None:
        """Goes forward without making batches. Only a stream's records are read on the way."""
        cursor = self.timeline.forward(self.cursor, epoch, step, self.engine.walker(self.plan))
        if cursor != self.cursor:
            self.move_to(cursor)

    def seek(self, step: int, epoch: int | None) -> None:
        """A pass that is under way goes on from there, unless it is of another epoch."""
        with self.lock:
            self._drop_task(cursor := self._find(step, epoch))
            self.resumed_at, self.sought, self._looks = cursor, (step, epoch), None

    def set_epoch(self, epoch: int, size: int | None) -> None:
        if self._looks and self._looks.start.epoch == epoch:
            self._undo_look()
        cursor = self.cursor
        stays = cursor.epoch == epoch and (cursor.step == 0 or self.is_resumed)
        cursor = cursor if stays else self.plan.start_of(epoch, cursor)
        self.jump_to(cursor if size is None else self.plan.resized(cursor, size))

    def peek(self) -> Any:
        with self.lock:
            if self.ready.is_dropped:
                self._undo_look()
            if self.ready.is_dropped or self.ready.is_over or self.ready.epoch is None:
                self._take_up_changes(will_keep=True)
            if not self.ready and self._handed == len(self._batches):
                self._fetch()
            task, index = self.latest()
            return self._copy(task, index + 1, self._batches[index + 1])

    def peek_at(self, step: int, epoch: int | None) -> Any:
        with self.lock:
            self._take_up_changes(will_keep=False)
            task, batch = self.engine.make_one(self.plan, self._find(step, epoch, _KEPT_STEPS))
            return self._copy(task, 0, batch)

    def origin(self, step: int, epoch: int | None) -> list[list[Origin]]:
        if not isinstance(self.node, Source):
            raise TypeError(
                "origin needs indexable data, as a stream's records do not say where they are "
                "from. Add that to each record as a field, and peek at the step"
            )
        with self.lock:
            task = self.plan.next(self._find(step, epoch), 1, True)
        assert task is not None
        return list(map(self.node.origin, task.rows.singly()))

    def refresh(self) -> None:
        self.engine.close()
        for executor in self.engine.tally.executors:
            executor.is_stale = True
        for node in self.node.walk(across_joins=False):
            node.reopen()
        self._plan_again()

    def close(self) -> None:
        self._drop_task(self.cursor)
        self.engine.close()
        self.plan.close()
        self._end_pass()

    def jump_to(self, cursor: Cursor) -> None:
        """As `move_to`, for a cursor that the steps so far do not lead to."""
        if cursor != self.cursor:
            self.timeline.jumped(cursor)
        self.move_to(cursor)

    def move_to(self, cursor: Cursor) -> None:
        """Supersedes the current pass."""
        if cursor == self.cursor:
            self._take_back()
        else:
            self._drop_task(cursor)
            self.resumed_at = None
        self.ready, self._looks = Ready(), None
        self._end_pass()

    def next_start(self, is_epoch: bool = True) -> Cursor:
        """Where a pass would begin now: after a look, where that did."""
        cursor, ready, look = self.cursor, self.ready, self._look()
        if look and not look.earlier:
            return look.start
        was_left = ready.is_epoch and ready.delivered and not (ready.is_over or ready.has_failed)
        if is_epoch and was_left and not self.is_resumed:
            return self.plan.start_of(cursor.epoch + 1, cursor)
        return cursor

    def refill(self, ready: Ready) -> None:
        if self.sought and ready is self.ready and ready.is_epoch:
            ready.is_over |= ready.epoch != self.cursor.epoch  # `seek` has left its epoch.
        super().refill(ready)

    def _look(self) -> _Looks | None:
        return self._looks if self.ready.is_look else None

    def _undo_look(self) -> None:
        if (look := self._look()) and not look.earlier:
            self._go_back(look)

    def _go_back(self, look: _Looks) -> None:
        self.move_to(look.start)
        self.resumed_at = look.start if look.was_resumed else None

    def _begin(self, ready: Ready) -> None:
        look, start = self._look(), self.cursor
        if look or not self.ready.is_over:
            start = self.next_start(ready.is_epoch)
            if not look and start != self.cursor and self.options.can_drift:
                raise refusals.unfinished_epoch(self.cursor.epoch)
            self._undo_look()
            self.jump_to(start)
        self.engine.delivery.bind()
        # A loop of single steps would check its dataset for each.
        if ready.steps_left > 1 or not start.step:
            self._enter_epoch()
        if ready.first_step:
            self.skip_to(start.epoch, ready.first_step)
            ready.is_over = self.cursor.epoch != start.epoch
        cursor = self.cursor
        self.ready, ready.epoch = ready, cursor.epoch
        if look:
            self._looks = look._replace(earlier=look.earlier + 1)
            # After several looks a loop is refused if it would lose rows or part the ranks.
            # Only the request for a second batch tells a loop from one more look.
            does_harm = look.start.step or look.is_counted or self.options.can_drift
            ready.is_singly = bool(look.earlier and does_harm)
        else:
            self._looks = _Looks(cursor, cursor == self.resumed_at, 0)
        if self._bar and ready.is_epoch:
            total = self.plan.length(cursor)
            self._bar.begin(desc=f"epoch {cursor.epoch}", total=total, initial=cursor.step)
        elif self._bar:
            self._bar.begin(total=ready.steps_left)

    def _take_up_changes(self, will_keep: bool) -> None:
        if self.engine.take_up_changes(will_keep or self._handed < len(self._batches)):
            self._drop_task(self.cursor)
        # Other lengths would cut the rows that an epoch has given into other batches.
        if self._planned_code and not self.cursor.step and self._planned_code.take_change():
            self._plan_again()

    def _enter_epoch(self) -> None:
        self._take_up_changes(will_keep=False)
        if isinstance(self.node, Source):
            if self.node.traits.varies:
                begin_epoch(self.node, self.cursor.epoch, self.options.seed)
                self.engine.executor.overlook_changes()
            if len(self.node) != self._rows:
                self._plan_again()

    def _plan_again(self) -> None:
        self.engine.discard()
        self.fingerprints.clear()
        self._drop_task(self.cursor)
        if not isinstance(self.node, Source):
            assert isinstance(self.plan, StreamPlan)
            self.plan.make_again(self.cursor)
            return
        if self.options.lengths:
            self.options.lengths.forget()
        plan, rows = choose_plan(self.node, self.options, self.engine), len(self.node)
        if rows != self._rows:
            if self.cursor.step:
                raise RuntimeError(
                    f"the dataset went from {self._rows} to {rows} rows in "
                    "the middle of an epoch. Call set_epoch first, to start one"
                )
            self._drop_task(Cursor(self.cursor.epoch))
        self.plan = self.timeline.plan = plan
        self._rows = rows

    def _take(self, cursor: Cursor) -> Taken:
        ready = self.ready
        if not ready.is_epoch and not ready.is_over and ready.epoch != cursor.epoch:
            self._enter_epoch()
            ready.epoch, cursor = cursor.epoch, self.cursor
        taken = self.engine.take(self.plan, cursor)
        assert taken is not None, "a loader's plan has no last step"
        if self.check_task:
            self.check_task(self, taken[0])
            self.check_task = None
        if self._planned_code and not cursor.step:
            self._planned_code.note_first_task()
        self.timeline.note(taken[0])
        return taken

    def _hand_over(self, ready: Ready, began: float) -> None:
        if ready.is_singly and self._looks and (ready.handed or not ready.is_epoch):
            self._go_back(looks := self._looks)
            raise refusals.after_looks(looks.earlier)
        assert self._task is not None
        if skipped := self._task.skipped.get(self._handed):
            limit, named = self.engine.options.step.skip_limit or 0, self.engine.tally.skipped
            for key, each in self.skips.note(skipped.values(), limit).items():
                named.setdefault(key, each)
        super()._hand_over(ready, began)

    def _delivered(self, task: StepTask, first: int, last: int) -> list[Any]:
        return self._with_infos(task, first, super()._delivered(task, first, last))

    def _with_infos(self, task: StepTask, first: int, batches: list[Any]) -> list[Any]:
        if not self._with_info:
            return batches
        return [
            (batch, task.info(index, self.plan.fraction(task.cursor(index + 1))))
            for index, batch in enumerate(batches, first)
        ]

    def _copy(self, task: StepTask, index: int, batch: Any) -> Any:
        return self._with_infos(task, index, self.engine.delivery([copy_arrays(batch)]))[0]

    def _find(self, step: int, epoch: int | None, kept_steps: int = 0) -> Cursor:
        walker = self.engine.walker(self.plan, kept_steps)
        return self.timeline.find(step, epoch, self.cursor, walker)
