"""One streamed file: its chunks are cut in order, and decoded ahead on any thread."""

import functools
import threading
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np

from feedline.batch.columns import Columns, copied, picked, settled
from feedline.common.tensors import Ids
from feedline.execute.prefetch import Prefetch
from feedline.execute.protocol import Executor, WorkerContext
from feedline.formats.core.chunks import Chunk, Chunks
from feedline.formats.core.table import Table, kind_of, nbytes_of, pick
from feedline.plan.records import Piece, Records
from feedline.streams.blocks import NOT_READY, Block, BlockIterator, Late
from feedline.streams.context import Runtime

_AHEAD_BYTES = 256 * 2**20
"""For all open files together. Each has at least one chunk ahead."""


class _Origin(NamedTuple):
    """Where a chunk's rows come from."""

    file: str
    first: int
    """The number of its first row in the file."""
    faults: dict[int, str]
    """For each bad row, its place and its problem."""


class _Decoded(Piece):
    """A chunk's table."""

    def __init__(self, table: Table, chunk: Chunk) -> None:
        self.table, self.kind, self.nbytes = table, kind_of(table), nbytes_of(table)
        faults = {row: f"{chunk.locate(row)}: {problem}" for row, problem in table.faults}
        self.start, self.origin = chunk.start, _Origin("", 0, faults)

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "_FileRows":
        columns = pick([each.table.columns for each in pieces], which, rows)
        return _FileRows(columns, [each.origin for each in pieces], which, rows)


class _FileRows(Piece):
    """Rows of several chunks. A bad one is an error only when its value is asked for."""

    def __init__(self, values: Columns, origins: list[_Origin], which: Ids, rows: Ids) -> None:
        self._values, self._origins, self._which, self._rows = values, origins, which, rows

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "_FileRows":
        places = self._which[rows], self._rows[rows]
        return _FileRows(picked(self._values, rows), self._origins, *places)

    def columns(self, node: Any) -> Columns:
        if faulty := [n for n, origin in enumerate(self._origins) if origin.faults]:
            is_bad = np.zeros(len(self._rows), bool)
            for number in faulty:
                faults = self._origins[number].faults
                is_bad |= (self._which == number) & np.isin(self._rows, list(faults))
            if is_bad.any():
                first = is_bad.argmax()
                raise ValueError(self._origins[self._which[first]].faults[self._rows[first]])
        return self._values

    def locate(self, node: Any) -> str:
        origin = self._origins[self._which[0]]
        return f"{origin.file}, row {origin.first + self._rows.item(0)}"

    def compact(self) -> "_FileRows":
        return _FileRows(copied(settled(self._values)), self._origins, self._which, self._rows)


class _LateRun(Late[Records]):
    """Some consecutive rows of a chunk. Only the references that are picked are ever made."""

    def __init__(self, piece: _Decoded, rows: range) -> None:
        super().__init__(functools.partial(Records.of, piece, rows.stop, first=rows.start))
        self._piece, self._rows = piece, rows

    def pick(self, which: slice) -> "_LateRun":
        return _LateRun(self._piece, self._rows[which])


class _Cutter:
    """Lets any thread decode any chunk, though they can be cut only one after another."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks, self._lock = chunks, threading.Lock()
        self._cut: dict[int, Chunk | Exception | None] = {}
        self._count = 0

    def decode(self, context: WorkerContext, number: int) -> _Decoded | None:
        with self._lock:
            while self._count <= number:
                try:
                    self._cut[self._count] = next(self._chunks, None)
                except Exception as error:
                    self._cut[self._count] = error
                self._count += 1
            chunk = self._cut.pop(number)
        if isinstance(chunk, Exception):
            raise chunk
        return chunk and _Decoded(chunk.decode(), chunk)


class FileStream(BlockIterator[Records]):
    """Its state is the "start" of a chunk, and how many rows from there on it has "given"."""

    def __init__(
        self,
        split: Callable[[Any], Chunks],
        number: int,
        name: str,
        offset: int,
        state: Any,
        runtime: Runtime,
        threads: Executor,
        sharing: int,
    ) -> None:
        """`offset` rows lie before the state. `sharing` files are open on the threads at once."""
        super().__init__(state)
        start, given = (state["start"], state["given"]) if state else (None, offset)
        self.number, self.offset, self._name, self._first = number, offset, name, offset - given
        self._cutter, self._queue = _Cutter(split(start)), Prefetch(threads)
        self._runtime, self._sharing, self._asked = runtime, sharing, 0
        self.skipping(given)._ask(1)

    def _ask(self, ahead: int) -> None:
        while len(self._queue) < ahead:
            self._queue.ask(self._cutter.decode, self._asked)
            self._asked += 1

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        if not (wait or self._queue.peek()):
            return NOT_READY
        began = perf_counter()
        piece: _Decoded | None = self._queue.oldest()
        self._runtime.seconds["stream"] += perf_counter() - began
        if piece is None:
            self.close()
            return None
        most = min(2 * self._queue.executor.workers, _AHEAD_BYTES // max(piece.nbytes, 1))
        self._ask(max(1, -(-most // self._sharing)))
        piece.origin = piece.origin._replace(file=self._name, first=self._first)
        start, size = piece.start, piece.table.faults.count
        self._first += size
        records: Any = _LateRun(piece, range(size))
        return Block(records, size, lambda given: {"start": start, "given": given})

    def drop(self, rows: int) -> None:
        super().drop(rows)
        self.offset += rows

    def close(self) -> None:
        self._queue.cancel()
