"""Loader states in Lightning's checkpoints."""

import sys
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.engine import lightning_loop
from feedline.integrations import _rank_states

__all__ = ["LoaderState"]  # noqa: F822
_KEY = "feedline"


class _LoaderState:
    """A callback that saves every rank's loader states, and restores them at any step.

    Lightning itself saves those of rank 0 alone, and does not always load them.
    """

    _resumed: "_Resumed | None" = None
    _at_train_end: list[Any] | None = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if states := self._at_train_end or _states(trainer):
            checkpoint[_KEY] = _rank_states.gathered(states)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # Lightning now drops the batch that it read ahead, but a checkpoint may still follow.
        if lightning_loop.holds_a_batch(trainer.fit_loop):
            self._at_train_end = _states(trainer)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if trainer.state.fn != "fit" or not loop:
            return
        # Taken away, as Lightning would load rank 0's states on every rank.
        lightnings = loop["state_dict"].pop("combined_loader", None)
        if states := checkpoint.get(_KEY) or (lightnings and [lightnings]):
            self._resumed = _Resumed(states, *_correct_counters(loop, _KEY in checkpoint))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resumed, self._resumed, self._at_train_end = self._resumed, None, None
        if not resumed:
            return
        loop = trainer.fit_loop
        if every := trainer.reload_dataloaders_every_n_epochs:
            loop.setup_data()  # `estimated_stepping_batches` sets up those of epoch 0.
            loop._last_train_dl_reload_epoch = resumed.epoch - resumed.epoch % every
        if resumed.is_epoch_over:  # With `max_steps`, Lightning would go back into that epoch.
            loop._restarting = loop.epoch_loop.restarting = False
        try:
            _load(trainer, resumed)
        except ValueError:
            if not loop._should_reload_train_dl:  # The next loaders may have other data.
                raise
        # Lightning's iterator, and any batch that it read ahead, are from before the state.
        only_validates = loop.restarting and loop.epoch_loop.batch_progress.is_last_batch
        if lightning_loop.holds_a_batch(loop) and (only_validates or loop._should_reload_train_dl):
            loop._data_fetcher.batches.clear()  # It makes another before it trains.
        else:
            iter(loop._data_fetcher)


class _Resumed(NamedTuple):
    """The loader states of each rank in a checkpoint, and the epoch in which it was saved."""

    states: list[list[Any]]
    epoch: int
    is_epoch_over: bool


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


def _states(trainer: Any) -> list[Any]:
    """Each loader's state after the last batch that was trained on."""
    steps = trainer.fit_loop.epoch_loop.batch_progress.current
    is_ahead = lightning_loop.holds_a_batch(trainer.fit_loop) or steps.processed < steps.ready
    return [
        getattr(each, "_state_before_latest", each.state_dict)() if is_ahead else each.state_dict()
        for each in _stateful_loaders(trainer)
    ]


def _load(trainer: Any, resumed: _Resumed) -> None:
    loaders = _stateful_loaders(trainer)
    states = _rank_states.of_rank(resumed.states, trainer.global_rank, trainer.world_size)
    if len(states) != len(loaders):
        raise ValueError(
            f"the checkpoint has the states of {len(states)} training loaders, but there are "
            f"{len(loaders)}. Pass the same loaders, or resume without LoaderState"
        )
    for loader, state in zip(loaders, states):
        is_stand_in = "feedline dataloader" in state
        # Another library's loader would go on with the epoch that is over, and give nothing.
        if "feedline" in state or is_stand_in or not resumed.is_epoch_over:
            loader.load_state_dict(state)
        if is_stand_in and resumed.is_epoch_over and state["given"]:
            next(iter(loader), None)  # Lightning left that epoch unfinished, so leave it again.


def __getattr__(name: str) -> Any:
    if name != "LoaderState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A Trainer takes only the callbacks of its own package.
    is_standalone = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    package = checks.needs("pytorch_lightning" if is_standalone else "lightning.pytorch", name)
    about = {"__doc__": _LoaderState.__doc__, "__module__": __name__}
    globals()[name] = type(name, (_LoaderState, package.Callback), about)
    return globals()[name]
