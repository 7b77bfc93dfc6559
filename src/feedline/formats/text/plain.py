"""Text, a row for each line."""

import functools
from typing import Any

from feedline.batch.columns import Slices
from feedline.common.tensors import Ids
from feedline.formats.core.chunks import Chunk, Chunks
from feedline.formats.core.options import Options
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table
from feedline.formats.text.encoding import ENCODING_ADVICE, Text, checked_utf8, scan_text
from feedline.formats.text.lines import Lines, index_of, split_lines
from feedline.io.file import File
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing


def _decode(lines: Slices) -> Table:
    faults = Faults(len(lines))
    return Table({"text": checked_utf8(lines, faults, "the line", ENCODING_ADVICE)}, faults)


class _TextLines(Lines):
    """Reads each line into the column "text"."""

    def read(self, ids: Ids) -> Table:
        return _decode(self.lines(ids))


def open_text(listing: Listing, options: Options) -> Lines:
    def scan(file: File, progress: Progress) -> Index:
        return scan_text(
            file, options.encoding, progress, lambda t: index_of(split_lines(t, options.keep_blank))
        )

    options.chosen(["text"], listing.shown)
    files = listing.files()
    reader = _TextLines(files, indexes(files, scan, ["text", options.encoding, options.keep_blank]))
    reader.schema = {"text": "string"}
    return reader


def _split(listing: Listing, options: Options, start: Any) -> Chunks:
    options.chosen(["text"], listing.shown)
    (file,) = listing.files()
    for run in split_lines(Text.streamed(file, options.encoding), options.keep_blank, start):
        yield Chunk(run.start, functools.partial(_decode, run.records), run.locate)


FORMATS = (Format("text", open_text, "txt text", options=("encoding", "keep_blank"), split=_split),)
