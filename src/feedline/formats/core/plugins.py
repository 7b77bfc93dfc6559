"""Formats that other packages add, through the entry point `feedline.formats`."""

import dataclasses
import functools
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.ragged import Ragged
from feedline.formats.core.chunks import by_blocks
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader, differing
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table
from feedline.io.content import Content
from feedline.io.file import File
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """A format for `fl.read`. A package names one under the entry point `feedline.formats`.

    The entry point's name is the format's. Feedline lists, fetches and decompresses the files,
    and shuffles them as blocks.

    read: takes a binary file and returns its columns by name. A column is an array with a row for
        each sample, or a list of strings, of bytes or of flat arrays.
    suffixes: such as `[".rec"]`.
    magic: the bytes that such a file begins with.
    version: change it when `read` changes, so that files are indexed again.
    """

    read: Callable[[BinaryIO], Mapping[str, Any]]
    suffixes: Sequence[str] = ()
    magic: bytes | None = None
    version: int = 1


def installed() -> Iterator[Format]:
    from importlib import metadata

    for point in metadata.entry_points(group="feedline.formats"):
        try:
            if not isinstance(plugin := point.load(), FileFormat):
                raise TypeError(f"it is {checks.brief(plugin)}, not a feedline.formats.FileFormat")
        except Exception as error:  # One broken package must not stop all reading.
            checks.warn(f"The format {point.name!r}, from {point.value}, is left out: {error!r}")
            continue
        suffixes = " ".join(each.lower().lstrip(".") for each in plugin.suffixes)
        magic = plugin.magic and re.escape(plugin.magic)
        opener = functools.partial(_WholeFiles, point.name, plugin)
        yield Format(point.name, opener, suffixes, magic, split=by_blocks(opener), is_plugin=True)


class _WholeFiles(Reader):
    """Each file is decoded whole, and is a block."""

    joins_parts = False

    def __init__(self, name: str, plugin: FileFormat, listing: Listing, options: Options) -> None:
        self._name, self._plugin, files = name, plugin, listing.files()
        found = [each.facts for each in indexes(files, self._scan, [name, plugin.version])]
        super().__init__(files, (facts["rows"] for facts in found))
        chosen = options.chosen(found[0]["schema"], str(files[0]))
        self.schema = {column: found[0]["schema"][column] for column in chosen}
        for file, facts in zip(files, found):
            for column in (c for c in chosen if facts["schema"].get(c) != self.schema[c]):
                raise differing(files[0], file, f"they disagree on the column {column!r}")
        self.cuts, self.nbytes = self.firsts, sum(facts["bytes"] for facts in found)

    def arguments(self) -> Any:
        return self._plugin.read

    def _columns(self, file: File) -> dict[str, Any]:
        data = io.BytesIO(b"".join(piece for piece, _ in Content.of(file).pieces()))
        with checks.blaming(f"by the format {self._name!r} on {file}"):
            columns = dict(self._plugin.read(data))
            if len(lengths := set(map(len, columns.values()))) != 1:
                raise ValueError(f"its columns must have one length, not {sorted(lengths)}")
            return {name: _column(values) for name, values in columns.items()}

    def _scan(self, file: File, progress: Progress) -> Index:
        facts: dict[str, Any] = {"schema": {}, "bytes": 0}
        for name, column in self._columns(file).items():
            is_ragged = isinstance(column, Slices)
            values = column.flat if is_ragged else column
            shape = column.form if is_ragged else list(values.shape[1:])
            facts["schema"][name] = f"{values.dtype} {shape}"
            facts["rows"] = len(column.starts if is_ragged else values)
            facts["bytes"] += values.nbytes
        return Index(facts, {})

    def read(self, ids: Ids) -> Table:
        columns = self._columns(self.files[int(self.split(ids[:1])[0][0])])
        return Table({name: columns[name] for name in self.schema}, Faults(len(ids)))


def _column(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufcmM":
        return values
    if len(values) and isinstance(values[0], int | float | np.number):
        return np.array(values)
    ragged = Ragged.from_list(list(values))
    return Slices.from_offsets(ragged.values, ragged.offsets, ragged._form)
