"""A file's bytes once decompressed and turned into UTF-8, readable from any offset.

For gzip and for encodings, reads save decoder states in memory, and each read resumes from the
nearest one, so random access costs a process at most one extra pass over the file. The other
compressions have no state that can be saved: see `unpacked.py`.
"""

import bisect
import codecs
import contextlib
import dataclasses
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, cast

from feedline.io import limits
from feedline.io.compression import (
    FEED_BYTES,
    GZIP,
    MAGIC_BYTES,
    STEP_BYTES,
    Compression,
    compression_of,
    truncated,
)
from feedline.io.file import File
from feedline.io.unpacked import Unpacked

_READ_BYTES = 2**20
# A kept state takes about 40 KB.
_SPACING_BYTES = (2**20, 2**23)
_DEFLATE_BEST = 1032


class _State(NamedTuple):
    """A point from which decoding can resume."""

    given: int
    """The offset in the decoded content."""
    taken: int
    """The offset in the stored file, or in the bytes of its `Unpacked`."""
    inflater: Any
    decoder: tuple[bytes, int] | None


@dataclasses.dataclass
class Content:
    """The decoded bytes of a file, or of its range from `start` to `stop`."""

    file: File
    compression: Compression
    encoding: str | None = None
    """None leaves the bytes as they are."""
    bare_returns: bool = False
    """Whether lines end in a carriage return alone."""
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        self._states: list[_State] = []
        self._latest: _State | None = None
        self._stop = self.file.size if self.stop is None else self.stop
        self._unpacked = None
        if isinstance(self.compression, str):
            self._unpacked = Unpacked(self.file, self.compression, self.start, self._stop)

    def __reduce__(self) -> Any:
        return Content, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @classmethod
    def of(cls, file: File) -> "Content":
        return cls(file, compression_of(file.read(0, MAGIC_BYTES), file))

    @property
    def is_plain(self) -> bool:
        return not (self.compression or self.encoding or self.bare_returns)

    @property
    def is_seekable(self) -> bool:
        """Whether reading one small record from anywhere is cheap."""
        return self.is_plain and self.file.remote is None

    @property
    def most_bytes(self) -> int:
        """A bound on the decompressed size, for checking what a header claims."""
        stored = self._stop - self.start
        if self._unpacked:
            return max(limits.FREE_EXPANSION_BYTES, limits.MOST_EXPANSION * stored)
        return stored * (_DEFLATE_BEST if self.compression else 1)

    def read(self, start: int, length: int) -> bytes:
        """Reads `length` decoded bytes from `start`, or fewer at the end of the content."""
        if self.is_plain:
            return self.file.read(self.start + start, length)
        if self._unpacked and not (self.encoding or self.bare_returns):
            return self._unpacked.read(start, length)
        states, pieces = self._states, []
        known = bisect.bisect_right(states, start, key=lambda state: state.given)
        state, latest = states[known - 1] if known else self._first(), self._latest
        if latest and state.given < latest.given <= start:
            state = latest
        if self._unpacked and start - state.given > _READ_BYTES:
            self._unpacked.keep_copy()  # Otherwise each thread would unpack its own way there.
        spacing = min(max(length, _SPACING_BYTES[0]), _SPACING_BYTES[1])
        for data, before in self._decode(state, self._stored(state.taken)):
            pieces.append(data[max(start - before.given, 0) : start + length - before.given])
            if before.given >= (states[-1].given if states else 0) + spacing and length > 2**16:
                bisect.insort(states, before, key=lambda state: state.given)
            if before.given + len(data) >= start + length:
                self._latest = before
                break
        return b"".join(pieces)

    def pieces(self, limited: bool = True) -> Generator[tuple[bytes, int], None, None]:
        """Yields all of the content in pieces, each with its offset in the stored file.

        `limited=False` lifts the limit on expansion for zlib, which has a bound of its own.
        """
        taken = 0

        def unpacked(source: Unpacked) -> Generator[bytes, None, None]:
            nonlocal taken
            for data, offset in source.pieces():
                taken = offset
                yield data

        source = self._unpacked
        chunks = unpacked(source) if source else self.file.chunks(self.start, self._stop)
        with contextlib.closing(chunks):
            for data, before in self._decode(self._first(), _evenly_cut(chunks)):
                if limited:
                    limits.check_expansion(self.file, before.given, before.taken)
                yield data, taken if source else before.taken

    def _first(self) -> _State:
        inflater = isinstance(self.compression, int) and zlib.decompressobj(self.compression)
        return _State(0, 0 if self._unpacked else self.start, inflater, None)

    def _stored(self, start: int) -> Iterator[memoryview]:
        while data := (
            self._unpacked.read(start, _READ_BYTES)
            if self._unpacked
            else self.file.read(start, min(_READ_BYTES, self._stop - start))
        ):
            yield memoryview(data)
            start += len(data)

    def _decode(
        self, state: _State, chunks: Iterator[memoryview]
    ) -> Iterator[tuple[bytes, _State]]:
        """Yields decoded pieces from `state` on, each with the state at its start."""
        decoder = codecs.getincrementaldecoder(self.encoding)() if self.encoding else None
        if decoder and state.decoder:
            decoder.setstate(state.decoder)
        stored = memoryview(b"")
        while True:
            stored = stored or next(chunks, stored)
            inflater = state.inflater and state.inflater.copy()
            try:
                data, used, inflater = self._inflate(inflater, stored)
                has_ended = not (data or used)
                if decoder:
                    data = decoder.decode(data, has_ended).encode()
            except (zlib.error, UnicodeError) as error:
                what = (
                    f"is not {self.encoding}" if isinstance(error, UnicodeError) else "is damaged"
                )
                raise ValueError(f"{self.file} {what}, after byte {state.taken}: {error}") from None
            if has_ended:
                return
            yield data.replace(b"\r", b"\n") if self.bare_returns else data, state
            stored, saved = stored[used:], decoder.getstate() if decoder else None
            state = _State(state.given + len(data), state.taken + used, inflater, saved)

    def _inflate(self, inflater: Any, stored: memoryview) -> tuple[bytes, int, Any]:
        if not inflater:
            whole = stored.obj
            is_whole = type(whole) is bytes and len(whole) == len(stored)
            return cast(bytes, whole) if is_whole else bytes(stored), len(stored), None
        fed = stored[:FEED_BYTES]
        if inflater.eof:
            if padding := len(fed) - len(bytes(fed).lstrip(b"\0")):
                return b"", padding, inflater
            if not fed:
                return b"", 0, inflater
            inflater = zlib.decompressobj(GZIP)  # A gzip file may hold several members.
        data = inflater.decompress(fed, STEP_BYTES)
        if not (data or fed or inflater.eof):
            raise truncated(self.file)
        left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        return data, len(fed) - len(left), inflater


def _evenly_cut(chunks: Iterable[bytes]) -> Iterator[memoryview]:
    """Cuts at every megabyte. Blocks end where pieces do, so they must not depend on a server."""
    parts, room = list[memoryview](), _READ_BYTES
    for data in chunks:
        chunk = memoryview(data)
        while len(chunk) >= room:
            yield memoryview(b"".join([*parts, chunk[:room]])) if parts else chunk[:room]
            chunk, parts, room = chunk[room:], [], _READ_BYTES
        if chunk:
            parts.append(chunk)
            room -= len(chunk)
    if parts:
        yield memoryview(b"".join(parts))
