"""One checkpoint for the loader states of all ranks."""

import sys
from collections.abc import Sequence
from typing import Any


def gathered(own: Any) -> list[Any]:
    """Every rank's value, by rank. All ranks must call it."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return [own]
    every: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(every, own)
    return every


def of_rank(states: Sequence[Any], rank: int, world_size: int) -> Any:
    """Under another number of ranks the first serves. A loader refuses it if it is that rank's."""
    return states[rank if len(states) == world_size else 0]


def to_load(loader: Any, states: Sequence[Any], rank: int, world_size: int) -> Any:
    """As `of_rank`, but a stream in lanes needs all the states on another number of ranks."""
    # Lightning imports this module for every trainer, also where no loader is ours.
    from feedline.engine.saving import shard_of
    from feedline.loader import Loader

    own = of_rank(states, rank, world_size)
    needs_all = len(states) != world_size and isinstance(loader, Loader) and shard_of(own)
    return list(states) if needs_all else own
