"""Reads Parquet. Each row group is one part."""

import contextlib
import os
import urllib.parse
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.formats.arrow_reader import (
    PartReader,
    common_types,
    first_line,
    is_damage,
    opened,
    schema_bytes,
)
from feedline.formats.lazy_arrow import pa, pq
from feedline.formats.options import Options
from feedline.formats.registry import Format
from feedline.io.file import File
from feedline.io.index import Index, indexes
from feedline.io.listing import Entry, Listing

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 16}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def _scan(file: File, columns: list[str] | None) -> Index:
    try:
        with opened(file) as stream:
            parquet = pq.ParquetFile(stream)
            metadata, schema = parquet.metadata, parquet.schema_arrow
    except (pa.ArrowException, OSError) as error:
        if not is_damage(error):
            raise
        raise ValueError(f"{file} is truncated, or no Parquet file: {first_line(error)}") from None
    prefixes = tuple(f"{name}." for name in columns or schema.names)
    rows, sizes, repetitive = [], [], set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows.append(group.num_rows)
        sizes.append(0)
        for chunk in map(group.column, range(group.num_columns)):
            if f"{chunk.path_in_schema}.".startswith(prefixes):
                least = chunk.num_values * _WIDTHS.get(chunk.physical_type, 8)
                is_text = chunk.physical_type.endswith("BYTE_ARRAY")
                sizes[-1] += least + (chunk.total_uncompressed_size if is_text else 0)
                # Repeated text is read as a dictionary: expanded, it could take far more memory.
                if is_text and _repeats(chunk):
                    repetitive.add(chunk.path_in_schema)
    arrays = {"rows": np.array(rows, np.int64), "bytes": np.array(sizes, np.int64)}
    facts = {"dictionaries": sorted(repetitive & set(schema.names))}
    return Index(facts, {**arrays, "schema": schema_bytes(schema)})


def _repeats(chunk: Any) -> bool:
    """Whether the data pages are so small that they can hold only dictionary indices."""
    if not chunk.has_dictionary_page:
        return False
    pages = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    return bool(pages < 3 * chunk.num_values + 4096)


def _folders(entry: Entry) -> Sequence[str]:
    by_pattern = entry.folders is None and not entry.is_named
    return entry.path.replace(os.sep, "/").split("/")[:-1] if by_pattern else entry.folders or ()


def _partitions(listing: Listing) -> list[dict[str, Any]]:
    """The columns that folders named `key=value` stand for, if all files have the same keys."""
    unquote = urllib.parse.unquote
    split = ([name.partition("=") for name in _folders(entry)] for entry in listing.entries)
    found = [{unquote(key): unquote(text) for key, sign, text in each if sign} for each in split]
    columns: list[dict[str, Any]] = [{} for _ in found]
    for key in found[0] if all(each.keys() == found[0].keys() for each in found) else ():
        values: list[Any] = [None if each[key] == _NO_VALUE else each[key] for each in found]
        kind = pa.string()
        with contextlib.suppress(ValueError):
            if all(text is None or (str(int(text)) == text and len(text) < 19) for text in values):
                kind, values = pa.int64(), [text and int(text) for text in values]
        for column, value in zip(columns, values):
            column[key] = pa.scalar(value, kind)
    return columns


class _Parquet(PartReader):
    """Reads Parquet files by row group, adding a column for each Hive partition key."""

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        columns = options.columns
        found = indexes(files, lambda file, _: _scan(file, columns), ["parquet", columns])
        self._dictionaries = [index.facts["dictionaries"] for index in found]
        self._partitions = _partitions(listing)
        for index, partition in zip(found, self._partitions):
            schema = pa.ipc.read_schema(pa.py_buffer(index.arrays["schema"]))
            for name in list(partition):
                if name in schema.names:
                    del partition[name]
                else:
                    schema = schema.append(pa.field(name, partition[name].type))
            index.arrays["schema"] = schema_bytes(schema)
        super().__init__(files, found, common_types(files, found, options), options)
        self._footer: tuple[int, Any] = -1, None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footer": (-1, None)}

    def read_parts(self, file: int, parts: range) -> Any:
        partition, (last_file, footer) = self._partitions[file], self._footer
        with opened(self.files[file]) as stream:
            parquet = pq.ParquetFile(
                stream,
                metadata=footer if last_file == file else None,
                read_dictionary=self._dictionaries[file],
                pre_buffer=False,
                page_checksum_verification=True,
            )
            self._footer = file, parquet.metadata
            stored = [name for name in self.types if name not in partition]
            # Arrow's threads must never call into Python, as they would to read a URL.
            table = parquet.read_row_groups(parts, stored, use_threads=not self.files[file].remote)
        for name, value in partition.items():
            table = table.append_column(name, pa.repeat(value, table.num_rows))
        return table.select(list(self.types))


def open_parquet(listing: Listing, options: Options) -> PartReader:
    return _Parquet(listing, options)


FORMATS = (Format("parquet", open_parquet, "parquet pq parq", b"PAR1", needs="pyarrow"),)
