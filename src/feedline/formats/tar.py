"""WebDataset shards: the members whose names agree up to the first dot make one sample."""

import re
import tarfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.datasets.ragged import Ragged
from feedline.formats.options import NO_FILL, Options
from feedline.formats.ranges import read_ranges
from feedline.formats.reader import Reader
from feedline.formats.registry import Format
from feedline.formats.table import Faults, Runs, Table, check_text, end_to_end, numbered, pick
from feedline.io import limits
from feedline.io.content import Content
from feedline.io.file import File, Seekable
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing

_KEY = "__key__"
_KINDS = {"cls": "int64", "txt": "string", "text": "string", "json": "string"}
_PICTURES = {"jpg", "jpeg", "png", "webp", "gif", "bmp"}
_NO_SAMPLE = re.compile(
    r"__[^/]*__/|(.*/)?(__MACOSX/|(README|readme|Readme|LICEN[SC]E|NOTICE|CHANGELOG)"
    r"\.(md|txt|rst|html)$)"
)


def split_name(name: str) -> tuple[str, str] | None:
    """A member's sample key and field, or None if it is part of no sample.

    Hidden files, names without a suffix, a README and folders like `__meta__` are left out.
    """
    name = name.removeprefix("./")
    if not name.isascii():  # Bytes that are not UTF-8 are written out, as in caf\xe9.
        name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    if not (stem and field) or _NO_SAMPLE.match(name):
        return None
    return folder + slash + stem, field.lower()


def field_kind(field: str) -> str:
    """The field's type in a schema: "int64", "string" or "bytes"."""
    return _KINDS.get(field.rpartition(".")[2], "bytes")


def _members(content: Content, progress: Progress) -> Iterator[tarfile.TarInfo]:
    def read(start: int, length: int) -> bytes:
        if length > limits.MOST_LINE_BYTES:
            raise limits.long_line(f"a header in {content.file}")
        return content.read(start, length)

    stream: Any = Seekable(read, ahead=2**13 if content.is_seekable else 2**16)
    try:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                limits.require_decodable(member.size, f"{member.name} in {content.file}")
                taken = content.taken if content.compression else member.offset
                content.require_modest(member.offset, taken)
                progress(taken)
                yield member
            end = archive.offset
    except tarfile.TarError as error:
        raise ValueError(f"{content.file} is truncated, or no tar file: {error}") from None
    # tarfile takes a damaged header, or the end of the data, for the end of the archive.
    rest = content.read(end, 2**16)
    if len(rest) < tarfile.BLOCKSIZE or any(rest[: 2 * tarfile.BLOCKSIZE]):
        raise ValueError(f"{content.file} is truncated or damaged, after byte {end}")
    if b"ustar" in rest:
        raise ValueError(f"{content.file} holds several archives end to end. Keep them apart")


def _scan(file: File, progress: Progress) -> Index:
    content = Content.of(file)
    rows: dict[str, int] = {}
    fields: dict[str, dict[int, tuple[int, int]]] = {}
    stored: dict[str, tuple[int, int]] = {}
    for member in _members(content, progress):
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, field = name.partition(".")
        if member.isreg() and not member.issparse():
            stored[member.name] = member.offset_data, member.size
        if member.isdir() or not (stem and field) or "__MACOSX" in folder:
            continue
        if (place := stored.get(member.linkname if member.islnk() else member.name)) is None:
            raise ValueError(f"{member.name} in {file} is not a plain file. Pack with tar -h")
        row = rows.setdefault(folder + slash + stem, len(rows))
        if fields.setdefault(field.lower(), {}).setdefault(row, place) is not place:
            raise ValueError(f"{file} holds {member.name} twice")
        if len(fields) > limits.MOST_KEYS:
            raise ValueError(f"{file} has over {limits.MOST_KEYS} suffixes. Keys must have no dots")
    keys = Ragged.from_list(list(rows) or [""])
    arrays = {"keys": keys.values, "key offsets": keys.offsets[: len(rows) + 1]}
    for field, places in fields.items():
        ranges = arrays[f".{field}"] = np.full((len(rows), 2), -1, np.int64)
        ranges[list(places)] = list(places.values())
    return Index({"compression": content.compression}, arrays)


class _Shards(Reader):
    """Reads tar shards, with a row for each sample key and a column for each suffix."""

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        found = indexes(files, _scan, "tar")
        self._keys = [_keys(index) for index in found]
        super().__init__(files, (len(keys.starts) for keys in self._keys))
        self._contents = [Content(f, index.facts["compression"]) for f, index in zip(files, found)]
        self.seekable = all(content.is_seekable for content in self._contents)
        self._options = options
        ranges = _fields(found)
        if len(numbered_fields := [name for name in ranges if name[0].isdigit()]) > len(self):
            checks.warn(
                f"A sample's key ends at the first dot of a name, so {listing.shown} has only "
                f"{len(self)} samples, with fields like {numbered_fields[0]!r}. Rename them"
            )
        chosen = options.chosen([_KEY, *ranges], listing.shown)
        self._ranges = {name: ranges[name] for name in chosen if name != _KEY}
        self.schema = {name: _KINDS.get(name.rpartition(".")[2], "bytes") for name in chosen}
        self.schema.update({_KEY: "string"} if _KEY in chosen else {})
        sizes = (int(part[:, 1].sum()) for each in self._ranges.values() for part in each)
        self.nbytes = sum(sizes) + 64 * len(self)

    def read(self, ids: Ids) -> Table:
        (which, rows), faults = self.split(ids), Faults(len(ids))
        columns = {name: self._field(name, which, rows, faults) for name in self.schema}
        return Table(columns, faults)

    def _field(self, name: str, which: Ids, rows: Ids, faults: Faults) -> Any:
        if name == _KEY:
            numbers, which = numbered(which, len(self.files))
            keys = pick([self._keys[number] for number in numbers], which, rows)
            assert isinstance(keys, Slices) and keys.lengths is not None
            return end_to_end(keys.joined(), keys.lengths, "str")
        data, lengths = read_ranges(self._contents, self._ranges[name], which, rows)
        absent, fill, kind = lengths < 0, self._options.fill_for((name,)), self.schema[name]
        runs = end_to_end(data, np.maximum(lengths, 0), "str" if kind == "string" else "bytes")
        if kind == "string":
            check_text(runs, faults, f"its .{name}")
        if absent.any() and (fill is NO_FILL or (kind == "int64" and not isinstance(fill, int))):
            faults.add(absent, f"column {name!r} has no member. Give fill, or choose columns")
        if kind == "int64":
            return _integers(runs, absent, fill, faults)
        if absent.any() and isinstance(fill, str | bytes):
            filler = np.frombuffer(fill.encode() if isinstance(fill, str) else fill, np.uint8)
            runs.starts[absent], runs.lengths[absent] = len(data), len(filler)
            return runs._replace(values=np.concatenate([data, filler]))
        return runs

    def place(self, file: int, row: int) -> str:
        values, starts, lengths, _ = self._keys[file]
        key = values[starts[row] : starts[row] + lengths[row]].tobytes().decode(errors="replace")
        return f"{self.files[file]}, row {row} ({key})"


def _keys(index: Index) -> Runs:
    offsets = index.arrays["key offsets"]
    return Runs(index.arrays["keys"], offsets[:-1], np.diff(offsets), "str")


def _fields(found: list[Index]) -> dict[str, list[Array]]:
    """Each field's byte ranges by shard. Mixed image suffixes, one per sample, become "image"."""
    names = dict.fromkeys(name[1:] for index in found for name in index.arrays if name[0] == ".")
    absent = [np.broadcast_to(np.int64(-1), (len(i.arrays["key offsets"]) - 1, 2)) for i in found]
    fields = {
        name: [index.arrays.get(f".{name}", none) for index, none in zip(found, absent)]
        for name in names
    }
    pictures = [name for name in fields if name in _PICTURES]
    shards = list(zip(*map(fields.__getitem__, pictures)))
    if len(pictures) > 1 and all(np.all(sum(r[:, 1] >= 0 for r in each) <= 1) for each in shards):
        fields = {name: each for name, each in fields.items() if name not in pictures}
        fields.setdefault("image", [np.max(each, axis=0) for each in shards])
    return fields


def _integers(runs: Runs, absent: Array, fill: Any, faults: Faults) -> Array:
    numbers = np.full(len(absent), fill if isinstance(fill, int) else 0, np.int64)
    for row in np.flatnonzero(~absent).tolist():
        text = runs.values[runs.starts[row] :][: runs.lengths[row]].tobytes()
        try:
            numbers[row] = int(text)
        except (ValueError, OverflowError):
            faults.add(row, f"its class is {text[:40]!r}, not an integer")
    return numbers


def open_tar(listing: Listing, options: Options) -> Reader:
    return _Shards(listing, options)


FORMATS = (Format("tar", open_tar, "tar tgz", rb".{257}ustar"),)
