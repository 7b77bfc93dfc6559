"""Indexable datasets mixed in fixed proportions."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.batch.structure import Layout, with_fields
from feedline.common.tensors import Ids
from feedline.datasets.indexing import Routed, grouped
from feedline.datasets.ragged import Ragged
from feedline.datasets.source import NO_IDS, Earlier, Source
from feedline.datasets.source_offsets import continued, offsets
from feedline.plan.mixing import Schedule, describe_mix
from feedline.plan.order import Order
from feedline.plan.randomness import derive
from feedline.plan.task import Rows, runs_of


class Start(NamedTuple):
    """Where a source stood when its mix began, or was last changed."""

    number: int
    """It keys the source's seed, so it stays when other sources come and go."""
    given: int = 0
    """How many rows the schedule would have taken from it by then."""
    cycle: int = 0
    position: int = 0
    delivered: Ids = NO_IDS
    """Later rows that a `Budget` had delivered already, as offsets from the position."""

    def seed(self, of_mix: int) -> int:
        return derive(of_mix, "source", self.number)

    def offsets(self, counts: Ids) -> Ids:
        """How far from the position the rows with these counts lie."""
        # Reading ahead may ask for rows from before the change, and any row will do for that.
        counts, delivered = np.maximum(counts - self.given, 0), self.delivered
        return counts + (delivered - np.arange(len(delivered))).searchsorted(counts, "right")


class Mix(Routed):
    """Each source goes through cycles of its own, which it sees as its epochs."""

    keeps_samples = True

    def __init__(
        self,
        parts: Mapping[str, Source],
        schedule: Schedule,
        label: str | None,
        structure: str,
        run_length: int,
    ) -> None:
        """The schedule counts runs of `run_length` rows."""
        reaches = (
            part.traits.reads_ahead * len(part) / (run_length * (count + 1))
            for part, count in zip(parts.values(), schedule.before(1))
            if part.traits.reads_ahead
        )
        own = {"varies": "mix", "moves_rows": True, "shuffles_itself": True, "blocks": None}
        ahead = min((min(reach, 0.5) for reach in reaches), default=None)
        super().__init__(schedule.size * run_length, *parts.values(), reads_ahead=ahead, **own)
        self.names, self.run_length = list(parts), run_length
        self._schedule, self._label, self._structure = schedule, label, structure
        self._names = Ragged.from_list(list(parts))
        self._lengths = np.array(self._input_lengths, np.int64)
        self.starts: Sequence[Start] = [Start(number) for number in range(len(parts))]
        self.left_out: Mapping[str, Any] = {}
        """Where the sources stand that an earlier mix had, in case they come back."""
        self._is_continued = False
        self._orders: dict[tuple[int, int], Order] = {}

    def take(self, rows: Rows) -> Columns:
        which, within = self._route(rows)
        columns = self._taken(which, within)
        return labelled(columns, self._label, self._names._take(which)) if self._label else columns

    def labelled(self, source: Source, number: int) -> Source:
        """A dataset's rows in their order, with the field that the mix adds to that source's."""
        if self._label is None:
            return source
        schedule = Schedule([Fraction(1)], len(source))
        alone = Mix({self.names[number]: source}, schedule, self._label, self._structure, 1)
        alone.traits = source.traits
        return alone

    def counts(self, rows: Rows) -> tuple[Ids, Ids]:
        """Each row's source, and how many rows the schedule has taken from that before."""
        which, counts = np.empty_like(rows.ids), np.empty_like(rows.ids)
        ids, length = rows.ids, self.run_length
        if length > 1:
            ids = ids // length
        for epoch, run in runs_of(rows.epochs):
            which[run], earlier = self._schedule.places(rows.seed, epoch, ids[run])
            counts[run] = earlier + np.array(self._schedule.before(epoch))[which[run]]
        return which, counts * length + rows.ids % length if length > 1 else counts

    def given(self, seed: int, epoch: int, position: int) -> Ids:
        """How many rows the schedule takes from each source before a position."""
        run, begun = divmod(position, self.run_length)
        counts = self._schedule.given(seed, epoch, run) * self.run_length
        if begun:
            counts[self._schedule.places(seed, epoch, np.array([run], np.int64))[0]] += begun
        return counts

    def offsets(self, seed: int, epoch: int, position: int, delivered: Ids) -> dict[str, Any]:
        epochs, ids = self.places(epoch, position + delivered)
        which, counts = self.counts(Rows(ids, epochs, ids, seed))
        given, sources = self.given(seed, epoch, position), dict(self.left_out)
        for index, (name, part, start) in enumerate(zip(self.names, self.inputs, self.starts)):
            offset = start.offsets(given[index : index + 1])
            (cycle,), (at,) = part.places(start.cycle, start.position + offset)
            later = (
                np.concatenate([start.delivered, start.offsets(counts[which == index])]) - offset
            )
            own = offsets(part, start.seed(seed), int(cycle), int(at), np.sort(later[later >= 0]))
            sources[name] = {"number": start.number, **own}
        return {"at": [epoch, position], "sources": sources}

    def resume_from(self, saved: Mapping[str, Any], seed: int) -> Source:
        others, parts, starts = dict(saved["sources"]), [], []
        unused = itertools.count(max(each["number"] for each in others.values()) + 1)
        for name, part, given in zip(self.names, self.inputs, self.given(seed, *saved["at"])):
            own = others.pop(name, None)
            start = Start(own["number"] if own else next(unused), int(given))
            if own:
                part, cycle, at, delivered = continued(part, own, start.seed(seed), repr(name))
                start = start._replace(cycle=cycle, position=at, delivered=delivered)
            parts.append(part)
            starts.append(start)
        mix = self.with_inputs(parts)
        mix.starts, mix.left_out, mix._orders, mix._is_continued = starts, others, {}, True
        return mix

    def extent(self) -> dict[str, Any]:
        shares = dict(zip(self.names, map(str, self._schedule.weights)))
        return {"shares": shares, "runs": [self._schedule.size, self.run_length]}

    def at_extent(self, extent: Mapping[str, Any]) -> Source | None:
        parts, names = dict(zip(self.names, self.inputs)), sorted(extent["shares"])
        if not parts.keys() >= set(names):
            return None
        size, run_length = extent["runs"]
        schedule = Schedule([Fraction(extent["shares"][name]) for name in names], size)
        return self._remade({name: parts[name] for name in names}, schedule, run_length)

    def on_earlier(self, *inputs: Earlier) -> Earlier:
        parts = {name: each.node for name, each in zip(self.names, inputs)}
        return Earlier(mix := self._remade(parts, self._schedule, self.run_length), len(mix))

    def _remade(self, parts: Mapping[str, Source], schedule: Schedule, run_length: int) -> "Mix":
        sources = (f"{len(part)} x {part.describe()}" for part in parts.values())
        structure = describe_mix(parts, schedule.weights, sources, run_length)
        return Mix(parts, schedule, self._label, structure, run_length)

    def sides(self, seed: int) -> list[tuple[Source, int]]:
        return []

    def narrowed(self, field: Any) -> Source:
        return self

    def _route(self, rows: Rows) -> tuple[Ids, Rows]:
        """Each row's source, and its cycle and position there."""
        which, counts = self.counts(rows)
        cycles, positions = np.divmod(counts, self._lengths[which])
        for number, places in grouped(which) if self._is_continued else ():
            start = self.starts[number]
            offsets = start.position + start.offsets(counts[places])
            cycles[places], positions[places] = self.inputs[number].places(start.cycle, offsets)
        return which, Rows(positions, cycles, positions, rows.seed, None, rows.shuffled, rows.salt)

    def _asked(self, number: int, rows: Rows) -> Rows:
        if (order := self._orders.get((number, rows.seed))) is None:
            order = self.inputs[number].order(self.starts[number].seed(rows.seed), True)
            self._orders[number, rows.seed] = order
        ids = rows.ids
        if rows.shuffled:
            ids = np.empty_like(ids)
            for cycle, run in runs_of(rows.epochs):
                ids[run] = order.ids(cycle, rows.positions[run])
        shuffled = rows.shuffled and order.is_within
        return Rows(ids, rows.epochs, rows.positions, order.seed, None, shuffled, rows.salt)

    def locate(self, row: Rows) -> str:
        ((number, _, asked),) = self.shares(row)
        sample = self.inputs[number].name_row(asked, 0)
        return f"from {self._names[number]!r}, {sample}"

    def describe(self) -> str:
        return self._structure


def labelled(columns: Columns, label: str, names: Slices) -> Columns:
    """The columns with one more, which names each row's source."""
    if (
        isinstance(columns, Record)
        and columns.layout.kind is dict
        and label not in columns.layout.keys
    ):
        layout = Layout(dict, (*columns.layout.keys, label))
        return Record(layout, [*columns.fields, names], columns.count)
    return _each_labelled(columns, label, names)


def _each_labelled(columns: Columns, label: str, names: Slices) -> Iterator[Any]:
    for sample, name in zip(samples_of(columns), names.values()):
        yield with_fields(sample, {label: name})
