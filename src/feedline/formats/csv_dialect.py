"""Finds how a delimited file is laid out, from its first lines."""

import collections
import csv
import io
import itertools
import re
from typing import Any, NamedTuple

from feedline.formats.csv_types import MISSING
from feedline.formats.options import Options

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")


class Dialect(NamedTuple):
    """The layout of a delimited file."""

    delimiter: str
    names: list[str]
    """One for each field of a row. Some may be empty."""
    lines: int
    """The number of lines before the data."""
    spaced: bool
    """Whether a space follows each delimiter."""


class _Row(NamedTuple):
    """One parsed record from the start of the file, with the lines that it spans."""

    first_line: int
    last_line: int
    cells: list[str]
    spaced: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def sniff(head: str, file: object, usual: str, quoted: bool, options: Options) -> Dialect | None:
    """Detects the delimiter and header from `head`. Returns None for a file without rows."""
    stated = re.match(r'"?sep=(.)"?\r?\n', head)  # Excel's way to state the delimiter.
    skipped = options.header - 1 if type(options.header) is int else int(bool(stated))
    candidates = options.delimiter or (stated[1] if stated else usual + _DELIMITERS)
    samples = {each: _rows(head, each, quoted, skipped) for each in candidates}
    delimiter = max(samples, key=lambda each: _merit(samples[each], each, options.header))
    if not (rows := samples[delimiter]):
        if head.split("\n", skipped)[-1].strip(f'{_DELIMITERS}" \r\n\x1a') and len(head) > 2**17:
            raise ValueError(
                f"the first row of {file} is too long to tell its layout. Add a header"
            )
        return None
    if options.header is False or isinstance(options.header, list):
        names = options.header or [f"column{number}" for number in range(len(rows[0].cells))]
        return Dialect(delimiter, names, skipped, all(row.spaced for row in rows))
    rows = _evened(rows)
    header = rows[0] if options.header else _find_header(rows, file, delimiter == candidates[0])
    return Dialect(delimiter, header.cells, header.last_line, header.spaced)


def _rows(head: str, delimiter: str, quoted: bool, skipped: int) -> list[_Row]:
    # Long values are cut, as the csv module refuses them and only the layout matters here.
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
    """The most common number of cells in a row. Ties go to the larger number."""
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _merit(rows: list[_Row], delimiter: str, header: Any) -> tuple[float, ...]:
    width = _width(rows := _evened(rows))
    stated = len(rows[0].cells) if rows and type(header) is int else None
    if width < 2 or (len(header) if isinstance(header, list) else stated or width) != width:
        return (0,)
    # Tabs and semicolons are rarer within values than commas.
    return sum(len(row.cells) == width for row in rows) / len(rows), delimiter in "\t;"


def _evened(rows: list[_Row]) -> list[_Row]:
    """Fits the header to the rows when only one of the two ends with a delimiter."""
    if len(rows) < 2:
        return rows
    header, width = rows[0].cells, _width(rows[1:])
    if len(header) == width + 1 and not header[-1] and all(header[1:-1]) and width > 1:
        return [rows[0]._replace(cells=header[:-1]), *rows[1:]]
    if len(header) == width - 1 > 1 and not any(row.cells[-1] for row in rows[1:]):
        return [rows[0]._replace(cells=[*header, ""]), *rows[1:]]
    return rows


def _stands_out(row: _Row, below: list[_Row]) -> bool:
    """Whether `row` has a word above a column of numbers, as a header would."""
    columns = zip(*(each.cells for each in below if len(each.cells) == len(row.cells)))
    for cell, column in zip(row.cells, columns):
        numeric = [bool(_NUMBER.fullmatch(each)) for each in column if each not in MISSING]
        is_word = re.search(r"[^\W\d]", cell) and not (cell in MISSING or _NUMBER.fullmatch(cell))
        if is_word and sum(numeric) > len(numeric) / 2:
            return True
    return False


def _data_in(row: _Row, below: list[_Row]) -> str | None:
    """A value in `row` that suggests it is data and not a header, or None."""
    for cell, *column in zip(
        row.cells, *(b.cells for b in below if len(b.cells) == len(row.cells))
    ):
        if cell and cell in column:
            return str(cell)
    numbers = [cell for cell in row.cells if _NUMBER.fullmatch(cell)]
    counts_up = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    years = all(re.fullmatch(r"(19|20)\d\d", n) for n in numbers) and sorted({*numbers}) == numbers
    return None if not numbers or counts_up or (years and len(numbers) > 1) else numbers[0]


def _find_header(rows: list[_Row], file: object, delimiter_is_usual: bool) -> _Row:
    width = _width(rows)
    start = next((n for n, row in enumerate(rows) if not _is_title(row, rows[n + 1 :], width)), 0)
    header, below = rows[start], rows[start + 1 :]
    if _stands_out(header, below):
        return header
    value = _data_in(header, below)
    if not start:
        if value is None:
            return header
        raise ValueError(
            f"line {header.first_line} of {file} looks like data, not a header: it has {value!r}. "
            f"Give header=False or a list of names if it is data, else header={header.first_line}"
        )
    above = rows[start - 1]
    is_phrase = " " in above.cells[0] or above.spaced
    is_set_apart = header.first_line > above.last_line + 1
    if value is None and (
        is_set_apart or is_phrase or (len(above.cells) == 1 and delimiter_is_usual)
    ):
        return header
    raise ValueError(
        f"in {file}, line {above.first_line} has {above.filled} fields and the rows below have "
        f"{width}, so the header is unclear. Give the number of its line, as in "
        f"header={above.first_line}, or check delimiter= and decimal="
    )


def _is_title(row: _Row, below: list[_Row], width: int) -> bool:
    """Whether `row` is a title above the table. Spreadsheets pad titles to the table's width."""
    if len(row.cells) != width:
        return True
    if row.spaced and below and not any(each.spaced for each in below):
        return not _stands_out(row, below) or _stands_out(below[0], below[1:])
    if below and below[0].first_line > row.last_line + 1 and _stands_out(below[0], below[1:]):
        return True
    fullest = max((each.filled for each in below[:8]), default=0)
    return bool(row.cells[0]) and row.filled < fullest and row.filled <= max(1, fullest // 2)
