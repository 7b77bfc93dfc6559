"""Finds how a text file is encoded, and cuts it into runs of whole lines."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

from feedline.io import limits
from feedline.io.content import Content
from feedline.io.file import File
from feedline.io.index import Index, Progress

_HEAD_BYTES = 2**16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ADVICE = "Name its encoding, as in encoding='cp1251'"


class _NotUtf8(Exception):
    """A file that was assumed to be UTF-8 is not, so the scan must start again."""


class Text:
    """A file as UTF-8, for one scan."""

    def __init__(self, content: Content, progress: Progress, trusted: bool) -> None:
        self.content, self._progress, self._trusted = content, progress, trusted
        self.start = 3 if content.read(0, 3) == codecs.BOM_UTF8 else 0

    def runs(self) -> Iterator[tuple[int, bytes]]:
        """Yields (offset, run) for about a megabyte of whole lines. The last may lack a newline."""
        offset, pending, size = 0, list[bytes](), 0
        for data, taken in self.content.pieces():
            self._progress(taken)
            end = data.rfind(b"\n") + 1
            if size + (data.find(b"\n") if end else len(data)) > limits.MOST_LINE_BYTES:
                raise limits.long_line(f"a line of {self.content.file}")
            if end and size + end >= 2**19:
                yield self._checked(offset, b"".join([*pending, data[:end]]))
                offset, pending, size, data = offset + size + end, [], 0, data[end:]
            pending.append(data)
            size += len(data)
        if size:
            yield self._checked(offset, b"".join(pending))

    def _checked(self, offset: int, run: bytes) -> tuple[int, bytes]:
        if not (self._trusted or run.isascii()):
            try:
                run.decode()
            except UnicodeDecodeError:
                raise _NotUtf8 from None
        return (offset, run) if offset else (self.start, run[self.start :])


def scan_text(
    file: File, encoding: str | None, progress: Progress, scan: Callable[[Text], Index]
) -> Index:
    """Detects the encoding, runs `scan` and notes it in the index. `scan` reports bad UTF-8."""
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
    try:
        index = scan(Text(content, progress, known is not None))
    except _NotUtf8:
        content = dataclasses.replace(content, encoding=_older_encoding(raw))
        index = scan(Text(content, progress, True))
    index.facts["content"] = content.compression, content.encoding, content.bare_returns
    return index


def reopened(file: File, facts: dict[str, Any]) -> Content:
    return Content(file, *facts["content"])


def _by_first_bytes(head: bytes, file: File) -> str | None:
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-be" if even > odd else "utf-16-le"
    if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{file} is a workbook or an archive, not text. Save it as CSV")
    if even + odd > len(head) / 20:
        raise ValueError(f"{file} is not text: it holds many zero bytes. Check the format")
    return None


def _older_encoding(raw: Content) -> str | None:
    """Returns "cp1252", or None for slightly damaged UTF-8. Raises for any other encoding."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    wide = stray = in_words = 0
    fits = True
    for data, _ in raw.pieces():
        if not (text := decoder.decode(data)).isascii():
            strays = re.findall("[\udc80-\udcff]+", text)
            stray += sum(map(len, strays))
            wide += len(text) - len(text.encode("ascii", "ignore")) - sum(map(len, strays))
            # Long runs of non-ASCII bytes suggest a non-Latin script, not accented letters.
            in_words += sum(map(len, re.findall(rb"[\x80-\xff]{4,}", data)))
            fits = fits and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", data)
    if wide >= stray:
        return None
    if not fits or in_words > stray / 2:
        raise ValueError(f"{raw.file} is neither UTF-8 nor Windows-1252. {_ADVICE}")
    if wide > stray / 20:
        raise ValueError(f"{raw.file} mixes UTF-8 with another encoding. Save it in one")
    return "cp1252"
