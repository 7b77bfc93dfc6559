"""Reads JSON Lines. Arrow parses many lines at once; Python parses those that Arrow refuses."""

import contextlib
import json
import re
from typing import Any

import numpy as np

from feedline.common.tensors import Array, Ids
from feedline.formats import json_kinds
from feedline.formats.arrow_columns import in_words, to_table
from feedline.formats.arrow_reader import arrow_input
from feedline.formats.encoding import Text, scan_text
from feedline.formats.lazy_arrow import arrow_json, pa
from feedline.formats.lines import Lines, scan_lines
from feedline.formats.options import NO_FILL, Options
from feedline.formats.reader import differing
from feedline.formats.registry import Format
from feedline.formats.table import Faults, Runs, Table, check_text
from feedline.io import limits
from feedline.io.file import File
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing

_OPEN, _CLOSE = b"{}"
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"{[")], _STEPS[list(b"}]")] = 1, -1
_CONVERSIONS = {"int64": int, "float64": float}


def _parse_all(data: Array, starts: Ids, ends: Ids, schema: Any = None) -> Any:
    """Parses the lines with Arrow. Returns None unless that gives exactly one row for each."""
    if not ((data[starts] == _OPEN).all() and (data[ends - 1] <= _CLOSE).all()):
        return None
    data = data[starts[0] : ends[-1]]
    reading = arrow_json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**31 - 1))
    parsing = arrow_json.ParseOptions(schema, True, "infer" if schema is None else "ignore")
    try:
        table = arrow_json.read_json(arrow_input(data), reading, parsing)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
    return table if table.num_rows == len(starts) else None


def _parse(line: bytes) -> dict[str, Any]:
    if _is_too_deep(line):
        raise ValueError(f"it nests deeper than the limit of {limits.MOST_NESTING}")
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}, at character {error.pos + 1}") from None
    if not isinstance(record, dict):
        raise ValueError(f"it is not a JSON object, and begins with {line[:20]!r}")
    return record


def _is_too_deep(line: bytes) -> bool:
    if line.count(b"[") + line.count(b"{") <= limits.MOST_NESTING:
        return False
    steps = _STEPS[np.frombuffer(_STRING.sub(b"", line), np.uint8)]
    return bool(np.cumsum(steps, dtype=np.int32).max(initial=0) > limits.MOST_NESTING)


class _Inference:
    """Infers the kind of a file's records. Lines that cannot be parsed fail later, when read."""

    def __init__(self, file: File) -> None:
        self._file, self._seen = file, 0
        self.kind: Any = None
        self.first_problem: str | None = None

    def visit(self, run: bytes, starts: Ids, ends: Ids, numbers: Ids) -> None:
        if not self._seen and re.fullmatch(rb"\s*(\[.*|\{\s*)", run[starts[0] : ends[0]]):
            raise ValueError(
                f"{self._file} is not JSON Lines: line {numbers[0]} is not a whole object. "
                "Write one object on each line, as `jq -c '.[]'` does with an array"
            )
        while len(starts):
            # Start with few lines: Arrow is slow if every line has different keys.
            count = min(max(self._seen, 128), len(starts))
            self._add(run, starts[:count], ends[:count], numbers[:count])
            starts, ends, numbers = starts[count:], ends[count:], numbers[count:]
            self._seen += count

    def _add(self, run: bytes, starts: Ids, ends: Ids, numbers: Ids) -> None:
        if not json_kinds.oddity(self.kind):
            with contextlib.suppress(json_kinds.NeedsValues, UnicodeDecodeError):
                kind = json_kinds.merged(self.kind, self._by_arrow(run, starts, ends), "")
                if not json_kinds.oddity(kind):
                    self.kind = kind
                    return
        for start, end, number in zip(starts.tolist(), ends.tolist(), numbers.tolist()):
            try:
                record = _parse(run[start:end])
            except ValueError as error:
                self.first_problem = self.first_problem or f"line {number}: {error}"
                continue
            where = f"on line {number}"
            self.kind = json_kinds.merged(self.kind, json_kinds.of_value(record, where), where)

    def _by_arrow(self, run: bytes, starts: Ids, ends: Ids) -> Any:
        data = np.frombuffer(run, np.uint8)
        # "[" and "{" differ only in bit 0x20, so one comparison finds both.
        opened = starts[0] + np.flatnonzero(data[starts[0] : ends[-1]] | 0x20 == _OPEN)
        counts = np.diff(np.searchsorted(opened, [*starts, ends[-1]]))
        busy = np.flatnonzero(counts > limits.MOST_NESTING).tolist()
        if any(_is_too_deep(run[starts[line] : ends[line]]) for line in busy):
            raise json_kinds.NeedsValues
        if (table := _parse_all(data, starts, ends)) is None:
            raise json_kinds.NeedsValues
        columns = zip(table.column_names, table.columns)
        return {name: json_kinds.of_array(column.combine_chunks()) for name, column in columns}


def _scan(text: Text) -> Index:
    inference = _Inference(text.content.file)
    index = scan_lines(text, False, inference.visit)
    if inference.kind is None and inference.first_problem:
        raise ValueError(f"{text.content.file} is not JSON Lines. At {inference.first_problem}")
    if isinstance(inference.kind, list):
        raise ValueError(f"{text.content.file} {inference.kind[1]}")
    index.facts["kind"] = inference.kind
    return index


class _JsonLines(Lines):
    """Reads JSON Lines files, with a column for each top-level key."""

    def __init__(self, listing: Listing, options: Options) -> None:
        def scan(file: File, progress: Progress) -> Index:
            return scan_text(file, options.encoding, progress, _scan)

        files = listing.files()
        found = indexes(files, scan, ["jsonl", options.encoding])
        super().__init__(files, found)
        kinds = {f: index.facts["kind"] for f, index in zip(files, found) if index.facts["kind"]}
        names = dict.fromkeys(name for kind in kinds.values() for name in kind)
        self._options, self._types, self._converted = options, {}, set()
        for name in options.chosen(names, listing.shown):
            kind = self._column_kind(name, kinds)
            if stated := options.types.get(name):
                self._types[name] = pa.type_for_alias(stated)
                if json_kinds.oddity(kind) or json_kinds.arrow_type(kind) != self._types[name]:
                    self._converted.add(name)
            else:
                self._types[name] = json_kinds.arrow_type(kind)
        self.schema = {name: in_words(kind) for name, kind in self._types.items()}

    def _column_kind(self, name: str, kinds: dict[File, dict[str, Any]]) -> Any:
        options, kind = self._options, None
        first = next(file for file, each in kinds.items() if name in each)
        fix = f"keep it as text with types={{{name!r}: str}}, or leave it out with columns="
        for file, each in kinds.items():
            if name not in each and options.fill_for((name,)) is NO_FILL:
                raise differing(first, file, f"only one has the column {name!r}", "give fill=")
            kind = json_kinds.merged(kind, each.get(name), f"in {file}")
            if name in options.types:
                continue
            if why := json_kinds.oddity(each.get(name)):
                raise ValueError(f"in {file}, column {name!r} {why}. To go on, {fix}")
            if why := json_kinds.oddity(kind):
                raise differing(first, file, f"column {name!r} {why}", fix)
        return kind

    def read(self, ids: Ids) -> Table:
        lines, faults = self.lines(ids), Faults(len(ids))
        check_text(lines, faults, "the line")
        table = None
        if faults.codes is None and not self._converted:
            ends = lines.starts + lines.lengths
            table = _parse_all(lines.values, lines.starts, ends, pa.schema(self._types))
        if table is None:
            table = self._line_by_line(lines, faults)
        return to_table(table, self._types, self._options, faults)

    def _line_by_line(self, lines: Runs, faults: Faults) -> Any:
        data, records = lines.values.tobytes(), []
        for row, (start, length) in enumerate(zip(lines.starts.tolist(), lines.lengths.tolist())):
            try:
                record = _parse(data[start : start + length])
                for name in self._converted:
                    record[name] = _converted(name, record.get(name), self._options.types[name])
            except ValueError as error:
                record = {}
                faults.add(row, str(error))
            records.append(record)
        schema = pa.schema(self._types)
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            return pa.Table.from_pylist(records, schema)
        for row, record in enumerate(records):
            try:
                pa.Table.from_pylist([record], schema)
            except (ValueError, TypeError, OverflowError) as error:
                records[row] = {}
                faults.add(row, f"a value does not fit its column: {error}")
        return pa.Table.from_pylist(records, schema)


def _converted(name: str, value: Any, kind: str) -> Any:
    if value is None:
        return None
    if kind == "string":
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        result = _CONVERSIONS.get(kind, bool)(value)
        if kind == "float64" or result == value or (kind == "int64" and isinstance(value, str)):
            return result
    raise ValueError(f"column {name!r} is {json.dumps(value)[:40]}, which is no {kind}")


def open_jsonl(listing: Listing, options: Options) -> Lines:
    return _JsonLines(listing, options)


FORMATS = (
    Format(
        "jsonl",
        open_jsonl,
        "jsonl ndjson json",
        rb'(?:\xef\xbb\xbf)?\{\s*"',
        options=("encoding", "types"),
        needs="pyarrow",
    ),
)
