"""Reads JSON Lines, and arrays of objects."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.formats.core.arrow_columns import in_words
from feedline.formats.core.chunks import Chunk, Chunks, by_blocks
from feedline.formats.core.options import NO_FILL, Options
from feedline.formats.core.partitions import Partitions
from feedline.formats.core.reader import Reader, differing
from feedline.formats.core.registry import Format
from feedline.formats.core.table import JsonValues, Lists, Table
from feedline.formats.text.encoding import Text, scan_text
from feedline.formats.text.json_arrays import is_array, split_array
from feedline.formats.text.json_kinds import Kinds, holds_objects, is_odd
from feedline.formats.text.json_records import Decoder, Records, line_at, parse, problem_of
from feedline.formats.text.lines import Lines, Run, index_of, split_lines
from feedline.formats.text.parsed import arrow_type
from feedline.io.file import File
from feedline.io.index import Index, Progress, current_indexes
from feedline.io.listing import Listing

_SHORT_LINE_BYTES = 2**10
"""Longer lines are read one at a time almost as quickly, and then take no memory."""
_LEAST_VALUE_BYTES = 4
_MOST_CHUNK_VALUES = 2**25
_EXTRACT = "write them as an array or one on each line, as `jq -c '.data[]'` does"


def _refuse_document(first: Run) -> None:
    if len(first.records) and re.fullmatch(rb"\s*(\[.*|\{\s*)", line_at(first.records, 0)):
        raise ValueError(
            f"{first.file} is not JSON Lines: line {first.line_of(0)} is not a whole object. "
            f"If it is a document that holds the records, {_EXTRACT}"
        )


def _scan(text: Text) -> Index:
    kinds, unit = Kinds(), "row" if is_array(text) else "line"

    def with_kinds_noted(runs: Iterable[Run]) -> Iterator[Run]:
        nonlocal kinds
        widest, problem = 0, None
        for run, records in text.map(lambda run: (run, parse(run.records)), runs):
            if not (kinds.by_column or problem):
                _refuse_document(run)
                for row in records.bad_rows[:1].tolist():
                    why = problem_of(line_at(run.records, row))
                    problem = f"At {unit} {run.line_of(row)}: {why}"
            kinds, widest = records.kinds_with(kinds), max(widest, records.widest)
            kinds.require_few_keys(widest, text.file)
            yield run
        if problem and not kinds.by_column:
            raise ValueError(f"{text.file} is not JSON Lines. {problem}")

    runs = split_array(text) if unit == "row" else split_lines(text, keep_blank=False)
    index = index_of(with_kinds_noted(runs))
    index.facts.update(kind=kinds.by_column, uneven=sorted(kinds.uneven))
    if unit == "row":
        index.facts.update(is_array=True, bytes=text.start + index.facts["bytes"])
    return index


def _indexes(files: list[File], encoding: str | None) -> list[Index]:
    def scan(file: File, progress: Progress) -> Index:
        return scan_text(file, encoding, progress, _scan)

    settings = ["jsonl", encoding]
    return current_indexes(files, scan, settings, _is_outdated, [*settings, "uneven"])


def _is_outdated(index: Index) -> bool:
    """An older index does not say whether nested objects all have the same keys."""
    kinds = index.facts["kind"] or {}
    return "uneven" not in index.facts and any(map(holds_objects, kinds.values()))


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
        kinds = Kinds()
        for facts, _ in found:
            kinds = kinds.merged(facts["kind"] or {}, facts.get("uneven", ()))
        self._options, self.partitions = options, Partitions(listing, options, kinds.by_column)
        chosen = options.chosen([*kinds.by_column, *self.partitions.types], listing.shown)
        self._decoder = Decoder(kinds, [n for n in chosen if n in kinds.by_column], options)
        # Where most lines lack most keys, the filled columns are far larger than the text.
        least = _LEAST_VALUE_BYTES * self._decoder.width
        is_short = least * len(self) <= self.nbytes < _SHORT_LINE_BYTES * len(self)
        self.prefers_blocks = self.seekable and is_short
        self.schema = {name: self._in_words(name, kinds) for name in chosen}
        own = {f: index.facts["kind"] for f, index in zip(files, found) if index.facts["kind"]}
        for name in self._decoder.typed:
            lacking = next((file for file in own if name not in own[file]), None)
            if lacking and options.fill_for((name,)) is NO_FILL:
                first = next(file for file in own if name in own[file])
                raise differing(first, lacking, f"only one has the column {name!r}", "give fill=")

    def _in_words(self, name: str, kinds: Kinds) -> str:
        if name in self.partitions.types:
            return in_words(self.partitions.types[name])
        kind = self._decoder.typed.get(name, kinds.by_column[name])
        # With fill={name: None}, saved states record the inferred type even of uneven objects.
        is_typed = name in self._decoder.typed or self._options.fill_for((name,)) is None
        return in_words(arrow_type(kind)) if is_typed and not is_odd(kind) else "json"

    def forget_others(self, name: str) -> None:
        self._decoder = self._decoder.narrowed(name)

    def place(self, file: int, row: int) -> str:
        return Reader.place(self, file, row) if self._are_arrays[file] else super().place(file, row)

    def read(self, ids: Ids) -> Table:
        table = self._decoder.decode(self.lines(ids))
        return self.partitions.added_to(table, self.schema, self.firsts, ids)


class _StreamedFile:
    """Decodes the runs of a file that was not scanned.

    A run's types are those that fit both it and the file's first run. So they are seldom other
    than a scan would find, and they do not depend on where the reading began.
    """

    def __init__(self, listing: Listing, options: Options, head: Records) -> None:
        self._options, self._kinds = options, head.kinds_with(Kinds())
        self._widest = head.widest
        self._partitions = Partitions(listing, options, self._kinds.by_column)
        self._usual = self._decoder(self._kinds)

    def _decoder(self, kinds: Kinds) -> Decoder:
        options = self._options
        # A name with a dot may be a member's.
        named = [*options.types, *(name for name in options.named_fills if "." not in str(name))]
        names = options.columns or dict.fromkeys([*kinds.by_column, *named])
        return Decoder(kinds, [n for n in names if n not in self._partitions.types], options)

    def decode(self, run: Run, records: Records | None) -> Table:
        options, records = self._options, records or parse(run.records, self._options.columns)
        kinds = records.kinds_with(self._kinds)
        kinds.require_few_keys(max(self._widest, records.widest), run.file)
        decoder = self._usual if kinds == self._kinds else self._decoder(kinds)
        rows = len(run.records)
        if rows * decoder.width > max(_MOST_CHUNK_VALUES, len(run.records.flat)):
            raise ValueError(
                f"the lines of {run.file} have {decoder.width:,} different keys, and each would "
                "get them all. Name those that you use in columns=, or leave out stream=True"
            )
        unseen = [name for name in decoder.names if name not in kinds.by_column]
        table = decoder.decode(run.records, records, unseen)
        for name, kind in decoder.typed.items():
            # Lists that were all empty so far may hold anything later, so they get no dtype.
            column = table.columns[name]
            if kind == ["list", None] and isinstance(column, Slices) and not len(column.flat):
                table.columns[name] = Lists(JsonValues([]), *np.zeros((2, len(column)), np.int64))
        names = options.columns or [*decoder.names, *self._partitions.types]
        return self._partitions.added_to(table, names, np.array([0, rows]), np.arange(rows))


def _split(listing: Listing, options: Options, start: Any) -> Chunks:
    (file,) = listing.files()
    text = Text.streamed(file, options.encoding)
    if is_array(text):  # It has no lines to go by, so it is scanned first.
        yield from by_blocks(_JsonLines)(listing, options, start)
        return
    runs = split_lines(text, keep_blank=False)
    if not (run := next((run for run in runs if len(run.records)), None)):
        return
    _refuse_document(run)
    head = parse(run.records, options.columns)
    decode = _StreamedFile(listing, options, head).decode
    if start and start[0] > run.offset:
        runs = split_lines(text, False, start)
    else:
        yield Chunk(run.start, functools.partial(decode, run, head), run.locate)
    del head
    for run in runs:
        yield Chunk(run.start, functools.partial(decode, run, None), run.locate)


FORMATS = (
    Format(
        "jsonl",
        _JsonLines,
        "jsonl ndjson json",
        rb'(?:\xef\xbb\xbf)?(?:\[\s*)?\{\s*"',
        options=("encoding", "types"),
        needs="pyarrow",
        split=_split,
    ),
)
