"""A limit on a batch's padded size, and how rows are cut to it. Saved states depend on the cuts."""

import itertools
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import offsets_of
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.plan.randomness import derive

# Rows within 1/24 of each other's length count as equal, so that batches differ between epochs.
_BUCKET_PARTS = 24
_MOST_ROWS = 2**16  # Of fractional lengths, which may be as near to 0 as they like.
_LEAST_BATCHES = 16  # Of rows that are sorted together. With fewer, padding would grow.


class Budget:
    """A batch size in tokens or seconds. Rows of similar length are batched together.

    limit: the most that a batch may hold, counted as its rows times its longest row.
    lengths: each row's length, or the key or index of the field to measure. A field that holds a
        float is its own length. For a mix, a field or a dict of each dataset's lengths.
        A stream needs a field.
    max_rows: the most rows in a batch, however short they are.
    count_padding: also count what the collation's `pad_to` or `pad_multiple` adds.
    window: how many rows of a mix, an `order=` or a stream are sorted together. By default 8,192,
        or 1,024 of a stream, whose samples are held in memory.
    """

    def __init__(
        self,
        limit: float,
        lengths: Any,
        max_rows: int | None = None,
        *,
        count_padding: bool = False,
        window: int | None = None,
    ) -> None:
        self._limit = _checked_limit(limit)
        self._max_rows = None if max_rows is None else checks.whole("max_rows", max_rows, 1)
        self._counts_padding = checks.flag("count_padding", count_padding)
        self._window = None if window is None else checks.whole("window", window, 1)
        self._field = lengths if isinstance(lengths, str | int) else None
        self._lengths = _checked_lengths(lengths) if self._field is None else None

    @property
    def _bounds(self) -> "Bounds":
        return Bounds(self._limit, self._max_rows)

    def _saved(self) -> dict[str, Any]:
        return {"bounds": list(self._bounds), "rows": self._window}


def _checked_limit(limit: Any) -> float:
    if not isinstance(limit, numbers.Real) or isinstance(limit, numbers.Integral):
        return checks.whole("limit", limit, 1)
    if not 0 < float(limit) < math.inf:
        raise ValueError(f"limit must be a finite number above 0, not {limit}")
    return float(limit)


def _checked_lengths(lengths: Any) -> Any:
    if isinstance(lengths, Mapping):
        return {name: _checked_lengths(each) for name, each in lengths.items()}
    array = np.asarray(lengths)
    if array.ndim != 1 or array.dtype.kind not in "iuf" or not (array >= 0).all():
        raise ValueError(
            "lengths must be a field's name, or a number from 0 up for each row, "
            f"not {checks.brief(lengths)}"
        )
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


def buckets_of(lengths: Array) -> list[int]:
    """Where each run of nearly equal lengths begins among rising lengths, and then their count."""
    is_whole, buckets = lengths.dtype.kind != "f", [0]
    while (start := buckets[-1]) < len(lengths):
        least = lengths.item(start)
        most = max(least + least // _BUCKET_PARTS, 1) if is_whole else least + least / _BUCKET_PARTS
        buckets.append(int(lengths.searchsorted(most, "right")))
    return buckets


class Bounds(NamedTuple):
    """What one batch may hold."""

    limit: float
    max_rows: int | None

    def __str__(self) -> str:
        return f"limit {self.limit}" + f" and max_rows {self.max_rows}" * bool(self.max_rows)

    def is_within(self, other: "Bounds") -> bool:
        most, others = (each.max_rows or math.inf for each in (self, other))
        return self.limit <= other.limit and most <= others

    def too_long(self, name: str, length: float) -> ValueError:
        return ValueError(
            f"{name} has length {length}, which is over the budget of {self.limit}. "
            "Raise the limit, or shorten or filter the long samples"
        )

    def cut(self, lengths: Array) -> Ids:
        """Where each batch begins among rising lengths, and then their count."""
        firsts, begun = [], 0
        for start, stop in itertools.pairwise(buckets_of(lengths)):
            size = self._rows(lengths.item(stop - 1))
            if start - begun >= size:  # The open batch has no room for rows this long.
                firsts.append(np.array([begun]))
                begun = start
            whole = np.arange(begun, stop - size + 1, size)
            firsts.append(whole)
            begun += len(whole) * size
        ends = [begun, len(lengths)] if begun < len(lengths) else [begun]
        return np.concatenate([*firsts, ends]).astype(np.int64)

    def _rows(self, longest: float) -> int:
        least = self.limit / _MOST_ROWS if isinstance(longest, float) else 1
        # Appended rows may be longer than an earlier limit, under which no batch of them is made.
        rows = max(1, int(self.limit // max(longest, least)))
        return min(rows, self.max_rows or rows)


class Batches(NamedTuple):
    """Some rows, in batches. Batch b holds `sizes[b]` of the `rows`, from `starts[b]` on."""

    rows: Ids | None
    """None for 0, 1, 2 and so on."""
    starts: Ids
    sizes: Ids

    @classmethod
    def at(cls, rows: Ids | None, firsts: Ids, key: int | None) -> "Batches":
        """With a key the batches are shuffled, and otherwise they come in the order of the rows."""
        order = np.arange(len(firsts) - 1, dtype=np.int64)
        if key is not None:
            order = _native.permute(key, len(order), order)
        return cls(rows, firsts[order], np.diff(firsts)[order])

    @classmethod
    def of(cls, rows: Ids, lengths: Array, bounds: Bounds, key: int | None) -> "Batches":
        rising = lengths.argsort(kind="stable")
        return cls.at(rows[rising], bounds.cut(lengths[rising]), key)

    def rows_of(self, batches: slice | Ids) -> Ids:
        starts, sizes = self.starts[batches], self.sizes[batches]
        cuts = offsets_of(sizes)
        places: Ids = np.arange(cuts[-1]) + (starts - cuts[:-1]).repeat(sizes)
        return places if self.rows is None else self.rows[places]


def without_repeats(
    rows: Ids, lengths: Array, records: Ids, bounds: Bounds, key: int | None
) -> Batches:
    """As `Batches.of`, but rows with the same number in `records` go to different batches.

    Sorting would put them side by side. So the rows are dealt into groups that are sorted apart.
    """
    whole, order = Batches.of(rows, lengths, bounds, key), records.argsort(kind="stable")
    _, firsts, repeats = np.unique(records[order], return_index=True, return_counts=True)
    count = min(repeats.max(initial=0), len(whole.sizes) // _LEAST_BATCHES)
    if count < 2:
        return whole
    # A record's rows are spaced evenly over the groups, from where its first one stands.
    size, groups = len(rows), np.empty_like(order)
    places = np.arange(size) * size + (order[firsts] * repeats % size - firsts * size).repeat(
        repeats
    )
    groups[order] = places * count // (repeats * size).repeat(repeats)
    parts = [
        Batches.of(rows[own], lengths[own], bounds, key and derive(key, "group", number))
        for number, own in enumerate(groups == np.arange(count)[:, None])
    ]
    sizes = np.concatenate([part.sizes for part in parts])
    joined = np.concatenate([part.rows_of(slice(None)) for part in parts])
    return Batches(joined, offsets_of(sizes)[:-1], sizes)
