"""The dataset as users hold it, and the functions that make one."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from feedline.batch.columns import samples_of
from feedline.batch.structure import Layout
from feedline.common import checks
from feedline.common.skip import Skip, skip_limit
from feedline.common.tensors import Array
from feedline.datasets import hdf5, indexing, scan
from feedline.datasets.cache.node import skipped_by_caches
from feedline.datasets.cache.original import DatasetOriginal
from feedline.datasets.column import whole_column
from feedline.datasets.epochs import FollowsEpochs, refuse, torch_worker
from feedline.datasets.filter import filtered
from feedline.datasets.flat_map import FlatMap
from feedline.datasets.flatten import flatten
from feedline.datasets.maps import RandomMap, map_of
from feedline.datasets.pack.node import Packed
from feedline.datasets.pack.options import Packing, TooLong
from feedline.datasets.ragged import row_index
from feedline.datasets.source import Source
from feedline.datasets.stored import Fields, Windows, array_column, is_array_like
from feedline.datasets.user import UserSource
from feedline.datasets.windows import RowWindows
from feedline.plan.state import abridge
from feedline.plan.task import Rows, Skipped

if TYPE_CHECKING:
    from feedline.streams.stream import Stream

Workers: TypeAlias = int | Literal["auto"]


class Dataset(FollowsEpochs):
    """An immutable description of indexable data. Its methods return new datasets.

    `fl.arrays`, `fl.source` and `fl.read` make one. `filter`, `flat_map`, `pack` and `cache` read
    every row at the call. With `workers`, a number or "auto", they do that in parallel, and your
    functions must then keep no state from row to row.
    """

    _node: Source

    def __len__(self) -> int:
        return len(self._node)

    def __getitem__(self, index: int) -> Any:
        """One sample, as an unshuffled epoch with seed 0 would have it."""
        if isinstance(index, str | list | tuple):
            indexing.refuse_column_names(index, "a dataset's index")
        if isinstance(index, slice | list):
            raise TypeError(f"a dataset takes one index; for several, use .select({index!r})")
        index = row_index(index, length := len(self))
        rows = Rows.by_hand(np.array([index], np.int64), *self._next_read(index, length))
        return self._noting_wrapped(lambda: next(iter(samples_of(self._node.take(rows)))))

    @property
    def __getitems__(self) -> Callable[[Any], Any] | None:
        """What PyTorch's loader calls for a batch: a refusal, if it would repeat epoch 0.

        A method that read rows would bypass the `__getitem__` of a wrapper that passes it on.
        """
        varying = None if torch_worker() else self._without_epoch()
        return functools.partial(refuse, varying) if varying else None

    def __iter__(self) -> Iterator[Any]:
        # Python's fallback would take an IndexError in user code for the end of the data.
        return self._counted_pass(scan.iterate(self._node, *self._next_read()))

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} rows: {abridge(self._node.describe())}>"

    @property
    def classes(self) -> list[str]:
        """The name of each label, for a folder of class folders and datasets made from one."""
        if len(found := self._node.traits.classes) != 1:
            raise AttributeError(
                "classes are known only of an image folder, or of several with the same classes"
            )
        return list(*found)

    @property
    def skipped(self) -> list[Skipped]:
        """The samples that this dataset's caches left out: each one's id, place and error."""
        return skipped_by_caches(self._node)

    def map(self, fn: Callable[[Any], Any], batched: bool = False) -> "Dataset":
        """Apply a function to each sample as it is loaded, in the workers.

        fn: a function from a sample to a new sample.
        batched: give `fn` one batch's columns instead, and take columns back. A column is an array
            if its rows are numbers or arrays of one shape, and otherwise a list.
        """
        return Dataset(self._node.transformed(map_of(fn, batched)))

    def random_map(self, fn: Callable[[Any, "np.random.Generator"], Any]) -> "Dataset":
        """Apply a random function to each sample as it is loaded, with new draws in each epoch.

        fn: called as `fn(sample, rng)`. The NumPy generator is keyed by the loader's seed, this
            stage, the epoch and the sample's position.
        """
        return Dataset(self._node.transformed(RandomMap(fn, self._node)))

    def filter(
        self, pred: Callable[[Any], Any], batched: bool = False, *, workers: Workers = 0
    ) -> "Dataset":
        """Keep the samples for which `pred` is true. Reads every sample once, now.

        pred: a function of one sample.
        batched: give `pred` columns instead, as `map` does, and take back a boolean for each row.
        workers: how many workers run that scan, or "auto". With 0, your own thread does.
        """
        pred, batched = checks.function("pred", pred), checks.flag("batched", batched)
        return Dataset(filtered(pred, batched, workers, self._node))

    def flat_map(self, fn: Callable[[Any], Any], *, workers: Workers = 0) -> "Dataset":
        """Replace each sample with those that `fn` returns or yields.

        Reads every sample once, now, to count them. `fn` runs again when its rows are loaded, so
        follow a costly one with `cache`.

        fn: a function from one sample to any number of samples.
        workers: how many workers run that scan, or "auto". With 0, your own thread does.
        """
        return Dataset(FlatMap(self._node, checks.function("fn", fn), workers))

    def select(self, ids_or_slice: Any) -> "Dataset":
        """Keep some of the rows.

        ids_or_slice: a slice, a sequence of ids, or a boolean mask.
        """
        return Dataset(indexing.select(self._node, ids_or_slice))

    def permute(self, seed: int) -> "Dataset":
        """The same rows in one fixed random order.

        seed: decides the order.
        """
        return Dataset(indexing.Permuted(self._node, checks.whole("seed", seed), "permute"))

    def random_split(
        self, fractions: Sequence[float], seed: int = 0, stratify: Any = None
    ) -> list["Dataset"]:
        """Split the rows at random into disjoint parts that cover the data.

        fractions: each part's share of the rows, or its number of rows.
        seed: decides which rows go where.
        stratify: a field, or an array with a label for each row. Every part then has the labels
            in the proportions of the whole.
        """

        def labels() -> Any:
            return self.column(stratify) if isinstance(stratify, str | int) else stratify

        seed, by = checks.whole("seed", seed), None if stratify is None else labels
        return [Dataset(part) for part in indexing.random_split(self._node, fractions, seed, by)]

    def column(self, name: Any) -> Array:
        """One field of every row, as an array.

        Other fields stay unread, unless a function of yours needs them. Text, and values that
        differ in shape, come as an array of objects.

        name: the field's key, or its index in a tuple.
        """
        return whole_column(self._node, name)

    def read_files(
        self,
        field: Any,
        root: str | os.PathLike[str] | None = None,
        into: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Load the bytes of the file or URL that a field names, as each sample is loaded.

        field: the field that holds the name.
        root: the folder or URL that relative names start from.
        into: the field for the bytes. Without it, they replace the name.
        storage_options: options for fsspec, such as credentials.
        """
        from feedline.formats.media.named_files import ReadFiles

        return Dataset(self._node.transformed(ReadFiles(field, root, into, storage_options)))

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
        workers: Workers = 0,
    ) -> "Dataset":
        """Pack documents into rows of `tokens`, with `segment_ids` and `position_ids`.

        Reads every document's length now. The last row is padded, not dropped.

        length: the tokens in each row.
        field: the field that holds the tokens. By default it is the bare sample, the only field,
            "tokens" or "input_ids".
        strategy: "concat" lets documents run on across rows, and "fit" keeps each whole.
        eos: a token to add after every document.
        pad_value: the token that fills the end of a row.
        carry: the fields that run beside the tokens, each with its value on padding, as in
            `{"weight": 0.0}`. `labels` is carried unasked, with -100, unless it is given None.
            Others are left behind. At an added `eos` they repeat the document's last value, but
            `labels` gets the `eos` unless that value is negative.
        too_long: what "fit" does with a document that is longer than a row: an "error",
            "truncate" it, or "split" it over several. `loader.stats()` counts those.
        workers: how many workers read the lengths, or "auto". With 0, your own thread does.
        """
        packing = Packing.checked(length, field, strategy, eos, pad_value, carry, too_long)
        return Dataset(Packed(self._node, packing, workers))

    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        key: str | int | None = None,
        *,
        workers: Workers = 0,
        on_error: Literal["raise"] | Skip = "raise",
    ) -> "Dataset":
        """Compute every sample now, and keep it where all workers share it.

        An interrupted build of a file goes on where it stopped. If files were appended to the
        data, only their rows are computed.

        path: the file to keep the samples in. Without it, they are kept in memory. A file that is
            there already is used if its code and data are shown to be the same, and else refused.
        key: your own version of the contents, such as "gpt2-v1". A file with this key is used
            without a check of the code or the data, so change the key when you change either. A
            file that a function or object of yours has made is reused only with a key.
        workers: how many workers compute the samples, or "auto". With 0, your own thread does.
        on_error: `Skip(limit)` leaves out the samples that raise. `skipped` then lists them.
        """
        from feedline.datasets.cache.build import cached  # It is slow to import.

        original = DatasetOriginal(self._node, workers, skip_limit(on_error))
        return Dataset(cached(original, path, key))

    def stream(self) -> "Stream":
        """The rows as a `Stream`, whose `filter`, `flat_map` and `pack` need no scan first."""
        from feedline.streams.stream import stream_of_rows

        return stream_of_rows(self._node)


def arrays(*columns: Any, **named: Any) -> Dataset:
    """A dataset from arrays, memmaps, CPU tensors or `Ragged`, none of which is copied.

    Lists are packed into arrays. An h5py dataset of over 16 MiB stays in its file.

    columns: columns of one length, for samples that are tuples. A single one gives bare samples.
    named: columns by name, for samples that are dicts.
    """
    if bool(columns) == bool(named):
        raise TypeError("give columns either as arrays(x, y) or as arrays(image=x, label=y)")
    given: Mapping[Any, Any] = named if named else dict(enumerate(columns))
    sources = {key: _column(value, f"column {key!r}") for key, value in given.items()}
    lengths = {key: len(column) for key, column in sources.items()}
    if len(set(lengths.values())) > 1:
        shown = ", ".join(f"{key!r} has {length}" for key, length in lengths.items())
        raise ValueError(f"columns must have the same number of rows, but {shown}")
    first = next(iter(sources.values()))
    if len(columns) == 1:
        return Dataset(first)
    layout = Layout(dict if named else tuple, tuple(sources))
    return Dataset(Fields(layout, list(sources.values()), len(first)))


def _column(value: Any, name: str) -> Source:
    if isinstance(value, range):
        value = np.arange(value.start, value.stop, value.step, dtype=np.int64)
    if hdf5.is_large_dataset(value):
        return hdf5.Hdf5Rows(value)
    return flatten(value) if isinstance(value, list) else array_column(value, name)


def windows(array_or_ragged: Any, length: int, stride: int = 1) -> Dataset:
    """A dataset of sliding windows.

    array_or_ragged: an array, whose first axis the windows slide along. Or a `Ragged` or a dataset,
        where they stay within each row. Of a dataset's fields they have only `tokens`, or its one
        field.
    length: the items in each window.
    stride: the distance between the starts of two windows.
    """
    length, stride = checks.whole("length", length, 1), checks.whole("stride", stride, 1)
    if isinstance(array_or_ragged, Dataset):
        return Dataset(RowWindows(array_or_ragged._node, length, stride))
    if isinstance(array_or_ragged, list) and not all(map(np.isscalar, array_or_ragged)):
        raise TypeError(
            "a nested list could be one series or several. Pass np.array(data) to slide over its "
            "rows, or fl.Ragged.from_list(data) to slide within each"
        )
    data = array_or_ragged[()] if hdf5.is_large_dataset(array_or_ragged) else array_or_ragged
    return Dataset(Windows(_column(data, "the data"), length, stride))


def source(obj: Any = None, *, factory: Callable[[], Any] | None = None) -> Dataset:
    """A dataset from anything with `__len__` and `__getitem__`, such as a PyTorch dataset.

    obj: that object. Its `__getitems__` is used if it has one.
    factory: in place of `obj`, a function that makes it. It runs once in each process, so use it
        for an object that holds open files or connections.
    """
    if (obj is None) == (factory is None):
        raise TypeError("give source either a dataset or factory=, a function that makes one")
    if factory is not None:
        return Dataset(UserSource(None, checks.function("factory", factory)))
    return Dataset(indexable_source(obj))


def indexable_source(data: Any) -> Source:
    if isinstance(data, Dataset):
        return data._node
    if isinstance(data, tuple) and data and all(map(is_array_like, data)):
        raise TypeError(
            "a tuple of arrays could be columns or samples. "
            "Write fl.arrays(x, y) for columns, or pass a list of samples"
        )
    return array_column(data, "the data") if is_array_like(data) else UserSource(data)
