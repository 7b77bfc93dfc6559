"""The producers that read the user's own iterables."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from feedline.batch.compare import checksum
from feedline.batch.structure import leaves
from feedline.common import checks
from feedline.common.objects import is_a
from feedline.datasets.node import Leaf
from feedline.streams.node import PassOptions, Producer


class Factory(Producer, Leaf):
    """Calls the user's function for each pass, or for each part in each pass."""

    def __init__(
        self,
        factory: Callable[..., Iterable[Any]],
        parts: Sequence[Any] | None,
        epoch_size: int | None,
        window: int,
    ) -> None:
        super().__init__()
        self.factory, self.name = factory, f"stream({checks.name_of(factory)})"
        self.parts, self.epoch_size, self.window = parts, epoch_size, window
        self.most_ranks = len(parts or [None])

    def open(self, options: PassOptions) -> Iterable[Any]:
        return self.factory() if self.parts is None else self.factory(self.parts[options.part or 0])

    def describe(self) -> str:
        return "stream()" if self.parts is None else f"stream({len(self.parts)} parts)"

    def file_names(self) -> str:
        parts = leaves(list(self.parts or ()))
        return checksum(
            [os.path.basename(p) if isinstance(p, str | os.PathLike) else p for p in parts]
        )

    def file_count(self) -> int:
        return len(self.parts or ())

    def first_files(self, count: int) -> Self:
        shorter = copy.copy(self)
        shorter.parts, shorter.most_ranks = (self.parts or ())[:count], count
        return shorter


class Reiterable(Producer):
    """Iterates over the user's object again for each pass."""

    def __init__(self, data: Iterable[Any]) -> None:
        if isinstance(data, set | frozenset):
            raise TypeError(
                "a set has no fixed order, so a run could not resume. Pass sorted(data)"
            )
        super().__init__()
        self.iterable, self.name = data, checks.name_of(data)
        self.claimed_length = getattr(data, "__len__", None)

    def open(self, options: PassOptions) -> Iterable[Any]:
        data: Iterable[Any] = self.iterable
        return data

    def describe(self) -> str:
        return "stream()"


def is_streamable(data: object) -> bool:
    kind = type(data)
    indexable = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    return is_a(data, "IterableDataset") or (hasattr(kind, "__iter__") and not indexable)
