"""Cuts a delimited file at record boundaries, and parses the records to strings."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline.formats.core.arrow_reader import arrow_input
from feedline.formats.core.lazy_arrow import arrow_csv, pa, pc
from feedline.formats.text.csv_dialect import Dialect, double_plain_backslashes
from feedline.io import limits
from feedline.io.file import File

ESCAPE_ADVICE = "pass escaped=True if a backslash escapes the character after it"
_PART_BYTES = 2**18
# Arrow's parser has a cost for each column of each part, so very wide files get larger parts.
_WIDE_COLUMNS, _WIDE_BYTES_PER_COLUMN = 4096, 512


class BadQuotes(ValueError):
    """The file's quotation marks do not follow CSV's quoting rules."""

    may_be_escaped = False
    """Whether backslash escapes would explain it."""


class Parsed(NamedTuple):
    """Some records, parsed."""

    table: Any
    """An Arrow table of strings."""
    ragged_rows: list[Any]
    """The rows left out for having the wrong number of fields, as Arrow describes them."""
    blank: Any
    """A mask of the rows with no value in any field, which were left out. None if there is none."""


@functools.cache
def _grammar(delimiter: str, escaped: bool) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Two patterns: for a run of whole records, and for a record cut off inside quotes."""
    apart = re.escape(delimiter)
    inside, bare = '"(?:[^"]++|"")*+', rf"[^{apart}\r\n]*+"
    if escaped:
        escape = rf'\\["\\{apart}]?'
        inside, bare = rf'"(?:[^"\\]++|""|{escape})*+', rf"(?:[^{apart}\r\n\\]++|{escape})*+"
    field = f'(?:{inside}"|(?!"){bare})'
    fields = f"(?:{field}{apart})*+"
    whole = rf"(?:{fields}{field}(?:\r++\n?|\n|\Z))*+"
    return re.compile(whole.encode()), re.compile(f"{fields}{inside}".encode())


def parts(
    runs: Iterator[tuple[int, bytes]], dialect: Dialect, file: File
) -> Iterator[tuple[int, bytes, int]]:
    """Runs of whole records, each with its offset and the number of its first line."""
    whole, unfinished = _grammar(dialect.delimiter, dialect.escaped)
    width, line = len(dialect.names), dialect.lines + 1
    least = width * _WIDE_BYTES_PER_COLUMN if width > _WIDE_COLUMNS else 0
    held, start, enough = b"", 0, least
    for offset, run in itertools.chain(_split_runs(runs), [(0, b"")]):
        held, start = held + run, start if held else offset
        if run and len(held) < enough:
            continue
        end = len(held)
        if dialect.quoted and b'"' in held and (match := whole.match(held)):
            end = match.end()
        if end:
            yield start, held[:end], line
            held, start, line = held[end:], start + end, line + held.count(b"\n", 0, end)
        enough = max(2 * len(held), least)
        if held and not (run and unfinished.fullmatch(held) and len(held) < limits.MOST_LINE_BYTES):
            raise _bad_quotes(held, dialect, f"line {line} of {file}")


def _bad_quotes(rest: bytes, dialect: Dialect, place: str) -> BadQuotes:
    """The error for the first record of `rest`."""
    whole, unfinished = _grammar(dialect.delimiter, True)
    match = whole.match(rest)
    end = len(rest) if unfinished.fullmatch(rest) else match.end() if match else 0
    may_be_escaped = not dialect.escaped and b'\\"' in rest[:end]
    fix = (
        ESCAPE_ADVICE if may_be_escaped else "pass quoted=False if such marks are part of the text"
    )
    error = BadQuotes(
        f"in the record on {place}, a quotation mark is not closed, or text follows it. "
        f"Mend that, or {fix}"
    )
    error.may_be_escaped = may_be_escaped
    return error


def _split_runs(runs: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    for offset, run in runs:
        start = 0
        while start < len(run):
            stop = run.find(b"\n", start + _PART_BYTES) + 1 or len(run)
            yield offset + start, run[start:stop]
            start = stop


def parse(data: bytes, dialect: Dialect, keep_blank: bool) -> Parsed:
    """Parses whole records. Rows without any value are left out, unless `keep_blank` is set."""
    delimiter, names = dialect.delimiter, list(map(str, range(len(dialect.names))))
    ragged_rows: list[Any] = []

    def on_ragged_row(row: Any) -> str:
        if row.text.strip(f'{delimiter}" \t\x1a'):
            ragged_rows.append(row)
        return "skip"

    if dialect.escaped:
        data = double_plain_backslashes(data, delimiter)
    reading = arrow_csv.ReadOptions(
        use_threads=False, block_size=min(len(data) + 2, 2**31 - 1), column_names=names
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=delimiter,
        quote_char='"' if dialect.quoted else False,
        escape_char="\\" if dialect.escaped else False,
        newlines_in_values=True,
        ignore_empty_lines=not (keep_blank and len(names) == 1),
    )
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        table = arrow_csv.read_csv(arrow_input(data), reading, parsing, as_text)
    except pa.ArrowInvalid:
        parsing.invalid_row_handler = on_ragged_row
        table = arrow_csv.read_csv(arrow_input(data), reading, parsing, as_text)
    if dialect.spaced:
        table = pa.table([pc.utf8_ltrim(column, " ") for column in table.columns], names)
    blank = None if keep_blank else _blank_rows(table)
    return Parsed(table if blank is None else table.filter(pc.invert(blank)), ragged_rows, blank)


def _blank_rows(table: Any) -> Any:
    blank = None
    for column in table.itercolumns():
        empty = pc.equal(pc.utf8_trim(column, " \t\x1a"), "")
        if table.num_columns == 1:  # A lone "" is a value, as pandas writes a null there.
            empty = pc.and_(empty, pc.not_equal(column, ""))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return None
    return blank
