"""The order of an epoch: which id stands at each position."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline import _native
from feedline.common import checks, generators
from feedline.common.tensors import Ids
from feedline.plan.blocks import SCATTERED_READS, Blocks, BlockShuffle
from feedline.plan.randomness import derive, digest, generator
from feedline.plan.task import Rows


class Weighted:
    """An order that draws rows with replacement, each in proportion to its weight.

    weights: a number for each row.
    epoch_size: the draws in an epoch. By default, as many as there are rows.
    """

    def __init__(self, weights: Any, epoch_size: int | None = None) -> None:
        try:
            array = np.asarray(weights, np.float64)
        except (TypeError, ValueError):
            raise TypeError(f"weights must be numbers, not {checks.brief(weights)}") from None
        if array.ndim != 1 or not array.size:
            raise ValueError(f"weights must hold one number for each row, not shape {array.shape}")
        bad = np.flatnonzero(~(np.isfinite(array) & (array >= 0)))
        if bad.size:
            raise ValueError(f"weights[{bad[0]}] is {array[bad[0]]}; use finite weights from 0 up")
        if not array.any():
            raise ValueError("all weights are 0; at least one must be positive")
        self._size = len(array) if epoch_size is None else checks.whole("epoch_size", epoch_size, 1)
        self._bounds = array / array.max()  # so that the sum cannot overflow
        np.cumsum(self._bounds, out=self._bounds)
        self._bounds /= self._bounds[-1]


class Order:
    """The rows as they stand, and the base of the other orders."""

    name = "sequential"
    is_within = False
    """Whether the data is to shuffle itself."""
    is_pure = False
    """Whether its ids are arithmetic that any thread may do."""
    steady_from: int | None = 0
    """The epoch from which all have the same size, if that is known."""

    def __init__(self, rows: int, seed: int) -> None:
        self.rows = rows
        self.seed = seed

    def size(self, epoch: int) -> int:
        return self.rows

    def size_up_to(self, epoch: int, bound: int) -> int:
        """The size, or any number from `bound` up to it, if that is found sooner."""
        return self.size(epoch)

    def rows_between(self, first: int, stop: int) -> int:
        """In the epochs from `first` up to `stop`."""
        steady = stop if self.steady_from is None else min(max(first, self.steady_from), stop)
        alike = (stop - steady) * self.size(steady) if steady < stop else 0
        return sum(map(self.size, range(first, steady))) + alike

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return positions

    def at(self, epoch: int, positions: Ids) -> Rows:
        epochs = np.empty(len(positions), np.int64)
        epochs.fill(epoch)
        return Rows(self.ids(epoch, positions), epochs, positions, self.seed, None, self.is_within)

    def checksum(self, epoch: int) -> str | None:
        """A hash of the epoch's ids, where the name, seed and length do not fix them."""
        return None


class _Shuffled(Order):
    """A permutation for each epoch."""

    name, is_pure = "shuffled", True

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return _native.permute(derive(self.seed, "shuffle", epoch), self.rows, positions)


class _ShuffledWithin(Order):
    """The rows as they stand, of data that shuffles itself."""

    name, is_within = "shuffled within", True


class _ShuffledBlocks(Order):
    """A permutation that keeps few blocks open at a time."""

    is_pure = True

    def __init__(self, rows: int, seed: int, blocks: Blocks) -> None:
        super().__init__(rows, seed)
        self.name, self._blocks = f"shuffled by {blocks.name}", blocks
        self._recent: tuple[int, BlockShuffle] | None = None

    def ids(self, epoch: int, positions: Ids) -> Ids:
        recent = self._recent
        if recent is None or recent[0] != epoch:
            key = derive(self.seed, "shuffle", epoch)
            recent = self._recent = epoch, BlockShuffle(self._blocks, key)
        return recent[1].ids(positions)


class _WeightedDraws(Order):
    """The order of `Weighted`."""

    def __init__(self, rows: int, seed: int, weighted: Weighted) -> None:
        super().__init__(rows, seed)
        self._bounds, self._size = weighted._bounds, weighted._size
        if len(self._bounds) != rows:
            raise ValueError(
                f"there are {len(self._bounds)} weights for {rows} rows; give one each"
            )
        self.name = f"weighted {digest(self._bounds)} x {self._size}"

    def size(self, epoch: int) -> int:
        return self._size

    def ids(self, epoch: int, positions: Ids) -> Ids:
        epochs = np.full(len(positions), epoch, np.int64)
        words = _native.random_words(derive(self.seed, "weighted"), epochs, positions, 1)
        uniform = (words[:, 0] >> np.uint64(11)) * 2.0**-53
        return np.searchsorted(self._bounds, uniform, side="right").astype(np.int64, copy=False)


class _Computed(Order):
    """The ids that a function of the user's returns."""

    name, steady_from = "function", None

    def __init__(self, rows: int, seed: int, function: Callable[..., Any]) -> None:
        super().__init__(rows, seed)
        self._function = function
        self._recent: dict[int, Ids] = {}
        self._checksum: tuple[int, str] | None = None

    def size(self, epoch: int) -> int:
        return len(self._all_ids(epoch))

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return self._all_ids(epoch)[positions]

    def checksum(self, epoch: int) -> str:
        if self._checksum is None or self._checksum[0] != epoch:
            self._checksum = epoch, digest(self._all_ids(epoch))
        return self._checksum[1]

    def _all_ids(self, epoch: int) -> Ids:
        if epoch not in self._recent:
            ids = self._call(epoch)
            # Two are kept: the epoch being delivered and the one being prefetched.
            self._recent = {**dict(list(self._recent.items())[-1:]), epoch: ids}
        return self._recent[epoch]

    def _call(self, epoch: int) -> Ids:
        key = derive(self.seed, "order", epoch)
        with checks.blaming(f"by order() for epoch {epoch}"), generators.BorrowedGenerators():
            generators.seed(key)
            result = self._function(epoch, self.rows, generator(key))
            ids = np.array(result if hasattr(result, "__len__") else list(result))
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise ValueError(
                "order(epoch, n, rng) must return a flat, non-empty sequence of integers; "
                f"for epoch {epoch} it gave shape {ids.shape} and dtype {ids.dtype}"
            )
        for extreme in (ids.min(), ids.max()):
            if not 0 <= extreme < self.rows:
                raise IndexError(
                    f"order() gave the id {extreme} for epoch {epoch}, "
                    f"but ids run from 0 to {self.rows - 1}"
                )
        return ids.astype(np.int64, copy=False)


class Spliced(Order):
    """One order up to the epoch `until`, and another after it, as when files were appended."""

    def __init__(self, before: Order, after: Order, until: int) -> None:
        super().__init__(after.rows, after.seed)
        self.name, self._orders, self._until = after.name, (before, after), until
        self.is_within = after.is_within
        self.steady_from = None if after.steady_from is None else until + 1

    def size(self, epoch: int) -> int:
        return self._orders[epoch > self._until].size(epoch)

    def ids(self, epoch: int, positions: Ids) -> Ids:
        return self._orders[epoch > self._until].ids(epoch, positions)

    def checksum(self, epoch: int) -> str | None:
        return self._orders[epoch > self._until].checksum(epoch)


def choose_order(
    rows: int,
    seed: int,
    shuffle: bool,
    order: Any = None,
    blocks: Blocks | None = None,
    shuffles_itself: bool = False,
) -> Order:
    if order is None:
        if shuffle and shuffles_itself:
            return _ShuffledWithin(rows, seed)
        if shuffle and blocks:
            return _ShuffledBlocks(rows, seed, blocks)
        return _Shuffled(rows, seed) if shuffle else Order(rows, seed)
    if shuffle:
        raise ValueError("give shuffle=True or order=, not both: an order does its own shuffling")
    if blocks:
        checks.warn(f"order= may ask for rows from anywhere. {SCATTERED_READS}")
    if isinstance(order, Weighted):
        return _WeightedDraws(rows, seed, order)
    if hasattr(order, "weights") and hasattr(order, "num_samples"):
        raise TypeError("order takes no sampler. Pass fl.Weighted(sampler.weights, len(sampler))")
    if not callable(order):
        raise TypeError(
            "order must be fl.Weighted(...) or a function order(epoch, n, rng) that returns ids, "
            f"not {checks.brief(order)}. For fixed ids, use data.select(ids)"
        )
    return _Computed(rows, seed, order)
