"""Batches of rows of like length, within a limit on padded size. Saved states depend on it."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import offsets_of
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.plan.batching import Batching
from feedline.plan.indexed import IndexedPlan
from feedline.plan.order import choose_order
from feedline.plan.randomness import derive, digest
from feedline.plan.task import SPARES, Cursor, Rows, StepTask, runs_of

# Rows within 1/24 of each other's length count as equal, so that batches differ between epochs.
_BUCKET_PARTS = 24


class Budget:
    """A batch size in tokens: rows times the longest row stays within `limit`.

    lengths: each row's length, or the key or index of the field to measure.
    max_rows: the most rows in a batch, however short they are.

    What `pad_to` or `pad_multiple` adds is not counted, unless `lengths` includes it.
    """

    def __init__(self, limit: int, lengths: Any, max_rows: int | None = None) -> None:
        self._limit = checks.whole("limit", limit, 1)
        self._max_rows = self._limit if max_rows is None else checks.whole("max_rows", max_rows, 1)
        self._field, self._lengths = None, None
        if isinstance(lengths, str | int):
            self._field = lengths
            return
        array = np.asarray(lengths)
        if array.ndim != 1 or array.dtype.kind not in "iu" or (array < 0).any():
            raise ValueError(
                "lengths must be a field's name, or a whole number from 0 up for each row, "
                f"not {checks.brief(lengths)}"
            )
        self._lengths = array.astype(np.int64)


class BudgetPlan(IndexedPlan):
    """Plans whole batches as if each were a row, and then puts their rows in.

    The rows are sorted into buckets by length, and then cut into batches once. Each epoch
    shuffles the rows within every bucket, and the order of the batches.
    """

    def __init__(
        self,
        budget: Budget,
        lengths: Ids,
        batching: Batching,
        structure: str,
        seed: int,
        shuffle: bool,
    ) -> None:
        if len(lengths) and lengths[longest := int(lengths.argmax())] > budget._limit:
            raise ValueError(
                f"sample {longest} has length {lengths[longest]}, which is over the budget of "
                f"{budget._limit}. Raise the limit, or shorten or filter the long samples"
            )
        self._sorted = np.argsort(lengths, kind="stable")
        self._buckets, self._firsts = _cut(np.maximum(lengths[self._sorted], 1), budget)
        self._shortest = Rows.by_hand(self._sorted[:SPARES])
        self._shuffle, self._recent = shuffle, dict[int, Ids]()
        structure += f" in batches {digest(lengths)} {digest(self._firsts)}"
        count = len(self._firsts) - 1
        super().__init__(choose_order(count, seed, shuffle), batching, structure)

    def next(self, cursor: Cursor, batches: int, wait: bool) -> StepTask:
        task = super().next(cursor, batches, wait)
        starts = self._firsts[task.rows.ids]
        sizes = self._firsts[task.rows.ids + 1] - starts
        if self.last == "keep":
            sizes[task.real :] = 1
        cuts = offsets_of(sizes)
        positions = np.arange(cuts[-1]) + (starts - cuts[:-1]).repeat(sizes)
        epochs, ids = task.rows.epochs.repeat(sizes), np.empty_like(positions)
        for epoch, run in runs_of(epochs):
            ids[run] = self._sorted_ids(epoch).take(positions[run])
        rows = Rows(ids, epochs, positions, self.order.seed)
        task.spares = self._shortest
        return dataclasses.replace(task, rows=rows, cuts=cuts.tolist(), real=int(cuts[task.real]))

    def _sorted_ids(self, epoch: int) -> Ids:
        if not self._shuffle:
            return self._sorted
        if epoch not in self._recent:
            ids, key = np.empty_like(self._sorted), derive(self.order.seed, "budget", epoch)
            for start, stop in itertools.pairwise(self._buckets):
                places = np.arange(stop - start, dtype=np.int64)
                order = _native.permute(derive(key, "bucket", start), stop - start, places)
                ids[start:stop] = self._sorted[start:stop].take(order)
            self._recent = {**dict(list(self._recent.items())[-1:]), epoch: ids}
        return self._recent[epoch]


def _cut(lengths: Ids, budget: Budget) -> tuple[list[int], Ids]:
    """Where buckets and batches begin among rising lengths."""
    buckets, firsts, begun = [0], [], 0
    while (start := buckets[-1]) < len(lengths):
        stop = int(
            np.searchsorted(lengths, lengths[start] + lengths[start] // _BUCKET_PARTS, "right")
        )
        size = min(budget._limit // int(lengths[stop - 1]), budget._max_rows)
        if start - begun >= size:  # The open batch has no room for rows this long.
            firsts.append(np.array([begun]))
            begun = start
        whole = np.arange(begun, stop - size + 1, size)
        firsts.append(whole)
        begun += len(whole) * size
        buckets.append(stop)
    ends = [begun, len(lengths)] if begun < len(lengths) else [begun]
    return buckets, np.concatenate([*firsts, ends]).astype(np.int64)
