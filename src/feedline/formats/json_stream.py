"""JSON Lines read from front to back. Without a scan, each line's values settle their own types."""

import functools
import json
from typing import Any

import numpy as np

from feedline.formats.line_stream import line_runs
from feedline.formats.options import NO_FILL, Options
from feedline.formats.runs import Runs
from feedline.io.listing import Listing

_DTYPES = {frozenset({int}): np.int64, frozenset({bool}): np.bool_}
_DTYPES |= dict.fromkeys((frozenset({float}), frozenset({int, float})), np.float64)


def json_runs(listing: Listing, options: Options, start: Any) -> Runs:
    if options.types:
        raise ValueError("types= does not apply to a stream of JSON Lines. Convert with a map")
    return line_runs(listing, options, start, functools.partial(_sample, options))


def _sample(options: Options, line: str) -> dict[str, Any]:
    record = json.loads(line)
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object. A stream needs one object on each line")
    sample = {}
    for name in options.columns or record:
        value = record.get(name)
        if value is None and (value := options.fill_for((name,))) is NO_FILL:
            raise ValueError(f"column {name!r} has no value. Give fill, or choose columns")
        sample[name] = _typed(value)
    return sample


def _typed(value: Any) -> Any:
    """Numbers, and flat lists of them, as the indexed reader gives them. Others stay as parsed."""
    is_list = type(value) is list
    dtype = _DTYPES.get(frozenset(map(type, value if is_list else [value])))
    try:
        return value if dtype is None else np.array(value, dtype) if is_list else dtype(value)
    except OverflowError:
        return value
