"""The iterators that move a loader."""

import collections
import math
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol, Self


class Ready(collections.deque[Any]):
    """The batches that a pass was handed and has yet to deliver, and how far the pass has come.

    A position holds this and not the pass, so that dropping a loader frees its workers at once.
    """

    __slots__ = (
        *("epoch", "first_step", "handed", "has_failed", "is_dropped"),
        *("is_epoch", "is_over", "is_singly", "steps_left", "was_exhausted"),
    )

    def __init__(self, steps: float | None = None, first_step: int = 0) -> None:
        """Without `steps` the pass is one epoch, from `first_step` on."""
        self.is_epoch, self.first_step = steps is None, first_step
        self.steps_left = math.inf if steps is None else steps
        self.epoch: int | None = None
        """The epoch that the pass is in, once it has begun."""
        self.handed, self.has_failed, self.is_dropped = 0, False, False
        self.is_over = False
        """Whether its last batch has been handed over."""
        self.was_exhausted = False
        """Whether the loop has asked for a batch after the last."""
        self.is_singly = False
        """Whether it must be handed one batch at a time."""

    @property
    def delivered(self) -> int:
        return self.handed - len(self)

    @property
    def is_look(self) -> bool:
        """Whether an epoch's pass was asked for one batch only, as by `next(iter(loader))`."""
        return self.is_epoch and self.delivered == 1 and not (self.was_exhausted or self.has_failed)


class Supplier(Protocol):
    """What a pass needs of a position."""

    lock: threading.RLock

    def refill(self, ready: Ready) -> None: ...

    def drop(self, ready: Ready) -> None: ...


class Pass:
    """One `for` loop: an epoch, or a number of steps. It begins at its first `next`."""

    _position: Supplier | None = None

    def __init__(
        self, find: Callable[[], Supplier], steps: float | None, first_step: int = 0
    ) -> None:
        """`find` is called as it begins, since the ranks may have been started only by then."""
        self._find, self._finding = find, threading.RLock()
        self.ready = Ready(steps, first_step)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        self.ready.is_dropped = True
        if self._position and not is_finalizing():
            self._position.drop(self.ready)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # The position is worked out from what is left in `ready`, so a batch costs only a pop.
        ready = self.ready
        while True:
            if not ready:
                position = self._position or self._found()
                with position.lock:  # Threads that share an iterator get each batch once.
                    if not ready:
                        position.refill(ready)
            try:
                return ready.popleft()
            except IndexError:
                pass

    def _found(self) -> Supplier:
        with self._finding:
            self._position = self._position or self._find()
            return self._position
