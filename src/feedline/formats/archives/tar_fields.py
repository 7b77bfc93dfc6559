"""Makes columns of the members of tar samples, and cuts a shard into chunks for a stream."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from feedline.batch.columns import Slices
from feedline.common.tensors import Array, Ids
from feedline.formats.archives.tar_members import Archive, Sample
from feedline.formats.core.chunks import CHUNK_BYTES, Chunk, Chunks
from feedline.formats.core.options import NO_FILL, Options, fill_bytes
from feedline.formats.core.table import Column, Faults, Table
from feedline.formats.text.encoding import checked_utf8
from feedline.io.file import File
from feedline.io.listing import Listing

KEY = "__key__"
PICTURES = {"jpg", "jpeg", "png", "webp", "gif", "bmp"}
_KINDS = {"cls": "int64", "txt": "string", "text": "string", "json": "string"}


def field_kind(field: str) -> str:
    """The field's type in a schema: "int64", "string" or "bytes"."""
    return _KINDS.get(field.rpartition(".")[2], "bytes")


def to_column(
    name: str,
    data: Array,
    starts: Ids,
    lengths: Ids,
    fill: Any,
    faults: Faults,
    cause: str | None = None,
) -> Column:
    """The column of the members that lie there in `data`. An absent one has the length -1.

    `cause` explains why members are absent, if that is known.
    """
    absent, kind = lengths < 0, field_kind(name)
    if absent.any():
        if fill is NO_FILL or (kind == "int64" and not isinstance(fill, int)):
            advice = f": {cause}" if cause else f". Give fill={{{name!r}: ...}}, or choose columns"
            faults.add(absent, f"column {name!r} has no member{advice}")
        filler = fill_bytes(fill)
        starts = np.where(absent, len(data), starts)
        lengths = np.where(absent, len(filler), lengths)
        data = np.concatenate([data, np.frombuffer(filler, np.uint8)]) if filler else data
    if kind == "string":
        return checked_utf8(Slices((data,), starts, lengths, "str"), faults, f"its .{name}")
    members = Slices((data,), starts, lengths, "bytes")
    return _integers(name, members, absent, fill, faults) if kind == "int64" else members


def _integers(name: str, members: Slices, absent: Array, fill: Any, faults: Faults) -> Array:
    numbers = np.full(len(absent), fill if isinstance(fill, int) else 0, np.int64)
    texts = members.values()
    for row in np.flatnonzero(~absent).tolist():
        try:
            numbers[row] = int(texts[row])
        except (ValueError, OverflowError):
            faults.add(row, f"its class {name!r} is {texts[row][:40]!r}, not an integer")
    return numbers


class _StreamedShard:
    """Decodes the samples of a shard that was not scanned.

    Every sample must have the fields that those of the first chunk have. Any others stay its own.
    """

    def __init__(self, file: File, options: Options, head: Iterable[Sample]) -> None:
        self._file, self._options = file, options
        layouts = dict.fromkeys(tuple(fields) for _, _, fields in head)
        self._usual = dict.fromkeys(field for layout in layouts for field in layout)
        self._has_one_picture = all(len(PICTURES.intersection(each)) <= 1 for each in layouts)
        self._columns = functools.cache(self._columns_for)

    def _columns_for(self, fields: tuple[str, ...]) -> tuple[str, ...]:
        if self._options.columns:
            return tuple(self._options.columns)
        # One kind of picture stands in for the others.
        spared = PICTURES if self._has_one_picture and PICTURES.intersection(fields) else set()
        usual = (name for name in self._usual if name in fields or name not in spared)
        return tuple(dict.fromkeys([KEY, *usual, *fields]))

    def chunks(self, archive: Archive, samples: list[Sample]) -> Iterable[Chunk]:
        """One chunk, unless the samples' columns differ."""
        for names, group in itertools.groupby(samples, lambda each: self._columns(tuple(each[2]))):
            alike = list(group)
            start, stop = alike[0][0], max(map(sum, alike[-1][2].values()))
            decode = functools.partial(self._decode, names, alike, archive.take(start, stop))
            yield Chunk(start, decode, functools.partial(self._locate, alike))

    def _locate(self, samples: list[Sample], row: int) -> str:
        return f"{self._file}, sample {samples[row][1]}"

    def _decode(self, names: Iterable[str], samples: list[Sample], pieces: list[Array]) -> Table:
        data, faults, options = np.concatenate(pieces), Faults(len(samples)), self._options
        columns, first = {}, samples[0][0]
        for name in names:
            if name == KEY:
                columns[name] = Slices.from_strings([key for _, key, _ in samples], "str")
                continue
            find = _picture if name == "image" else dict.get
            found = [find(fields, name) or (first, -1) for _, _, fields in samples]
            starts, lengths = np.fromiter(itertools.chain(*found), np.int64).reshape(-1, 2).T
            is_known = name in self._usual or (name == "image" and PICTURES & self._usual.keys())
            fill = options.fill_for((name,)) if is_known or name in options.named_fills else NO_FILL
            columns[name] = to_column(name, data, starts - first, lengths, fill, faults)
        return Table(columns, faults)


def _picture(fields: dict[str, tuple[int, int]], name: str) -> tuple[int, int] | None:
    """The member `name`, or else the sample's only picture."""
    pictures = PICTURES & fields.keys()
    return fields.get(name) or (fields[pictures.pop()] if len(pictures) == 1 else None)


def _runs(archive: Archive) -> Generator[list[Sample], None, None]:
    """The samples, about a megabyte at a time."""
    run: list[Sample] = []
    with contextlib.closing(archive.samples()) as samples:
        for sample in samples:
            if run and sample[0] - run[0][0] >= CHUNK_BYTES:
                yield run
                run = []
            run.append(sample)
    if run:
        yield run


def split_tar(listing: Listing, options: Options, start: int | None) -> Chunks:
    """A chunk's start is the offset of its first header. A sample's members must be neighbours."""
    (file,) = listing.files()
    file, shard = dataclasses.replace(file, is_read_once=True), None
    if start:
        with contextlib.closing(_runs(Archive(file, lambda _: None, 0))) as runs:
            shard = _StreamedShard(file, options, next(runs, ()))
    archive = Archive(file, lambda _: None, start or 0)
    with contextlib.closing(_runs(archive)) as runs:
        for run in runs:
            shard = shard or _StreamedShard(file, options, run)
            yield from shard.chunks(archive, run)
