"""An indexable dataset as a stream."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline.batch.columns import Columns, samples_of
from feedline.datasets.node import Node
from feedline.datasets.source import Source, order_of
from feedline.plan.order import Order
from feedline.plan.task import Rows
from feedline.streams.node import PassOptions, Producer, StreamNode

_IDS_AT_ONCE = 1024


class DatasetRows(Producer):
    """Its records are only ids, so the rows themselves are read in the workers."""

    name, has_own_records = "the dataset", False

    def __init__(self, source: Source, epoch_size: int | None = None) -> None:
        super().__init__(source)
        self.epoch_size = epoch_size
        self.source, self.traits, self.claimed_length = source, source.traits, source.__len__

    def open(self, options: PassOptions) -> "_Ids":
        return _Ids(order_of(self.source, options.seed, options.shuffle), options.cycle)

    @property
    def row_inputs(self) -> Sequence[Node]:
        return self.inputs

    def take(self, rows: Rows) -> Columns:
        return self.source.take(self._in_source(rows))

    def locate(self, row: Rows) -> str | None:
        return self.source.locate(self._in_source(row))

    def _in_source(self, rows: Rows) -> Rows:
        ids = np.fromiter(samples_of(super().take(rows)), np.int64, len(rows.ids))
        return rows.at(ids)._replace(shuffled=rows.shuffled and self.traits.shuffles_itself)

    def for_workers(self) -> StreamNode:
        return DatasetRows(self.source)

    def describe(self) -> str:
        return f"{len(self.source)} x {self.source.describe()}.stream"


class _Ids:
    """One epoch's order, as an iterator that resumes without reading."""

    def __init__(self, order: Order, epoch: int) -> None:
        self._order, self._epoch, self._position = order, epoch, 0
        self._coming: list[int] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if not self._coming:
            stop = min(self._position + _IDS_AT_ONCE, self._order.rows)
            if self._position >= stop:
                raise StopIteration
            positions = np.arange(self._position, stop, dtype=np.int64)
            self._coming = self._order.ids(self._epoch, positions)[::-1].tolist()
        self._position += 1
        return self._coming.pop()

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._position, self._coming = state["position"], []
