"""The types of a file's JSON columns, as the kinds of `parsed.py`. Indexes store them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from feedline.io import limits

_ODD = ["odd", "fits no single type"]


class Kinds(NamedTuple):
    """The kind of each column, over some records."""

    by_column: Mapping[str, Any] = {}
    uneven: frozenset[str] = frozenset()
    """The columns within which objects do not all have the same keys."""

    def merged(self, by_column: Mapping[str, Any], uneven: Iterable[str]) -> "Kinds":
        """The kinds that fit these records and some more."""
        kinds, all_uneven = dict(self.by_column), {*self.uneven, *uneven}
        for name, kind in by_column.items():
            if name not in kinds or kinds[name] != kind:
                kinds[name] = _merged(kinds.get(name), kind, name, all_uneven)
        for name in all_uneven:
            if _has_too_many_keys(kinds[name]):
                kinds[name] = _ODD
        return Kinds(kinds, frozenset(all_uneven))

    def require_few_keys(self, widest: int, where: object) -> None:
        """`widest` is the most keys that one record has."""
        limits.require_few_columns(widest, where)
        if len(self.by_column) > widest + limits.MOST_KEYS:
            raise ValueError(
                f"{where} has more than the limit of {limits.MOST_KEYS} different keys "
                "beyond those of its widest record. Move the keys that vary into one object"
            )


def _merged(one: Any, other: Any, name: str, uneven: set[str]) -> Any:
    """The kind that fits both. Adds the column's `name` to `uneven` if their keys differ."""
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, dict) and isinstance(other, dict):
        if one.keys() != other.keys():
            uneven.add(name)
        return {key: _merged(one.get(key), other.get(key), name, uneven) for key in one | other}
    if isinstance(one, list) and isinstance(other, list) and one[0] == other[0] == "list":
        return ["list", _merged(one[1], other[1], name, uneven)]
    for first, second in (one, other), (other, one):
        if first == "int" and second in ("wide", "float"):
            return second
    return _ODD


def _within(kind: Any) -> Iterable[Any]:
    """The kind, and all those nested in it."""
    yield kind
    inner = kind.values() if isinstance(kind, dict) else kind[1:] if isinstance(kind, list) else ()
    for each in inner:
        yield from _within(each)


def _has_too_many_keys(kind: Any) -> bool:
    return any(isinstance(each, dict) and len(each) > limits.MOST_KEYS for each in _within(kind))


def size_of(kind: Any) -> int:
    """The number of kinds that it is made of."""
    return sum(1 for _ in _within(kind))


def is_odd(kind: Any) -> bool:
    return _ODD[0] in (each[0] for each in _within(kind) if isinstance(each, list))


def holds_objects(kind: Any) -> bool:
    return any(isinstance(each, dict) for each in _within(kind))
