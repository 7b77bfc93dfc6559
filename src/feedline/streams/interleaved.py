"""Several parts of a stream, open at once."""

import collections
from collections.abc import Mapping
from typing import Any, Self

from feedline.streams.factory import Factory
from feedline.streams.node import PassOptions, Producer
from feedline.streams.reading import PartReader, Reading

# Parts that wait are opened only once this many records are out, so as not to delay the first.
_WAITING_AFTER = 512
_LEAST_WAITING = 4


class Interleaved(Producer):
    """Takes one record from each open part in turn. The next part replaces one that ends."""

    def __init__(self, factory: Factory, width: int, only_if_shuffled: bool = False) -> None:
        super().__init__(factory)
        self.factory, self.width, self.name = factory, width, factory.name
        self.epoch_size, self.window = factory.epoch_size, factory.window
        self.most_ranks, self.first_window = factory.most_ranks, factory.first_window
        self._only_if_shuffled = only_if_shuffled

    def open(self, options: PassOptions) -> "_RoundRobin":
        width = 1 if self._only_if_shuffled and not options.shuffle else self.width
        return _RoundRobin(Reading(self.factory, options), width)

    def describe(self) -> str:
        return f"{self.factory.describe()}.interleave({self.width})"


class _RoundRobin:
    """One pass. Its state holds a position in each open part, in the order of their turns."""

    def __init__(self, reading: Reading, width: int) -> None:
        self._reading, self._cycle = reading, reading.options.cycle
        self._width = width
        self._begin(None)
        self._waiting: collections.deque[PartReader] = collections.deque()
        """The next parts, opened ahead."""
        self._most_waiting = max(width, _LEAST_WAITING) if reading.producer.opens_ahead else 0

    def _begin(self, count: int | None) -> None:
        """`count` is how many parts there were when the pass began, if more were added since."""
        self._count, self._numbers = count, self._reading.part_numbers(self._cycle, count)
        self._open = collections.deque(map(self._reader, self._numbers[: self._width]))
        self._begun, self._given = len(self._open), 0

    def _reader(self, number: int, *position: Any) -> PartReader:
        return PartReader(self._reading, self._cycle, number, *position)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        taken: list[Any] = []
        if not self._given and self._most_waiting:
            for part in self._open:
                part.open()
        self._given += 1
        if self._given == _WAITING_AFTER:
            self._open_ahead()
        while self._open:
            if self._open[0].read(1, taken):
                self._open.rotate(-1)
                return taken[0]
            self._open.popleft()
            if self._begun < len(self._numbers):
                self._open_ahead()
                opened = self._waiting.popleft() if self._waiting else None
                self._open.appendleft(opened or self._reader(self._numbers[self._begun]))
                self._begun += 1
        raise StopIteration

    def _open_ahead(self) -> None:
        first = self._begun + len(self._waiting)
        for number in self._numbers[first : self._begun + self._most_waiting]:
            self._waiting.append(self._reader(number))
            self._waiting[-1].open()

    def state_dict(self) -> dict[str, Any]:
        parts = [[part.number, part.offset, part.first, part.own_state()] for part in self._open]
        state = {"begun": self._begun, "open": parts}
        return state if self._count is None else {**state, "parts": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begin(state.get("parts"))
        self._waiting.clear()
        if "begun" in state:
            self._begun = state["begun"]
            self._open = collections.deque(self._reader(*part) for part in state["open"])
