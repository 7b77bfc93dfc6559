"""Finds how a text file is encoded, and cuts it into runs of whole lines."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.common import checks
from feedline.io import limits
from feedline.io.content import Content
from feedline.io.file import File
from feedline.io.index import Index, Progress

_HEAD_BYTES = 2**16
_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")


class _NotUtf8(Exception):
    """A file that was assumed to be UTF-8 is not, so the scan must start again."""


class Text:
    """A file as UTF-8, for one scan."""

    def __init__(self, content: Content, progress: Progress, trusted: bool) -> None:
        self.content, self._progress, self._trusted = content, progress, trusted
        self.start = 3 if content.read(0, 3) == codecs.BOM_UTF8 else 0

    def runs(self, ending: bytes = b"\n") -> Iterator[tuple[int, bytes]]:
        """Yields (offset, run) for about a megabyte of whole lines. The last may lack a newline."""
        offset, pending, size = 0, list[bytes](), 0
        for data, taken in self.content.pieces():
            self._progress(taken)
            end = data.rfind(ending) + 1
            if size + (data.find(ending) if end else len(data)) > limits.MOST_LINE_BYTES:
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
    try:
        index = scan(Text(content, progress, is_certain))
    except _NotUtf8:
        content = dataclasses.replace(content, encoding=_code_page(Content.of(file)))
        index = scan(Text(content, progress, True))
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
