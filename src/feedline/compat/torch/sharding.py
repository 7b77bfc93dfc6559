"""Refuses to give all ranks the same rows, or to let them be split twice."""

import itertools
from typing import Any

from torch.utils import data as torch_data

from feedline.compat.torch import datapipes
from feedline.engine.fingerprint import fingerprint
from feedline.plan.ranks import differs_from_first_rank, of_job
from feedline.plan.split_signs import sign_of_split

# These know nothing of ranks.
_PLAIN_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
)
_QUESTIONS = itertools.count()


def checked_shard(loader: Any) -> tuple[int, int]:
    """The job's rank and world size."""
    rank, world_size, origin = of_job()
    if world_size > 1 and loader.shard is None and not _shows_split(loader, world_size):
        fix = "Pass a DistributedSampler"
        if isinstance(loader.dataset, torch_data.IterableDataset):
            fix = "Use fl.Loader(dataset, ..., shard='auto') to split it"
        raise ValueError(
            f"this process is one of {world_size} ranks, going by {origin}, and nothing shows "
            f"that its data is split among them. {fix}. If it is split already, or this rank is "
            "to load all of it, pass shard=(0, 1) to the DataLoader"
        )
    return rank, world_size


def may_be_split(loader: Any) -> bool:
    """False only in one process, or if a plain sampler ranges over the same data on all ranks."""
    if (world_size := of_job().world_size) == 1:
        return False
    dataset, batches = loader.dataset, loader.batch_sampler
    sampler = batches.sampler if type(batches) is torch_data.BatchSampler else batches
    sampler = loader.sampler if sampler is None else sampler
    if type(sampler) not in _PLAIN_SAMPLERS or loader.shard or _shows_split(loader, world_size):
        return True
    whole = [dataset, dataset.dataset] if isinstance(dataset, torch_data.Subset) else [dataset]
    if any(abs(len(sampler) * world_size - len(each)) < world_size for each in whole):
        return True
    name = f"prepared {next(_QUESTIONS)}/{loader.batch_size, type(sampler).__name__}"
    return differs_from_first_rank(name, lambda: {"rows": str(len(sampler))} | fingerprint(dataset))


def _shows_split(loader: Any, world_size: int) -> bool:
    if any(hasattr(pipe, "apply_sharding") for pipe in datapipes.pipes_of(loader.dataset)):
        return True
    roots = loader.sampler, loader.batch_sampler, loader.dataset
    return any(sign_of_split(root, world_size) for root in roots)
