"""Makes a random sampler's order depend on the epoch's number alone."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler


class EpochSeeded:
    """It gives the orders of Accelerate's `use_seedable_sampler`."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self.sampler, self.seed, self.epoch = sampler, seed, 0

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        seeded = copy.copy(self.sampler)
        seeded.generator = torch.Generator().manual_seed(self.seed + self.epoch)
        yield from seeded

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


def seed_of(loader: Any) -> int | None:
    sampler = getattr(_batch_sampler(loader), "sampler", None)
    return sampler.seed if isinstance(sampler, EpochSeeded) else None


def set_seed(loader: Any, seed: int | None) -> None:
    """None gives the sampler its own draws back. One that takes no generator is left alone."""
    if seed == seed_of(loader):
        return
    batches = _batch_sampler(loader)
    sampler: Any = getattr(batches, "sampler", None)
    sampler = sampler.sampler if isinstance(sampler, EpochSeeded) else sampler
    if hasattr(sampler, "generator") and not hasattr(sampler, "set_epoch"):
        batches.sampler = sampler if seed is None else EpochSeeded(sampler, seed)


def _batch_sampler(loader: Any) -> Any:
    return loader.sampler if isinstance(loader.sampler, BatchSampler) else loader.batch_sampler
