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
