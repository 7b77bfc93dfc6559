"""Indexes a delimited file: its layout, its parts, and what each column's values can be."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from feedline import _native
from feedline.common.tensors import Array, Ids
from feedline.formats.core.options import Options
from feedline.formats.core.reader import WrongFieldCount
from feedline.formats.text.csv_dialect import Dialect, sniff
from feedline.formats.text.csv_evidence import EvidenceCounter
from feedline.formats.text.encoding import Text, first_bad_byte, scan_text
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index, indexes

# Changing any of the next three values changes the shuffle order.
_PART_BYTES = 2**18
_WIDE_COLUMNS, _WIDE_BYTES_PER_COLUMN = 4096, 512
_ESCAPE_ADVICE = "pass escaped=True if a backslash escapes the character after it"
_NEWLINE = re.compile(b"\n")
_SCAN_VERSION = 2
"""Indexes from before this one lack the counts that warnings need, so they are not used."""
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)


class Survey(NamedTuple):
    """What the kernel finds in one part."""

    end: int
    """Where it stopped, which is short of the part's end at a record with wrong quotes."""
    rows: int
    newlines: int
    counts: Ids
    examples: list[tuple[int, int, str, int]]
    ragged_rows: list[tuple[int, str, int]]
    """The offset, text and number of fields of each row that has the wrong number."""
    first_blank: int | None
    """The number of rows before the first that was left out for having no value."""
    last_label: str
    """The last row's first cell."""


class BadQuotes(ValueError):
    """The file's quotation marks do not follow CSV's quoting rules."""

    may_be_escaped = False
    """Whether backslash escapes would explain it."""


def csv_indexes(files: list[File], usual: str, options: Options) -> list[Index]:
    """Each file's index. `usual` is the delimiter that the format's name suggests."""

    def scanned(quoted: bool | None) -> list[Index]:
        scan = functools.partial(_scan, usual=usual, quoted=quoted, options=options)
        settings = ["csv", _SCAN_VERSION, usual, quoted, options.encoding, options.delimiter]
        settings += [options.header, options.escaped, options.keep_blank]
        try:
            return indexes(files, lambda f, p: scan_text(f, options.encoding, p, scan), settings)
        except WrongFieldCount as error:
            error.every = functools.partial(_every_ragged_row, files, usual, quoted, options)
            raise

    found = scanned(options.quoted)
    if len({dialect_of(index).quoted for index in found}) == 1:
        return found
    unquoted = scanned(False)  # If one file is unquoted, all are.
    for before, after in zip(found, unquoted):
        after.facts["warnings"] = {**before.facts["warnings"], **after.facts["warnings"]}
    return unquoted


def dialect_of(index: Index) -> Dialect:
    return Dialect(*index.facts["dialect"])


def _scan(
    text: Text, usual: str, quoted: bool | None, options: Options, problems: list[str] | None = None
) -> Index:
    """Indexes a file. Rows with the wrong field count raise, or go into `problems` if given."""
    file, runs = text.file, text.runs()
    if problems:
        problems.clear()  # An earlier scan guessed the encoding or the quoting wrong.
    offset, run = next(runs, (0, np.empty(0, np.uint8)))
    dialect, doubt = sniff(head := run.tobytes(), file, usual, quoted is not False, options)
    warnings = {"header": doubt} if doubt else {}
    skipped = len(head) - sum(map(len, head.split(b"\n", dialect.lines)[dialect.lines :]))
    parts = _parts(itertools.chain([(offset + skipped, run[skipped:])], runs), dialect)
    may_be_unquoted = quoted is None and dialect.delimiter == "\t"
    counter, places, rows = EvidenceCounter(len(dialect.names)), [], []
    line, first_blank, last_label = dialect.lines + 1, None, ""

    def survey(part: tuple[int, Array]) -> tuple[int, Array, Survey, int | None]:
        start, data = part
        found = _native.survey_csv(data, dialect.syntax, options.keep_blank, counter.has_example)
        return start, data, Survey(*found), first_bad_byte(data)

    try:
        for start, data, found, bad_byte in text.map(survey, parts) if dialect.names else ():
            if bad_byte is not None:
                line += _newlines(data[:bad_byte])
                raise ValueError(f"line {line} of {file} is not UTF-8, though the rest is. Mend it")
            for row, problem in _with_messages(found.ragged_rows, data, line, file, dialect):
                if may_be_unquoted and '"' in row:
                    raise BadQuotes
                if problems is None:
                    raise _wrong_field_count(problem, row, dialect)
                problems.append(problem)
            if found.end < len(data):
                line += _newlines(data[: found.end])
                raise _bad_quotes(data[found.end :], dialect, f"line {line} of {file}")
            if may_be_unquoted and _hides_rows(data, found, dialect):
                raise BadQuotes
            if found.first_blank is not None and first_blank is None and dialect.names[1:]:
                first_blank = counter.rows + found.first_blank
            counter.add(found.rows, found.counts, found.examples)
            places.append((start, len(data)))
            rows.append(found.rows)
            line, last_label = line + found.newlines, found.last_label if found.rows else last_label
    except BadQuotes as error:
        if not may_be_unquoted:
            raise
        index = _scan(text, usual, False, options, problems)  # Much TSV has no quoting at all.
        if error.may_be_escaped:
            index.facts["warnings"]["escapes"] = (
                f"The quotation marks and backslashes of {file} are kept as part of the text. "
                f"Pass quoted=False if that is right, or {_ESCAPE_ADVICE}"
            )
        return index
    # Spreadsheets often end in empty rows, and leaving those out moves no other row.
    if first_blank is not None and first_blank < counter.rows:
        warnings["blank"] = (
            f"Rows of {file} whose fields are all empty are left out, first at row {first_blank}, "
            "so later rows move up. Pass keep_blank=True to keep them, with fill= for their values"
        )
    if _TOTAL.fullmatch(last_label):
        warnings["total"] = (
            f"The last row of {file} begins with {last_label!r}. If it is a sum and no sample, "
            "leave it out with .select(slice(-1))"
        )
    facts = {"dialect": dialect, "columns": counter.stored(), "warnings": warnings}
    ranges, counts = np.array(places, np.int64).reshape(-1, 2), np.array(rows, np.int64)
    sizes = ranges[:, 1] + 4 * len(dialect.names) * counts
    return Index(facts, {"ranges": ranges, "rows": counts, "bytes": sizes})


def _parts(runs: Iterable[tuple[int, Array]], dialect: Dialect) -> Iterator[tuple[int, Array]]:
    """Runs of whole records, each with its offset. One with wrong quotes comes last."""
    width = len(dialect.names)
    least = width * _WIDE_BYTES_PER_COLUMN if width > _WIDE_COLUMNS else 0
    held, start, enough = np.empty(0, np.uint8), 0, least
    for offset, lines in itertools.chain(_shorter(runs), [(0, held)]):
        held, start = (np.concatenate([held, lines]), start) if len(held) else (lines, offset)
        if len(lines) and len(held) < enough:
            continue
        end, is_cut_off = _native.whole_csv_records(held, dialect.syntax)
        if end:
            yield start, held[:end]
            held, start = held[end:], start + end
        enough = max(2 * len(held), least)
        if len(held) and not (len(lines) and is_cut_off and len(held) < limits.MOST_LINE_BYTES):
            yield start, held
            return


def _shorter(runs: Iterable[tuple[int, Array]]) -> Iterator[tuple[int, Array]]:
    for offset, run in runs:
        start = 0
        while start < len(run):
            newline = _NEWLINE.search(run.data, start + _PART_BYTES)
            stop = newline.end() if newline else len(run)
            yield offset + start, run[start:stop]
            start = stop


def _newlines(data: Array) -> int:
    return int(np.count_nonzero(data == ord("\n")))


def _hides_rows(data: Array, found: Survey, dialect: Dialect) -> bool:
    """Whether two stray quotation marks in TSV join lines that each have all their fields."""
    tabs, most_lines = len(dialect.names) - 1, found.newlines + (data[-1] != ord("\n"))
    if not (tabs and most_lines > found.rows and ord('"') in data):
        return False
    lines = [line for line in data.tobytes().split(b"\n") if line.strip()]
    return len(lines) > found.rows and all(line.count(b"\t") == tabs for line in lines)


def _bad_quotes(rest: Array, dialect: Dialect, place: str) -> BadQuotes:
    """The error for the first record of `rest`."""
    end, is_cut_off = _native.whole_csv_records(rest, dialect._replace(escaped=True).syntax)
    may_be_escaped = not dialect.escaped and b'\\"' in rest[: None if is_cut_off else end].tobytes()
    fix = (
        _ESCAPE_ADVICE if may_be_escaped else "pass quoted=False if such marks are part of the text"
    )
    error = BadQuotes(
        f"in the record on {place}, a quotation mark is not closed, or text follows it. "
        f"Mend that, or {fix}"
    )
    error.may_be_escaped = may_be_escaped
    return error


def _with_messages(
    ragged_rows: list[tuple[int, str, int]], data: Array, line: int, file: File, dialect: Dialect
) -> Iterator[tuple[str, str]]:
    """Yields each row's text with a message that gives its line."""
    counted = 0
    for offset, row, fields in ragged_rows:
        line, counted = line + _newlines(data[counted:offset]), offset
        counts = f"{fields} fields, and the header has {len(dialect.names)}"
        yield row, f"line {line} of {file} has {counts}: {row[:60]!r}"


def _wrong_field_count(problem: str, row: str, dialect: Dialect) -> WrongFieldCount:
    has_escapes = not dialect.escaped and (f"\\{dialect.delimiter}" in row or '\\"' in row)
    fix = _ESCAPE_ADVICE if has_escapes else "check delimiter= and header="
    return WrongFieldCount(f"{problem}. Mend it, or {fix}. `feedline check` lists all such rows")


def _every_ragged_row(
    files: list[File], usual: str, quoted: bool | None, options: Options
) -> Iterator[str]:
    problems: list[str] = []
    scan = functools.partial(_scan, usual=usual, quoted=quoted, options=options, problems=problems)
    for file in files:
        try:
            scan_text(file, options.encoding, lambda taken: None, scan)
        except ValueError:  # Report the rows found so far, then the error that stopped the scan.
            yield from problems
            raise
        yield from problems
        problems.clear()
