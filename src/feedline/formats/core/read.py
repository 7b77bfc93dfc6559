"""The front door to users' files."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np

from feedline.common import checks
from feedline.common.argument_hints import READ_HINTS, with_hints
from feedline.datasets.dataset import Dataset
from feedline.formats.core import detection
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.formats.core.registry import all_formats
from feedline.formats.core.source import Files
from feedline.formats.core.streaming import StreamedFiles
from feedline.formats.core.window import plan_blocks
from feedline.formats.text.encoding import warn_of_code_page
from feedline.io.listing import Listing
from feedline.streams.stream import Stream, stream_of_rows


class _Keywords(TypedDict, total=False):
    """The keyword arguments that the overloads of `read` share."""

    encoding: str | None
    types: Mapping[str, Any] | None
    delimiter: str | None
    decimal: str | None
    header: int | bool | Sequence[str] | None
    quoted: bool | None
    escaped: bool
    keep_blank: bool
    classes: Sequence[str] | None
    dtype: Any
    epoch_size: int | None


@overload
def read(
    path: Any,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    fill: Any = None,
    window: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    stream: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Dataset: ...
@overload
def read(
    path: Any,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    fill: Any = None,
    window: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    stream: Literal[True],
    **options: Unpack[_Keywords],
) -> Stream: ...
@overload
def read(
    path: Any,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    fill: Any = None,
    window: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    stream: bool,
    **options: Unpack[_Keywords],
) -> Dataset | Stream: ...
@with_hints(READ_HINTS)
def read(
    path: Any,
    format: str | None = None,
    columns: Sequence[str] | None = None,
    fill: Any = None,
    window: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    *,
    encoding: str | None = None,
    types: Mapping[str, Any] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | bool | Sequence[str] | None = None,
    quoted: bool | None = None,
    escaped: bool = False,
    keep_blank: bool = False,
    classes: Sequence[str] | None = None,
    dtype: Any = None,
    stream: bool = False,
    epoch_size: int | None = None,
) -> Dataset | Stream:
    """A dataset of dict samples, read straight from files.

    Images arrive as their files' bytes, which `fl.vision` turns into pixels.

    path: a file, a folder, a pattern (`*`, `**`, `shard-{000..127}.tar`), a URL, or a list of them.
    format: one of npy, npz, idx, parquet, arrow, csv, tsv, jsonl, text, tar, images, audio, video,
        tokens and hdf5. By default it goes by the names and the contents.
    columns: read only these. The others may then differ between files.
    fill: stands in for nulls, which are otherwise errors. One value, or a dict by column, with
        "a.b" for a struct's member. A number leaves text and lists empty. It must fit the column:
        NaN among integers needs `types={"age": float}` as well. `fill={"age": None}` keeps that
        column as Python objects, with None for each null. A string also fills a CSV file's empty
        text cells, which are otherwise "".
    window: how many rows a shuffle mixes at a time, where files are streamed or decoded in blocks.
    storage_options: options for fsspec, such as credentials, `endpoint_url` or `headers`.
    stream: give a `Stream`, which begins at once, with no scan of the files.
    epoch_size: as for `fl.stream`. With it, each rank reads only its own files.

    The rest settle what the files leave open. Errors say when one is needed.

    encoding: the text's encoding. UTF-8, UTF-16 and UTF-32 are found without it. Other text is
        read as Windows-1252, with a warning.
    types: a dict of str, int, float or bool, by column of a CSV or JSON Lines file.
    delimiter, decimal, quoted: a CSV file's separator, its decimal mark, and whether
        quotation marks enclose values.
    escaped: in a CSV file, a backslash escapes a quotation mark, the delimiter or a backslash, as
        Spark and R write them. Other backslashes stay.
    header: the number of a CSV file's header line, from 1; or False, or the names, if it has none.
    keep_blank: give a text file's blank lines as rows, and a CSV file's rows of empty fields.
        Files that are aligned line by line need this.
    classes: a folder's classes in the order of their labels, such as another folder's.
    dtype: the type of the numbers in a raw token file, such as "uint16". It implies that format.
    """
    formats = all_formats()
    checks.one_of("format", format, (None, *formats))
    window = None if window is None else checks.whole("window", window, 1)
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(storage_options).__name__}")
    stream = checks.flag("stream", stream)
    if epoch_size is not None:
        epoch_size = checks.whole("epoch_size", epoch_size, 1)
        if not stream:
            raise ValueError(f"{epoch_size=} needs stream=True. An epoch is otherwise all the rows")
    names: Any = columns
    options = Options(
        names,
        fill,
        encoding,
        types,
        delimiter,
        decimal,
        header,
        quoted,
        keep_blank,
        classes,
        dtype,
        escaped,
    )
    listing = Listing(path, storage_options)
    if format is None and dtype is not None:
        # pandas users write dtype= for a table's types. Its bytes must not be read as tokens.
        kinds = {detection.by_name(entry.name) for entry in listing.entries}
        is_table = kinds <= {"csv", "tsv", "jsonl"} or isinstance(dtype, Mapping) or dtype is str
        format = None if is_table else "tokens"
    format, listing.entries = detection.choose(listing, format)
    options.require_fit(format, {name: each.options for name, each in formats.items()})
    if package := formats[format].needs:
        checks.needs(package, f"reading {format}")
    # Once glibc has freed a block this large, it keeps freed pages for reuse. It would otherwise
    # hand back those of each megabyte read, and fault them in again for the next.
    np.empty(2**24, np.uint8)
    if stream and (split := formats[format].split):
        return Stream(StreamedFiles(format, split, listing, options, window, epoch_size))
    reader = formats[format].open(listing, options)
    if not len(reader):
        raise ValueError(f"{listing.shown} has no rows")
    if encoding is None:
        warn_of_code_page(reader.code_page_files)
    if reader.prefers_blocks and _fits_in_window(reader):
        # With every block open, the shuffle is the one that seekable files have.
        reader.seekable, window = False, None
    files = Files(format, reader, options, window)
    return stream_of_rows(files, epoch_size) if stream else Dataset(files)


def _fits_in_window(reader: Reader) -> bool:
    firsts, open_blocks = plan_blocks(reader, None)
    return open_blocks >= len(firsts) - 1
