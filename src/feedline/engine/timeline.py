"""Finds any step's cursor, from the cursors that a loader knows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.plan import state
from feedline.plan.batching import Batching
from feedline.plan.protocol import Ahead, EpochPlan
from feedline.plan.task import START, Cursor, StepTask

_KEPT_EPOCHS = 64
_ANY_STEPS = 2**40


class _Mark(NamedTuple):
    """A cursor, and its step's number from the start of training if that is known."""

    number: int | None
    cursor: Cursor


def _place(cursor: Cursor) -> tuple[int, int]:
    return cursor.epoch, cursor.step


class Timeline:
    """Steps keep their numbers when the batch size or the data changes on the way."""

    def __init__(self, plan: EpochPlan, batching: Batching) -> None:
        self.plan, self._batching = plan, batching
        self._forget()

    def _forget(self) -> None:
        first = self.plan.first
        self._since = _Mark(0 if first[:3] == START[:3] else None, first)
        """The step at which the global batch or the data last changed."""
        self._earliest = self._since
        """The earliest step that `seek` can reach."""
        self._latest = self._since
        """Where a loaded state or `set_epoch` last put the loader."""
        self._starts: dict[int, _Mark] = {}

    def saved(self, cursor: Cursor) -> dict[str, Any]:
        saved: dict[str, Any] = {}
        if (number := self._number(cursor)) not in (None, cursor.step):
            saved["steps"] = number
        if (since := self._since).cursor[:3] != START[:3]:
            saved["since"] = [since.number, *since.cursor[:3]]
        return saved

    def loaded(self, saved: Mapping[str, Any], cursor: Cursor, is_change: bool) -> "Timeline":
        """The timeline of a loaded state. `cursor` is the state's position."""
        new = Timeline(self.plan, self._batching)
        number = state.count(saved, "steps") if "steps" in saved else None
        number = saved["step"] if number is None and not saved["epoch"] else number
        if "since" in saved:
            with state.reading("since"):
                first, epoch, position, step = saved["since"]
            new._since = new._latest = _Mark(first, Cursor(epoch, position, step, cursor.stream))
        # A state whose step numbers don't fit this loader's batches was saved with others.
        counted = None if is_change else new._number(cursor)
        here = _Mark(counted if number is None else number, cursor)
        if is_change or counted not in (None, here.number) or not new._is_whole_steps_on(cursor):
            new._since = here
        # A state does not hold the stream's position at the change.
        is_lost = cursor.stream and new._since.cursor[:3] != START[:3]
        new._earliest, new._latest = here if is_lost else new._since, here
        return new

    def _is_whole_steps_on(self, cursor: Cursor) -> bool:
        since, stride = self._since.cursor, self._batching.stride
        if since.epoch == cursor.epoch:
            return cursor.position - since.position == (cursor.step - since.step) * stride
        steps, carried = divmod(cursor.position, stride)
        return steps == cursor.step and (not carried or self._batching.last == "wrap")

    def jumped(self, cursor: Cursor) -> None:
        """Notes a jump, as by `set_epoch`, and forgets the starts of the epochs after it."""
        if _place(cursor) < _place(self._earliest.cursor):
            self._forget()
        self._latest = _Mark(self._number(cursor), cursor)
        self._starts = {n: at for n, at in self._starts.items() if (n, 0) < _place(cursor)}

    def note(self, task: StepTask) -> None:
        if task.end.epoch != task.start.epoch:
            self._passed(task.start, task.end, len(task))

    def _passed(self, start: Cursor, end: Cursor, steps: int) -> None:
        if end.step == 0:
            number = self._number(start)
            self._starts[end.epoch] = _Mark(None if number is None else number + steps, end)
            if len(self._starts) > _KEPT_EPOCHS:
                del self._starts[next(iter(self._starts))]

    def _number(self, cursor: Cursor) -> int | None:
        marks = [self._starts.get(cursor.epoch), self._latest, self._since]
        for number, at in filter(None, marks):
            if number is not None and at.epoch == cursor.epoch:
                return number + cursor.step - at.step
            if number is not None and at.epoch < cursor.epoch:
                steps = self.plan.steps_until(at, cursor.epoch)
                if steps is not None:
                    return number + steps + cursor.step
        return None

    def find(self, step: int, epoch: int | None, now: Cursor, ahead: Ahead) -> Cursor:
        """`step` counts within the epoch, or without one from the start of training."""
        marks = [_Mark(self._number(now), now), self._latest, *self._starts.values()]
        marks.append(self._earliest)
        if epoch is None:
            return self._find_number(step, marks, ahead)
        before = [at for _, at in marks if _place(at) <= (epoch, step)]
        if not before:
            raise self._too_early(f"step {step} of epoch {epoch}")
        cursor = max(before, key=_place)
        goes_on = self._batching.last == "wrap" or (cursor.stream and cursor.stream.epoch_size)
        if cursor.epoch < epoch and not goes_on:
            cursor = self.plan.start_of(epoch, cursor)
        cursor = self.forward(cursor, epoch, step, ahead)
        if cursor.epoch != epoch:
            raise ValueError(
                f"epoch {epoch} ends before its step {step}. Without epoch=, steps count on"
            )
        return cursor

    def _find_number(self, step: int, marks: list[_Mark], ahead: Ahead) -> Cursor:
        before = [(number, at) for number, at in marks if number is not None and number <= step]
        if not before:
            raise self._too_early(f"step {step}")
        number, cursor = max(before, key=lambda mark: mark[0])
        while number < step:
            after, steps = ahead(cursor, step - number)
            if after.epoch != cursor.epoch:
                self._passed(cursor, after, steps)
            number, cursor = number + steps, after
        return cursor

    def forward(self, cursor: Cursor, epoch: int, step: int, ahead: Ahead) -> Cursor:
        """The cursor of that step, or one in a later epoch if its epoch is too short."""
        while _place(cursor) < (epoch, step):
            most = step - cursor.step
            if cursor.epoch < epoch:
                most = self.plan.steps_until(cursor, epoch) or _ANY_STEPS
            after, steps = ahead(cursor, most)
            if after.epoch != cursor.epoch:
                self._passed(cursor, after, steps)
            cursor = after
        return cursor

    def _too_early(self, name: str) -> ValueError:
        number, cursor = self._earliest
        if number is None and "epoch" not in name:
            return ValueError(
                f"{name} cannot be found, as the loaded state does not say how many steps its "
                "earlier epochs had. Pass epoch=, and count the step within it"
            )
        return ValueError(
            f"{name} lies before step {number} (epoch {cursor.epoch}, step {cursor.step}), and the "
            "batch size or the data has changed since. To go back so far, load a state from then"
        )
