"""Takes any kind of data that users bring, and joins datasets and streams."""

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard, overload

from feedline.common import checks
from feedline.datasets import indexing, mixed
from feedline.datasets.dataset import Dataset, indexable_source
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.plan.mixing import Schedule, checked_weights, describe_mix
from feedline.streams import joined
from feedline.streams.factory import Reiterable, is_streamable
from feedline.streams.mixed import Mix
from feedline.streams.node import StreamNode
from feedline.streams.stream import Stream


def as_node(data: Any) -> Source | StreamNode:
    if isinstance(data, Stream):
        return data._node
    return Reiterable(data) if is_streamable(data) else indexable_source(data)


def as_public(node: Node) -> Dataset | Stream:
    return Stream(node) if isinstance(node, StreamNode) else Dataset(node)


@overload
def concat(*datasets: Dataset) -> Dataset: ...
@overload
def concat(*datasets: Stream) -> Stream: ...
@overload
def concat(*datasets: object) -> Dataset | Stream: ...
def concat(*datasets: object) -> Dataset | Stream:
    """The datasets' rows, one dataset after another. A stream if any of them is one.

    datasets: the datasets or streams, in order.
    """
    parts = _parts("concat", datasets)
    return as_public(indexing.Concat(parts) if _are_indexable(parts) else joined.Concat(parts))


@overload
def zip(*datasets: Dataset, align: bool = False) -> Dataset: ...
@overload
def zip(*datasets: Stream, align: bool = False) -> Stream: ...
@overload
def zip(*datasets: object, align: bool = False) -> Dataset | Stream: ...
def zip(*datasets: object, align: bool = False) -> Dataset | Stream:
    """Tuples of the samples that datasets of one length have at the same place.

    datasets: the datasets or streams, one for each place in the tuple.
    align: of several files that are read in blocks, shuffle by blocks that suit them all.
        Otherwise the first one's are used, and the others' may be decoded many times.
    """
    parts, align = _parts("zip", datasets), checks.flag("align", align)
    return as_public(indexing.Zip(parts, align) if _are_indexable(parts) else joined.Zip(parts))


def mix(
    datasets: Mapping[str, Any],
    weights: Mapping[str, float] | None = None,
    epoch_size: int | None = None,
    source_field: str | None = None,
    *,
    run_length: int = 1,
) -> Dataset | Stream:
    """The datasets' rows in fixed proportions, met exactly and evenly in every epoch.

    Each dataset goes on where it stood, epoch after epoch, and starts again when it runs out.
    The result is a stream if any of them is one.

    datasets: a dict of the datasets or streams, by name.
    weights: by name, in any unit. Equal by default.
    epoch_size: by default the sum of the lengths. If a stream has none, a pass ends once every
        dataset has run out, by when some have begun again.
    source_field: the name of a field to add, which holds the name of the row's dataset.
    run_length: take this many rows at a time from each indexable dataset. With a multiple of the
        world size, each rank decodes only its share of files that are read in blocks.
    """
    if not (
        isinstance(datasets, Mapping) and datasets and all(isinstance(n, str) for n in datasets)
    ):
        raise TypeError(
            f"mix takes datasets by name, as in {{'web': ds}}, not {checks.brief(datasets)}"
        )
    names = sorted(datasets)  # so that the order in which they are written doesn't matter
    shares = checked_weights(names, dict.fromkeys(names, 1) if weights is None else weights)
    parts = {name: as_node(datasets[name]) for name, share in builtins.zip(names, shares) if share}
    sizes = {
        name: part.producer.epoch_size if isinstance(part, StreamNode) else len(part)
        for name, part in parts.items()
    }
    for name in (name for name, size in sizes.items() if size == 0):
        raise ValueError(
            f"{name!r} is empty, so it cannot be mixed. Leave it out, or give it weight 0"
        )
    nodes, run_length = list(parts.values()), checks.whole("run_length", run_length, 1)
    if run_length > 1 and not _are_indexable(nodes):
        raise ValueError("run_length is for indexable data. A stream's ranks share out its parts")
    if epoch_size is not None:
        epoch_size = checks.whole("epoch_size", epoch_size, 1)
        if epoch_size % run_length:
            raise ValueError(f"{epoch_size=} must be a multiple of {run_length=}")
    elif all(sizes.values()):
        epoch_size = -(-sum(filter(None, sizes.values())) // run_length) * run_length
    label = None if source_field is None else checks.field_name("source_field", source_field)
    total = sum(shares)
    shares = [share / total for share in shares if share]
    described = (
        f"{sizes[name]} x {part.describe()}"
        + (f" by {part.producer.window}" if isinstance(part, StreamNode) else "")
        for name, part in parts.items()
    )
    structure = describe_mix(parts, shares, described, run_length)
    if _are_indexable(nodes):
        assert epoch_size is not None
        schedule = Schedule(shares, epoch_size // run_length)
        named = dict(builtins.zip(parts, nodes))
        return Dataset(mixed.Mix(named, schedule, label, structure, run_length))
    return Stream(Mix(parts, shares, epoch_size, label, structure))


def _are_indexable(nodes: Sequence[Node]) -> TypeGuard[Sequence[Source]]:
    return all(isinstance(node, Source) for node in nodes)


def _parts(name: str, datasets: Sequence[Any]) -> list[Node]:
    if not datasets:
        raise TypeError(f"{name} needs at least one dataset")
    first = datasets[0]
    if isinstance(first, list | tuple) and first and isinstance(first[0], Dataset | Stream):
        raise TypeError(f"{name} takes the datasets one by one: write fl.{name}(*datasets)")
    return list(map(as_node, datasets))
