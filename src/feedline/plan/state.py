"""The saved state. A stored format: every later release must go on reading it."""

import hashlib
from collections.abc import Mapping
from typing import Any

from feedline import checks
from feedline.plan.order import Order
from feedline.plan.task import Cursor

FORMAT = 1
_LONGEST_STRUCTURE = 300
_COUNTS = ("epoch", "position", "step", "length", "seed")
_TEXTS = ("order", "structure")


def abridge(structure: str) -> str:
    """A description short enough for the state, which still differs if any part of it does."""
    text = structure.encode("ascii", "backslashreplace").decode()
    if len(text) <= _LONGEST_STRUCTURE:
        return text
    return f"{text[: _LONGEST_STRUCTURE - 20]}... {hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _identity(order: Order, structure: str) -> dict[str, Any]:
    return {"length": order.rows, "seed": order.seed, "order": order.name, "structure": structure}


def save(cursor: Cursor, order: Order, structure: str) -> dict[str, Any]:
    state = {"feedline": FORMAT, **cursor._asdict(), **_identity(order, structure)}
    if cursor.position and (checksum := order.checksum(cursor.epoch)):
        state["ids"] = checksum
    return state


def load(state: Any, order: Order, structure: str) -> Cursor:
    """The state's cursor, once it is certain that the same batches follow it here."""
    require_format(state)
    for key in (*_COUNTS, *_TEXTS):
        require_entry(state, key, str if key in _TEXTS else int)
    differences = [
        f"{key} {state[key]!r} in the state, but {value!r} here"
        for key, value in _identity(order, structure).items()
        if state[key] != value
    ]
    if differences:
        raise ValueError(
            f"the state is from another loader: {'; '.join(differences)}. Build the loader as it "
            f"was, or start the epoch afresh with set_epoch({state['epoch']})"
        )
    cursor = Cursor(*(state[key] for key in Cursor._fields))
    if cursor.position and state.get("ids") != order.checksum(cursor.epoch):
        raise ValueError(
            f"the state is from another order: order() now gives other ids for epoch {cursor.epoch}"
        )
    if cursor.step > cursor.position or (
        cursor.position and cursor.position >= order.size(cursor.epoch)
    ):
        raise ValueError(
            f"the state is damaged: step {cursor.step} at position {cursor.position} is impossible "
            f"in an epoch of {order.size(cursor.epoch)} rows"
        )
    return cursor


def require_format(state: Any) -> None:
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


def require_entry(state: Mapping[str, Any], key: str, kind: type) -> None:
    if key not in state:
        raise ValueError(f"the state is damaged: it has no {key!r}")
    value = state[key]
    limit = float("inf") if key == "seed" else 2**63 - 1
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value <= limit):
        raise ValueError(f"the state is damaged: its {key!r} is {checks.brief(value)}")
