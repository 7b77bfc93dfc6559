"""Samples that were computed once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.mapped_files import require_unchanged
from feedline.datasets.cache.original import Original
from feedline.datasets.indexing import Sliced
from feedline.datasets.node import Node
from feedline.datasets.pack.options import cut_documents
from feedline.datasets.source import Earlier, Source
from feedline.datasets.stored import stored_arrays
from feedline.plan.randomness import digest
from feedline.plan.task import Rows, Skipped


class Cached(Source):
    """Describes itself as the dataset it was read from, so states pass between the two."""

    keeps_samples = True

    def __init__(
        self,
        kept: Source,
        original: Source | Original,
        skipped: Sequence[Skipped],
        path: str | None,
    ) -> None:
        """`original` is a dataset, or else stands for a stream."""
        self.original = original if isinstance(original, Source) else None
        self._stream = original if isinstance(original, Original) else None
        shown = self.original or kept
        super().__init__(len(kept), kept, blocks=None, classes=shown.traits.classes)
        self.left_out, self._path, self._shown = list(skipped), path, shown.describe()
        self._arrays = [] if path is None else stored_arrays(kept)
        self._cut = cut_documents(self.original) if self.original else {}
        self._skipped_ids = np.array([each.id for each in skipped], np.int64)

    def __getstate__(self) -> dict[str, Any]:
        """Workers have no use for what it was made from."""
        return {**vars(self), "original": None, "_stream": None}

    def take(self, rows: Rows) -> Columns:
        require_unchanged(self._arrays)
        return self.inputs[0].take(rows)

    def origin(self, row: Rows) -> list[tuple[str | None, int]]:
        if self.original is None:
            return [(self._path, int(row.ids[0]))]
        kept_before = self._skipped_ids - np.arange(len(self._skipped_ids))
        ids = row.ids + np.searchsorted(kept_before, row.ids, side="right")
        return self.original.origin(Rows.by_hand(ids))

    @property
    def built_on(self) -> Sequence[Source]:
        """A stream's cache counts as its own rows. A pickled cache has lost its original."""
        if self.original:
            return [self.original]
        return self.inputs if self.describe() == self.inputs[0].describe() else []

    def extent(self) -> dict[str, Any] | None:
        extents = self._stream and self._stream.extents()
        return {"samples": len(self) + len(self.left_out), "files": extents} if extents else None

    def at_extent(self, extent: Mapping[str, Any]) -> Source | None:
        if (samples := extent["samples"]) == len(self) + len(self.left_out):
            return self
        if not (self._stream and (stream := self._stream.earlier(extent["files"]))):
            return None
        first = self._first(samples, stream)
        first._shown = self._shown
        return first

    def on_earlier(self, *inputs: Earlier) -> Earlier | None:
        """If rows have moved, they are not in the cache, and are computed as they are read."""
        ((original, same),) = inputs
        if same == len(original):
            return Earlier(first := self._first(same, original), len(first))
        return None if self.left_out else Earlier(Cached(original, original, [], None), same)

    def _first(self, samples: int, original: Source | Original) -> "Cached":
        skipped = [each for each in self.left_out if each.id < samples]
        return Cached(Sliced(self, range(samples - len(skipped))), original, skipped, self._path)

    def arguments(self) -> Any:
        return self.inputs

    def cut_documents(self) -> Mapping[str, int]:
        return self._cut

    def describe(self) -> str:
        return self._shown + (f".without({digest(self._skipped_ids)})" if self.left_out else "")


def skipped_by_caches(root: Node) -> list[Skipped]:
    caches = {id(node): node for node in root.walk() if isinstance(node, Cached)}
    return [
        each
        for node in caches.values()
        for each in (*(skipped_by_caches(node.original) if node.original else ()), *node.left_out)
    ]
