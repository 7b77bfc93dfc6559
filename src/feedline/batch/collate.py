"""Walks the samples' structure and collates each field by its rule."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, Unpack

import numpy as np

from feedline import _native
from feedline.batch.columns import (
    Columns,
    DeferredColumn,
    Record,
    Slices,
    Typed,
    samples_of,
)
from feedline.batch.field import Field, Options, Rule, root_rule
from feedline.batch.incremental_stack import WHOLE_SAMPLE, drain
from feedline.batch.leaves import Siblings, collate_each, collate_values
from feedline.batch.slices import collate_slices, gather_dense
from feedline.batch.structure import Layout, layout_of, with_fields
from feedline.batch.transpose import transpose
from feedline.common import checks
from feedline.common.tensors import Alloc, Array, heap

# With fewer, finding the fields that can share a native call costs more than it saves.
_MANY_FIELDS = 4


class Collate:
    """A function from a list of samples to a batch. Pass it to a loader as `collate=`.

    fields: a `Field` for each path that needs options of its own. They apply to that field and to
        all below it. A path is a key, a tuple index, an attribute, or a tuple of those.
    options: any options of `Field`. They are the defaults for all fields.
    """

    def __init__(
        self, *, fields: Mapping[Any, Field] | None = None, **options: Unpack[Options]
    ) -> None:
        self._rule = root_rule(options, fields)

    def __call__(self, samples: Iterable[Any]) -> Any:
        if type(samples) is not list and (
            isinstance(samples, str | bytes | Mapping) or not isinstance(samples, Iterable)
        ):
            raise TypeError(f"collate takes a list of samples, not {checks.brief(samples)}")
        listed = list(samples)
        if not listed:
            raise ValueError("cannot collate an empty list of samples")
        return self._one_batch(listed, len(listed), heap)

    def _one_batch(self, columns: Columns, count: int, alloc: Alloc) -> Any:
        return self._batches(columns, (0, count), alloc)[0]

    def _batches(self, columns: Columns, cuts: Sequence[int], alloc: Alloc) -> list[Any]:
        return collate_columns(columns, cuts, self._rule, alloc)


def collate_columns(columns: Columns, cuts: Sequence[int], rule: Rule, alloc: Alloc) -> list[Any]:
    """One batch for each pair of cuts. Columns that are not packed make one batch at a time."""
    batches, siblings = _field(columns, cuts, rule, alloc)
    if any(siblings):
        return [(batch, *extra.values()) for batch, extra in zip(batches, siblings)]
    return batches


def _field(
    column: Columns, cuts: Sequence[int], rule: Rule, alloc: Alloc
) -> tuple[list[Any], list[Siblings]]:
    if isinstance(column, DeferredColumn):
        if rule.only_stacks:
            values = column.draw(alloc)
            return [values[a:b] for a, b in pairwise(cuts)], []
        column = column.slices()
    if isinstance(column, Slices):
        _require_leaf(rule)
        return collate_slices(column, cuts, rule, alloc)

    if isinstance(column, Typed) and not rule.own and not rule.named_keys:
        if column.dtype is None:
            return [list(column)], []
        batch, siblings = collate_values(column, rule, alloc)
        is_untyped = isinstance(batch, np.ndarray) and not batch.size and rule.dtype is None
        return [batch.astype(column.dtype) if is_untyped else batch], [siblings]

    stays_whole = rule.stack is False and bool(rule.path) and not rule.named_keys
    if isinstance(column, Record):
        if not stays_whole:
            return _record(column, cuts, rule, alloc, {}), []
        samples = list(samples_of(column))
        return collate_each(samples, cuts, rule, alloc)

    stacked: dict[Any, Array] = {}
    are_samples = not (rule.path and isinstance(column, list))
    if not isinstance(column, list):
        column, stacked = drain(column, cuts[-1], rule, alloc)
    if rule.only_stacks and not stacked:
        batch = _native.stack_nested(column, alloc, rule.padding)
        if batch is not None:
            return [batch], []
    if rule.named_keys and _has_attributes(column[0], rule):
        column = [
            SimpleNamespace(**vars(each)) if hasattr(each, "__dict__") else each for each in column
        ]
    # Within a sample, options that ask for an array make a list of arrays one.
    plain = rule.only_stacks and rule.pad_value is None
    lists_are_fields = are_samples or plain or bool(rule.named_keys)
    if not stays_whole and (record := transpose(column, rule, lists_are_fields)):
        return _record(record, cuts, rule, alloc, stacked), []
    if not (rule.named_keys and rule.may_be_absent() and all(value is None for value in column)):
        _require_leaf(rule)
    if WHOLE_SAMPLE in stacked:
        return [stacked[WHOLE_SAMPLE]], []
    batch, siblings = collate_values(column, rule, alloc)
    return [batch], [siblings]


def _record(
    record: Record, cuts: Sequence[int], rule: Rule, alloc: Alloc, stacked: dict[Any, Array]
) -> list[Any]:
    layout, count = record.layout, len(cuts) - 1
    if rule.named_keys:
        _require_named_fields(rule, layout)
    rules = rule.of_fields(layout)
    gathered = gather_dense(record.fields, rules, cuts, alloc) if len(rules) >= _MANY_FIELDS else {}
    fields = []
    added: list[tuple[Rule, list[Siblings]]] = []
    for index, (key, column, child) in enumerate(zip(layout.keys, record.fields, rules)):
        if index in gathered:
            fields.append(gathered[index])
            continue
        if key in stacked:
            fields.append([stacked[key]])
            continue
        batches, siblings = _field(column, cuts, child, alloc)
        fields.append(batches)
        if any(siblings):
            added.append((child, siblings))
    batches = list(layout.build_each(fields, count))
    if added:
        return [with_fields(batch, _merged(added, b)) for b, batch in enumerate(batches)]
    return batches


def _merged(added: list[tuple[Rule, list[Siblings]]], index: int) -> Siblings:
    """Fields may share a mask or lengths, as tokens and their labels do, if the values agree."""
    merged: Siblings = {}
    for rule, siblings in added:
        for name, value in siblings[index].items():
            if merged.setdefault(name, value) is not value and not np.array_equal(
                merged[name], value
            ):
                first = next(other for other, each in added if name in each[index])
                raise ValueError(
                    f"{first} and {rule} both add {name!r}, with different values. "
                    "Give each its own name in fields={...}"
                )
    return merged


def _has_attributes(value: Any, rule: Rule) -> bool:
    """Whether paths reach into an object that would otherwise be left whole."""
    attributes = getattr(value, "__dict__", ())
    return layout_of(value) is None and any(key in attributes for key in rule.named_keys)


def _require_leaf(rule: Rule) -> None:
    if rule.named_keys:
        raise ValueError(
            f"fields names {rule.child(rule.named_keys[0])}, but {rule} cannot be split into fields"
        )


def _require_named_fields(rule: Rule, layout: Layout) -> None:
    for key in rule.named_keys:
        present = key in layout.keys or (layout.is_named_tuple and key in range(len(layout.keys)))
        if not present and not rule.child(key).may_be_absent():
            raise ValueError(
                f"fields names {rule.child(key)}, but found {layout}. "
                "Correct the path, or set optional=True"
            )
