"""The input of a stream's `pack`."""

import functools

from feedline.batch.columns import Columns, Record
from feedline.batch.structure import Layout
from feedline.datasets.pack.documents import checked_fields
from feedline.datasets.pack.options import Packing
from feedline.execute.options import Cost
from feedline.plan.task import Rows
from feedline.streams.node import StreamNode


class Documents(StreamNode):
    """Checks each document, and lays the fields that are packed in flat arrays."""

    def __init__(self, parent: StreamNode, packing: Packing) -> None:
        super().__init__(parent, cost=max(parent.traits.cost, Cost.CPU))
        self.producer, self._packing = parent.producer, packing

    def take(self, rows: Rows) -> Columns:
        return self.checked(self.inputs[0].take(rows), rows)

    def checked(self, columns: Columns, rows: Rows) -> Columns:
        """`columns` are the parent's values for the rows."""
        name_row = functools.partial(self.inputs[0].name_row, rows)
        fields, _ = checked_fields(self._packing, columns, name_row)
        return Record(Layout(tuple, tuple(range(len(fields)))), list(fields), len(rows.ids))

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.documents"
