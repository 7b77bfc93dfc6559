"""A cache in a file, which is mapped and checked against its source. A stored format."""

import collections
import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.batch.columns import samples_of
from feedline.batch.compare import same
from feedline.batch.structure import Layout
from feedline.common import checks, storage
from feedline.common.mapped_files import Version, map_file
from feedline.common.tensors import Array
from feedline.datasets import scan
from feedline.datasets.encoded import Encoded
from feedline.datasets.flatten import Collector, flatten
from feedline.datasets.node import Leaf, Node
from feedline.datasets.ragged import Ragged
from feedline.datasets.source import Source
from feedline.datasets.stored import Dense, Fields, RaggedRows

FORMAT = 1
SPOT_CHECKS = 16


class Original(NamedTuple):
    """What a cache is made from."""

    node: Node
    samples: Callable[[], Iterable[Any]]
    first_difference: Callable[[Source], str | None]
    """Compares a few of its rows with a cache's."""
    file_sizes: list[int] | None = None
    """For a stream, the sizes of the files that its parts name."""


def cached_in_file(path: Any, original: Original) -> Source:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise TypeError(f"cache takes the path of a local file, not {checks.brief(path)}")
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'data.cache'}")
    if not path.exists():
        with storage.locked(path):
            if not path.exists():
                try:
                    _build(path, original)
                    return _open(path)[0]
                except PermissionError:
                    # Windows has no such lock, and cannot replace a file that another rank maps.
                    if not path.exists():
                        raise
    cached, facts = _open(path)
    if difference := _difference(facts, original) or original.first_difference(cached):
        raise ValueError(
            f"the cache {path} does not match its source: {difference}. "
            "Delete it to build it again, or choose another path"
        )
    return cached


def _build(path: Path, original: Original) -> None:
    facts: dict[str, Any] = {"cache": FORMAT, "structure": original.node.describe()}
    facts["contents"] = [[leaf.stamp(), leaf.checksum()] for leaf in _leaves(original.node)]
    if original.file_sizes is not None:
        facts["file sizes"] = original.file_sizes
    arrays: dict[str, Array] = {}
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(storage.replacing(path))

            def spill() -> Collector:
                return _Spill(stack.enter_context(tempfile.TemporaryFile(dir=path.parent)))

            facts["columns"] = _outline(flatten(map(plain, original.samples()), spill), arrays)
            storage.write(file, facts, arrays)
    except OSError as error:
        if not storage.is_full(error):
            raise
        raise OSError(
            error.errno,
            f"there is no room for the cache {path}, which takes twice its size while it is "
            "built. Free some, or choose another path",
        ) from None


class _Spill(Collector):
    """Keeps one field's values in a file without a name, which cannot outlive the process."""

    encodes = True

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file

    def append(self, values: Array) -> None:
        self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self.like, self.length = values[:0].copy(), self.length + len(values)

    def joined(self) -> Array:
        self._file.flush()
        shape = self.length, *self.like.shape[1:]
        if not self._file.tell():
            return np.empty(shape, self.like.dtype)
        return np.asarray(np.memmap(self._file, self.like.dtype, "r", 0, shape))


def plain(sample: Any) -> Any:
    """Any mapping, such as a tokenizer returns, is kept as a dict."""
    if isinstance(sample, Mapping):
        return {key: plain(value) for key, value in sample.items()}
    if type(sample) is tuple:
        return tuple(map(plain, sample))
    return np.asarray(sample) if type(sample) is np.memmap else sample


def _outline(source: Source, arrays: dict[str, Array]) -> dict[str, Any]:
    def kept(array: Array) -> str:
        arrays[str(len(arrays))] = array
        return str(len(arrays) - 1)

    if isinstance(source, Dense):
        return {"form": source.form, "values": kept(source.array)}
    if isinstance(source, RaggedRows):
        ragged = source.ragged
        return {
            "form": ragged._form,
            "values": kept(ragged.values),
            "offsets": kept(ragged.offsets),
        }
    if isinstance(source, Encoded):
        return {"encoded": _outline(source.inputs[0], arrays)}
    if not isinstance(source, Fields):
        raise ValueError("the dataset is empty, so there is nothing to cache")
    if odd := [key for key in source.layout.keys if type(key) not in (str, int)]:
        raise TypeError(f"a cache file needs keys that are text or integers, not {odd[0]!r}")
    fields = [_outline(field, arrays) for field in source.inputs]
    container = source.layout.kind.__name__
    return {
        "container": container,
        "keys": source.layout.keys,
        "fields": fields,
        "rows": len(source),
    }


def _restored(outline: Mapping[str, Any], arrays: Mapping[str, Array]) -> Source:
    if "encoded" in outline:
        return Encoded(_restored(outline["encoded"], arrays))
    if "container" in outline:
        name, keys = outline["container"], tuple(outline["keys"])
        kind = {"dict": dict, "tuple": tuple}.get(name) or collections.namedtuple(name, keys)
        fields = [_restored(field, arrays) for field in outline["fields"]]
        return Fields(Layout(kind, keys), fields, outline["rows"])
    if "offsets" not in outline:
        return Dense(arrays[outline["values"]], outline["form"])
    ragged = Ragged(arrays[outline["values"]], arrays[outline["offsets"]])
    ragged._form = outline["form"]
    return RaggedRows(ragged)


def _open(path: Path) -> tuple[Source, dict[str, Any]]:
    try:
        # Where files cannot be locked, each rank builds the cache and replaces the others'.
        memory = map_file(Version.of(str(path), path.stat(), may_be_replaced=True))
        facts, arrays = storage.parse(memory, verify=False)
        if facts.get("cache") == FORMAT:
            return _restored(facts["columns"], arrays), facts
    except ValueError as error:
        raise ValueError(
            f"{path} is no usable cache: {error}. Delete it, or choose another path"
        ) from None
    raise ValueError(
        f"the cache {path} has format {facts.get('cache')}, and this Feedline reads format "
        f"{FORMAT}. If a newer release wrote it, upgrade"
    )


def _leaves(node: Node, across_joins: bool = True) -> list[Leaf]:
    return [each for each in node.walk(across_joins) if isinstance(each, Leaf)]


def _difference(facts: Mapping[str, Any], original: Original) -> str | None:
    if facts["structure"] != original.node.describe():
        return f"it was made from {facts['structure']}, and this is {original.node.describe()}"
    if facts.get("file sizes", original.file_sizes) != original.file_sizes:
        return "the data has changed"
    # Only data is compared, so that the nodes between may be arranged otherwise. A file without
    # "file sizes" records nothing of the inputs of a stream's joins.
    saved = [pair for pair in facts["contents"] if pair[1]]
    leaves = _leaves(original.node, across_joins="file sizes" in facts)
    stamped = [(leaf, stamp) for leaf in leaves if (stamp := leaf.stamp())]
    for (leaf, stamp), (saved_stamp, checksum) in zip(stamped, saved):
        if stamp != saved_stamp and leaf.checksum() != checksum:
            return "the data has changed"
    return None


def of_rows(source: Source, workers: Any) -> Original:
    def sample(start: int, stop: int, index: int) -> Any:
        with scan.seeded(start):
            return list(samples_of(source.take(scan.rows_from(start, stop))))[index - start]

    def first_difference(cached: Source) -> str | None:
        if (length := len(source)) != len(cached):
            return f"it has {len(cached)} rows, and the source has {length}"
        for index in sorted({(length - 1) * n // (SPOT_CHECKS - 1) for n in range(SPOT_CHECKS)}):
            start = index - index % scan.CHUNK
            # A batched map may depend on a row's neighbours, so a mismatch is tried with them.
            spans = (index, index + 1), (start, min(start + scan.CHUNK, length))
            if not any(agrees(sample(*span, index), cached, index) for span in spans):
                return f"row {index} now comes out otherwise"
        return None

    return Original(source, lambda: scan.all_samples(source, "cache", workers), first_difference)


def of_stream(node: Node, samples: Callable[[], Iterator[Any]], file_sizes: list[int]) -> Original:
    def first_difference(cached: Source) -> str | None:
        first = list(itertools.islice(samples(), SPOT_CHECKS))
        if len(first) != min(len(cached), SPOT_CHECKS):
            return f"it has {len(cached)} rows, and the stream now has another number"
        odd = (index for index, sample in enumerate(first) if not agrees(sample, cached, index))
        return next((f"row {index} now comes out otherwise" for index in odd), None)

    return Original(node, samples, first_difference, file_sizes)


def agrees(sample: Any, cached: Source, index: int) -> bool:
    (kept,) = samples_of(cached.take(scan.rows_from(index, index + 1)))
    return same(plain(sample), kept)
