"""Streams mixed in fixed proportions."""

import itertools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.structure import with_fields
from feedline.common.tensors import Ids
from feedline.datasets.node import Node
from feedline.plan.mixing import Schedule
from feedline.plan.randomness import derive
from feedline.streams.iterator import SampleIterator
from feedline.streams.node import PassOptions, Producer, StreamNode

UNCOUNTED_ROUND = 720_720 * 1000
"""The length of the schedule where there is no epoch size. The usual weights divide it."""
_PLANNED_AT_ONCE = 256


class Mix(Producer):
    """A source that runs out starts again. Without an epoch size, a pass ends once all have."""

    name = "mix"
    window = 1  # Each source shuffles itself, which keeps the quotas even.

    def __init__(
        self,
        parts: Mapping[str, Node],
        schedule: Schedule,
        epoch_size: int | None,
        label: str | None,
        structure: str,
    ) -> None:
        super().__init__(*parts.values(), varies="mix")
        self.names, self.schedule, self.label = list(parts), schedule, label
        self.epoch_size, self._structure = epoch_size, structure
        self.most_ranks = min(
            each.producer.most_ranks if isinstance(each, StreamNode) else 1 for each in self.inputs
        )

    def open(self, options: PassOptions) -> "_Mixer":
        return _Mixer(self, options)

    def describe(self) -> str:
        return self._structure

    def planned(self, options: PassOptions, given: int, most: int) -> Ids:
        """The sources of some coming rows. A rank with its own parts takes its own positions."""
        rank, world_size = options.shard
        own = range(rank % self.schedule.size, self.schedule.size, world_size)
        epoch, done = divmod(given, len(own))
        positions = np.fromiter(itertools.islice(own[done:], most), np.int64)
        seed = derive(options.seed, "pass", options.cycle)
        return self.schedule.places(seed, epoch, positions)[0]

    def taken(self, options: PassOptions, given: int, count: int) -> list[int]:
        """How many of the `count` rows after the first `given` each source gives."""
        taken, stop = np.zeros(len(self.inputs), np.int64), given + count
        while given < stop:
            planned = self.planned(options, given, stop - given)
            taken += np.bincount(planned, minlength=len(taken))
            given += len(planned)
        return list(map(int, taken))


class _Mixer:
    """One pass. Its state holds a position in each source.

    After the mix has changed, the state also keeps each source's number, which keys its seed, and
    the positions of the sources that are left out.
    """

    def __init__(self, mix: Mix, options: PassOptions) -> None:
        self._mix, self._options = mix, options
        self._given = self._least = 0
        self._planned: list[int] = []
        self._cycles = [0] * len(mix.inputs)
        self._changed: dict[str, Any] = {}
        self._passes = list(map(self._open, range(len(mix.inputs))))

    def _open(self, place: int) -> SampleIterator:
        number = self._changed["numbers"][place] if self._changed else place
        seed = derive(self._options.seed, "source", number)
        # Every pass of the mix starts its sources again, so their cycles are numbered apart.
        cycle = self._options.cycle * 2**20 + self._cycles[place]
        options = self._options._replace(seed=seed, cycle=cycle)
        return SampleIterator(self._mix.inputs[place], options)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._has_ended():
            raise StopIteration
        if not self._planned:
            planned = self._mix.planned(self._options, self._given, _PLANNED_AT_ONCE)
            self._planned = planned[::-1].tolist()
        sample = self._next_of(place := self._planned[-1])
        self._planned.pop()
        self._given += 1
        label = self._mix.label
        return sample if label is None else with_fields(sample, {label: self._mix.names[place]})

    def _next_of(self, place: int) -> Any:
        try:
            return next(self._passes[place])
        except StopIteration:
            if not self._passes[place].position.skip:
                raise self._no_rows(place, "to mix") from None
            self._cycles[place] += 1
            self._passes[place] = self._open(place)
            if self._has_ended():
                raise
            try:
                return next(self._passes[place])
            except StopIteration:
                raise self._no_rows(place, "this time") from None

    def _has_ended(self) -> bool:
        return self._mix.epoch_size is None and all(self._cycles) and self._given >= self._least

    def _no_rows(self, place: int, when: str) -> ValueError:
        rank, world_size = self._options.shard
        whose = f" from the parts of rank {rank} of {world_size}" * (world_size > 1)
        return ValueError(f"{self._mix.names[place]!r} gave no rows {when}{whose}")

    def state_dict(self) -> dict[str, Any]:
        sources = [each.state_dict() for each in self._passes]
        state = {"given": self._given, "cycles": list(self._cycles), "sources": sources}
        return state | self._changed

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._given, self._cycles, self._planned = state["given"], list(state["cycles"]), []
        self._changed = {key: state[key] for key in ("numbers", "left out") if key in state}
        # A state from within an epoch promises another row, even if only dropped sources had any.
        self._least = state.get("least", 0)
        self._passes = list(map(self._open, range(len(self._mix.inputs))))
        for each, saved in zip(self._passes, state["sources"], strict=True):
            each.load_state_dict(saved)
        for place, count in enumerate(state.get("owed", ())):
            for _ in range(count):  # They were delivered after the positions were taken.
                self._next_of(place)
