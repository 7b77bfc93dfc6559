"""Lets a saved position go on in a stream with another mix, or with appended files.

A state holds the stream's outline. Each producer compares its own part of that, and changes its own
part of the state, in `migrate`.
"""

import copy
import math
from typing import Any

from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.datasets.source_offsets import identity
from feedline.plan.state import fingerprint, other_change
from feedline.plan.stream_position import START, State, rows_behind, unless_start
from feedline.streams.context import Context
from feedline.streams.filter import last_filter
from feedline.streams.node import PartState, Producer, StreamNode, producers_in


class SourceNeeded(ValueError):
    """A source is gone from a mix, though some rows that are partly delivered came from it."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name!r} cannot leave the mix yet, as rows that are packed or sorted together with "
            "its own are partly delivered. Give it a tiny weight now, and drop it at a later state"
        )


def outline(node: Node) -> dict[str, Any]:
    if isinstance(node, Source):
        return {"is": identity(node)}
    assert isinstance(node, StreamNode)
    if not node.producer.can_change:
        return {"is": fingerprint(node.describe(), node.producer.window)}
    return {"chain": fingerprint(_maps(node), node.producer.window), "of": node.producer.outline()}


def migrate(
    node: Node,
    context: Context,
    state: State,
    saved: dict[str, Any],
    until: float = 0,
    name: str = "the stream",
) -> State:
    """Where a pass over the node goes on, from a state of the data whose outline was `saved`.

    The records up to the number `until` must stay the same, as some are delivered already.
    """
    if not (isinstance(node, StreamNode) and node.producer.can_change):
        if saved.get("is") != outline(node)["is"]:
            raise _changed(name)
        return state
    producer = node.producer
    if "of" not in saved:
        saved = _of_release(node, saved, name)
    if saved["chain"] != fingerprint(_maps(node), producer.window):
        raise _changed(name)
    if saved["of"] == producer.outline():
        return state
    require_own_state(state, f"{name} cannot change")
    index, skip = state["index"] + state.get("done", 0), state["skip"]
    if not last_filter(node):
        index, skip = index + skip, 0
    if skip:  # Some rows of that record are delivered.
        until = max(until, index + 1)
    used = index - state["records"]
    at = PartState.of(state)
    if context.shuffle and producer.window > 1:
        until = math.inf if used or until else 0
    else:
        at = at._replace(offset=at.offset + used, behind=at.behind + used)
        state = state | {"index": index, "skip": skip, "done": 0, "records": index}
    return state | producer.migrate(context, at, saved["of"], until)._asdict()


def migrate_input(
    producer: Producer, context: Context, at: PartState, outline: State, until: float, key: str
) -> PartState:
    """For a producer that arranges groups of its input's rows. Its state has, under `key`, the
    position before the current group, and under "until" the number of the record after it.
    """
    if outline.get("options") != producer.outline()["options"]:
        raise other_change(f"{producer.name} has changed")
    own = at.own or {}
    is_begun = any(map(own.get, ("tokens", "rows", "cuts")))  # Version 0.2 saved no "until".
    until = math.inf if until or at.behind else own.get("until", math.inf if is_begun else 0)
    moved = migrate(producer.inputs[0], context, own.get(key) or START, outline["input"], until)
    return at._replace(own=own | {key: moved}) if own or until or unless_start(moved) else at


def records_before(state: State) -> int:
    """How many records the rows before a position are made of."""
    return int(state["index"] + state.get("done", 0) + (state["skip"] > 0))


def records_until(node: Node, state: State, rows: int) -> float:
    """The number of a record before which all of the node's next rows lie, if that can be told."""
    if not rows:
        return 0
    if last_filter(node):
        return math.inf
    return int(state["index"]) + rows_behind(state) + rows


def require_own_state(state: State, what: str) -> None:
    if state["own"] is None and state["offset"]:
        raise other_change(
            f"{what}, as the stream draws from the global random generators and so resumes by "
            "reading its pass again"
        )


def on_first_files(node: Node, count: int) -> StreamNode:
    """A copy of a stream that has one leaf, with only so many of its files or parts."""
    assert isinstance(node, StreamNode)
    if not node.inputs:
        return node.producer.first_files(count)
    twin = copy.copy(node)
    twin.inputs = (parent := on_first_files(node.inputs[0], count),)
    if not isinstance(node, Producer):
        twin.producer = parent.producer
    return twin


def _maps(node: StreamNode) -> str:
    return node.describe().removeprefix(node.producer.describe())


def _of_release(node: StreamNode, saved: dict[str, Any], name: str) -> dict[str, Any]:
    """Version 0.2 saved a checksum of the description, but for the sources of a mix."""
    if "sources" in saved and saved["maps"] == fingerprint(_maps(node)):
        return outline(node) | {"of": {"sources": saved["sources"]}}
    files = producers_in(node)[-1].file_list
    count = files.leading([saved["files"], saved.get("names")]) if "files" in saved else 0
    earlier = on_first_files(node, count) if 0 < count < len(files.names) else node
    if saved.get("is") != fingerprint(earlier.describe(), node.producer.window):
        raise _changed(name)
    return outline(earlier)


def _changed(name: str) -> ValueError:
    return other_change(f"{name} has changed otherwise than by files added after its last")
