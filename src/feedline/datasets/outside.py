"""The epoch of a dataset or stream that is read by other code than a Feedline loader's own."""

import contextlib
import inspect
import os
import sys
import weakref
from typing import Any

from feedline.common import checks
from feedline.datasets.node import Node
from feedline.execute.context import current

_TRACKED_IDS = 4096
_REPEATS = 16
# The record's cells. One for each tracked id follows them.
_EPOCH, _IS_QUIET, _SEEN = range(3)


class FollowsEpochs:
    """The base of `Dataset` and `Stream`, for when they lie in a wrapper or another loader."""

    def __init__(self, node: Node) -> None:
        # A leaf's traits are not asked for, as that would call the factory of `fl.source`.
        self._node, self._record = node, _Record(bool(node.inputs and node.traits.varies))

    def set_epoch(self, epoch: int) -> None:
        """Under another library's loader, draw and mix as in this epoch from now on.

        Feedline's loaders need no such call, even if the data is wrapped in something else.
        """
        cells = self._record.cells()
        cells[_EPOCH], cells[_IS_QUIET] = checks.whole("the epoch", epoch), True

    def _epoch_of_row(self, index: int, length: int) -> int:
        if current.state.epoch is None and self._node.traits.varies:
            stride = -(-length // _TRACKED_IDS)
            if index % stride == 0:
                self._note_read(index // stride, _REPEATS)
        return self._epoch()

    def _epoch_of_pass(self) -> int:
        # A plain `for` loop is a look at the data, so only PyTorch's loader counts here.
        if current.state.epoch is None and self._node.traits.varies and _is_under_pytorch():
            worker = sys.modules["torch.utils.data"].get_worker_info()
            self._note_read(worker.id % _TRACKED_IDS if worker else 0, 1)
        return self._epoch()

    def _epoch(self) -> int:
        return self._record.epoch if current.state.epoch is None else current.state.epoch

    def _note_read(self, cell: int, enough: int) -> None:
        if self._record.begins_second_pass(cell, enough):
            checks.warn(
                f"This data is being read a second time in epoch 0, so {self._node.traits.varies} "
                "repeats what it gave. Call its set_epoch(epoch) before each pass, or use fl.Loader"
            )


class _Record:
    """The epoch that was set, and the rows read so far. Another loader's workers share it."""

    def __init__(self, varies: bool, cells: Any = None) -> None:
        self._varies, self._cells, self._repeated = varies, cells, set[int]()
        if varies:
            _RECORDS.add(self)

    def __reduce__(self) -> Any:
        spawn = sys.modules.get("multiprocessing.context")
        if spawn and spawn.get_spawning_popen():
            self.share()
            return _Record, (self._varies, self._cells)
        return _Record, (self._varies, [self.epoch, True] if self.epoch else None)

    @property
    def epoch(self) -> int:
        return int(self._cells[_EPOCH]) if self._cells else 0

    def cells(self) -> Any:
        self._cells = self._cells or [0] * (_SEEN + _TRACKED_IDS)
        return self._cells

    def share(self) -> None:
        if self._varies and isinstance(self._cells, list | None):
            from multiprocessing import sharedctypes

            self._cells = sharedctypes.RawArray("q", self.cells())

    def begins_second_pass(self, cell: int, enough: int) -> bool:
        """True once, when `enough` different rows in a row, or all rows seen, came again."""
        cells = self.cells()
        if cells[_IS_QUIET]:
            return False
        if not cells[_SEEN + cell]:
            cells[_SEEN + cell] = True
            self._repeated.clear()
            return False
        self._repeated.add(cell)
        count = len(self._repeated)
        cells[_IS_QUIET] = count >= enough or (count > 2 and count == sum(cells[_SEEN:]))
        return bool(cells[_IS_QUIET])


def _is_under_pytorch() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.utils.data"):
        frame = frame.f_back
    return frame is not None


def _share_all() -> None:
    for record in list(_RECORDS):
        with contextlib.suppress(OSError):  # Without shared memory, only the warning is lost.
            record.share()


_RECORDS: "weakref.WeakSet[_Record]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_share_all)


def has_own_set_epoch(data: object) -> bool:
    """Not counting ours, which a wrapper may pass on. Our data follows the loader by itself."""
    method = getattr(data, "set_epoch", None)
    return method is not None and not isinstance(getattr(method, "__self__", None), FollowsEpochs)
