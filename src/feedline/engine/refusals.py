"""Refuses a `Loader`'s pass that would give other rows than its loop expects."""

import weakref
from typing import Any

from feedline.engine.planning import PlanOptions
from feedline.plan.indexed import IndexedPlan
from feedline.plan.protocol import EpochPlan
from feedline.plan.task import Cursor


def unfinished_epoch(epoch: int) -> RuntimeError:
    return RuntimeError(
        f"epoch {epoch} was left unfinished. Unless every rank left it, they would now be in "
        f"different epochs, and their rows would overlap. Call loader.set_epoch({epoch + 1}) on "
        "every rank to go on, or take a number of batches with loader.steps(n)"
    )


def after_looks(count: int) -> RuntimeError:
    return RuntimeError(
        f"this loop follows {count} that took one batch each, as next(iter(loader)) does. Only one "
        "such look is undone, so the loop began in a later epoch. Look with loader.peek() instead. "
        "The loader is back where it stood before them"
    )


def require_no_filler(plan: EpochPlan, cursor: Cursor, options: PlanOptions, skips: bool) -> None:
    """For a loader that marks no filler. In an unshuffled pass it would be counted as data."""
    if options.shuffle or options.order is not None:
        return
    batching = options.batching
    # A last step of fewer rows than this is filled up.
    fewest = {"fill": batching.stride, "keep": batching.world_size}.get(batching.last, 1)
    if skips:
        cause = "fl.Skip puts filler in place of bad samples"
    elif fewest == 1:
        return
    else:
        size = cursor.stream and cursor.stream.epoch_size
        size = plan.order.size(cursor.epoch) if isinstance(plan, IndexedPlan) else size
        if size and not 0 < (size - cursor.position) % batching.stride < fewest:
            return
        need = "last='fill'" if batching.last == "fill" else f"{batching.world_size} level ranks"
        cause = f"the last step {'needs' if size else 'may need'} filler for {need}"
    raise ValueError(
        f"{cause}: copies of other rows, which would be counted twice. Pass valid='valid' or "
        "with_info=True, and leave out the rows marked False. If the copies do no harm, as in "
        "training, pass valid=False"
    )


# For each dataset's id, the settings of the dropped loaders that gave only its first epoch.
_SPENT: dict[int, set[object]] = {}


def note_spent(data: Any, settings: object) -> None:
    """A plain list is left out: it takes no weak reference, so another may get its id unseen."""
    if type(data).__weakrefoffset__:
        if id(data) not in _SPENT:
            weakref.finalize(data, _SPENT.pop, id(data))
        _SPENT.setdefault(id(data), set()).add(settings)


def is_spent(data: Any, settings: object) -> bool:
    return settings in _SPENT.get(id(data), ())


def same_epoch_again() -> ValueError:
    return ValueError(
        "an earlier Loader gave one epoch of this data, and this one would repeat its order and "
        "its draws. Keep one loader for all epochs, or call loader.set_epoch(epoch) on each. If "
        "the same epoch is meant, pass seed=0"
    )
