"""Follows Lightning's fit loop, which tells a loader nothing but `sampler.set_epoch(n)`.

The loop is found on the call stack, since a loader must be right without a callback too.
"""

import inspect
import math
import sys
from typing import Any

from feedline.common import checks
from feedline.engine.position import Position

_ADVICE = "Add feedline.integrations.lightning.LoaderState() to the Trainer's callbacks"


def running_loop() -> Any:
    """The fit loop that is calling, if any. Its validation loop does not count."""
    if "lightning" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname.startswith("_EvaluationLoop."):
            break
        if frame.f_code.co_qualname.startswith("_FitLoop."):
            return frame.f_locals["self"]
    return None


def holds_a_batch(loop: Any) -> bool:
    """Lightning reads one batch ahead of loaders that have no length."""
    return bool(getattr(loop._data_fetcher, "batches", None))


def warn_if_not_restored(loop: Any) -> None:
    unused, loop._combined_loader_states_to_load = loop._combined_loader_states_to_load, []
    # Other states say no more than the number of the epoch, which Lightning sets.
    if any(
        each.get("step") or each.get("given") or each.get("stream", {}).get("epoch_size")
        for each in unused
        if "feedline" in each or "feedline dataloader" in each
    ):
        checks.warn(
            "Lightning has resumed without restoring the loader's state, so data will repeat. "
            + _ADVICE
        )
    elif getattr(loop, "restarted_on_epoch_end", False):
        checks.warn(
            "With max_steps, Lightning resumes inside the epoch that the checkpoint had ended, so "
            "data will be skipped. " + _ADVICE
        )


def begin_epoch(position: Position, number: int, loop: Any) -> None:
    """Moves the loader to Lightning's epoch `number`, but never to an epoch that it has given."""
    warn_if_not_restored(loop)
    first, cursor = number * _passes_per_epoch(position, loop), position.cursor
    # The first epoch of a run goes on with the iterator that Lightning made while setting up.
    keeps_iterator = not number or loop.restarting or getattr(loop, "is_resuming", False)
    has_begun = keeps_iterator and holds_a_batch(loop)
    if cursor.epoch < first:
        position.set_epoch(first, None)
        if has_begun:
            iter(loop._data_fetcher)
    elif not (has_begun or position.is_resumed):
        # A loader that was just set up again has given only the batch that Lightning read ahead.
        is_probed = holds_a_batch(loop) and loop._last_train_dl_reload_epoch == number
        position.set_epoch(cursor.epoch + (cursor.step > is_probed) if number else 0, None)


def _passes_per_epoch(position: Position, loop: Any) -> int:
    """Lightning cycles the shorter of several loaders until the longest ends."""
    loaders, length = loop._combined_loader, position.plan.length(position.plan.first)
    is_cycled = len(loaders.flattened) > 1 and loaders._mode == "max_size_cycle"
    if not (is_cycled and length and math.isfinite(loop.max_batches)):
        return 1
    return math.ceil(int(loop.max_batches) / length)
