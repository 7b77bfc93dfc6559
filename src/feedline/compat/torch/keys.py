"""The keys of an epoch's batches, as a DataLoader's samplers give them."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch.utils.data import BatchSampler, RandomSampler

Keys: TypeAlias = list[Any] | memoryview
"""One batch's keys. A memoryview holds int64."""


def batches_of_keys(loader: Any) -> Iterator[Keys]:
    batches = loader.batch_sampler
    if type(batches) is BatchSampler and _is_plain_shuffle(batches.sampler):
        return _shuffled(batches)
    # Copied, as some samplers fill the same list again.
    return map(list, zip(loader.sampler) if batches is None else batches)


def _is_plain_shuffle(sampler: Any) -> bool:
    """Whether it is what `shuffle=True` makes, with a generator that nothing else sees."""
    if type(sampler) is not RandomSampler or sampler.generator is not None or sampler.replacement:
        return False
    return bool(0 < sampler.num_samples == len(sampler.data_source))


def _shuffled(batches: Any) -> Iterator[Keys]:
    """PyTorch's order. Its sampler would permute twice, and make two Python ints for each row."""
    seed = int(torch.empty((), dtype=torch.int64).random_().item())
    rows, size = len(batches.sampler), batches.batch_size
    ids = torch.randperm(rows, generator=torch.Generator().manual_seed(seed)).numpy().data
    return (ids[start : start + size] for start in range(0, len(batches) * size, size))
