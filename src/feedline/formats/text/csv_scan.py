"""Indexes a delimited file: its layout, its parts, and what each column's values can be."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.formats.core.arrow_reader import first_line
from feedline.formats.core.lazy_arrow import pa, pc
from feedline.formats.core.options import Options
from feedline.formats.core.reader import WrongFieldCount
from feedline.formats.text.csv_dialect import Dialect, sniff
from feedline.formats.text.csv_evidence import EvidenceCounter
from feedline.formats.text.csv_records import ESCAPE_ADVICE, BadQuotes, Parsed, parse, parts
from feedline.formats.text.encoding import Text, scan_text
from feedline.io.file import File
from feedline.io.index import Index, indexes

_SCAN_VERSION = 2
"""Indexes from before this one lack the counts that warnings need, so they are not used."""
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)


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
    file, runs = text.content.file, text.runs()
    if problems:
        problems.clear()  # An earlier scan guessed the encoding or the quoting wrong.
    offset, head = next(runs, (0, b""))
    dialect, doubt = sniff(head, file, usual, quoted is not False, options)
    warnings = {"header": doubt} if doubt else {}
    body = (head.split(b"\n", dialect.lines)[dialect.lines :] or [b""])[0]
    runs = itertools.chain([(offset + len(head) - len(body), body)], runs)
    may_be_unquoted = quoted is None and dialect.delimiter == "\t"
    counter, places, rows = EvidenceCounter(len(dialect.names)), [], []
    first_blank, last_label = None, ""
    try:
        for start, data, line in parts(runs, dialect, file) if dialect.names else ():
            table, ragged_rows, blank = _parse_at(data, dialect, options.keep_blank, line, file)
            for row, problem in _with_messages(ragged_rows, data, line, file):
                if may_be_unquoted and '"' in row.text:
                    raise BadQuotes
                if problems is None:
                    raise _wrong_field_count(problem, row.text, dialect)
                problems.append(problem)
            if may_be_unquoted and _hides_rows(data, table.num_rows, dialect):
                raise BadQuotes
            if blank is not None and first_blank is None and table.num_columns > 1:
                first_blank = counter.rows + pc.index(blank, True).as_py()
            counter.add(table)
            places.append((start, len(data)))
            rows.append(table.num_rows)
            last_label = table[0][-1].as_py()[:40] if table.num_rows else last_label
    except BadQuotes as error:
        if not may_be_unquoted:
            raise
        index = _scan(text, usual, False, options, problems)  # Much TSV has no quoting at all.
        if error.may_be_escaped:
            index.facts["warnings"]["escapes"] = (
                f"The quotation marks and backslashes of {file} are kept as part of the text. "
                f"Pass quoted=False if that is right, or {ESCAPE_ADVICE}"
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


def _hides_rows(data: bytes, rows: int, dialect: Dialect) -> bool:
    """Whether two stray quotation marks in TSV join lines that each have all their fields."""
    tabs = len(dialect.names) - 1
    if not (tabs and b'"' in data):
        return False
    lines = [line for line in data.split(b"\n") if line.strip()]
    return len(lines) > rows and all(line.count(b"\t") == tabs for line in lines)


def _parse_at(data: bytes, dialect: Dialect, keep_blank: bool, line: int, file: File) -> Parsed:
    """Parses the records that start at `line`, and names the line in any error."""
    try:
        data.decode()
        return parse(data, dialect, keep_blank)
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise ValueError(
            f"line {line} of {file} is not UTF-8, though the rest is. Mend it"
        ) from None
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{file} cannot be read from line {line} on: {first_line(error)}"
        ) from None


def _with_messages(
    ragged_rows: list[Any], data: bytes, line: int, file: File
) -> Iterator[tuple[Any, str]]:
    """Yields each row with a message that gives its line. Arrow counts records, not lines."""
    start = end = 0
    for row in ragged_rows:
        pattern = re.compile(b"(?m)^" + re.escape(row.text.encode()) + rb"\r*$")
        if found := pattern.search(data, end):
            line += data.count(b"\n", start, found.start())
            start, end = found.span()
        counts = f"{row.actual_columns} fields, and the header has {row.expected_columns}"
        yield row, f"line {line} of {file} has {counts}: {row.text[:60]!r}"


def _wrong_field_count(problem: str, row: str, dialect: Dialect) -> WrongFieldCount:
    has_escapes = not dialect.escaped and (f"\\{dialect.delimiter}" in row or '\\"' in row)
    fix = ESCAPE_ADVICE if has_escapes else "check delimiter= and header="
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
