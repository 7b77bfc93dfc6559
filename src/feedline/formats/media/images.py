"""A folder of images, recordings or films, with a subfolder for each class."""

import functools
import os
import re
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from feedline.batch.columns import Slices
from feedline.common.tensors import Array, Ids
from feedline.formats.core.options import Options
from feedline.formats.core.ranges import read_whole
from feedline.formats.core.reader import Reader
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table, end_to_end
from feedline.formats.media.image_classes import class_names, warn_if_not_classes
from feedline.formats.media.media_file import Objects
from feedline.io import limits
from feedline.io.file import File, file_or_absent, read_many
from feedline.io.listing import Listing
from feedline.io.urls import normal, shown
from feedline.io.zip_members import Location, Member

_EMPTY, _TOO_LARGE = "the file is empty", "the file is over the limit of 4 GiB"


class _ClassFolders(Reader):
    """Has one file for each row, labelled by its folder.

    A local recording or film is given as its path, since a decoder may need only a part of it.
    """

    seekable = True

    def __init__(self, column: str, what: str, listing: Listing, options: Options) -> None:
        """`column` holds the files, and messages call them `what`."""
        entries, self._column = listing.entries, column
        super().__init__([], [len(entries)])
        self._paths = Slices.from_strings([os.fsencode(entry.path) for entry in entries], "bytes")
        self._remote = entries[0].remote
        if any(entry.remote is not self._remote for entry in entries):
            raise ValueError(f"{what} must all be local, or all on one kind of server")
        zipped = [entry.info["file"] for entry in entries if entry.info and "file" in entry.info]
        if 0 < len(zipped) < len(entries):
            raise ValueError(
                f"{what} must all be in zip archives, or none. Join them with fl.concat"
            )
        self._zipped = _Zipped(zipped) if zipped else None
        self._sizes: Ids | None = None
        if self._remote or zipped:
            files = zipped or listing.files()
            self._sizes = np.array([file.size for file in files], np.int64)
        if self._remote:
            self._versions = Slices.from_strings([file.version for file in files], "str")
        # Corpora of speech often have folders that are not classes.
        is_labelled = (
            column == "image" or options.classes or "label" in (options.columns or ["label"])
        )
        names = class_names(listing) if is_labelled else [""] * len(entries)
        found = {*names, *map(normal, listing.empty_subfolders)} if any(names) else set()
        self.classes = options.classes or sorted(found)
        for name in sorted({*names} - {*self.classes}) if options.classes else ():
            raise ValueError(
                f"{listing.shown} has {what} of the class {name!r}, which classes lacks"
            )
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(name, 0) for name in names], np.int64)
        listed = "/".join(normal(entry.name) for entry in entries)
        self._checksum = zlib.crc32(os.fsencode(listed), zlib.crc32(self.labels.astype("<i8").data))
        kinds = {column: "bytes" if column == "image" else "file"}
        kinds |= {**({"label": "int64"} if self.classes else {}), "path": "string"}
        chosen = options.chosen(kinds, listing.shown)
        self.schema = {name: kinds[name] for name in options.columns or chosen[:-1]}
        if "label" in self.schema and not options.classes:
            warn_if_not_classes(listing, self.classes, what, column)

    def read(self, ids: Ids) -> Table:
        faults = Faults(len(ids))
        paths: list[bytes] = self._paths.pick(ids).values()
        columns: dict[str, Any] = {"label": self.labels[ids]}
        if self.schema.get(self._column) == "file" and self._sizes is None:
            columns[self._column] = Objects(list(map(os.fsdecode, paths)))
        elif self._column in self.schema:
            columns[self._column] = self._contents(ids, paths, faults)
        if "path" in self.schema:
            columns["path"] = Slices.from_strings([shown(os.fsdecode(p)) for p in paths], "str")
        return Table({name: columns[name] for name in self.schema}, faults)

    def _contents(self, ids: Ids, paths: list[bytes], faults: Faults) -> Slices:
        if self._sizes is None:
            return _load(paths, faults)
        sizes = self._sizes[ids]
        lengths = np.where(sizes <= limits.MOST_BLOCK_BYTES, sizes, 0)
        for row in np.flatnonzero(lengths == 0).tolist():
            faults.add(row, _TOO_LARGE if sizes[row] else _EMPTY)
        if self._zipped:
            images = self._zipped.read(ids, lengths > 0, faults)
        else:
            versions = self._versions.pick(ids).values()
            images = read_many(
                (File(os.fsdecode(path), length, version, self._remote), 0, length)
                for path, length, version in zip(paths, lengths.tolist(), versions)
            )
        return Slices.from_strings(images, "bytes")

    def locate(self, index: int) -> str:
        return shown(os.fsdecode(self._paths.pick(np.array([index], np.int64)).values()[0]))

    def all_files(self) -> Iterable[File]:
        if self._zipped:
            return self._zipped.archives
        paths = map(os.fsdecode, self._paths.values())
        if self._sizes is None:
            return map(file_or_absent, paths)
        listed = zip(paths, self._sizes.tolist(), self._versions.values())
        return (File(path, size, version, self._remote) for path, size, version in listed)

    def arguments(self) -> Any:
        return self._zipped and self._zipped.rows

    def identity(self) -> Ids:
        return np.array([self._checksum], np.int64)


class _Zipped:
    """Files in zip archives. Their locations are arrays, which are cheap to send to workers."""

    def __init__(self, members: list[Member]) -> None:
        numbers: dict[File, int] = {}
        for member in members:
            member.require_readable()
            numbers.setdefault(member.archive, len(numbers))
        self.archives = list(numbers)
        self.rows = np.array([(numbers[m.archive], *m.location) for m in members], np.int64)

    def read(self, ids: Ids, wanted: Array, faults: Faults) -> list[bytes]:
        rows = [(self.archives[n], Location(*rest)) for n, *rest in self.rows[ids].tolist()]
        stored = read_many(
            (archive, at.start, (at.stop - at.start) * is_wanted)
            for (archive, at), is_wanted in zip(rows, wanted.tolist())
        )
        images = [b""] * len(rows)
        for row in np.flatnonzero(wanted).tolist():
            try:
                images[row] = rows[row][1].extract(stored[row])
            except ValueError as error:
                faults.add(row, str(error))
        return images


def _load(paths: list[bytes], faults: Faults) -> Slices:
    data, lengths, sizes, errors = read_whole(paths)
    for row in np.flatnonzero((lengths == 0) | (errors != 0)).tolist():
        if errors[row]:
            problem = os.strerror(errors[row]) if errors[row] > 0 else "the file is being written"
        else:
            problem = _TOO_LARGE if sizes[row] else _EMPTY
        faults.add(row, problem)
    return end_to_end(data, lengths, "bytes")


def is_image(data: bytes) -> bool:
    return bool(re.match(_MAGIC, data, re.DOTALL))


_MAGIC = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftypavif"
_SUFFIXES = "jpg jpeg jpe jfif png webp gif bmp tif tiff ppm pgm pbm pnm jp2 avif"
_AUDIO = "wav wave flac ogg oga opus mp3 aif aiff"
_VIDEO = "mp4 m4v mov 3gp mkv webm avi mpg mpeg ts mts m2ts ogv flv wmv"


def _format(name: str, column: str, what: str, suffixes: str, **more: Any) -> Format:
    opener = functools.partial(_ClassFolders, column, what)
    return Format(name, opener, suffixes, options=("classes",), **more)


FORMATS = (
    _format("images", "image", "images", _SUFFIXES, magic=_MAGIC),
    # A folder that also holds transcripts, a table or stills was read as those before these came.
    _format("audio", "audio", "recordings", _AUDIO, is_last_resort=True),
    _format("video", "video", "films", _VIDEO, is_last_resort=True),
)
