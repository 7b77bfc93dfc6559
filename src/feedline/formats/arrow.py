"""Reads Arrow IPC files (Feather) and streams. Each record batch is one part."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.formats.arrow_reader import (
    PartReader,
    common_types,
    first_line,
    is_damage,
    opened,
    schema_bytes,
)
from feedline.formats.lazy_arrow import pa
from feedline.formats.options import Options
from feedline.formats.registry import Format
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing

_MAGIC = b"ARROW1"
_FRAMES = (b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd")  # The LZ4 and Zstandard magic numbers.


def _messages(file: File, stream: Any) -> Iterator[tuple[Any, int, int]]:
    """Yields each message with its start and end. A file is a stream with a header and footer."""
    head = file.read(0, 64)
    if head.startswith(_MAGIC):
        if file.read(file.size - len(_MAGIC), len(_MAGIC)) != _MAGIC:
            raise pa.ArrowInvalid("its footer is missing")
        stream.seek(len(head) - len(head[8:].lstrip(b"\0")) & -8)
    while (start := stream.tell()) < file.size:
        try:
            message = pa.ipc.read_message(stream)
        except EOFError:
            return
        yield message, start, stream.tell()


def _require_modest(message: Any, file: File) -> None:
    """Refuses a message that decompresses past the limit. Each buffer begins with its size."""
    body = np.frombuffer(message.body or b"", np.uint8)
    words = body[: len(body) & -8].view("<i8")
    if len(words) > 1 and body[8:12].tobytes() in _FRAMES:
        frames = words[1:].astype(np.uint32) == body[8:12].view("<u4")
        limits.require_decodable(sum(words[:-1][frames].tolist()), f"a record batch of {file}")


def _scan(file: File, progress: Progress, columns: list[str] | None) -> Index:
    places: list[tuple[int, int, bool]] = []
    rows, sizes = [], []
    try:
        with opened(file) as stream:
            for message, start, stop in _messages(file, stream):
                _require_modest(message, file)
                places.append((start, stop, message.type == "record batch"))
                progress(stop // 2)
            stream.seek(places[0][0] if places else 0)
            batches = pa.ipc.open_stream(stream, options=_reading())
            names = [name for name in columns or () if name in batches.schema.names]
            for batch in batches:
                rows.append(batch.num_rows)
                sizes.append((batch.select(names) if columns else batch).nbytes)
                progress((file.size + stream.tell()) // 2)
    except (pa.ArrowException, OSError) as error:
        if not is_damage(error):
            raise
        raise ValueError(f"{file} is truncated, or no Arrow file: {first_line(error)}") from None
    arrays = {"rows": np.array(rows, np.int64), "bytes": np.array(sizes, np.int64)}
    messages = np.array(places, np.int64)
    return Index({}, {**arrays, "messages": messages, "schema": schema_bytes(batches.schema)})


def _reading() -> Any:
    return pa.ipc.IpcReadOptions(use_threads=False)


class _Arrow(PartReader):
    """Reads Arrow IPC data by record batch."""

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        columns = options.columns
        found = indexes(files, lambda file, seen: _scan(file, seen, columns), ["arrow", columns])
        super().__init__(files, found, common_types(files, found, options), options)
        self._messages = [index.arrays["messages"] for index in found]

    def read_parts(self, file: int, parts: range) -> Any:
        """Decodes the parts as a stream of the schema, earlier dictionaries and these batches."""
        messages, read = self._messages[file], self.files[file].read
        batches = np.flatnonzero(messages[:, 2])
        first, last = batches[parts[0]], batches[parts[-1]]
        before = messages[:first][messages[:first, 2] == 0]
        spans = [*before[:, :2].tolist(), (int(messages[first, 0]), int(messages[last, 1]))]
        data = b"".join(read(start, stop - start) for start, stop in spans)
        table = pa.ipc.open_stream(pa.py_buffer(data), options=_reading()).read_all()
        chosen = table.select(list(self.types))
        # Views of the chosen columns would keep the others in memory.
        return (
            chosen if table.num_columns == len(self.types) else chosen.take(np.arange(len(table)))
        )


def open_arrow(listing: Listing, options: Options) -> PartReader:
    return _Arrow(listing, options)


FORMATS = (
    Format(
        "arrow",
        open_arrow,
        "arrow arrows feather ipc",
        rb"ARROW1|\xff\xff\xff\xff",
        needs="pyarrow",
    ),
)
