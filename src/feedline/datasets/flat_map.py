"""A dataset in which each sample of another has become any number of rows."""

import collections
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, offsets_of
from feedline.batch.structure import copy_record, rough_size
from feedline.common import checks, generators
from feedline.common.tensors import Ids
from feedline.datasets.maps import apply
from feedline.datasets.scan import integers_of
from feedline.datasets.source import Earlier, Source
from feedline.datasets.stored import is_array_like
from feedline.plan.randomness import digest
from feedline.plan.task import Rows

_KEPT_FROM_ROWS = 256
_KEPT_BYTES = 256 * 2**20


class FlatMap(Source):
    """Stores only how many rows each sample makes, and calls the function again to read one."""

    def __init__(
        self,
        parent: Source,
        function: Callable[[Any], Any],
        workers: Any,
        firsts: Ids | None = None,
    ) -> None:
        """`firsts` is each sample's first row, if that is known without a scan."""

        def count(sample: Any) -> int:
            return len(expanded(function(sample)))

        if firsts is None:
            firsts = offsets_of(integers_of(parent, "flat_map", count, function, workers))
        self.function, self.firsts, self._kept = function, firsts, _Kept()
        blocks = parent.traits.blocks
        blocks = blocks and blocks._replace(firsts=self.firsts[blocks.firsts])
        super().__init__(int(self.firsts[-1]), parent, user_code=True, blocks=blocks)

    def take(self, rows: Rows) -> Columns:
        parents = np.searchsorted(self.firsts, rows.ids, side="right") - 1
        ids, first_rows, slots = np.unique(parents, return_index=True, return_inverse=True)
        needed = rows.pick(first_rows).at(ids)
        counts = (self.firsts[ids + 1] - self.firsts[ids]).tolist()
        are_many = max(counts, default=0) >= _KEPT_FROM_ROWS
        made = self._recalled(needed) if are_many else self._made(needed)
        for index, items, count in zip(ids.tolist(), made, counts):
            if len(items) != count:
                raise RuntimeError(
                    f"flat_map({checks.name_of(self.function)}) made {count} rows of sample "
                    f"{index} at first, and now {len(items)}. It must give the same every time"
                )
        within = rows.ids - self.firsts[parents]
        samples = (made[slot][k] for slot, k in zip(slots.tolist(), within.tolist()))
        return map(copy_record, samples) if are_many else samples

    def _made(self, needed: Rows) -> list[list[Any]]:
        def expand(sample: Any) -> list[Any]:
            return expanded(self.function(sample))

        return list(apply("flat_map", expand, self.inputs[0], needed, shown=self.function))

    def _recalled(self, needed: Rows) -> list[list[Any]]:
        """Making all of a sample's many rows again for each batch would take quadratic time."""
        keys = list(zip(needed.epochs.tolist(), needed.ids.tolist()))
        found = list(map(self._kept.get, keys))
        if missing := [n for n, items in enumerate(found) if not items]:
            before = generators.capture()
            made = self._made(needed.pick(np.array(missing)))
            # The global generators are seeded for each batch, so rows that drew are its own.
            has_drawn = any(before.changed(generators.capture()))
            for n, items in zip(missing, made):
                found[n] = items
                if items and not has_drawn:
                    self._kept.put(keys[n], items)
        return found

    def on_earlier(self, *inputs: Earlier) -> Earlier:
        ((parent, same),) = inputs
        known = self.firsts[: same + 1] if same == len(parent) else None
        return Earlier(FlatMap(parent, self.function, 0, known), int(self.firsts[same]))

    def reopen(self) -> None:
        self._kept = _Kept()

    def routes(self, rows: Rows) -> Iterable[tuple[Source, Rows]]:
        return [(self.inputs[0], rows.at(np.searchsorted(self.firsts, rows.ids, "right") - 1))]

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.flat_map({digest(self.firsts)})"


class _Kept:
    """The rows of the samples expanded last, by epoch and id. A copy starts empty."""

    def __init__(self) -> None:
        self._entries = collections.OrderedDict[tuple[int, int], tuple[list[Any], int]]()
        self._bytes, self._lock = 0, threading.Lock()

    def __reduce__(self) -> Any:
        return _Kept, ()

    def get(self, key: tuple[int, int]) -> list[Any]:
        return self._entries.get(key, ([], 0))[0]

    def put(self, key: tuple[int, int], items: list[Any]) -> None:
        size = len(items) * (rough_size(items[0]) + 64)
        with self._lock:
            self._bytes += size - self._entries.get(key, ([], 0))[1]
            self._entries[key] = items, size
            while self._bytes > _KEPT_BYTES and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]


def expanded(result: Any) -> list[Any]:
    if isinstance(result, str | bytes | Mapping) or not (
        isinstance(result, Iterable) or is_array_like(result)
    ):
        raise TypeError(
            f"flat_map's function must return or yield samples, not {checks.brief(result)}"
        )
    return list(result)
