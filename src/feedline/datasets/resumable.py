"""One pass over any dataset, as an iterator that says where it stands and can go on from there."""

import abc
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.batch.columns import samples_of
from feedline.datasets.base import Source
from feedline.datasets.reading import Reading
from feedline.datasets.streamed import Opening, Origin, Sifted, last_sift, origin_of
from feedline.plan.order import choose_order
from feedline.plan.stream_position import ReadPosition, RecordPosition
from feedline.plan.task import Rows

_BLOCK = 32


class Point(NamedTuple):
    """Between two samples."""

    block: RecordPosition
    skip: int

    def saved(self) -> dict[str, Any]:
        return {"index": self.block.index, "skip": self.skip, **self.block.spot._asdict()}


class Pass(abc.ABC):
    """Maps run here, a block at a time. Going on runs them again on one block only."""

    def __init__(self, source: Source, opening: Opening) -> None:
        self._source, self._opening = source, opening
        self._point = Point(RecordPosition(opening.cycle), 0)
        self._samples: Iterator[Any] | None = None

    @abc.abstractmethod
    def _blocks(self, start: RecordPosition) -> Iterator[tuple[RecordPosition, Iterable[Any]]]: ...

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._samples is None:
            self._samples = self._from(*self._point)
        return next(self._samples)

    def _from(self, start: RecordPosition, skip: int) -> Iterator[Any]:
        for mark, samples in self._blocks(start):
            for count, sample in itertools.islice(enumerate(samples, 1), skip, None):
                self._point = Point(mark, count)
                yield sample
            skip = 0

    def state_dict(self) -> dict[str, Any]:
        """Where the pass stands."""
        return self._point.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from where `state_dict` was called."""
        spot = ReadPosition(*(state[key] for key in ReadPosition._fields))
        self._point = Point(
            RecordPosition(self._opening.cycle, state["index"], spot), state["skip"]
        )
        self._samples = None


class _OverStream(Pass):
    def _blocks(self, start: RecordPosition) -> Iterator[tuple[RecordPosition, Iterable[Any]]]:
        origin, sift, opening = origin_of(self._source), last_sift(self._source), self._opening
        assert isinstance(origin, Origin)
        reading = Reading(origin, opening.seed, opening.shuffle, opening.shard, part=opening.part)
        for block in reading.blocks(start, lambda: _BLOCK, lambda key: None):
            raw = block.rows(opening.seed, reading.rank)
            rows, error, _ = sift.sift(raw) if sift else Sifted(raw, None)
            if rows.records:
                yield block.mark, samples_of(self._source.take(rows))
            if failure := error or block.error:
                failure.add_note("It arose where the stream is read, so fl.Skip does not apply")
                raise failure
            if block.ends_cycle:
                return


class _OverRows(Pass):
    def _blocks(self, start: RecordPosition) -> Iterator[tuple[RecordPosition, Iterable[Any]]]:
        source, (_, seed, cycle, shuffle, _) = self._source, self._opening
        if shuffle and (own := source.shuffling()):
            source, shuffle = own, False
        order = choose_order(len(source), source.blocks(), seed, shuffle, None)
        for first in range(start.index, order.rows, _BLOCK):
            positions = np.arange(first, min(first + _BLOCK, order.rows), dtype=np.int64)
            rows = Rows(
                order.ids(cycle, positions), np.full_like(positions, cycle), positions, seed
            )
            yield RecordPosition(cycle, first), samples_of(source.take(rows))


def resumable_pass(source: Source, opening: Opening) -> Pass:
    """The opening's part is the number of the only one to read, or None for all."""
    return (_OverStream if origin_of(source) else _OverRows)(source, opening)
