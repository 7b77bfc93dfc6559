"""The saved state. A stored format: every later release must go on reading it."""

import copy
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.plan.stream_position import ReadPosition, RecordPosition, RowPosition
from feedline.plan.task import Cursor

FORMAT = 1
_LONGEST_STRUCTURE = 300
_POSITION = ("epoch", "position", "step")


class Identity(NamedTuple):
    """What must be the same for the same batches to follow a position."""

    length: int | None
    seed: int
    order: str
    structure: str


def abridge(structure: str) -> str:
    """A description short enough for the state, which still differs if any part of it does."""
    text = structure.encode("ascii", "backslashreplace").decode()
    if len(text) <= _LONGEST_STRUCTURE:
        return text
    return f"{text[: _LONGEST_STRUCTURE - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def save(cursor: Cursor, identity: Identity) -> dict[str, Any]:
    return {"feedline": FORMAT, **dict(zip(_POSITION, cursor)), **identity._asdict()}


def load(state: Any, identity: Identity) -> Cursor:
    if not isinstance(state, Mapping) or "feedline" not in state:
        raise ValueError(
            f"this is not a Feedline state: {checks.brief(state)}. "
            "Pass the dict that loader.state_dict() returned"
        )
    if type(state["feedline"]) is not int or state["feedline"] != FORMAT:
        raise ValueError(
            f"the state has format {state['feedline']!r}, and this Feedline reads format {FORMAT}. "
            "If a newer release saved it, upgrade"
        )
    epoch, position, step = (count(state, key) for key in _POSITION)
    differences = [
        f"{key} {state[key]!r} in the state, but {value!r} here"
        for key, value in identity._asdict().items()
        if entry(state, key) != value
    ]
    if differences:
        raise ValueError(
            f"the state is from another loader: {'; '.join(differences)}. Build the loader as it "
            f"was, or start the epoch afresh with set_epoch({epoch})"
        )
    cursor = Cursor(epoch, position, step)
    if step > position:
        raise ValueError(f"the state is damaged: step {step} at position {position} is impossible")
    return cursor


def save_stream(position: RowPosition) -> dict[str, Any]:
    return {
        "cycle": position.record.cycle,
        "index": position.record.index,
        "skip": position.skip,
        "epoch_size": position.epoch_size,
        **copy.deepcopy(position.record.read._asdict()),
    }


def load_stream(saved: Any) -> RowPosition:
    cycle, index, skip, records, part, offset = (
        count(saved, key) for key in ("cycle", "index", "skip", "records", "part", "offset")
    )
    if not offset <= records <= index:
        raise ValueError(f"the state is damaged: {offset=}, {records=} and {index=} disagree")
    read = ReadPosition(
        records, part, offset, entry(saved, "first"), copy.deepcopy(entry(saved, "own"))
    )
    size = None if entry(saved, "epoch_size") is None else count(saved, "epoch_size")
    return RowPosition(RecordPosition(cycle, index, read), skip, size)


def not_before(first: Cursor, epoch: int) -> Cursor:
    """The start of an epoch up to that of `first`, where the data or the budget changed."""
    if epoch < first.epoch:
        raise ValueError(
            f"epoch {epoch} lies before the data or the Budget changed, in epoch {first.epoch}. "
            "To go back so far, load a state from then"
        )
    return first


def require_within(cursor: Cursor, size: int) -> None:
    if cursor.position >= size:
        raise ValueError(
            f"the state is damaged: step {cursor.step} at position {cursor.position} is impossible "
            f"in an epoch of {size} rows"
        )


def entry(state: Any, key: str) -> Any:
    if not isinstance(state, Mapping) or key not in state:
        raise ValueError(f"the state is damaged: it has no {key!r}")
    return state[key]


def count(state: Any, key: str) -> int:
    value = entry(state, key)
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"the state is damaged: its {key!r} is {checks.brief(value)}")
    return value
