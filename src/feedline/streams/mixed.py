"""Streams mixed in fixed proportions."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from feedline.plan.stream_position import START, State
from feedline.plan.task import Rows
from feedline.streams import changes
from feedline.streams.blocks import Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.joined import Join
from feedline.streams.node import PartState, StreamNode

UNCOUNTED_ROUND = 720_720 * 1000
"""The length of the schedule where there is no epoch size. The usual weights divide it."""

_LEAST_PLANNED = 256
# The lists in a state, with an entry for each source, and what such an entry is called by itself.
_LISTS = {
    "numbers": "number",
    "cycles": "cycle",
    "sources": "at",
    "owed": "owed",
    "shared": "shared",
}


class Mix(Join):
    """A source that runs out starts again. Without an epoch size, a pass ends once all have.

    Its state has the rows "given", and these lists with an entry for each source: its "cycles", its
    position under "sources", and whether all lanes have "shared" it. After a change it also keeps
    the "numbers" that key their seeds, the rows "owed" after each position, the sources that are
    "left out", and the "earlier" mix for as long as that decides the rows.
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

    def start(self, lanes: int) -> State:
        count, shared = len(self.inputs), [_lanes(each) < lanes for each in self.inputs]
        state = {"given": 0, "cycles": [0] * count, "sources": [None] * count}
        return state | {"shared": shared} if any(shared) else state

    def outline(self) -> dict[str, Any]:
        return {
            "sources": dict(zip(self.names, map(changes.outline, self.inputs))),
            **self.schedule,
        }

    def migrate(self, context: Context, at: PartState, outline: State, until: float) -> PartState:
        if "sources" not in outline:
            raise other_change("the stream is no longer a mix")
        if until == math.inf:
            raise other_change(
                "the mix cannot change under rows that are made of its packed rows, or shuffled in "
                "a window. Pack each source, and mix them last"
            )
        own = at.own or {"given": 0}
        given, known = own["given"] + at.behind, _known_sources(own, outline)
        numbers = [known[name]["number"] for name in sorted(outline["sources"])]
        earlier = own.get("earlier")
        if not (earlier and own["given"] < earlier["until"]):
            earlier = {key: outline.get(key) for key in self.schedule} | {"numbers": numbers}
        earlier |= {"until": (until := max(int(until), given))}
        if "shares" in outline:  # Version 0.2 saved each source's share of the rows behind.
            owed = _counts(context, earlier, own["given"], given)
            for each in known.values():
                each["owed"] += owed.get(each["number"], 0)
        held, sources = _counts(context, earlier, given, until), []
        unused = max(each["number"] for each in known.values()) + 1
        for name, source in zip(self.names, self.inputs):
            if (each := known.pop(name, None)) is None:
                shared = _lanes(source) < context.lane[1]
                each = {"number": unused, "cycle": 0, "at": None, "owed": 0, "shared": shared}
                unused += 1
            else:
                each |= _migrated(name, source, context, each, held.pop(each["number"], 0))
            sources.append(each)
        for name in (name for name, each in known.items() if each["number"] in held):
            raise changes.SourceNeeded(name)
        new = {key: [each.get(name, False) for each in sources] for key, name in _LISTS.items()}
        earlier["starts"] = [each.get("start") for each in sources]
        more = {
            "given": given,
            "least": max(given + 1, until),
            "left out": known,
            "earlier": earlier,
        }
        return PartState(at.offset, own=new | more) if at.own or until else at


def _lanes(source: Node) -> int:
    return source.producer.most_lanes if isinstance(source, StreamNode) else 1


def _known_sources(own: State, outline: State) -> dict[str, Any]:
    """By name, the outline and the entries of each source that the mix has had."""
    known = {name: dict(each) for name, each in own.get("left out", {}).items()}
    for place, (name, each) in enumerate(sorted(outline["sources"].items())):
        entries = {"number": place, "cycle": 0, "at": None, "owed": 0}
        entries |= {entry: own[key][place] for key, entry in _LISTS.items() if own.get(key)}
        entries["owed"] += each.get("skip", 0)
        known[name] = {key: each[key] for key in each.keys() - {"place", "skip"}} | entries
    return known


def _migrated(name: str, source: Node, context: Context, known: State, held: int) -> State:
    """The source's position, and the one from which it starts again while rows are held or owed."""
    own = _of_source(context, known["number"], known["cycle"], known.get("shared", False))
    until = math.inf if held or known["owed"] else 0
    migrate = functools.partial(changes.migrate, source, own, saved=known, name=repr(name))
    start = migrate(state=START, until=until)
    return {
        "at": migrate(state=known["at"] or START, until=until),
        "start": start if until else None,
    }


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
    return _schedule(size, *schedule["shares"]).places(seed, epoch, positions)[0]


def _counts(context: Context, schedule: State, given: int, stop: int) -> dict[int, int]:
    """By its number, how many of the rows from `given` to `stop` each source gives."""
    counts = np.zeros(len(schedule["numbers"]), np.int64)
    while given < stop:
        planned = _planned(context, schedule, given, stop - given)
        counts, given = counts + np.bincount(planned, minlength=len(counts)), given + len(planned)
    return {number: count for number, count in zip(schedule["numbers"], counts.tolist()) if count}


class _Mixer(BlockIterator[Records]):
    """One pass. A block ends where a source runs out, or has no more rows ready."""

    inputs: list[BlockIterator[Rows]]

    def __init__(self, mix: Mix, context: Context, state: State | None) -> None:
        super().__init__(state)
        own, count = state or mix.start(context.lane[1]), len(mix.inputs)
        self._mix, self._context, self._most = mix, context, _LEAST_PLANNED
        self._given, self._cycles = own["given"], list(own["cycles"])
        self._numbers, self._debts = own.get("numbers", range(count)), list(own.get("owed", ()))
        self._shared, self._earlier = own.get("shared", [False] * count), own.get("earlier")
        # A state from within an epoch promises another row, even if only dropped sources had any.
        self._least = own.get("least", 0)
        self._kept = {key: own[key] for key in ("numbers", "shared", "left out") if key in own}
        self._has_rows = [_has_begun(at) for at in own["sources"]]
        """Whether each source has given a row in its current cycle."""
        self.inputs = [self._open(place, at) for place, at in enumerate(own["sources"])]

    def _open(self, place: int, at: State | None) -> BlockIterator[Rows]:
        cycle, is_shared, (lane, lanes) = (
            self._cycles[place],
            self._shared[place],
            self._context.lane,
        )
        context = _of_source(self._context, self._numbers[place], cycle, is_shared)
        rows = self._mix.open_input(place, context, None if at == START else at)
        if not is_shared:
            return rows
        return _EveryNth(rows, at, lanes, lanes - 1 if _has_begun(at) else (lane + cycle) % lanes)

    def _restart(self, place: int, is_pinned: bool) -> None:
        source = self.inputs[place]
        if not (self._has_rows[place] or (isinstance(source, _EveryNth) and source.has_rows)):
            (lane, lanes), when = (
                self._context.lane,
                "this time" if self._cycles[place] else "to mix",
            )
            whose = f" from the parts of lane {lane} of {lanes}" * (lanes > 1)
            raise ValueError(f"{self._mix.names[place]!r} gave no rows {when}{whose}")
        self._cycles[place] += 1
        at = self._earlier["starts"][place] if is_pinned and self._earlier else None
        self.inputs[place], self._has_rows[place] = self._open(place, at), False

    def _pay(self) -> None:
        """Passes over the rows that were delivered after the sources' positions were taken."""
        for place, count in enumerate(self._debts):
            while count:
                if block := self.inputs[place].next(count):
                    count, self._has_rows[place] = count - block.size, True
                else:
                    self._restart(place, True)
        self._debts = []

    def _plan(self, rows: int) -> Ids:
        rows, earlier = 1 if self._context.in_order else min(rows, self._most), self._earlier
        if not (earlier and self._given < earlier["until"]):
            return _planned(self._context, self._mix.schedule, self._given, rows)
        rows = min(rows, earlier["until"] - self._given)
        places = dict(zip(self._numbers, range(len(self.inputs))))
        renumbered = np.array([places.get(number, -1) for number in earlier["numbers"]])
        return renumbered[_planned(self._context, earlier, self._given, rows)]

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        self._pay()
        is_pinned = bool(self._earlier and self._given < self._earlier["until"])
        planned = self._plan(rows)
        while self._mix.epoch_size or self._given < self._least or not all(self._cycles):
            is_ending = not self._mix.epoch_size and all(self._cycles)
            size = min(len(planned), self._least - self._given) if is_ending else len(planned)
            for place, count in _counted(planned):
                if (ready := self.inputs[place].ready(count, wait)) < count:
                    size = min(size, (planned == place).nonzero()[0].item(ready))
            if size:
                self._most = max(4 * size, _LEAST_PLANNED) if size < len(planned) else 2**20
                return self._block(planned[:size], is_pinned)
            if (stalled := self.inputs[int(planned[0])].stalled()) is not None:
                return stalled
            self._restart(planned.item(0), is_pinned)
        self.close()
        return None

    def _block(self, planned: Ids, is_pinned: bool) -> Block[Records]:
        before, afters, parts = [each.state for each in self.inputs], {}, []
        refs = np.empty_like(planned)
        for place, count in _counted(planned):
            rows, _, afters[place] = self.inputs[place].take(count)
            parts.append(self._mix.records_of(place, self._context, rows))
            refs[planned == place], self._has_rows[place] = parts[-1].refs, True
        state: State = {"given": self._given, "cycles": list(self._cycles)} | self._kept
        state |= {"earlier": self._earlier, "least": self._least} if is_pinned else {}
        self._given += len(planned)
        after = functools.partial(_after, state, planned, before, afters)
        return Block(Records.among(parts, refs), len(planned), after)


def _has_begun(at: State | None) -> bool:
    return bool(at and (at["index"] or at["skip"] or at.get("done")))


def _counted(planned: Ids) -> Iterator[tuple[int, int]]:
    counts = np.bincount(planned)
    places = counts.nonzero()[0]
    return zip(places.tolist(), counts[places].tolist())


def _after(
    state: State,
    planned: Ids,
    before: Sequence[Callable[[], Any]],
    afters: Mapping[int, Callable[[int], State]],
    rows: int,
) -> State:
    counts = dict(_counted(planned[:rows])) if rows else {planned.item(0): 0}
    sources = [afters[n](counts[n]) if n in counts else each() for n, each in enumerate(before)]
    return state | {"given": state["given"] + rows, "sources": sources}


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
