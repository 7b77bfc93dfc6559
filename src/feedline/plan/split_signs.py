"""Looks for signs that the user's data is split among the ranks already.

Only types and attributes count. A split that is made within `__iter__` shows no sign.
"""

import re
from collections.abc import Iterator
from typing import Any

from feedline.common.objects import is_a

_SIZE = re.compile(r"_*(\w+_)?(world_size|num_replicas|num_processes|num_ranks)")
_RANK = re.compile(r"_*(\w+_)?(rank|process_index)", re.IGNORECASE)
_UNMISTAKABLE = re.compile(r"_*((global|local|dp|data_parallel)_)?(rank|world_size|num_replicas)")
# WebDataset's stages.
_SPLITTERS = ("split_by_node", "ResampledShards", "ResampledShardList")
_INNER = re.compile(r".*(sampler|dataset|distributed|pipeline|nodesplitter|source)s?")
_DEEPEST = 6


def sign_of_split(data: object, world_size: int) -> str | None:
    """Names the dataset or sampler, at or within `data`, that holds one rank's share."""
    found = (part for part in _parts(data, _DEEPEST) if _is_split(part, world_size))
    return next(map(_name, found), None)


def _parts(part: object, depth: int) -> Iterator[object]:
    """A sampler or dataset, and those that it wraps."""
    yield part
    for name, value in _attributes(part).items() if depth else ():
        if _INNER.fullmatch(name):
            # A long list is the data itself.
            for each in value[:64] if isinstance(value, list | tuple) else [value]:
                yield from _parts(each, depth - 1)


def _attributes(part: object) -> dict[str, Any]:
    return dict(getattr(part, "__dict__", {}))


def _name(part: object) -> str:
    return str(getattr(part, "__name__", type(part).__name__))


def _is_split(part: Any, world_size: int) -> bool:
    if _name(part) in _SPLITTERS:
        return True
    if is_a(part, "Subset"):
        return _is_every_nth(part.indices, world_size, len(part.dataset))
    numbers = {name: n for name, n in _attributes(part).items() if isinstance(n, int)}
    sizes = [n for name, n in numbers.items() if _SIZE.fullmatch(name)]
    if sizes and any(map(_RANK.fullmatch, numbers)):
        return max(sizes) > 1
    # Alone, a name like max_rank or num_processes may well mean something else.
    if hasattr(part, "__iter__") and any(map(_UNMISTAKABLE.fullmatch, numbers)):
        return not sizes or max(sizes) > 1
    return False


def _is_every_nth(ids: Any, step: int, rows: int) -> bool:
    if len(ids) < 2 or abs(len(ids) * step - rows) >= step or not hasattr(ids[0], "__index__"):
        return False
    return list(ids) == list(range(ids[0], rows, step))[: len(ids)]
