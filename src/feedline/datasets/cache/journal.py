"""The rows that a cache's build has computed so far, kept so that it can go on. A stored format.

Each build appends to a hidden file of its own beside the cache, so none depends on a lock. The file
is a series of records: a length, padded to 64 bytes, and then that many bytes in the format of
`common.storage`. A record that a crash cut short fails its checksums, and ends the file.
"""

import contextlib
import glob
import io
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.common import storage
from feedline.datasets.cache.columns import Arrays, outline, restored
from feedline.datasets.cache.original import Chunk, Original, all_plain
from feedline.datasets.flatten import Flattener, count_of
from feedline.datasets.source import Source
from feedline.plan.task import Skipped

_PREFIX = 64
# A segment ends at the first of these. They bound the memory, and the work that a crash loses.
_MOST_BYTES, _MOST_SECONDS, _MOST_SHARE = 2**23, 5, 1 / 64


class Segment(NamedTuple):
    """Consecutive rows of a cache."""

    first: int
    """How many samples lie before it, the skipped ones included."""
    rows: Source
    skipped: list[Skipped]
    end: Any
    made_from: dict[str, Any]
    """The structure and the length, with the key or the fingerprint. Empty in format 2."""

    @property
    def stop(self) -> int:
        return self.first + len(self.rows) + len(self.skipped)


def journals_of(cache: Path) -> list[Path]:
    return sorted(cache.parent.glob(f".{glob.escape(cache.name)}.{storage.ANY_TAG}.unfinished"))


def segments_in(journal: Path) -> list[Segment]:
    """Those that are whole. Another user's journal has none, since it is private."""
    with contextlib.suppress(FileNotFoundError, PermissionError), open(journal, "rb") as file:
        return list(_segments(file, verify=True))
    return []


def _segments(file: BinaryIO, verify: bool) -> Iterator[Segment]:
    if not file.seek(0, os.SEEK_END):
        return
    memory, at = np.asarray(np.memmap(file, np.uint8, "r")), 0
    while at + _PREFIX <= len(memory):
        start = at + _PREFIX
        at = start + int.from_bytes(memory[at : at + 8].tobytes(), "little")
        try:
            facts, arrays = storage.parse(memory[start:at], verify)
        except storage.Damaged:
            return
        rows, made_from = restored(facts["columns"], arrays), facts.get("made from", {})
        skipped = [Skipped(*each) for each in facts["skipped"]]
        yield Segment(facts["first"], rows, skipped, facts["end"], made_from)
        at += -at % _PREFIX


class Journal:
    """Takes one build's chunks, and writes them in segments."""

    def __init__(
        self, cache: Path, original: Original, made_from: Any, first: int, skipped: list[Skipped]
    ) -> None:
        """`first` samples are stored already. `skipped` lists the bad ones, and is added to."""
        self.path = storage.hidden_beside(cache, "unfinished")
        self._original, self._made_from, self._skipped = original, made_from, skipped
        self._count, self._end = first, None
        self.saved = first
        """How many samples a later build would not compute again."""
        # It is kept open, since another build may delete it where files cannot be locked.
        cache.parent.mkdir(parents=True, exist_ok=True)
        self._file = storage.create(self.path)
        self._begin()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # A write has failed already, on a full disk.
            self._file.close()

    def _begin(self) -> None:
        self._rows = Flattener(narrows=True, encodes=True)
        self._first, self._skipped_before = self._count, len(self._skipped)
        self._deadline = time.monotonic() + _MOST_SECONDS

    def add(self, chunk: Chunk) -> None:
        self._rows.add(all_plain(self._original.good_samples(chunk, self._skipped)))
        self._count, self._end = self._count + count_of(chunk.samples), chunk.end
        if (
            self._count - self._first >= self._count * _MOST_SHARE
            or self._rows.nbytes >= _MOST_BYTES
            or time.monotonic() >= self._deadline
        ):
            self._write()

    def finish(self) -> list[Segment]:
        if self._count > self._first:
            self._write()
        return list(_segments(self._file, verify=False))

    def _write(self) -> None:
        arrays: Arrays = {}
        facts: Mapping[str, Any] = {
            "made from": self._made_from,
            "first": self._first,
            "end": self._end,
            "skipped": self._skipped[self._skipped_before :],
            "columns": outline([self._rows.finish()], arrays),
        }
        storage.write(record := io.BytesIO(), facts, arrays)
        size = record.tell()
        record.write(bytes(-size % _PREFIX))
        self._file.write(size.to_bytes(8, "little").ljust(_PREFIX, b"\0"))
        self._file.write(record.getbuffer())
        self._file.flush()
        self.saved = self.saved if self._end is None else self._count
        self._begin()
