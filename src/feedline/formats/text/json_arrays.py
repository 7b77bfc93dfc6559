"""Finds the records of a JSON file that is one array of objects."""

import re
from collections.abc import Iterator

import numpy as np

from feedline.batch.columns import Slices
from feedline.formats.text.encoding import Text
from feedline.formats.text.lines import Run
from feedline.io import limits

_QUOTE = ord('"')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"{[")], _STEPS[list(b"}]")] = 1, -1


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


def split_array(text: Text) -> Iterator[Run]:
    """The objects, as `split_lines` gives lines. In place of lines it counts rows, from 0."""
    brackets, starts, pending = _Brackets(), list[int](), bytearray()
    rows, done = 0, text.start  # `pending` holds the text from `done` on.

    def require(pattern: bytes, between: bytes, row: int) -> None:
        if not re.fullmatch(pattern, between):
            raise ValueError(
                f"{text.file} is not JSON Lines, nor one whole array of objects: after {row} "
                f"objects comes {between.strip()[:20] or 'its end'!r}. Write an object for each row"
            )

    for offset, run in text.runs(b"}"):
        opened, ends = brackets.items(offset, run.tobytes())
        starts += opened
        pending += run.data
        if ends:
            data, last = bytes(pending[: ends[-1] - done]), 0
            for row, (start, end) in enumerate(zip(starts, ends), rows):
                between = data[last : start - done + 1]
                require(rb"\s*,\s*\{" if row else rb"\s*\[\s*\{", between, row)
                last = end - done
            firsts = np.array(starts[: len(ends)], np.int64)
            records = Slices((np.frombuffer(data, np.uint8),), firsts - done, ends - firsts, "str")
            yield Run(text.file, done, rows, records, firsts[:0])
            del pending[:last], starts[: len(ends)]
            rows, done = rows + len(ends), ends[-1]
        if len(pending) > limits.MOST_LINE_BYTES:
            raise limits.long_line(f"a record of {text.file}")
    require(rb"\s*\]\s*" if rows else rb"\s*\[\s*\]\s*", bytes(pending), rows)
