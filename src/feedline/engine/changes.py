"""Lets a state go on under a lower `Budget`, another mix or appended files."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.datasets import source_offsets
from feedline.datasets.source import Source
from feedline.plan import state
from feedline.plan.budget import Bounds, Budget
from feedline.plan.budget.plan import BudgetPlan, Recut, recut_at
from feedline.plan.indexed import IndexedPlan
from feedline.plan.protocol import EpochPlan
from feedline.plan.task import Cursor
from feedline.streams import changes as stream_changes
from feedline.streams.node import StreamNode
from feedline.streams.plan import StreamPlan

_BY_BLOCKS = " by blocks"


class Change(NamedTuple):
    """What a loader keeps of earlier changes. Its size does not depend on their number."""

    first: Cursor
    """The cursor at the latest change."""
    data: Mapping[str, Any] | None = None
    """The sources' offsets at the latest change of indexable data."""
    recut: Recut | None = None

    def saved(self) -> dict[str, Any]:
        optional = {"data": copy.deepcopy(self.data), "budget": self.recut and self.recut.saved()}
        return {"at": list(self.first[:3]), **{k: v for k, v in optional.items() if v}}

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Change | None":
        if "changed" not in saved:
            return None
        with state.reading("changed"):
            change = copy.deepcopy(saved["changed"])
            recut = Recut.loaded(change["budget"]) if "budget" in change else None
            return cls(Cursor(*change["at"]), change.get("data"), recut)

    def applied(self, node: Source | StreamNode, seed: int) -> Source | StreamNode:
        if self.data is None or not isinstance(node, Source):
            return node
        with state.reading("changed"):
            return source_offsets.continued(node, self.data, seed, "the data").node


def data_offsets(
    node: Source | StreamNode, plan: EpochPlan, cursor: Cursor, order: Any
) -> dict[str, Any] | None:
    """Each source's offset, for a later `changed=True`. None if this data cannot change."""
    if not (isinstance(node, Source) and isinstance(plan, IndexedPlan)):
        return None  # A stream's plan saves them itself.
    if order is None and source_offsets.mix_under_maps(node):
        position, later = plan.delivered(cursor)
        return source_offsets.offsets(
            node, plan.order.seed, cursor.epoch, position, later - position
        )
    if (order is None or callable(order)) and source_offsets.can_grow(node):
        return source_offsets.offsets(node, plan.order.seed, cursor.epoch, cursor.position)
    return None


def reconciled(
    saved: Any, node: Source | StreamNode, plan: EpochPlan, budget: Budget | None, changed: bool
) -> dict[str, Any] | None:
    """The state as this loader would have it, with the change noted. None if there is no change.

    `node` is the data as the user gave it.
    """
    cursor, identity = state.cursor_of(saved), plan.identity
    before, bounds = Change.of(saved) or Change(cursor), _other_bounds(saved, budget, changed)
    theirs = plan.identity_under(bounds) if bounds and isinstance(plan, BudgetPlan) else identity
    if not (changed and state.differences(saved, theirs)):
        state.require_same(saved, theirs)
        if not bounds:
            return None
        new = copy.deepcopy(dict(saved))
        if isinstance(plan, StreamPlan):
            for lane in saved["streams"].values():
                stream_changes.require_own_state(lane, "a Budget cannot change")
        else:
            before = before._replace(recut=recut_at(saved, before.recut))
    else:
        _require_only_data_differs(saved, identity, budget)
        with state.reading("data"):
            new, before = _on_other_data(saved, node, plan, before, bool(bounds))
    if budget:
        new["budget"] |= {"bounds": list(budget._bounds)}
        recut = before.recut
        if recut and (recut.epoch, recut.first) == (new["epoch"], new["position"]):
            new["budget"].pop("window", None)
    first = Cursor(new["epoch"], new["position"], new["step"])
    return new | identity._asdict() | {"changed": before._replace(first=first).saved()}


def _other_bounds(saved: Mapping[str, Any], budget: Budget | None, changed: bool) -> Bounds | None:
    if not budget or "budget" not in saved:
        return None
    with state.reading("budget"):
        bounds = Bounds(*saved["budget"]["bounds"])
    if not (changed or budget._bounds.is_within(bounds)):
        raise ValueError(
            f"the state is from another loader: its Budget had {bounds}, and this one has "
            f"{budget._bounds}. To raise a Budget, pass changed=True"
        )
    return None if bounds == budget._bounds else bounds


def _require_only_data_differs(
    saved: Mapping[str, Any], identity: state.Identity, budget: Budget | None
) -> None:
    # Other files have other blocks, which the name of a shuffle ends with.
    if str(saved["order"]).partition(_BY_BLOCKS)[0] == identity.order.partition(_BY_BLOCKS)[0]:
        identity = identity._replace(order=saved["order"])
    same = identity._replace(length=saved["length"], structure=saved["structure"])
    for difference in state.differences(saved, same):
        raise state.other_change(difference)
    if "data" not in saved:
        raise state.other_change(
            f"{'; '.join(state.differences(saved, identity))}. It has no mix or files that could "
            "change. If an earlier release saved the state, first load it with the data as it "
            "was, and save it again"
        )
    theirs = saved["budget"].get("rows") if "budget" in saved else "no Budget"
    if theirs != (budget._window if budget else "no Budget"):
        raise state.other_change("the Budget was added, removed or given another window")


def _on_other_data(
    saved: Mapping[str, Any],
    node: Source | StreamNode,
    plan: EpochPlan,
    before: Change,
    is_recut: bool,
) -> tuple[dict[str, Any], Change]:
    new, data = copy.deepcopy(dict(saved)), saved["data"]
    if isinstance(plan, StreamPlan) != ("streams" in saved):
        raise state.other_change("only one of the two is a stream")
    if isinstance(node, StreamNode):
        assert isinstance(plan, StreamPlan)
        new["streams"] = plan.migrated(saved)
        if (size := node.producer.epoch_size) != saved["length"]:
            if None in (size, saved["length"]):
                raise state.other_change("only one of the two streams has an epoch_size")
            for lane in new["streams"].values():
                lane["epoch_size"] = size
            if saved["position"] >= size:
                new = _at_next_epoch(new)
        return new, before
    epoch = source_offsets.continued(node, data, saved["seed"], "the data").epoch
    recut, budget = before.recut, new.get("budget", {})
    if epoch != saved["epoch"]:
        new, recut = _at_next_epoch(new), None
        budget.pop("window", None)
    elif "window" in budget and "sources" in data:  # The window begins again, on the new mix.
        recut = Recut(epoch, budget["window"][1], saved["position"], ())
    elif is_recut:
        recut = recut_at(saved, recut)
    if "window" in saved.get("budget", ()):
        budget["lengths"] = None
    return new, before._replace(data=data, recut=recut)


def _at_next_epoch(saved: dict[str, Any]) -> dict[str, Any]:
    """For a position that lies past the end of the new mix's epochs."""
    steps = {} if saved["epoch"] else {"steps": saved["step"]}
    return saved | steps | {"epoch": saved["epoch"] + 1, "position": 0, "step": 0}
