"""Takes any kind of data that users bring, and joins datasets."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from feedline.datasets import indexing
from feedline.datasets.base import Source
from feedline.datasets.dataset import Dataset, indexable_source
from feedline.datasets.stream import Stream, derived
from feedline.datasets.streamed import is_streamable, origin_of, origin_of_iterable


def as_source(data: Any) -> Source:
    if isinstance(data, Stream):
        return data._source
    return origin_of_iterable(data) if is_streamable(data) else indexable_source(data)


def as_dataset(source: Source) -> Dataset | Stream:
    return Stream(source) if origin_of(source) else Dataset(source)


def concat(*datasets: Any) -> Any:
    """The datasets' rows, one dataset after another. A stream if any of them is one."""
    parts = _parts("concat", datasets)
    if any(map(origin_of, parts)):
        return derived(_describe("concat", parts), parts, itertools.chain.from_iterable)
    return Dataset(indexing.Concat(parts))


def zip(*datasets: Any) -> Any:
    """Tuples of the samples that datasets of one length have at the same place."""
    parts = _parts("zip", datasets)
    if any(map(origin_of, parts)):
        return derived(_describe("zip", parts), parts, _side_by_side)
    return Dataset(indexing.Zip(parts))


def _side_by_side(passes: list[Iterator[Any]]) -> Iterator[Any]:
    ended = object()
    for count, samples in enumerate(itertools.zip_longest(*passes, fillvalue=ended)):
        if any(sample is ended for sample in samples):
            raise ValueError(
                f"zip needs datasets of one length, but one is shorter, ending after {count} rows. "
                f"Cut the others with .select(slice({count}))"
            )
        yield samples


def _describe(name: str, parts: Sequence[Source]) -> str:
    return f"{name}({', '.join(part.describe() for part in parts)})"


def _parts(name: str, datasets: Sequence[Any]) -> list[Source]:
    if not datasets:
        raise TypeError(f"{name} needs at least one dataset")
    first = datasets[0]
    if isinstance(first, list | tuple) and first and isinstance(first[0], Dataset | Stream):
        raise TypeError(f"{name} takes the datasets one by one: write fl.{name}(*datasets)")
    return list(map(as_source, datasets))
