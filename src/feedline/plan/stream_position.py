"""A position in a stream. It is worked out only when it is saved or compared."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from feedline.batch.compare import same

State: TypeAlias = dict[str, Any]
"""A point in one pass over a stream, as saved states hold it. `START` has the usual keys."""

START: State = {
    "index": 0,  # How many records have come out of the shuffle window.
    "skip": 0,  # How many of the rows that were made of the records from there on lie before it.
    "records": 0,  # How many records lie before that window, in the order of reading.
    "part": 0,  # How many parts lie wholly before those.
    "offset": 0,  # How many records of the next part do.
    "first": None,  # A checksum of that part's first record, to tell if the stream repeats itself.
    "own": None,  # The state of the part's iterator. Without one, it is read up to the offset.
}
"""Two more keys are there only if they are not 0. "done" counts records after "index" whose rows
all lie before the point, and "behind" the records that were read after "own" was taken."""


def unless_start(state: State | None) -> State | None:
    """None for the start of a pass, if nothing is known of its first record."""
    keys = "index", "skip", "done", "records", "part", "first"
    return state if state and (any(map(state.get, keys)) or state["own"] is not None) else None


def without(state: State, *keys: str) -> State:
    return {key: each for key, each in state.items() if key not in keys}


def rows_behind(state: State) -> int:
    """How many rows lie between the "index" and the point, if each record makes one."""
    return int(state.get("done", 0) + state["skip"])


def is_same_record(one: State, other: State) -> bool:
    """Whether two states of one pass have their "index" at the same record of the same data."""
    if one["index"] != other["index"]:
        return False
    pairs = [(one[key], other[key]) for key in ("first", "own")]
    # At a pass's start, one of them may not know its first record yet.
    return all(same(a, b) or not (one["index"] or (a and b)) for a, b in pairs)


class StreamPosition:
    """Where each of a rank's lanes stands, `steps` steps into a task."""

    __slots__ = ("_find", "_steps", "epoch_size")

    def __init__(
        self, find: Callable[[int], Sequence[State]], steps: int, epoch_size: int | None
    ) -> None:
        self._find, self._steps, self.epoch_size = find, steps, epoch_size

    @classmethod
    def of(cls, lanes: Sequence[State], epoch_size: int | None) -> "StreamPosition":
        return cls(lambda _: lanes, 0, epoch_size)

    def lanes(self) -> Sequence[State]:
        """A state for each lane, with the number of its pass under "cycle"."""
        return self._find(self._steps)

    def later(self, steps: int) -> "StreamPosition":
        return StreamPosition(self._find, self._steps + steps, self.epoch_size)

    def resized(self, epoch_size: int) -> "StreamPosition":
        return StreamPosition(self._find, self._steps, epoch_size)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StreamPosition) or self.epoch_size != other.epoch_size:
            return False
        if self._find is other._find and self._steps == other._steps:
            return True
        return all(
            all(one.get(key) == theirs.get(key) for key in ("cycle", "done", "skip", "drew"))
            and is_same_record(one, theirs)
            for one, theirs in zip(self.lanes(), other.lanes())
        )

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> Any:
        # Workers never read the stream, and an iterator's state may be large.
        return StreamPosition.of, ((), self.epoch_size)
