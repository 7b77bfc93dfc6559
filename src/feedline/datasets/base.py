"""The protocol of indexable data."""

import abc
import copy
from collections.abc import Iterator
from typing import Any

from feedline.batch.columns import Columns, samples_of
from feedline.plan.blocks import Blocks
from feedline.plan.task import Rows


class Source(abc.ABC):
    """Rows by id. Sources form a tree, with data at its leaves."""

    user_code = False
    """Whether this node itself calls the user's Python."""
    varies: str | None = None
    """What makes this node's rows change from epoch to epoch, if anything does."""
    decodes = False
    """Whether this node does costly work without the GIL, so that many threads gain."""
    classes: list[str] | None = None
    """The names of this node's own labels."""

    def __init__(self, length: int, *inputs: "Source") -> None:
        self._length = length
        self.inputs = inputs
        self._input_lengths = [len(each) for each in inputs]

    @abc.abstractmethod
    def take(self, rows: Rows) -> Columns:
        """Locate the rows, which are in range. Collation does the copying."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The structure, as saved states record it. Never code, and never to be reworded."""

    def for_collate_function(self, rows: Rows) -> Any:
        """What a function of the user's is given to collate."""
        return list(samples_of(self.take(rows)))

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

    def blocks(self) -> Blocks | None:
        """Set if the rows are decoded in blocks, too many to keep."""
        return next(filter(None, (each.blocks() for each in self.inputs)), None)

    def shuffling(self) -> "Source | None":
        """A twin that shuffles within itself, if permuting its rows from outside would do harm."""
        return None

    def checksum(self) -> str | None:
        """Of the data that this node itself holds or reads. Cache files record it."""
        return None

    def stamp(self) -> str | None:
        """Quicker than the checksum. While it is the same, so is the data."""
        return self.checksum()

    def locate(self, row: Rows) -> str | None:
        """The file that one row comes from, and its place there."""
        return next(filter(None, (each.locate(row) for each in self.inputs)), None)

    def name_row(self, rows: Rows, index: int) -> str:
        place = self.locate(rows.pick(slice(index, index + 1)))
        return f"sample {rows.ids[index]}" + (f" ({place})" if place else "")

    def begin_epoch(self, epoch: int, seed: int) -> None:
        for each in self.inputs:
            each.begin_epoch(epoch, seed)

    def reopen(self) -> None:  # noqa: B027
        """Forget what this node itself has opened."""

    def walk(self) -> Iterator["Source"]:
        yield self
        for each in self.inputs:
            yield from each.walk()


class RowByRow(Source):
    """Its row i is made from row i of its one input."""

    def __init__(self, parent: Source) -> None:
        super().__init__(0, parent)

    def __len__(self) -> int:
        return len(self.inputs[0])

    def shuffling(self) -> Source | None:
        if (parent := self.inputs[0].shuffling()) is None:
            return None
        twin = copy.copy(self)
        twin.inputs = (parent,)
        return twin


def classes_of(source: Source) -> list[str] | None:
    """None if the data has no classes, or joins data whose classes differ."""
    found = {tuple(node.classes) for node in source.walk() if node.classes is not None}
    return list(found.pop()) if len(found) == 1 else None
