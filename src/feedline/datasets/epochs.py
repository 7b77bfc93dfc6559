"""The epoch and the draws of a dataset or stream that is read by the user's own code."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NoReturn, TypeVar

import numpy as np

from feedline.common import checks, generators
from feedline.datasets.node import Node
from feedline.execute.context import current
from feedline.plan.randomness import derive

T = TypeVar("T")
_SPARE_READS = 8
_MOST_PASSES = 20
_MOST_COUNTERS = 2**25
_WORKERS_READS = itertools.count()


class FollowsEpochs:
    """The base of `Dataset` and `Stream`, for when they lie in a wrapper or another loader."""

    def __init__(self, node: Node) -> None:
        self._node, self._epoch = node, _Epoch()

    def set_epoch(self, epoch: int) -> None:
        """Under another library's loader, draw and mix as in this epoch. Call it before each pass.

        A row that is read again before the next call gets new draws. Feedline's loaders need no
        such call, even if the data is wrapped in something else.

        epoch: the epoch's number, from 0.
        """
        may_draw = self._node.traits.varies or self._node.traits.user_code
        rows = len(self) if may_draw and isinstance(self, Sized) else 0
        self._epoch.set(checks.whole("the epoch", epoch), rows)

    def _next_read(self, index: int | None = None, length: int = 1) -> tuple[int, int]:
        """The epoch and the `Rows.salt` for one of `length` rows or, with no index, for a pass."""
        state, traits, epoch = current.state, self._node.traits, self._epoch
        if not (traits.varies or traits.user_code or index is None):
            return 0, 0
        if state.turn:
            state.varied = self._node if traits.varies else state.varied
            return state.turn.next_read(is_pass=index is None)
        if epoch.number is not None:
            return epoch.number, 0 if index is None else epoch.earlier_reads(index)
        varying, worker = self._without_epoch(), torch_worker()
        if worker and not (varying and needs_the_epoch(varying)):
            # Each epoch's workers have new seeds, or else they are persistent and count on.
            return 0, derive(worker.seed, "foreign", next(_WORKERS_READS))
        epoch.torch_state = epoch.torch_state or generators.torch_state()
        if varying and (worker or epoch.is_repeated(None if index is None else length)):
            refuse(varying)
        return 0, 0

    def _without_epoch(self) -> Node | None:
        """The data that needs an epoch, if neither our loader nor `set_epoch` gives it one."""
        if current.state.turn or self._epoch.number is not None:
            return None
        return self._node if self._node.traits.varies else self._epoch.wrapped

    def _noting_wrapped(self, read: Callable[[], T]) -> T:
        """`read()`, in which the user's code may read data that changes with the epoch."""
        if (state := current.state).turn:
            return read()
        state.varied = None
        result = read()
        self._epoch.wrapped = state.varied or self._epoch.wrapped
        return result

    def _counted_pass(self, samples: Iterator[T]) -> Iterator[T]:
        def pieces() -> Iterator[Iterable[T]]:
            yield self._noting_wrapped(lambda: list(itertools.islice(samples, 1)))
            yield samples
            self._epoch.passes += current.state.turn is None

        return itertools.chain.from_iterable(pieces())


def refuse(varying: Node, *_: object) -> NoReturn:
    raise RuntimeError(
        f"{varying.traits.varies} would give the same in every pass, as only Feedline's loaders "
        "tell the data its epoch. Call the data's set_epoch(epoch) before each pass, with 0 each "
        "time to keep it fixed, or load it with fl.Loader or feedline.compat.torch.DataLoader"
    )


class _Epoch:
    """The epoch that `set_epoch` gave, and the reads so far.

    `set` puts both into shared memory, for the workers of another library's loader.
    """

    __slots__ = ("_number", "_reads", "passes", "rows", "torch_state", "wrapped")

    def __init__(self, number: Any = None, reads: Any = None) -> None:
        self._number, self._reads, self.passes, self.rows = number, reads, 0, 0
        self.torch_state: bytes | None = None
        """That of torch's global generator at the first read."""
        self.wrapped: Node | None = None
        """Data that changes with the epoch, and that the user's code was seen to read."""

    def __reduce__(self) -> Any:
        """A worker that `multiprocessing` starts shares the memory. Any other copy has its own."""
        spawn = sys.modules.get("multiprocessing.context")
        is_shared = spawn and spawn.get_spawning_popen()
        return _Epoch, (self._number, self._reads) if is_shared else (self.number,)

    @property
    def number(self) -> int | None:
        number: int | None = self._number if self._reads is None else self._number.value
        return number

    def set(self, number: int, rows: int) -> None:
        if self._reads is None:
            from multiprocessing import sharedctypes

            self._number = sharedctypes.RawValue("q")
            self._reads = sharedctypes.RawArray("H", min(rows + 1, _MOST_COUNTERS))
        self._number.value = number
        np.frombuffer(self._reads, np.uint16).fill(0)

    def earlier_reads(self, index: int) -> int:
        """Counts a read of this row, and returns how many there have been since `set`."""
        if self._reads is None:
            return 0
        count: int = self._reads[slot := index % len(self._reads)]
        self._reads[slot] = count + 1
        return count

    def is_repeated(self, length: int | None) -> bool:
        """Counts a read of one of `length` rows, or with None the start of a pass.

        A wrapper hides a loader that has no workers. It shows only in that the rows come again,
        and that torch's generator has moved, as PyTorch's loader draws from it for each pass.
        """
        self.rows += length is not None
        passes = self.passes + 1 if length is None else (self.rows - _SPARE_READS) / length
        if passes > 1.5 and self.torch_state != generators.torch_state():
            return True
        return passes > _MOST_PASSES and self.rows + self.passes > 1000


def torch_worker() -> Any:
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data and torch_data.get_worker_info()


def needs_the_epoch(root: Node) -> bool:
    """Whether more than random draws depend on the epoch: a mix, or a source with `set_epoch`."""
    return is_told_the_epoch(root) or any(node.traits.varies == "mix" for node in root.walk())


def is_told_the_epoch(root: Node) -> bool:
    """Whether it reads a source with `set_epoch`, the only kind of leaf that varies."""
    return any(node.traits.varies and not node.inputs for node in root.walk())


def has_own_set_epoch(data: object) -> bool:
    """Not counting ours, which a wrapper may pass on. Our data follows the loader by itself."""
    method = getattr(data, "set_epoch", None)
    return method is not None and not isinstance(getattr(method, "__self__", None), FollowsEpochs)
