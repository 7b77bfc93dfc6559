"""Text, a row for each line."""

from feedline.common.tensors import Ids
from feedline.formats.core.chunks import Chunks
from feedline.formats.core.options import Options
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, Table, check_text
from feedline.formats.text.encoding import scan_text
from feedline.formats.text.line_stream import line_runs
from feedline.formats.text.lines import Lines, scan_lines
from feedline.io.file import File
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing


class _TextLines(Lines):
    """Reads each line into the column "text"."""

    def read(self, ids: Ids) -> Table:
        lines, faults = self.lines(ids), Faults(len(ids))
        check_text(lines, faults, "the line")
        return Table({"text": lines}, faults)


def open_text(listing: Listing, options: Options) -> Lines:
    def scan(file: File, progress: Progress) -> Index:
        return scan_text(
            file, options.encoding, progress, lambda t: scan_lines(t, options.keep_blank)
        )

    options.chosen(["text"], listing.shown)
    files = listing.files()
    reader = _TextLines(files, indexes(files, scan, ["text", options.encoding, options.keep_blank]))
    reader.schema = {"text": "string"}
    return reader


def _runs(listing: Listing, options: Options, start: object) -> Chunks:
    options.chosen(["text"], listing.shown)
    return line_runs(listing, options, start, lambda line: {"text": line})


FORMATS = (Format("text", open_text, "txt text", options=("encoding", "keep_blank"), split=_runs),)
