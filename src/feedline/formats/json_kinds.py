"""The type of a JSON column, inferred from its values. Indexes store these "kinds".

A kind is None (only nulls), "bool", "int", "wide" (an integer that no float holds), "float",
"string", a dict of kinds, ["list", kind], or ["odd", why] for values that fit no single type.
"""

import functools
from typing import Any

import numpy as np

from feedline.formats.lazy_arrow import pa, pc
from feedline.io import limits

_EXACT = 2**53
_ARROW = {"bool": "bool", "int": "int64", "wide": "int64", "float": "float64", "string": "string"}
_WORDS = {"bool": "true or false", "wide": "an integer too large for a float", "string": "text"}
_PLAIN = {bool: "bool", float: "float", str: "string", type(None): None}


class NeedsValues(Exception):
    """Arrow cannot be trusted to infer the kind of these lines, so Python must parse them."""


def merged(one: Any, other: Any, where: str) -> Any:
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, dict) and isinstance(other, dict):
        if len(one.keys() | other.keys()) > limits.MOST_KEYS:
            return ["odd", f"has more than the limit of {limits.MOST_KEYS} different keys"]
        return {key: merged(one.get(key), other.get(key), where) for key in {**one, **other}}
    if isinstance(one, list) and isinstance(other, list) and one[0] == other[0] == "list":
        return ["list", merged(one[1], other[1], where)]
    for first, second in (one, other), (other, one):
        if isinstance(first, list) and first[0] == "odd":
            return first
        if first == "int" and second in ("wide", "float"):
            return second
    return ["odd", f"is {_in_words(other)} {where}, but {_in_words(one)} before"]


def _in_words(kind: Any) -> str:
    if isinstance(kind, str):
        return _WORDS.get(kind, "a number")
    return "an object" if isinstance(kind, dict) else "a list"


def oddity(kind: Any) -> str | None:
    if isinstance(kind, dict):
        found = ((key, oddity(inner)) for key, inner in kind.items())
        return next((f"has a field {key!r} that {why}" for key, why in found if why), None)
    if isinstance(kind, list):
        return str(kind[1]) if kind[0] == "odd" else oddity(kind[1])
    return None


def of_value(value: Any, where: str) -> Any:
    if type(value) is dict:
        return {key: of_value(inner, where) for key, inner in value.items()}
    if type(value) is list:
        present = set(map(type, value))
        if present == {int}:
            value = [min(value), max(value)]
        elif len(present) == 1 and present <= _PLAIN.keys():
            value = value[:1]
        kinds = (of_value(item, where) for item in value)
        return ["list", functools.reduce(lambda a, b: merged(a, b, where), kinds, None)]
    if type(value) is not int:
        return _PLAIN[type(value)]
    if not -(2**63) <= value < 2**63:
        return ["odd", f"is an integer beyond int64 {where}"]
    return "int" if abs(value) <= _EXACT else "wide"


def of_array(array: Any) -> Any:
    kind = array.type
    if pa.types.is_struct(kind):
        return {field.name: of_array(child) for field, child in zip(kind, array.flatten())}
    if pa.types.is_list(kind):
        return ["list", of_array(array.flatten())]
    if kind in (pa.int64(), pa.float64()):
        extremes = np.array([value or 0 for value in pc.min_max(array).as_py().values()], object)
        if (abs(extremes) >= _EXACT).any():
            if kind == pa.float64():
                raise NeedsValues  # Arrow reads a huge integer as a float.
            return "wide"
        return "int" if kind == pa.int64() else "float"
    # Text that Arrow takes for dates stays text.
    return {pa.null(): None, pa.bool_(): "bool"}.get(kind, "string")


def arrow_type(kind: Any) -> Any:
    if isinstance(kind, dict):
        return pa.struct({key: arrow_type(inner) for key, inner in kind.items()})
    if isinstance(kind, list):
        return pa.list_(arrow_type(kind[1]))
    return pa.null() if kind is None else pa.type_for_alias(_ARROW[kind])
