"""`filter` and `flat_map` of a stream: the nodes that change the number of rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns
from feedline.common.errors import is_unskippable
from feedline.datasets.flat_map import expanded
from feedline.datasets.maps import apply
from feedline.datasets.node import Node
from feedline.execute.options import Cost
from feedline.plan.task import Rows, Skipped, joined
from feedline.streams.node import StreamNode


class Filtered(NamedTuple):
    """The rows that a block of records gave, up to the error that stopped them if there was one."""

    rows: Rows
    error: Exception | None = None
    skipped: Sequence[Skipped] = ()


class Filter(StreamNode):
    """It runs before batches are cut, so later tasks carry the rows that it gave."""

    has_own_records = True

    def __init__(self, parent: StreamNode, operation: str, function: Callable[[Any], Any]) -> None:
        super().__init__(parent.for_user_code(), user_code=True, cost=Cost.CPU)
        self.producer, self.operation, self.function = parent.producer, operation, function

    def take(self, rows: Rows) -> Columns:
        assert rows.records is not None
        return rows.records

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.operation}"

    def run(self, raw: Rows) -> Filtered:
        """Passes the producer's records through the whole chain up to here."""
        parent = self.inputs[0]
        rows, error, _ = earlier.run(raw) if (earlier := last_filter(parent)) else Filtered(raw)
        records: list[Any] = []
        counts = []
        try:
            if len(rows.ids):
                for made in apply(self.operation, self._made, parent, rows, shown=self.function):
                    records += made
                    counts.append(len(made))
        except Exception as sooner:
            error = sooner
        kept = np.repeat(np.arange(len(counts)), counts)
        positions = rows.positions[kept]
        if self.operation == "flat_map" and records:
            # Rows made of one record need random draws of their own.
            nth = np.arange(len(kept)) - np.searchsorted(kept, kept)
            positions = _native.random_words(0, nth, positions, 1).ravel().view(np.int64)
        ids, epochs = rows.ids[kept], rows.epochs[kept]
        return Filtered(Rows(ids, epochs, positions, rows.seed, records, salt=rows.salt), error)

    def run_skipping(self, raw: Rows) -> Filtered:
        """Leaves bad records out. They need no filler: no batch is cut yet, and ranks agree."""
        kept, skipped = list[Rows](), list[Skipped]()
        for row in raw.singly():
            rows, error, _ = self.run(row)
            if error is None:
                kept.append(rows)
            elif is_unskippable(error):
                return Filtered(joined(kept or [raw.pick(slice(0))]), error, skipped)
            else:
                skipped.append(self.producer.skipped(row, error))
        return Filtered(joined(kept or [raw.pick(slice(0))]), None, skipped)

    def locate(self, row: Rows) -> None:
        return None  # Its rows no longer carry the records that they were made from.

    def _made(self, sample: Any) -> Sequence[Any]:
        if self.operation == "flat_map":
            return expanded(self.function(sample))
        return (sample,) if self.function(sample) else ()


def last_filter(node: Node) -> Filter | None:
    """The last one in the node's chain."""
    return next((each for each in node.walk(False) if isinstance(each, Filter)), None)
