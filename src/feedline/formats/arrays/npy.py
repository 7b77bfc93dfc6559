"""Files of one array, or of several side by side: .npy, .npz and IDX."""

import collections
import io
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.common.mapped_files import MOST_MAPPED, Version, map_file
from feedline.common.tensors import Array, Ids
from feedline.datasets.ragged import describe_rows
from feedline.formats.arrays.agreement import common_length, common_schema
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table
from feedline.io import limits
from feedline.io.compression import DEFLATE
from feedline.io.content import Content
from feedline.io.file import File, Seekable
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing

_HEADER_BYTES = 2**12
_MOST_HEADER_BYTES = 2**21
_MOST_EMPTY_ROWS = 2**28
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class _Part(NamedTuple):
    """One array in a file."""

    content: Content
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    by_columns: bool = False
    checksum: int | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def checked(self, name: str) -> "_Part":
        content = self.content
        if self.dtype.hasobject:
            raise ValueError(
                f"{name} holds pickled Python objects, which are never loaded. "
                "Save numbers or text, or use Parquet for rows of different lengths"
            )
        room = content.most_bytes
        if min(self.shape, default=0) < 0 or self.offset + self.nbytes > room:
            raise ValueError(f"{name} is truncated: it is too short for its shape {self.shape}")
        if not self.nbytes and math.prod(filter(None, self.shape)) > _MOST_EMPTY_ROWS:
            raise ValueError(f"{name} is damaged: it holds nothing, yet its shape is {self.shape}")
        if not content.is_seekable and self.shape:
            whole = self.by_columns or not self.shape[0]
            limits.require_decodable(
                self.nbytes // (1 if whole else self.shape[0]), f"a block of {name}"
            )
        return self

    def within(self, memory: Array) -> Array:
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        order: Any = "F" if self.by_columns else "C"
        offset = self.content.start + self.offset
        return np.ndarray(self.shape, self.dtype, memory, offset, order=order)

    def rows(self, first: int, stop: int) -> Array:
        row_bytes = self.nbytes // self.shape[0]
        start, size = (0, self.shape[0]) if self.by_columns else (first, stop - first)
        data = self.content.read(self.offset + start * row_bytes, size * row_bytes)
        if len(data) < size * row_bytes:
            raise ValueError(f"{self.content.file} is truncated: its shape is {self.shape}")
        order: Any = "F" if self.by_columns else "C"
        array: Array = np.ndarray((size, *self.shape[1:]), self.dtype, data, order=order)
        return array[first - start : stop - start]


class _Arrays(Reader):
    """Reads shards of arrays. Each array is a column, as is each field of a structured array."""

    def __init__(self, shards: Sequence[Mapping[str, _Part]], options: Options) -> None:
        files = [next(iter(shard.values())).content.file for shard in shards]
        schemas = list(map(_schema, shards))
        self.schema = common_schema(files, schemas, options, "join columns with fl.zip")
        self._shards = [
            {key: part for key, part in shard.items() if self.schema.keys() & _names(key, part)}
            for shard in shards
        ]
        super().__init__(files, map(_length, self._shards))
        parts = [part for shard in self._shards for part in shard.values()]
        _verify([part for part in parts if part.content.compression], list(self.schema))
        self._widest = {
            key: max((shard[key].dtype for shard in self._shards), key=lambda dtype: dtype.itemsize)
            for key in self._shards[0]
        }
        self.nbytes = sum(part.nbytes for part in parts)
        if any(part.by_columns and not part.content.is_seekable for part in parts):
            self.cuts = self.firsts
        used = {part.content.file for part in parts}
        if all(part.content.is_seekable for part in parts) and len(used) <= MOST_MAPPED:
            memory = {file: mapped(file) for file in used}
            self.tables = [
                self._table({key: p.within(memory[p.content.file]) for key, p in shard.items()})
                for shard in self._shards
            ]

    def forget_others(self, name: str) -> None:
        self._shards = [
            {key: part for key, part in shard.items() if name in _names(key, part)}
            for shard in self._shards
        ]

    def read(self, ids: Ids) -> Table:
        pieces: dict[str, list[Array]] = {}
        for number, first, stop in self.spans(ids):
            for key, part in self._shards[number].items():
                pieces.setdefault(key, []).append(part.rows(first, stop))
        return self._table({key: np.concatenate(each) for key, each in pieces.items()})

    def _table(self, arrays: dict[str, Array]) -> Table:
        columns = {}
        for key, array in arrays.items():
            array, names = array.astype(self._widest[key], copy=False), array.dtype.names
            columns.update({name: array[name] for name in names} if names else {key: array})
        return Table({name: columns[name] for name in self.schema}, Faults(0))


def mapped(file: File) -> Array:
    """The bytes of a local file, which must still be as it was listed."""
    file.require_unchanged(status := os.stat(file.path))
    return map_file(Version.of(file.path, status))


def _verify(parts: list[_Part], columns: list[str]) -> None:
    """Verifies compressed arrays up front, as training may not reach their checksums for hours."""

    def scan(file: File, progress: Progress) -> Index:
        for part in by_file[file]:
            checksum = 0
            for data, taken in part.content.pieces(limited=False):
                checksum = zlib.crc32(data, checksum)
                progress(taken)
            if part.checksum not in (None, checksum):
                raise ValueError(f"{file} is damaged: an array's checksum is wrong")
        return Index({}, {})

    by_file = collections.defaultdict(list)
    for part in parts:
        by_file[part.content.file].append(part)
    indexes(list(by_file), scan, ["arrays", columns])


def _names(key: str, part: _Part) -> Sequence[str]:
    return part.dtype.names or [key]


def _schema(shard: Mapping[str, _Part]) -> dict[str, str]:
    schema = {}
    for key, part in shard.items():
        for name in _names(key, part):
            dtype = part.dtype[name] if part.dtype.names else part.dtype
            shape = (*part.shape[1:], *dtype.shape)
            is_text = dtype.base.kind == "U" and not shape
            schema[name] = "string" if is_text else describe_rows(dtype.base, shape)
    return schema


def _length(shard: Mapping[str, _Part]) -> int:
    file = next(iter(shard.values())).content.file
    return common_length(file, {key: part.shape for key, part in shard.items()})


def _npy(content: Content, name: str) -> _Part:
    data = content.read(0, _HEADER_BYTES)
    length = int.from_bytes(data[8 : 10 if data[6:7] == b"\1" else 12], "little")
    if data.startswith(b"\x93NUMPY") and length + 12 > _HEADER_BYTES:
        if length > _MOST_HEADER_BYTES:
            raise ValueError(f"the header of {name} has {length} bytes, over the limit of 2 MiB")
        data = content.read(0, length + 12)
    head = io.BytesIO(data)
    try:
        version = np.lib.format.read_magic(head)
        read = (
            np.lib.format.read_array_header_1_0
            if version == (1, 0)
            else np.lib.format.read_array_header_2_0
        )
        shape, by_columns, dtype = read(head, _MOST_HEADER_BYTES)
    except Exception as error:
        raise ValueError(f"{name} is no .npy array: {error}") from None
    if version >= (3, 0) and dtype.names:  # Version 3 has version 2's header, in UTF-8.
        dtype.names = tuple(each.encode("latin-1").decode() for each in dtype.names)
    return _Part(content, head.tell(), dtype, shape, by_columns)


def open_npy(listing: Listing, options: Options) -> Reader:
    files = listing.files()
    shards = [{"data": _npy(Content.of(file), str(file)).checked(str(file))} for file in files]
    return _Arrays(shards, options)


def open_npz(listing: Listing, options: Options) -> Reader:
    return _Arrays([_members(entry.file(), options) for entry in listing.entries], options)


def _members(file: File, options: Options) -> dict[str, _Part]:
    try:
        stream: Any = Seekable(file.read, file.size)
        members = [
            each for each in zipfile.ZipFile(stream).infolist() if each.filename.endswith(".npy")
        ]
    except (zipfile.BadZipFile, struct.error, NotImplementedError) as error:
        raise ValueError(f"{file} is truncated, or no .npz file: {error}") from None
    parts, wanted = {}, set(options.columns or ())
    for member in members:
        key = member.filename.removesuffix(".npy")
        name = f"{key!r} in {file}"
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is compressed in a way that np.savez_compressed does not use")
        lengths = file.read(member.header_offset + 26, 4).ljust(4, b"\0")
        start = member.header_offset + 30 + sum(struct.unpack("<HH", lengths))
        compression = DEFLATE if member.compress_type else None
        stop = min(start + member.compress_size, file.size)
        part = _npy(Content(file, compression, start=start, stop=stop), name)
        part = part._replace(checksum=member.CRC)
        is_wanted = not wanted or wanted.intersection(_names(key, part))
        parts[key] = part.checked(name) if is_wanted else part
    if not parts:
        raise ValueError(f"{file} holds no arrays")
    return parts


def _idx(file: File) -> _Part:
    content = Content.of(file)
    head = content.read(0, 4 + 4 * 255)
    if (
        len(head) < 8
        or head[:2] != b"\0\0"
        or head[2] not in _IDX_TYPES
        or len(head) < 4 + 4 * head[3]
    ):
        raise ValueError(f"{file} is no IDX file: it begins with {head[:8]!r}")
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return _Part(content, 4 + 4 * len(shape), np.dtype(_IDX_TYPES[head[2]]), shape).checked(
        str(file)
    )


def open_idx(listing: Listing, options: Options) -> Reader:
    """Files pair up by name, as train-images-idx3-ubyte does with train-labels-idx1-ubyte."""
    shards: dict[str, dict[str, _Part]] = {}
    for entry in listing.entries:
        part = _idx(entry.file())
        name = re.sub(r"images?|labels?|idx\d.*|\.(gz|zstd?|lz4|bz2|xz)$", "", entry.name.lower())
        shard = shards.setdefault(entry.path.removesuffix(entry.name) + name, {})
        key = "label" if len(part.shape) == 1 or "label" in entry.name.lower() else "image"
        if shard.setdefault(key, part) is not part:
            raise ValueError(f"both {shard[key].content.file} and {entry.file()} hold {key}s")
    return _Arrays([dict(sorted(shard.items())) for shard in shards.values()], options)


FORMATS = (
    Format("npy", open_npy, "npy", rb"\x93NUMPY"),
    Format("npz", open_npz, "npz", rb"PK\x03\x04.{26}[^\0]{1,200}\.npy"),
    Format(
        "idx",
        open_idx,
        "idx",
        rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x05]",
        names=r"idx\d-(u?byte|int|float|double|short)",
    ),
)
