"""Counts which types the values of a delimited file's columns can have.

Each call to Arrow compiles its pattern again, so all the columns of a part go through one call.
"""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.common.tensors import Array, Ids
from feedline.formats.core.lazy_arrow import pa, pc

NANS = ("NaN", "nan", "NAN")
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", r"\N", *NANS)
SPACES = " \t\xa0\u202f"
GROUPING = "\xa0\u202f'\u2019"
_SIGN = "[-+\u2212]?"
_UNIT = r"([A-Z]{0,2}\p{Sc}|%|USD|EUR|GBP|CHF)"
_DIGITS = rf"{_SIGN}[.,]?\d[\d.,{GROUPING} ]*"
_AMOUNT = rf"^\(?({_SIGN}{_UNIT}[{SPACES}]?{_DIGITS}|{_DIGITS}{_UNIT})\)?$"
_EXACT_FLOAT_DIGITS = 15


def _patterns(mark: str, other: str) -> tuple[str, str]:
    """Patterns for integers and for all numbers, with decimal `mark` and thousands `other`."""
    grouped = rf"[1-9]\d{{0,2}}([{other}{GROUPING}]\d{{3}})+"
    spaced = rf"[1-9]\d{{0,2}}( \d{{3}})+[{mark}]\d+"
    number = rf"((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+|{spaced})([eE][-+]?\d+)?"
    return rf"^{_SIGN}(\d+|{grouped})$", rf"^{_SIGN}({number}|(?i:inf(inity)?))$"


PATTERNS = {".": _patterns(".", ","), ",": _patterns(",", ".")}


class Evidence:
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


class EvidenceCounter:
    """Gathers the evidence for all the columns of one file, a part at a time."""

    def __init__(self, width: int) -> None:
        self.rows = 0
        self._counts = collections.defaultdict[str, Array](lambda: np.zeros(width, np.int64))
        self._examples: list[dict[str, Any]] = [{} for _ in range(width)]
        self._has_example = collections.defaultdict[str, Array](lambda: np.zeros(width, bool))

    def stored(self) -> list[Any]:
        """[counts, examples] for each column, as indexes store them. An example is [value, row]."""
        counts = {name: each.tolist() for name, each in self._counts.items()}
        return [
            [{name: each[number] for name, each in counts.items() if each[number]}, examples]
            for number, examples in enumerate(self._examples)
        ]

    def add(self, table: Any) -> None:
        if not table.num_rows:
            return
        values = pa.concat_arrays([chunk for column in table.columns for chunk in column.chunks])
        cells = _Cells(values, np.arange(table.num_columns), table.num_rows)
        self._count("written", cells, cells.lengths() > 0)
        cells.values = pc.utf8_trim(values, SPACES)
        present = ~cells.grid(pc.is_in(cells.values, pa.array(MISSING)))
        self._count("filled", cells, present)
        lengths = cells.lengths()
        if lengths.max() > _EXACT_FLOAT_DIGITS:
            large = cells.matching(r"^[-+]?(9\d{15}|[1-9]\d{16,18})([.,]0*)?$")
            self._note("rounded", cells, large, _is_rounded)
        integers = cells.matching(r"^(0|-?[1-9]\d{0,17})$")
        is_plain = (integers == present).all(axis=1)
        for name in ".", ",", "whole .", "whole ,":
            self._counts[name] += is_plain * present.sum(axis=1)
        if (is_plain & (lengths == 1).any(axis=1)).any():
            self._count("0 or 1", cells, cells.matching("^[01]$"))
        if not is_plain.all():
            self._add_other_values(cells.of_columns(~is_plain), present[~is_plain])
        self.rows += table.num_rows

    def _add_other_values(self, cells: "_Cells", present: Array) -> None:
        """Counts in the columns that hold more than plain integers."""
        numeric = {mark: cells.matching(patterns[1]) for mark, patterns in PATTERNS.items()}
        for mark, fits in numeric.items():
            self._count(mark, cells, fits)
            self._note(f"not {mark}", cells, present & ~fits)
        has_numbers = (numeric["."] | numeric[","]).any(axis=1)
        if (has_text := (present & ~numeric["."]).any(axis=1)).any():
            text = cells.of_columns(has_text)
            self._count("bool", text, text.matching("^(?i:true|false)$"))
            self._count("amount", text, amounts := text.matching(_AMOUNT))
            self._note("amount", text, amounts)
        if not has_numbers.any():
            return
        cells = cells.of_columns(has_numbers)
        self._count("padded", cells, cells.matching(r"^0\d"))
        for mark, (whole, _) in PATTERNS.items():
            self._count(f"whole {mark}", cells, cells.matching(whole))
            self._note(f"has {mark}", cells, cells.grid(pc.match_substring(cells.values, mark)))
        huge = cells.matching(r"^[-+]?\d{19,}$")
        long = cells.values.filter(huge.ravel()).to_pylist()
        huge[huge.nonzero()] = [len(v) > 20 or not -(2**63) <= int(v) < 2**63 for v in long]
        self._count("huge", cells, huge)
        exponents = cells.matching(r"^(\d+[eE]\d+|[-+]?[\d.,]+[eE]\+?\d{3,})$")
        self._note("exponent", cells, exponents, _is_doubtful_exponent)

    def _count(self, name: str, cells: "_Cells", where: Array) -> None:
        self._counts[name][cells.columns] += where.sum(axis=1)

    def _note(
        self, name: str, cells: "_Cells", where: Array, check: Callable[[str], bool] = bool
    ) -> None:
        """Keeps each column's first value that is in `where` and passes `check`."""
        has_example = self._has_example[name]
        for place in np.flatnonzero(where.any(axis=1) & ~has_example[cells.columns]).tolist():
            for row in map(int, np.flatnonzero(where[place])):
                if check(value := cells.values[place * cells.rows + row].as_py()):
                    self._examples[cells.columns[place]][name] = [value[:40], self.rows + row]
                    has_example[cells.columns[place]] = True
                    break


class _Cells:
    """The values of some columns, end to end. Masks have the shape (columns, rows)."""

    def __init__(self, values: Any, columns: Ids, rows: int) -> None:
        self.values, self.columns, self.rows = values, columns, rows

    def grid(self, result: Any) -> Array:
        return np.reshape(result.to_numpy(zero_copy_only=False), (-1, self.rows))

    def lengths(self) -> Array:
        return self.grid(pc.binary_length(self.values))

    def matching(self, pattern: str) -> Array:
        return self.grid(pc.match_substring_regex(self.values, pattern))

    def of_columns(self, chosen: Any) -> "_Cells":
        values = self.values if chosen.all() else self.values.filter(chosen.repeat(self.rows))
        return _Cells(values, self.columns[chosen], self.rows)


def _is_rounded(text: str) -> bool:
    """Whether float64 cannot hold this integer."""
    number = int(text.replace(",", ".").partition(".")[0])
    return int(float(number)) != number


def _is_doubtful_exponent(text: str) -> bool:
    """Whether the number overflows float64, or is likelier a hexadecimal id such as 123456e7."""
    if len(text) >= 6 and text.isalnum():
        return True
    try:
        return math.isinf(float(text.replace(",", ".")))
    except ValueError:
        return False
