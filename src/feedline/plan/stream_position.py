"""Positions in a stream, from which it can be read again. They are part of the saved state.

Records are read, then shuffled in windows, then filtered into rows. Each stage has a position,
which holds the position in the stage before.
"""

import dataclasses
from typing import Any, NamedTuple


class ReadPosition(NamedTuple):
    """A point in one cycle's records, in the order they are read. A cycle is one pass."""

    records: int = 0
    """How many records lie before it."""
    part: int = 0
    """How many parts lie wholly before it."""
    offset: int = 0
    """How many records of the next part lie before it."""
    first: str | None = None
    """A checksum of that part's first record, which tells whether the stream repeats itself."""
    own: Any = None
    """The iterator's own state there, if it has one."""


@dataclasses.dataclass(frozen=True, slots=True, order=True)
class RecordPosition:
    """A point in the records as they come out of the shuffle window."""

    cycle: int
    """How often the stream has started again."""
    index: int = 0
    read: ReadPosition = dataclasses.field(default=ReadPosition(), compare=False)
    """The same point or, when shuffling, the start of the window that holds it."""
    marks: tuple[ReadPosition, ...] = dataclasses.field(default=(), compare=False)
    """At a block's start, the positions from which those inside the block can be computed."""

    def __reduce__(self) -> Any:
        # Workers never read the stream, and an iterator's state may be large.
        return RecordPosition, (self.cycle, self.index)


class RowPosition(NamedTuple):
    """A point in the rows that are left after `filter` and `flat_map`."""

    record: RecordPosition
    skip: int
    """How many of the rows made from `record` on lie before it."""
    epoch_size: int | None
