"""`filter` and `flat_map` of a stream: the nodes that change the number of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, picked, settled
from feedline.common.tensors import Ids
from feedline.datasets.flat_map import expanded
from feedline.datasets.maps import apply, mask_of
from feedline.datasets.node import Node
from feedline.execute.options import Cost
from feedline.plan.records import Records, Values
from feedline.plan.task import Rows
from feedline.streams.node import StreamNode


class Filter(StreamNode):
    """It runs before batches are cut, so later tasks carry the rows that it gave."""

    has_own_records = True

    def __init__(
        self,
        parent: StreamNode,
        operation: str,
        function: Callable[[Any], Any],
        is_batched: bool = False,
    ) -> None:
        super().__init__(parent.for_user_code(), user_code=True, cost=Cost.CPU)
        self.producer, self.operation, self.function = parent.producer, operation, function
        self.is_batched = is_batched

    def take(self, rows: Rows) -> Columns:
        columns: Columns = rows.records.columns()
        return columns

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.operation}"

    def locate(self, row: Rows) -> None:
        return None  # Its rows no longer carry the records that they were made from.

    def run(self, rows: Rows) -> tuple[Rows, Ids]:
        """The rows that it makes of its parent's, and for each the place of the one it is from."""
        parent, values = self.inputs[0], list[Any]()
        if self.is_batched:
            columns = settled(parent.take(rows))
            kept = mask_of(self.function, parent, rows, columns).nonzero()[0]
            piece = Values(picked(columns, kept))
        else:
            counts = []
            for made in apply(self.operation, self._made, parent, rows, shown=self.function):
                values += made
                counts.append(len(made))
            kept, piece = np.arange(len(counts), dtype=np.int64).repeat(counts), Values(values)
        positions = rows.positions[kept]
        if self.operation == "flat_map" and values:
            # Rows made of one record need random draws of their own.
            nth = np.arange(len(kept)) - np.searchsorted(kept, kept)
            positions = _native.random_words(0, nth, positions, 1).ravel().view(np.int64)
        keys, records = (rows.ids[kept], rows.epochs[kept]), Records.of(piece, len(kept))
        return Rows(*keys, positions, rows.seed, records, salt=rows.salt), kept

    def _made(self, sample: Any) -> Sequence[Any]:
        if self.operation == "flat_map":
            return expanded(self.function(sample))
        return (sample,) if self.function(sample) else ()


def filters_of(node: Node) -> list[Filter]:
    """Those in the node's chain, from the first to the last."""
    return [each for each in node.walk(False) if isinstance(each, Filter)][::-1]


def last_filter(node: Node) -> Filter | None:
    return next(reversed(filters_of(node)), None)
