"""Streams mixed in fixed proportions."""

import itertools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.structure import with_fields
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


class _Mixer:
    """One pass. Its state holds a position in each source."""

    def __init__(self, mix: Mix, options: PassOptions) -> None:
        self._mix, self._options = mix, options
        self._seed, self._given = derive(options.seed, "pass", options.cycle), 0
        self._planned: list[int] = []
        self._cycles = [0] * len(mix.inputs)
        self._passes = list(map(self._open, range(len(mix.inputs))))

    def _open(self, number: int) -> SampleIterator:
        seed = derive(self._options.seed, "source", number)
        # Every pass of the mix starts its sources again, so their cycles are numbered apart.
        cycle = self._options.cycle * 2**20 + self._cycles[number]
        options = self._options._replace(seed=seed, cycle=cycle)
        return SampleIterator(self._mix.inputs[number], options)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._has_ended():
            raise StopIteration
        self._planned = self._planned or self._plan()
        number = self._planned[-1]
        try:
            sample = next(self._passes[number])
        except StopIteration:
            if not self._passes[number].position.skip:
                raise self._no_rows(number, "to mix") from None
            self._cycles[number] += 1
            self._passes[number] = self._open(number)
            if self._has_ended():
                raise
            try:
                sample = next(self._passes[number])
            except StopIteration:
                raise self._no_rows(number, "this time") from None
        self._planned.pop()
        self._given += 1
        label = self._mix.label
        return sample if label is None else with_fields(sample, {label: self._mix.names[number]})

    def _has_ended(self) -> bool:
        return self._mix.epoch_size is None and all(self._cycles)

    def _no_rows(self, number: int, when: str) -> ValueError:
        rank, world_size = self._options.shard
        whose = f" from the parts of rank {rank} of {world_size}" * (world_size > 1)
        return ValueError(f"{self._mix.names[number]!r} gave no rows {when}{whose}")

    def _plan(self) -> list[int]:
        """The coming sources, last first. A rank with its own parts takes its own positions."""
        rank, world_size = self._options.shard
        own = range(rank % self._mix.schedule.size, self._mix.schedule.size, world_size)
        epoch, done = divmod(self._given, len(own))
        positions = np.fromiter(itertools.islice(own[done:], _PLANNED_AT_ONCE), np.int64)
        planned: list[int] = self._mix.schedule.places(self._seed, epoch, positions)[0][
            ::-1
        ].tolist()
        return planned

    def state_dict(self) -> dict[str, Any]:
        sources = [each.state_dict() for each in self._passes]
        return {"given": self._given, "cycles": list(self._cycles), "sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._given, self._cycles, self._planned = state["given"], list(state["cycles"]), []
        self._passes = list(map(self._open, range(len(self._mix.inputs))))
        for each, saved in zip(self._passes, state["sources"], strict=True):
            each.load_state_dict(saved)
