"""JSON Lines read from front to back. Without a scan, each line's values settle their own types."""

import functools
import json
from typing import Any

import numpy as np

from feedline.formats.core.chunks import Chunks
from feedline.formats.core.options import NO_FILL, Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.text.line_stream import line_runs
from feedline.io.listing import Listing

_DTYPES = {frozenset({int}): np.int64, frozenset({bool}): np.bool_}
_DTYPES |= dict.fromkeys((frozenset({float}), frozenset({int, float})), np.float64)


def json_runs(listing: Listing, options: Options, start: Any) -> Chunks:
    if options.types:
        raise ValueError("types= does not apply to a stream of JSON Lines. Convert with a map")
    partitions = Partitions(listing, options)
    first = np.zeros(1, np.int64)
    added = {name: partitions.column(name, first)[0].as_py() for name in partitions.types}
    return line_runs(listing, options, start, functools.partial(_sample, options, added))


def _sample(options: Options, added: dict[str, Any], line: str) -> dict[str, Any]:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object")
    for name, value in added.items():
        record.setdefault(name, value)
    sample = {}
    for name in options.columns or record:
        if (value := record.get(name)) is None:
            value = options.fill_for((name,)) if name in record else options.fill_if_absent(name)
        if value is NO_FILL:
            raise ValueError(f"column {name!r} has no value. Give fill={{{name!r}: ...}}")
        sample[name] = _typed(value)
    return sample


def _typed(value: Any) -> Any:
    """Numbers, and flat lists of them, as the indexed reader gives them. Others stay as parsed."""
    is_list = type(value) is list
    dtype = _DTYPES.get(frozenset(map(type, value if is_list else [value])))
    if is_list and dtype is np.float64 and any(type(n) is int and abs(n) > 2**53 for n in value):
        return value
    try:
        return value if dtype is None else np.array(value, dtype) if is_list else dtype(value)
    except OverflowError:
        return value
