"""Infers the type of a delimited file's column from all of its values, and converts them."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.common import checks
from feedline.formats.lazy_arrow import pa, pc
from feedline.formats.table import Faults

_NANS = ("NaN", "nan", "NAN")
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N", *_NANS)
_SPACES = " \t\xa0\u202f"
_GROUPING = "\xa0\u202f'\u2019"
_SIGN = "[-+\u2212]?"
_MOSTLY = 0.5


def _patterns(mark: str, other: str) -> tuple[str, str]:
    """Patterns for integers and for all numbers, with decimal `mark` and thousands `other`."""
    grouped = rf"[1-9]\d{{0,2}}([{other}{_GROUPING}]\d{{3}})+"
    spaced = rf"[1-9]\d{{0,2}}( \d{{3}})+[{mark}]\d+"
    number = rf"((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+|{spaced})([eE][-+]?\d+)?"
    return rf"^{_SIGN}(\d+|{grouped})$", rf"^{_SIGN}({number}|(?i:inf(inity)?))$"


_PATTERNS = {".": _patterns(".", ","), ",": _patterns(",", ".")}


class ColumnType(NamedTuple):
    """A column's Arrow type name and decimal mark."""

    kind: str
    mark: str = "."


class Evidence:
    """Counts how many of a column's values parse as each type. Indexes store the counts."""

    def __init__(self, counts: Mapping[str, int], examples: Mapping[str, Any]) -> None:
        self.counts = collections.Counter(counts)
        self.examples = dict(examples)
        """Each is [value, row], with the file and its delimiter added when files are merged."""

    def add(self, values: Any, first_row: int) -> None:
        self.counts["written"] += _count(pc.not_equal(values, ""))
        values = pc.utf8_trim(values, _SPACES)
        present = pc.invert(pc.is_in(values, pa.array(MISSING)))
        filled, counts = _count(present), self.counts
        counts["filled"] += filled

        def matching(pattern: str) -> Any:
            return pc.match_substring_regex(values, pattern)

        if _count(matching(r"^(0|-?[1-9]\d{0,17})$")) == filled:  # the usual integers
            counts.update(dict.fromkeys([".", ",", "whole .", "whole ,"], filled))
            return
        numeric = {mark: matching(patterns[1]) for mark, patterns in _PATTERNS.items()}
        for mark, fits in numeric.items():
            counts[mark] += _count(fits)
            self._note(f"not {mark}", values, pc.and_not(present, fits), first_row)
        counts["bool"] += _count(matching("^(?i:true|false)$"))
        if any(map(_count, numeric.values())):
            counts["padded"] += _count(matching(r"^0\d"))
            for mark, (whole, _) in _PATTERNS.items():
                counts[f"whole {mark}"] += _count(matching(whole))
                self._note(f"has {mark}", values, pc.match_substring(values, mark), first_row)
            long = values.filter(matching(r"^[-+]?\d{19,}$")).to_pylist()
            counts["huge"] += sum(len(v) > 20 or not -(2**63) <= int(v) < 2**63 for v in long)

    def _note(self, name: str, values: Any, where: Any, first_row: int) -> None:
        if name not in self.examples and (row := pc.index(where, True).as_py()) >= 0:
            self.examples[name] = [values[row].as_py()[:40], first_row + row]

    def fits(self, reading: str) -> bool:
        return 0 < self.counts["filled"] == self.counts[reading]

    def shown(self, name: str) -> str:
        value, row, file, _ = self.examples[name]
        return f"{value!r} in row {row} of {file}"


def _count(mask: Any) -> int:
    return int(pc.sum(mask).as_py() or 0)


def usual_mark(columns: Mapping[str, Evidence]) -> str | None:
    """The decimal mark, if the columns that can be read in only one way agree on it."""
    marks = {
        mark
        for each in columns.values()
        for mark, other in (".,", ",.")
        if each.fits(mark) and not each.fits(other) and not each.fits(f"whole {mark}")
        if mark == "." or each.examples.get("has ,", [""])[-1] == ";"
    }
    return marks.pop() if len(marks) == 1 else None


def decide(
    name: str, seen: Evidence, stated: str | None, mark: str | None, usual: str | None
) -> ColumnType:
    """Chooses a column's type. `stated` and `mark` are the user's; `usual` is from `usual_mark`."""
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
        if not stated and counts[best] >= _MOSTLY * counts["filled"]:
            checks.warn(
                f"Column {name!r} is read as text, though many of its values are numbers: it has "
                f"{seen.shown(f'not {best}')}. Mend that, or choose with {as_text} or float"
            )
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
    return ColumnType(
        stated or ("int64" if seen.fits(f"whole {marks[0]}") else "float64"), marks[0]
    )


def convert(name: str, values: Any, column: ColumnType, faults: Faults) -> Any:
    """Missing values become nulls, and values that don't fit become faults."""
    kind, mark = column
    if kind == "string":
        return values
    values = pc.utf8_trim(values, _SPACES)
    missing = pc.is_in(values, pa.array(MISSING))
    pattern = "^(?i:true|false|0|1)$" if kind == "bool" else _PATTERNS[mark][kind == "float64"]
    fits = pc.match_substring_regex(values, pattern)
    for row in np.flatnonzero(pc.invert(pc.or_(fits, missing)).fill_null(False)).tolist():
        faults.add(row, f"column {name!r} is {values[row].as_py()[:40]!r}, which is no {kind}")
    if kind == "float64":
        fits = pc.or_(fits, pc.is_in(values, pa.array(_NANS)))
    values = pc.if_else(fits, values, pa.scalar(None, values.type))
    if mark == ".":
        try:
            return values.cast(kind)
        except pa.ArrowInvalid:
            pass
    values = pc.replace_substring_regex(values, f"^[+]|[ {_GROUPING}{'.,'.replace(mark, '')}]", "")
    values = pc.replace_substring(pc.replace_substring(values, ",", "."), "\u2212", "-")
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        numbers = [text and int(text[:30]) for text in values.to_pylist()]
        for row in (row for row, n in enumerate(numbers) if n and not -(2**63) <= n < 2**63):
            numbers[row] = None
            faults.add(row, f"column {name!r} has an integer beyond int64")
        return pa.array(numbers, pa.int64())
