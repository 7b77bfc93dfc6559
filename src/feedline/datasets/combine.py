"""Takes any kind of data that users bring, and joins datasets."""

import builtins
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from feedline.common import checks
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


def mix(
    datasets: Mapping[str, Any],
    weights: Mapping[str, float] | None = None,
    epoch_size: int | None = None,
    source_field: str | None = None,
) -> Any:
    """The datasets' rows in fixed proportions, met exactly and evenly in every epoch.

    Each dataset goes on where it stood, epoch after epoch, and starts again when it runs out.
    The result is a stream if any of them is one.

    weights: by name, in any unit. Equal by default.
    epoch_size: by default the sum of the lengths. If a stream has none, a pass ends once every
        dataset has run out, by when some have begun again.
    source_field: the name of a field to add, which holds the name of the row's dataset.
    """
    from feedline.datasets.mixed import Mix
    from feedline.datasets.mixed_stream import UNCOUNTED_ROUND, mixed_origin
    from feedline.plan.mixing import Schedule, checked_weights

    if not (
        isinstance(datasets, Mapping) and datasets and all(isinstance(n, str) for n in datasets)
    ):
        raise TypeError(
            f"mix takes datasets by name, as in {{'web': ds}}, not {checks.brief(datasets)}"
        )
    names = sorted(datasets)  # so that the order in which they are written doesn't matter
    shares = checked_weights(names, dict.fromkeys(names, 1) if weights is None else weights)
    parts = {
        name: as_source(datasets[name]) for name, share in builtins.zip(names, shares) if share
    }
    sizes = {n: each.epoch_size if (each := origin_of(p)) else len(p) for n, p in parts.items()}
    for name in (name for name, size in sizes.items() if size == 0):
        raise ValueError(
            f"{name!r} is empty, so it cannot be mixed. Leave it out, or give it weight 0"
        )
    if epoch_size is not None:
        epoch_size = checks.whole("epoch_size", epoch_size, 1)
    elif all(sizes.values()):
        epoch_size = sum(filter(None, sizes.values()))
    label = None if source_field is None else checks.field_name("source_field", source_field)
    shares = [share / sum(shares) for share in shares if share]
    described = (
        f"{name!r}: {share} of {sizes[name]} x {part.describe()}"
        + (f" by {origin.window}" if (origin := origin_of(part)) else "")
        for (name, part), share in builtins.zip(parts.items(), shares)
    )
    structure, schedule = (
        f"mix({', '.join(described)})",
        Schedule(shares, epoch_size or UNCOUNTED_ROUND),
    )
    if any(map(origin_of, parts.values())):
        return Stream(mixed_origin(parts, schedule, epoch_size is not None, label, structure))
    return Dataset(Mix(parts, schedule, label, structure))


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
