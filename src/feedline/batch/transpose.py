"""Turns a list of samples into one list for each field, checking that their structures agree."""

from collections.abc import Mapping
from typing import Any

from feedline.batch.columns import Record
from feedline.batch.structure import Layout, is_list_of_fields, layout_of
from feedline.common import checks


def transpose(samples: list[Any], where: object, lists_are_fields: bool) -> Record | None:
    """Transposes one level of the samples' structure. Returns None if they are leaves."""
    first = samples[0]
    if lists_are_fields and is_list_of_fields(first):
        # In a batch a list always has one entry for each row, so the fields go into a tuple.
        first = tuple(first)
    layout = layout_of(first)
    if layout is None:
        return None
    kind = type(first)
    try:
        if set(map(type, samples)) == {kind} and kind in (tuple, dict):
            if kind is tuple:
                return Record(layout, list(map(list, zip(*samples, strict=True))), len(samples))
            if set(map(len, samples)) == {len(first)}:
                fields: Any = [[sample[key] for sample in samples] for key in layout.keys]
                return Record(layout, fields, len(samples))
    except (KeyError, ValueError):
        pass  # The loop below reports the sample that differs.
    for row, sample in enumerate(samples):
        other = layout_of(tuple(sample) if isinstance(sample, list) else sample)
        if other is None or not _agree(layout, other):
            raise ValueError(
                f"{where}: row 0 of the batch is {layout}, but row {row} is "
                f"{other or checks.brief(sample)}. Samples in a batch need the same structure; "
                "set stack=False on a field to keep it as a list, or a pad_value to pad one"
            )
    return Record(layout, list(map(list, zip(*map(layout.values, samples)))), len(samples))


def _agree(one: Layout, other: Layout) -> bool:
    if issubclass(one.kind, Mapping) and issubclass(other.kind, Mapping):
        return set(one.keys) == set(other.keys)
    return one == other
