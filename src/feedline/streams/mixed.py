"""Streams mixed in fixed proportions."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.tensors import Ids
from feedline.datasets.mixed import labelled
from feedline.datasets.node import Node
from feedline.datasets.ragged import Ragged
from feedline.plan.mixing import Schedule
from feedline.plan.randomness import derive
from feedline.plan.records import Records
from feedline.plan.state import other_change
from feedline.plan.stream_position import START, State, rows_behind
from feedline.plan.task import Rows
from feedline.streams import changes
from feedline.streams.blocks import Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.joined import Join
from feedline.streams.node import PartState, StreamNode

UNCOUNTED_ROUND = 720_720 * 1000
"""The length of the schedule where there is no epoch size. The usual weights divide it."""

_LEAST_PLANNED, _MOST_PLANNED = 256, 2**20
_FEW_SOURCES = 16
# The lists in a state, with an entry for each source, and what such an entry is called by itself.
_LISTS = {
    "numbers": "number",
    "cycles": "cycle",
    "sources": "at",
    "shared": "shared",
    "owed": "owed",
    "pins": "pins",
}
_NEW_SOURCE: State = {"cycle": 0, "at": None, "shared": False, "owed": 0, "pins": []}
_Pins = list[list[Any]]


class Mix(Join):
    """A source that runs out starts again. Without an epoch size, a pass ends once all have.

    Its state has the rows "given", and these lists with an entry for each source: its "cycles", its
    position under "sources", and whether all lanes have "shared" it. A change adds these:

    - "numbers", which key the sources' seeds, and the sources that are "left out".
    - "owed": how many rows were delivered after each source's position.
    - "earlier": the schedules before the change, each of which holds "until" some row.
    - "pins": pairs of a count and a state, for each source. If the source starts again within that
      many rows, it does so from that state, which has the data as it was.
    - "least": the pass has at least so many rows.
    """

    name, can_change = "the mix", True
    window = 1  # Each source shuffles itself, which keeps the quotas even.

    def __init__(
        self,
        parts: Mapping[str, Node],
        shares: Sequence[Fraction],
        epoch_size: int | None,
        label: str | None,
        structure: str,
    ) -> None:
        super().__init__(list(parts.values()), structure, varies="mix")
        self.names, self.epoch_size, self._label = list(parts), epoch_size, label
        self._labels, self.most_lanes = Ragged.from_list(self.names), max(map(_lanes, self.inputs))
        self.schedule = {"shares": list(map(str, shares)), "size": epoch_size or UNCOUNTED_ROUND}

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        return _Mixer(self, context, state)

    def finished(self, number: int, columns: Columns, count: int) -> Columns:
        if self._label is None:
            return columns
        return labelled(columns, self._label, self._labels._take(np.full(count, number, np.int64)))

    def _prefix(self, number: int) -> str:
        return f"from {self.names[number]!r}, "

    def start(self, lanes: int) -> State:
        count, shared = len(self.inputs), [_lanes(each) < lanes for each in self.inputs]
        state = {"given": 0, "cycles": [0] * count, "sources": [None] * count}
        return state | {"shared": shared} if any(shared) else state

    def outline(self) -> dict[str, Any]:
        sources = dict(zip(self.names, map(changes.outline, self.inputs)))
        for name, lanes in zip(self.names, map(_lanes, self.inputs)):
            if lanes < self.most_lanes:  # It may be shared.
                sources[name]["lanes"] = lanes
        return {"sources": sources, **self.schedule}

    def migrate(self, context: Context, at: PartState, outline: State, until: float) -> PartState:
        if "sources" not in outline:
            raise other_change("the stream is no longer a mix")
        if until == math.inf:
            raise other_change(
                "the mix cannot change under rows that are made of its packed rows, or shuffled in "
                "a window. Pack each source, and mix them last"
            )
        own = at.own or {"given": 0}
        given, known = own["given"] + at.behind, _known_sources(own, outline, context.lane[1])
        stop = max(int(until), given)
        latest = {key: outline.get(key) for key in self.schedule}
        latest["numbers"] = [known[name]["number"] for name in sorted(outline["sources"])]
        earlier = _ending_at(stop, [*own.get("earlier", ()), latest | {"until": stop}])
        if "shares" in outline:  # Version 0.2 saved each source's share of the rows behind.
            owed = _counts(context, earlier, own["given"], given)
            for each in known.values():
                each["owed"] += owed[each["number"]]
        held, sources = _counts(context, earlier, given, stop), []
        unused_numbers = itertools.count(max(each["number"] for each in known.values()) + 1)
        for name, source in zip(self.names, self.inputs):
            if each := known.pop(name, None):
                sources.append(_migrated(name, source, context, each, held[each["number"]]))
            else:
                shared = _lanes(source) < context.lane[1]
                sources.append(_NEW_SOURCE | {"number": next(unused_numbers), "shared": shared})
        for name, each in known.items():
            if held[each["number"]]:
                raise changes.SourceNeeded(name)
        new: State = {key: [each[entry] for each in sources] for key, entry in _LISTS.items()}
        new |= {"given": given, "least": given + 1, "left out": known}
        new["earlier"] = [each for each in earlier if each["until"] > given]
        # A lane that has not begun must number the sources as the others do.
        is_in_lanes = context.lane[1] > 1 and "shares" in outline
        return PartState(at.offset, own=new) if at.own or stop or is_in_lanes else at


def _lanes(source: Node) -> int:
    return source.producer.most_lanes if isinstance(source, StreamNode) else 1


def _known_sources(own: State, outline: State, lanes: int) -> dict[str, Any]:
    """By name, the outline and the entries of each source that the mix has had."""
    known = {name: _NEW_SOURCE | each for name, each in own.get("left out", {}).items()}
    for place, (name, each) in enumerate(sorted(outline["sources"].items())):
        entries = _NEW_SOURCE | {"number": place, "shared": each.get("lanes", lanes) < lanes}
        entries |= {entry: own[key][place] for key, entry in _LISTS.items() if own.get(key)}
        entries["owed"] += each.get("skip", 0)
        known[name] = {key: each[key] for key in each.keys() - {"place", "skip"}} | entries
    return known


def _ending_at(stop: int, schedules: Sequence[State]) -> list[State]:
    """Those of the schedules that decide the rows before `stop`."""
    count = sum(each["until"] < stop for each in schedules)
    return [*schedules[:count], schedules[count] | {"until": stop}]


def _migrated(name: str, source: Node, context: Context, known: State, held: int) -> State:
    """A source's entries, such that the rows which are owed or held stay the same."""
    own = _of_source(context, known["number"], known["cycle"], known["shared"])
    rows = known["owed"] + held
    read = rows * context.lane[1] if known["shared"] else rows

    def moved(state: State) -> State:
        until = changes.records_until(source, state, read)
        return changes.migrate(source, own, state, known, until, repr(name))

    starts: _Pins = [*known["pins"], [rows, START]] if rows else []
    pins = [[min(count, rows), moved(start)] for count, start in starts]
    pins = [[count, start] for count, start in pins if start != START]
    return known | {"at": moved(known["at"] or START), "pins": pins}


def _of_source(context: Context, number: int, cycle: int, is_shared: bool) -> Context:
    # Every pass of the mix starts its sources again, so their cycles are numbered apart.
    seed, cycle = derive(context.seed, "source", number), context.cycle * 2**20 + cycle
    return context._replace(seed=seed, cycle=cycle, lane=(0, 1) if is_shared else context.lane)


@functools.lru_cache(maxsize=16)
def _schedule(size: int, *shares: str) -> Schedule:
    return Schedule(list(map(Fraction, shares)), size)


def _planned(context: Context, schedule: State, given: int, most: int) -> Ids:
    """The places of the sources of up to `most` coming rows. A lane takes its own positions."""
    (lane, lanes), size = context.lane, schedule["size"]
    own = range(lane % size, size, lanes)
    epoch, done = divmod(given, len(own))
    own = own[done : done + most]
    positions = np.arange(own.start, own.stop, own.step, dtype=np.int64)
    seed = derive(context.seed, "pass", context.cycle)
    return _schedule(size, *schedule["shares"]).sources(seed, epoch, positions)


def _counts(context: Context, schedules: Sequence[State], given: int, stop: int) -> Counter[int]:
    """By its number, how many of the rows from `given` to `stop` each source gives."""
    counts = Counter[int]()
    for schedule in schedules:
        while (left := min(stop, schedule["until"]) - given) > 0:
            planned = _planned(context, schedule, given, left)
            counts.update(dict(zip(schedule["numbers"], np.bincount(planned).tolist())))
            given += len(planned)
    return counts


class _Mixer(BlockIterator[Records]):
    """One pass. A block ends where a source runs out, or has no more rows ready."""

    inputs: list[BlockIterator[Rows]]

    def __init__(self, mix: Mix, context: Context, state: State | None) -> None:
        super().__init__(state)
        own, count = state or mix.start(context.lane[1]), len(mix.inputs)
        self._mix, self._context, self._most = mix, context, _LEAST_PLANNED
        self._given, self._cycles = own["given"], list(own["cycles"])
        self._numbers, self._debts = own.get("numbers", range(count)), own.get("owed", ())
        self._shared, self._earlier = own.get("shared", [False] * count), own.get("earlier", [])
        self._pins: list[_Pins] = list(own.get("pins", [[]] * count))
        # A state from within an epoch promises another row, even if only dropped sources had any.
        self._least = own.get("least", 0)
        self._kept = {key: own[key] for key in ("numbers", "shared", "left out") if key in own}
        self._has_rows = [_has_begun(at) for at in own["sources"]]
        """Whether each source has given a row in its current cycle."""
        self.inputs = [self._open(place, at) for place, at in enumerate(own["sources"])]

    def _open(self, place: int, at: State | None) -> BlockIterator[Rows]:
        rows = self._mix.open_input(place, self._context_of(place), None if at == START else at)
        if not self._shared[place]:
            return rows
        lane, lanes = self._context.lane
        gap = lanes - 1 if _has_begun(at) else (lane + self._cycles[place]) % lanes
        return _EveryNth(rows, at, lanes, gap)

    def _context_of(self, place: int) -> Context:
        number, cycle = self._numbers[place], self._cycles[place]
        return _of_source(self._context, number, cycle, self._shared[place])

    def _restart(self, place: int) -> None:
        source, name = self.inputs[place], self._mix.names[place]
        if not (self._has_rows[place] or (isinstance(source, _EveryNth) and source.has_rows)):
            lane, lanes = self._context.lane
            when = "this time" if self._cycles[place] else "to mix"
            whose = f" from the parts of lane {lane} of {lanes}" if lanes > 1 else ""
            raise ValueError(f"{name!r} gave no rows {when}{whose}")
        self._cycles[place] += 1
        self._has_rows[place] = False
        self.inputs[place] = self._open(place, next((at for _, at in self._pins[place]), None))

    def _take(self, place: int, rows: int) -> Block[Rows]:
        self._has_rows[place], self._pins[place] = True, _pins_after(self._pins[place], rows)
        return self.inputs[place].take(rows)

    def _pay(self) -> None:
        """Passes over the rows that were delivered after the sources' positions were taken."""
        for place, count in enumerate(self._debts):
            while count:
                if ready := min(count, self.inputs[place].ready(count)):
                    count -= self._take(place, ready).size
                else:
                    self.inputs[place].stalled()
                    self._restart(place)
        self._debts = ()

    def _plan(self, rows: int) -> Ids:
        """The places of the sources of up to so many coming rows."""
        rows = 1 if self._context.in_order else min(rows, self._most)
        if not self._earlier:
            return _planned(self._context, self._mix.schedule, self._given, rows)
        schedule = self._earlier[0]
        places = {number: place for place, number in enumerate(self._numbers)}
        renumbered = np.array([places.get(number, -1) for number in schedule["numbers"]])
        rows = min(rows, schedule["until"] - self._given)
        return renumbered[_planned(self._context, schedule, self._given, rows)]

    def _have_all_run_out(self) -> bool:
        """Whether the sources end the pass, under the schedule that now holds."""
        if not self._earlier:
            return not self._mix.epoch_size and all(self._cycles)
        cycles = {each["number"]: each["cycle"] for each in self._kept["left out"].values()}
        cycles |= zip(self._numbers, self._cycles)
        schedule = self._earlier[0]
        return schedule["size"] == UNCOUNTED_ROUND and all(map(cycles.get, schedule["numbers"]))

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        self._pay()
        planned = self._plan(rows)
        slots = _slots(planned)
        while True:
            if self._have_all_run_out():
                if self._earlier or self._given >= self._least:
                    self.close()
                    return None
                planned = planned[: self._least - self._given]
            size = len(planned)
            for place, own in slots.items():
                count = int(own.searchsorted(size))
                if (ready := self.inputs[place].ready(count, wait)) < count:
                    size = own.item(ready)
            if size:
                self._most = max(4 * size, _LEAST_PLANNED) if size < len(planned) else _MOST_PLANNED
                return self._block(slots, size)
            if (stalled := self.inputs[int(planned[0])].stalled()) is not None:
                return stalled
            self._restart(planned.item(0))

    def _block(self, slots: Mapping[int, Ids], size: int) -> Block[Records]:
        state: State = {"given": self._given, "cycles": list(self._cycles)} | self._kept
        history = list(self._pins), self._earlier
        before, afters, parts = [each.state for each in self.inputs], {}, []
        refs = np.empty(size, np.int64)
        for place, count in _counts_before(slots, size).items():
            rows, _, afters[place] = self._take(place, count)
            parts.append(self._mix.records_of(place, self._context, rows))
            refs[slots[place][:count]] = parts[-1].refs
        self._given += size
        self._earlier = [each for each in self._earlier if each["until"] > self._given]
        after = functools.partial(_after, state, *history, slots, before, afters)
        return Block(Records.among(parts, refs), size, after)


def _pins_after(pins: _Pins, rows: int) -> _Pins:
    return [[count - rows, start] for count, start in pins if count > rows]


def _has_begun(at: State | None) -> bool:
    return bool(at and (at["index"] or rows_behind(at)))


def _slots(planned: Ids) -> dict[int, Ids]:
    """By a source's place, which of the planned rows are its own."""
    most = int(planned.max())
    # Of many sources, a short run of rows has only a few.
    places = range(most + 1) if most < _FEW_SOURCES else np.unique(planned).tolist()
    return {place: own for place in places if len(own := (planned == place).nonzero()[0])}


def _counts_before(slots: Mapping[int, Ids], rows: int) -> dict[int, int]:
    return {place: int(own.searchsorted(rows)) for place, own in slots.items() if own[0] < rows}


def _after(
    state: State,
    pins: Sequence[_Pins],
    earlier: Sequence[State],
    slots: Mapping[int, Ids],
    before: Sequence[Callable[[], Any]],
    afters: Mapping[int, Callable[[int], State]],
    rows: int,
) -> State:
    """The first three arguments are as they were before the block."""
    counts = _counts_before(slots, rows) if rows else dict.fromkeys(_counts_before(slots, 1), 0)
    sources = [afters[n](counts[n]) if n in counts else each() for n, each in enumerate(before)]
    state = state | {"given": state["given"] + rows, "sources": sources}
    if earlier := [each for each in earlier if each["until"] > state["given"]]:
        state["earlier"] = earlier
    if any(pins := [_pins_after(each, counts.get(n, 0)) for n, each in enumerate(pins)]):
        state["pins"] = pins
    return state


class _EveryNth(BlockIterator[Rows]):
    """A lane's share of a source that has too few parts to divide, so that each reads it all."""

    def __init__(self, rows: BlockIterator[Rows], state: State | None, step: int, gap: int) -> None:
        """`gap` is how many rows come before the first of the lane's own."""
        super().__init__(state)
        self.inputs, self._rows, self._step, self._gap = [rows], rows, step, gap
        self.has_rows = False
        """Whether the source has any, be they all other lanes'."""

    def _more(self, rows: int, wait: bool) -> Block[Rows] | None:
        gap, step = self._gap, self._step
        ready = self._rows.ready(gap + 1 + (rows - 1) * step, wait)
        self.has_rows |= ready > 0
        if not (size := min(rows, len(range(gap, ready, step)))):
            return self._rows.stalled()
        data, _, after = self._rows.take(gap + 1 + (size - 1) * step)
        self._gap = step - 1
        own = data.pick(slice(gap, None, step))
        return Block(own, size, lambda count: after(count and gap + 1 + (count - 1) * step))
