"""Reads JSON Lines, and arrays of objects. Arrow parses many records at once; Python the rest."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.formats.core.arrow_columns import in_words, to_table
from feedline.formats.core.chunks import Chunks, by_blocks
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import NO_FILL, Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.reader import Reader, differing
from feedline.formats.core.registry import Format
from feedline.formats.core.table import Faults, JsonValues, Table, check_text
from feedline.formats.text.encoding import Text, decoded, scan_text
from feedline.formats.text.json_kinds import Kinds, arrow_type, holds_objects, is_odd
from feedline.formats.text.json_records import is_array, parse, parse_all, scan_array
from feedline.formats.text.json_stream import json_runs
from feedline.formats.text.lines import Lines, scan_lines
from feedline.io.file import File
from feedline.io.index import Index, Progress, indexes
from feedline.io.listing import Listing

_CONVERSIONS = {"int64": int, "float64": float}
_EXTRACT = "write them as an array or one on each line, as `jq -c '.data[]'` does"


def _scan(text: Text) -> Index:
    file = text.content.file
    kinds = Kinds(file)

    def visit(run: bytes, starts: Ids, ends: Ids, numbers: Ids) -> None:
        is_first = not (kinds.by_column or kinds.first_problem)
        if is_first and re.fullmatch(rb"\s*(\[.*|\{\s*)", run[starts[0] : ends[0]]):
            raise ValueError(
                f"{file} is not JSON Lines: line {numbers[0]} is not a whole object. "
                f"If it is a document that holds the records, {_EXTRACT}"
            )
        kinds.visit(run, starts, ends, numbers)

    index = scan_array(text, kinds.visit) if is_array(text) else scan_lines(text, False, visit)
    if not kinds.by_column and kinds.first_problem:
        unit, (number, why) = "row" if "is_array" in index.facts else "line", kinds.first_problem
        raise ValueError(f"{file} is not JSON Lines. At {unit} {number}: {why}")
    index.facts.update(kind=kinds.by_column, uneven=sorted(kinds.uneven))
    return index


def _indexes(files: list[File], encoding: str | None) -> list[Index]:
    def scan(file: File, progress: Progress) -> Index:
        return scan_text(file, encoding, progress, _scan)

    found = indexes(files, scan, ["jsonl", encoding])
    # An older index does not say whether nested objects all have the same keys.
    unsure = [
        number
        for number, (facts, _) in enumerate(found)
        if "uneven" not in facts and any(map(holds_objects, (facts["kind"] or {}).values()))
    ]
    again = indexes([files[number] for number in unsure], scan, ["jsonl", encoding, "uneven"])
    for number, index in zip(unsure, again):
        found[number] = index
    return found


def _warn_of_documents(files: list[File], found: list[Index]) -> None:
    """A JSON document on one line is valid JSON Lines, but its writer may have meant a table."""
    for file, (facts, arrays) in zip(files, found):
        if len(arrays["ranges"]) != 1 or "is_array" in facts:
            continue
        is_nested = any(isinstance(kind, dict | list) for kind in (facts["kind"] or {}).values())
        if (is_nested or len(files) == 1) and not re.search(r"(?i)\.(jsonl|ndjson)", str(file)):
            checks.warn(
                f"{file} is one JSON object, so it is read as one row. If that is meant, name its "
                f"keys with columns=. If it holds the records, {_EXTRACT}; from pandas, use "
                "to_json(orient='records')"
            )
            return


class _JsonLines(Lines):
    """Reads JSON records, with a column for each top-level key."""

    partitions: Partitions

    def __init__(self, listing: Listing, options: Options) -> None:
        files = listing.files()
        found = _indexes(files, options.encoding)
        super().__init__(files, found)
        self._are_arrays = ["is_array" in index.facts for index in found]
        if not options.columns:
            _warn_of_documents(files, found)
        own = {f: index.facts["kind"] for f, index in zip(files, found) if index.facts["kind"]}
        kinds = Kinds(listing.shown)
        for facts, _ in found:
            kinds.uneven.update(facts.get("uneven", ()))
            for name, kind in (facts["kind"] or {}).items():
                kinds.add(name, kind)
        self._options, self.partitions = options, Partitions(listing, options, kinds.by_column)
        self._types: dict[str, Any] = {}
        """The columns that Arrow parses."""
        self._converted: set[str] = set()
        self._plain: list[str] = []
        """The columns that fit no type, and come as `json.loads` gives them."""
        self.schema = {}
        for name in options.chosen([*kinds.by_column, *self.partitions.types], listing.shown):
            if name in self.partitions.types:
                self.schema[name] = in_words(self.partitions.types[name])
            else:
                self.schema[name] = self._add_column(name, kinds, own)

    def _add_column(self, name: str, kinds: Kinds, own: dict[File, dict[str, Any]]) -> str:
        """Decides how the column is read, and gives its type in words."""
        options, kind = self._options, kinds.by_column[name]
        fill = options.fill_for((name,))
        if stated := options.types.get(name):
            self._types[name] = pa.type_for_alias(stated)
            if is_odd(kind) or arrow_type(kind) != self._types[name]:
                self._converted.add(name)
        elif is_odd(kind) or (name in kinds.uneven and not self._fills_members(name)):
            self._plain.append(name)
            # With fill={name: None}, saved states have always recorded the inferred type.
            return in_words(arrow_type(kind)) if fill is None and not is_odd(kind) else "json"
        else:
            self._types[name] = arrow_type(kind)
        if fill is NO_FILL and (lacking := [file for file in own if name not in own[file]]):
            first = next(file for file in own if name in own[file])
            raise differing(first, lacking[0], f"only one has the column {name!r}", "give fill=")
        return in_words(self._types[name])

    def _fills_members(self, name: str) -> bool:
        """Whether the user's fill stands in for the keys that some of a column's objects lack."""
        fill = self._options.fill
        if isinstance(fill, Mapping):
            within = (str(path).startswith(f"{name}.") for path in fill)
            return fill.get(name) is not None or any(within)
        if fill is not None:
            checks.warn(
                f"the objects in column {name!r} have different keys, and fill={fill!r} gives "
                f"each one all of them. To keep them as they are, give fill={{{name!r}: None}}; "
                f"if it is meant, fill={{{name!r}: {fill!r}}}"
            )
        return fill is not None

    def forget_others(self, name: str) -> None:
        self._types = {key: kind for key, kind in self._types.items() if key == name}
        self._converted, self._plain = self._converted & {name}, [name] * (name in self._plain)

    def place(self, file: int, row: int) -> str:
        return Reader.place(self, file, row) if self._are_arrays[file] else super().place(file, row)

    def read(self, ids: Ids) -> Table:
        lines, faults = self.lines(ids), Faults(len(ids))
        check_text(lines, faults, "the line")
        table, columns = None, {}
        if self._types and faults.codes is None and not (self._converted or self._plain):
            ends = lines.starts + lines.lengths
            table = parse_all(lines.flat, lines.starts, ends, pa.schema(self._types))
        if table is None:
            records = self._records(lines, faults)
            columns = {name: self._plain_column(name, records) for name in self._plain}
            table = self._typed_columns(records, faults)
        columns |= to_table(table, self._types, self._options, faults).columns
        if added := {n: kind for n, kind in self.partitions.types.items() if n in self.schema}:
            files = self.split(ids)[0]
            table = pa.table({name: self.partitions.column(name, files) for name in added})
            columns |= to_table(table, added, self._options, faults).columns
        return Table({name: columns[name] for name in self.schema}, faults)

    def _records(self, lines: Slices, faults: Faults) -> list[dict[str, Any]]:
        data, records = lines.flat.tobytes(), []
        for row, (start, length) in enumerate(zip(lines.starts.tolist(), lines.lengths.tolist())):
            try:
                record = parse(data[start : start + length])
                for name in self._converted:
                    record[name] = _converted(name, record.get(name), self._options.types[name])
            except ValueError as error:
                record = {}
                faults.add(row, str(error))
            records.append(record)
        return records

    def _plain_column(self, name: str, records: list[dict[str, Any]]) -> JsonValues:
        fill = self._options.fill_for((name,))
        absent = json.dumps(None if fill is NO_FILL else fill, default=lambda scalar: scalar.item())
        values = (record.get(name) for record in records)
        return JsonValues([absent if value is None else json.dumps(value) for value in values])

    def _typed_columns(self, records: list[dict[str, Any]], faults: Faults) -> Any:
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


def _runs(listing: Listing, options: Options, start: Any) -> Chunks:
    """An array has no lines to go by, so such a file is scanned first."""
    (file,) = listing.files()
    text = Text(decoded(file, options.encoding)[0], lambda _: None, trusted=True)
    yield from (by_blocks(open_jsonl) if is_array(text) else json_runs)(listing, options, start)


FORMATS = (
    Format(
        "jsonl",
        open_jsonl,
        "jsonl ndjson json",
        rb'(?:\xef\xbb\xbf)?(?:\[\s*)?\{\s*"',
        options=("encoding", "types"),
        needs="pyarrow",
        split=_runs,
    ),
)
