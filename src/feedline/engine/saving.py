"""Saves a `Loader`'s position as a state, and puts a loader where a state says."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from feedline.datasets.source import Source
from feedline.engine.changes import Change, data_standing, reconciled
from feedline.engine.epochs import Epochs
from feedline.engine.planning import PlanOptions
from feedline.engine.skipping import SkipCount
from feedline.engine.timeline import Timeline
from feedline.plan import state
from feedline.plan.task import Cursor
from feedline.streams.node import StreamNode

Build = Callable[[Source | StreamNode, PlanOptions], Epochs]
"""Makes a position at the start of the data, with an engine of its own."""


def save(position: Epochs, cursor: Cursor) -> dict[str, Any]:
    options, plan = position.options, position.plan
    saved = plan.save(cursor) | position.timeline.saved(cursor) | position.skips.saved()
    if options.budget:
        saved["budget"] = {**saved.get("budget", {}), **options.budget._saved()}
    if data := data_standing(position.node, plan, cursor, options.order):
        saved["data"] = data
    if options.change:
        saved["changed"] = options.change.saved()
    return state.numbered(saved)


def shard_of(saved: Any) -> list[int] | None:
    """The rank and world size that a state is of, if it is one rank's."""
    shard = saved.get("shard") if isinstance(saved, Mapping) else None
    return shard if isinstance(shard, list) else None


def load(old: Epochs, node: Source | StreamNode, saved: Any, changed: bool, build: Build) -> Epochs:
    """The position at the state: `old` itself, unless the data or the budget has changed.

    `node` is the data as the user gave it.
    """
    options = old.options
    new_state = reconciled(saved, node, old.plan, options.budget, changed)
    change = Change.of(new_state or saved)
    if not new_state and change == options.change:
        _restore(old, saved, False)
        return old
    node = change.applied(node, options.seed) if change else node
    position = build(node, options._replace(change=change))
    _restore(position, new_state or saved, bool(new_state))
    _retire(old)
    return position


def copied(position: Epochs) -> tuple[Any, bool]:
    """What `take_copied` needs to make another position begin its next pass at the same place."""
    cursor = position.next_start(is_epoch=False)
    is_fresh = cursor == position.plan.first and not position.options.change
    return None if is_fresh else save(position, cursor), cursor == position.resumed_at


def take_copied(position: Epochs, saved: Any, is_resumed: bool) -> None:
    if saved is not None:
        _restore(position, saved, False)
    position.resumed_at = position.cursor if is_resumed else None


def take_over(position: Epochs, old: Epochs) -> None:
    """Goes on from where the loader stood before its rank or world size became known."""
    was, plan = old.next_start(), position.plan
    is_resumed = was == old.resumed_at
    try:
        if loaded := (old.loaded if is_resumed else (save(old, was), False)):
            _restore(position, *loaded)
        if is_resumed and old.sought:
            position.seek(*old.sought)
        cursor = position.cursor
    except ValueError:  # This rank now reads parts of its own, from their start.
        if is_resumed:
            raise
        size = was.stream and was.stream.epoch_size
        cursor = plan.resized(plan.first, size) if size else plan.first
    if not (cursor.step or is_resumed):
        cursor = plan.start_of(max(was.epoch, cursor.epoch), cursor)
        if not old.loaded:  # Its earlier epochs were counted for the wrong number of ranks.
            position.timeline = Timeline(plan, position.options.batching)
    position.jump_to(cursor)
    take_copied(position, None, is_resumed)
    _retire(old)


def _restore(position: Epochs, saved: Any, is_change: bool) -> None:
    cursor = position.plan.load(saved)
    timeline = position.timeline.loaded(saved, cursor, is_change)
    position.timeline, position.skips = timeline, SkipCount(saved)
    position.move_to(cursor)
    position.resumed_at = position.cursor
    position.loaded, position.sought = (copy.deepcopy(saved), is_change), None


def _retire(position: Epochs) -> None:
    position.move_to(position.cursor)
    position.close()
