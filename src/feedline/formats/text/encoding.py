"""Finds how a text file is encoded, and cuts it into runs of whole lines."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from feedline import _native
from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.tensors import Array
from feedline.execute.machine import usable_cpus
from feedline.formats.core.table import Faults
from feedline.io import limits
from feedline.io.concurrency import concurrently
from feedline.io.content import Content
from feedline.io.fetch import PAGE
from feedline.io.file import File
from feedline.io.index import Index, Progress

T = TypeVar("T")
R = TypeVar("R")
ENCODING_ADVICE = ". If the file has another encoding, name it, as in encoding='cp1252'"
_HEAD_BYTES = 2**16
_LEAST_RUN_BYTES = 2**19  # The parts of a CSV file, and so its shuffle order, depend on it.
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_being_scanned: list[File] = []


class _NotUtf8(Exception):
    """A file that was assumed to be UTF-8 is not, so the scan must start again."""


class Text:
    """A file as UTF-8, for one pass over it."""

    def __init__(self, content: Content, progress: Progress, trusted: bool) -> None:
        self.content, self._progress, self._trusted = content, progress, trusted
        self.file = content.file
        self.start = 3 if content.read(0, 3) == codecs.BOM_UTF8 else 0

    @classmethod
    def streamed(cls, file: File, encoding: str | None) -> "Text":
        """For a stream, which goes by the file's start. A line that is not UTF-8 is a fault."""
        content, _ = decoded(dataclasses.replace(file, is_read_once=True), encoding)
        return cls(content, lambda _: None, trusted=True)

    def runs(self, ending: bytes = b"\n", start: int = 0) -> Iterator[tuple[int, Array]]:
        """Yields (offset, run) for about a megabyte of whole lines. The last may lack a newline.

        From the offset of a run as `start`, the runs are those of an unbroken reading.
        """
        content, pending, size = self.content, list[Array](), 0
        offset = skip = start if start > self.start else 0
        if content.is_plain and offset:
            skip = offset % PAGE
            content = dataclasses.replace(content, start=offset - skip)
        for piece, taken in content.pieces():
            self._progress(taken)
            piece, skip = piece[skip:], max(skip - len(piece), 0)
            data, end = np.frombuffer(piece, np.uint8), piece.rfind(ending) + 1
            if size + (piece.find(ending) if end else len(data)) > limits.MOST_LINE_BYTES:
                raise limits.long_line(f"a line of {self.file}")
            if end and size + end >= _LEAST_RUN_BYTES:
                yield self._checked(offset, np.concatenate([*pending, data[:end]]))
                offset, pending, size, data = offset + size + end, [], 0, data[end:]
            pending.append(data)
            size += len(data)
        if size:
            yield self._checked(offset, np.concatenate(pending))

    def _checked(self, offset: int, run: Array) -> tuple[int, Array]:
        if not self._trusted and first_bad_byte(run) is not None:
            raise _NotUtf8
        return (offset, run) if offset else (self.start, run[self.start :])

    def map(self, parse: Callable[[T], R], parts: Iterable[T]) -> Iterator[R]:
        """`parse(part)` for each of the file's parts, in order. Scans share the cores."""
        cpus, runs = usable_cpus(), self.file.size // _LEAST_RUN_BYTES
        return concurrently(parse, parts, lambda: min(cpus // len(_being_scanned), runs))


def first_bad_byte(data: Array) -> int | None:
    """Where the data stops being UTF-8, if it does."""
    found = _native.find_bad_utf8(data, np.zeros(1, np.int64), np.array([len(data)]))
    return found[0][1] if found else None


def checked_utf8(text: Slices, faults: Faults, name: str, advice: str = "") -> Slices:
    """The text, with a fault and an empty value for each row that is not UTF-8."""
    assert text.lengths is not None
    lengths = text.lengths.copy()
    for row, offset in _native.find_bad_utf8(text.flat, text.starts, lengths):
        faults.add(row, f"{name} is not UTF-8, at its byte {offset}{advice}")
        lengths[row] = 0
    return Slices(text.arrays, text.starts, lengths, text.form)


def decoded(file: File, encoding: str | None) -> tuple[Content, bool]:
    """The file as UTF-8, going by its start, and whether its encoding is certain."""
    raw = Content.of(file)
    head = raw.read(0, _HEAD_BYTES)
    known = encoding or _by_first_bytes(head, file)
    content = dataclasses.replace(raw, encoding=None if known in ("utf-8", "utf-8-sig") else known)
    head = content.read(0, _HEAD_BYTES)
    content.bare_returns = (
        bool(re.match(rb"[^\n\r]*\r+[^\n\r]", head))
        and b"\r\n" not in head
        and head.count(b"\r") > head.count(b"\n")
    )
    return content, known is not None


def scan_text(
    file: File, encoding: str | None, progress: Progress, scan: Callable[[Text], Index]
) -> Index:
    """Detects the encoding, runs `scan` and notes it in the index. `scan` reports bad UTF-8."""
    content, is_certain = decoded(file, encoding)
    _being_scanned.append(file)
    try:
        index = scan(Text(content, progress, is_certain))
    except _NotUtf8:
        content = dataclasses.replace(content, encoding=_code_page(Content.of(file)))
        index = scan(Text(content, progress, True))
    finally:
        _being_scanned.remove(file)
    index.facts["content"] = content.compression, content.encoding, content.bare_returns
    return index


def reopened(file: File, facts: dict[str, Any]) -> Content:
    return Content(file, *facts["content"])


def in_code_page(contents: Sequence[Content]) -> list[File]:
    return [content.file for content in contents if content.encoding == "cp1252"]


def warn_of_code_page(files: Sequence[File]) -> None:
    """`files` were decoded as Windows-1252, though the user named no encoding."""
    if files:
        others = f" (and {len(files) - 1} more)" if len(files) > 1 else ""
        checks.warn(
            f"{files[0]}{others} is not Unicode, so it is read as Windows-1252. Text in another "
            "code page comes out garbled. Pass encoding='cp1252' if that is right, or the "
            "file's own, as in encoding='cp1251'"
        )


def _by_first_bytes(head: bytes, file: File) -> str | None:
    """The form of Unicode that `head` shows. None leaves it open."""
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{file} is a workbook or an archive, not text. Save it as CSV")
    if b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        import chardet

        candidates = ["utf-8", "cp1252", *_WIDE_ENCODINGS]
        found = chardet.detect(head, include_encodings=candidates, compat_names=False)["encoding"]
        if found in _WIDE_ENCODINGS:
            return found
    if head.count(0) > len(head) / 20:
        raise ValueError(
            f"{file} is not text: it holds many zero bytes. Check the format, or give encoding="
        )
    return None


def _code_page(raw: Content) -> str | None:
    """Returns "cp1252" for a file that is not UTF-8, or None if only a few of its bytes are not.

    chardet would call such damaged UTF-8 Windows-1252, and so garble every row for one bad byte.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    valid = invalid = 0
    fits = True
    for data, _ in raw.pieces():
        text = decoder.decode(data)
        good = text.encode("utf-8", "ignore").decode()
        invalid += len(text) - len(good)
        valid += len(good) - len(good.encode("ascii", "ignore"))
        fits = fits and "\ufffd" not in data.decode("cp1252", "replace")
    if valid >= invalid:
        return None
    if not fits:
        raise ValueError(
            f"{raw.file} is neither Unicode nor Windows-1252. Name its encoding, as in "
            "encoding='cp1251'"
        )
    return "cp1252"
