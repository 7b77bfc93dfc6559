"""Chooses one type for each column of a set of delimited files, from their evidence."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from feedline.common import checks
from feedline.formats.core.options import Options
from feedline.formats.core.reader import differing
from feedline.formats.text.csv_scan import dialect_of
from feedline.io.file import File
from feedline.io.index import Index

_MOSTLY = 0.5


class ColumnType(NamedTuple):
    """A column's Arrow type name and decimal mark."""

    kind: str
    mark: str = "."


class _Evidence:
    """How many of one column's values parse as each type, with examples for messages."""

    def __init__(self, counts: Mapping[str, int], examples: Mapping[str, Any]) -> None:
        self.counts = collections.Counter(counts)
        self.examples = dict(examples)
        """Each is [value, row, file, the file's delimiter]."""

    def fits(self, reading: str) -> bool:
        return 0 < self.counts["filled"] == self.counts[reading]

    def shown(self, name: str) -> str:
        value, row, file, _ = self.examples[name]
        return f"{value!r} in row {row} of {file}"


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
) -> dict[str, ColumnType]:
    """The type of each of the `chosen` columns."""
    found = {str(file): index for file, index in zip(files, indexes) if dialect_of(index).names}
    by_file = collections.defaultdict[str, dict[str, _Evidence]](dict)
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
            by_file[name][file] = _Evidence(counts, examples)
    totals = {name: _total(seen.values()) for name, seen in by_file.items()}
    usual, types = _usual_mark(totals), {}
    for name in chosen:
        seen = by_file[name]
        # One fill for all columns would hide a file that has nothing to do with the others.
        if len(seen) < len(found) and name not in options.named_fills:
            lacking = next(file for file in found if file not in seen)
            fix = f"leave it out with columns=, or give it a value with fill={{{name!r}: ...}}"
            raise differing(next(iter(seen)), lacking, f"only one has the column {name!r}", fix)
        stated = options.types.get(name) or _type_of_mixed_files(name, seen)
        types[name] = _decide(name, totals[name], stated, options.decimal, usual)
    return types


def _total(all_seen: Iterable[_Evidence]) -> _Evidence:
    total = _Evidence({}, {})
    for seen in all_seen:
        total.counts.update(seen.counts)
        total.examples = {**seen.examples, **total.examples}
    return total


def _type_of_mixed_files(name: str, by_file: dict[str, _Evidence]) -> str | None:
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


def _usual_mark(columns: Mapping[str, _Evidence]) -> str | None:
    """The decimal mark, if the columns that can be read in only one way agree on it."""
    marks = {
        mark
        for each in columns.values()
        for mark, other in (".,", ",.")
        if each.fits(mark) and not each.fits(other) and not each.fits(f"whole {mark}")
        if mark == "." or each.examples.get("has ,", [""])[-1] == ";"
    }
    return marks.pop() if len(marks) == 1 else None


def _decide(
    name: str, seen: _Evidence, stated: str | None, mark: str | None, usual: str | None
) -> ColumnType:
    """Chooses a column's type. `stated` and `mark` are the user's; `usual` is the files' mark."""
    counts, as_text = seen.counts, f"types={{{name!r}: str}}"
    if stated in ("string", "bool") or (not stated and seen.fits("bool")):
        return ColumnType(stated or "bool")
    if not (stated or counts["filled"]):
        return ColumnType("float64" if counts["written"] else "string")
    if not stated and (counts["padded"] or counts["huge"]):
        return ColumnType("string")
    marks = [each for each in mark or ".," if seen.fits(each)]
    if not marks:
        best = mark or max(usual or ".", ".", ",", key=counts.__getitem__)
        if not stated:
            _warn_of_text(name, seen, best)
        return ColumnType(stated or "string", best)
    has = [each for each in ",." if f"has {each}" in seen.examples]
    if not mark and has:
        delimiter = seen.examples[f"has {has[0]}"][-1]
        if len(marks) == 2:  # In 1,234 the comma may be a decimal mark or group thousands.
            plain = "." if has == ["."] and delimiter != ";" else None
            marks = list(usual or plain or "")
        elif marks == [","] and has == ["."] and usual != ",":
            return ColumnType(stated or "string")  # such as 192.168.100.200
        elif marks == [","] and delimiter != ";":  # 3,10 may be a list of labels.
            marks = []
        if not marks:
            raise ValueError(
                f"column {name!r} has {seen.shown(f'has {has[0]}')}, which can be read in more "
                f"than one way. Give decimal=',' or decimal='.', or keep it with {as_text}"
            )
    if stated or seen.fits(f"whole {marks[0]}"):
        return ColumnType(stated or "int64", marks[0])
    _warn_of_floats(name, seen)
    return ColumnType("float64", marks[0])


def _warn_of_text(name: str, seen: _Evidence, mark: str) -> None:
    """Warns if a column that stays text holds mostly numbers or amounts."""
    counts, as_text = seen.counts, f"types={{{name!r}: str}}"
    if counts[mark] >= _MOSTLY * counts["filled"]:
        checks.warn(
            f"Column {name!r} is read as text, though many of its values are numbers: it has "
            f"{seen.shown(f'not {mark}')}. Mend that, or choose with {as_text} or float"
        )
    elif counts[mark] + counts["amount"] >= _MOSTLY * counts["filled"]:
        checks.warn(
            f"Column {name!r} is read as text, as its numbers have units: it has "
            f"{seen.shown('amount')}. Pass {as_text}, and convert them in a map"
        )


def _warn_of_floats(name: str, seen: _Evidence) -> None:
    """Warns if float64 alters values that may be ids."""
    doubts = {
        "rounded": ("rounds the integer", "int or float"),
        "exponent": ("may lose an id such as", "float"),
    }
    for example, (effect, others) in doubts.items():
        if example in seen.examples:
            checks.warn(
                f"Column {name!r} is read as float64, which {effect} {seen.shown(example)}. "
                f"Choose with types={{{name!r}: str}} or {others}"
            )
            return
