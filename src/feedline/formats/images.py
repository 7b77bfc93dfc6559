"""A folder of images, with a subfolder for each class."""

import collections
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from feedline import _native
from feedline.common.tensors import Ids
from feedline.datasets.ragged import Ragged
from feedline.formats.detection import SPLIT
from feedline.formats.options import Options
from feedline.formats.reader import Reader
from feedline.formats.registry import Format
from feedline.formats.table import Faults, Runs, Table, end_to_end
from feedline.io import limits
from feedline.io.file import File
from feedline.io.listing import Entry, Listing, normal
from feedline.io.remote import shown
from feedline.plan.randomness import digest

_DOWNLOADS = 16


class _Images(Reader):
    """Reads one image file for each row, labelled by its folder."""

    seekable = True

    def __init__(self, listing: Listing, options: Options) -> None:
        entries = listing.entries
        super().__init__([], [len(entries)])
        self._paths = Ragged.from_list([os.fsencode(entry.path) for entry in entries])
        self._remote = entries[0].remote
        if any(entry.remote is not self._remote for entry in entries):
            raise ValueError("images must all be local, or all on one kind of server")
        if self._remote:
            with ThreadPoolExecutor(_DOWNLOADS) as pool:
                files = list(pool.map(Entry.file, entries))
            self._sizes = np.array([file.size for file in files], np.int64)
            self._versions = Ragged.from_list([file.version for file in files])
        names = _class_names(listing)
        found = {*names, *map(normal, listing.empty_subfolders)} if any(names) else set()
        self.classes = options.classes or sorted(found)
        for name in sorted({*names} - {*self.classes}) if options.classes else ():
            raise ValueError(
                f"{listing.shown} has images of the class {name!r}, which classes lacks"
            )
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = np.array([numbers.get(name, 0) for name in names], np.int64)
        listed = "/".join(normal(entry.name) for entry in entries)
        self._checksum = zlib.crc32(os.fsencode(listed), zlib.crc32(self.labels.astype("<i8").data))
        kinds = {"image": "bytes", **({"label": "int64"} if self.classes else {}), "path": "string"}
        chosen = options.chosen(kinds, listing.shown)
        self.schema = {name: kinds[name] for name in options.columns or chosen[:-1]}

    def read(self, ids: Ids) -> Table:
        faults = Faults(len(ids))
        paths: list[bytes] = self._paths._take(ids).values()
        columns: dict[str, Any] = {"label": self.labels[ids]}
        if "image" in self.schema:
            columns["image"] = self._download(ids, paths) if self._remote else _load(paths, faults)
        if "path" in self.schema:
            text = Ragged.from_list([shown(os.fsdecode(path)) for path in paths])
            columns["path"] = end_to_end(text.values, np.diff(text.offsets), "str")
        return Table({name: columns[name] for name in self.schema}, faults)

    def _download(self, ids: Ids, paths: list[bytes]) -> Runs:
        def fetch(path: bytes, size: int, version: str) -> bytes:
            limits.require_decodable(size, shown(os.fsdecode(path)))
            return File(os.fsdecode(path), size, version, self._remote).read(0, size)

        sizes, versions = self._sizes[ids], self._versions._take(ids).values()
        with ThreadPoolExecutor(_DOWNLOADS, "feedline-download") as pool:
            data = b"".join(pool.map(fetch, paths, sizes.tolist(), versions))
        return end_to_end(np.frombuffer(data, np.uint8), sizes, "bytes")

    def locate(self, index: int) -> str:
        return shown(os.fsdecode(self._paths[index]))

    def checksum(self) -> str:
        """A digest of the files' sizes only, so that no image has to be read."""
        every = np.arange(len(self), dtype=np.int64)
        return digest(
            self._sizes if self._remote else _native.file_sizes(self._paths._take(every).values())
        )

    stamp = checksum

    def identity(self) -> Ids:
        return np.array([self._checksum], np.int64)


def _load(paths: list[bytes], faults: Faults) -> Runs:
    sizes = _native.file_sizes(paths)
    lengths = np.where((sizes > 0) & (sizes <= limits.MOST_BLOCK_BYTES), sizes, 0)
    which = np.arange(len(paths), dtype=np.int64)
    data, errors = _native.read_ranges(paths, sizes, which, np.zeros_like(which), lengths)
    for row in np.flatnonzero((lengths == 0) | (errors != 0)).tolist():
        if errors[row]:
            problem = os.strerror(errors[row]) if errors[row] > 0 else "the file is being written"
        else:
            problem = "the file is over the limit of 4 GiB" if sizes[row] else "the file is empty"
        faults.add(row, problem)
    return end_to_end(data, lengths, "bytes")


def _class_names(listing: Listing) -> list[str]:
    """Each file's class: the first folder below the one the user named, or else its parent."""
    names = [
        normal(entry.matched or os.path.basename(os.path.dirname(shown(entry.path))))
        if entry.folders is None
        else normal("".join(entry.folders[:1]))
        for entry in listing.entries
    ]
    if any(names) and not all(names):
        raise ValueError(
            f"{shown(listing.entries[names.index('')].path)} lies beside the class folders, so it "
            "has no label. Move it, or read only those folders with a pattern ending in /*/*"
        )
    inner = collections.defaultdict[str, set[str]](set)
    for folders in filter(None, {entry.folders for entry in listing.entries}):
        inner[folders[0]].update(folders[1:2])
    deep = sorted(name for name, below in inner.items() if below)
    splits = [name for name in deep if SPLIT.search(name)]
    if len(splits) > (len(deep) > 2) or (len(inner) == 1 and len(inner["".join(deep)]) > 1):
        raise ValueError(
            f"the folders {splits or deep} in {listing.shown} look like splits or wrappers, not "
            "classes. Read one of them, or end the path in /* if they are the classes"
        )
    return names


def open_images(listing: Listing, options: Options) -> Reader:
    return _Images(listing, options)


def is_image(data: bytes) -> bool:
    return bool(re.match(_MAGIC, data, re.DOTALL))


_MAGIC = rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftypavif"
_SUFFIXES = "jpg jpeg jpe jfif png webp gif bmp tif tiff ppm pgm pbm pnm jp2 avif"
FORMATS = (Format("images", open_images, _SUFFIXES, _MAGIC, options=("classes",)),)
