"""Decides the columns of a set of delimited files, with one type for each across all of them."""

import collections
from collections.abc import Mapping, Sequence

from feedline.formats.core.options import Options
from feedline.formats.core.reader import differing
from feedline.formats.text import csv_types
from feedline.formats.text.csv_evidence import Evidence
from feedline.formats.text.csv_scan import dialect_of
from feedline.io.file import File
from feedline.io.index import Index


def column_positions(index: Index) -> dict[str, int]:
    """Each column's position by name. A stray delimiter's unnamed, empty column is left out."""
    columns = zip(dialect_of(index).names, index.facts["columns"])
    return {
        name or f"column{number}": number
        for number, (name, (counts, _)) in enumerate(columns)
        if name or counts.get("filled")
    }


def column_types(
    files: Sequence[File], indexes: Sequence[Index], chosen: Sequence[str], options: Options
) -> dict[str, csv_types.ColumnType]:
    """The type of each of the `chosen` columns."""
    found = {str(file): index for file, index in zip(files, indexes) if dialect_of(index).names}
    by_file = collections.defaultdict[str, dict[str, Evidence]](dict)
    for file, index in found.items():
        dialect = dialect_of(index)
        copies = collections.Counter(dialect.names)
        if repeated := [name for name in chosen if copies[name] > 1]:
            raise ValueError(
                f"{file} has two columns named {repeated[0]!r}. Choose others, or rename"
            )
        origin = file, dialect.delimiter
        for name, number in column_positions(index).items():
            counts, examples = index.facts["columns"][number]
            examples = {key: [*each, *origin] for key, each in examples.items()}
            by_file[name][file] = Evidence(counts, examples)
    totals = {name: _total(list(seen.values())) for name, seen in by_file.items()}
    usual, types = csv_types.usual_mark(totals), {}
    for name in chosen:
        seen = by_file[name]
        # One fill for all columns would hide a file that has nothing to do with the others.
        is_filled = isinstance(options.fill, Mapping) and name in options.fill
        if len(seen) < len(found) and not is_filled:
            lacking = next(file for file in found if file not in seen)
            fix = f"leave it out with columns=, or give it a value with fill={{{name!r}: ...}}"
            raise differing(next(iter(seen)), lacking, f"only one has the column {name!r}", fix)
        stated = options.types.get(name) or _type_of_mixed_files(name, seen)
        types[name] = csv_types.decide(name, totals[name], stated, options.decimal, usual)
    return types


def _total(all_seen: list[Evidence]) -> Evidence:
    total, *others = all_seen
    if others:
        total = Evidence(total.counts, total.examples)
    for seen in others:
        total.counts.update(seen.counts)
        total.examples = {**seen.examples, **total.examples}
    return total


def _type_of_mixed_files(name: str, by_file: dict[str, Evidence]) -> str | None:
    """Where some files have only numbers and others have none: "bool" if that fits, or an error."""
    filled = {file: seen for file, seen in by_file.items() if seen.counts["filled"]}
    has_numbers: dict[bool, str] = {}
    for file, seen in filled.items():
        numbers = max(seen.counts["."], seen.counts[","])
        if numbers in (0, seen.counts["filled"]) and not seen.counts["padded"]:
            has_numbers.setdefault(bool(numbers), file)
    if len(has_numbers) < 2:
        return None
    if all(seen.fits("bool") or seen.fits("0 or 1") for seen in filled.values()):
        return "bool"
    how = f"column {name!r} has numbers in one and text in the other"
    raise differing(has_numbers[True], has_numbers[False], how, f"pass types={{{name!r}: str}}")
