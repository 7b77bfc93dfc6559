"""Positions in a stream, from which it can be read again. They are part of the saved state."""

import dataclasses
from typing import Any, NamedTuple


class ReadPosition(NamedTuple):
    """A point in one cycle's records, in the order they are read."""

    records: int = 0
    """How many lie before it."""
    part: int = 0
    """How many parts lie wholly before it."""
    offset: int = 0
    """How many records of the next part lie before it."""
    first: str | None = None
    """A hash of that part's first record, which tells whether the stream repeats itself."""
    own: Any = None
    """The iterator's own state there, if it has one."""


@dataclasses.dataclass(frozen=True, slots=True)
class RecordPosition:
    """A point in the stream as it comes out of the shuffle window."""

    cycle: int
    """How often the stream has started again."""
    index: int = 0
    spot: ReadPosition = dataclasses.field(default=ReadPosition(), compare=False)
    """The same point or, when shuffling, the start of the window that holds it."""

    def __reduce__(self) -> Any:
        # Workers never read the stream, and an iterator's state may be large.
        return RecordPosition, (self.cycle, self.index)


class RowPosition(NamedTuple):
    """A point in the rows that are left after `filter` and `flat_map`."""

    mark: RecordPosition
    skip: int
    """The rows made from the mark on that lie before it."""
    epoch_size: int | None
