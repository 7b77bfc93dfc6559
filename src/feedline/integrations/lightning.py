"""Loader states in Lightning's checkpoints.

Lightning adds this callback to every Trainer, through an entry point. So this module imports next
to nothing, and reads no private part of a Trainer until it has met a loader or a state of ours.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from feedline.integrations import _lightning_resume as resume
from feedline.integrations import _rank_states

__all__ = ["LoaderState"]  # noqa: F822
_KEY = "feedline"
_PACKAGES = "lightning.pytorch", "pytorch_lightning"
# A Trainer takes the callbacks of its own package. Each class has a name, so that it pickles.
_ADDED = {"FeedlineState": "lightning.pytorch", "FeedlineStateStandalone": "pytorch_lightning"}


class _LoaderState:
    """A callback that saves every rank's loader states, and restores them at any step.

    Every Trainer has one already, which acts only on Feedline's loaders. Yours takes its place, and
    also serves the stateful loaders of other libraries.

    changed: resume on another mix or appended files, as `load_state_dict(changed=True)` does.
    restore: with False, the checkpoint's loader states are ignored, as for wholly other data.
    """

    _is_added = False
    """Whether it comes from the entry point, and not from the user."""
    _resumed: resume.Resumed | None = None
    _at_train_end: list[Any] | None = None
    _changed, _restore = False, True

    def __init__(self, *, changed: bool = False, restore: bool = True) -> None:
        self._changed, self._restore = changed, restore

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if not trainer.global_step:  # The user's list of callbacks may have served another Trainer.
            self._resumed = self._at_train_end = None
        # No hook is called between a request for loaders and Lightning's first use of them.
        loop = trainer.fit_loop
        if stage == "fit" and (source := getattr(loop, "_data_source", None)):
            source.dataloader = functools.partial(_requested, trainer, source)
            validation = getattr(loop.epoch_loop, "val_loop", None)
            if trainer.overfit_batches and (source := getattr(validation, "_data_source", None)):
                source.dataloader = functools.partial(_requested, trainer, source)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._resumed:  # No step has followed, so the loaders have not been given them yet.
            checkpoint[_KEY] = self._resumed.states
        elif self._serves(trainer) and (states := self._at_train_end or resume.states(trainer)):
            checkpoint[_KEY] = _rank_states.gathered(states)

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint.get("loops", {}).get("fit_loop")
        if trainer.state.fn != "fit" or not loop or not self._is_in_charge(trainer):
            return
        states: Any = checkpoint.get(_KEY)
        # A hook of the user's may keep something else under that key.
        if not (is_ours := isinstance(states, list) and any(type(own) is list for own in states)):
            states = [loop.get("state_dict", {}).get("combined_loader", [])]
        if any(map(resume.is_our_state, states[0])) or (states[0] and not self._is_added):
            resumed = resume.take_over(trainer, loop, states, is_ours)
            self._resumed = resumed if self._restore else None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        resumed, self._resumed, self._at_train_end = self._resumed, None, None
        if resumed or self._serves(trainer):
            resume.require_private_parts(trainer)
        if resumed:
            resume.restore(trainer, resumed, self._changed)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        for loader in filter(_is_our_loader, _flattened(trainer.train_dataloader)):
            if hasattr(loader, "_end_epoch"):  # The stand-in takes a pass of one batch for a look.
                loader._end_epoch()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        # Lightning now drops the batch that it read ahead, but a checkpoint may still follow.
        if self._serves(trainer) and resume.holds_a_batch(trainer.fit_loop):
            self._at_train_end = resume.states(trainer)

    def _is_in_charge(self, trainer: Any) -> bool:
        """There may be several: Lightning appends ours to the user's list for each Trainer."""
        found = [each for each in trainer.callbacks if isinstance(each, _LoaderState)]
        return self is min(found, key=lambda each: each._is_added)

    def _serves(self, trainer: Any) -> bool:
        loaders = list(_flattened(trainer.train_dataloader))
        is_wanted = any(map(_is_our_loader, loaders)) if self._is_added else bool(loaders)
        return is_wanted and self._is_in_charge(trainer)


def _requested(trainer: Any, source: Any) -> Any:
    """What the source gives. Each of our loaders in it follows this Trainer's epochs."""
    loaders = type(source).dataloader(source)
    for each in filter(_is_our_loader, _flattened(loaders)):
        from feedline.integrations import _lightning_epochs

        _lightning_epochs.follow(trainer, each, _flattened(trainer.train_dataloader))
    return loaders


def _flattened(loaders: Any) -> Iterator[Any]:
    if hasattr(type(loaders), "flattened"):  # Lightning's CombinedLoader
        loaders = loaders.flattened
    if isinstance(loaders, list | tuple | dict):
        for each in loaders.values() if isinstance(loaders, dict) else loaders:
            yield from _flattened(each)
    elif loaders is not None:
        yield loaders


def _is_our_loader(loader: Any) -> bool:
    return hasattr(type(loader), "_state_before_latest")


def _callbacks() -> list[Any]:
    """The entry point for `lightning.pytorch`."""
    return [sys.modules[__name__].FeedlineState()]


def _standalone_callbacks() -> list[Any]:
    """The entry point for `pytorch_lightning`."""
    return [sys.modules[__name__].FeedlineStateStandalone()]


def _packages_in_use() -> list[str]:
    """Those that are imported, or else the first that is installed."""
    if imported := [name for name in _PACKAGES if name in sys.modules]:
        return imported
    for name in _PACKAGES:
        with contextlib.suppress(ImportError):
            return [importlib.import_module(name).__name__]
    raise ImportError("LoaderState needs a package that is not installed: pip install lightning")


def __getattr__(name: str) -> Any:
    if name != "LoaderState" and name not in _ADDED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    packages = [_ADDED[name]] if name in _ADDED else _packages_in_use()
    bases = [importlib.import_module(each).Callback for each in packages]
    about = {"__doc__": _LoaderState.__doc__, "__module__": __name__, "_is_added": name in _ADDED}
    globals()[name] = type(name, (_LoaderState, *bases), about)
    return globals()[name]
