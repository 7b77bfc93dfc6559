"""Collates one field that is stored in arrays, for several batches in one native call.

The results equal those of the `leaves` module, which is the fallback for the rarer options.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import Columns, Slices, gather_together, offsets_of
from feedline.batch.field import Rule
from feedline.batch.leaves import Siblings, collate_each, conform, describe_axes
from feedline.batch.structure import RaggedBatch
from feedline.batch.values import unpadded
from feedline.common.tensors import Alloc, Array, Ids, heap


def _is_dense(column: Slices, rule: Rule) -> bool:
    """Whether a batch is the column's rows, stacked, at most in another dtype or shape."""
    source = column.arrays[0]
    if column.lengths is not None or rule.stack is False or source.dtype.kind in "SU":
        return False
    return not (rule.uses_axis and (source.ndim > 1 or rule.shape or rule.own_axis_option()))


def gather_dense(
    columns: Sequence[Columns], rules: Sequence[Rule], cuts: Sequence[int], alloc: Alloc
) -> dict[int, list[Array]]:
    """By their numbers, the batches of those columns that need nothing but gathering."""
    plain = {
        number: column
        for number, (column, rule) in enumerate(zip(columns, rules))
        if type(column) is Slices
        and not (rule.own or rule.declared or rule.named_keys)
        and column.arrays[0].dtype.isnative
        and _is_dense(column, rule)
    }
    return gather_together(plain, cuts, alloc)


def collate_slices(
    column: Slices, cuts: Sequence[int], rule: Rule, alloc: Alloc
) -> tuple[list[Any], list[Siblings]]:
    """Returns the field for each batch, and each batch's masks and lengths if it has any."""
    if _is_dense(column, rule):
        if rule.own or rule.declared or not column.arrays[0].dtype.isnative:
            batches = column.gather(cuts, alloc if rule.dtype is None else heap)
            return [conform(batch, rule, alloc) for batch in batches], []
        return column.gather(cuts, alloc), []
    is_string = column.form in ("str", "bytes")
    if is_string and rule.only_stacks:
        values = column.values()
        return [values[a:b] for a, b in itertools.pairwise(cuts)], []
    is_text = is_string or column.arrays[0].dtype.kind in "SU"
    if column.lengths is None or rule.stack is False or is_text:
        return collate_each(column.values(), cuts, rule, alloc)

    longest = np.maximum.reduceat(column.lengths, cuts[:-1]).tolist()
    if rule.shape is not None or rule.axis != (0,) or 0 in longest:
        return collate_each(column.values(), cuts, rule, alloc)
    lengths = column.lengths
    dtype = column.dtype.newbyteorder("=") if rule.dtype is None else rule.dtype
    if dtype != column.dtype:
        column = Slices((cast(column.joined(), dtype, rule),), offsets_of(lengths)[:-1], lengths)
    if rule.stack == "ragged":
        per_batch = [lengths[a:b] for a, b in itertools.pairwise(cuts)]
        return (
            list(map(RaggedBatch, column.gather(cuts, alloc), map(offsets_of, per_batch))),
            [describe_axes(rule, each[:, None], ()) for each in per_batch],
        )
    return _padded(column, lengths, longest, cuts, rule, alloc)


def _padded(
    column: Slices, lengths: Ids, longest: list[int], cuts: Sequence[int], rule: Rule, alloc: Alloc
) -> tuple[list[Any], list[Siblings]]:
    source = column.arrays[0]
    widths = list(map(rule.width, longest)) if rule.pad_to or rule.pad_multiple else longest
    if rule.truncate and rule.pad_to:
        kept = np.minimum(lengths, rule.pad_to[-1])
        starts = column.starts + (lengths - kept) if rule.truncate == "left" else column.starts
        column, lengths = Slices(column.arrays, starts, kept, column.form, column.which), kept
    shortest = np.minimum.reduceat(lengths, cuts[:-1]).tolist()
    if rule.pad_value is None and shortest != widths:
        short, wide = next(pair for pair in zip(shortest, widths) if pair[0] != pair[1])
        raise unpadded(rule, (short, *source.shape[1:]), (wide, *source.shape[1:]))
    pad = rule.pad_bytes(column.dtype, shortest != widths)
    batches = column.gather(cuts, alloc, widths, pad, rule.pad_side == "left")
    if not (rule.mask or rule.lengths):
        return batches, []
    return batches, [
        describe_axes(rule, lengths[a:b, None], (width,))
        for (a, b), width in zip(itertools.pairwise(cuts), widths)
    ]
