"""The stream as users hold it, and the functions that make one."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

from feedline.common import checks
from feedline.common.skip import Skip, skip_limit
from feedline.datasets.dataset import Dataset, Workers
from feedline.datasets.epochs import FollowsEpochs
from feedline.datasets.indexing import column_names
from feedline.datasets.maps import RandomMap, map_of
from feedline.datasets.pack.options import Packing, TooLong
from feedline.datasets.source import Source
from feedline.plan.state import abridge
from feedline.streams.cache_original import StreamOriginal
from feedline.streams.dataset_rows import DatasetRows
from feedline.streams.factory import Factory, Interleaved
from feedline.streams.filter import Filter
from feedline.streams.joined import Head
from feedline.streams.node import DEFAULT_WINDOW, StreamNode
from feedline.streams.packed import Packed
from feedline.streams.samples import SampleIterator


class Stream(FollowsEpochs):
    """An immutable description of data that can only be read in order.

    `fl.stream` and a dataset's `stream` method make one. All methods but `cache` are lazy.
    """

    _node: StreamNode

    def __iter__(self) -> Iterator[Any]:
        """One pass, as an unshuffled epoch with seed 0 would have it."""
        epoch, salt = self._next_read()
        return SampleIterator(self._node, epoch, salt, self._counted_pass)

    def __repr__(self) -> str:
        size = self._node.producer.epoch_size
        epoch = f" of {size} rows an epoch" if size else ""
        return f"<Stream{epoch}: {abridge(self._node.describe())}>"

    def map(self, fn: Callable[[Any], Any], batched: bool = False) -> "Stream":
        """Apply a function to each sample, in the workers.

        fn: a function from a sample to a new sample.
        batched: give `fn` the columns of several samples instead, and take columns back.
        """
        return Stream(self._node.transformed(map_of(fn, batched)))

    def random_map(self, fn: Callable[[Any, Any], Any]) -> "Stream":
        """Apply a random function to each sample, with new draws in each pass.

        fn: called as `fn(sample, rng)`. The NumPy generator is keyed by the loader's seed, this
            stage, the pass and the record.
        """
        return Stream(self._node.transformed(RandomMap(fn, self._node)))

    def filter(self, pred: Callable[[Any], Any], batched: bool = False) -> "Stream":
        """Keep the samples for which `pred` is true.

        pred: a function of one sample.
        batched: give `pred` the columns of several samples instead, and take a boolean mask back.
        """
        checked = checks.function("pred", pred), checks.flag("batched", batched)
        return Stream(Filter(self._node, "filter", *checked))

    def flat_map(self, fn: Callable[[Any], Any]) -> "Stream":
        """Replace each sample with those that `fn` returns or yields.

        fn: a function from one sample to any number of samples.
        """
        return Stream(Filter(self._node, "flat_map", checks.function("fn", fn)))

    def select(self, ids_or_slice: slice) -> "Stream":
        """Keep the first rows.

        ids_or_slice: a slice from the start, as in `slice(100)`.
        """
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
        return Stream(Head(self._node, checks.whole("the slice's end", kept.stop)))

    def pack(
        self,
        length: int,
        field: Any = None,
        strategy: Literal["concat", "fit"] = "concat",
        eos: int | None = None,
        pad_value: Any = 0,
        *,
        carry: Mapping[Any, Any] | None = None,
        too_long: TooLong = "error",
    ) -> "Stream":
        """Rows of `length` tokens, as for indexable data. Each part is packed by itself.

        The stream's `epoch_size` then counts these rows, not documents.

        length, field, strategy, eos, pad_value, carry, too_long: as for `Dataset.pack`.
        """
        packing = Packing.checked(length, field, strategy, eos, pad_value, carry, too_long)
        return Stream(Packed(self._node, packing))

    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        key: str | int | None = None,
        *,
        workers: Workers = 0,
        on_error: Literal["raise"] | Skip = "raise",
    ) -> Dataset:
        """Read one pass now, and keep it as an indexable dataset.

        path: the file to keep the samples in. Without it, they are kept in memory. A file that is
            there already is used if its code and data are shown to be the same, and else refused.
        key: your own version of the contents, such as "gpt2-v1". A file with this key is used
            without a check of the code or the data, so change the key when you change either. A
            file that a function or object of yours has made is reused only with a key.
        workers: how many workers run the maps and filters, or "auto". With 0, your thread does.
        on_error: `Skip(limit)` leaves out the samples that raise.
        """
        from feedline.datasets.cache.build import cached  # It is slow to import.

        original = StreamOriginal(self._node, workers, skip_limit(on_error))
        return Dataset(cached(original, path, key))


def stream_of_rows(source: Source, epoch_size: int | None = None) -> Stream:
    return Stream(DatasetRows(source, epoch_size))


def stream(
    factory: Callable[..., Iterable[Any]],
    parts: int | Sequence[Any] | None = None,
    epoch_size: int | None = None,
    window: int | None = None,
    *,
    interleave: int = 1,
) -> Stream:
    """A stream of the records that an iterable gives.

    factory: a function that returns a fresh iterable, which may be endless. With `parts`, it is
        called with each part in turn.
    parts: a list, such as of file names, or a count. With `epoch_size`, each rank reads its own.
    epoch_size: count this many rows, over all ranks, as an epoch. The stream goes on across
        epochs and starts again when it runs out. Without it, an epoch is one pass.
    window: how many records `shuffle=True` mixes at a time. By default 1,024.
    interleave: how many parts are open at once. Their records are taken in turn.
    """
    if not callable(factory):
        raise TypeError(
            f"stream takes a function that makes a fresh iterator, not {checks.brief(factory)}. "
            "Write fl.stream(read) rather than fl.stream(read())"
        )
    node = Factory(
        factory,
        _checked_parts(parts),
        None if epoch_size is None else checks.whole("epoch_size", epoch_size, 1),
        DEFAULT_WINDOW if window is None else checks.whole("window", window, 1),
    )
    if (width := checks.whole("interleave", interleave, 1)) == 1:
        return Stream(node)
    if parts is None:
        raise ValueError(f"interleave={width} needs parts to take records from. Pass parts= too")
    return Stream(Interleaved(node, width))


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
