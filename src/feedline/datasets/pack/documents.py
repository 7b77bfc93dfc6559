"""Checks the documents that are to be packed. Datasets and streams share it."""

from collections.abc import Callable

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.common.tensors import Ids
from feedline.datasets.documents import column_of, token_runs
from feedline.datasets.pack.options import (
    Packing,
    is_sequence,
    kinds_of,
    partly_labelled,
    unequal_lengths,
)


def checked_fields(
    packing: Packing, columns: Columns, name_row: Callable[[int], str]
) -> tuple[list[Slices], Ids]:
    """The tokens and each carried field, as runs in flat arrays, and the documents' sizes.

    If the documents have labels that no option names, those are the last field.
    """
    if not isinstance(columns, Record | Slices):
        columns = list(samples_of(columns))
    labelled = _labelled(packing, columns)
    if len(set(labelled)) > 1:
        row = labelled.index(not labelled[0])
        raise partly_labelled(name_row(row), labelled[row])
    packing = packing.with_labels(labelled[0])
    fields = [as_runs(c, n, name_row) for n, c in enumerate(packing.columns_of(columns))]
    lengths, *carried = (np.asarray(field.lengths) for field in fields)
    for name, own in zip(packing.carry, carried):
        for row in np.flatnonzero(own != lengths)[:1].tolist():
            raise unequal_lengths(name_row(row), name, lengths[row], own[row])
    return fields, packing.sizes(lengths, name_row)


def as_runs(column: Slices | list[object], number: int, name_row: Callable[[int], str]) -> Slices:
    """`number` is the field's place among those that are packed. Stored tokens are not copied."""
    return token_runs(column, name_row, kinds_of(number))


def _labelled(packing: Packing, columns: Columns) -> list[bool]:
    """Whether each document has labels to be found. Columns of one type get one answer."""
    if isinstance(columns, Slices) or not packing.finds_labels:
        return [False]
    if not isinstance(columns, Record):
        return list(map(packing.has_labels, samples_of(columns)))
    if "labels" not in columns.layout.keys or len(columns.fields) == 1:
        return [False]
    labels = column_of(columns, "labels")
    values = labels.pick(slice(1)).values() if isinstance(labels, Slices) else labels
    return list(map(is_sequence, values))
