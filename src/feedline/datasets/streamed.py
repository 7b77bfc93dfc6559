"""The sources of a stream. They form a chain from an `Origin`, and read rows that tasks carry."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, samples_of
from feedline.batch.compare import checksum
from feedline.batch.structure import copy_record
from feedline.common import checks
from feedline.datasets.base import Source
from feedline.datasets.iterables import History
from feedline.datasets.maps import apply, expanded
from feedline.datasets.stacked import columns_of
from feedline.plan.task import Rows, Skipped

DEFAULT_WINDOW = 1024


class Opening(NamedTuple):
    """What one iterator over a stream is asked for."""

    part: Any
    seed: int
    cycle: int
    shuffle: bool = False
    shard: tuple[int, int] = (0, 1)
    """Of ranks that read apart from each other."""


@dataclasses.dataclass(eq=False)
class Origin(Source):
    """Where the records come from. `open` gives a fresh iterable of one part's."""

    open: Callable[[Opening], Iterable[Any]]
    name: str
    parts: Sequence[Any] | None = None
    epoch_size: int | None = None
    window: int = DEFAULT_WINDOW
    made_from: str | None = None
    """The structure of the datasets that this one joins or cuts, if any."""
    varies: str | None = None
    claimed_length: Callable[[], int] | None = None
    """An iterable's `__len__`. It serves `len(loader)`, but never ends a pass."""
    most_ranks: int = 1
    """How many could each read a share of their own."""

    def __post_init__(self) -> None:
        super().__init__(0)
        self.history = History()

    def __reduce__(self) -> Any:
        # Workers get records, never the means of reading them, which often cannot be pickled.
        return Origin, (None, self.name)

    def take(self, rows: Rows) -> Columns:
        assert rows.records is not None
        return columns_of(rows.records, rows.ids)

    def checksum(self) -> str:
        """Of the parts, and the sizes of those that are files."""
        names = [os.fspath(p) if isinstance(p, os.PathLike) else p for p in self.parts or ()]
        return checksum(
            [(n, isinstance(n, str) and os.path.isfile(n) and os.path.getsize(n)) for n in names]
        )

    def describe(self) -> str:
        parts = "" if self.parts is None else f"{len(self.parts)} parts"
        return self.made_from or f"stream({parts})"


class Copied(Source):
    """Gives user code its own copy: records are kept as read, in case a step must be run again."""

    def __init__(self, parent: Source) -> None:
        super().__init__(0, parent)

    def take(self, rows: Rows) -> Columns:
        return map(copy_record, samples_of(self.inputs[0].take(rows)))

    def describe(self) -> str:
        return self.inputs[0].describe()


class Sifted(NamedTuple):
    """Rows after `filter` and `flat_map`, up to the error that stopped them if there was one."""

    rows: Rows
    error: Exception | None
    skipped: Sequence[Skipped] = ()


class Sift(Source):
    """A `filter` or `flat_map`. It runs before batches are cut, so tasks carry what it gave."""

    user_code = True

    def __init__(self, parent: Source, operation: str, function: Callable[[Any], Any]) -> None:
        super().__init__(0, parent)
        self.operation, self.function = operation, function
        self._earlier = last_sift(parent)

    def take(self, rows: Rows) -> Columns:
        assert rows.records is not None
        return rows.records

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.operation}"

    def sift(self, raw: Rows) -> Sifted:
        rows, error, _ = self._earlier.sift(raw) if self._earlier else Sifted(raw, None)
        records: list[Any] = []
        counts = []
        try:
            if len(rows.ids):
                parent, shown = self.inputs[0], self.function
                for made in apply(self.operation, self._made, parent, rows, shown=shown):
                    records += made
                    counts.append(len(made))
        except Exception as sooner:
            error = sooner
        kept = np.repeat(np.arange(len(counts)), counts)
        positions = rows.positions[kept]
        if self.operation == "flat_map" and records:
            # Rows made of one record need random draws of their own.
            nth = np.arange(len(kept)) - np.searchsorted(kept, kept)
            positions = _native.random_words(0, nth, positions, 1).ravel().view(np.int64)
        return Sifted(Rows(rows.ids[kept], rows.epochs[kept], positions, rows.seed, records), error)

    def _made(self, sample: Any) -> Sequence[Any]:
        if self.operation == "flat_map":
            return expanded(self.function(sample))
        return (sample,) if self.function(sample) else ()


def last_sift(source: Source) -> Sift | None:
    return next((node for node in source.walk() if isinstance(node, Sift)), None)


def origin_of(source: Source) -> Origin | None:
    """None for indexable data."""
    *_, leaf = source.walk()
    return leaf if isinstance(leaf, Origin) else None


def for_user_code(source: Source) -> Source:
    return Copied(source) if isinstance(source, Origin | Sift) else source


def is_streamable(data: object) -> bool:
    kind = type(data)
    # PyTorch's IterableDataset inherits a __getitem__ that only raises.
    if any(base.__name__ == "IterableDataset" for base in kind.__mro__):
        return True
    indexable = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    return hasattr(kind, "__iter__") and not indexable


def origin_of_iterable(data: Iterable[Any]) -> Origin:
    if isinstance(data, set | frozenset):
        raise TypeError("a set has no fixed order, so a run could not resume. Pass sorted(data)")
    return Origin(
        lambda opening: data, checks.name_of(data), claimed_length=getattr(data, "__len__", None)
    )
