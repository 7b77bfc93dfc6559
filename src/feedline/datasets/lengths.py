"""The length of each row, for a `Budget`: given, or measured from a field."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, Slices
from feedline.batch.field import Rule
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.datasets.appended import Grown
from feedline.datasets.documents import column_of, lengths_of
from feedline.datasets.mixed import Mix
from feedline.datasets.node import Transform
from feedline.datasets.scan import scan
from feedline.datasets.source import Mapped, Source
from feedline.plan.budget import Budget
from feedline.plan.randomness import derive, digest
from feedline.plan.task import Rows

_Step = Transform | tuple[Mix, int]
"""A map, or being that source of a mix."""
_Lookup = Callable[[Rows], tuple[Array, Ids]]
"""Gives the lengths of rows, and numbers that are equal where a source's row is repeated."""


class Measure:
    """Turns a field's values into the lengths that count against a budget."""

    def __init__(self, budget: Budget, rule: Rule | None) -> None:
        """`rule` is the collation's, unless the user collates with a function."""
        self.field, self.bounds, self._rules = budget._field, budget._bounds, list[Rule]()
        if not budget._counts_padding:
            return
        if rule is None:
            raise ValueError(
                "count_padding=True cannot tell what a collate function adds. Use fl.Collate, "
                "or give lengths that include the padding"
            )
        rules = _all_rules(rule if self.field is None else rule.child(self.field))
        self._rules = [each for each in rules if each.pad_to or each.pad_multiple]

    def of_column(self, column: Slices | list[Any], name_row: Callable[[int], str]) -> Array:
        if isinstance(column, Slices) and column.lengths is None and column.arrays[0].ndim == 1:
            column = column.values()
        found = list(map(_number, column)) if isinstance(column, list) else []
        if not any(isinstance(each, float) for each in found):
            return lengths_of(column, name_row)
        lengths = np.array(found, np.float64)
        for row in np.flatnonzero(~(lengths >= 0))[:1].tolist():
            assert isinstance(column, list)
            raise ValueError(
                f"{name_row(row)} has length {checks.brief(column[row])}; use a number from 0 up"
            )
        return lengths

    def counted(self, lengths: Array, name_row: Callable[[int], str]) -> Array:
        """With the padding, if that counts. A row that no batch can hold is an error."""
        if self._rules and len(lengths):
            if lengths.dtype.kind == "f":
                raise ValueError(
                    f"count_padding=True needs lengths in the collation's unit, not {lengths[0]}. "
                    "Give them as whole numbers, such as of audio samples"
                )
            distinct, which = np.unique(lengths, return_inverse=True)
            widths = [max(rule.width(n) for rule in self._rules) for n in distinct.tolist()]
            lengths = np.array(widths, np.int64)[which]
        if len(lengths) and lengths[longest := int(lengths.argmax())] > self.bounds.limit:
            raise self.bounds.too_long(name_row(longest), lengths[longest])
        return lengths


def _number(value: Any) -> float | None:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    return value if isinstance(value, int | float) else None


def _all_rules(rule: Rule) -> Iterator[Rule]:
    yield rule
    for key in rule.named_keys:
        yield from _all_rules(rule.child(key))


class Lengths:
    """Finds the lengths of a dataset's rows. It scans each dataset only once."""

    def __init__(self, budget: Budget, rule: Rule | None) -> None:
        self._given, self.measure = budget._lengths, Measure(budget, rule)
        self._scanned: dict[tuple[Any, ...], Array] = {}

    def forget(self) -> None:
        self._scanned.clear()

    def of_ids(self, source: Source) -> tuple[Array, tuple[Array, int] | None]:
        """Of a dataset that is no mix. If it has grown, also the earlier ones, and until when."""
        return self._tables(source, self._given, (), ())

    def of_rows(self, source: Source) -> tuple[_Lookup, str]:
        """A lookup for any rows, and a checksum of all the lengths that it may give."""
        tables: list[Array] = []
        lookup = self._lookup(source, self._given, (), (), tables)
        return lookup, f"{derive(0, ' '.join(map(digest, tables))):016x}"

    def _lookup(
        self,
        source: Source,
        given: Any,
        later: Sequence[_Step],
        path: tuple[str, ...],
        tables: list[Array],
    ) -> _Lookup:
        """`later` is what becomes of the source's rows before the field is measured."""
        if not source.traits.moves_rows:
            table, earlier = self._tables(source, given, later, path)
            tables.append(table)
            return lambda rows: (_looked_up(table, earlier, rows), rows.ids)
        if isinstance(source, Mapped):
            return self._lookup(source.inputs[0], given, (source.transform, *later), path, tables)
        if not isinstance(source, Mix):
            raise ValueError(
                "only maps may lie between a mix and a Budget. Select, concatenate or zip the "
                "datasets first, and mix them last"
            )
        mix, each = source, []
        for number, (name, part) in enumerate(zip(mix.names, mix.inputs)):
            own = None if given is None else _entry(given, name, mix.names)
            each.append(self._lookup(part, own, ((mix, number), *later), (*path, name), tables))

        def lookup(rows: Rows) -> tuple[Array, Ids]:
            found = [(n, places, *each[n](asked)) for n, places, asked in mix.shares(rows)]
            lengths = np.empty(
                len(rows.ids), np.result_type(*{own.dtype for _, _, own, _ in found})
            )
            records = np.empty_like(rows.ids)
            for number, places, own, ids in found:
                lengths[places], records[places] = own, ids * len(each) + number
            return lengths, records

        return lookup

    def _tables(
        self, source: Source, given: Any, later: Sequence[_Step], path: tuple[str, ...]
    ) -> tuple[Array, tuple[Array, int] | None]:
        if not isinstance(source, Grown):
            return self._table(source, given, later, path), None
        earlier, now = source.inputs
        table = self._table(now, given, later, path)
        if source.is_leading:
            return table, (table[: len(earlier)], source.until)
        if given is not None:
            raise ValueError(
                "the appended files have moved the earlier rows, so given lengths do not fit the "
                "epoch that is under way. Give the Budget the name of a field"
            )
        return table, (self._table(earlier, None, later, path), source.until)

    def _table(
        self, source: Source, given: Any, later: Sequence[_Step], path: tuple[str, ...]
    ) -> Array:
        names, key = "".join(f" of {name!r}" for name in reversed(path)), (source, *path)
        if isinstance(given, Mapping):
            raise TypeError(
                f"lengths by name are for a mix. Give the rows{names} one array, "
                f"not {checks.brief(given)}"
            )
        if given is None and key not in self._scanned:
            self._scanned[key] = self._scan(functools.reduce(_passed_through, later, source))
        lengths = self._scanned[key] if given is None else given
        if len(lengths) != len(source):
            raise ValueError(
                f"there are {len(lengths)} lengths for {len(source)} rows{names}; give one each"
            )
        return self.measure.counted(lengths, lambda row: f"sample {row}{names}")

    def _scan(self, source: Source) -> Array:
        def measure(rows: Rows, columns: Columns) -> Array:
            name_row = functools.partial(source.name_row, rows)
            return self.measure.of_column(column_of(columns, self.measure.field), name_row)

        found = scan(source, "Budget", measure, is_located=True)
        return np.concatenate([np.empty(0, np.int64), *found])


def _looked_up(table: Array, earlier: tuple[Array, int] | None, rows: Rows) -> Array:
    if earlier is None:
        return table[rows.ids]
    before, until = earlier
    # Each table is asked for all rows, though some may lie past its end.
    both = (each.take(rows.ids, mode="clip") for each in (before, table))
    return np.where(rows.epochs <= until, *both)


def _passed_through(source: Source, step: _Step) -> Source:
    if isinstance(step, Transform):
        return source.transformed(step)
    return step[0].labelled(source, step[1])


def _entry(given: Any, name: str, names: list[str]) -> Any:
    if not isinstance(given, Mapping):
        raise ValueError(
            "one array of lengths cannot follow mix, whose rows change places in every epoch. "
            f"Give a dict with the lengths of each of {names}, or name a field"
        )
    if name not in given:
        raise ValueError(f"{name!r} has no lengths: they are given for {list(given)}")
    return given[name]
