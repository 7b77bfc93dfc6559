"""A dataset's samples, computed once."""

from typing import Any

from feedline.batch.columns import Columns
from feedline.common.mapped_files import require_unchanged
from feedline.datasets.flatten import flatten
from feedline.datasets.scan import all_samples, require_steady
from feedline.datasets.source import Source
from feedline.datasets.stored import stored_arrays
from feedline.plan.task import Rows


class Cached(Source):
    """Describes itself as the dataset it was read from, so states pass between the two."""

    keeps_samples = True

    def __init__(self, parent: Source, path: Any, workers: Any) -> None:
        require_steady(parent, "cache")
        if path is None:
            kept = flatten(all_samples(parent, "cache", workers))
        else:
            from feedline.datasets import cache_file

            kept = cache_file.cached_in_file(path, cache_file.of_rows(parent, workers))
        super().__init__(len(kept), kept, classes=parent.traits.classes)
        self.structure = parent.describe()
        self._arrays = [] if path is None else stored_arrays(kept)

    def take(self, rows: Rows) -> Columns:
        require_unchanged(self._arrays)
        return self.inputs[0].take(rows)

    def describe(self) -> str:
        return self.structure
