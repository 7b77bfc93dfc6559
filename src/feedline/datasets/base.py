"""The protocol of indexable data."""

import abc
from collections.abc import Iterator

from feedline.batch.columns import Columns
from feedline.plan.task import Rows


class Source(abc.ABC):
    """Rows by id. Sources form a tree, with data at its leaves."""

    user_code = False
    """Whether this node itself calls the user's Python."""
    varies: str | None = None
    """What makes this node's rows change from epoch to epoch, if anything does."""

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

    def begin_epoch(self, epoch: int, seed: int) -> None:
        for each in self.inputs:
            each.begin_epoch(epoch, seed)

    def reopen(self) -> None:  # noqa: B027
        """Forget what this node itself has opened."""

    def walk(self) -> Iterator["Source"]:
        yield self
        for each in self.inputs:
            yield from each.walk()
