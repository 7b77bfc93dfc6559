"""The producers that read the user's own iterables."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from feedline.common import checks
from feedline.common.objects import is_a
from feedline.plan.file_list import FileList
from feedline.streams import iterables
from feedline.streams.context import Context
from feedline.streams.part_reader import Iterates, PartReader, RoundRobin


class Factory(Iterates):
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
        self.most_lanes = len(parts or [None])

    def records(self, context: Context) -> Iterable[Any]:
        return self.factory() if self.parts is None else self.factory(self.parts[context.part or 0])

    def describe(self) -> str:
        return "stream()" if self.parts is None else f"stream({len(self.parts)} parts)"

    @property
    def file_list(self) -> FileList:
        return FileList(self.parts or ())

    def first_files(self, count: int) -> Self:
        shorter = copy.copy(self)
        shorter.parts, shorter.most_lanes = (self.parts or ())[:count], count
        return shorter


class Interleaved(Iterates):
    """Takes one record from each open part in turn. The next part replaces one that ends."""

    def __init__(self, factory: Factory, width: int) -> None:
        super().__init__(factory)
        self.factory, self.width, self.name = factory, width, factory.name
        self.epoch_size, self.window = factory.epoch_size, factory.window
        self.most_lanes = factory.most_lanes

    def records(self, context: Context) -> Iterable[Any]:
        reader = functools.partial(PartReader, self.factory)
        return RoundRobin(reader, context, len(self.factory.parts or ()), self.width)

    def describe(self) -> str:
        return f"{self.factory.describe()}.interleave({self.width})"


class Reiterable(Iterates):
    """Iterates over the user's object again for each pass."""

    def __init__(self, data: Iterable[Any]) -> None:
        if isinstance(data, set | frozenset):
            raise TypeError(
                "a set has no fixed order, so a run could not resume. Pass sorted(data)"
            )
        super().__init__()
        self.iterable, self.name = data, checks.name_of(data)
        self.claimed_length = getattr(data, "__len__", None)

    def records(self, context: Context) -> Iterable[Any]:
        data: Iterable[Any] = self.iterable
        return data

    def carried_state(self) -> Any:
        """An iterable that serves every pass may carry its state from one into the next."""
        data = self.iterable
        is_usable = iterables.has_exact_state(data) and not iterables.is_feedlines(data)
        return iterables.state_before_reading(data) if is_usable else None

    def describe(self) -> str:
        return "stream()"


def is_streamable(data: object) -> bool:
    kind = type(data)
    indexable = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    return is_a(data, "IterableDataset") or (hasattr(kind, "__iter__") and not indexable)
