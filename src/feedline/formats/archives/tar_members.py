"""Walks a tar file, compressed or not, and groups its members into samples."""

import collections
import contextlib
import re
from collections.abc import Generator
from typing import TypeAlias

import numpy as np

from feedline import _native
from feedline.common.tensors import Array
from feedline.io import limits
from feedline.io.compression import Compression, compression_of
from feedline.io.content import Content
from feedline.io.fetch import PAGE
from feedline.io.file import File
from feedline.io.index import Progress

Sample: TypeAlias = tuple[int, str, dict[str, tuple[int, int]]]
"""The offset of its first header, its key, and the start and length of each of its fields."""

_BLOCK_BYTES = 512
_HEADER_BYTES = 2**13
_TAIL_BYTES = 2**16
_WORTH_SEEKING = 2**15
_WORTH_ANOTHER_REQUEST = 2**26
# Hidden files, names without a suffix, a README and folders like `__meta__` are in no sample.
_KEY_AND_FIELD = re.compile(
    r"(?s)(?:\./)?+(?!__[^/]*__/)((?:(?!__MACOSX/)[^/]*+/)*+"
    r"(?!(?:README|readme|Readme|LICEN[SC]E|NOTICE|CHANGELOG)\.(?:md|txt|rst|html)\Z)"
    r"[^/.]++)\.([^/]+)"
)


class Archive:
    """One pass over a tar file.

    A stream's pass begins at the header at `start`, and keeps the bytes until they are taken.
    """

    def __init__(self, file: File, progress: Progress, start: int | None = None) -> None:
        self._file, self._progress, self._kept_from = file, progress, start
        self._source: Generator[bytes, None, None] = file.chunks()
        self._pieces = collections.deque[tuple[int, Array]]()
        self._stop = self._taken = 0
        self.compression: Compression = None
        """Known once the pass has begun."""

    def samples(self) -> Generator[Sample, None, None]:
        """Each run of neighbouring members with one key."""
        stored: dict[str, tuple[int, int]] | None = {} if self._kept_from is None else None
        first, key, fields = 0, "", dict[str, tuple[int, int]]()
        with contextlib.closing(self._members()) as batches:
            for members in batches:
                for offset, start, size, kind, name, target in members:
                    place = start, size
                    if stored is not None and kind == "f":
                        stored[name] = place
                    if not (found := _KEY_AND_FIELD.fullmatch(name)):
                        continue
                    if kind != "f":
                        place = self._linked(name, target if kind == "h" else None, stored)
                    if found[1] != key:
                        if fields:
                            yield first, key, fields
                        first, key, fields = offset, found[1], {}
                    if fields.setdefault(found[2].lower(), place) is not place:
                        raise ValueError(f"{self._file} holds {name} twice")
        if fields:
            yield first, key, fields

    def take(self, start: int, stop: int) -> list[Array]:
        """These bytes of the samples given so far, in pieces. All before `stop` are then let go."""
        self._kept_from = stop
        return self._views(start, stop)

    def _linked(
        self, name: str, target: str | None, stored: dict[str, tuple[int, int]] | None
    ) -> tuple[int, int]:
        if stored is None:
            raise ValueError(
                f"{name} in {self._file} is a link or a special file, which a stream cannot "
                "follow. Pack with tar -h --hard-dereference"
            )
        if target not in stored:
            raise ValueError(f"{name} in {self._file} is not a plain file. Pack with tar -h")
        start, size = stored[target]
        return start, size

    def _members(self) -> Generator[list[tuple[int, int, int, str, str, str]], None, None]:
        file, offset, least, has_ended = self._file, self._kept_from or 0, _HEADER_BYTES, False
        try:
            self._begin()
            # A scan of a local file reads the headers only.
            seeks = self._kept_from is None and not (self.compression or file.remote)
            read = self._read_at if seeks else self._read_on
            while not has_ended:
                data = read(offset, least)
                members, stop, has_ended = _native.tar_members(data, offset)
                size = members[-1][2] if members else 0
                if size > _WORTH_SEEKING:
                    limits.require_decodable(size, f"{members[-1][4]} in {file}")
                yield members
                self._progress(self._taken if self.compression else min(stop, file.size))
                if stop > offset or has_ended:
                    offset, least = stop, PAGE if seeks and size < _WORTH_SEEKING else _HEADER_BYTES
                elif len(data) < least:
                    break
                elif (least := 2 * len(data)) > 2 * limits.MOST_LINE_BYTES:
                    raise limits.long_line(f"a header in {file}")
            self._require_end(offset, read(offset, _TAIL_BYTES)[:_TAIL_BYTES].tobytes())
            if self.compression:  # Its checksum comes last.
                for _ in self._source:
                    self._progress(self._taken)
        finally:
            self._source.close()

    def _require_end(self, offset: int, rest: bytes) -> None:
        if len(rest) < _BLOCK_BYTES or any(rest[: 2 * _BLOCK_BYTES]):
            how = f" or damaged, after byte {offset}" if offset else ", or no tar file"
            raise ValueError(f"{self._file} is truncated{how}")
        if b"ustar" in rest:
            raise ValueError(f"{self._file} holds several archives end to end. Keep them apart")

    def _begin(self) -> None:
        head = next(self._source, b"")
        self.compression = compression_of(head, self._file)
        if self.compression:
            self._source.close()
            self._source = self._decompressed()
        else:
            self._hold(head)

    def _decompressed(self) -> Generator[bytes, None, None]:
        with contextlib.closing(Content(self._file, self.compression).pieces()) as pieces:
            for data, taken in pieces:
                self._taken = taken
                yield data

    def _read_at(self, start: int, length: int) -> Array:
        return np.frombuffer(self._file.read(start, length), np.uint8)

    def _read_on(self, start: int, least: int) -> Array:
        """At least this many bytes, unless the file ends. No read starts before the last did."""
        needed = start if self._kept_from is None else self._kept_from
        limits.require_decodable(start - needed - PAGE, "a sample of a tar file")
        skipped = needed - self._stop
        if not self.compression and skipped > (_WORTH_ANOTHER_REQUEST if self._file.remote else 0):
            self._source.close()
            self._source, self._stop = self._file.chunks(needed), needed
        while self._stop < start + least and (piece := next(self._source, None)) is not None:
            while self._pieces and self._pieces[0][0] + len(self._pieces[0][1]) <= needed:
                self._pieces.popleft()
            self._hold(piece)
        views = self._views(start, self._stop)
        return (
            views[0]
            if len(views[0]) >= least
            else np.concatenate(self._views(start, start + least))
        )

    def _hold(self, piece: bytes) -> None:
        self._pieces.append((self._stop, np.frombuffer(piece, np.uint8)))
        self._stop += len(piece)

    def _views(self, start: int, stop: int) -> list[Array]:
        return [
            piece[max(start - offset, 0) : stop - offset]
            for offset, piece in self._pieces
            if start < offset + len(piece) and offset < stop
        ] or [np.empty(0, np.uint8)]
