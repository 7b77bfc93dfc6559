"""The transform that loads the file which a field names."""

import copy
import os
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, offsets_of, samples_of
from feedline.batch.structure import Layout
from feedline.batch.transpose import transpose
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.datasets.flatten import chunks_of
from feedline.datasets.node import Node, Traits, Transform
from feedline.datasets.source import Source
from feedline.execute.options import Cost
from feedline.formats.core.ranges import read_whole
from feedline.io import limits
from feedline.io.concurrency import concurrently
from feedline.io.file import File, file_or_absent
from feedline.io.remote import Remotes
from feedline.plan.task import Rows


class ReadFiles(Transform):
    """`read_files(field)`."""

    decodes = True

    def __init__(self, field: Any, root: Any, into: Any, options: Any) -> None:
        if not isinstance(root, str | os.PathLike | None):
            raise TypeError(f"root must be a folder or a URL, not {checks.brief(root)}")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}")
        self._field, self._options = field, options
        self.writes = field if into is None else checks.field_name("into", into)
        self.name = f"read_files({field!r}{f', {into!r}' * (into is not None)})"
        self._root = os.fsdecode(root or "").removeprefix("file://")
        if "://" not in self._root:
            self._root = os.path.abspath(os.path.expanduser(self._root))
            if not os.path.isdir(self._root):
                raise FileNotFoundError(f"root must be a folder, and {self._root} is not one")
        self._remotes, self._gives_paths = Remotes(options), False

    def giving_paths(self) -> "ReadFiles":
        """The same transform for a decoder that opens local files itself. URLs are still read."""
        other = copy.copy(self)
        other._gives_paths = True
        return other

    def traits_after(self, parent: Node) -> Traits:
        traits = super().traits_after(parent)
        is_remote = "://" in self._root or self._options is not None
        return traits._replace(cost=Cost.WAITING) if is_remote else traits

    def arguments(self) -> Any:
        return self._field, self.writes

    def input_files(self, parent: Node) -> Iterator[File]:
        assert isinstance(parent, Source)
        rows = parent if self._field is None else parent.narrowed(self._field)
        for chunk in chunks_of(rows):
            for name in chunk if self._field is None else (row[self._field] for row in chunk):
                if isinstance(name, str | bytes | os.PathLike) and os.fspath(name):
                    if "://" in (path := self._resolved(os.fsdecode(name))):
                        raise ValueError("to check a URL takes as long as to fetch it")
                    yield file_or_absent(path)

    def apply(self, parent: Node, rows: Rows) -> Columns:
        columns = parent.take(rows)
        if not isinstance(columns, Record):
            samples = list(samples_of(columns))
            columns = transpose(samples, "read_files", True) or samples
        if not isinstance(columns, Record):
            if self.writes is not None:
                raise KeyError(
                    f"read_files has field={self._field!r}, but the samples have no fields. "
                    "If they are the names themselves, use read_files(None)"
                )
            return self._contents(parent, columns, rows)
        kind, keys = columns.layout
        if self._field not in keys:
            raise KeyError(f"read_files has field={self._field!r}, but the fields are {list(keys)}")
        if self.writes != self._field and (self.writes in keys or not issubclass(kind, Mapping)):
            raise ValueError(
                f"into={self.writes!r} must name a new field of a dict, and the samples are "
                f"{columns.layout}"
            )
        fields = dict(zip(keys, columns.fields))
        names = fields[self._field] = list(samples_of(fields[self._field]))
        fields[self.writes] = self._contents(parent, names, rows)
        return Record(Layout(kind, tuple(fields)), list(fields.values()), columns.count)

    def _contents(self, parent: Node, names: Any, rows: Rows) -> Columns:
        def blamed(error: Exception, row: int) -> Exception:
            return checks.blame(error, f"by read_files on {parent.name_row(rows, row)}")

        def download(row: int) -> bytes:
            try:
                return self._download(paths[row])
            except Exception as error:
                raise blamed(error, row)

        paths = []
        for row, name in enumerate(names):
            if not isinstance(name, str | bytes | os.PathLike) or not os.fspath(name):
                error = TypeError(f"{checks.brief(name)} is not the name of a file, or a URL")
                raise blamed(error, row)
            paths.append(self._resolved(os.fsdecode(name)))
        is_url = np.array(["://" in path for path in paths], bool)
        local, remote = np.flatnonzero(~is_url), np.flatnonzero(is_url)
        if self._gives_paths:
            contents = dict(zip(remote.tolist(), concurrently(download, remote.tolist())))
            return [contents.get(row, path) for row, path in enumerate(paths)]
        starts, lengths = np.empty((2, len(paths)), np.int64)
        data, lengths[local], failure = _read_local([paths[row] for row in local.tolist()])
        if failure:
            raise blamed(failure[1], int(local[failure[0]]))
        fetched = list(concurrently(download, remote.tolist())) if remote.size else []
        lengths[remote] = list(map(len, fetched))
        starts[local], starts[remote] = (offsets_of(lengths[each])[:-1] for each in (local, remote))
        arrays = data, np.frombuffer(b"".join(fetched), np.uint8)
        return Slices(arrays, starts, lengths, "bytes", is_url.astype(np.int64))

    def _resolved(self, name: str) -> str:
        if "://" in name:
            return name.removeprefix("file://")
        if "://" in self._root:
            base, mark, query = self._root.partition("?")
            name = quote(name) if base.startswith("http") else name
            return f"{base.rstrip('/')}/{name.lstrip('/')}{mark}{query}"
        return os.path.join(self._root, name)

    def _download(self, url: str) -> bytes:
        file = File.at(url, self._remotes.of(url))
        limits.require_decodable(file.size, str(file))
        return file.read(0, file.size)


def _read_local(paths: list[str]) -> tuple[Array, Ids, tuple[int, Exception] | None]:
    """The files end to end, their sizes, and the first that cannot be read."""
    data, lengths, sizes, errors = read_whole(list(map(os.fsencode, paths)))
    for row in np.flatnonzero((errors != 0) | (lengths != sizes))[:1].tolist():
        if (code := int(errors[row])) > 0:
            return data, lengths, (row, OSError(code, os.strerror(code), paths[row]))
        problem = "is being written" if code else "is over the limit of 4 GiB"
        return data, lengths, (row, ValueError(f"{paths[row]} {problem}"))
    return data, lengths, None
