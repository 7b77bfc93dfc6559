"""`fl.read(stream=True)`: files read from front to back, several at once, with no index."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.columns import Columns, samples_of
from feedline.execute.prefetch import Prefetch
from feedline.execute.protocol import WorkerContext
from feedline.execute.threads import Threads
from feedline.formats.core.chunks import BadRecord, Chunk, Chunks, Split
from feedline.formats.core.chunks import by_blocks as by_blocks
from feedline.formats.core.options import Options
from feedline.formats.core.registry import all_formats
from feedline.formats.core.table import Table, pick
from feedline.io.file import File
from feedline.io.listing import Listing
from feedline.plan.randomness import digest
from feedline.plan.task import Rows
from feedline.streams.factory import Factory
from feedline.streams.interleaved import Interleaved
from feedline.streams.node import DEFAULT_WINDOW, PassOptions, StreamNode
from feedline.streams.stream import Stream

# Changing either of the next two values changes the shuffle order.
_OPEN_FILES = 8
_FIRST_WINDOW = 128
_ROWS_AT_ONCE = 1024


def stream_files(
    name: str,
    split: Split,
    listing: Listing,
    options: Options,
    window: int | None,
    epoch_size: int | None,
) -> Stream:
    files = StreamedFiles(name, split, listing, options, window or DEFAULT_WINDOW, epoch_size)
    return Stream(_Checked(Interleaved(files, _OPEN_FILES, only_if_shuffled=True)))


class StreamedFiles(Factory):
    """Each file is a part."""

    opens_ahead, first_window = True, _FIRST_WINDOW

    def __init__(
        self,
        name: str,
        split: Split,
        listing: Listing,
        options: Options,
        window: int,
        epoch_size: int | None,
    ) -> None:
        files = self.files = listing.files()
        super().__init__(split, list(map(str, files)), epoch_size, window)
        self.name = f"read({listing.shown})"
        self._format, self._listing, self._options = name, listing, options
        self._split = split

    def open(self, options: PassOptions) -> "_Records":
        one = self._listing.only(number := options.part or 0, self.files[number])
        return _Records(functools.partial(self._split, one, self._options))

    def input_files(self) -> list[File]:
        return self.files[: self.file_count()]

    def arguments(self) -> Any:
        entries = self._listing.entries[: self.file_count()]
        # Another package's reader is code that cannot be identified.
        code = self._split if all_formats()[self._format].is_plugin else self._format
        # How the files were named decides which `key=value` folders are columns.
        named = self._listing.shown.count("="), [(each.folders, each.is_named) for each in entries]
        return code, self._options, named

    def describe(self) -> str:
        sizes = np.array([file.size for file in self.input_files()], np.int64)
        return f"read({self._format} stream {digest(sizes)})"


class _Records:
    """One file's samples. A thread fetches the next run while this one goes out."""

    def __init__(self, split: Callable[[Any], Chunks]) -> None:
        self._split = split
        self._begin(None, 0)

    def _begin(self, start: Any, given: int) -> None:
        self._start, self._given = start, given
        self._skip, self._samples = given, iter(())
        self._queue = Prefetch(Threads(self._split(start), 1, None, who="a file"))
        self._stop = weakref.finalize(self, self._queue.close, _close)
        self._queue.ask(_next_run)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while (sample := next(self._samples, None)) is None:
            if not (run := self._queue.oldest() if self._queue else None):
                raise StopIteration
            self._queue.ask(_next_run)
            # A run that is read again may be cut differently, so skipping can span several.
            if not self._skip:
                self._start, self._given = run[0], 0
            self._samples = iter(run[1])
            self._skip -= sum(1 for _ in itertools.islice(self._samples, self._skip))
        self._given += 1
        return sample

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start, "given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stop()
        self._begin(state["start"], state["given"])


def _next_run(context: WorkerContext, _: None) -> Any:
    chunk = next(context.job, None)
    return chunk and (chunk.start, _samples(chunk, chunk.decode()))


def _close(context: WorkerContext, _: None) -> None:
    context.job.close()


class _Checked(StreamNode):
    """Raises for a bad record in the step that holds it, where `fl.Skip` applies."""

    has_own_records = True

    def __init__(self, parent: StreamNode) -> None:
        super().__init__(parent)
        self.producer = parent.producer

    def take(self, rows: Rows) -> Columns:
        for record in rows.records or ():
            if type(record) is BadRecord:
                raise ValueError(record.problem)
        return self.inputs[0].take(rows)

    def describe(self) -> str:
        return self.inputs[0].describe()


def _samples(chunk: Chunk, table: Table) -> Iterator[Any]:
    problems, count = dict(table.faults), table.faults.count
    for begin in range(0, count, _ROWS_AT_ONCE):
        rows = np.arange(begin, min(begin + _ROWS_AT_ONCE, count), dtype=np.int64)
        samples = samples_of(pick([table.columns], np.zeros_like(rows), rows))
        for row, sample in enumerate(samples, begin):
            yield BadRecord(f"{chunk.locate(row)}: {problems[row]}") if row in problems else sample
