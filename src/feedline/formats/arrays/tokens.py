"""Files of token ids: raw as nanoGPT writes them, llm.c's, and Megatron's .bin and .idx pairs."""

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.mapped_files import MOST_MAPPED
from feedline.common.tensors import Ids
from feedline.datasets.ragged import describe_rows
from feedline.formats.arrays.npy import mapped
from feedline.formats.core import detection
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader, differing
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table
from feedline.io import limits
from feedline.io.concurrency import concurrently
from feedline.io.file import File
from feedline.io.listing import Entry, Listing

# llm.c's header is 256 int32: the magic number, the version, the count of tokens, and zeros.
_LLMC_TYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_COMPRESSED = (".gz", ".zst", ".xz", ".bz2", ".lz4")


class _Shard(NamedTuple):
    """One file's tokens, and where each row lies among them."""

    file: File
    dtype: np.dtype[Any]
    starts: Ids
    """Counted in tokens from the beginning of the file."""
    lengths: Ids


class _Tokens(Reader):
    """Maps local files. Those behind a URL are read in blocks of whole rows."""

    def __init__(self, shards: Sequence[_Shard]) -> None:
        super().__init__([each.file for each in shards], (len(each.starts) for each in shards))
        self._shards, self._dtype = shards, shards[0].dtype
        for shard in shards:
            if shard.dtype != self._dtype:
                how = f"the tokens are {self._dtype} in one and {shard.dtype} in the other"
                raise differing(shards[0].file, shard.file, how, "write them with one dtype")
        self.schema = {"tokens": describe_rows(self._dtype, ("*",))}
        self._counts = np.array([each.lengths.sum() for each in shards], np.int64)
        self.nbytes = int(self._counts.sum()) * self._dtype.itemsize
        if len(shards) <= MOST_MAPPED and not any(file.remote for file in self.files):
            self.tables = [self._table(mapped(s.file), s.starts, s.lengths) for s in shards]
            return
        for shard in shards:
            longest = int(shard.lengths.max(initial=0)) * self._dtype.itemsize
            limits.require_decodable(longest, f"a row of {shard.file}")

    def _table(self, data: Any, starts: Ids, lengths: Ids) -> Table:
        values = np.ndarray(len(data) // self._dtype.itemsize, self._dtype, data)
        return Table({"tokens": Slices((values,), starts, lengths)}, Faults(len(starts)))

    def read(self, ids: Ids) -> Table:
        size = self._dtype.itemsize
        pieces, starts, lengths, taken = [], [], [], 0
        for number, first, stop in self.spans(ids):
            shard, own = self._shards[number], slice(first, stop)
            low, high = shard.starts[own].min(), (shard.starts[own] + shard.lengths[own]).max()
            pieces.append(shard.file.read(int(low) * size, int(high - low) * size))
            starts.append(shard.starts[own] - low + taken)
            lengths.append(shard.lengths[own])
            taken += high - low
        return self._table(b"".join(pieces), np.concatenate(starts), np.concatenate(lengths))

    def arguments(self) -> Any:
        return [(each.starts, each.lengths) for each in self._shards[: len(self.files)]]

    def identity(self) -> Ids:
        return np.concatenate([self.firsts, self._counts[: len(self.files)]])


def _whole_file(file: File, dtype: np.dtype[Any] | None) -> _Shard:
    head, start = file.read(0, 12), 0
    if len(head) == 12 and (kind := _LLMC_TYPES.get(head[:8])):
        dtype, start, count = np.dtype(kind), _LLMC_HEADER_BYTES, struct.unpack("<i", head[8:])[0]
        if count < 0 or start + count * dtype.itemsize != file.size:
            raise ValueError(
                f"{file} is truncated or damaged: its header gives {count} tokens of {dtype}, "
                f"and it has {file.size} bytes"
            )
    elif dtype is None:
        raise ValueError(
            f"{file} has no header and no .idx file, so the type of its tokens is unknown. "
            "Give it, as in dtype='uint16' for nanoGPT's files"
        )
    elif file.size % dtype.itemsize:
        raise ValueError(f"{file} has {file.size} bytes, which is no whole number of {dtype}")
    starts, lengths = np.array([[start], [file.size - start]], np.int64) // dtype.itemsize
    return _Shard(file, dtype, starts, lengths)


def _pair(file: File, index: File) -> _Shard:
    size = _MEGATRON_HEADER.size
    magic, version, code, count, bounds = _MEGATRON_HEADER.unpack(
        index.read(0, size).ljust(size, b"\0")
    )
    if magic != _MEGATRON or version != 1 or code not in _MEGATRON_TYPES:
        raise ValueError(f"{index} is no Megatron index of version 1 with integer tokens")
    # An index of several modalities ends in one more byte for each sequence.
    if index.size - (size + 12 * count + 8 * bounds) not in (0, count):
        raise ValueError(f"{index} is truncated or damaged: it should list {count} sequences")
    dtype, data = np.dtype(_MEGATRON_TYPES[code]), index.read(size, 12 * count)
    lengths = np.frombuffer(data, "<i4", count).astype(np.int64)
    starts, odd = np.divmod(np.frombuffer(data, "<i8", count, 4 * count), dtype.itemsize)
    fits = (odd == 0) & (starts >= 0) & (lengths >= 0)
    for row in np.flatnonzero(~fits | (starts > file.size // dtype.itemsize - lengths))[:1]:
        raise ValueError(
            f"{file} is truncated, or {index} is not its index: sequence {row} lies outside it"
        )
    return _Shard(file, dtype, starts, lengths)


def _beside(entry: Entry, suffix: str) -> Entry:
    """The other file of a pair."""
    path = re.sub(r"\.(bin|idx)(?=$|\?)", suffix, entry.path, count=1)
    return entry._replace(path=path, info=None)


def _index_of(entry: Entry) -> File | None:
    try:
        return _beside(entry, ".idx").file() if entry.name.endswith(".bin") else None
    except (FileNotFoundError, PermissionError):  # A bucket may refuse what does not exist.
        return None


def _token_files(entries: Sequence[Entry]) -> list[Entry]:
    """Each .idx stands for its .bin, and a folder's other files are left out."""
    if not any(entry.name.endswith((".bin", ".idx")) for entry in entries):
        return list(entries)
    found: dict[str, Entry] = {}
    for entry in entries:
        if entry.name.endswith(".idx"):
            found.setdefault((entry := _beside(entry, ".bin")).path, entry)
        elif entry.is_named or re.search(r"\.bin(\.\w+)?$", entry.name):
            found[entry.path] = entry
    return list(found.values())


def _claim(listing: Listing) -> list[Entry] | None:
    """Megatron's pairs, whose .idx would otherwise be taken for MNIST's format."""
    first = next((e for e in listing.entries if e.name.endswith((".bin", ".idx"))), None)
    others = {detection.by_name(entry.name) for entry in listing.entries} if first else set()
    if first is None or others - {None, "idx", "text", "jsonl"}:
        return None
    index = first.file() if first.name.endswith(".idx") else _index_of(first)
    if index is None or index.read(0, len(_MEGATRON)) != _MEGATRON:
        return None
    entries = _token_files(listing.entries)
    detection.warn_if_unrelated(listing, "tokens", entries)
    return entries


def _checked_dtype(given: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iu" or not dtype.isnative:
        raise ValueError(f"dtype must be an integer type like 'uint16', not {checks.brief(given)}")
    return dtype


def open_tokens(listing: Listing, options: Options) -> Reader:
    def shard_of(entry: Entry) -> _Shard:
        if entry.name.lower().endswith(_COMPRESSED):
            raise ValueError(f"{entry.file()} is compressed, and token files are mapped. Unpack it")
        file, index = entry.file(), _index_of(entry)
        shard = _pair(file, index) if index else _whole_file(file, dtype)
        if dtype is not None and shard.dtype != dtype:
            raise ValueError(f"dtype is {dtype}, but {file} holds {shard.dtype}. Leave dtype out")
        return shard

    dtype = None if options.dtype is None else _checked_dtype(options.dtype)
    options.chosen(["tokens"], listing.shown)
    entries = _token_files(listing.entries)
    each = concurrently if any(entry.remote for entry in entries) else map
    return _Tokens(list(each(shard_of, entries)))


# No suffix, as .bin says nothing of what a file holds.
_MAGIC = b"|".join(map(re.escape, _LLMC_TYPES))
FORMATS = (Format("tokens", open_tokens, magic=_MAGIC, options=("dtype",), claim=_claim),)
