"""Chooses the type of a delimited file's column from its evidence, and converts its values."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.common import checks
from feedline.formats.core.lazy_arrow import pa, pc
from feedline.formats.core.table import Faults
from feedline.formats.text.csv_evidence import GROUPING, MISSING, NANS, PATTERNS, SPACES, Evidence

_MOSTLY = 0.5
_JOINED_BYTES = 2**20


class ColumnType(NamedTuple):
    """A column's Arrow type name and decimal mark."""

    kind: str
    mark: str = "."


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


def _warn_of_text(name: str, seen: Evidence, mark: str) -> None:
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


def _warn_of_floats(name: str, seen: Evidence) -> None:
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


def convert(
    texts: Mapping[str, Any], types: Mapping[str, ColumnType], faults: Faults
) -> dict[str, Any]:
    """Converts the columns that are not to stay text.

    Missing values become nulls, and values that don't fit become faults. Short columns of one type
    are converted together, since each call to Arrow compiles its pattern again.
    """
    groups = collections.defaultdict[tuple[ColumnType, int], list[str]](list)
    total = 0
    for name, column in types.items():
        if column.kind != "string":
            total += texts[name].get_total_buffer_size()
            groups[column, total // _JOINED_BYTES].append(name)
    converted: dict[str, Any] = {}
    for (column, _), names in groups.items():
        converted |= _convert_together({name: texts[name] for name in names}, column, faults)
    return converted


def _convert_together(texts: dict[str, Any], column: ColumnType, faults: Faults) -> dict[str, Any]:
    names, rows = list(texts), faults.count

    def add_fault(place: int, problem: str) -> None:
        faults.add(place % rows, f"column {names[place // rows]!r} {problem}")

    joined = pa.chunked_array([chunk for each in texts.values() for chunk in each.chunks], "string")
    values = _convert_values(joined.combine_chunks() if names[1:] else joined, column, add_fault)
    return {name: values.slice(number * rows, rows) for number, name in enumerate(names)}


def _convert_values(values: Any, column: ColumnType, add_fault: Callable[[int, str], None]) -> Any:
    kind, mark = column
    values = pc.utf8_trim(values, SPACES)
    missing = pc.is_in(values, pa.array(MISSING))
    pattern = "^(?i:true|false|0|1)$" if kind == "bool" else PATTERNS[mark][kind == "float64"]
    fits = pc.match_substring_regex(values, pattern)
    if kind == "int64" and pc.any(pc.invert(pc.or_(fits, missing))).as_py():
        values = pc.replace_substring_regex(values, rf"(\d)[{mark}]0*$", r"\1")  # 2.0 is whole.
        fits = pc.match_substring_regex(values, pattern)
    for place in np.flatnonzero(pc.invert(pc.or_(fits, missing)).fill_null(False)).tolist():
        add_fault(place, f"is {values[place].as_py()[:40]!r}, which is no {kind}")
    if kind == "float64":
        fits = pc.or_(fits, pc.is_in(values, pa.array(NANS)))
    values = pc.if_else(fits, values, pa.scalar(None, values.type))
    if mark == ".":
        try:
            return values.cast(kind)
        except pa.ArrowInvalid:
            pass
    values = pc.replace_substring_regex(values, f"^[+]|[ {GROUPING}{'.,'.replace(mark, '')}]", "")
    values = pc.replace_substring(pc.replace_substring(values, ",", "."), "\u2212", "-")
    try:
        return values.cast(kind)
    except pa.ArrowInvalid:
        numbers = [text and int(text[:30]) for text in values.to_pylist()]
        for place in (at for at, n in enumerate(numbers) if n and not -(2**63) <= n < 2**63):
            numbers[place] = None
            add_fault(place, "has an integer beyond int64")
        return pa.array(numbers, pa.int64())
