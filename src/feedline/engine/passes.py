"""The iterators that move a loader."""

import collections
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from feedline.engine.position import Position


class Ready(collections.deque[Any]):
    """The batches handed to a pass, and how many more it may have."""

    steps_left = math.inf


class Pass:
    """One `for` loop: an epoch, or a number of steps. It begins at its first `next`."""

    _position: "Position | None" = None

    def __init__(
        self, find: Callable[[], "Position"], steps: float | None, first_step: int = 0
    ) -> None:
        """`find` is called as it begins, since the ranks may have been started only by then."""
        self._find, self.first_step = find, first_step
        self.ready = Ready()
        self.is_epoch = steps is None
        self.ready.steps_left = math.inf if steps is None else steps
        self.epoch: int | None = None
        self.finished = False

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._position and not is_finalizing():
            self._position.stop_clock(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # The position is worked out from what is left in `ready`, so a batch costs only a pop.
        while True:
            try:
                return self.ready.popleft()
            except IndexError:
                pass
            position = self._position = self._position or self._find()
            with position.lock:  # Threads that share an iterator get each batch once.
                if not self.ready:
                    position.refill(self)
