"""Parses JSON records, and finds those of a file that is one array."""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline.batch.columns import offsets_of
from feedline.common.tensors import Array, Ids
from feedline.formats.core.arrow_reader import arrow_input
from feedline.formats.core.lazy_arrow import arrow_json, pa
from feedline.formats.text.encoding import Text
from feedline.io import limits
from feedline.io.index import Index

_OPEN, _CLOSE, _QUOTE = b'{}"'
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"{[")], _STEPS[list(b"}]")] = 1, -1


def parse_all(data: Array, starts: Ids, ends: Ids, schema: Any, other_keys: str = "ignore") -> Any:
    """Parses the lines with Arrow. Returns None unless that gives exactly one row for each."""
    if not ((data[starts] == _OPEN).all() and (data[ends - 1] <= _CLOSE).all()):
        return None
    data = data[starts[0] : ends[-1]]
    reading = arrow_json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1))
    parsing = arrow_json.ParseOptions(schema, True, other_keys)
    try:
        table = arrow_json.read_json(arrow_input(data), reading, parsing)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return table if table.num_rows == len(starts) else None


def parse(line: bytes) -> dict[str, Any]:
    if is_too_deep(line):
        raise ValueError(f"it nests deeper than the limit of {limits.MOST_NESTING}")
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}, at character {error.pos + 1}") from None
    if not isinstance(record, dict):
        raise ValueError(f"it is not a JSON object, and begins with {line[:20]!r}")
    return record


def is_too_deep(line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= limits.MOST_NESTING:
        return False
    steps = _STEPS[np.frombuffer(_STRING.sub(b"", line), np.uint8)]
    return bool(np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.MOST_NESTING)


def any_too_deep(run: bytes, starts: Ids, ends: Ids) -> bool:
    data = np.frombuffer(run, np.uint8)
    # "[" and "{" differ only in bit 0x20, so one comparison finds both.
    opened = starts[0] + np.flatnonzero(data[starts[0] : ends[-1]] | 0x20 == _OPEN)
    counts = np.diff(np.searchsorted(opened, [*starts, ends[-1]]))
    busy = np.flatnonzero(counts > limits.MOST_NESTING).tolist()
    return any(is_too_deep(run[starts[line] : ends[line]]) for line in busy)


def is_array(text: Text) -> bool:
    return text.content.read(text.start, 2**12).lstrip().startswith(b"[")


class _Brackets:
    """Follows the nesting of a JSON text, one run after another. No run ends within an escape."""

    def __init__(self) -> None:
        self._depth = self._quotes = 0

    def items(self, offset: int, run: bytes) -> tuple[list[int], list[int]]:
        """Where objects and arrays that are items of the outermost array begin, and end."""
        data = np.frombuffer(run.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
        quotes, marks = np.flatnonzero(data == _QUOTE), np.flatnonzero(_STEPS[data])
        marks = marks[(self._quotes + np.searchsorted(quotes, marks)) % 2 == 0]
        steps = _STEPS[data[marks]]
        depths = self._depth + np.cumsum(steps, dtype=np.int64)
        self._depth += int(steps.sum(dtype=np.int64))
        self._quotes += len(quotes)
        starts, ends = marks[(steps > 0) & (depths == 2)], marks[(steps < 0) & (depths == 1)] + 1
        return (offset + starts).tolist(), (offset + ends).tolist()


def scan_array(text: Text, visit: Callable[[bytes, Ids, Ids, Ids], None]) -> Index:
    """Indexes the objects of an array as `scan_lines` does lines."""
    file, brackets = text.content.file, _Brackets()
    ranges, starts, pending = [np.empty((0, 2), np.int64)], list[int](), bytearray()
    rows, done = 0, text.start  # `pending` holds the text from `done` on.

    def require(pattern: bytes, between: bytes, row: int) -> None:
        if not re.fullmatch(pattern, between):
            raise ValueError(
                f"{file} is not JSON Lines, nor one whole array of objects: after {row} objects "
                f"comes {between.strip()[:20] or 'its end'!r}. Write an object for each row"
            )

    for offset, run in text.runs(b"}"):
        opened, ends = brackets.items(offset, run)
        starts += opened
        pending += run
        if ends:
            data, last, records = bytes(pending), 0, list[bytes]()
            for row, (start, end) in enumerate(zip(starts, ends), rows):
                between = data[last : start - done + 1]
                require(rb"\s*,\s*\{" if row else rb"\s*\[\s*\{", between, row)
                records.append(data[start - done : (last := end - done)])
            bounds = offsets_of(lengths := np.array(list(map(len, records)), np.int64))
            visit(b"".join(records), bounds[:-1], bounds[1:], rows + np.arange(len(ends)))
            ranges.append(np.stack([starts[: len(ends)], lengths], axis=1))
            del pending[:last], starts[: len(ends)]
            rows, done = rows + len(ends), ends[-1]
            limits.check_expansion(file, done + ranges[0].itemsize * 2 * rows, file.size)
        if len(pending) > limits.MOST_LINE_BYTES:
            raise limits.long_line(f"a record of {file}")
    require(rb"\s*\]\s*" if rows else rb"\s*\[\s*\]\s*", bytes(pending), rows)
    arrays = {"ranges": np.concatenate(ranges), "rows_before_blanks": np.empty(0, np.int64)}
    return Index({"bytes": done, "is_array": True}, arrays)
