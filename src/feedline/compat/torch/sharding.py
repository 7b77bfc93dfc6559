"""Tells whether a DataLoader's data shows signs of being split among the ranks."""

import contextlib
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from torch.utils import data as torch_data

from feedline.common import checks
from feedline.compat.torch import datapipes
from feedline.plan.ranks import of_job

_SIZE = re.compile(r"_*(\w+_)?(world_size|num_replicas|num_processes|num_ranks)")
_RANK = re.compile(r"_*(\w+_)?(rank|process_index)", re.IGNORECASE)
_UNMISTAKABLE = re.compile(r"_*((global|local|dp|data_parallel)_)?(rank|world_size|num_replicas)")
_SPLITTERS = ("split_by_node", "ResampledShards", "ResampledShardList")
_INNER = re.compile(r".*(sampler|dataset|distributed|pipeline|nodesplitter|source)s?")
_DEEPEST = 6


def warn_if_unsharded(loader: Any) -> bool:
    """Returns whether there are several ranks, which settles the matter for this loader."""
    _, world_size, origin = of_job()
    if world_size > 1 and not is_split(loader, world_size):
        is_iterable = isinstance(loader.dataset, torch_data.IterableDataset)
        fix = "Split the dataset by rank" if is_iterable else "Pass a DistributedSampler"
        checks.warn(
            f"This process is one of {world_size} ranks, going by {origin}, and will load all of "
            f"the data. {fix}, unless every rank has data of its own"
        )
    return world_size > 1


def is_split(loader: Any, world_size: int) -> bool:
    dataset = datapipes.unwrapped(loader.dataset)
    if any(hasattr(pipe, "apply_sharding") for pipe in datapipes.pipes_of(dataset)):
        return True
    roots = [loader.sampler, loader.batch_sampler, dataset]
    parts = [part for root in roots for part in _parts(root, _DEEPEST)]
    return any(map(_knows_its_rank, parts)) or _has_a_share(loader, world_size)


def _parts(part: Any, depth: int) -> Iterator[Any]:
    """A sampler or dataset, and those that it wraps."""
    yield part
    for name, value in _attributes(part).items() if depth else ():
        if _INNER.fullmatch(name):
            # A long list is the data itself.
            for each in value[:64] if isinstance(value, list | tuple) else [value]:
                yield from _parts(each, depth - 1)


def _attributes(part: Any) -> dict[str, Any]:
    return dict(getattr(part, "__dict__", {}))


def _knows_its_rank(part: Any) -> bool:
    if getattr(part, "__name__", type(part).__name__) in _SPLITTERS:  # WebDataset's
        return True
    numbers = {name: n for name, n in _attributes(part).items() if isinstance(n, int)}
    sizes = [n for name, n in numbers.items() if _SIZE.fullmatch(name)]
    if sizes and any(map(_RANK.fullmatch, numbers)):
        return max(sizes) > 1
    # Alone, a name like max_rank or num_processes may well mean something else.
    if hasattr(part, "__iter__") and any(map(_UNMISTAKABLE.fullmatch, numbers)):
        return not sizes or max(sizes) > 1
    # A library's general code may ask for the rank whether or not this dataset is split.
    if type(part).__module__.partition(".")[0] in ("datasets", "webdataset", "feedline"):
        return False
    return _asks_for_rank(part, "__iter__", set())


def _asks_for_rank(part: Any, method: str, seen: set[str]) -> bool:
    """Looks in the method, and in the other methods that it names."""
    seen.add(method)
    functions = (vars(kind).get(method) for kind in type(part).__mro__)
    codes = [inspect.unwrap(f).__code__ for f in functions if inspect.isfunction(f)]
    names = {name for code in codes for name in _names_in(code)}
    return any(map(_RANK.fullmatch, names)) or any(
        _asks_for_rank(part, name, seen) for name in names if name not in seen
    )


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames, *code.co_cellvars, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _has_a_share(loader: Any, world_size: int) -> bool:
    dataset, batches = loader.dataset, loader.batch_sampler
    with contextlib.suppress(TypeError, NotImplementedError):  # Any of them may have no length.
        if isinstance(dataset, torch_data.IterableDataset):
            return False
        if isinstance(batches, list | tuple):
            rows = sum(map(len, batches))
        else:
            rows = len(getattr(batches, "sampler", loader.sampler))
        whole = [dataset, dataset.dataset] if isinstance(dataset, torch_data.Subset) else [dataset]
        return any(rows < n and abs(rows * world_size - n) < world_size for n in map(len, whole))
    return False
