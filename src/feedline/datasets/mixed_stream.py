"""Streams mixed in fixed proportions."""

import itertools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.structure import with_fields
from feedline.datasets.base import Source
from feedline.datasets.resumable import resumable_pass
from feedline.datasets.scan import MIX
from feedline.datasets.streamed import Opening, Origin, origin_of
from feedline.plan.mixing import Schedule
from feedline.plan.randomness import derive

UNCOUNTED_ROUND = 720_720 * 1000
"""Stands for an epoch where there is no size. The usual weights divide it."""
_PLANNED_AT_ONCE = 256


def mixed_origin(
    parts: Mapping[str, Source],
    schedule: Schedule,
    is_counted: bool,
    label: str | None,
    structure: str,
) -> Origin:
    origins = list(map(origin_of, parts.values()))
    return Origin(
        lambda opening: _Mixer(parts, schedule, is_counted, label, opening),
        "mix",
        epoch_size=schedule.size if is_counted else None,
        window=1,  # Each source shuffles itself, which keeps the quotas even.
        made_from=structure,
        varies=MIX,
        most_ranks=min(origin.most_ranks if origin else 1 for origin in origins),
    )


class _Mixer:
    """A source that runs out starts again. Uncounted, it ends once every source has run out."""

    def __init__(
        self,
        parts: Mapping[str, Source],
        schedule: Schedule,
        is_counted: bool,
        label: str | None,
        opening: Opening,
    ) -> None:
        self._names, self._sources = list(parts), list(parts.values())
        self._schedule, self._is_counted, self._label = schedule, is_counted, label
        self._opening, self._seed = opening, derive(opening.seed, "pass", opening.cycle)
        self._given = 0
        self._planned: list[int] = []
        self._cycles = [0] * len(parts)
        self._passes = list(map(self._open, range(len(parts))))

    def _open(self, number: int) -> Any:
        seed = derive(self._opening.seed, "source", number)
        # Uncounted passes start every source again, so its cycles are numbered apart.
        cycle = self._opening.cycle * 2**20 + self._cycles[number]
        return resumable_pass(self._sources[number], self._opening._replace(seed=seed, cycle=cycle))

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
            if not self._passes[number]._point.skip:
                raise ValueError(f"{self._names[number]!r} gave no rows to mix") from None
            self._cycles[number] += 1
            self._passes[number] = self._open(number)
            if self._has_ended():
                raise
            try:
                sample = next(self._passes[number])
            except StopIteration:
                raise ValueError(f"{self._names[number]!r} gave no rows this time") from None
        self._planned.pop()
        self._given += 1
        return (
            sample
            if self._label is None
            else with_fields(sample, {self._label: self._names[number]})
        )

    def _has_ended(self) -> bool:
        return not self._is_counted and all(self._cycles)

    def _plan(self) -> list[int]:
        """The coming sources, last first. A rank with its own parts takes its own positions."""
        rank, world_size = self._opening.shard
        own = range(rank % self._schedule.size, self._schedule.size, world_size)
        epoch, done = divmod(self._given, len(own))
        positions = np.fromiter(itertools.islice(own[done:], _PLANNED_AT_ONCE), np.int64)
        planned: list[int] = self._schedule.places(self._seed, epoch, positions)[0][::-1].tolist()
        return planned

    def state_dict(self) -> dict[str, Any]:
        sources = [each.state_dict() for each in self._passes]
        return {"given": self._given, "cycles": list(self._cycles), "sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._given, self._cycles, self._planned = state["given"], list(state["cycles"]), []
        self._passes = list(map(self._open, range(len(self._sources))))
        for each, saved in zip(self._passes, state["sources"], strict=True):
            each.load_state_dict(saved)
