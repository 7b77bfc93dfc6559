"""Indexable datasets mixed in fixed proportions."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.batch.structure import Layout, with_fields
from feedline.common.tensors import Ids
from feedline.datasets.base import Source
from feedline.datasets.indexing import take_from_each
from feedline.datasets.ragged import Ragged
from feedline.datasets.scan import MIX
from feedline.plan.mixing import Schedule
from feedline.plan.order import Order, choose_order
from feedline.plan.randomness import derive
from feedline.plan.task import Rows, runs_of


class Mix(Source):
    """Each source goes through cycles of its own, which it sees as its epochs."""

    varies = MIX

    def __init__(
        self, parts: Mapping[str, Source], schedule: Schedule, label: str | None, structure: str
    ) -> None:
        super().__init__(schedule.size, *parts.values())
        self._schedule, self._label, self._structure = schedule, label, structure
        self._names = Ragged.from_list(list(parts))
        self._lengths = np.array(self._input_lengths, np.int64)
        self._shuffles = [False] * len(parts)
        self._orders: dict[tuple[int, int], Order] = {}

    def shuffling(self) -> "Mix":
        twin, inner = copy.copy(self), [part.shuffling() for part in self.inputs]
        twin.inputs = tuple(own or part for own, part in zip(inner, self.inputs))
        twin._shuffles = [own is None for own in inner]
        return twin

    def take(self, rows: Rows) -> Columns:
        which, within = self._route(rows)
        columns = take_from_each(self.inputs, which, within, self._asked)
        if self._label is None:
            return columns
        names = self._names._take(which)
        if (
            isinstance(columns, Record)
            and columns.layout.kind is dict
            and self._label not in columns.layout.keys
        ):
            layout = Layout(dict, (*columns.layout.keys, self._label))
            return Record(layout, [*columns.fields, names], columns.count)
        return _labelled(columns, self._label, names)

    def _route(self, rows: Rows) -> tuple[Ids, Rows]:
        """Each row's source, and its cycle and position there."""
        which, counts = np.empty_like(rows.ids), np.empty_like(rows.ids)
        for epoch, run in runs_of(rows.epochs):
            which[run], earlier = self._schedule.places(rows.seed, epoch, rows.ids[run])
            counts[run] = earlier + np.array(self._schedule.before(epoch))[which[run]]
        cycles, positions = np.divmod(counts, self._lengths[which])
        return which, Rows(positions, cycles, positions, rows.seed)

    def _asked(self, number: int, rows: Rows) -> Rows:
        if (order := self._orders.get((number, rows.seed))) is None:
            part, seed = self.inputs[number], derive(rows.seed, "source", number)
            order = self._orders[number, rows.seed] = choose_order(
                len(part), part.blocks(), seed, True, None
            )
        ids = rows.ids
        if self._shuffles[number]:
            ids = np.empty_like(ids)
            for cycle, run in runs_of(rows.epochs):
                ids[run] = order.ids(cycle, rows.positions[run])
        return Rows(ids, rows.epochs, rows.positions, order.seed)

    def locate(self, row: Rows) -> str:
        which, within = self._route(row)
        number = int(which[0])
        sample = self.inputs[number].name_row(self._asked(number, within), 0)
        return f"from {self._names[number]!r}, {sample}"

    def blocks(self) -> None:
        return None

    def begin_epoch(self, epoch: int, seed: int) -> None:
        pass

    def describe(self) -> str:
        return self._structure


def _labelled(columns: Columns, label: str, names: Slices) -> Iterator[Any]:
    for sample, name in zip(samples_of(columns), names.values()):
        yield with_fields(sample, {label: name})
