"""Finds how a delimited file is laid out, from its first lines."""

import csv
import itertools
import re
from typing import Any, NamedTuple

from feedline.formats.core.options import Options
from feedline.formats.text.csv_header import Row, align_header, find_header, usual_width
from feedline.io import limits

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200


class Dialect(NamedTuple):
    """The layout of a delimited file. Indexes store it."""

    delimiter: str
    quoted: bool
    escaped: bool
    names: list[str]
    """One for each field of a row. Some may be empty. A file without rows has none."""
    lines: int = 0
    """The number of lines before the data."""
    spaced: bool = False
    """Whether a space follows each delimiter."""

    @property
    def syntax(self) -> tuple[int, bool, bool, bool]:
        """What the kernels need of it."""
        return ord(self.delimiter), self.quoted, self.escaped, self.spaced


def sniff(
    start: bytes, file: object, usual: str, quoted: bool, options: Options
) -> tuple[Dialect, str | None]:
    """The layout that the file's `start` shows, and a warning if its header is in doubt."""
    head = start.decode(errors="replace")
    text = head.split("\n")
    stated = re.match(r'"?sep=(.)"?\r?\n', head)  # Excel's way to state the delimiter.
    is_numbered = type(options.header) is int
    skipped = options.header - 1 if is_numbered else int(bool(stated))
    candidates = options.delimiter or (stated[1] if stated else usual + _DELIMITERS)
    samples = {
        each: _rows(text, Dialect(each, quoted, options.escaped, [], skipped))
        for each in dict.fromkeys(candidates)
        if each == candidates[0] or each in head
    }
    delimiter = max(samples, key=lambda each: _score(samples[each], each, options.header))
    if not (rows := samples[delimiter]):
        if "".join(text[skipped:]).strip(f'{_DELIMITERS}" \r\x1a'):
            if re.search(r"\r[^\r]", text[skipped]):
                raise ValueError(f"{file} ends its rows in carriage returns alone. Use newlines")
            if len(head) > 2**17:
                raise ValueError(
                    f"the first row of {file} is too long to tell its layout. Add a header"
                )
        return Dialect(usual, quoted, options.escaped, []), None
    limits.require_few_columns(usual_width(rows), file)
    doubt = None
    if options.header is False or isinstance(options.header, list):
        names = options.header or [f"column{number}" for number in range(len(rows[0].cells))]
        lines, spaced = skipped, all(row.spaced for row in rows)
    else:
        header = (rows := align_header(rows, is_numbered))[0]
        if not is_numbered:
            header, doubt = find_header(rows, file, delimiter == candidates[0])
        names, lines, spaced = header.cells, header.last_line, header.spaced
    limits.require_few_columns(len(names), file)
    return Dialect(delimiter, quoted, options.escaped, names, lines, spaced), doubt


def _rows(lines: list[str], dialect: Dialect) -> list[Row]:
    # Long values are cut, as the csv module refuses them and only the layout matters here.
    kept = re.escape(dialect.delimiter + "\\" * dialect.escaped)
    long_value = re.compile(f'[^\n",;\t|{kept}]{{1000,}}')
    skipped = before = dialect.lines
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    text = (line + "\n" for line in itertools.islice(lines, skipped, None))
    text = (line if len(line) < 1000 else long_value.sub("text", line) for line in text)
    if dialect.escaped:  # The csv module would drop a backslash that escapes nothing.
        backslash = re.compile(rf'(\\["\\{re.escape(dialect.delimiter)}])|\\')
        text = (backslash.sub(lambda found: found[1] or r"\\", line) for line in text)
    reader = csv.reader(
        text,
        delimiter=dialect.delimiter,
        quoting=quoting,
        escapechar="\\" if dialect.escaped else None,
    )
    rows: list[Row] = []
    try:
        for cells in reader:
            last = skipped + reader.line_num
            if any(stripped := list(map(str.strip, cells))):
                spaced = all(cell.startswith(" ") for cell in cells[1:] or [""])
                rows.append(Row(before + 1, last, stripped, spaced, lines[before].startswith('"')))
            before = last
            if len(rows) == _SAMPLE_ROWS:
                break
    except csv.Error:
        pass
    return rows


def _score(rows: list[Row], delimiter: str, header: Any) -> tuple[float, ...]:
    """How well `delimiter` splits the rows: the higher, the more of them have one width."""
    is_numbered = type(header) is int
    width = usual_width(rows := align_header(rows, is_numbered))
    stated = len(rows[0].cells) if rows and is_numbered else None
    if width < 2 or (len(header) if isinstance(header, list) else stated or width) != width:
        return (0,)
    # Tabs and semicolons are rarer within values than commas.
    return sum(len(row.cells) == width for row in rows) / len(rows), delimiter in "\t;"
