"""One pass over a whole dataset, for the operations that must see every row."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline import checks
from feedline.batch.columns import samples_of
from feedline.datasets.base import Source
from feedline.plan.randomness import BorrowedGenerators, derive
from feedline.plan.task import Rows

_CHUNK = 256


def require_steady(source: Source, operation: str) -> None:
    for node in source.walk():
        if node.varies:
            raise ValueError(
                f"{operation} cannot follow {node.varies}: it reads the rows once, and these "
                f"change every epoch. Call {operation} before the part that changes"
                + (", or use select(ids)" if operation == "filter" else "")
            )


def scan(
    source: Source, operation: str, visit: Callable[[Any], Any], shown: object = None
) -> Iterator[Any]:
    """`visit(sample)` for every row. The global generators are seeded, so all ranks agree."""
    require_steady(source, operation)
    label = f"{operation}({checks.name_of(shown or visit)})"
    length = len(source)
    for start in range(0, length, _CHUNK):
        rows = Rows.by_hand(np.arange(start, min(start + _CHUNK, length), dtype=np.int64))
        results = []
        with BorrowedGenerators() as borrowed:
            borrowed.seed(derive(0, "scan", start))
            for index, sample in enumerate(samples_of(source.take(rows))):
                try:
                    results.append(visit(sample))
                except Exception as error:
                    raise checks.blame(error, f"by {label} on {source.name_row(rows, index)}")
        yield from results
