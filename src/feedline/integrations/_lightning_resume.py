"""Takes loader states from Lightning's fit loop, and makes it go on at their next batch."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.integrations import _rank_states

_PRIVATE_PARTS = (
    "_combined_loader",
    "_data_fetcher",
    "_data_source",
    "_last_train_dl_reload_epoch",
    "_restarting",
    "_should_reload_train_dl",
)


class Resumed(NamedTuple):
    """The loader states of each rank in a checkpoint, and the epoch in which it was saved."""

    states: list[list[Any]]
    epoch: int
    is_epoch_over: bool
    is_exact: bool
    """False if Lightning alone saved them, as it did with releases up to 0.2."""


def require_private_parts(trainer: Any, *more: str) -> None:
    loop = trainer.fit_loop
    if missing := [name for name in (*_PRIVATE_PARTS, *more) if not hasattr(loop, name)]:
        package = sys.modules[type(loop).__module__.partition(".")[0]]
        raise RuntimeError(
            f"Feedline's loaders need the fit loop's {missing[0]}, which {package.__name__} "
            f"{package.__version__} lacks. They work with Lightning 2.5.5 to 2.6: install one"
        )


def is_our_state(state: Any) -> bool:
    return isinstance(state, Mapping) and ("feedline" in state or "feedline dataloader" in state)


def holds_a_batch(loop: Any) -> bool:
    """Lightning reads one batch ahead of loaders that have no length."""
    return bool(getattr(loop._data_fetcher, "batches", None))


def only_validates(loop: Any) -> bool:
    """Whether it resumes an epoch of which all batches have been trained on."""
    return bool(loop.restarting and loop.epoch_loop.batch_progress.is_last_batch)


def states(trainer: Any) -> list[Any]:
    """Each loader's state after the last batch that was trained on."""
    steps = trainer.fit_loop.epoch_loop.batch_progress.current
    is_ahead = holds_a_batch(trainer.fit_loop) or steps.processed < steps.ready
    return [
        getattr(each, "_state_before_latest", each.state_dict)() if is_ahead else each.state_dict()
        for each in _stateful_loaders(trainer)
    ]


def take_over(trainer: Any, loop: dict[str, Any], saved: list[list[Any]], is_ours: bool) -> Resumed:
    """Edits a checkpoint's fit loop before Lightning loads it. The loaders are not known yet."""
    require_private_parts(trainer, "is_resuming")  # Without it, only a resume goes wrong.
    loop["state_dict"].pop("combined_loader", None)  # It would load rank 0's on every rank.
    return Resumed(saved, *_correct_counters(loop, is_ours), is_ours)


def restore(trainer: Any, resumed: Resumed, changed: bool) -> None:
    loop = trainer.fit_loop
    if every := trainer.reload_dataloaders_every_n_epochs:
        loop.setup_data()  # `estimated_stepping_batches` sets up those of epoch 0.
        loop._last_train_dl_reload_epoch = resumed.epoch - resumed.epoch % every
    if resumed.is_epoch_over:  # With `max_steps`, Lightning would go back into that epoch.
        loop._restarting = loop.epoch_loop.restarting = False
    if not _stateful_loaders(trainer):
        return
    try:
        _load(trainer, resumed, changed)
    except ValueError as error:
        if not loop._should_reload_train_dl:  # The next loaders may have other data.
            raise ValueError(
                f"{error}. Under Lightning, pass changed=True as the callback "
                "LoaderState(changed=True), or ignore the states with LoaderState(restore=False)"
            ) from error
    # Lightning's iterator, and any batch that it read ahead, are from before the state.
    if holds_a_batch(loop) and (only_validates(loop) or loop._should_reload_train_dl):
        loop._data_fetcher.batches.clear()  # It makes another before it trains.
    elif not only_validates(loop):
        iter(loop._data_fetcher)


def _correct_counters(loop: dict[str, Any], is_ours: bool) -> tuple[int, bool]:
    """Makes a saved fit loop go on at the loaders' next batch. Returns (epoch, is_over).

    Lightning counts an epoch that was cut short as a whole one, and after resuming on an epoch's
    last batch it does not count the next as begun.
    """
    epochs, batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
    counted, steps = epochs["current"], batches["current"]
    epoch, is_over = counted["completed"], batches["is_last_batch"]
    if steps["processed"] < steps["ready"]:  # Saved within a step, which will be made again.
        is_over = batches["is_last_batch"] = False
        for scope in "total", "current":
            batches[scope] = dict.fromkeys(steps, batches[scope]["completed"])
    elif steps["completed"] < steps["ready"]:  # Saved at the end of a step.
        if is_over:
            batches["total"]["completed"] += 1
            loop["epoch_loop.state_dict"]["_batches_that_stepped"] += 1
    elif counted["processed"] > epoch:  # Saved at the end of an epoch.
        pass
    elif counted["started"] > epoch:  # Saved in validation. Lightning has yet to end the epoch.
        is_over = False
    elif is_ours and steps["ready"]:  # Saved between epochs, or after `fit`.
        epoch -= 1
    else:
        return epoch, False
    begun, ended = epoch + 1, epoch + is_over
    for scope in "total", "current":
        epochs[scope] = {"ready": begun, "started": begun, "processed": ended, "completed": ended}
    return epoch, is_over


def _stateful_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    loaders = [] if combined is None else combined.flattened
    return [each for each in loaders if hasattr(each, "load_state_dict")]


def _load(trainer: Any, resumed: Resumed, changed: bool) -> None:
    loaders = _stateful_loaders(trainer)
    place = trainer.global_rank, trainer.world_size
    saved = _rank_states.of_rank(resumed.states, *place)
    if len(saved) != len(loaders):
        raise ValueError(
            f"the checkpoint has the states of {len(saved)} training loaders, but there are "
            f"{len(loaders)}. Pass the same loaders"
        )
    is_over = resumed.is_epoch_over or only_validates(trainer.fit_loop)
    for loader, state, of_all_ranks in zip(loaders, saved, zip(*resumed.states)):
        if not is_our_state(state):
            if not is_over:  # It would go on with the epoch that is over, and give nothing.
                loader.load_state_dict(state)
            continue
        needed = _rank_states.to_load(loader, of_all_ranks, *place)
        # A subclass of the stand-in may take the state alone, as other loaders do.
        loader.load_state_dict(needed, **({"changed": True} if changed else {}))
        if hasattr(loader, "_end_epoch"):
            if is_over:  # Lightning may have left the stand-in's epoch unfinished.
                loader._end_epoch()
        elif len(loaders) == 1:
            if loader.epoch > state["epoch"] and changed and not is_over:
                _count_from_zero(trainer.fit_loop.epoch_loop.batch_progress.current)
            if not resumed.is_exact:
                _undo_read_ahead(trainer.fit_loop, loader, state)


def _undo_read_ahead(loop: Any, loader: Any, state: dict[str, Any]) -> None:
    """Lightning's own state of a stream lies past a batch that was never trained on."""
    batches = loop.epoch_loop.batch_progress
    is_ahead = holds_a_batch(loop) and state["step"] != batches.current.processed
    if is_ahead and loop.restarting and not batches.is_last_batch:
        loader.seek(batches.current.processed, state["epoch"] - (not state["step"]))


def _count_from_zero(steps: Any) -> None:
    """The new mix's epochs are too short for the position, so a whole one lies ahead."""
    behind = steps.ready
    for name in "ready", "started", "processed", "completed":
        setattr(steps, name, getattr(steps, name) - behind)
