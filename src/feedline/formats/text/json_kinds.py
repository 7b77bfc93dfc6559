"""The type of a JSON column, inferred from its values. Indexes store these "kinds".

A kind is None (only nulls), "bool", "int", "wide" (an integer that no float holds), "float",
"string", a dict of kinds, ["list", kind], or ["odd", why] for values that fit no single type.
"""

import contextlib
import functools
from typing import Any

import numpy as np

from feedline.common.tensors import Ids
from feedline.formats.core.lazy_arrow import pa, pc
from feedline.formats.text.json_records import any_too_deep, parse, parse_all
from feedline.io import limits

_EXACT = 2**53
_ARROW = {"bool": "bool", "int": "int64", "wide": "int64", "float": "float64", "string": "string"}
_PLAIN = {bool: "bool", float: "float", str: "string", type(None): None}
_ODD = ["odd", "fits no single type"]
_MOST_CELLS = 2**24
"""Arrow stores a cell for every key in every line, whether the line has that key or not."""


class _NeedsValues(Exception):
    """Arrow cannot be trusted to tell the kind of these lines, so Python must parse them."""


class Kinds:
    """The kinds of all columns, over the records seen so far."""

    def __init__(self, where: object) -> None:
        self.by_column: dict[str, Any] = {}
        self.uneven: set[str] = set()
        """The columns within which objects do not all have the same keys."""
        self.first_problem: tuple[int, str] | None = None
        """The first record that did not parse, and why. It fails again when it is read."""
        self._where, self._seen, self._widest = where, 0, 0

    def add(self, name: str, kind: Any) -> None:
        self.by_column[name] = self._merged(name, self.by_column.get(name), kind)

    def visit(self, run: bytes, starts: Ids, ends: Ids, numbers: Ids) -> None:
        """Python infers kinds. Arrow checks ever more lines at once against those known."""
        while len(starts):
            count = min(max(3 * self._seen, 4), len(starts))
            if not self._add_by_arrow(run, starts[:count], ends[:count]):
                self._add_by_python(run, starts[:count], ends[:count], numbers[:count])
            starts, ends, numbers = starts[count:], ends[count:], numbers[count:]
            self._seen += count

    def _add_by_python(self, run: bytes, starts: Ids, ends: Ids, numbers: Ids) -> None:
        for start, end, number in zip(starts.tolist(), ends.tolist(), numbers.tolist()):
            try:
                record = parse(run[start:end])
            except ValueError as error:
                self.first_problem = self.first_problem or (number, str(error))
                continue
            self._widest = max(self._widest, len(record))
            limits.require_few_columns(len(record), self._where)
            for name, value in record.items():
                if self.by_column.get(name) is not _ODD:
                    self.add(name, self._of_value(name, value))
            if len(self.by_column) > self._widest + limits.MOST_KEYS:
                raise ValueError(
                    f"{self._where} has more than the limit of {limits.MOST_KEYS} different keys "
                    "beyond those of its widest record. Move the keys that vary into one object"
                )

    def _add_by_arrow(self, run: bytes, starts: Ids, ends: Ids) -> bool:
        known = self.by_column
        if not known or is_odd(known) or _leaves(known) * len(starts) > _MOST_CELLS:
            return False
        with contextlib.suppress(_NeedsValues, UnicodeError):
            if not any_too_deep(run, starts, ends):
                data, schema = np.frombuffer(run, np.uint8), pa.schema(arrow_type(known))
                if (table := parse_all(data, starts, ends, schema, "error")) is not None:
                    for name, column in zip(list(known), table.columns):
                        self.add(name, self._of_array(name, column.combine_chunks()))
                    return True
        return False

    def _merged(self, name: str, one: Any, other: Any) -> Any:
        """The kind that fits both. It may be `one`, changed."""
        if one is None or other is None or one == other:
            return other if one is None else one
        if isinstance(one, dict) and isinstance(other, dict):
            if one.keys() != other.keys():
                self.uneven.add(name)
            for key, inner in other.items():
                one[key] = self._merged(name, one.get(key), inner)
                if one[key] is _ODD:
                    return _ODD
            return _ODD if len(one) > limits.MOST_KEYS else one
        if isinstance(one, list) and isinstance(other, list) and one[0] == other[0] == "list":
            inner = self._merged(name, one[1], other[1])
            return _ODD if inner is _ODD else ["list", inner]
        for first, second in (one, other), (other, one):
            if first == "int" and second in ("wide", "float"):
                return second
        return _ODD

    def _of_value(self, name: str, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._of_value(name, inner) for key, inner in value.items()}
        if type(value) is list:
            present = set(map(type, value))
            if present == {int}:
                value = [min(value), max(value)]
            elif len(present) == 1 and present <= _PLAIN.keys():
                value = value[:1]
            kinds = (self._of_value(name, item) for item in value)
            return ["list", functools.reduce(functools.partial(self._merged, name), kinds, None)]
        if type(value) is not int:
            return _PLAIN[type(value)]
        if not -(2**63) <= value < 2**63:
            return _ODD
        return "int" if abs(value) <= _EXACT else "wide"

    def _of_array(self, name: str, array: Any) -> Any:
        kind = array.type
        if pa.types.is_struct(kind):
            members = array.flatten()
            if name not in self.uneven and any(m.null_count > array.null_count for m in members):
                raise _NeedsValues  # Arrow does not tell a missing key from a null.
            return {field.name: self._of_array(name, each) for field, each in zip(kind, members)}
        if pa.types.is_list(kind):
            return ["list", self._of_array(name, array.flatten())]
        if pa.types.is_integer(kind) or pa.types.is_floating(kind):
            if any(abs(value or 0) >= _EXACT for value in pc.min_max(array).as_py().values()):
                if pa.types.is_floating(kind):
                    raise _NeedsValues  # Arrow reads a huge integer as a float.
                return "wide"
            return "int" if pa.types.is_integer(kind) else "float"
        return {pa.null(): None, pa.bool_(): "bool"}.get(kind, "string")


def is_odd(kind: Any) -> bool:
    if isinstance(kind, dict):
        return any(map(is_odd, kind.values()))
    return isinstance(kind, list) and (kind[0] == "odd" or is_odd(kind[1]))


def holds_objects(kind: Any) -> bool:
    return isinstance(kind, dict) or (isinstance(kind, list) and holds_objects(kind[1]))


def _leaves(kind: Any) -> int:
    if isinstance(kind, dict):
        return sum(map(_leaves, kind.values()))
    return _leaves(kind[1]) if isinstance(kind, list) else 1


def arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pa.struct({key: arrow_type(inner) for key, inner in kind.items()})
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[1]))
    return pa.null() if kind is None else pa.type_for_alias(_ARROW[kind])
