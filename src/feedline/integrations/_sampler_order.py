"""A trainer's sampler as the `order=` of a loader."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.common.generators import BorrowedGenerators
from feedline.common.tensors import Ids
from feedline.plan.randomness import derive


class SamplerOrder:
    """The ids that a new sampler gives in its n-th epoch, which are the same on every rank.

    A sampler may keep a generator from one epoch to the next, so the earlier ones are replayed.
    """

    def __init__(self, new_sampler: Callable[[], Any], seed: int, size: int, ranks: int) -> None:
        self._new_sampler, self._seed, self._size, self._ranks = new_sampler, seed, size, ranks
        self._epochs = self._replayed()
        self._next_epoch = 0

    def __call__(self, epoch: int, rows: int, rng: Any) -> Ids:
        if epoch < self._next_epoch:
            self._epochs, self._next_epoch = self._replayed(), 0
        ids = next(itertools.islice(self._epochs, epoch - self._next_epoch, None))
        self._next_epoch = epoch + 1
        return self._dealt(ids)

    def _replayed(self) -> Iterator[Ids]:
        sampler: Any = None
        for epoch in itertools.count():
            with BorrowedGenerators() as borrowed:
                borrowed.seed(derive(self._seed, "sampler", epoch))
                sampler = sampler if epoch else self._new_sampler()
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                ids = np.array(list(sampler))
            yield ids

    def _dealt(self, ids: Ids) -> Ids:
        """A loader deals a step's rows to the ranks in turn, but samplers expect a run for each."""
        positions = np.arange(len(ids))
        by_step_and_rank = np.lexsort(
            (positions % self._ranks, positions // (self._size * self._ranks))
        )
        dealt = np.empty_like(ids)
        dealt[by_step_and_rank] = ids
        return dealt
