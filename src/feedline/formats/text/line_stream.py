"""Files with one record on each line, read from front to back."""

import codecs
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from feedline.formats.core.chunks import BadRecord, Chunks, of_samples
from feedline.formats.core.options import Options
from feedline.formats.text.encoding import Text, decoded
from feedline.io.fetch import PAGE
from feedline.io.file import File
from feedline.io.listing import Listing


def line_runs(
    listing: Listing, options: Options, start: Any, parse: Callable[[str], Any]
) -> Chunks:
    """A run's start is its offset in the text and its line's number. `parse` raises ValueError."""
    (file,), (offset, line) = listing.files(), start or (0, 1)
    file = dataclasses.replace(file, is_read_once=True)
    content, base = decoded(file, options.encoding)[0], 0
    if content.is_plain:
        base = offset - offset % PAGE  # So that runs end where they did in an unbroken reading.
        content = dataclasses.replace(content, start=base)
    for at, run in Text(content, lambda _: None, trusted=True).runs():
        if (skipped := offset - base - at) < len(run):
            run, at = run[max(skipped, 0) :], max(base + at, offset)
            yield of_samples([at, line], _samples(file, run, line, options.keep_blank, parse), file)
            line += run.count(b"\n")


def _samples(
    file: File, run: bytes, first: int, keep_blank: bool, parse: Callable[[str], Any]
) -> Iterator[Any]:
    for number, line in enumerate(run.removesuffix(b"\n").split(b"\n"), first):
        line = line.rstrip(b"\r").removeprefix(codecs.BOM_UTF8)
        if keep_blank or line.strip(b" \t\r\f\v\x1a"):
            try:
                yield parse(line.decode())
            except UnicodeDecodeError:
                fix = "If the file has another encoding, name it, as in encoding='cp1252'"
                yield BadRecord(f"{file}, line {number} is not UTF-8. {fix}")
            except (ValueError, RecursionError) as error:
                yield BadRecord(f"{file}, line {number}: {error}")
