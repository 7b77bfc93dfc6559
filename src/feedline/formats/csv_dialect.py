"""Finds how a delimited file is laid out, from its first lines."""

import collections
import csv
import io
import itertools
import re
from typing import Any, NamedTuple

from feedline.formats.options import Options

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")


class Dialect(NamedTuple):
    delimiter: str
    names: list[str]
    """One for each field of a row. Some may be empty."""
    lines: int
    """How many lie before the data."""
    spaced: bool
    """Whether a space follows each delimiter."""


class _Row(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]
    spaced: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def sniff(head: str, file: object, usual: str, quoted: bool, options: Options) -> Dialect | None:
    """None for a file without rows."""
    stated = re.match(r'"?sep=(.)"?\r?\n', head)  # as Excel understands it
    skipped = options.header - 1 if type(options.header) is int else int(bool(stated))
    candidates = options.delimiter or (stated[1] if stated else usual + _DELIMITERS)
    samples = {each: _rows(head, each, quoted, skipped) for each in candidates}
    delimiter = max(samples, key=lambda each: _merit(samples[each], each))
    if not _merit(samples[delimiter], delimiter)[0]:
        delimiter = candidates[0]
    if not (rows := samples[delimiter]):
        return None
    if options.header is False or isinstance(options.header, list):
        names = options.header or [f"column{number}" for number in range(len(rows[0].cells))]
        return Dialect(delimiter, names, skipped, all(row.spaced for row in rows))
    header = rows[0] if options.header else _find_header(rows, file)
    for name, count in collections.Counter(filter(None, header.cells)).items():
        if count > 1:
            raise ValueError(f"{file} has two columns named {name!r}. Rename one")
    return Dialect(delimiter, header.cells, header.last_line, header.spaced)


def _rows(head: str, delimiter: str, quoted: bool, skipped: int) -> list[_Row]:
    # Long values are cut, as the module refuses them and only the layout matters here.
    lines = (re.sub(r'[^",;\t|\n]{1000,}', "text", line) for line in io.StringIO(head, "\n"))
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        itertools.islice(lines, skipped, None), delimiter=delimiter, quoting=quoting
    )
    rows: list[_Row] = []
    before = skipped
    try:
        for cells in reader:
            spaced = all(cell.startswith(" ") for cell in cells[1:] or [""])
            row = _Row(before + 1, skipped + reader.line_num, list(map(str.strip, cells)), spaced)
            before = row.last_line
            if row.filled:
                rows.append(row)
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error:
        pass
    return rows


def _width(rows: list[_Row]) -> int:
    """The commonest, and of equally common ones the greatest."""
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _merit(rows: list[_Row], delimiter: str) -> tuple[float, ...]:
    width = _width(rows)
    fitting = [row for row in rows if len(row.cells) == width]
    if width < 2:
        return (0,)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for row in fitting for cell in row.cells)
    return len(fitting) / len(rows), numbers / len(fitting) / width


def _find_header(rows: list[_Row], file: object) -> _Row:
    width = _width(rows)
    start = next((n for n, row in enumerate(rows) if not _is_title(row, rows[n + 1 :], width)), 0)
    header, below = rows[start], [row.cells for row in rows[start + 1 :] if len(row.cells) == width]
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in header.cells]
    columns = [[bool(_NUMBER.fullmatch(c)) for c in column if c] for column in zip(*below)]
    stands_out = any(not mine and sum(rest) > len(rest) / 2 for mine, rest in zip(numeric, columns))
    numbers = [cell for cell, is_number in zip(header.cells, numeric) if is_number]
    counts_up = (
        all(map(str.isdigit, numbers))
        and len(numbers) > 1
        and (
            all(int(b) - int(a) == 1 for a, b in itertools.pairwise(numbers))
            and (numbers[0] == "0" or len(numbers[0]) == 4)
        )
    )
    skips_cells = any(row.filled > 1 and len(row.cells) >= width - 1 for row in rows[:start])
    is_set_apart = start and header.first_line > rows[start - 1].last_line + 1
    if stands_out or not ((numbers and not counts_up) or (skips_cells and not is_set_apart)):
        return header
    if start:
        before = rows[start - 1]
        raise ValueError(
            f"in {file}, line {before.first_line} has {len(before.cells)} fields and the rows "
            f"below have {width}, so the header is unclear. Give its line, as in "
            f"header={header.first_line}, or check delimiter= and decimal="
        )
    raise ValueError(
        f"line {header.first_line} of {file} looks like data, not a header: it has {numbers[0]!r}. "
        f"Give header=False or a list of names if it is data, else header={header.first_line}"
    )


def _is_title(row: _Row, below: list[_Row], width: int) -> bool:
    """Spreadsheets pad a title with delimiters, to the width of the table."""
    if len(row.cells) != width:
        return True
    fullest = max((each.filled for each in below[:8]), default=0)
    return bool(row.cells[0]) and row.filled < fullest and row.filled <= max(1, fullest // 2)
