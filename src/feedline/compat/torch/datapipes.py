"""What PyTorch's loader does for DataPipes: it shards them, and seeds their shuffles alike."""

import functools
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.utils.data import IterDataPipe, MapDataPipe, graph, graph_settings

_PIPES = (IterDataPipe, MapDataPipe)


class PipeSetup(NamedTuple):
    """All workers of all ranks share the seed, so that they shard one and the same order."""

    seed: int | None
    rank: int
    world_size: int

    def apply(self, pipes: list[Any], worker: int, workers: int) -> None:
        shared = torch.Generator().manual_seed(self.seed or 0)
        for pipe in pipes:
            if hasattr(pipe, "apply_sharding"):
                pipe.apply_sharding(workers * self.world_size, worker * self.world_size + self.rank)
            if self.seed is not None and hasattr(pipe, "set_seed"):
                pipe.set_seed(draw_seed(shared))


def draw_seed(generator: Any) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator))


def unwrapped(dataset: Any) -> Any:
    """PyTorch's loader wraps a DataPipe in a way that only plain pickle can send."""
    return dataset._datapipe if type(dataset).__name__.endswith("SerializationWrapper") else dataset


def pipes_of(dataset: Any) -> list[Any]:
    if not isinstance(dataset, _PIPES):
        return []
    pipes = graph_settings.get_all_graph_pipes(graph.traverse_dps(unwrapped(dataset)))
    return list({id(pipe): pipe for pipe in pipes}.values())


def setup_for(dataset: Any, seed: int | None) -> PipeSetup | None:
    if not isinstance(dataset, _PIPES):
        return None
    if _is_distributed():
        return PipeSetup(seed, distributed.get_rank(), distributed.get_world_size())
    return PipeSetup(seed, 0, 1)


def shared_seed(loader: Any) -> int | None:
    """Rank 0's draw, for a loader of an IterDataPipe. Every rank must call this."""
    if not isinstance(loader.dataset, IterDataPipe):
        return None
    seed = torch.tensor(draw_seed(loader.generator))
    if _is_distributed():
        distributed.broadcast(seed, 0, _host_group(distributed.group.WORLD))
    return int(seed)


def _is_distributed() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized())


@functools.lru_cache(1)
def _host_group(world: object) -> Any:
    return distributed.new_group(backend="gloo")
