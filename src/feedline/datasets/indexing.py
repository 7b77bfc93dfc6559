"""Datasets made of others by arithmetic on ids."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, Record, interleave, offsets_of
from feedline.batch.structure import Layout
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.source import Earlier, Source
from feedline.datasets.stored import only_field
from feedline.plan.blocks import SCATTERED_READS, Blocks, BlockShuffle
from feedline.plan.randomness import derive, digest
from feedline.plan.stratified import stratified
from feedline.plan.task import Rows, runs_of


class _Reindexed(Source):
    """Its rows are some of its parent's, under other ids."""

    keeps_samples = True

    @abc.abstractmethod
    def parent_ids(self, ids: Ids) -> Ids: ...

    def take(self, rows: Rows) -> Columns:
        return self.inputs[0].take(rows.at(self.parent_ids(rows.ids)))

    def routes(self, rows: Rows) -> Iterable[tuple[Source, Rows]]:
        return [(self.inputs[0], rows.at(self.parent_ids(rows.ids)))]


class Sliced(_Reindexed):
    """The rows of a range."""

    def __init__(self, parent: Source, kept: range) -> None:
        if blocks := parent.traits.blocks:
            edges = blocks.firsts if kept.step > 0 else blocks.firsts[::-1] - 1
            firsts = np.clip(-((kept.start - edges) // kept.step), 0, len(kept))
            blocks = blocks._replace(firsts=firsts)
        super().__init__(len(kept), parent, blocks=blocks)
        self.kept = kept

    def parent_ids(self, ids: Ids) -> Ids:
        return self.kept.start + ids * self.kept.step

    def on_earlier(self, *inputs: Earlier) -> Earlier | None:
        ((parent, same),), step = inputs, self.kept.step
        start, stop = (min(each, len(parent)) for each in (self.kept.start, self.kept.stop))
        # A cut among rows that have moved would take rows from one part of a split to another.
        moved = range(same + 1, len(parent))
        if step < 0 or (moved and (step > 1 or start in moved or stop in moved)):
            return None
        unmoved = range(start, min(stop, same), step)
        return Earlier(Sliced(parent, range(start, stop, step)), len(unmoved))

    def describe(self) -> str:
        kept = self.kept
        return f"{self.inputs[0].describe()}.select({kept.start}:{kept.stop}:{kept.step})"


class Selected(_Reindexed):
    """The rows of a list of ids."""

    def __init__(
        self, parent: Source, ids: Ids, again: Callable[[Source], Source] | None = None
    ) -> None:
        """If the ids are a filter's, `again` applies that to another dataset."""
        blocks = parent.traits.blocks
        if blocks and (ids[1:] < ids[:-1]).any():
            blocks = None
            checks.warn(f"These ids are not in rising order. {SCATTERED_READS}, or sort them")
        blocks = blocks and blocks._replace(firsts=np.searchsorted(ids, blocks.firsts))
        super().__init__(len(ids), parent, blocks=blocks)
        self.ids, self._again = ids, again

    def __getstate__(self) -> dict[str, Any]:
        """A filter's function need not be picklable, and its result is all that a cache checks."""
        return {**vars(self), "_again": None}

    def parent_ids(self, ids: Ids) -> Ids:
        return self.ids[ids]

    def on_earlier(self, *inputs: Earlier) -> Earlier | None:
        ((parent, same),) = inputs
        unmoved = int(np.logical_and.accumulate(self.ids < same).sum())
        if same == len(parent):
            return Earlier(Selected(parent, self.ids[self.ids < same]), unmoved)
        return Earlier(self._again(parent), unmoved) if self._again else None

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.select({digest(self.ids)})"


class Permuted(_Reindexed):
    """All rows, in one fixed random order."""

    def __init__(self, parent: Source, seed: int, purpose: str) -> None:
        self.seed, self.purpose, self.key = seed, purpose, derive(seed, purpose)
        self.shown = f"{purpose}({seed}, of {len(parent)})"
        self._by_blocks = None
        if blocks := parent.traits.blocks:
            self._by_blocks = BlockShuffle(blocks, self.key)
            self.shown += f" by {blocks.name}"
            # Each of these runs lies in few enough of the parent's blocks to keep them all.
            runs = -(-(len(blocks.firsts) - 1) // blocks.window)
            blocks = Blocks(_even_cuts(len(parent), runs), 1)
        super().__init__(len(parent), parent, blocks=blocks)

    def parent_ids(self, ids: Ids) -> Ids:
        if self._by_blocks:
            return self._by_blocks.ids(ids)
        return _native.permute(self.key, self._length, ids)

    def on_earlier(self, *inputs: Earlier) -> Earlier | None:
        return Earlier(Permuted(inputs[0].node, self.seed, self.purpose), 0)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.shown}"


def _even_cuts(rows: int, parts: int) -> Ids:
    return np.array([rows * part // parts for part in range(parts + 1)], np.int64)


class Routed(Source):
    """Each of its rows is a row of one of its inputs."""

    @abc.abstractmethod
    def _route(self, rows: Rows) -> tuple[Ids, Rows]:
        """Each row's input, and its place there."""

    def _asked(self, number: int, rows: Rows) -> Rows:
        """What one input is asked for, given its share of those places."""
        return rows

    def take(self, rows: Rows) -> Columns:
        return self._taken(*self._route(rows))

    def _taken(self, which: Ids, rows: Rows) -> Columns:
        groups, parts = grouped(which), self.inputs
        if len(groups) == 1:
            return parts[groups[0][0]].take(self._asked(groups[0][0], rows))
        taken = [parts[n].take(self._asked(n, rows.pick(places))) for n, places in groups]
        return interleave(taken, [places for _, places in groups], len(which))

    def shares(self, rows: Rows) -> Iterator[tuple[int, Ids, Rows]]:
        """Each input's number, the places of its rows among these, and what it is asked for."""
        which, within = self._route(rows)
        for number, places in grouped(which):
            yield number, places, self._asked(number, within.pick(places))

    def routes(self, rows: Rows) -> Iterable[tuple[Source, Rows]]:
        return ((self.inputs[number], asked) for number, _, asked in self.shares(rows))


class Concat(Routed):
    """Datasets end to end. It takes over the inputs of a nested one, so depth costs nothing."""

    keeps_samples = True

    def __init__(self, parts: Sequence[Source]) -> None:
        shown = ", ".join(f"{len(part)} x {part.describe()}" for part in parts)
        self._structure = f"concat({shown})"
        flat = [each for p in parts for each in (p.inputs if isinstance(p, Concat) else [p])]
        self._groups: list[range] = []
        """The inputs that each concat has joined, inner ones first. The description shows them."""
        first = 0
        for part in parts:
            inner = part._groups if isinstance(part, Concat) else []
            self._groups += (range(first + each.start, first + each.stop) for each in inner)
            first += len(part.inputs) if inner else 1
        self._groups.append(range(first))
        self.firsts = offsets_of(np.array([len(part) for part in flat], np.int64))
        super().__init__(length := int(self.firsts[-1]), *flat, blocks=_joined_blocks(parts))
        reaches = [share * len(part) for part in flat if (share := part.traits.reads_ahead)]
        self.traits = self.traits._replace(
            reads_ahead=min(reaches) / length if any(reaches) else None
        )

    def _route(self, rows: Rows) -> tuple[Ids, Rows]:
        which = np.searchsorted(self.firsts, rows.ids, side="right") - 1
        return which, rows.at(rows.ids - self.firsts[which])

    def on_earlier(self, *inputs: Earlier) -> Earlier:
        parts, same = {number: each.node for number, each in enumerate(inputs)}, 0
        for group in self._groups:
            parts[group.start] = Concat([parts.pop(n) for n in group if n in parts])
        for then, now in zip(inputs, self.inputs):
            same += then.same
            if not then.same == len(then.node) == len(now):
                break
        return Earlier(parts[0], same)

    def describe(self) -> str:
        return self._structure


def _joined_blocks(parts: Sequence[Source]) -> Blocks | None:
    each = [part.traits.blocks for part in parts]
    if not (known := list(filter(None, each))):
        return None
    usual = max(1, int(np.diff(known[0].firsts).max()))
    cuts = [
        blocks.firsts if blocks else _even_cuts(len(part), len(part) // usual + 1)
        for part, blocks in zip(parts, each)
    ]
    sizes = np.concatenate(list(map(np.diff, cuts)))
    return Blocks(offsets_of(sizes), min(blocks.window for blocks in known))


class Zip(Source):
    """Datasets of one length, side by side."""

    def __init__(self, parts: Sequence[Source], align: bool) -> None:
        lengths = [len(part) for part in parts]
        if len(set(lengths)) > 1:
            raise ValueError(
                f"zip needs datasets of one length, not {lengths}. "
                f"Cut the longer ones with .select(slice({min(lengths)}))"
            )
        super().__init__(lengths[0], *parts)
        self.layout, self.align = Layout(tuple, tuple(range(len(parts)))), align
        each = list(filter(None, (part.traits.blocks for part in parts)))
        self.is_misaligned = len({blocks.name for blocks in each}) > 1 and not align
        if each and align:
            self.traits = self.traits._replace(blocks=_aligned_blocks(each))

    def take(self, rows: Rows) -> Columns:
        fields = [part.take(rows._replace(seed=seed)) for part, seed in self.sides(rows.seed)]
        return Record(self.layout, fields, len(rows.ids))

    def routes(self, rows: Rows) -> Iterable[tuple[Source, Rows]]:
        return ((part, rows._replace(seed=seed)) for part, seed in self.sides(rows.seed))

    def narrowed(self, field: Any) -> Source:
        return only_field(self, self.layout, field)

    def sides(self, seed: int) -> list[tuple[Source, int]]:
        """Each side gets its own seed, so that zip(augmented, augmented) gives two views."""
        return [(part, derive(seed, "zip", side)) for side, part in enumerate(self.inputs)]

    def on_earlier(self, *inputs: Earlier) -> Earlier | None:
        parts, same = zip(*inputs)
        return (
            Earlier(Zip(parts, self.align), min(same)) if len(set(map(len, parts))) == 1 else None
        )

    def describe(self) -> str:
        return f"zip({', '.join(part.describe() for part in self.inputs)})"


def _aligned_blocks(each: Sequence[Blocks]) -> Blocks:
    """The largest blocks, and only as many at a time as all of the parts have room for."""
    firsts = min((blocks.firsts for blocks in each), key=len)

    def room(blocks: Blocks) -> int:
        """A block that an edge cuts is decoded with both of its neighbours."""
        touched = len(np.union1d(blocks.firsts, firsts)) - 1
        return blocks.window * (len(firsts) - 1) // touched

    return Blocks(firsts, max(1, min(map(room, each))))


def grouped(which: Ids) -> list[tuple[int, Ids]]:
    """Each value, with the places that hold it."""
    by_value = which.argsort(kind="stable")
    return [(value, by_value[run]) for value, run in runs_of(which[by_value])]


def column_names(wanted: Any) -> list[str]:
    """The names, if columns were asked for where rows are picked."""
    names = wanted if isinstance(wanted, list | tuple) else [wanted]
    return list(names) if all(isinstance(name, str) for name in names) else []


def refuse_column_names(wanted: Any, operation: str) -> None:
    if names := column_names(wanted):
        raise TypeError(
            f"{operation} picks rows, not columns. For all of a column's values, use "
            f"ds.column({names[0]!r}). To keep only some columns, use "
            f"fl.read(path, columns={names}) or a map"
        )


def select(parent: Source, wanted: Any) -> Source:
    length = len(parent)
    if isinstance(wanted, slice):
        return Sliced(parent, range(length)[wanted])
    if isinstance(wanted, range) and wanted and min(wanted[0], wanted[-1]) >= 0:
        _require_in_range((wanted[0], wanted[-1]), length)
        return Sliced(parent, wanted)
    ids = np.asarray(wanted)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iub"):
        refuse_column_names(wanted, "select")
        raise TypeError(
            f"select takes a slice, integer ids or a boolean mask, not {checks.brief(wanted)}"
        )
    if ids.dtype.kind == "b":
        if len(ids) != length:
            raise ValueError(f"the mask has {len(ids)} entries, but the dataset has {length} rows")
        ids = np.flatnonzero(ids)
    if ids.size:
        _require_in_range((int(ids.min()), int(ids.max())), length)
    ids = ids.astype(np.int64)
    ids[ids < 0] += length
    return Selected(parent, ids)


def _require_in_range(ids: Sequence[int], length: int) -> None:
    for index in ids:
        if not -length <= index < length:
            raise IndexError(f"cannot select id {index} from {length} rows")


def random_split(
    parent: Source, fractions: Any, seed: int, labels: Callable[[], Any] | None = None
) -> list[Source]:
    length = len(parent)
    if parent.traits.moves_rows:
        raise ValueError(
            "a mix has other rows at each place in every epoch, so its parts would overlap. "
            "Split each dataset, and mix the parts"
        )
    shares = np.asarray(fractions)
    if shares.ndim != 1 or not shares.size or shares.dtype.kind not in "iuf":
        raise TypeError(f"fractions must be a list like [0.9, 0.1], not {checks.brief(fractions)}")
    are_counts = shares.dtype.kind != "f" and shares.sum() == length
    if (shares < 0).any() or not (are_counts or abs(shares.sum() - 1) < 1e-6):
        raise ValueError(
            f"fractions must be from 0 up and sum to 1, or be counts that sum to {length}; "
            f"got {shares.tolist()}"
        )
    if are_counts:
        counts = shares.astype(np.int64)
    else:
        exact = shares.astype(np.float64) / shares.sum(dtype=np.float64) * length
        counts = np.floor(exact).astype(np.int64)
        # The rows left over go to the parts that rounding cost the most.
        counts[np.argsort(counts - exact, kind="stable")[: length - counts.sum()]] += 1
    if labels:
        members = stratified(labels(), counts, derive(seed, "random_split"))
        return [Selected(parent, np.sort(ids) if parent.traits.blocks else ids) for ids in members]
    spans = list(itertools.pairwise(offsets_of(counts).tolist()))
    if parent.traits.blocks:  # The same members, but left in the files' order to keep blocks whole.
        ids = _native.permute(
            derive(seed, "random_split"), length, np.arange(length, dtype=np.int64)
        )
        return [Selected(parent, np.sort(ids[a:b])) for a, b in spans]
    shuffled = Permuted(parent, seed, "random_split")
    return [Sliced(shuffled, range(a, b)) for a, b in spans]
