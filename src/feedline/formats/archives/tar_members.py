"""Walks the headers of a tar file, compressed or not, and tells what its members' names mean."""

import contextlib
import re
import tarfile
from collections.abc import Callable, Generator, Iterator
from typing import Any

from feedline.io import limits
from feedline.io.compression import Compression, compression_of
from feedline.io.content import Content
from feedline.io.file import File, Seekable
from feedline.io.index import Progress

PICTURES = {"jpg", "jpeg", "png", "webp", "gif", "bmp"}
_HEADER_BYTES = 2**13
_TAIL_BYTES = 2**16
_WORTH_SKIPPING = 2**26
_KINDS = {"cls": "int64", "txt": "string", "text": "string", "json": "string"}
_NO_SAMPLE = re.compile(
    r"__[^/]*__/|(.*/)?(__MACOSX/|(README|readme|Readme|LICEN[SC]E|NOTICE|CHANGELOG)"
    r"\.(md|txt|rst|html)$)"
)


def split_name(name: str) -> tuple[str, str] | None:
    """A member's sample key and field, or None if it is part of no sample.

    Hidden files, names without a suffix, a README and folders like `__meta__` are left out.
    """
    name = name.removeprefix("./")
    if not name.isascii():  # Bytes that are not UTF-8 are written out, as in caf\xe9.
        name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    if not (stem and field) or _NO_SAMPLE.match(name):
        return None
    return folder + slash + stem, field.lower()


def field_kind(field: str) -> str:
    """The field's type in a schema: "int64", "string" or "bytes"."""
    return _KINDS.get(field.rpartition(".")[2], "bytes")


class Members:
    """One pass over a tar file's members. The data between their headers is not copied."""

    def __init__(self, file: File, progress: Progress, first: int = 0) -> None:
        """`first` is the offset of the header to begin at."""
        self._first = first
        self._file, self._progress = file, progress
        self._chunks: Generator[bytes, None, None] = file.chunks()
        self._held, self._start, self._taken = b"", 0, 0
        self.compression: Compression = None
        """Known once the pass has begun."""

    def __iter__(self) -> Iterator[tarfile.TarInfo]:
        try:
            self._held = next(self._chunks, b"")
            self.compression = compression_of(self._held, self._file)
            if self.compression:
                self._chunks.close()
                self._held, self._chunks = b"", self._decompressed()
            is_seekable = not (self.compression or self._file.remote)
            self.read = self._file.read if is_seekable else self._read_on
            """Gives the data of the latest member, from its `offset_data` and `size`."""
            yield from self._walk(self.read)
            if self.compression:  # Its checksum comes last.
                for _ in self._chunks:
                    self._progress(self._taken)
        finally:
            self._chunks.close()

    def _walk(self, read: Callable[[int, int], bytes]) -> Iterator[tarfile.TarInfo]:
        file = self._file

        def read_header(start: int, length: int) -> bytes:
            if length > limits.MOST_LINE_BYTES:
                raise limits.long_line(f"a header in {file}")
            return read(start, length)

        stream: Any = Seekable(read_header, ahead=_HEADER_BYTES)
        stream.seek(self._first)
        try:
            with tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    limits.require_decodable(member.size, f"{member.name} in {file}")
                    if member.size < 0:
                        raise tarfile.HeaderError(f"{member.name} has a negative size")
                    self._progress(self._taken if self.compression else member.offset)
                    yield member
                end = archive.offset
        except (tarfile.TarError, RecursionError) as error:
            raise ValueError(f"{file} is truncated, or no tar file: {error}") from None
        # tarfile takes a damaged header, or the end of the data, for the end of the archive.
        rest = read(end, _TAIL_BYTES)
        if len(rest) < tarfile.BLOCKSIZE or any(rest[: 2 * tarfile.BLOCKSIZE]):
            raise ValueError(f"{file} is truncated or damaged, after byte {end}")
        if b"ustar" in rest:
            raise ValueError(f"{file} holds several archives end to end. Keep them apart")

    def _decompressed(self) -> Generator[bytes, None, None]:
        with contextlib.closing(Content(self._file, self.compression).pieces()) as pieces:
            for data, taken in pieces:
                self._taken = taken
                yield data

    def _read_on(self, start: int, length: int) -> bytes:
        """Reads from the chunks. No read may start before the last one did."""
        if start < self._start:
            return b""
        if not self.compression and start - self._start - len(self._held) > _WORTH_SKIPPING:
            self._chunks.close()
            self._held, self._start, self._chunks = b"", start, self._file.chunks(start)
        stop, parts = self._start + len(self._held), [self._held]
        if stop < start + length:
            first = min(start, stop)
            parts = [self._held[first - self._start :]]
            for chunk in self._chunks:
                if stop <= start:
                    parts, first = [], stop
                parts.append(chunk)
                stop += len(chunk)
                if stop >= start + length:
                    break
            self._held, self._start = b"".join(parts), first
        return self._held[start - self._start : start - self._start + length]
