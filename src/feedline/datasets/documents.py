"""Extracts the field of each sample that is packed, or whose length is measured."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, offsets_of, samples_of
from feedline.batch.field import root_rule
from feedline.batch.structure import layout_of
from feedline.batch.values import as_array, unify
from feedline.common import checks
from feedline.common.tensors import Array, Ids

_RULE = root_rule({}, None)


def _key(keys: tuple[Any, ...], field: Any) -> Any:
    if field is None and (len(keys) == 1 or "tokens" in keys):
        return keys[0] if len(keys) == 1 else "tokens"
    if field is None and "input_ids" in keys:
        return "input_ids"
    if field not in keys:
        problem = "Name one with field=" if field is None else f"None is {field!r}"
        raise ValueError(f"the samples have the fields {list(keys)}. {problem}")
    return field


def field_of(sample: Any, field: Any) -> Any:
    """The sample's `field`, or the sample itself if it has no fields."""
    if type(sample) is dict and field in sample:
        return sample[field]
    if (layout := layout_of(sample)) is None:
        return sample
    key = _key(layout.keys, field)
    return (
        sample[key]
        if isinstance(sample, Mapping)
        else layout.values(sample)[layout.keys.index(key)]
    )


def column_of(columns: Columns, field: Any) -> Slices | list[Any]:
    if isinstance(columns, Record):
        column = columns.fields[columns.layout.keys.index(_key(columns.layout.keys, field))]
        return column if isinstance(column, Slices) else list(samples_of(column))
    if isinstance(columns, Slices):
        return columns
    return [field_of(sample, field) for sample in samples_of(columns)]


def lengths_of(column: Slices | list[Any], name_row: Callable[[int], str]) -> Ids:
    if isinstance(column, Slices):
        if column.lengths is not None and column.form != "str":
            return column.lengths
        column = column.values()
    for row, value in enumerate(column):
        if not hasattr(value, "__len__") or getattr(value, "ndim", None) == 0:
            raise TypeError(
                f"{name_row(row)} holds {checks.brief(value)}, which has no length. "
                "Name the field that holds the tokens, or give the lengths as an array"
            )
    return np.fromiter(map(len, column), np.int64, len(column))


def token_runs(
    column: Slices | list[Any], name_row: Callable[[int], str], kinds: str = "iuf"
) -> Slices:
    """The documents as runs of numbers in flat arrays. Stored tokens are not copied."""
    if isinstance(column, Slices):
        stored, is_text = column.arrays[0], column.form in ("str", "bytes")
        is_numbers = stored.dtype.kind in kinds and stored.dtype.isnative and not is_text
        if is_numbers and stored.ndim == 1 and column.lengths is not None:
            return column
        column = column.values()
    documents = []
    for row, value in enumerate(column):
        tokens = as_array(value, _RULE)
        if tokens is None or tokens.ndim != 1 or tokens.dtype.kind not in kinds:
            raise TypeError(
                f"pack needs a flat sequence of numbers, but {name_row(row)} holds "
                f"{checks.brief(value)}. Tokenise it in a map first, or name another field"
            )
        documents.append(tokens)
    lengths = np.fromiter(map(len, documents), np.int64, len(documents))
    return Slices.from_offsets(np.concatenate(unify(documents, _RULE)), offsets_of(lengths))


def flat_tokens(
    column: Slices | list[Any], name_row: Callable[[int], str], kinds: str
) -> tuple[Array, Ids, Ids]:
    """One flat array, and each document's start and length.

    Stored tokens are not widened, so Python's ints may come narrower than the column's dtype.
    """
    runs = token_runs(column, name_row, kinds)
    assert runs.lengths is not None
    if len(runs.arrays) == 1 and runs.flat.flags.c_contiguous:
        return runs.flat, runs.starts, runs.lengths
    values = dataclasses.replace(runs, form="array").joined()
    return values, offsets_of(runs.lengths)[:-1], runs.lengths
