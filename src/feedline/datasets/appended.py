"""A dataset as it was before files were appended, for the epoch that was under way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.tensors import Ids
from feedline.datasets.cache.node import Cached
from feedline.datasets.flat_map import FlatMap
from feedline.datasets.indexing import (
    Concat,
    Permuted,
    Selected,
    Sliced,
    Zip,
    grouped,
    take_from_each,
)
from feedline.datasets.pack.node import Packed
from feedline.datasets.source import Mapped, Source
from feedline.datasets.windows import RowWindows
from feedline.plan.order import Order, Spliced
from feedline.plan.task import Rows


class Earlier(NamedTuple):
    """A dataset as it was."""

    node: Source
    is_leading: bool
    """Whether its rows are the first rows of today's."""


class Grown(Source):
    """Has the earlier rows up to the epoch `until`, and today's after it."""

    def __init__(self, earlier: Earlier, now: Source, until: int) -> None:
        super().__init__(len(now), earlier.node, now)
        self.traits, self.is_leading, self.until = now.traits, earlier.is_leading, until

    def take(self, rows: Rows) -> Columns:
        return take_from_each(self.inputs, self._which(rows), rows)

    def routes(self, rows: Rows) -> Iterable[tuple[Source, Rows]]:
        return ((self.inputs[n], rows.pick(places)) for n, places in grouped(self._which(rows)))

    def _which(self, rows: Rows) -> Ids:
        return (rows.epochs > self.until).astype(np.int64)

    def order(self, seed: int, shuffle: bool, order: Any) -> Order:
        before, after = (each.order(seed, shuffle, order) for each in self.inputs)
        return Spliced(before, after, self.until)

    def places(self, epoch: int, offsets: Ids) -> tuple[Ids, Ids]:
        earlier, now = self.inputs
        later = max(epoch, self.until + 1)
        span = (later - epoch) * len(earlier)
        both = earlier.places(epoch, offsets), now.places(later, offsets - span)
        epochs, positions = np.where(offsets < span, *both)
        return epochs, positions

    def describe(self) -> str:
        return self.inputs[1].describe()


class _First(Source):
    """A dataset's first rows, to stand for a cache of them. So it is not shuffled by blocks."""

    def __init__(self, parent: Source, length: int) -> None:
        super().__init__(length, parent, blocks=None)

    def take(self, rows: Rows) -> Columns:
        return self.inputs[0].take(rows)

    def describe(self) -> str:
        return self.inputs[0].describe()


def leaves(node: Source) -> Iterator[Source]:
    """In the order in which `earlier` meets them. A cache stands for what it was made from."""
    waiting = [node]
    while waiting:
        if not (parents := _made_from(node := waiting.pop())):
            yield node
        waiting += reversed(parents)


def _made_from(node: Source) -> Sequence[Source]:
    if isinstance(node, Cached):
        return [] if node.original is None else [node.original]
    return node.inputs


def earlier(node: Source, shorten: Callable[[Any], Source | None]) -> Earlier | None:
    """The dataset on the leaves that `shorten` gives. None if it cannot be told what that was."""
    if not (parents := _made_from(node)):
        return Earlier(leaf, True) if (leaf := shorten(node)) else None
    found = list(filter(None, [earlier(each, shorten) for each in parents]))
    if len(found) < len(parents):
        return None
    is_same = [each.node is parent for each, parent in zip(found, parents)]
    if all(is_same):
        return Earlier(node, True)
    nodes, are_leading = [each.node for each in found], all(each.is_leading for each in found)
    if isinstance(node, Concat):
        return Earlier(Concat(nodes), are_leading and all(is_same[:-1]))
    if isinstance(node, Zip) and len(set(map(len, nodes))) == 1:
        return Earlier(Zip(nodes, node.align), are_leading)
    return _on_parent(node, *found[0])


def _on_parent(node: Source, parent: Source, is_leading: bool) -> Earlier | None:
    if isinstance(node, Mapped):
        return Earlier(Mapped(parent, node.transform), is_leading)
    if isinstance(node, Packed):  # Its last row, or with "fit" any, may hold new documents now.
        return Earlier(Packed(parent, node.packing, 0), False)
    if isinstance(node, RowWindows):
        return Earlier(RowWindows(parent, node.size, node.stride), is_leading)
    if isinstance(node, Permuted) and node.purpose == "permute":
        return Earlier(Permuted(parent, node.seed, node.purpose), False)
    if isinstance(node, Cached):
        return _cached(node, parent, is_leading)
    if not is_leading:  # What the others found in their scans is of today's rows.
        return None
    if isinstance(node, Selected):
        is_old = node.ids < len(parent)
        return Earlier(Selected(parent, node.ids[is_old]), bool(is_old[: is_old.sum()].all()))
    if isinstance(node, Sliced) and (kept := node.kept).step > 0:
        shorter = range(min(kept.start, len(parent)), min(kept.stop, len(parent)), kept.step)
        return Earlier(Sliced(parent, shorter), True)
    if isinstance(node, FlatMap):
        return Earlier(node.on_first_rows(parent), True)
    return None


def _cached(node: Cached, original: Source, is_leading: bool) -> Earlier | None:
    skipped = [each for each in node.left_out if each.id < len(original)]
    if node.left_out and not is_leading:
        return None
    rows = _First(node if is_leading else original, len(original) - len(skipped))
    return Earlier(Cached(rows, original, skipped, None), is_leading)
