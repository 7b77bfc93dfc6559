"""Samples that were computed once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import Columns
from feedline.common.mapped_files import require_unchanged
from feedline.common.tensors import Ids
from feedline.datasets.node import Node
from feedline.datasets.pack.options import CutsDocuments, cut_documents
from feedline.datasets.source import Source
from feedline.datasets.stored import stored_arrays
from feedline.plan.randomness import digest
from feedline.plan.task import Rows, Skipped


class Cached(Source, CutsDocuments):
    """Describes itself as the dataset it was read from, so states pass between the two."""

    keeps_samples = True

    def __init__(
        self, kept: Source, original: Source | None, skipped: Sequence[Skipped], path: str | None
    ) -> None:
        """`original` is None for a stream's cache."""
        super().__init__(len(kept), kept, classes=(original or kept).traits.classes)
        self.original, self.left_out, self._path = original, list(skipped), path
        self.structure = (original or kept).describe()
        self._arrays = [] if path is None else stored_arrays(kept)
        self._cut = cut_documents(original) if original else {}
        self._skipped_ids = np.array([each.id for each in skipped], np.int64)
        if skipped:
            self.structure += f".without({digest(self._skipped_ids)})"

    def __getstate__(self) -> dict[str, Any]:
        """The original only names rows, and workers have no use for it."""
        return {**vars(self), "original": None}

    def __copy__(self) -> "Cached":
        twin = object.__new__(Cached)
        vars(twin).update(vars(self))
        return twin

    def take(self, rows: Rows) -> Columns:
        require_unchanged(self._arrays)
        return self.inputs[0].take(rows)

    def origin(self, row: Rows) -> list[tuple[str | None, int]]:
        if self.original is None:
            return [(self._path, int(row.ids[0]))]
        return self.original.origin(Rows.by_hand(ids_before_skipping(row.ids, self._skipped_ids)))

    def arguments(self) -> Any:
        return self.inputs

    def cut_documents(self) -> Mapping[str, int]:
        return self._cut

    def describe(self) -> str:
        return self.structure


def ids_before_skipping(ids: Ids, skipped: Sequence[int] | Ids) -> Ids:
    """The original's ids of a cache's rows, given those that it left out."""
    kept_before = np.asarray(skipped, np.int64) - np.arange(len(skipped))
    return ids + np.searchsorted(kept_before, ids, side="right")


def skipped_by_caches(root: Node) -> list[Skipped]:
    caches = {id(node): node for node in root.walk() if isinstance(node, Cached)}
    return [
        each
        for node in caches.values()
        for each in (*(skipped_by_caches(node.original) if node.original else ()), *node.left_out)
    ]
