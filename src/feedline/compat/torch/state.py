"""What the stand-in keeps from epoch to epoch, and its saved state. A stored format."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from torch.utils import data as torch_data

from feedline.common import checks
from feedline.compat.torch import datapipes, epoch_seeded, replay
from feedline.plan import state_format
from feedline.plan.randomness import derive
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


@dataclasses.dataclass
class Run:
    """What one epoch leaves for the next."""

    next_epoch: int = 0
    seeds: list[int] = dataclasses.field(default_factory=list)
    """The latest epoch's seed, once persistent workers have had one."""
    worker_seed: int | None = None
    places: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Where an IterableDataset's workers stood last."""
    keeps_init_seeds: bool = True
    draws_by_index: bool = False
    loaded: dict[str, Any] | None = None
    """The entries of a state, until an iterator has begun from it."""

    @classmethod
    def of(cls, entries: dict[str, Any]) -> Self:
        places = entries.get("workers", {}).get("places", [])
        names = "epoch", "seeds", "worker seed", "init seeds", "draws by index"
        epoch, seeds, worker_seed, init_seeds, by_index = map(entries.__getitem__, names)
        return cls(epoch, seeds, worker_seed, places, init_seeds, by_index, entries)

    def saved(self) -> dict[str, Any]:
        return {
            "seeds": self.seeds,
            "worker seed": self.worker_seed,
            "init seeds": self.keeps_init_seeds,
            "draws by index": self.draws_by_index,
        }

    def draw_seeds(self, loader: Any) -> tuple[int, int | None]:
        """An epoch's seed, and that of its DataPipes, drawn just when PyTorch would draw them."""
        pipe_seed = datapipes.shared_seed(loader)
        if self.seeds:
            self.seeds = [derive(self.seeds[0], "epoch") >> 1]
            return self.seeds[0], pipe_seed
        seed = datapipes.draw_seed(loader.generator)
        if loader.num_workers:
            datapipes.shared_seed(loader)
        self.seeds = [seed] if loader.persistent_workers else []
        return seed, pipe_seed

    def first_places(self, count: int, is_persistent: bool) -> dict[str, Any]:
        """Where an IterableDataset's workers begin the next epoch. Persistent ones carry on."""
        places: list[dict[str, Any]] = [
            {"given": 0, "first": None, "own": None} for _ in range(count)
        ]
        for place, last in zip(places, self.places if is_persistent else ()):
            if last.get("ended") or not last["given"]:
                place.update(copy.deepcopy({key: last.get(key) for key in ("own", "generators")}))
        return {"turn": 0, "places": places}


def identity(loader: Any, rows: str | None, workers: int) -> dict[str, Any]:
    is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
    has_length = hasattr(loader.dataset, "__len__") and not is_iterable
    return {
        "length": len(loader.dataset) if has_length else None,
        "rows": rows,
        "batch_size": loader.batch_size,
        "iterating workers": max(workers, 1) if is_iterable else None,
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
