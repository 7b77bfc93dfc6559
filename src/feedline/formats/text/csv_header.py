"""Finds the header among the first rows of a delimited file."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N", "NaN", "nan", "NAN")
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
# Kinds of text that are common in values and rare in column names.
_VALUE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"[.!?\u3002\uff01\uff1f]$",  # a sentence
        r"^(\S+\s+){3}\S",  # four words or more
        r"\w[/\\@]\w|://",  # a path or an address
        r"\w\.[A-Za-z]\w{1,3}$",  # a file name
        r"\d[ :/-]+[-+]?\d",  # a date, a time or several numbers
        r"^[0-9a-f-]{8,}$",  # a hash
        r"^[\[{]",  # JSON
    )
]
_COMPARED_ROWS, _COMPARED_COLUMNS, _COMPARED_CHARACTERS = 20, 100, 1000


class Row(NamedTuple):
    """One parsed record from the start of the file, with the lines that it spans."""

    first_line: int
    last_line: int
    cells: list[str]
    spaced: bool
    """Whether a space follows each delimiter."""
    starts_quoted: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def usual_width(rows: list[Row]) -> int:
    """The most common number of cells in a row. Ties go to the larger number."""
    counts = collections.Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def align_header(rows: list[Row], is_stated: bool) -> list[Row]:
    """Fits the first row to the others, if a trailing delimiter or row names set them one apart.

    `is_stated` says that the user named the first row as the header.
    """
    if len(rows) < 2:
        return rows
    header, width = rows[0].cells, usual_width(rows[1:])
    if len(header) == width + 1 and not header[-1] and all(header[1:-1]) and width > 1:
        header = header[:-1]
    elif len(header) == width - 1 > 1 and not any(row.cells[-1] for row in rows[1:]):
        header = [*header, ""]
    elif len(header) == width - 1 and _has_row_names(rows, is_stated):
        header = ["", *header]
    return [rows[0]._replace(cells=header), *rows[1:]]


def _has_row_names(rows: list[Row], is_stated: bool) -> bool:
    """Whether the rows begin with names that have no heading, as R's write.table leaves them."""
    header, *below = rows
    if len({row.cells[0] for row in below if len(row.cells) == len(header.cells) + 1}) < len(below):
        return False
    is_quoted, has_several = all(row.starts_quoted for row in rows), len(header.cells) > 1
    if is_stated:
        return is_quoted or has_several
    # A lone cell may as well be a title, unless the row below cannot be the header.
    return (
        is_quoted
        and not _has_word_above_numbers(below[0], below[1:])
        and (has_several or _value_in(below[0], below[1:]) is not None)
    )


def find_header(rows: list[Row], file: object, delimiter_is_usual: bool) -> tuple[Row, str | None]:
    """The header, and a warning if the file can be read in another way."""
    width = usual_width(rows)
    start = next((n for n, row in enumerate(rows) if not _is_title(row, rows[n + 1 :], width)), 0)
    header, below = rows[start], rows[start + 1 :]
    is_clear, value = _has_word_above_numbers(header, below), _value_in(header, below)
    place, line = f"line {header.first_line} of {file}", header.first_line
    if not start:
        fix = f"Give header=False or a list of names if it is data, else header={line}"
        if not is_clear and value is not None:
            raise ValueError(f"{place} looks like data, not a header: it has {value!r}. {fix}")
        if not is_clear and _resembles(header, below):
            return header, f"The header, {place}, resembles the rows below it. {fix}"
        return header, None
    above = rows[start - 1]
    is_phrase = " " in above.cells[0] or above.spaced
    is_set_apart = line > above.last_line + 1
    may_be_title = is_set_apart or is_phrase or (len(above.cells) == 1 and delimiter_is_usual)
    if not is_clear and not (value is None and may_be_title):
        raise ValueError(
            f"in {file}, line {above.first_line} has {above.filled} fields and the rows below have "
            f"{width}, so the header is unclear. Give the number of its line, as in "
            f"header={above.first_line}, or check delimiter= and decimal="
        )
    if (value is None and is_clear) or (is_set_apart and not _resembles(header, below)):
        return header, None
    return header, (
        f"Line {above.first_line} of {file} is taken for a title, and line {line} for the header. "
        f"Give header={line} if that is right, or header={above.first_line} if line {line} is data"
    )


def _columns(row: Row, below: list[Row]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each cell of `row`, with the cells below it."""
    return zip(row.cells, zip(*(each.cells for each in below if len(each.cells) == len(row.cells))))


def _has_word_above_numbers(row: Row, below: list[Row]) -> bool:
    for cell, column in _columns(row, below):
        if re.search(r"[^\W\d]", cell) and not (cell in _MISSING or _NUMBER.fullmatch(cell)):
            numeric = [bool(_NUMBER.fullmatch(each)) for each in column if each not in _MISSING]
            if sum(numeric) > len(numeric) / 2:
                return True
    return False


def _value_in(row: Row, below: list[Row]) -> str | None:
    """A value in `row` that suggests it is data and not a header, or None."""
    for cell, column in _columns(row, below):
        if cell and cell in column:
            return cell
    numbers = [cell for cell in row.cells if _NUMBER.fullmatch(cell)]
    counts_up = len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
    years = all(re.fullmatch(r"(19|20)\d\d", n) for n in numbers) and sorted({*numbers}) == numbers
    return None if not numbers or counts_up or (years and len(numbers) > 1) else numbers[0]


def _resembles(row: Row, below: list[Row]) -> bool:
    """Whether more of the row's cells share their column's usual kind of text than lack it."""
    votes = 0
    for cell, column in list(_columns(row, below[:_COMPARED_ROWS]))[:_COMPARED_COLUMNS]:
        counts = collections.Counter(kind for each in column for kind in _text_kinds(each))
        if usual := {kind for kind, count in counts.items() if count > len(column) / 2}:
            votes += 1 if usual & _text_kinds(cell) else -1
    return votes > 0


def _text_kinds(cell: str) -> set[str]:
    """The patterns that `cell` matches. A numbered name such as clip-7 also gives clip-0."""
    cell = cell[-_COMPARED_CHARACTERS:]
    kinds = {each.pattern for each in _VALUE_PATTERNS if each.search(cell)}
    is_short_name = cell.isidentifier() and not re.search(r"\d{3}", cell)  # such as x1
    if re.search(r"\d", cell) and not (is_short_name or _NUMBER.fullmatch(cell)):
        kinds.add(re.sub(r"\d+", "0", cell))
    return kinds


def _is_title(row: Row, below: list[Row], width: int) -> bool:
    """Whether `row` is a title above the table. Spreadsheets pad titles to the table's width."""
    if len(row.cells) != width:
        return True
    if not below:
        return False
    if row.spaced and not any(each.spaced for each in below):
        is_clear = _has_word_above_numbers(row, below)
        return not is_clear or _has_word_above_numbers(below[0], below[1:])
    if below[0].first_line > row.last_line + 1 and _has_word_above_numbers(below[0], below[1:]):
        return True
    fullest = max(each.filled for each in below[:8])
    return bool(row.cells[0]) and row.filled < fullest and row.filled <= max(1, fullest // 2)
