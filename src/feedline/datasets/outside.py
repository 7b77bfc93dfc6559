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

_TRACKED_ROWS = 509  # A prime, so that evenly spaced rows fall into different cells.
_TRACKED_WORKERS = 64
_REPEATS = 16
# The record's cells: three values, then one cell for each tracked row, and one for each worker.
_EPOCH, _IS_QUIET, _HAS_REPEATS, _ROWS = range(4)
_WORKERS = _ROWS + _TRACKED_ROWS


class FollowsEpochs:
    """The base of `Dataset` and `Stream`, for when they lie in a wrapper or another loader."""

    def __init__(self, node: Node) -> None:
        # A leaf's traits are not asked for, as that would call the factory of `fl.source`.
        self._node, self._record = node, _Record(bool(node.inputs and node.traits.varies))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_node" not in state:
            raise TypeError(
                f"this {type(self).__name__} was pickled by an older Feedline. Build it again: "
                "only loader states and cache files carry over between releases"
            )
        vars(self).update(state)

    def set_epoch(self, epoch: int) -> None:
        """Under another library's loader, draw and mix as in this epoch from now on.

        Feedline's loaders need no such call, even if the data is wrapped in something else.

        epoch: the epoch's number, from 0.
        """
        cells = self._record.cells()
        cells[_EPOCH], cells[_IS_QUIET] = checks.whole("the epoch", epoch), True

    def _epoch_of_row(self, index: int) -> int:
        if self._is_watched() and self._record.repeats_rows(index):
            self._warn_once()
        return self._epoch()

    def _epoch_of_pass(self) -> int:
        # A plain `for` loop is a look at the data, so only PyTorch's loader counts here.
        if self._is_watched() and _is_under_pytorch():
            worker = sys.modules["torch.utils.data"].get_worker_info()
            if self._record.repeats_pass(worker.id if worker else 0):
                self._warn_once()
        return self._epoch()

    def _epoch(self) -> int:
        return self._record.epoch if current.state.epoch is None else current.state.epoch

    def _is_watched(self) -> bool:
        varies = current.state.epoch is None and self._node.traits.varies
        return bool(varies) and not self._record.cells()[_IS_QUIET]

    def _warn_once(self) -> None:
        if not (cells := self._record.cells())[_IS_QUIET]:  # Another worker may have been first.
            cells[_IS_QUIET] = True
            checks.warn(
                f"This data is being read a second time in epoch 0, so {self._node.traits.varies} "
                "repeats what it gave. Call its set_epoch(epoch) before each pass, or use fl.Loader"
            )


class _Record:
    """The epoch that was set, and the rows read so far. Another loader's workers share it."""

    def __init__(self, varies: bool, cells: Any = None) -> None:
        self._varies, self._cells = varies, cells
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
        self._cells = self._cells or [0] * (_WORKERS + _TRACKED_WORKERS)
        return self._cells

    def share(self) -> None:
        if self._varies and isinstance(self._cells, list | None):
            from multiprocessing import sharedctypes

            self._cells = sharedctypes.RawArray("q", self.cells())

    def repeats_rows(self, index: int) -> bool:
        """Notes a read. True if many tracked rows, or all, came again with no new one between.

        A cell tracks the lowest row that fell into it, so any part of the data has tracked rows.
        It holds that row's number plus 1, which is negated when the row comes again.
        """
        cells, cell, mark = self.cells(), _ROWS + index % _TRACKED_ROWS, index + 1
        if cells[cell] == mark:
            cells[cell], cells[_HAS_REPEATS] = -mark, True
            tracked = list(filter(None, cells[_ROWS:_WORKERS]))
            repeated = sum(each < 0 for each in tracked)
            return repeated >= _REPEATS or 2 < repeated == len(tracked)
        if not cells[cell] or mark < abs(cells[cell]):
            cells[cell] = mark
            if cells[_HAS_REPEATS]:
                cells[_HAS_REPEATS] = False
                cells[_ROWS:_WORKERS] = list(map(abs, cells[_ROWS:_WORKERS]))
        return False

    def repeats_pass(self, worker: int) -> bool:
        """Notes that this worker begins a pass. True if it has begun one before."""
        if worker >= _TRACKED_WORKERS:
            return False
        cells = self.cells()
        cells[_WORKERS + worker] += 1
        return bool(cells[_WORKERS + worker] > 1)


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
