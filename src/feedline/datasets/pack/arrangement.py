"""Which stretch of which documents each packed row shows, and the writing of those rows."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.causal_lm import ROW_FIELDS
from feedline.batch.columns import Columns, DeferredColumn, Record, offsets_of
from feedline.batch.structure import Layout
from feedline.common.tensors import Array, Ids
from feedline.datasets.pack.options import Output, Packing

_INT32 = np.dtype(np.int32)


class Arrangement(NamedTuple):
    """Documents end to end on a line, and the stretch of it that each row shows.

    A document that is too long lies there whole, and its row stops short of its end. If it is
    split, it lies there once more for each further row, without the tokens of the earlier ones.
    """

    offsets: Ids
    spans: Ids
    """For each row, its first place, its start and its stop."""
    order: Ids | None = None
    """Which document lies at each place, unless they are in their own order."""
    skips: Ids | None = None
    """How many of that document's first tokens are left out there, if any are."""

    @classmethod
    def of(cls, sizes: Ids, packing: Packing, skip: int = 0) -> "Arrangement":
        if packing.strategy == "fit":
            return cls._fitted(sizes, packing)
        offsets = offsets_of(sizes)
        starts = np.arange(skip, offsets[-1], packing.length)
        firsts = np.searchsorted(offsets, starts, side="right") - 1
        stops = np.minimum(starts + packing.length, offsets[-1])
        return cls(offsets, np.stack([firsts, starts, stops], axis=1))

    @classmethod
    def _fitted(cls, sizes: Ids, packing: Packing) -> "Arrangement":
        length, documents, skips = packing.length, None, None
        if packing.too_long == "split" and packing.count_too_long(sizes):
            counts = -(-sizes // length)
            documents = np.arange(len(sizes), dtype=np.int64).repeat(counts)
            skips = (np.arange(len(documents)) - offsets_of(counts)[documents]) * length
            sizes = sizes[documents] - skips
        order, firsts = _native.best_fit(np.minimum(sizes, length), length)
        offsets = offsets_of(sizes[order])
        starts = offsets[firsts[:-1]]
        stops = np.minimum(offsets[firsts[1:]], starts + length)
        spans = np.stack([firsts[:-1], starts, stops], axis=1)
        if documents is None or skips is None:
            return cls(offsets, spans, order)
        return cls(offsets, spans, documents[order], skips[order])

    def in_order(self, values: Ids) -> Ids:
        return values if self.order is None else values[self.order]

    def part(self, rows: Ids) -> "Arrangement":
        """An arrangement of only the documents that these rows need. No two rows share a place."""
        firsts, starts, stops = self.spans[rows].T
        counts = np.searchsorted(self.offsets, stops) - firsts
        cuts = offsets_of(counts)[:-1]
        places = np.arange(counts.sum()) + (firsts - cuts).repeat(counts)
        offsets = offsets_of(self.offsets[places + 1] - self.offsets[places])
        shifts = offsets[cuts] - self.offsets[firsts]
        return Arrangement(
            offsets,
            np.stack([cuts, starts + shifts, stops + shifts], axis=1),
            places if self.order is None else self.order[places],
            None if self.skips is None else self.skips[places],
        )

    def sizes(self) -> Ids:
        """The whole size of the document at each place."""
        sizes: Ids = np.diff(self.offsets)
        return sizes if self.skips is None else sizes + self.skips

    def trimmed(self, extra: int) -> tuple["Arrangement", Ids, Ids]:
        """The same rows, if each document is cut down to a stretch: its start and its length.

        It is for the result of `part`. `extra` is 1 with an `eos`.
        """
        firsts, starts, stops = self.spans.T
        begins, counts = self.offsets[:-1], np.diff(firsts, append=len(self.offsets) - 1)
        skipped = np.maximum(starts.repeat(counts) - begins, 0)
        shown = np.minimum(stops.repeat(counts), self.offsets[1:] - extra) - begins - skipped
        skipped += 0 if self.skips is None else self.skips
        # One value more is kept, since an `eos` that begins a row repeats it in carried fields.
        before = np.minimum(skipped, 1)
        offsets = offsets_of(shown + extra)
        spans = np.stack([firsts, offsets[firsts], offsets[firsts] + stops - starts], axis=1)
        return Arrangement(offsets, spans, self.order, before), skipped - before, shown + before


class PackedField(NamedTuple):
    """The tokens or a carried field, with the start of the document at each place."""

    output: Output
    values: Array
    starts: Ids


def packed_rows(
    arranged: Arrangement, spans: Ids, fields: Sequence[PackedField], length: int
) -> Record:
    """The rows of these spans, which are some of the arrangement's."""
    offsets, skips, shape = arranged.offsets, arranged.skips, (len(spans), length)

    def values(field: PackedField, out: Array, slots: Ids) -> None:
        (_, _, eos, pad, ending), flat, starts = field
        _native.pack_tokens(out, slots, spans, offsets, flat, starts, eos, pad, skips, int(ending))

    def numbers(are_positions: bool, out: Array, slots: Ids) -> None:
        _native.pack_numbers(out, slots, spans, offsets, are_positions)

    columns: list[Columns] = [
        DeferredColumn(shape, field.output.dtype, functools.partial(values, field))
        for field in fields
    ]
    columns[1:1] = [
        DeferredColumn(shape, _INT32, functools.partial(numbers, x)) for x in (False, True)
    ]
    keys = *ROW_FIELDS, *(field.output.name for field in fields[1:])
    return Record(Layout(dict, keys), columns, len(spans))
