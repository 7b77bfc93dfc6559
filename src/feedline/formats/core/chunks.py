"""What a format gives when a file is read from front to back."""

import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.formats.core.table import Table
from feedline.formats.text.encoding import warn_of_code_page
from feedline.io.listing import Listing

CHUNK_BYTES = 2**20


class Chunk(NamedTuple):
    """Consecutive rows of one file, not yet parsed."""

    start: Any
    """Splitting from here gives this chunk again. Saved states hold it, so it is JSON-safe."""
    decode: Callable[[], Table]
    """Parses the rows, of which there may be none. Any thread may call it, at any later time."""
    locate: Callable[[int], str]
    """Names the file, and the line, row or sample, of the chunk's n-th row."""


Chunks: TypeAlias = Generator[Chunk, None, None]
Split: TypeAlias = Callable[[Listing, Options, Any], Chunks]
"""Takes the listing of one file, and a chunk's `start` or None for the file's beginning."""


def by_blocks(open_reader: Callable[[Listing, Options], Reader]) -> Split:
    """For a format whose reader opens a single file quickly, such as by its footer."""
    return functools.partial(_blocks, open_reader)


def _blocks(
    open_reader: Callable[[Listing, Options], Reader],
    listing: Listing,
    options: Options,
    start: int | None,
) -> Chunks:
    """A chunk's start is the number of its first row."""
    reader = open_reader(listing, options)
    if options.encoding is None:
        warn_of_code_page(reader.code_page_files)
    rows, start = len(reader), start or 0
    wanted = max(rows * CHUNK_BYTES // max(reader.nbytes, 1), 1)
    cuts = np.arange(0, rows, wanted) if reader.cuts is None else np.unique(reader.cuts)
    # Small parts are joined, since each chunk costs some time in Python.
    cuts = cuts[(np.diff(cuts // wanted, prepend=-1) > 0) & (start < cuts) & (cuts < rows)]
    for first, stop in itertools.pairwise([start, *cuts.tolist(), rows]):
        if first < stop:
            yield _block(reader, first, stop)


def _block(reader: Reader, first: int, stop: int) -> Chunk:
    return Chunk(
        first,
        lambda: reader.read(np.arange(first, stop, dtype=np.int64)),
        lambda row: reader.locate(first + row),
    )
