"""Documents packed into rows of one length."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.casting import cast
from feedline.batch.columns import Columns, DeferredColumn, Record, Slices, offsets_of
from feedline.batch.structure import Layout
from feedline.common import checks
from feedline.common.mapped_files import require_unchanged
from feedline.common.tensors import Array, Ids
from feedline.datasets.documents import are_stored_tokens, column_of, flat_tokens
from feedline.datasets.scan import scan
from feedline.datasets.source import Source
from feedline.plan.blocks import SCATTERED_READS, Blocks
from feedline.plan.randomness import digest
from feedline.plan.task import Rows

_LAYOUT = Layout(dict, ("tokens", "segment_ids", "position_ids"))
_INT32 = np.dtype(np.int32)
_LONGEST_ROW = 2**24


class Packing(NamedTuple):
    """The options of `pack`."""

    length: int
    field: Any
    strategy: str
    eos: int | None
    pad_value: Any

    @classmethod
    def checked(cls, length: Any, field: Any, strategy: str, eos: Any, pad_value: Any) -> "Packing":
        if (length := checks.whole("length", length, 1)) > _LONGEST_ROW:
            raise ValueError(f"length={length} is over the limit of {_LONGEST_ROW}")
        if np.ndim(pad_value) or np.asarray(pad_value).dtype.kind not in "iuf":
            raise TypeError(f"pad_value must be a number, not {checks.brief(pad_value)}")
        eos = None if eos is None else checks.whole("eos", eos, None)
        return cls(
            length, field, checks.one_of("strategy", strategy, ("concat", "fit")), eos, pad_value
        )

    def describe(self) -> str:
        field = "" if self.field is None else f", {self.field!r}"
        return f"pack({self.length}{field}, {self.strategy}{', eos' * (self.eos is not None)})"

    def sizes(self, lengths: Ids, name_row: Callable[[int], str]) -> Ids:
        """How many tokens each document takes up in a row."""
        sizes = lengths + (self.eos is not None)
        if self.strategy == "fit" and (too_long := np.flatnonzero(sizes > self.length)).size:
            row = int(too_long[0])
            raise ValueError(
                f"{name_row(row)} has {sizes[row]} tokens{' with eos' * (self.eos is not None)}, "
                f"too many for a row of {self.length}. Use strategy='concat', raise the length, "
                "or split or filter the long documents first"
            )
        return sizes

    def specials(self, dtype: np.dtype[Any]) -> tuple[bytes, bytes]:
        """The bytes of `eos` and of `pad_value`."""

        def element(name: str, value: Any) -> bytes:
            return cast(
                np.asarray(value), dtype, name, advice="Give the tokens a wider dtype"
            ).tobytes()

        return b"" if self.eos is None else element("eos", self.eos), element(
            "pad_value", self.pad_value
        )


class Arrangement(NamedTuple):
    """Documents end to end, and the stretch of them that each row shows."""

    offsets: Ids
    spans: Ids
    """For each row, its first document, its start and its stop."""
    order: Ids | None = None
    """Which document lies at each place, unless they are in their own order."""

    @classmethod
    def of(cls, sizes: Ids, packing: Packing, skip: int = 0) -> "Arrangement":
        if packing.strategy == "fit":
            order, firsts = _native.best_fit(sizes, packing.length)
            offsets = offsets_of(sizes[order])
            edges = offsets[firsts]
            return cls(offsets, np.stack([firsts[:-1], edges[:-1], edges[1:]], axis=1), order)
        offsets = offsets_of(sizes)
        starts = np.arange(skip, offsets[-1], packing.length)
        firsts = np.searchsorted(offsets, starts, side="right") - 1
        stops = np.minimum(starts + packing.length, offsets[-1])
        return cls(offsets, np.stack([firsts, starts, stops], axis=1))

    def in_order(self, values: Ids) -> Ids:
        return values if self.order is None else values[self.order]

    def part(self, rows: Ids) -> "Arrangement":
        """An arrangement of only the documents that these rows need."""
        firsts, starts, stops = self.spans[rows].T
        counts = np.searchsorted(self.offsets, stops) - firsts
        cuts = offsets_of(counts)[:-1]
        places = np.arange(counts.sum()) + (firsts - cuts).repeat(counts)
        offsets = offsets_of(self.offsets[places + 1] - self.offsets[places])
        shifts = offsets[cuts] - self.offsets[firsts]
        spans = np.stack([cuts, starts + shifts, stops + shifts], axis=1)
        return Arrangement(offsets, spans, places if self.order is None else self.order[places])


def packed_rows(
    offsets: Ids, spans: Ids, values: Array, starts: Ids, length: int, specials: tuple[bytes, bytes]
) -> Record:
    def tokens(out: Array, slots: Ids) -> None:
        _native.pack_tokens(out, slots, spans, offsets, values, starts, *specials)

    def segments(out: Array, slots: Ids) -> None:
        _native.pack_numbers(out, slots, spans, offsets, False)

    def positions(out: Array, slots: Ids) -> None:
        _native.pack_numbers(out, slots, spans, offsets, True)

    shape = len(spans), length
    numbers = DeferredColumn(shape, _INT32, segments), DeferredColumn(shape, _INT32, positions)
    return Record(_LAYOUT, [DeferredColumn(shape, values.dtype, tokens), *numbers], len(spans))


def _shown_parts(offsets: Ids, spans: Ids, column: Slices, extra: int) -> tuple[Ids, Ids, Slices]:
    """Copies only what the rows show of each document, which may be a whole file.

    The rows must share no document, as after `Arrangement.part`. `extra` is 1 with an `eos`.
    """
    firsts, starts, stops = spans.T
    counts = np.diff(firsts, append=len(column))
    skipped = np.maximum(starts.repeat(counts) - offsets[:-1], 0)
    lengths = np.minimum(stops.repeat(counts), offsets[1:] - extra) - offsets[:-1] - skipped
    shown = Slices(column.arrays, column.starts + skipped, lengths, column.form, column.which)
    offsets = offsets_of(lengths + extra)
    spans = np.stack([firsts, offsets[firsts], offsets[firsts] + stops - starts], axis=1)
    return offsets, spans, Slices((shown.joined(),), offsets_of(lengths)[:-1], lengths)


def _measure(
    parent: Source, packing: Packing, rows: Rows, columns: Columns
) -> tuple[Array | None, Ids, Ids, set[np.dtype[Any]]]:
    """The array that the documents are stored in, if any, and their starts, sizes and dtype."""
    name_row, column = functools.partial(parent.name_row, rows), column_of(columns, packing.field)
    if are_stored_tokens(column) and len(column.arrays) > 1 and column.lengths is not None:
        dtypes = {column.arrays[0].dtype} if column.lengths.any() else set()
        return None, column.starts, packing.sizes(column.lengths, name_row), dtypes
    values, starts, lengths = flat_tokens(column, name_row)
    stored = values if isinstance(column, Slices) and values is column.arrays[0] else None
    return (
        stored,
        starts,
        packing.sizes(lengths, name_row),
        {values.dtype} if values.size else set(),
    )


class Packed(Source):
    """A packed dataset. It keeps a few integers for each document, and no tokens."""

    def __init__(self, parent: Source, packing: Packing, workers: Any) -> None:
        nothing = np.empty(0, np.int64)
        sizes, all_starts, dtypes = [nothing], [nothing], set()
        stored: Array | None = None
        measure = functools.partial(_measure, parent, packing)
        for array, starts, lengths, dtype in scan(
            parent, "pack", measure, workers, is_located=True
        ):
            stored = array if array is stored or len(sizes) == 1 else None
            sizes.append(lengths)
            all_starts.append(starts)
            dtypes |= dtype
        self._packing, self._dtype = packing, np.result_type(*dtypes or [np.int64])
        self._specials = packing.specials(self._dtype)
        self._arranged = Arrangement.of(np.concatenate(sizes), packing)
        self._checksum = digest(self._arranged.offsets)
        # Tokens that all lie in one array are read from there, without asking the parent again.
        self._stored = None
        if stored is not None and stored.dtype == self._dtype:
            self._stored = stored, self._arranged.in_order(np.concatenate(all_starts))
        if (blocks := parent.traits.blocks) and packing.strategy == "fit":
            blocks = None
            checks.warn(f"strategy='fit' joins documents from anywhere. {SCATTERED_READS}")
        elif blocks:  # A row may run on into the next block, so half as many are mixed.
            firsts = -(-self._arranged.offsets[blocks.firsts] // packing.length)
            blocks = Blocks(firsts, max(1, blocks.window // 2))
        super().__init__(len(self._arranged.spans), parent, blocks=blocks)

    def take(self, rows: Rows) -> Record:
        parent, packing, arranged = self.inputs[0], self._packing, self._arranged
        if self._stored:
            require_unchanged(self._stored[:1])
            spans = arranged.spans.take(rows.ids, axis=0)
            return packed_rows(
                arranged.offsets, spans, *self._stored, packing.length, self._specials
            )
        offsets, spans, needed = arranged.part(rows.ids)
        assert needed is not None
        documents = Rows.by_hand(needed)
        name_row = functools.partial(parent.name_row, documents)
        column, extra = column_of(parent.take(documents), packing.field), packing.eos is not None
        if are_stored_tokens(column) and np.all(column.lengths == np.diff(offsets) - extra):
            offsets, spans, column = _shown_parts(offsets, spans, column, extra)
        values, starts, lengths = flat_tokens(column, name_row)
        before = np.diff(offsets) - extra
        for row in np.flatnonzero(lengths != before)[:1].tolist():
            raise RuntimeError(
                f"{name_row(row)} had {before[row]} tokens when it was packed, and now has "
                f"{lengths[row]}. It must be the same every time; cache() makes it so"
            )
        values = cast(values, self._dtype, "the tokens")
        return packed_rows(offsets, spans, values, starts, packing.length, self._specials)

    def routes(self, rows: Rows) -> list[tuple[Source, Rows]]:
        """Only the document that each row begins with."""
        places, order = self._arranged.spans[rows.ids, 0], self._arranged.order
        return [(self.inputs[0], Rows.by_hand(places if order is None else order[places]))]

    def locate(self, row: Rows) -> str:
        ((parent, documents),) = self.routes(row)
        return f"which begins with {parent.name_row(documents, 0)}"

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self._packing.describe()} {self._checksum}"
