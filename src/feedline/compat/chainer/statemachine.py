"""Chainer's order of examples: a pure step function, and the stock shuffle."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline.common import checks
from feedline.common.tensors import Array

OrderSampler = Callable[[Array, int], Any]
"""A function that takes the current order and position, and returns the next epoch's order."""


class IteratorState(NamedTuple):
    """Where an iterator stands.

    current_position: how many examples of this epoch have been given.
    epoch: how many epochs are complete.
    is_new_epoch: whether the last batch completed an epoch.
    order: this epoch's indices, or None for the dataset's own order.
    """

    current_position: int
    epoch: int
    is_new_epoch: bool
    order: Array | None


class ShuffleOrderSampler:
    """A random permutation for each epoch.

    random_state: a NumPy `RandomState` to draw from. Without it the first order comes from NumPy's
        global generator, and the rest from a private copy of it, which a snapshot can restore
        without disturbing other code.
    """

    def __init__(self, random_state: "np.random.RandomState | None" = None) -> None:
        self._random = random_state

    def __call__(self, current_order: Array, current_position: int) -> Array:
        if self._random is not None:
            return self._random.permutation(len(current_order))
        order = np.random.permutation(len(current_order))
        self._random = np.random.RandomState()
        self._random.set_state(np.random.get_state())
        return order

    def _state(self) -> Array | None:
        """The Mersenne Twister's words and position; None for any other generator."""
        if not isinstance(self._random, np.random.RandomState):
            return None
        state: Any = self._random.get_state(legacy=False)["state"]
        return np.append(state["key"].astype(np.int64), state["pos"]) if "key" in state else None

    def _restore(self, state: Array) -> None:
        assert self._random is not None
        self._random.set_state(("MT19937", state[:-1].astype(np.uint32), int(state[-1]), 0, 0.0))


def iterator_statemachine(
    state: IteratorState,
    batch_size: int,
    repeat: bool,
    order_sampler: OrderSampler | None,
    dataset_len: int,
) -> tuple[IteratorState, Array | None]:
    """The state after one batch, and that batch's indices; None once a single epoch is over.

    state: the `IteratorState` before that batch.
    batch_size, repeat, order_sampler: as for `SerialIterator`.
    dataset_len: the number of examples in the dataset.
    """
    batch_size = checks.whole("batch_size", batch_size, 1)
    position, epoch, _, order = state
    if epoch > 0 and not repeat:
        return state, None
    size = dataset_len if order is None else len(order)
    if size == 0 and repeat:
        raise ValueError("an empty dataset or order cannot be repeated")

    pieces, wanted, first_epoch = [], batch_size, epoch
    while True:
        stop = min(position + wanted, size)
        pieces.append(np.arange(position, stop) if order is None else order[position:stop])
        wanted -= len(pieces[-1])
        if stop < size:
            position = stop
            break
        if order is not None and order_sampler is not None:
            order = np.asarray(order_sampler(order, position))
            if len(order) != size:
                raise ValueError(f"the order's length went from {size} to {len(order)}")
        position, epoch = 0, epoch + 1
        if not repeat:
            break
    return IteratorState(position, epoch, epoch > first_epoch, order), np.concatenate(pieces)
