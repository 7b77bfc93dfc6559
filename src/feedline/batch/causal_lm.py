"""Packed rows as the inputs of a causal language model."""

import copy
from collections.abc import Container, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline import _native
from feedline.batch.casting import cast
from feedline.batch.collate import Collate, collate_columns
from feedline.batch.columns import Columns, Record, samples_of
from feedline.common import checks
from feedline.common.tensors import Alloc, Array, Ids, empty

ROW_FIELDS = "tokens", "segment_ids", "position_ids"
"""Those that every packed row has."""
IGNORED = -100
_INT64 = np.dtype(np.int64)


class CausalLM(Collate):
    """Collates the rows of `pack` as int64 `input_ids`, `labels` and `position_ids`.

    Labels are the carried `labels`, or else the tokens. They are not shifted, and are -100 on
    padding and on each document's first token. Any other field of the rows is kept.

    The batch also has what a transformers model needs to keep the documents apart in
    `model(**batch)`: `use_cache=False`, and their bounds for flash attention, which are the int32
    `cu_seq_lens_q` and `cu_seq_lens_k`, and the ints `max_length_q` and `max_length_k`.

    flatten: give one row without padding.
    bare: leave out `use_cache`, and without `flatten` the bounds, for a model of your own.
    """

    _wanted: Container[Any] | None = None
    """A trainer may name the other fields that its model takes."""

    def __init__(self, flatten: bool = False, *, bare: bool = False) -> None:
        super().__init__()
        self._flatten, self._bare = checks.flag("flatten", flatten), checks.flag("bare", bare)

    def __repr__(self) -> str:
        return f"CausalLM(flatten={self._flatten}{', bare=True' if self._bare else ''})"

    def _as_bare(self) -> Self:
        bare = copy.copy(self)
        bare._bare = True
        return bare

    def _batches(self, columns: Columns, cuts: Sequence[int], alloc: Alloc) -> list[Any]:
        if not isinstance(columns, Record):
            columns = _evenly_labelled(list(samples_of(columns)))
        try:
            batches = collate_columns(columns, cuts, self._rule, alloc)
        except ValueError as error:
            if "without padding" in str(error):
                error.add_note("CausalLM takes the rows of pack, which all have one length")
            raise
        return [self._inputs(rows, alloc) for rows in batches]

    def _inputs(self, rows: Any, alloc: Alloc) -> dict[Any, Any]:
        if not (isinstance(rows, Mapping) and all(name in rows for name in ROW_FIELDS)):
            found = f"the fields {list(rows)}" if isinstance(rows, Mapping) else "no named fields"
            raise ValueError(
                f"CausalLM takes packed rows, with the fields {list(ROW_FIELDS)}, but these "
                f"samples have {found}. Call pack first"
            )
        if "attention_mask" in rows:
            raise ValueError(
                "with an attention_mask, a model lets packed documents attend to each other. "
                "Leave it out of carry"
            )
        rows = dict(rows)
        tokens, segments, positions = map(rows.pop, ROW_FIELDS)
        given = {
            "input_ids": tokens,
            "labels": rows.pop("labels", tokens),
            "position_ids": positions,
        }
        batch: dict[Any, Any]
        if self._flatten:
            lengths = np.count_nonzero(segments, axis=1)  # Padding ends its row.
            batch = {
                name: _flat(each, lengths, name, _INT64, alloc) for name, each in given.items()
            }
            for name, each in rows.items():
                if getattr(each, "shape", ())[:2] == segments.shape:
                    rows[name] = _flat(each, lengths, name, each.dtype, alloc)
        else:
            batch = {name: cast(each, _INT64, name, alloc) for name, each in given.items()}
        if batch["labels"] is batch["input_ids"]:
            batch["labels"] = empty(alloc, tokens.shape, _INT64)
            batch["labels"][...] = tokens
        positions = batch["position_ids"]
        starts = np.flatnonzero(positions.reshape(-1) == 0)  # Padding has position 0 too.
        batch["labels"].reshape(-1)[starts] = IGNORED
        if self._flatten:
            batch |= _bounds(starts, positions.size)
        elif not self._bare:  # Padding follows every document of its row, so it can join the last.
            batch |= _bounds(starts[segments.reshape(-1)[starts] != 0], positions.size)
        if not self._bare:  # With a key-value cache, transformers does not look for documents.
            batch["use_cache"] = False
        others = (name for name in rows if self._wanted is None or name in self._wanted)
        return batch | {name: rows[name] for name in others if name not in batch}


def _evenly_labelled(rows: list[Any]) -> list[Any]:
    """A mix may have rows with labels and rows without, which are trained on every token."""
    plain = [type(row) is dict and "labels" not in row and "tokens" in row for row in rows]
    if all(plain) or not any(plain):
        return rows
    return [
        row | {"labels": row["tokens"]} if is_plain else row for row, is_plain in zip(rows, plain)
    ]


def _bounds(starts: Ids, size: int) -> dict[str, Any]:
    """The arguments of flash attention, for documents that start there among `size` tokens."""
    bounds = np.empty(len(starts) + 1, np.int32)
    bounds[:-1], bounds[-1] = starts, size
    longest = int((bounds[1:] - bounds[:-1]).max(initial=0))
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _flat(rows: Array, lengths: Ids, name: Any, dtype: np.dtype[Any], alloc: Alloc) -> Array:
    """The first values of each row, as one row."""
    widen = rows.dtype != dtype and rows.dtype.kind in "iu" and rows.itemsize <= 4
    values = (rows if widen else cast(rows, dtype, name)).reshape(-1, *rows.shape[2:])
    starts, cuts = np.arange(0, len(values), rows.shape[1]), [0, len(rows)]
    return _native.gather((values,), None, starts, lengths, cuts, alloc, widen=widen)[0][None]
