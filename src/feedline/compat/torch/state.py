"""The stand-in's saved state. Older formats are migrated here, and nowhere else."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.utils import data as torch_data

from feedline.common import checks
from feedline.compat.torch import epoch_seeded, replay
from feedline.compat.torch.engines import worker_count
from feedline.plan import state_format
from feedline.plan.ranks import of_job
from feedline.plan.state import reading

FORMAT = 2
_MARK, _RANK = "feedline dataloader", "rank "
# Samplers that may well give a row twice in an epoch are not among these.
_PLAIN_KINDS = {
    "BatchSampler",
    "DistributedSampler",
    "DistributedSamplerWrapper",
    "RandomSampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "_InfiniteConstantSampler",
}


def identity(loader: Any, rows: str | None) -> dict[str, Any]:
    is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
    has_length = hasattr(loader.dataset, "__len__") and not is_iterable
    return {
        "length": len(loader.dataset) if has_length else None,
        "rows": rows,
        "batch_size": loader.batch_size,
        "iterating workers": max(worker_count(loader), 1) if is_iterable else None,
        "kinds": [
            [type(each).__name__, replay.has_generator(each)]
            for each in replay.holders(loader)[1:]
            if not isinstance(each, epoch_seeded.EpochSeeded)
        ],
    }


def pack(entries: Mapping[str, Any]) -> dict[str, Any]:
    """`torch.distributed.checkpoint` needs the same keys at every step, and one for each rank."""
    shown = {_MARK: FORMAT, "epoch": entries["epoch"], "given": entries["given"]}
    return shown | {f"{_RANK}{of_job().rank}": state_format.encode(entries)}


def unpack(state: Any, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of a state of any format, if it is that of a loader with the wanted identity."""
    if not isinstance(state, Mapping) or _MARK not in state:
        raise ValueError(f"this is no state of a DataLoader: {checks.brief(state)}")
    if state[_MARK] not in (1, FORMAT):
        raise ValueError(
            f"the state has format {state[_MARK]!r}, and this Feedline reads formats up to "
            f"{FORMAT}. If a newer release saved it, upgrade"
        )
    with reading(key := next((key for key in state if key.startswith(_RANK)), "kinds")):
        entries = _migrated(state) if state[_MARK] == 1 else state_format.decode(state[key])
    differences = [
        f"{key} {entries.get(key)!r} in the state, but {value!r} here"
        for key, value in wanted.items()
        if entries.get(key) != value
    ]
    if differences:
        raise ValueError(f"the state is from another loader: {'; '.join(differences)}")
    return dict(entries)


def _migrated(state: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 holds the entries themselves.

    Under it Feedline's datasets drew by the row's index. A run goes on so, unless rows that come
    twice would then get the same draws.
    """
    by_index = {kind for kind, _ in state["kinds"]} <= _PLAIN_KINDS
    optional = {"epoch": 0, "worker seed": None, "init seeds": False, "pipe seed": None}
    return {**optional, **copy.deepcopy(dict(state)), "draws by index": by_index}
