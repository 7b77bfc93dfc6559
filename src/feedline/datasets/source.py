"""The nodes of indexable data."""

import copy
from typing import Any

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.tensors import Ids
from feedline.datasets.node import Node, Traits, Transform
from feedline.plan.order import Order, choose_order
from feedline.plan.task import Rows


class Source(Node):
    """A node with a length, whose rows are taken by id."""

    inputs: tuple["Source", ...]
    keeps_samples = False
    """Whether each of its samples is one of an input's, unchanged."""

    def __init__(self, length: int, *inputs: "Source", **traits: Any) -> None:
        super().__init__(*inputs, **traits)
        if blocks := self.traits.blocks:
            self.traits = self.traits._replace(reads_ahead=blocks.share / 2)
        self._length = length
        self._input_lengths = [len(each) for each in inputs]

    def __len__(self) -> int:
        for each, before in zip(self.inputs, self._input_lengths):
            if len(each) != before:
                raise RuntimeError(
                    f"a source had {before} rows when this dataset was built on it, and now has "
                    f"{len(each)}. Build the dataset again"
                )
        return self._length

    def __bool__(self) -> bool:
        return True  # whatever its length

    def transformed(self, transform: Transform) -> "Source":
        return Mapped(self, transform)

    def order(self, seed: int, shuffle: bool, order: Any) -> Order:
        blocks, shuffles_itself = self.traits.blocks, self.traits.shuffles_itself
        return choose_order(len(self), seed, shuffle, order, blocks, shuffles_itself)

    def places(self, epoch: int, offsets: Ids) -> tuple[Ids, Ids]:
        """The epoch and the position that lie so many rows after the start of `epoch`."""
        epochs, positions = np.divmod(offsets, len(self))
        return epochs + epoch, positions

    def extent(self) -> list[Any] | None:
        """Of files that more could be appended to: what `at_extent` needs, for a saved state."""
        return None

    def at_extent(self, extent: list[Any]) -> "Source | None":
        """The node as it was then. None unless files have only been appended since."""
        return None

    def narrowed(self, field: Any) -> "Source":
        """The same rows, with the other fields left unread where that can be done."""
        if not self.keeps_samples:
            return self
        narrow = copy.copy(self)
        narrow.inputs = tuple(each.narrowed(field) for each in self.inputs)
        narrow.traits = Traits.inherited(narrow.inputs)._replace(blocks=self.traits.blocks)
        return narrow


class Mapped(Source):
    """A dataset with a transform applied to each row."""

    def __init__(self, parent: Source, transform: Transform) -> None:
        super().__init__(0, parent)
        self.transform, self.traits = transform, transform.traits_after(parent)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def take(self, rows: Rows) -> Columns:
        return self.transform.apply(self.inputs[0], rows)

    def narrowed(self, field: Any) -> Source:
        return self if self.transform.writes in (None, field) else self.inputs[0].narrowed(field)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.transform.name}"


def order_of(source: Source, seed: int, shuffle: bool, order: Any = None) -> Order:
    return source.order(seed, shuffle, order)
