"""Which share of each step this process takes."""

import os
import sys
from typing import Any

from feedline.common import checks

# Each launcher's variables for the rank and the number of ranks.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)


def resolve_shard(shard: Any, of_device: tuple[int, int] | None) -> tuple[int, int]:
    """Returns (rank, world_size). `of_device` is the pair implied by a multi-host sharding."""
    if shard is None or (isinstance(shard, str) and shard == "auto"):
        if of_device:
            return of_device
        rank, world_size, origin = of_job()
        if shard is None and world_size > 1:
            checks.warn(
                f"This process is one of {world_size} ranks, going by {origin}, but the loader has "
                "no shard, so every rank loads all of the data. Pass shard='auto' to split it, or "
                "shard=(0, 1) if that is meant"
            )
        return (0, 1) if shard is None else _checked((rank, world_size), origin)
    if hasattr(shard, "get_group"):  # a device mesh
        shard = shard.get_group()
    if hasattr(shard, "rank") and hasattr(shard, "size"):
        shard = shard.rank(), shard.size()
    checked = _checked(shard, "shard")
    if of_device and checked != of_device:
        raise ValueError(
            f"shard={checked}, but the sharding gives this host {of_device}. Leave shard out"
        )
    return checked


def _checked(shard: Any, origin: str) -> tuple[int, int]:
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise TypeError(
            "shard must be (rank, world_size), a process group that this rank is in, or 'auto', "
            f"not {checks.brief(shard)}"
        )
    rank, world_size = checks.whole("rank", shard[0]), checks.whole("world_size", shard[1], 1)
    if rank >= world_size:
        raise ValueError(
            f"{origin} gives {tuple(shard)}: ranks count from 0, so rank must be below world_size"
        )
    return rank, world_size


def of_job() -> tuple[int, int, str]:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size(), "torch.distributed"
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count(), "jax.distributed"
    for names in _LAUNCHERS:
        rank, world_size = (os.environ.get(name, "") for name in names)
        if rank.isdigit() and world_size.isdigit():
            return int(rank), int(world_size), " and ".join(names)
    return 0, 1, ""
