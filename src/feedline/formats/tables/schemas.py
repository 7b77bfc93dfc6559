"""Gives Parquet or Arrow files one schema, although their own schemas may differ slightly."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Array
from feedline.formats.core.arrow_columns import normal
from feedline.formats.core.lazy_arrow import pa, pc, types
from feedline.formats.core.options import NO_FILL, Options
from feedline.formats.core.reader import differing
from feedline.formats.tables.arrow_files import first_line
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_UNITS = ("s", "ms", "us", "ns")


class DoesNotFit(Exception):
    """A part of a file has a value that its column's type cannot hold."""


def column_types(
    files: Sequence[File], indexes: Sequence[Index], partitions: Mapping[str, Any], options: Options
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The chosen columns' common types, partitions included, and each file's own types."""
    keys = [index.arrays["schema"].tobytes() for index in indexes]
    # Most shards share a schema, which is examined once, with the first file that has it.
    firsts = dict(zip(reversed(keys), reversed(files)))
    own = {key: _chosen_types(firsts[key], key, options) for key in dict.fromkeys(keys)}
    shards = [(firsts[key], each) for key, each in own.items()]
    available = [*schema_of(indexes[0]).names, *(n for each in own.values() for n in each)]
    common = {
        name: _column_type(name, shards, partitions.get(name), options)
        for name in options.chosen(dict.fromkeys([*available, *partitions]), str(files[0]))
        # pandas writes this column only for the shards whose row labels have gaps.
        if options.columns
        or not _PANDAS_INDEX.fullmatch(name)
        or all(name in each for each in own.values())
    }
    return common, [own[key] for key in keys]


def schema_bytes(schema: Any) -> Array:
    return np.frombuffer(schema.serialize(), np.uint8)


def schema_of(index: Index) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(index.arrays["schema"]))


def _chosen_types(file: File, serialized: bytes, options: Options) -> dict[str, Any]:
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    counts = collections.Counter(schema.names)
    names = [name for name in options.columns or counts if name in counts]
    limits.require_few_columns(len(names), file)
    if twice := [name for name in names if counts[name] > 1]:
        raise ValueError(f"{file} has two columns named {twice[0]!r}. Choose others, or rename")
    return {name: normal(schema.field(name).type) for name in names}


def _column_type(
    name: str, shards: list[tuple[File, dict[str, Any]]], partition: Any, options: Options
) -> Any:
    common = pa.null()
    first = next((file for file, own in shards if name in own), shards[0][0])
    for file, own in shards:
        if (kind := own.get(name, partition)) is None:
            if options.fill_for((name,)) is NO_FILL:
                raise differing(first, file, f"only one has the column {name!r}", "give fill=")
        elif (merged := _merged(common, kind)) is None:
            raise differing(
                first, file, f"column {name!r} is {common} in one and {kind} in the other"
            )
        else:
            common = merged
    return common


def _merged(one: Any, other: Any) -> Any:
    """The type that fits both, or None. A column with no values in a shard has the null type."""

    def both(*tests: Callable[[Any], bool]) -> bool:
        return all(any(test(kind) for test in tests) for kind in (one, other))

    if one == other or types.is_null(one) or types.is_null(other):
        return other if types.is_null(one) else one
    if both(types.is_list, types.is_fixed_size_list):
        inner = _merged(one.value_type, other.value_type)
        if inner is not None and both(types.is_fixed_size_list):
            return pa.list_(inner, one.list_size) if one.list_size == other.list_size else None
        return None if inner is None else pa.list_(inner)
    if both(types.is_struct):
        fields = {field.name: field.type for field in one}
        for field in other:
            fields[field.name] = _merged(fields.get(field.name, pa.null()), field.type)
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)
    if both(types.is_integer, types.is_floating):
        dtypes = (f"float{k.bit_width}" if types.is_floating(k) else str(k) for k in (one, other))
        kind = pa.from_numpy_dtype(np.result_type(*dtypes))
        # NumPy joins uint64 and signed integers as floats.
        return pa.int64() if both(types.is_integer) and types.is_floating(kind) else kind
    if (both(types.is_timestamp) and one.tz == other.tz) or both(types.is_duration):
        return max(one, other, key=lambda kind: _UNITS.index(kind.unit))
    return None


def conformed(name: str, column: Any, kind: Any) -> Any:
    try:
        chunks = getattr(column, "chunks", [column])
        return pa.chunked_array([_as_type(chunk, kind) for chunk in chunks], kind)
    except pa.ArrowInvalid as error:
        raise DoesNotFit(
            f"column {name!r} is {kind} because of other files, and a value in this part of the "
            f"file does not fit that ({first_line(error)}). Read the files apart"
        ) from None


def _as_type(array: Any, kind: Any) -> Any:
    """`array` as a wider type. Arrow's own cast adds no members to a struct before version 19."""
    if isinstance(array.type, pa.BaseExtensionType):
        array = array.storage
    if types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if array.type != kind and types.is_struct(kind):
        own = dict(zip((field.name for field in array.type), array.flatten()))
        members = [
            _as_type(own.get(field.name, pa.nulls(len(array))), field.type) for field in kind
        ]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=array.is_null())
    if array.type != kind and types.is_list(kind):
        offsets = offsets_of(pc.list_value_length(array).fill_null(0).to_numpy())
        items = _as_type(array.flatten(), kind.value_type)
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=array.is_null())
    return array.cast(kind)
