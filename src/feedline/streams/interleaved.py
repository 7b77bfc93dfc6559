"""Several parts of a stream, open at once."""

import collections
from collections.abc import Mapping
from typing import Any, Self

from feedline.streams.factory import Factory
from feedline.streams.node import PassOptions, Producer
from feedline.streams.reading import PartReader, Reading


class Interleaved(Producer):
    """Takes one record from each open part in turn. The next part replaces one that ends."""

    def __init__(self, factory: Factory, width: int) -> None:
        super().__init__(factory)
        self.factory, self.width, self.name = factory, width, factory.name
        self.epoch_size, self.window = factory.epoch_size, factory.window
        self.most_ranks = factory.most_ranks

    def open(self, options: PassOptions) -> "_RoundRobin":
        return _RoundRobin(Reading(self.factory, options), self.width)

    def describe(self) -> str:
        return f"{self.factory.describe()}.interleave({self.width})"


class _RoundRobin:
    """One pass. Its state holds a position in each open part, in the order of their turns."""

    def __init__(self, reading: Reading, width: int) -> None:
        self._reading, self._cycle = reading, reading.options.cycle
        self._numbers = reading.part_numbers(self._cycle)
        self._open = collections.deque(map(self._reader, self._numbers[:width]))
        self._begun = len(self._open)

    def _reader(self, number: int, *position: Any) -> PartReader:
        return PartReader(self._reading, self._cycle, number, *position)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        taken: list[Any] = []
        while self._open:
            if self._open[0].read(1, taken):
                self._open.rotate(-1)
                return taken[0]
            self._open.popleft()
            if self._begun < len(self._numbers):
                self._open.appendleft(self._reader(self._numbers[self._begun]))
                self._begun += 1
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        parts = [[part.number, part.offset, part.first, part.own_state()] for part in self._open]
        return {"begun": self._begun, "open": parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begun = state["begun"]
        self._open = collections.deque(self._reader(*part) for part in state["open"])
