"""Counts which types the values of a delimited file's columns can have."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.common.tensors import Ids

# native/formats/csv.cpp counts and finds these, in this order. "." and "," are decimal marks.
_COUNTS = (
    *("written", "filled", ".", ",", "whole .", "whole ,"),
    *("0 or 1", "bool", "amount", "padded", "huge"),
)
_EXAMPLES = ("not .", "not ,", "has .", "has ,", "amount", "rounded", "exponent")


class EvidenceCounter:
    """Gathers the evidence for all the columns of one file, a part at a time."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self.has_example = np.zeros((width, len(_EXAMPLES)), np.uint8)
        self._counts = np.zeros((width, len(_COUNTS)), np.int64)
        self._examples: list[dict[str, Any]] = [{} for _ in range(width)]

    def add(self, rows: int, counts: Ids, examples: Iterable[tuple[int, int, str, int]]) -> None:
        self._counts += counts.reshape(self._counts.shape)
        for column, example, value, row in examples:
            self._examples[column].setdefault(_EXAMPLES[example], [value[:40], self.rows + row])
            self.has_example[column, example] = True
        self.rows += rows

    def stored(self) -> list[Any]:
        """[counts, examples] for each column, as indexes store them. An example is [value, row]."""
        return [
            [{name: count for name, count in zip(_COUNTS, counts) if count}, examples]
            for counts, examples in zip(self._counts.tolist(), self._examples)
        ]
