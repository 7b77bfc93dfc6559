"""The entries of a saved state, and their checks. `state_format` has their stored form."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.plan.task import Cursor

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


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]


def save(cursor: Cursor, identity: Identity) -> dict[str, Any]:
    return dict(zip(_POSITION, cursor)) | identity._asdict()


def load(state: Any, identity: Identity) -> Cursor:
    cursor = cursor_of(state)
    require_same(state, identity)
    return cursor


def cursor_of(state: Any) -> Cursor:
    epoch, position, step = (count(state, key) for key in _POSITION)
    if step > position:
        raise ValueError(f"the state is damaged: step {step} at position {position} is impossible")
    return Cursor(epoch, position, step)


def differences(state: Mapping[str, Any], identity: Identity) -> list[str]:
    return [
        f"{key} {state[key]!r} in the state, but {value!r} here"
        for key, value in identity._asdict().items()
        if entry(state, key) != value
    ]


def require_same(state: Mapping[str, Any], identity: Identity) -> None:
    if not (found := differences(state, identity)):
        return
    fix = f"Build the loader as it was, or start the epoch afresh with set_epoch({state['epoch']})"
    if "data" in state and state["seed"] == identity.seed:
        fix = (
            "If a mix has other weights or sources, or files were appended, go on with "
            "load_state_dict(state, changed=True). Otherwise build the loader as it was"
        )
    raise ValueError(f"the state is from another loader: {'; '.join(found)}. {fix}")


def other_change(what: str) -> ValueError:
    return ValueError(
        "changed=True takes other weights or sources in a mix, and files appended to a read. "
        f"The state is from another loader: {what}. Build the loader as it was; in a mix, other "
        "data can come in under a new name"
    )


@contextlib.contextmanager
def reading(key: str) -> Iterator[None]:
    """Around code that takes apart one of the state's nested values."""
    try:
        yield
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise ValueError(f"the state is damaged: its {key!r} cannot be read ({error!r})") from error


def checked_lane(saved: Any) -> dict[str, Any]:
    """One lane's position in a stream."""
    _, index, _, records, _, offset = (
        count(saved, key) for key in ("cycle", "index", "skip", "records", "part", "offset")
    )
    if not offset <= records <= index:
        raise ValueError(f"the state is damaged: {offset=}, {records=} and {index=} disagree")
    for key in "first", "own":
        entry(saved, key)
    if entry(saved, "epoch_size") is not None:
        count(saved, "epoch_size")
    return dict(saved)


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
