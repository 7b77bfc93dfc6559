"""A reader as a source of rows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, Slices, copied, interleave
from feedline.common.mapped_files import require_unchanged
from feedline.common.tensors import Ids
from feedline.datasets.node import Origin
from feedline.datasets.source import Source
from feedline.execute.options import Cost
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import Table, first_fault, pick
from feedline.formats.core.window import Window, plan_blocks
from feedline.io.file import File
from feedline.plan.blocks import Blocks
from feedline.plan.file_list import FileList
from feedline.plan.randomness import digest
from feedline.plan.task import Rows

_SWEEP_ROWS = 256
_SPARE_BYTES = 16 * 2**20


class Files(Source):
    """The rows of the files that `fl.read` found."""

    def __init__(self, format: str, reader: Reader, options: Options, window: int | None) -> None:
        self._options = options
        self.format, self.reader, self._window_rows = format, reader, window
        self._window: Window | None = None
        blocks = ahead = None
        if not (reader.seekable or reader.tables):
            self._firsts, open_blocks = plan_blocks(reader, window)
            if open_blocks < len(self._firsts) - 1:
                blocks = Blocks(self._firsts, open_blocks)
            # Tasks in flight may need both the open blocks and those that replace them.
            # They may span more than a small window, so that gets room for a third set.
            spare = min(open_blocks, _SPARE_BYTES * len(self._firsts) // max(reader.nbytes, 1))
            self._window = Window(reader, self._firsts, 2 * open_blocks + 1 + spare)
            ahead = 0.5  # There is room for all blocks, or else `blocks` says for how many.
        cost = Cost.WAITING if reader.files and reader.files[0].remote else Cost.CPU
        super().__init__(
            len(reader),
            cost=Cost.COPYING if reader.tables else cost,
            decodes=reader.seekable,
            blocks=blocks,
            reads_ahead=ahead,
            classes=frozenset([] if reader.classes is None else [tuple(reader.classes)]),
        )

    def take(self, rows: Rows) -> Columns:
        ids = rows.ids
        if tables := self.reader.tables:
            numbers, which, places = _native.locate(self.reader.firsts, ids)
            used = [tables[number] for number in numbers]
            require_unchanged(
                column.flat if isinstance(column, Slices) else column
                for t in used
                for column in t.columns.values()
            )
            return self._picked(used, which, places, ids)
        if self._window is None:
            places = np.arange(len(ids), dtype=np.int64)
            return self._picked([self.reader.read(ids)], np.zeros_like(ids), places, ids)
        numbers, which, places = _native.locate(self._firsts, ids)
        if len(numbers) <= self._window.capacity:
            return self._picked(self._window.tables(numbers), which, places, ids)
        # Rows from all over: each part is copied, so that its blocks can go before the next.
        parts = which // self._window.capacity
        slots = [np.flatnonzero(parts == part) for part in range(parts.max() + 1)]
        return interleave([copied(self.take(rows.pick(each))) for each in slots], slots, len(ids))

    def read_ahead(self, rows: Rows) -> None:
        assert self._window is not None
        blocks = np.searchsorted(self._firsts, rows.ids, side="right") - 1
        self._window.read_ahead(list(dict.fromkeys(blocks.tolist())))

    def stop_reading_ahead(self) -> None:
        if self._window:
            self._window.stop_reading_ahead()

    def _picked(self, tables: Sequence[Table], which: Ids, rows: Ids, ids: Ids) -> Columns:
        if fault := first_fault(tables, which, rows):
            error = ValueError(f"{self.reader.locate(int(ids[fault[0]]))}: {fault[1]}")
            if self.format == "images":  # An empty or missing file never gets to the decoder.
                error.add_note(
                    "To go on without such files, give the Loader on_error=fl.Skip(n). "
                    "`feedline check PATH` lists them all"
                )
            raise error
        return pick([table.columns for table in tables], which, rows)

    def narrowed(self, field: object) -> Source:
        if field not in self.reader.schema or len(self.reader.schema) == 1:
            return self
        return Files(self.format, self.reader.narrowed(str(field)), self._options, None)

    def sweep(self, most: int | None = None) -> Iterator[tuple[Ids, Table]]:
        """Reads all rows, bad ones too, or `most` runs evenly spread. Mapped arrays give none."""
        if self.reader.tables:
            return
        cuts = self._firsts if self._window else [*range(0, len(self), _SWEEP_ROWS), len(self)]
        step = -(-(len(cuts) - 1) // most) if most else 1
        for first, stop in itertools.islice(itertools.pairwise(cuts), 0, None, step):
            ids = np.arange(first, stop, dtype=np.int64)
            yield ids, self.reader.read(ids)

    def locate(self, row: Rows) -> str:
        return self.reader.locate(int(row.ids[0]))

    def origin(self, row: Rows) -> list[Origin]:
        if not self.reader.files:  # Each row is a file.
            return [(self.locate(row), 0)]
        which, rows = self.reader.split(row.ids)
        return [(str(self.reader.files[int(which[0])]), int(rows[0]))]

    def extent(self) -> list[Any] | None:
        """The reader's `nbytes`, on which a shuffle depends, comes after the count of the files."""
        count, *identity = self._file_list().identity()
        return [count, int(self.reader.nbytes), *identity] if count else None

    def at_extent(self, extent: list[Any]) -> Source | None:
        count, nbytes, *identity = extent
        if count == len(self.reader.files):
            return self
        if not self._file_list().leading([count, *identity]):
            return None
        if nbytes is None:  # Caches of format 2 lack it.
            nbytes = self.reader.nbytes * int(self.reader.firsts[count]) // len(self)
        reader = self.reader.first_files(count, nbytes)
        return Files(self.format, reader, self._options, self._window_rows)

    def _file_list(self) -> FileList:
        files = self.reader.files
        return FileList(list(map(str, files)), [file.size for file in files])

    def input_files(self) -> Iterable[File]:
        return self.reader.all_files()

    def arguments(self) -> Any:
        reader = self.reader
        return self.describe(), list(reader.schema), self._options, reader.arguments()

    def reopen(self) -> None:
        if self._window:
            self._window.clear()

    def describe(self) -> str:
        partitions, schema = self.reader.partitions, self.reader.schema
        names = schema.keys() - (partitions.unrecorded if partitions else set())
        columns = ", ".join(sorted(f"{name}: {schema[name]}" for name in names))
        return f"read({self.format} {digest(self.reader.identity())}, {{{columns}}})"
