"""The stream as users hold it, and the functions that make one."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from feedline.common import checks
from feedline.datasets import maps
from feedline.datasets.base import Source
from feedline.datasets.dataset import Dataset
from feedline.datasets.flatten import flatten
from feedline.datasets.indexing import column_names
from feedline.datasets.packed import Packing
from feedline.datasets.packed_stream import packed_origin
from feedline.datasets.resumable import resumable_pass
from feedline.datasets.scan import counted, require_steady, seeded
from feedline.datasets.streamed import (
    DEFAULT_WINDOW,
    Opening,
    Origin,
    Sift,
    for_user_code,
    origin_of,
)
from feedline.plan.randomness import derive


class Stream:
    """An immutable description of data that can only be read in order. All methods are lazy."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        """One pass, as an unshuffled first epoch with seed 0 would have it."""
        return resumable_pass(self._source, Opening(None, 0, 0))

    def __repr__(self) -> str:
        return f"<Stream: {self._source.describe()}>"

    def map(self, fn: Callable[[Any], Any], batched: bool = False) -> "Stream":
        """Apply `fn` to each sample, or with `batched` to the columns of several."""
        kind = maps.BatchedMap if checks.flag("batched", batched) else maps.Map
        return Stream(kind(for_user_code(self._source), checks.function("fn", fn)))

    def random_map(self, fn: Callable[[Any, Any], Any]) -> "Stream":
        """Apply `fn(sample, rng)`. The generator is keyed by seed, stage, cycle and record."""
        return Stream(maps.RandomMap(for_user_code(self._source), checks.function("fn", fn)))

    def filter(self, pred: Callable[[Any], Any]) -> "Stream":
        """Keep the samples for which `pred` is true."""
        return Stream(Sift(for_user_code(self._source), "filter", checks.function("pred", pred)))

    def flat_map(self, fn: Callable[[Any], Any]) -> "Stream":
        """Replace each sample with those that `fn` returns or yields."""
        return Stream(Sift(for_user_code(self._source), "flat_map", checks.function("fn", fn)))

    def select(self, ids_or_slice: slice) -> "Stream":
        """Keep the first rows, as in `select(slice(100))`."""
        kept = ids_or_slice
        if names := column_names(kept):
            raise TypeError(
                "select picks rows, not columns. To keep only some columns, use "
                f".map(lambda row: {{name: row[name] for name in {names}}})"
            )
        if not isinstance(kept, slice) or kept.start or kept.step not in (None, 1):
            raise TypeError(
                f"a stream can select only a leading slice(n), not {checks.brief(kept)}. "
                "Call cache() first to make it indexable"
            )
        if kept.stop is None:
            return self
        stop = checks.whole("the slice's end", kept.stop)
        return derived(
            f"{self._source.describe()}.select({stop})",
            [self._source],
            lambda passes: itertools.islice(passes[0], stop),
        )

    def pack(
        self,
        length: int,
        field: Any = None,
        strategy: Literal["concat", "fit"] = "concat",
        eos: int | None = None,
        pad_value: Any = 0,
    ) -> "Stream":
        """Rows of `length` tokens, as for indexable data. Each part is packed by itself.

        The stream's `epoch_size` then counts these rows, not documents.
        """
        packing = Packing.checked(length, field, strategy, eos, pad_value)
        return Stream(packed_origin(self._source, packing))

    def cache(self, path: str | os.PathLike[str] | None = None) -> Dataset:
        """Read one pass now, and keep it in memory or in the file `path`. It is then indexable."""
        require_steady(self._source, "cache")

        def samples() -> Iterator[Any]:
            return counted(self, "cache")

        with seeded(0):
            if path is None:
                return Dataset(flatten(samples()))
            from feedline.datasets.cache_file import cached_in_file, of_stream

            return Dataset(cached_in_file(path, of_stream(self._source, samples)))


def stream(
    factory: Callable[..., Iterable[Any]],
    parts: int | Sequence[Any] | None = None,
    epoch_size: int | None = None,
    window: int | None = None,
) -> Stream:
    """Records from `factory()`, or from `factory(part)` for each part: a fresh iterable each time.

    parts: a list, such as of file names, or a count. With epoch_size, each rank reads its own.
    epoch_size: count this many rows, over all ranks, as an epoch. The stream goes on across
        epochs and starts again when it runs out. Without it, an epoch is one pass.
    window: how many records `shuffle=True` mixes at a time; 1,024 by default.
    """
    if not callable(factory):
        raise TypeError(
            f"stream takes a function that makes a fresh iterator, not {checks.brief(factory)}. "
            "Write fl.stream(read) rather than fl.stream(read())"
        )
    origin = Origin(
        (lambda opening: factory()) if parts is None else (lambda opening: factory(opening.part)),
        f"stream({checks.name_of(factory)})",
        _checked_parts(parts),
        None if epoch_size is None else checks.whole("epoch_size", epoch_size, 1),
        DEFAULT_WINDOW if window is None else checks.whole("window", window, 1),
    )
    origin.most_ranks = len(origin.parts or [None])
    return Stream(origin)


def _checked_parts(parts: Any) -> Sequence[Any] | None:
    if parts is None:
        return None
    if not isinstance(parts, Iterable):
        return range(checks.whole("parts", parts, 1))
    if isinstance(parts, str | bytes | set | frozenset):
        raise TypeError(
            f"parts must be a count or a list in a fixed order, not {checks.brief(parts)}"
        )
    if not (listed := list(parts)):
        raise ValueError("parts is empty, so the stream has nothing to read")
    return listed


def derived(
    structure: str, inputs: Sequence[Source], join: Callable[[list[Iterator[Any]]], Iterator[Any]]
) -> Stream:
    """A stream of what `join` makes of one pass over each input."""
    origins = [origin for origin in map(origin_of, inputs) if origin]
    sizes = {origin.epoch_size for origin in origins}
    if len(sizes) > 1:
        raise ValueError(f"joined streams need the same epoch_size, not {sorted(map(str, sizes))}")

    def open_all(opening: Opening) -> Iterator[Any]:
        return join(
            [
                resumable_pass(
                    each, Opening(None, derive(opening.seed, "side", side), opening.cycle)
                )
                for side, each in enumerate(inputs)
            ]
        )

    varies = next((node.varies for each in inputs for node in each.walk() if node.varies), None)
    window = max(origin.window for origin in origins)
    return Stream(Origin(open_all, "the stream", None, sizes.pop(), window, structure, varies))
