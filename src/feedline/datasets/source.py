"""The nodes of indexable data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.tensors import Ids
from feedline.datasets.node import Node, Traits, Transform
from feedline.plan.order import Order, choose_order
from feedline.plan.state import other_change
from feedline.plan.task import Rows

NO_IDS = np.empty(0, np.int64)


class Earlier(NamedTuple):
    """A dataset as it was before files were appended, or a mix in it changed."""

    node: "Source"
    same: int
    """How many of its first rows are also the first rows of today's."""

    @property
    def is_leading(self) -> bool:
        return self.same == len(self.node)


class Source(Node):
    """A node with a length, whose rows are taken by id."""

    inputs: tuple["Source", ...]
    keeps_samples = False
    """Whether each of its samples is one of an input's, with none of its fields changed."""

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

    def order(self, seed: int, shuffle: bool, order: Any = None) -> Order:
        blocks, shuffles_itself = self.traits.blocks, self.traits.shuffles_itself
        return choose_order(len(self), seed, shuffle, order, blocks, shuffles_itself)

    def places(self, epoch: int, offsets: Ids) -> tuple[Ids, Ids]:
        """The epoch and the position that lie so many rows after the start of `epoch`."""
        epochs, positions = np.divmod(offsets, len(self))
        return epochs + epoch, positions

    def sides(self, seed: int) -> list[tuple["Source", int]]:
        """The inputs that share this node's epochs, each with the seed that it is read with."""
        return [(each, seed) for each in self.inputs]

    def with_inputs(self, inputs: Sequence["Source"]) -> Self:
        """The same step on other inputs, which have the lengths that its own have."""
        twin = object.__new__(type(self))  # `copy` would lose what `__getstate__` leaves out.
        vars(twin).update(vars(self), inputs=tuple(inputs))
        return twin

    def narrowed(self, field: Any) -> "Source":
        """The same rows, with the other fields left unread where that can be done."""
        if not self.keeps_samples:
            return self
        narrow = self.with_inputs([each.narrowed(field) for each in self.inputs])
        narrow.traits = Traits.inherited(narrow.inputs)._replace(blocks=self.traits.blocks)
        return narrow

    def offsets(self, seed: int, epoch: int, position: int, delivered: Ids) -> dict[str, Any]:
        """Where the sources of the mixes in it stand, for `resume_from`.

        Only a mix and the maps after it are read in the order of their positions. Any other step
        may read a mix in any order, so it gives the offsets at the start of the epoch.
        """
        mixes = [(each, own) for each, own in self.sides(seed) if each.traits.moves_rows]
        found = [each.offsets(own, epoch, 0, NO_IDS) for each, own in mixes]
        return {"inputs": found} if found else {}

    def resume_from(self, saved: Mapping[str, Any], seed: int) -> "Source":
        """This node, with each source of the mixes in it going on from its saved offset."""
        if "inputs" not in saved or not self.traits.moves_rows:
            raise other_change("the data is no longer a mix")
        inner = iter(saved["inputs"])
        return self.with_inputs(
            [
                each.resume_from(next(inner), own) if each.traits.moves_rows else each
                for each, own in self.sides(seed)
            ]
        )

    @property
    def built_on(self) -> Sequence["Source"]:
        """The datasets that the user made it from. A cache's is its original."""
        return self.inputs

    def extent(self) -> Any:
        """What may change in this node itself, as JSON: its files, or the shares of a mix."""
        return None

    def at_extent(self, extent: Any) -> "Source | None":
        """The node as it was when it had that extent. None if it has changed otherwise."""
        return None

    def extents(self) -> list[Any]:
        """Those of this node and of all that it was built on, for `earlier`."""
        below = [extent for each in self.built_on for extent in each.extents()]
        return [own, *below] if (own := self.extent()) else below

    def earlier(self, extents: list[Any]) -> Earlier | None:
        """The dataset that had these extents, which it uses up. None if that cannot be rebuilt.

        The caller must still compare the result with what it knows of that dataset.
        """
        node: Source | None = self
        if extents and type(extents[0]) is type(self.extent()):
            node = self.at_extent(extents.pop(0))
        if node is None:
            return None
        inputs = list(filter(None, [each.earlier(extents) for each in node.built_on]))
        if len(inputs) < len(node.built_on):
            return None
        if all(then.node is now for then, now in zip(inputs, node.built_on)):
            return Earlier(node, len(node))
        return node.on_earlier(*inputs)

    def on_earlier(self, *inputs: Earlier) -> Earlier | None:
        """The same step on the earlier form of what it was built on, if that can be told."""
        return None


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
        is_needed = self.transform.writes in (None, field) or self.transform.removes == field
        return self if is_needed else self.inputs[0].narrowed(field)

    def with_inputs(self, inputs: Sequence[Source]) -> Self:
        return type(self)(inputs[0], self.transform)

    def offsets(self, seed: int, epoch: int, position: int, delivered: Ids) -> dict[str, Any]:
        return self.inputs[0].offsets(seed, epoch, position, delivered)

    def resume_from(self, saved: Mapping[str, Any], seed: int) -> Source:
        return self.with_inputs([self.inputs[0].resume_from(saved, seed)])

    def on_earlier(self, *inputs: Earlier) -> Earlier:
        ((parent, same),) = inputs
        return Earlier(self.with_inputs([parent]), same)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.transform.name}"
