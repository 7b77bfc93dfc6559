"""Reads CSV and TSV, in parts of about 256 KiB that end at record boundaries."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline.common import checks
from feedline.formats import csv_types
from feedline.formats.arrow_reader import PartReader, arrow_input, first_line
from feedline.formats.csv_dialect import sniff
from feedline.formats.csv_types import Evidence
from feedline.formats.encoding import Text, reopened, scan_text
from feedline.formats.lazy_arrow import arrow_csv, pa, pc
from feedline.formats.options import Options
from feedline.formats.reader import WrongFieldCount, differing
from feedline.formats.registry import Format
from feedline.formats.table import Faults, Table
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index, indexes
from feedline.io.listing import Listing

_PART_BYTES = 2**18
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)


class _BadQuotes(ValueError):
    """The file's quotation marks do not follow CSV's quoting rules."""


@functools.cache
def _grammar(delimiter: str) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    """Two patterns: for a run of whole records, and for a record cut off inside quotes."""
    apart, inside = re.escape(delimiter), '"(?:[^"]++|"")*+'
    field = f'(?:{inside}"|(?!")[^{apart}\\r\\n]*+)'
    fields = f"(?:{field}{apart})*+"
    whole = f"(?:{fields}{field}(?:\\r*\\n|\\r|\\Z))*+"
    return re.compile(whole.encode()), re.compile(f"{fields}{inside}".encode())


def _parts(
    runs: Iterator[tuple[int, bytes]], facts: dict[str, Any], line: int, file: File
) -> Iterator[tuple[int, bytes, int]]:
    """Runs of whole records, each with its offset and the number of its first line."""
    whole, unfinished = _grammar(facts["delimiter"])
    held, start, enough = b"", 0, 0
    for offset, run in itertools.chain(_smaller(runs), [(0, b"")]):
        held, start = held + run, start if held else offset
        if run and len(held) < enough:
            continue
        end = len(held)
        if facts["quoted"] and b'"' in held and (match := whole.match(held)):
            end = match.end()
        if end:
            yield start, held[:end], line
            held, start, line = held[end:], start + end, line + held.count(b"\n", 0, end)
        enough = 2 * len(held)
        if held and not (run and unfinished.fullmatch(held) and len(held) < limits.MOST_LINE_BYTES):
            raise _BadQuotes(
                f"in the record on line {line} of {file}, a quotation mark is not closed, or text "
                "follows it. Mend that, or pass quoted=False if such marks are part of the text"
            )


def _smaller(runs: Iterator[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
    for offset, run in runs:
        start = 0
        while start < len(run):
            stop = run.find(b"\n", start + _PART_BYTES) + 1 or len(run)
            yield offset + start, run[start:stop]
            start = stop


def _parse(data: bytes, facts: dict[str, Any], odd_rows: list[Any] | None = None) -> Any:
    """Parses `data` to an Arrow table of strings, leaving out blank rows."""
    delimiter, names = facts["delimiter"], list(map(str, range(len(facts["names"]))))

    def on_odd_row(row: Any) -> str:
        if row.text.strip(f'{delimiter}" \t\x1a') and odd_rows is not None:
            odd_rows.append(row)
        return "skip"

    reading = arrow_csv.ReadOptions(
        use_threads=False, block_size=min(len(data) + 2, 2**31 - 1), column_names=names
    )
    parsing = arrow_csv.ParseOptions(
        delimiter=delimiter, quote_char='"' if facts["quoted"] else False, newlines_in_values=True
    )
    as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    try:
        table = arrow_csv.read_csv(arrow_input(data), reading, parsing, as_text)
    except pa.ArrowInvalid:
        parsing.invalid_row_handler = on_odd_row
        table = arrow_csv.read_csv(arrow_input(data), reading, parsing, as_text)
    if facts["spaced"]:
        table = pa.table([pc.utf8_ltrim(column, " ") for column in table.columns], names)
    blank = None
    for column in table.columns:
        empty = pc.equal(pc.utf8_trim(column, " \t\x1a"), "")
        if len(names) == 1:  # A lone "" is a value, as pandas writes a null there.
            empty = pc.and_(empty, pc.not_equal(column, ""))
        blank = empty if blank is None else pc.and_(blank, empty)
        if not pc.any(blank).as_py():
            return table
    return table.filter(pc.invert(blank))


def _scan(
    text: Text, usual: str, quoted: bool, options: Options, problems: list[str] | None = None
) -> Index:
    """Indexes a file. Rows with the wrong field count raise, or go into `problems` if given."""
    file, runs = text.content.file, text.runs()
    if problems:
        problems.clear()  # An earlier scan guessed the encoding or the quoting wrong.
    offset, head = next(runs, (0, b""))
    dialect = sniff(head.decode(errors="replace"), file, usual, quoted, options)
    names = dialect.names if dialect else []
    facts = {"delimiter": dialect.delimiter if dialect else usual, "quoted": quoted, "names": names}
    facts["spaced"] = bool(dialect and dialect.spaced)
    columns = [Evidence({}, {}) for _ in names]
    places, rows = [], []
    if dialect:
        body = head.split(b"\n", dialect.lines)[dialect.lines :] or [b""]
        runs = itertools.chain([(offset + len(head) - len(body[0]), body[0])], runs)
        may_be_unquoted = quoted and not options.quoted and dialect.delimiter == "\t"
        try:
            count = 0
            for start, data, line in _parts(runs, facts, dialect.lines + 1, file):
                table, odd_rows = _checked(data, facts, line, file)
                for row, problem in _placed(odd_rows, data, line, file):
                    if may_be_unquoted and '"' in row.text:
                        raise _BadQuotes
                    if problems is None:
                        raise WrongFieldCount(
                            f"{problem}. Mend it, or check delimiter= and header=. "
                            "`feedline check` lists all such rows"
                        )
                    problems.append(problem)
                if options.quoted is None and _hides_rows(data, table.num_rows, facts):
                    raise _BadQuotes
                for evidence, values in zip(columns, table.columns):
                    evidence.add(values, count)
                places.append((start, len(data)))
                rows.append(table.num_rows)
                count += table.num_rows
                if table.num_rows:
                    facts["ends in"] = table[0][-1].as_py()[:40]
        except _BadQuotes:
            if not may_be_unquoted:
                raise
            return _scan(text, usual, False, options, problems)  # Much TSV has no quoting at all.
    facts["columns"] = [[each.counts, each.examples] for each in columns]
    ranges, counts = np.array(places, np.int64).reshape(-1, 2), np.array(rows, np.int64)
    sizes = ranges[:, 1] + 4 * len(names) * counts
    return Index(facts, {"ranges": ranges, "rows": counts, "bytes": sizes})


def _hides_rows(data: bytes, rows: int, facts: dict[str, Any]) -> bool:
    """Whether two stray quotation marks in TSV join lines that each have all their fields."""
    tabs = len(facts["names"]) - 1
    if not (facts["quoted"] and facts["delimiter"] == "\t" and tabs and b'"' in data):
        return False
    lines = [line for line in data.split(b"\n") if line.strip()]
    return len(lines) > rows and all(line.count(b"\t") == tabs for line in lines)


def _checked(data: bytes, facts: dict[str, Any], line: int, file: File) -> tuple[Any, list[Any]]:
    """The table, and the rows left out of it for having the wrong number of fields."""
    odd_rows: list[Any] = []
    try:
        data.decode()
        return _parse(data, facts, odd_rows), odd_rows
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise ValueError(
            f"line {line} of {file} is not UTF-8, though the rest is. Mend it"
        ) from None
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{file} cannot be read from line {line} on: {first_line(error)}"
        ) from None


def _placed(odd_rows: list[Any], data: bytes, line: int, file: File) -> Iterator[tuple[Any, str]]:
    """Yields each odd row with a message that gives its line. Arrow counts records, not lines."""
    start = end = 0
    for row in odd_rows:
        if found := re.compile(b"(?m)^" + re.escape(row.text.encode()) + rb"\r*$").search(
            data, end
        ):
            line += data.count(b"\n", start, found.start())
            start, end = found.span()
        counts = f"{row.actual_columns} fields, and the header has {row.expected_columns}"
        yield row, f"line {line} of {file} has {counts}: {row.text[:60]!r}"


def _every_odd_row(files: list[File], usual: str, options: Options) -> Iterator[str]:
    problems: list[str] = []
    quoted = options.quoted is not False
    scan = functools.partial(_scan, usual=usual, quoted=quoted, options=options, problems=problems)
    for file in files:
        try:
            scan_text(file, options.encoding, lambda taken: None, scan)
        except ValueError:  # Report the rows found so far, then the error that stopped the scan.
            yield from problems
            raise
        yield from problems
        problems.clear()


class _Delimited(PartReader):
    """Reads CSV or TSV files, with one type for each column across all of them."""

    def __init__(self, listing: Listing, options: Options, usual: str) -> None:
        def scanned(quoted: bool | None) -> list[Index]:
            chosen = dataclasses.replace(options, quoted=quoted)
            inner = functools.partial(
                _scan, usual=usual, quoted=quoted is not False, options=chosen
            )
            settings = ["csv", usual, options.encoding, options.delimiter, options.header, quoted]
            try:
                return indexes(
                    files, lambda f, seen: scan_text(f, options.encoding, seen, inner), settings
                )
            except WrongFieldCount as error:
                error.every = functools.partial(_every_odd_row, files, usual, chosen)
                raise

        files = listing.files()
        found = scanned(options.quoted)
        if len({index.facts["quoted"] for index in found}) > 1:  # If one is unquoted, all are.
            found = scanned(False)
        self._facts = [index.facts for index in found]
        self._contents = [reopened(file, facts) for file, facts in zip(files, self._facts)]
        self._ranges = [index.arrays["ranges"] for index in found]
        for file, facts in zip(files, self._facts):
            if _TOTAL.fullmatch(last := facts.get("ends in", "")):
                checks.warn(
                    f"The last row of {file} begins with {last!r}. If it is a sum and no sample, "
                    "leave it out with .select(slice(-1))"
                )
        self._columns = _column_types(files, self._facts, options)
        types = {name: pa.type_for_alias(each.kind) for name, each in self._columns.items()}
        super().__init__(files, found, types, options)

    def read_parts(self, file: int, parts: range) -> Any:
        ranges, facts = self._ranges[file], self._facts[file]
        start, stop = int(ranges[parts[0], 0]), int(ranges[parts[-1]].sum())
        table = _parse(self._contents[file].read(start, stop - start), facts)
        return pa.table({name: table.column(_numbers(facts)[name]) for name in self.types})

    def stored_schema(self) -> Any:
        return pa.schema(dict.fromkeys(self.types, pa.string()))

    def finish(self, arrow: Any, faults: Faults) -> Table:
        columns = self._columns.items()
        converted = {name: csv_types.convert(name, arrow[name], c, faults) for name, c in columns}
        for name, column in columns:
            # An empty string is an ordinary value, unless the user gives a string as the fill.
            if column.kind == "string" and isinstance(fill := self.options.fill_for((name,)), str):
                converted[name] = pc.if_else(pc.equal(arrow[name], ""), fill, arrow[name])
        return super().finish(pa.table(converted), faults)


def _numbers(facts: dict[str, Any]) -> dict[str, int]:
    """Each column's position by name. A stray delimiter's unnamed, empty column is left out."""
    return {
        name or f"column{number}": number
        for number, (name, (counts, _)) in enumerate(zip(facts["names"], facts["columns"]))
        if name or counts.get("filled")
    }


def _column_types(
    files: list[File], all_facts: list[dict[str, Any]], options: Options
) -> dict[str, csv_types.ColumnType]:
    found = [
        (file, facts, _numbers(facts)) for file, facts in zip(files, all_facts) if facts["names"]
    ]
    if not found:
        return {}
    first, _, names = found[0]
    chosen, columns = options.chosen(names, str(first)), dict[str, Evidence]()
    holders: dict[tuple[str, bool], File] = {}
    for file, facts, numbers in found:
        for name in options.columns or {**names, **numbers}:
            if name not in names or name not in numbers:
                raise differing(first, file, f"only one has the column {name!r}")
        for name in chosen:
            if facts["names"].count(name) > 1:
                raise ValueError(f"{file} has two columns named {name!r}. Choose others, or rename")
        for name, number in numbers.items():
            counts, examples = facts["columns"][number]
            origin = str(file), facts["delimiter"]
            seen = Evidence(counts, {key: [*each, *origin] for key, each in examples.items()})
            numeric = max(seen.counts["."], seen.counts[","])
            if name in chosen and name not in options.types and seen.counts["filled"]:
                if numeric in (0, seen.counts["filled"]) and not seen.counts["padded"]:
                    holders.setdefault((name, bool(numeric)), file)
                if (name, True) in holders and (name, False) in holders:
                    how = f"column {name!r} has numbers in one and text in the other"
                    fix = f"pass types={{{name!r}: str}}"
                    raise differing(holders[name, True], holders[name, False], how, fix)
            total = columns.setdefault(name, Evidence({}, {}))
            total.counts += seen.counts
            total.examples = {**seen.examples, **total.examples}
    usual = csv_types.usual_mark(columns)
    return {
        name: csv_types.decide(name, columns[name], options.types.get(name), options.decimal, usual)
        for name in chosen
    }


def open_csv(listing: Listing, options: Options) -> PartReader:
    return _Delimited(listing, options, ",")


def open_tsv(listing: Listing, options: Options) -> PartReader:
    return _Delimited(listing, options, "\t")


_OPTIONS = ("encoding", "types", "delimiter", "decimal", "header", "quoted")
FORMATS = (
    Format("csv", open_csv, "csv", options=_OPTIONS, needs="pyarrow"),
    Format("tsv", open_tsv, "tsv tab", options=_OPTIONS, needs="pyarrow"),
)
