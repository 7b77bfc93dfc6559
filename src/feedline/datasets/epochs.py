"""The epoch and the draws of a dataset or stream that is read by the user's own code."""

import itertools
import sys
from typing import Any

from feedline.common import checks
from feedline.datasets.node import Node
from feedline.execute.context import current
from feedline.plan.randomness import derive

_SPARE_READS = 8
_MOST_PASSES = 20
_WORKERS_READS = itertools.count()


class FollowsEpochs:
    """The base of `Dataset` and `Stream`, for when they lie in a wrapper or another loader."""

    def __init__(self, node: Node) -> None:
        self._node, self._epoch = node, _Epoch()

    def set_epoch(self, epoch: int) -> None:
        """Under another library's loader, draw and mix as in this epoch from now on.

        Feedline's loaders need no such call, even if the data is wrapped in something else.

        epoch: the epoch's number, from 0.
        """
        self._epoch.set(checks.whole("the epoch", epoch))

    def _next_read(self, length: int | None = None) -> tuple[int, int]:
        """The epoch and the `Rows.salt` for one of `length` rows or, with None, for a pass."""
        state, traits = current.state, self._node.traits
        if not (traits.varies or traits.user_code or length is None):
            return 0, 0
        if state.turn:
            state.varied = traits.varies or state.varied
            return state.turn.next_read(is_pass=length is None)
        varies, told = traits.varies, self._epoch.number
        if told is not None or not (varies or traits.user_code):
            return told or 0, 0
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data and torch_data.get_worker_info()
        if worker and not (varies and _needs_the_number(self._node)):
            # Each epoch's workers have new seeds, or else they are persistent and count on.
            return 0, derive(worker.seed, "foreign", next(_WORKERS_READS))
        if varies and (worker or self._epoch.is_foreign(length)):
            raise RuntimeError(
                f"{varies} would give the same in every pass, as only Feedline's loaders tell the "
                "data its epoch. Call the data's set_epoch(epoch) before each pass, or load it "
                "with fl.Loader or feedline.compat.torch.DataLoader. set_epoch(0) keeps it fixed"
            )
        return 0, 0

    def _count_pass(self) -> None:
        self._epoch.passes += current.state.turn is None


class _Epoch:
    """The epoch that `set_epoch` gave. Until then, the signs that another loader is reading."""

    __slots__ = ("_cell", "_torch_state", "is_probed", "passes", "rows")

    def __init__(self, number: int | None = None, cell: Any = None) -> None:
        self._cell, self._torch_state = cell, None
        self.is_probed, self.passes, self.rows = False, 0, 0
        if number is not None:
            self.set(number)

    def __reduce__(self) -> Any:
        """A worker that `multiprocessing` starts shares the number. Any other copy has its own."""
        spawn = sys.modules.get("multiprocessing.context")
        is_shared = spawn and spawn.get_spawning_popen()
        return _Epoch, (None, self._cell) if is_shared else (self.number,)

    @property
    def number(self) -> int | None:
        return None if self._cell is None else int(self._cell.value)

    def set(self, number: int) -> None:
        if self._cell is None:  # In shared memory, to reach another loader's persistent workers.
            from multiprocessing import sharedctypes

            self._cell = sharedctypes.RawValue("q")
        self._cell.value = number

    def is_foreign(self, length: int | None) -> bool:
        """Counts a read of one of `length` rows, or with None the start of a pass.

        A wrapper hides a loader that has no workers. It shows only in that the rows come again,
        and that torch's generator has moved, as PyTorch's loader draws from it for each pass.
        """
        was_probed, self.is_probed = self.is_probed, False
        if self._torch_state is None:
            self._torch_state = _torch_state()
        self.rows += length is not None
        passes = self.passes + 1 if length is None else (self.rows - _SPARE_READS) / length
        if passes > 1.5 and self._torch_state != _torch_state():
            return True
        return was_probed or (passes > _MOST_PASSES and self.rows + self.passes > 1000)


def _torch_state() -> Any:
    torch = sys.modules.get("torch")
    return torch and torch.get_rng_state().numpy().tobytes()


def _needs_the_number(root: Node) -> bool:
    """Whether more than random draws depend on the epoch: a mix, or a source with `set_epoch`."""
    return any(n.traits.varies == "mix" or (n.traits.varies and not n.inputs) for n in root.walk())


def has_own_set_epoch(data: object) -> bool:
    """Not counting ours, which a wrapper may pass on. Our data follows the loader by itself."""
    method = getattr(data, "set_epoch", None)
    return method is not None and not isinstance(getattr(method, "__self__", None), FollowsEpochs)
