"""Reads Parquet. Each row group is one part."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from feedline.formats.core.chunks import by_blocks
from feedline.formats.core.lazy_arrow import pa, pc, pq
from feedline.formats.core.options import Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.registry import Format
from feedline.formats.tables.arrow_files import first_line, is_damage, opened
from feedline.formats.tables.arrow_shards import Shards
from feedline.formats.tables.lakehouse import claim_live_files
from feedline.formats.tables.schemas import schema_bytes, schema_of
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index, current_indexes
from feedline.io.listing import Listing
from feedline.plan.blocks import MOST_LANES

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 16}
_KEPT_FOOTER_BYTES = 2**22
# Smaller blocks are many enough to keep the cores busy, each on one thread.
_THREADED_BYTES = 2**23
_MOST_MILLISECONDS = 2**63 // 10**6  # Of the times that 64 bits of nanoseconds can hold.


def _scan(file: File, columns: list[str] | None) -> Index:
    try:
        with opened(file) as stream:
            parquet = pq.ParquetFile(stream)
            metadata, schema = parquet.metadata, parquet.schema_arrow
            coarse = pq.ParquetFile(stream, metadata=metadata, coerce_int96_timestamp_unit="us")
        limits.require_few_columns(len(columns or schema), file)
        leaves = _leaves(metadata, set(columns or schema.names))
        has_far_dates = _has_far_dates(file, metadata, leaves)
    except (pa.ArrowException, OSError) as error:
        if not is_damage(error):
            raise
        raise ValueError(f"{file} is truncated, or no Parquet file: {first_line(error)}") from None
    rows, sizes, repetitive = [], [], set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows.append(group.num_rows)
        sizes.append(0)
        for chunk in map(group.column, leaves):
            least = chunk.num_values * _WIDTHS.get(chunk.physical_type, 8)
            is_text = chunk.physical_type.endswith("BYTE_ARRAY")
            sizes[-1] += least + (chunk.total_uncompressed_size if is_text else 0)
            # Repeated text is read as a dictionary: expanded, it could take far more memory.
            if is_text and _repeats(chunk):
                repetitive.add(chunk.path_in_schema)
    arrays = {"rows": np.array(rows, np.int64), "bytes": np.array(sizes, np.int64)}
    if not coarse.schema_arrow.equals(schema):
        arrays["schema_in_microseconds"] = schema_bytes(coarse.schema_arrow)
    facts = {"dictionaries": sorted(repetitive & set(schema.names)), "far_dates": has_far_dates}
    return Index(facts, {**arrays, "schema": schema_bytes(schema)})


def _leaves(metadata: Any, names: Collection[str]) -> list[int]:
    """The numbers of the stored columns that make up these fields. A name may hold dots."""
    paths = (column.path.split(".") for column in _stored_columns(metadata))
    prefixes = (itertools.accumulate(path, "{}.{}".format) for path in paths)
    return [leaf for leaf, each in enumerate(prefixes) if any(name in names for name in each)]


def _stored_columns(metadata: Any) -> Iterator[Any]:
    return map(metadata.schema.column, range(metadata.num_columns))


def _repeats(chunk: Any) -> bool:
    """Whether the data pages are so small that they can hold only dictionary indices."""
    if not chunk.has_dictionary_page:
        return False
    pages = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    return bool(pages < 3 * chunk.num_values + 4096)


def _byte_ranges(metadata: Any, groups: range, leaves: list[int]) -> Iterator[tuple[int, int]]:
    for group in map(metadata.row_group, groups):
        for chunk in map(group.column, leaves):
            start = min(
                chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset
            )
            yield start, chunk.total_compressed_size


def _has_far_dates(file: File, metadata: Any, leaves: list[int]) -> bool:
    """Whether an INT96 time would overflow as nanoseconds. Such columns have no statistics."""
    if not (leaves := [n for n in leaves if metadata.schema.column(n).physical_type == "INT96"]):
        return False
    for group in range(metadata.num_row_groups):
        with opened(file, _byte_ranges(metadata, range(group, group + 1), leaves)) as stream:
            parquet = pq.ParquetFile(stream, metadata=metadata, coerce_int96_timestamp_unit="ms")
            table = parquet.reader.read_row_group(group, leaves, use_threads=False)
        if any(_is_far(chunk) for column in table.columns for chunk in column.chunks):
            return True
    return False


def _is_far(array: Any) -> bool:
    if pa.types.is_struct(array.type):
        return any(map(_is_far, array.flatten()))
    if pa.types.is_nested(array.type):
        return _is_far(array.values)
    if not pa.types.is_timestamp(array.type):
        return False
    return bool((pc.max(pc.abs(array.cast(pa.int64()))).as_py() or 0) >= _MOST_MILLISECONDS)


def _is_outdated(index: Index) -> bool:
    """An older index does not say whether its times fit."""
    return "far_dates" not in index.facts and any(
        "timestamp[ns" in str(kind) for kind in schema_of(index).types
    )


def _indexes(listing: Listing, files: list[File], columns: list[str] | None) -> list[Index]:
    def scan(file: File, _: object = None) -> Index:
        return _scan(file, columns)

    if listing.part_of:  # A stream needs the footer anyway, so a stored index would save nothing.
        return list(map(scan, files))
    settings = ["parquet", columns]
    return current_indexes(files, scan, settings, _is_outdated, [*settings, "dates"])


class _Parquet(Shards):
    """Reads Parquet files by row group."""

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        found = _indexes(listing, files, options.columns)
        self._dictionaries = [index.facts["dictionaries"] for index in found]
        self._int96_unit = "us" if any(index.facts.get("far_dates") for index in found) else "ns"
        for index in found if self._int96_unit == "us" else ():
            arrays = index.arrays
            arrays["schema"] = arrays.get("schema_in_microseconds", arrays["schema"])
        super().__init__(files, found, Partitions(listing, options, whole_patterns=True), options)
        self._footers: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footers": {}}

    def _footer(self, file: int) -> Any:
        """The latest are kept, as a shuffle reads from several files in turn."""
        if (footer := self._footers.get(file)) is None:
            with opened(self.files[file]) as stream:
                footer = pq.read_metadata(stream)
            others = min(MOST_LANES, _KEPT_FOOTER_BYTES // footer.serialized_size)
            self._footers = dict([(file, footer), *self._footers.items()][: others + 1])
        return footer

    def read_stored(self, file: int, parts: range, names: list[str]) -> Any:
        source, footer = self.files[file], self._footer(file)
        ranges = _byte_ranges(footer, parts, _leaves(footer, set(names))) if source.remote else ()
        with opened(source, ranges) as stream:
            parquet = pq.ParquetFile(
                stream,
                metadata=footer,
                read_dictionary=self._dictionaries[file],
                pre_buffer=False,
                coerce_int96_timestamp_unit=self._int96_unit,
                page_checksum_verification=True,
            )
            rows = sum(footer.row_group(part).num_rows for part in parts)
            is_large = rows * self.nbytes > _THREADED_BYTES * len(self)
            # Arrow's threads must never call into Python, as they would to read a URL.
            return parquet.read_row_groups(parts, names, use_threads=is_large and not source.remote)


FORMATS = (
    Format(
        "parquet",
        _Parquet,
        "parquet pq parq",
        b"PAR1",
        needs="pyarrow",
        split=by_blocks(_Parquet),
        claim=claim_live_files,
    ),
)
