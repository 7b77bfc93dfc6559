"""Moves our loaders through Lightning's epochs, which it tells only to `sampler.set_epoch`."""

import contextlib
import math
import weakref
from collections.abc import Iterable
from typing import Any

from torch.utils.data import SequentialSampler

from feedline.integrations._lightning_resume import holds_a_batch, only_validates
from feedline.loader import Loader


def follow(trainer: Any, loader: Any, earlier: Iterable[Any]) -> None:
    """`earlier` are the training loaders until now, which a reload is about to replace."""
    if not isinstance(loader, Loader):
        if not loader._feedline_run.latest:  # A new stand-in would begin a mix at its first rows.
            loader._feedline_run.set_epoch(loader, trainer.current_epoch)
        return
    loader._sampler = (_OverfitSampler if trainer.overfit_batches else _Sampler)(trainer, loader)
    position = loader._steered()
    is_new, stream = position.cursor == position.plan.first, position.cursor.stream
    if trainer.current_epoch and is_new and stream and stream.epoch_size:
        for old in earlier:  # Such a stream's epochs go on from each other.
            if isinstance(old, Loader) and old.dataset is loader.dataset:
                with contextlib.suppress(ValueError):  # Another seed asks for another order.
                    loader.load_state_dict(old.state_dict())


class _Sampler:
    """Its references are weak, so that dropping the loader still frees its workers at once."""

    def __init__(self, trainer: Any, loader: Loader) -> None:
        self._trainer, self._loader = weakref.ref(trainer), weakref.ref(loader)
        self._ahead = 0
        """How far the loader's count of epochs is ahead of Lightning's."""

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        trainer, loader = self._trainer(), self._loader()
        assert loader is not None
        # With another number, it is a hook of the user's that calls.
        if (
            trainer
            and trainer.state.fn == "fit"
            and trainer.state.status == "running"
            and epoch == trainer.fit_loop.epoch_progress.current.processed
        ):
            self._begin_epoch(trainer, loader, epoch)
        else:
            loader.set_epoch(epoch)

    def _begin_epoch(self, trainer: Any, loader: Loader, number: int) -> None:
        """Moves the loader to Lightning's epoch `number`, but never to one that it has given."""
        if not trainer.training:  # The same loader serves for validation.
            loader.set_epoch(number)
            return
        loop, position = trainer.fit_loop, loader._current()
        first, cursor = number * _passes_per_epoch(loader, loop), position.cursor
        has_begun = _has_begun(loop, number)
        if cursor.epoch < first:
            loader.set_epoch(first)
            if has_begun:
                iter(loop._data_fetcher)
        elif not (has_begun or position.is_resumed):
            # This undoes a look, such as Lightning's reading ahead as it sets a loader up again.
            # An epoch with one batch to train on seems a look too, but must not come again.
            epoch = max(first, number + self._ahead, position.next_start().epoch)
            loader.set_epoch(epoch if number else 0)
        self._ahead = position.next_start().epoch - number
        _count_batches(trainer, loader)


class _OverfitSampler(_Sampler, SequentialSampler):  # type: ignore[misc]
    """Gives the first epoch each time. Lightning rebuilds a loader that has any other sampler."""

    def _begin_epoch(self, trainer: Any, loader: Loader, number: int) -> None:
        loop = trainer.fit_loop
        if not (trainer.training and loop.restarting):
            loader.seek(0, epoch=0)
            if trainer.training and _has_begun(loop, number):
                iter(loop._data_fetcher)


def _has_begun(loop: Any, number: int) -> bool:
    """The first epoch of a run goes on with the iterator that Lightning made while setting up."""
    is_first = not number or loop.restarting or getattr(loop, "is_resuming", False)
    return is_first and holds_a_batch(loop)


def _passes_per_epoch(loader: Loader, loop: Any) -> int:
    """Lightning cycles the shorter of several loaders until the longest ends."""
    loaders, plan = loop._combined_loader, loader._current().plan
    is_cycled = len(loaders.flattened) > 1 and loaders._mode == "max_size_cycle"
    if is_cycled and math.isfinite(loop.max_batches) and (length := plan.length(plan.first)):
        return math.ceil(int(loop.max_batches) / length)
    return 1


def _count_batches(trainer: Any, loader: Loader) -> None:
    """Lightning counts a loader's batches once, and would cut a longer epoch short.

    Epochs differ under a `Budget` or an order function, and when a resume changes the data or the
    batch size.
    """
    loop, position = trainer.fit_loop, loader._current()
    loaders, length = loop._combined_loader, position.plan.length(position.cursor)
    if length is None or not math.isfinite(loop.max_batches):
        return
    limit = trainer.limit_train_batches
    length = min(length, limit) if isinstance(limit, int) else max(1, int(length * limit))
    loaders.limits[:] = [
        length if each is loader else own for each, own in zip(loaders.flattened, loaders.limits)
    ]
    count = loop.epoch_loop.batch_progress.current.ready if only_validates(loop) else len(loaders)
    if count != loop.max_batches:
        loop.max_batches = loop._data_fetcher.length = count
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
            trainer.val_check_batch = max(1, int(count * trainer.val_check_interval))
