"""A file's bytes once decompressed and turned into UTF-8, readable from any offset.

Nothing is written to disk. Reads save decoder states in memory, and each read resumes from the
nearest one, so random access costs a process at most one extra pass over a compressed file.
"""

import bisect
import codecs
import dataclasses
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.io import limits
from feedline.io.file import File

_READ_BYTES = 2**20
_FEED_BYTES = 2**16
_STEP_BYTES = 2**18
# A kept state takes about 40 KB.
_SPACING_BYTES = (2**20, 2**23)
GZIP, DEFLATE = 31, -15
_OTHER_COMPRESSIONS = {b"\x28\xb5\x2f\xfd": "Zstandard", b"\xfd7zX": "XZ", b"BZh9": "bzip2"}


class _State(NamedTuple):
    """A point from which decoding can resume."""

    given: int
    """The offset in the decoded content."""
    taken: int
    """The offset in the stored file."""
    inflater: Any
    decoder: tuple[bytes, int] | None


@dataclasses.dataclass
class Content:
    """The decoded bytes of a file, or of its range from `start` to `stop`."""

    file: File
    compression: int | None
    encoding: str | None = None
    """None leaves the bytes as they are."""
    bare_returns: bool = False
    """Whether lines end in a carriage return alone."""
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        self._states: list[_State] = []
        self._latest: _State | None = None

    def __reduce__(self) -> Any:
        return Content, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @classmethod
    def of(cls, file: File) -> "Content":
        magic = file.read(0, 4)
        if other := _OTHER_COMPRESSIONS.get(magic):
            raise ValueError(f"{file} is compressed with {other}. Unpack it, or use gzip")
        return cls(file, GZIP if magic[:2] == b"\x1f\x8b" else None)

    @property
    def is_plain(self) -> bool:
        return not (self.compression or self.encoding or self.bare_returns)

    @property
    def is_seekable(self) -> bool:
        """Whether reading one small record from anywhere is cheap."""
        return self.is_plain and self.file.remote is None

    def read(self, start: int, length: int) -> bytes:
        """Reads `length` decoded bytes from `start`, or fewer at the end of the content."""
        if self.is_plain:
            return self.file.read(self.start + start, length)
        states, pieces = self._states, []
        known = bisect.bisect_right(states, start, key=lambda state: state.given)
        state, latest = states[known - 1] if known else self._first(), self._latest
        if latest and state.given < latest.given <= start:
            state = latest
        spacing = min(max(length, _SPACING_BYTES[0]), _SPACING_BYTES[1])
        for data, before in self._decode(state):
            pieces.append(data[max(start - before.given, 0) : start + length - before.given])
            if before.given >= (states[-1].given if states else 0) + spacing and length > 2**16:
                bisect.insort(states, before, key=lambda state: state.given)
            if before.given + len(data) >= start + length:
                self._latest = before
                break
        return b"".join(pieces)

    def pieces(self, limited: bool = True) -> Iterator[tuple[bytes, int]]:
        """Yields all of the content in pieces, each with its offset in the stored file."""
        for data, before in self._decode(self._first()):
            if limited:
                self.require_modest(before.given, before.taken)
            yield data, before.taken

    @property
    def taken(self) -> int:
        """About how far into the file the last read went."""
        return self._latest.taken if self._latest else 0

    def require_modest(self, given: int, taken: int) -> None:
        if given > max(limits.FREE_EXPANSION_BYTES, limits.MOST_EXPANSION * taken):
            raise ValueError(
                f"{self.file} expands more than the limit of {limits.MOST_EXPANSION} times. "
                "If that is as it should be, unpack it first"
            )

    def _first(self) -> _State:
        return _State(
            0, self.start, self.compression and zlib.decompressobj(self.compression), None
        )

    def _decode(self, state: _State) -> Iterator[tuple[bytes, _State]]:
        """Yields decoded pieces from `state` on, each with the state at its start."""
        stop = self.file.size if self.stop is None else self.stop
        decoder = codecs.getincrementaldecoder(self.encoding)() if self.encoding else None
        if decoder and state.decoder:
            decoder.setstate(state.decoder)
        stored = memoryview(b"")
        while True:
            if not stored:
                stored = memoryview(
                    self.file.read(state.taken, min(_READ_BYTES, stop - state.taken))
                )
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
            return bytes(stored), len(stored), None
        fed = stored[:_FEED_BYTES]
        if inflater.eof:
            if padding := len(fed) - len(bytes(fed).lstrip(b"\0")):
                return b"", padding, inflater
            if not fed:
                return b"", 0, inflater
            inflater = zlib.decompressobj(GZIP)  # A gzip file may hold several members.
        data = inflater.decompress(fed, _STEP_BYTES)
        if not (data or fed or inflater.eof):
            raise ValueError(f"{self.file} is truncated: its compressed data stops short")
        left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        return data, len(fed) - len(left), inflater
