"""A dataset's samples, computed once."""

from typing import Any

from feedline.batch.columns import Columns
from feedline.datasets.base import Source, classes_of
from feedline.datasets.flatten import flatten
from feedline.datasets.scan import all_samples, require_steady
from feedline.plan.task import Rows


class Cached(Source):
    """Describes itself as the dataset it was read from, so states pass between the two."""

    def __init__(self, parent: Source, path: Any) -> None:
        require_steady(parent, "cache")
        if path is None:
            kept = flatten(all_samples(parent, "cache"))
        else:
            from feedline.datasets import cache_file

            kept = cache_file.cached_in_file(path, cache_file.of_rows(parent))
        super().__init__(len(kept), kept)
        self.structure, self.classes = parent.describe(), classes_of(parent)

    def take(self, rows: Rows) -> Columns:
        return self.inputs[0].take(rows)

    def describe(self) -> str:
        return self.structure
