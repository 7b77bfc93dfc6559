"""The rows that a `Budget` sorts together, and their batches. Saved states depend on it.

A row is named by its position in the epoch, which also keys its random draws.
"""

import abc
import itertools
from collections.abc import Callable

import numpy as np

from feedline import _native
from feedline.common.tensors import Array, Ids
from feedline.plan.budget import Batches, Bounds, buckets_of, without_repeats
from feedline.plan.order import Order
from feedline.plan.randomness import derive, digest
from feedline.plan.state import Identity, abridge
from feedline.plan.task import SPARES, Rows


class Windows(abc.ABC):
    """Divides each epoch's rows into windows, and each window into batches."""

    seed: int
    shuffle: bool
    size: int | None = None
    """The rows in a window, unless that is the whole epoch."""
    steady_from: int | None = None
    """The epoch from which all have the same number of batches."""
    spares: Rows | None = None

    @abc.abstractmethod
    def rows_in(self, epoch: int) -> int: ...

    def count(self, epoch: int) -> int:
        return -(-self.rows_in(epoch) // self.size) if self.size else 1

    @abc.abstractmethod
    def batches(self, epoch: int, window: int, bounds: Bounds) -> Batches: ...

    @abc.abstractmethod
    def cut(self, epoch: int, positions: Ids, bounds: Bounds, key: int | None) -> Batches:
        """Any of a window's rows, in batches."""

    def batch_count(self, epoch: int, bounds: Bounds) -> int | None:
        """Of the whole epoch, if that takes no work."""
        return None

    @abc.abstractmethod
    def rows(self, epoch: int, positions: Ids) -> Rows: ...

    @abc.abstractmethod
    def identity(self, structure: str, bounds: Bounds) -> Identity: ...

    @abc.abstractmethod
    def checksum(self, epoch: int) -> str:
        """Of the lengths."""

    def ids_checksum(self, epoch: int) -> str | None:
        """As `Order.checksum`."""
        return None

    def key(self, purpose: str, *numbers: int) -> int | None:
        return derive(self.seed, purpose, *numbers) if self.shuffle else None


class _Sorted:
    """A dataset's ids, by rising length."""

    def __init__(self, lengths: Array) -> None:
        self.lengths, self.ids = lengths, np.argsort(lengths, kind="stable")
        self.checksum = digest(lengths)
        self.buckets = buckets_of(lengths[self.ids])
        self._firsts: dict[Bounds, Ids] = {}

    def firsts(self, bounds: Bounds) -> Ids:
        if bounds not in self._firsts:
            self._firsts[bounds] = bounds.cut(self.lengths[self.ids])
        return self._firsts[bounds]


class WholeEpoch(Windows):
    """For rows that are the same in every epoch. They are sorted and cut once.

    Each epoch shuffles the rows within every bucket, and the order of the batches.
    """

    def __init__(
        self, lengths: Array, earlier: tuple[Array, int] | None, seed: int, shuffle: bool
    ) -> None:
        """`earlier` has the lengths before files were appended, and the last epoch on those."""
        self.seed, self.shuffle, self._now = seed, shuffle, _Sorted(lengths)
        self._earlier = _Sorted(earlier[0]) if earlier else self._now
        self.steady_from = earlier[1] + 1 if earlier else 0
        self.spares = None if earlier else Rows.by_hand(self._now.ids[:SPARES])
        self._recent: dict[int, Ids] = {}

    def _sorted(self, epoch: int) -> _Sorted:
        return self._earlier if epoch < (self.steady_from or 0) else self._now

    def rows_in(self, epoch: int) -> int:
        return len(self._sorted(epoch).ids)

    def batches(self, epoch: int, window: int, bounds: Bounds) -> Batches:
        return Batches.at(None, self._sorted(epoch).firsts(bounds), self.key("shuffle", epoch))

    def batch_count(self, epoch: int, bounds: Bounds) -> int:
        return len(self._sorted(epoch).firsts(bounds)) - 1

    def rows(self, epoch: int, positions: Ids) -> Rows:
        ids = self._ids(epoch).take(positions)
        return Rows(ids, np.full_like(ids, epoch), positions, self.seed)

    def cut(self, epoch: int, positions: Ids, bounds: Bounds, key: int | None) -> Batches:
        lengths = self._sorted(epoch).lengths[self._ids(epoch)[positions]]
        return Batches.of(positions, lengths, bounds, key)

    def _ids(self, epoch: int) -> Ids:
        rows = self._sorted(epoch)
        if not self.shuffle:
            return rows.ids
        if epoch not in self._recent:
            ids, key = np.empty_like(rows.ids), derive(self.seed, "budget", epoch)
            for start, stop in itertools.pairwise(rows.buckets):
                places = np.arange(stop - start, dtype=np.int64)
                order = _native.permute(derive(key, "bucket", start), stop - start, places)
                ids[start:stop] = rows.ids[start:stop].take(order)
            self._recent = {**dict(list(self._recent.items())[-1:]), epoch: ids}
        return self._recent[epoch]

    def identity(self, structure: str, bounds: Bounds) -> Identity:
        firsts = self._now.firsts(bounds)
        structure += f" in batches {self._now.checksum} {digest(firsts)}"
        order = "shuffled" if self.shuffle else "sequential"
        return Identity(len(firsts) - 1, self.seed, order, abridge(structure))

    def checksum(self, epoch: int) -> str:
        return self._sorted(epoch).checksum


class OrderWindows(Windows):
    """For a mix or an `order=`. Each window is a run of the order that plain batches would have."""

    def __init__(
        self, order: Order, size: int, measure: Callable[[Rows], tuple[Array, Ids]], checksum: str
    ) -> None:
        """`measure` gives the lengths of rows, and numbers that are equal for a row's repeats."""
        self.seed, self.shuffle, self.size = order.seed, order.name != "sequential", size
        self._order, self._size, self._measure, self._checksum = order, size, measure, checksum

    def rows_in(self, epoch: int) -> int:
        return self._order.size(epoch)

    def batches(self, epoch: int, window: int, bounds: Bounds) -> Batches:
        stop = min((window + 1) * self._size, self._order.size(epoch))
        positions = np.arange(window * self._size, stop, dtype=np.int64)
        return self.cut(epoch, positions, bounds, self.key("budget window", epoch, window))

    def rows(self, epoch: int, positions: Ids) -> Rows:
        return self._order.at(epoch, positions)

    def cut(self, epoch: int, positions: Ids, bounds: Bounds, key: int | None) -> Batches:
        return without_repeats(positions, *self._measure(self.rows(epoch, positions)), bounds, key)

    def identity(self, structure: str, bounds: Bounds) -> Identity:
        structure += f" in batches of {self._size} rows at a time"
        return Identity(self._order.rows, self.seed, self._order.name, abridge(structure))

    def checksum(self, epoch: int) -> str:
        return self._checksum

    def ids_checksum(self, epoch: int) -> str | None:
        return self._order.checksum(epoch)
