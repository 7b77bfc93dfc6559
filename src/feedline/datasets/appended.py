"""A dataset whose epoch under way ends as it began, before files were appended."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.common.tensors import Ids
from feedline.datasets.indexing import Routed
from feedline.datasets.source import Earlier, Source
from feedline.plan.order import Order, Spliced
from feedline.plan.task import Rows


class Grown(Routed):
    """Has the earlier rows up to the epoch `until`, and today's after it."""

    def __init__(self, earlier: Earlier, now: Source, until: int) -> None:
        super().__init__(len(now), earlier.node, now)
        self.traits, self.is_leading, self.until = now.traits, earlier.is_leading, until

    def _route(self, rows: Rows) -> tuple[Ids, Rows]:
        return (rows.epochs > self.until).astype(np.int64), rows

    def order(self, seed: int, shuffle: bool, order: Any = None) -> Order:
        before, after = (each.order(seed, shuffle, order) for each in self.inputs)
        return Spliced(before, after, self.until)

    def places(self, epoch: int, offsets: Ids) -> tuple[Ids, Ids]:
        earlier, now = self.inputs
        later = max(epoch, self.until + 1)
        span = (later - epoch) * len(earlier)
        both = earlier.places(epoch, offsets), now.places(later, offsets - span)
        epochs, positions = np.where(offsets < span, *both)
        return epochs, positions

    @property
    def built_on(self) -> Sequence[Source]:
        return self.inputs[1:]

    def describe(self) -> str:
        return self.inputs[1].describe()
