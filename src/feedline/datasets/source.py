"""The nodes of indexable data."""

import copy
from typing import Any

from feedline.batch.columns import Columns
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
    traits = source.traits
    return choose_order(len(source), seed, shuffle, order, traits.blocks, traits.shuffles_itself)
