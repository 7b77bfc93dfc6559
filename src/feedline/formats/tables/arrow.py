"""Reads Arrow IPC files (Feather) and streams. Each record batch is one part."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.formats.core.chunks import by_blocks
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.registry import Format
from feedline.formats.tables.arrow_files import first_line, is_damage, opened
from feedline.formats.tables.arrow_shards import Shards
from feedline.formats.tables.saved_datasets import claim_saved, without_caches
from feedline.formats.tables.schemas import schema_bytes
from feedline.io import limits
from feedline.io.file import File, read_many
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing

_MAGIC = b"ARROW1"
_FRAMES = (b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd")  # The LZ4 and Zstandard magic numbers.
_BLOCK = np.dtype([("start", "<i8"), ("head", "<i4"), ("body", "<i8")], align=True)


class _Messages:
    """A file's messages as a stream for Arrow to read, noting where each one lies."""

    closed = False

    def __init__(self, file: File, stream: Any, progress: Progress) -> None:
        self.places: list[tuple[int, int, bool]] = []
        """Each message's start and end, and whether it is a record batch."""
        self.lacks_schema = False
        """Whether only the footer has a schema that can be read, as in Polars' files."""
        self._file, self._stream, self._progress = file, stream, progress
        self._current, self._rest = pa.BufferReader(b""), self._all()

    def read(self, size: int) -> Any:
        if size and self._current.tell() == self._current.size():
            self._current = pa.BufferReader(next(self._rest, b""))
        return self._current.read_buffer(size)

    def close(self) -> None:
        pass

    def _all(self) -> Iterator[Any]:
        file = self._file
        if not (head := file.read(0, 64)).startswith(_MAGIC):
            with contextlib.suppress(EOFError):
                while (start := self._stream.tell()) < file.size:
                    yield self._at(start)
            return
        schema, starts = _footer(file)
        start = len(head) - len(head[8:].lstrip(b"\0")) & -8
        self.lacks_schema = head[start : start + 4] != b"\xff" * 4
        yield schema.serialize() if self.lacks_schema else self._at(start)
        yield from map(self._at, starts)

    def _at(self, start: int) -> Any:
        self._stream.seek(start)
        message = pa.ipc.read_message(self._stream)
        _require_modest(message, self._file)
        self.places.append((start, self._stream.tell(), message.type == "record batch"))
        self._progress(self._stream.tell())
        return message.serialize()


def _footer(file: File) -> tuple[Any, list[int]]:
    """The schema, and where the dictionaries and then the record batches begin."""
    end = file.read(max(file.size - 10, 0), 10)
    size = int.from_bytes(end[:4], "little")
    if end[4:] != _MAGIC or size > file.size - 18:
        raise pa.ArrowInvalid("its footer is missing")
    footer = file.read(file.size - 10 - size, size)
    # The copy is in Arrow's memory, as Arrow's threads abort if they free Python's at exit.
    copy = pa.BufferOutputStream()
    copy.write(_MAGIC + bytes(2) + footer + end)
    schema = pa.ipc.open_file(copy.getvalue()).schema

    def number(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", footer, at)[0])

    # Arrow has now verified the footer, but does not show its blocks. They are the third and
    # fourth fields of a FlatBuffers table.
    table = number("I", 0)
    fields, starts = table - number("i", table), []
    for slot in 8, 10:
        if slot < number("H", fields) and (offset := number("H", fields + slot)):
            vector = table + offset + number("I", table + offset)
            starts += np.frombuffer(footer, _BLOCK, number("I", vector), vector + 4)[
                "start"
            ].tolist()
    if len(set(starts)) < len(starts) or not all(0 < start < file.size for start in starts):
        raise pa.ArrowInvalid("its footer is damaged")
    return schema, starts


def _require_modest(message: Any, file: File) -> None:
    """Refuses a message that decompresses past the limit. Each buffer begins with its size."""
    body = np.frombuffer(message.body or b"", np.uint8)
    words = body[: len(body) & -8].view("<i8")
    if len(words) > 1 and body[8:12].tobytes() in _FRAMES:
        frames = words[1:].astype(np.uint32) == body[8:12].view("<u4")
        limits.require_decodable(sum(words[:-1][frames].tolist()), f"a record batch of {file}")


def _scan(file: File, progress: Progress, columns: list[str] | None) -> Index:
    rows, sizes = [], []
    try:
        with opened(file) as stream:
            messages = _Messages(file, stream, progress)
            batches = pa.ipc.open_stream(pa.PythonFile(messages, "r"), options=_reading())
            limits.require_few_columns(len(columns or batches.schema), file)
            stored = set(batches.schema.names)
            names = [name for name in columns or () if name in stored]
            for batch in batches:
                rows.append(batch.num_rows)
                sizes.append(_size(batch.select(names) if columns else batch))
    except (pa.ArrowException, OSError, EOFError) as error:
        if not is_damage(error):
            raise
        raise ValueError(f"{file} is truncated, or no Arrow file: {first_line(error)}") from None
    arrays = {"rows": np.array(rows, np.int64), "bytes": np.array(sizes, np.int64)}
    arrays["messages"] = np.array(messages.places, np.int64).reshape(-1, 3)
    facts = {"lacks_schema": messages.lacks_schema}
    return Index(facts, {**arrays, "schema": schema_bytes(batches.schema)})


def _size(batch: Any) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowTypeError:  # Older versions cannot measure view types, which Polars writes.
        return int(batch.get_total_buffer_size())


def _reading() -> Any:
    return pa.ipc.IpcReadOptions(use_threads=False)


class _Arrow(Shards):
    """Reads Arrow IPC data by record batch."""

    def __init__(self, listing: Listing, options: Options) -> None:
        listing.entries = without_caches(listing.entries)
        files = listing.files()
        columns = options.columns
        found = indexes(files, lambda file, seen: _scan(file, seen, columns), ["arrow", columns])
        super().__init__(files, found, Partitions(listing, options), options)
        self._messages = [index.arrays["messages"] for index in found]
        self._heads = [
            index.arrays["schema"].tobytes() if index.facts.get("lacks_schema") else b""
            for index in found
        ]

    def read_stored(self, file: int, parts: range, names: list[str]) -> Any:
        """Decodes the parts as a stream of the schema, earlier dictionaries and these batches."""
        messages, source = self._messages[file], self.files[file]
        batches = np.flatnonzero(messages[:, 2])
        first, last = batches[parts[0]], batches[parts[-1]]
        spans = [*messages[:first][messages[:first, 2] == 0].tolist()]
        spans += messages[first : last + 1].tolist()
        pieces = read_many((source, start, stop - start) for start, stop, _ in spans)
        data = pa.py_buffer(b"".join([self._heads[file], *pieces]))
        table = pa.ipc.open_stream(data, options=_reading()).read_all()
        chosen = table.select(names)
        # Views of the chosen columns would keep the others in memory.
        return chosen if table.num_columns == len(names) or not names else _copied(chosen)


def _copied(table: Any) -> Any:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        table.validate(full=True)  # The writer trusts the offsets.
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue(), options=_reading()).read_all()


FORMATS = (
    Format(
        "arrow",
        _Arrow,
        "arrow arrows feather ipc",
        rb"ARROW1|\xff\xff\xff\xff",
        needs="pyarrow",
        split=by_blocks(_Arrow),
        claim=claim_saved,
    ),
)
