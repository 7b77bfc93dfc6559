"""WebDataset shards: the members whose names agree up to the first dot make one sample."""

import collections
import copy
import re
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Slices, offsets_of
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.formats.archives.tar_fields import KEY, PICTURES, field_kind, split_tar, to_column
from feedline.formats.archives.tar_members import Archive
from feedline.formats.core.options import Options
from feedline.formats.core.ranges import read_fields
from feedline.formats.core.reader import Reader
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table, end_to_end, pick
from feedline.formats.media.media_file import Extent, Objects
from feedline.io import limits
from feedline.io.content import Content
from feedline.io.file import File
from feedline.io.index import Index, Progress, current_indexes
from feedline.io.listing import Listing

_WORTH_SEEKING = 2**17
_MAYBE_NO_SAMPLE = rb"__/|(?i:readme)|LICEN[SC]E|NOTICE|CHANGELOG"


def _scan(file: File, progress: Progress) -> Index:
    archive, keys, count = Archive(file, progress), list[str](), 0
    rows: dict[str, int] = {}
    fields: dict[str, dict[int, tuple[int, int]]] = {}
    for _, key, sample in archive.samples():
        # A key that comes back adds to its sample, unless it repeats a field: then it is another.
        if key not in rows or any(rows[key] in fields.get(field, ()) for field in sample):
            rows[key] = len(keys)
            keys.append(key)
        for field, place in sample.items():
            fields.setdefault(field, {})[rows[key]] = place
        count += len(sample)
        if len(fields) > limits.MOST_KEYS or len(fields) * len(keys) > max(2**22, 64 * count):
            raise ValueError(
                f"{file} has too many suffixes: {len(fields):,} in its first {len(keys):,} "
                "samples. Keys must have no dots"
            )
    text = Slices.from_strings(keys, "str")
    arrays = {"keys": text.flat, "key offsets": np.append(text.starts, len(text.flat))}
    for field, places in fields.items():
        ranges = arrays[f".{field}"] = np.full((len(keys), 2), -1, np.int64)
        ranges[list(places)] = list(places.values())
    return Index({"compression": archive.compression, "rules": 2}, arrays)


def _is_outdated(index: Index) -> bool:
    """An index without "rules" may list a README or `__meta__` as a sample."""
    keys = index.arrays["keys"].data
    return "rules" not in index.facts and bool(re.search(_MAYBE_NO_SAMPLE, keys))


class Shards(Reader):
    """Reads tar shards, with a row for each sample key and a column for each suffix."""

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        found = current_indexes(files, _scan, "tar", _is_outdated, ["tar", 2])
        self._keys = [_keys(index) for index in found]
        super().__init__(files, (len(keys.starts) for keys in self._keys))
        self._contents = [Content(f, index.facts["compression"]) for f, index in zip(files, found)]
        self.seekable = all(content.is_seekable for content in self._contents)
        self._options = options
        self._unread: str | None = None
        ranges = _fields(found)
        self._dotted = _dotted(ranges)
        if len(numbered_fields := [name for name in ranges if name[0].isdigit()]) > len(self):
            checks.warn(
                f"A sample's key ends at the first dot of a name, so {listing.shown} has only "
                f"{len(self)} samples, with fields like {numbered_fields[0]!r}. Rename them"
            )
        elif self._dotted and options.fill is not None:
            checks.warn(f"In {listing.shown}, {next(iter(self._dotted.values()))}")
        chosen = options.chosen([KEY, *ranges], listing.shown)
        if options.columns is None and options.fill is None and not self._dotted:
            chosen = self._in_every_shard(ranges)
        self._ranges = {name: ranges[name] for name in chosen if name != KEY}
        self.schema = {name: field_kind(name) for name in chosen}
        self.schema.update({KEY: "string"} if KEY in chosen else {})
        sizes = (int(part[:, 1].sum()) for each in self._ranges.values() for part in each)
        self.nbytes = sum(sizes) + 64 * len(self)

    def _in_every_shard(self, ranges: dict[str, list[Array]]) -> list[str]:
        """The columns, less those that a whole shard lacks, since none of its rows would read."""
        lacking = {
            name: file
            for name, parts in ranges.items()
            for file, part in zip(self.files, parts)
            if len(part) and part[:, 1].max() < 0
        }
        if not lacking or len(lacking) == len(ranges):
            return [KEY, *ranges]
        name, file = next(iter(lacking.items()))
        checks.warn(
            f"{file} has no .{name} members, so the columns {list(lacking)[:20]} are left out. "
            f"To keep them, give fill, as in fill={{{name!r}: ''}}; or choose with columns="
        )
        return [KEY, *(name for name in ranges if name not in lacking)]

    def forget_others(self, name: str) -> None:
        self._ranges = {key: each for key, each in self._ranges.items() if key == name}

    def giving_extents(self, name: Any) -> "Shards":
        """A reader that gives this column as `Extent`s, if its members are large and local."""
        if not self.seekable or self.schema.get(name) != "bytes":
            return self
        sizes = np.concatenate([part[:, 1] for part in self._ranges[name]])
        if sizes.min() < 0 or sizes.mean() < _WORTH_SEEKING:
            return self
        other = copy.copy(self)
        other._unread = name
        return other

    def read(self, ids: Ids) -> Table:
        faults = Faults(len(ids))
        ranges = {name: each for name, each in self._ranges.items() if name != self._unread}
        fields = read_fields(self._contents, list(ranges.values()), self.firsts, ids)
        columns = {
            name: self._column(name, data, lengths, faults)
            for name, (data, lengths) in zip(ranges, fields)
        }
        if name := self._unread:
            places = zip(*(each.tolist() for each in self.split(ids)))
            columns[name] = Objects(
                [Extent(self.files[f], *self._ranges[name][f][row].tolist()) for f, row in places]
            )
        if KEY in self.schema:
            numbers, which, rows = _native.locate(self.firsts, ids)
            keys = pick([self._keys[number] for number in numbers], which, rows)
            assert isinstance(keys, Slices) and keys.lengths is not None
            columns[KEY] = end_to_end(keys.joined(), keys.lengths, "str")
        return Table({name: columns[name] for name in self.schema}, faults)

    def _column(self, name: str, data: Array, lengths: Ids, faults: Faults) -> Any:
        starts = offsets_of(np.maximum(lengths, 0))[:-1]
        fill, cause = self._options.fill_for((name,)), self._dotted.get(name)
        return to_column(name, data, starts, lengths, fill, faults, cause)

    def place(self, file: int, row: int) -> str:
        (key,) = self._keys[file].pick(slice(row, row + 1)).values()
        return f"{self.files[file]}, row {row} ({key})"


def _keys(index: Index) -> Slices:
    return Slices.from_offsets(index.arrays["keys"], index.arrays["key offsets"], "str")


def _fields(found: list[Index]) -> dict[str, list[Array]]:
    """Each field's byte ranges by shard. Mixed image suffixes, one per sample, become "image"."""
    names = dict.fromkeys(name[1:] for index in found for name in index.arrays if name[0] == ".")
    absent = [np.broadcast_to(np.int64(-1), (len(i.arrays["key offsets"]) - 1, 2)) for i in found]
    fields = {
        name: [index.arrays.get(f".{name}", none) for index, none in zip(found, absent)]
        for name in names
    }
    pictures = [name for name in fields if name in PICTURES]
    shards = list(zip(*map(fields.__getitem__, pictures)))
    if len(pictures) > 1 and _are_exclusive([fields[name] for name in pictures]):
        fields = {name: each for name, each in fields.items() if name not in pictures}
        fields.setdefault("image", [np.max(each, axis=0) for each in shards])
    return fields


def _dotted(fields: dict[str, list[Array]]) -> dict[str, str]:
    """Explains fields like "0.mp3" beside "mp3": they end alike, and no sample has two of them."""
    by_suffix, found = collections.defaultdict(list), dict[str, str]()
    for name in fields:
        by_suffix[name.rpartition(".")[2]].append(name)
    for names in by_suffix.values():
        if len(names) > 1 and _are_exclusive([fields[name] for name in names]):
            cause = (
                f"a key ends at the first dot of a name, so {names[0]!r} and {names[1]!r} are "
                "different columns. Rename the members that have a dot within their key"
            )
            found.update(dict.fromkeys(names, cause))
    return found


def _are_exclusive(fields: list[list[Array]]) -> bool:
    return all(np.all(sum(part[:, 1] >= 0 for part in shard) <= 1) for shard in zip(*fields))


FORMATS = (Format("tar", Shards, "tar tgz tzst tbz2 txz", rb".{257}ustar", split=split_tar),)
