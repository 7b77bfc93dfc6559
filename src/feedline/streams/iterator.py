"""One pass over the samples of a stream or a dataset. Joins read their inputs with it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.datasets.node import Node
from feedline.datasets.source import Source, order_of
from feedline.plan.stream_position import ReadPosition, RecordPosition
from feedline.plan.task import Rows
from feedline.streams.map_stage import samples_made_of
from feedline.streams.node import PassOptions, StreamNode
from feedline.streams.reading import Block, Reading

_BLOCK = 32  # Saved states depend on it.


class SamplePosition(NamedTuple):
    """A point between two samples."""

    block: RecordPosition
    skip: int
    """How many of the samples made of that block lie before it."""

    def saved(self) -> dict[str, Any]:
        return {"index": self.block.index, "skip": self.skip, **self.block.read._asdict()}


class SampleIterator:
    """Maps run on a block of records at a time, so resuming runs them again on one block only."""

    def __init__(self, node: Node, options: PassOptions, wrap: Callable[[Any], Any] = iter) -> None:
        """`wrap` is given the pass's generator, and returns an iterator over the same items."""
        self._node, self._options, self._wrap = node, options, wrap
        self.position = SamplePosition(RecordPosition(options.cycle), 0)
        self._samples: Iterator[tuple[SamplePosition, Any]] | None = None
        self._first: str | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._samples is None:
            self._samples = self._wrap(_samples(self._node, self._options, *self.position))
            self.position, sample = next(self._samples)
            self._first = None if self.position.block.index else self.position.block.read.first
        else:
            self.position, sample = next(self._samples)
        return sample

    def saved(self, earlier: SamplePosition) -> dict[str, Any]:
        """The state of an earlier position. The pass's start gains its first record's checksum."""
        is_start = not earlier.block.index and self._first is not None
        return earlier.saved() | {"first": self._first} if is_start else earlier.saved()

    def state_dict(self) -> dict[str, Any]:
        """Where the pass stands."""
        return self.position.saved()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from where `state_dict` was called."""
        read = ReadPosition(*(state[key] for key in ReadPosition._fields))
        block = RecordPosition(self._options.cycle, state["index"], read)
        self.position, self._samples = SamplePosition(block, state["skip"]), None


def _samples(
    node: Node, options: PassOptions, start: RecordPosition, skip: int
) -> Iterator[tuple[SamplePosition, Any]]:
    if isinstance(node, StreamNode):
        blocks = _blocks_of_stream(node, options, start)
    else:
        assert isinstance(node, Source)
        blocks = _blocks_of_dataset(node, options, start)
    pairs = options.workers.run(node, blocks) if options.workers else ((b, None) for b in blocks)
    for block, made in pairs:
        samples = samples_made_of(node, block.rows) if made is None else made
        for count, sample in itertools.islice(enumerate(samples, 1), skip, None):
            yield SamplePosition(block.start, count), sample
        skip = 0
        if block.error:
            block.error.add_note("It arose where the stream is read, so fl.Skip does not apply")
            raise block.error


def _blocks_of_stream(
    node: StreamNode, options: PassOptions, start: RecordPosition
) -> Iterator[Block]:
    for block in Reading(node.producer, options).blocks(start, lambda: _BLOCK):
        yield block
        if block.ends_cycle:
            return


def _blocks_of_dataset(
    source: Source, options: PassOptions, start: RecordPosition
) -> Iterator[Block]:
    if options.firsts == []:
        options.firsts.append("")  # The loader's fingerprint stands for a dataset's rows.
    order, cycle = order_of(source, options.seed, options.shuffle), options.cycle
    for first in range(start.index, order.rows, _BLOCK):
        positions = np.arange(first, stop := min(first + _BLOCK, order.rows), dtype=np.int64)
        ids, epochs = order.ids(cycle, positions), np.full_like(positions, cycle)
        rows = Rows(ids, epochs, positions, options.seed, None, order.is_within, options.salt)
        yield Block(RecordPosition(cycle, first), RecordPosition(cycle, stop), rows)
