"""What a cache is made from: it computes the samples, and compares stored ones with them."""

import abc
import contextlib
import itertools
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import Columns, Record
from feedline.batch.compare import same
from feedline.common import checks
from feedline.datasets import scan
from feedline.datasets.cache.identity import Identity
from feedline.datasets.flatten import Storable, chunks_of, storable
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.plan.task import Rows, Skipped

IMPORTED_AT = time.time()
"""When this process began to use datasets. An older file was built by another process."""
_LONG_SECONDS = 10
_SHOWN_SKIPPED = 5


class Chunk(NamedTuple):
    """Consecutive samples, with a `Skipped` in place of each bad one."""

    samples: Storable
    """A list, if any of them is bad."""
    end: Any
    """Where to go on after them. It is JSON-safe, or None if a build cannot go on from here."""


class Original(abc.ABC):
    """A dataset or a stream, with the options of `cache`."""

    length: int | None = None
    """How many samples it has, if that is known without reading them."""
    is_slow = False
    """Whether `chunks_with_advice` has given its warning."""

    def __init__(self, node: Node, limit: int | None) -> None:
        scan.require_steady(node, "cache")
        self.node, self.limit = node, limit
        self.structure, self.identity = node.describe(), Identity(node)

    @abc.abstractmethod
    def chunks(self, start: Any) -> Generator[Chunk, None, None]:
        """From an earlier chunk's `end` on, or else from the beginning."""

    @abc.abstractmethod
    def extents(self) -> list[Any]:
        """Identifies its files, as JSON. It is empty if no more can be appended."""

    @abc.abstractmethod
    def earlier(self, extents: list[Any]) -> "Original | None":
        """As it was with those files, if the samples that it had then are still its first."""

    def chunks_with_advice(self, start: Any) -> Generator[Chunk, None, None]:
        """As `chunks`, with a warning if work that a key would spare takes long."""
        deadline = time.monotonic() + _LONG_SECONDS
        with contextlib.closing(self.chunks(start)) as chunks:
            for chunk in chunks:
                yield chunk
                if not self.is_slow and time.monotonic() >= deadline:
                    self.is_slow = True
                    checks.warn(
                        "cache has no key, so Feedline can check this file only by computing every "
                        "sample again. Pass key='v1', or any other version of your own, and other "
                        "ranks and later runs will open it at once. No stored row is lost by that"
                    )

    def first_difference(self, rows: Source, skipped: Sequence[Skipped]) -> str | None:
        """Computes every sample again, and compares it with the stored one."""
        length, left_out = len(rows) + len(skipped), {each.id for each in skipped}
        kept, count = itertools.chain.from_iterable(chunks_of(rows)), 0
        with contextlib.closing(self.chunks_with_advice(None)) as chunks:
            samples = itertools.chain.from_iterable(scan.listed(chunk.samples) for chunk in chunks)
            for row, sample in enumerate(samples):
                if row == length:
                    return f"the source now has more than {length} rows"
                is_bad, count = type(sample) is Skipped, row + 1
                if is_bad != (row in left_out) or not (is_bad or same(plain(sample), next(kept))):
                    return f"row {row} now comes out otherwise"
        return f"the source now has only {count} rows" if count < length else None

    def good_samples(self, chunk: Chunk, skipped: list[Skipped]) -> Storable:
        """Adds the others to `skipped`."""
        if self.limit is None or not isinstance(chunk.samples, list):
            return chunk.samples
        skipped += (each for each in chunk.samples if type(each) is Skipped)
        if len(skipped) > self.limit:
            raise RuntimeError(
                f"more samples are bad than fl.Skip({self.limit}) allows. Correct them, or raise "
                f"the limit. The latest are:{listed(skipped[: self.limit + 1][-_SHOWN_SKIPPED:])}"
            )
        return [each for each in chunk.samples if type(each) is not Skipped]

    def warn_of(self, skipped: Sequence[Skipped]) -> None:
        if skipped:
            checks.warn(
                f"cache left out {len(skipped)} of the samples. The dataset's `skipped` lists them "
                f"all, beginning with:{listed(skipped[:_SHOWN_SKIPPED])}"
            )


def listed(skipped: Sequence[Skipped]) -> str:
    def line(each: Skipped) -> str:
        place = f" ({each.path})" if each.path and each.path not in each.error else ""
        return f"\n  sample {each.id}{place}: {each.error}"

    return "".join(map(line, skipped))


class DatasetOriginal(Original):
    """A chunk's `end` is a row."""

    def __init__(self, source: Source, workers: Any, limit: int | None) -> None:
        super().__init__(source, limit)
        self.source, self._workers, self.length = source, workers, len(source)

    def chunks(self, start: int | None) -> Generator[Chunk, None, None]:
        how: dict[str, Any] = {"first": start or 0, "skips": self.limit is not None}
        yield from scan.scan(self.source, "cache", _chunk, self._workers, convert=storable, **how)

    def extents(self) -> list[Any]:
        return self.source.extents()

    def earlier(self, extents: list[Any]) -> Original | None:
        if (before := self.source.earlier(list(extents))) and before.is_leading:
            return DatasetOriginal(before.node, self._workers, self.limit)
        return None


def _chunk(rows: Rows, samples: Any) -> Chunk:
    return Chunk(samples, int(rows.ids[-1]) + 1)


def all_plain(columns: Columns) -> Any:
    if isinstance(columns, Record):
        return Record(columns.layout, list(map(all_plain, columns.fields)), columns.count)
    return list(map(plain, columns)) if isinstance(columns, list) else columns


def plain(sample: Any) -> Any:
    """In a file any mapping, such as a tokenizer returns, is kept as a dict."""
    if isinstance(sample, Mapping):
        return {key: plain(value) for key, value in sample.items()}
    if type(sample) is tuple:
        return tuple(map(plain, sample))
    return np.asarray(sample) if type(sample) is np.memmap else sample
