"""An indexable dataset as a stream."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from feedline.batch.columns import Columns, offsets_of
from feedline.common.tensors import Ids
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.plan.order import Order
from feedline.plan.records import Piece, Records
from feedline.plan.task import Rows
from feedline.streams.blocks import Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.node import PartState, Producer, StreamNode


class DatasetRows(Producer):
    """Its records are only ids, so the rows themselves are read in the workers."""

    name, has_own_records = "the dataset", False

    def __init__(self, source: Source, epoch_size: int | None = None) -> None:
        super().__init__(source)
        self.epoch_size = epoch_size
        self.source, self.traits, self.claimed_length = source, source.traits, source.__len__

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return self.open_at(context, PartState())

    def open_at(self, context: Context, at: PartState) -> BlockIterator[Records]:
        order = self.source.order(context.seed, context.shuffle)
        return _Ordered(order, context.cycle, at.offset)

    @property
    def row_inputs(self) -> Sequence[Node]:
        return self.inputs

    def take(self, rows: Rows) -> Columns:
        return self.source.take(self._in_source(rows))

    def locate(self, row: Rows) -> str:
        own = self._in_source(row)
        return self.source.locate(own) or f"sample {own.ids[0]} of the dataset"

    def _in_source(self, rows: Rows) -> Rows:
        ((piece, _),) = rows.records.gathered()
        return rows.at(piece.ids)._replace(shuffled=rows.shuffled and self.traits.shuffles_itself)

    def for_workers(self) -> StreamNode:
        return DatasetRows(self.source)

    def describe(self) -> str:
        return f"{len(self.source)} x {self.source.describe()}.stream"


class _Ids(Piece):
    kind = "ids"

    def __init__(self, ids: Ids) -> None:
        self.ids = ids

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "_Ids":
        if len(pieces) == 1:
            return _Ids(self.ids[rows])
        firsts = offsets_of(np.array([len(each.ids) for each in pieces]))
        return _Ids(np.concatenate([each.ids for each in pieces])[firsts[which] + rows])


class _Ordered(BlockIterator[Records]):
    """One epoch's order. It needs no state but its offset."""

    def __init__(self, order: Order, epoch: int, offset: int) -> None:
        super().__init__(None)
        self._order, self._epoch, self._offset = order, epoch, offset

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        first, self._offset = self._offset, min(self._offset + rows, self._order.rows)
        if (size := self._offset - first) <= 0:
            return None
        ids = self._order.ids(self._epoch, np.arange(first, self._offset, dtype=np.int64))
        return Block(Records.of(_Ids(ids), size), size, lambda _: None)
