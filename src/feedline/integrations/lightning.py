"""Loader states in Lightning's checkpoints."""

import sys
from typing import Any

from feedline.common import checks
from feedline.engine import lightning_loop
from feedline.integrations import _rank_states

__all__ = ["LoaderState"]  # noqa: F822
_KEY = "feedline"


class _LoaderState:
    """A callback that saves every rank's loader states, and restores them at any step.

    Lightning itself saves those of rank 0 alone, and does not always load them.
    """

    _saved: list[list[Any]] | None = None

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if loaders := _stateful_loaders(trainer):
            is_ahead = lightning_loop.holds_a_batch(trainer.fit_loop)
            own = [_state_of(loader, is_ahead) for loader in loaders]
            checkpoint[_KEY] = _rank_states.gathered(own)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        # Taken away, as Lightning would load rank 0's states on every rank.
        lightnings = loop.pop("combined_loader", None)
        self._saved = checkpoint.get(_KEY) or (lightnings and [lightnings])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        saved, self._saved = self._saved, None
        if not saved:
            return
        loop, loaders = trainer.fit_loop, _stateful_loaders(trainer)
        states = _rank_states.of_rank(saved, trainer.global_rank, trainer.world_size)
        if len(states) != len(loaders):
            raise ValueError(
                f"the checkpoint has the states of {len(states)} training loaders, but there are "
                f"{len(loaders)}. Pass the same loaders, or resume without LoaderState"
            )
        for loader, state in zip(loaders, states):
            loader.load_state_dict(state)
        if lightning_loop.holds_a_batch(loop):  # That batch is from before the state was loaded.
            iter(loop._data_fetcher)
        progress = loop.epoch_progress
        if loop.restarted_mid_epoch and progress.current.ready == progress.current.processed:
            # Resumed on an epoch's last batch, Lightning does not count the next epoch as begun.
            # A checkpoint within that one would then be taken for one of its start.
            progress.increment_ready()
            progress.increment_started()


def _stateful_loaders(trainer: Any) -> list[Any]:
    combined = trainer.fit_loop._combined_loader
    loaders = [] if combined is None else combined.flattened
    return [each for each in loaders if hasattr(each, "load_state_dict")]


def _state_of(loader: Any, is_ahead: bool) -> Any:
    """The state after the last batch that was trained on."""
    if is_ahead and hasattr(loader, "_state_before_latest"):
        return loader._state_before_latest()
    return loader.state_dict()


def __getattr__(name: str) -> Any:
    if name != "LoaderState":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # A Trainer takes only the callbacks of its own package.
    is_standalone = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
    package = checks.needs("pytorch_lightning" if is_standalone else "lightning.pytorch", name)
    about = {"__doc__": _LoaderState.__doc__, "__module__": __name__}
    globals()[name] = type(name, (_LoaderState, package.Callback), about)
    return globals()[name]
