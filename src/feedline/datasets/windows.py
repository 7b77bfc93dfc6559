"""Sliding windows within each row of another dataset."""

import functools

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.batch.structure import Layout, layout_of
from feedline.common.tensors import Ids
from feedline.datasets.documents import column_of, lengths_of, token_runs
from feedline.datasets.scan import scan
from feedline.datasets.source import Earlier, Source
from feedline.datasets.stored import first_windows
from feedline.plan.randomness import digest
from feedline.plan.task import Rows


class RowWindows(Source):
    """Keeps only the number of windows in each row. Mapped rows are never read whole."""

    def __init__(self, parent: Source, length: int, stride: int) -> None:
        self.size, self.stride = length, stride
        self._layout: Layout | None = None
        found = scan(parent, "windows", functools.partial(self._measure, parent), is_located=True)
        self._lengths = np.concatenate([np.empty(0, np.int64), *found])
        self._firsts = first_windows(self._lengths, length, stride)
        blocks = parent.traits.blocks
        blocks = blocks and blocks._replace(firsts=self._firsts[blocks.firsts])
        super().__init__(int(self._firsts[-1]), parent, blocks=blocks)

    def _measure(self, parent: Source, rows: Rows, columns: Columns) -> Ids:
        if isinstance(columns, Record | Slices):
            layout = getattr(columns, "layout", None)
        else:
            layout = layout_of((columns := list(samples_of(columns)))[0])
        if layout:
            if len(layout.keys) > 1 and "tokens" not in layout.keys:
                raise ValueError(
                    f"windows needs one field, or one named 'tokens', not {list(layout.keys)}. "
                    "Choose it with columns= or a map"
                )
            self._layout = Layout(dict, layout.keys if len(layout.keys) == 1 else ("tokens",))
        return lengths_of(column_of(columns, None), functools.partial(parent.name_row, rows))

    def take(self, rows: Rows) -> Columns:
        parent, owners = self.inputs[0], self._owners(rows.ids)
        ids, slots = np.unique(owners, return_inverse=True)
        documents = Rows.by_hand(ids)
        name_row = functools.partial(parent.name_row, documents)
        column = token_runs(column_of(parent.take(documents), None), name_row)
        for row in np.flatnonzero(column.lengths != self._lengths[ids])[:1].tolist():
            raise RuntimeError(
                f"{name_row(row)} no longer has {self._lengths[ids[row]]} values. "
                "It must be the same every time; cache() makes it so"
            )
        windows = column.pick(slots)
        windows.starts += (rows.ids - self._firsts[owners]) * self.stride
        windows.lengths, windows.is_regular = np.full(len(slots), self.size, np.int64), True
        return Record(self._layout, [windows], len(slots)) if self._layout else windows

    def _owners(self, ids: Ids) -> Ids:
        return np.searchsorted(self._firsts, ids, side="right") - 1

    def routes(self, rows: Rows) -> list[tuple[Source, Rows]]:
        return [(self.inputs[0], Rows.by_hand(self._owners(rows.ids)))]

    def on_earlier(self, *inputs: Earlier) -> Earlier:
        ((parent, same),) = inputs
        return Earlier(RowWindows(parent, self.size, self.stride), int(self._firsts[same]))

    def describe(self) -> str:
        shown = self.inputs[0].describe()
        return f"windows({shown}, {self.size}, {self.stride}, {digest(self._firsts)})"
