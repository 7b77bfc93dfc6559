"""What a cache is made from: it computes the samples, and says whether stored ones still match."""

import abc
import bisect
import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import samples_of
from feedline.batch.compare import same
from feedline.common import checks
from feedline.datasets import scan
from feedline.datasets.appended import earlier
from feedline.datasets.cache.node import Cached, ids_before_skipping
from feedline.datasets.flat_map import FlatMap
from feedline.datasets.flatten import Flattener
from feedline.datasets.indexing import Selected
from feedline.datasets.node import Leaf, Node
from feedline.datasets.source import Mapped, Source
from feedline.plan.task import Rows, Skipped

SPOT_CHECKS = 16
_SHOWN_SKIPPED = 5


class Chunk(NamedTuple):
    """Consecutive samples, with a `Skipped` in place of each bad one."""

    samples: list[Any]
    end: Any
    """Where to go on after them. It is JSON-safe, or None if a build cannot go on from here."""


class Part(NamedTuple):
    """Stored samples: the first of a cache, or all of it."""

    rows: Source
    skipped: list[Skipped]
    ends: list[Any]
    """The `end` of the last chunk of each build that made it."""


class Identity(NamedTuple):
    """What a cache file records of its original, before any sample is compared."""

    structure: str
    leaves: Sequence[Leaf]
    file_sizes: list[int] | None = None
    """For a stream, the sizes of the files that its parts name."""
    file_names: str | None = None
    """A checksum of their names, since sizes alone may not tell where a file was added."""


class Original(abc.ABC):
    """A dataset or a stream, with the options of `cache`."""

    def __init__(self, node: Node, limit: int | None) -> None:
        scan.require_steady(node, "cache")
        self.node, self.limit = node, limit

    @abc.abstractmethod
    def chunks(self, start: Any) -> Generator[Chunk, None, None]:
        """From an earlier chunk's `end` on, or else from the beginning."""

    @abc.abstractmethod
    def first_difference(self, stored: Part, is_whole: bool) -> str | None:
        """Computes a few of the stored rows again."""

    def identity(self, across_joins: bool = True) -> Identity:
        leaves = [each for each in self.node.walk(across_joins) if isinstance(each, Leaf)]
        return Identity(self.node.describe(), leaves)

    @abc.abstractmethod
    def file_count(self) -> int:
        """How many files it reads, if rows of further files would simply follow theirs. Else 0."""

    @abc.abstractmethod
    def identity_with(self, files: int) -> Identity:
        """As it was when it had only that many files."""

    def good_samples(self, chunk: Chunk, skipped: list[Skipped]) -> list[Any]:
        """Adds the others to `skipped`."""
        if self.limit is None:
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
        self.source, self._workers = source, workers

    def chunks(self, start: int | None) -> Generator[Chunk, None, None]:
        skips = self.limit is not None
        yield from scan.scan(
            self.source, "cache", _chunk, self._workers, first=start or 0, skips=skips
        )

    def first_difference(self, stored: Part, is_whole: bool) -> str | None:
        count, skipped = len(stored.rows), [each.id for each in stored.skipped]
        length, ends = count + len(skipped), [0, *stored.ends]
        if length > len(self.source) or (is_whole and length < len(self.source)):
            return f"it has {length} rows, and the source has {len(self.source)}"
        indices = np.unique(np.arange(SPOT_CHECKS) * (count - 1) // (SPOT_CHECKS - 1))[:count]
        for index, row in zip(indices.tolist(), ids_before_skipping(indices, skipped).tolist()):
            # A batched map may depend on a row's neighbours, so a mismatch is tried with them.
            start, build = row - row % scan.CHUNK, bisect.bisect_right(ends, row)
            stop = min([start + scan.CHUNK, length, *ends[build:]])
            spans = [range(row, row + 1), range(max(start, ends[build - 1]), stop)]
            usable = (span for span in spans if not any(each in span for each in skipped))
            if not any(agrees(self._sample(span, row), stored.rows, index) for span in usable):
                return f"row {row} now comes out otherwise"
        return None

    def _sample(self, span: range, row: int) -> Any:
        return scan.read(self.source, scan.rows_from(span.start, span.stop))[row - span.start]

    def file_count(self) -> int:
        *steps, leaf = self.source.walk()
        keeps_order = all(isinstance(each, Mapped | FlatMap) or _is_filter(each) for each in steps)
        return leaf.file_count() if keeps_order and isinstance(leaf, Leaf) else 0

    def identity_with(self, files: int) -> Identity:
        before = earlier(self.source, lambda leaf: leaf.first_files(files))
        assert before is not None
        return DatasetOriginal(before.node, 0, None).identity()


def _chunk(rows: Rows, samples: Any) -> Chunk:
    return Chunk(samples, int(rows.ids[-1]) + 1)


def _is_filter(node: Node) -> bool:
    return isinstance(node, Selected) and bool(np.all(node.ids[1:] > node.ids[:-1]))


def cached(original: Original, path: Any, key: Any = None) -> Cached:
    if path is None:
        flattener, skipped = Flattener(narrows=True), list[Skipped]()
        with contextlib.closing(original.chunks(None)) as chunks:
            for chunk in chunks:
                flattener.add(original.good_samples(chunk, skipped))
        kept = flattener.finish()
        original.warn_of(skipped)
    else:
        from feedline.datasets.cache.file import cached_in_file

        kept, skipped = cached_in_file(path, original)
    source = original.node if isinstance(original.node, Source) else None
    for node in source.walk() if source else ():
        if isinstance(node, Leaf) and node.traits.reads_ahead:
            node.reopen()  # Frees the decoded blocks.
    return Cached(kept, source, skipped, path and str(path))


def plain(sample: Any) -> Any:
    """In a file any mapping, such as a tokenizer returns, is kept as a dict."""
    if isinstance(sample, Mapping):
        return {key: plain(value) for key, value in sample.items()}
    if type(sample) is tuple:
        return tuple(map(plain, sample))
    return np.asarray(sample) if type(sample) is np.memmap else sample


def agrees(sample: Any, stored: Source, index: int) -> bool:
    (kept,) = samples_of(stored.take(scan.rows_from(index, index + 1)))
    return same(plain(sample), kept)
