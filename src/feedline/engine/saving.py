"""Saves a `Loader`'s position as a state, and puts a loader where a state says."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.datasets.source import Source
from feedline.engine.changes import Change, data_offsets, reconciled
from feedline.engine.epochs import Epochs
from feedline.engine.fingerprint import changed_kinds, fingerprint, refuse_changed
from feedline.engine.planning import PlanOptions
from feedline.engine.skipping import SkipCount
from feedline.engine.timeline import Timeline
from feedline.plan import state, state_format
from feedline.plan.task import Cursor
from feedline.streams.node import StreamNode
from feedline.streams.plan import StreamPlan

Build = Callable[[Source | StreamNode, PlanOptions], Epochs]
"""Makes a position at the start of the data, with an engine of its own."""


def save(position: Epochs, cursor: Cursor) -> dict[str, Any]:
    entries, batching = _entries(position, cursor), position.options.batching
    entries |= {"rows": _fingerprint(position, cursor), "global batch": batching.stride}
    return state_format.pack(entries, batching.rank)


def _entries(position: Epochs, cursor: Cursor) -> dict[str, Any]:
    """All that `_restore` needs."""
    options, plan, engine = position.options, position.plan, position.engine.options
    entries = plan.save(cursor) | position.timeline.saved(cursor)
    if engine.step.skip_limit is not None:
        entries |= {"skipped": 0, "skipped names": ""} | position.skips.saved()
    if options.budget:
        entries["budget"] = {**entries.get("budget", {}), **options.budget._saved()}
    if data := data_offsets(position.node, plan, cursor, options.order):
        entries["data"] = data
    if options.change:
        entries["changed"] = options.change.saved()
    if engine.code.draws_by_index:
        entries["draws by index"] = True
    return entries


def _fingerprint(position: Epochs, cursor: Cursor) -> Any:
    """It is taken again once an epoch has begun, as the user may change the data between them."""
    if unread := _unread_rows(position):
        return unread
    epochs_begun = cursor.epoch + bool(cursor.step)
    if epochs_begun not in position.fingerprints:
        position.fingerprints = {epochs_begun: fingerprint(position.node)}
    return position.fingerprints[epochs_begun]


def _unread_rows(position: Epochs) -> Any:
    """The fingerprint of a loaded state, while no batch has followed it."""
    if not position.loaded or position.sought or not position.is_resumed:
        return None
    entries, _ = position.loaded
    return None if entries.get("unchecked") else entries.get("rows")


def require_loaded_rows(position: Epochs) -> None:
    """For the start of a pass. Until then, a program may still prepare its dataset's epoch."""
    if rows := _unread_rows(position):
        refuse_changed(_changed_kinds(rows, position.node, position.cursor))


def _changed_kinds(rows: Any, node: Source | StreamNode, cursor: Cursor) -> list[str]:
    """Programs shuffle their own lists between epochs, and no row is lost by that."""
    with state.reading("rows"):
        kinds = changed_kinds(rows, fingerprint(node))
    if cursor.position or isinstance(node, StreamNode) or node.traits.moves_rows:
        return kinds
    return [kind for kind in kinds if kind != "lists" and not kind.startswith(".")]


def shard_of(saved: Any) -> tuple[int, int] | None:
    """The rank and world size that a state is of, if it holds only some of a stream's lanes."""
    entries = state_format.unpack(saved)
    own, lanes = entries.get("streams"), entries.get("lanes", 1)
    return (min(own), lanes // len(own)) if own and len(own) < lanes else None


def load(old: Epochs, node: Source | StreamNode, saved: Any, changed: bool, build: Build) -> Epochs:
    """The position at the state: `old` itself, unless the state needs another engine.

    `node` is the data as the user gave it.
    """
    options, entries = old.options, state_format.unpack(saved)
    if isinstance(old.plan, StreamPlan) and (lanes := entries.get("lanes")):
        if options.lanes not in (None, lanes):
            raise ValueError(
                f"the state has {lanes} lanes, and a run keeps its number of them. "
                f"Pass lanes={lanes}, not {options.lanes}"
            )
        options = options._replace(loaded_lanes=lanes)
        if lanes != old.plan.lanes:
            if lanes % (ranks := options.batching.world_size) and not _draws_by_index(entries):
                checks.warn(
                    f"The state has {lanes=}, which {ranks} ranks do not divide, so several ranks "
                    "read each lane. To avoid that, begin a run with lanes= that all its numbers "
                    "of ranks divide"
                )
            position = load(build(node, options), node, saved, changed, build)
            _retire(old)
            return position
    rewritten = reconciled(entries, node, old.plan, options.budget, changed)
    entries = rewritten or entries
    if changed:
        entries["unchecked"] = True
    elif entries.get("rows"):
        kinds = _changed_kinds(entries["rows"], node, state.cursor_of(entries))
        refuse_changed([kind for kind in kinds if not kind.startswith(".")])
    change = Change.of(entries)
    draws_alike = _draws_by_index(entries) == old.engine.options.code.draws_by_index
    if not rewritten and change == options.change and draws_alike:
        _restore(old, entries, False)
        old.options = options
        return old
    node = change.applied(node, options.seed) if change else node
    position = build(node, options._replace(change=change))
    _restore(position, entries, bool(rewritten))
    _retire(old)
    return position


def _draws_by_index(entries: Mapping[str, Any]) -> bool:
    return bool(entries.get("draws by index"))


class Copied(NamedTuple):
    """What makes another position begin its next pass at the same place."""

    entries: dict[str, Any] | None
    is_resumed: bool
    left_after: int
    """The batches of a loop that was left, so that the next one begins a new epoch."""


def copied(position: Epochs) -> Copied:
    cursor = position.next_start(is_epoch=False)
    has_history = position.options.change or position.engine.options.code.draws_by_index
    is_fresh = cursor == position.plan.first and not has_history
    return Copied(
        None if is_fresh else _entries(position, cursor),
        cursor == position.resumed_at,
        0 if cursor == position.next_start() else position.ready.delivered,
    )


def take_copied(position: Epochs, original: Copied) -> None:
    if original.entries is not None:
        _restore(position, original.entries, False)
    position.resumed_at = position.cursor if original.is_resumed else None
    position.ready.handed = original.left_after


def take_over(position: Epochs, old: Epochs) -> None:
    """Goes on from where the loader stood before its rank or world size became known."""
    was, plan = old.next_start(), position.plan
    is_resumed = was == old.resumed_at
    try:
        if loaded := (old.loaded if is_resumed else (_entries(old, was), False)):
            _restore(position, *loaded)
        if is_resumed and old.sought:
            position.seek(*old.sought)
        cursor = position.cursor
    except ValueError:  # The stream now has other lanes, which are read from their start.
        if is_resumed:
            raise
        size = was.stream and was.stream.epoch_size
        cursor = plan.resized(plan.first, size) if size else plan.first
    if not (cursor.step or is_resumed):
        cursor = plan.start_of(max(was.epoch, cursor.epoch), cursor)
        if not old.loaded:  # Its earlier epochs were counted for the wrong number of ranks.
            position.timeline = Timeline(plan, position.options.batching)
    position.jump_to(cursor)
    position.resumed_at = cursor if is_resumed else None
    _retire(old)


def _restore(position: Epochs, saved: Any, is_change: bool) -> None:
    cursor = position.plan.load(saved)
    timeline = position.timeline.loaded(saved, cursor, is_change)
    position.timeline, position.skips = timeline, SkipCount(saved)
    position.engine.options.code.draws_by_index = _draws_by_index(saved)
    position.move_to(cursor)
    position.resumed_at = position.cursor
    position.loaded, position.sought = (copy.deepcopy(saved), is_change), None


def _retire(position: Epochs) -> None:
    position.move_to(position.cursor)
    position.close()
