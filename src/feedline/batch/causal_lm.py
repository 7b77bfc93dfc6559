"""Packed rows as the inputs of a causal language model."""

import copy
import functools
from collections.abc import Callable, Container, Mapping, Sequence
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
_ROW_KEYS = frozenset(ROW_FIELDS)
IGNORED = -100
_INT64 = np.dtype(np.int64)


class Setting(int):
    """A number among tensors, which `{k: v.to(device) for k, v in batch.items()}` leaves as it is.

    As a tensor on a GPU, it would make the model wait for the device whenever it is read.
    """

    def to(self, *more: Any, **options: Any) -> Self:
        return self

    cuda = cpu = pin_memory = to


_OFF = Setting(False)


class CausalLM(Collate):
    """Collates the rows of `pack` as int64 `input_ids`, `labels` and `position_ids`.

    Labels are the carried `labels`, or else the tokens. They are not shifted, and are -100 on
    padding and on each document's first token. Any other field of the rows is kept.

    The batch also has what a transformers model needs to keep the documents apart in
    `model(**batch)`: `use_cache=False`, and their bounds for flash attention, which are the int32
    `cu_seq_lens_q` and `cu_seq_lens_k`, and the ints `max_length_q` and `max_length_k`.
    Without `flatten`, every value has a `to` method, which leaves the numbers as they are.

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
        if not (isinstance(rows, Mapping) and rows.keys() >= _ROW_KEYS):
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
        others = dict(rows)
        tokens, segments, positions = map(others.pop, ROW_FIELDS)
        labels = others.pop("labels", tokens)
        as_dtype: Callable[..., Array] = cast
        if self._flatten:  # Padding ends its row.
            as_dtype = functools.partial(_flat, np.count_nonzero(segments, axis=1))
            for name, each in others.items():
                if getattr(each, "shape", ())[:2] == segments.shape:
                    others[name] = as_dtype(each, each.dtype, name, alloc)
        input_ids = as_dtype(tokens, _INT64, "input_ids", alloc)
        if labels is tokens:
            labels = empty(alloc, input_ids.shape, _INT64)
            labels[...] = input_ids
        else:
            labels = as_dtype(labels, _INT64, "labels", alloc)
        position_ids = as_dtype(positions, _INT64, "position_ids", alloc)
        # Padding has position 0 too. The narrower array is the quicker to search.
        starts = ((position_ids if self._flatten else positions).ravel() == 0).nonzero()[0]
        labels.put(starts, IGNORED)
        batch: dict[Any, Any] = {
            "input_ids": input_ids,
            "labels": labels,
            "position_ids": position_ids,
        }
        if self._flatten:
            bounds = _bounds(starts, labels.size)
            batch |= _flash_arguments(bounds, int((bounds[1:] - bounds[:-1]).max(initial=0)))
        elif not self._bare:  # Padding follows every document of its row, so it can join the last.
            bounds = _bounds(starts.compress(segments.take(starts)), labels.size)
            batch |= _flash_arguments(bounds, Setting(labels.shape[1]))
        if not self._bare:  # With a key-value cache, transformers does not look for documents.
            batch["use_cache"] = _OFF
        for name, each in others.items():
            if self._wanted is None or name in self._wanted:
                batch.setdefault(name, each)
        return batch


def _evenly_labelled(rows: list[Any]) -> list[Any]:
    """A mix may have rows with labels and rows without, which are trained on every token."""
    plain = [type(row) is dict and "labels" not in row and "tokens" in row for row in rows]
    if all(plain) or not any(plain):
        return rows
    return [
        row | {"labels": row["tokens"]} if is_plain else row for row, is_plain in zip(rows, plain)
    ]


def _bounds(starts: Ids, size: int) -> Array:
    bounds = np.empty(len(starts) + 1, np.int32)
    bounds[:-1], bounds[-1] = starts, size
    return bounds


def _flash_arguments(bounds: Array, longest: int) -> dict[str, Any]:
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.copy(),
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _flat(lengths: Ids, rows: Array, dtype: np.dtype[Any], name: Any, alloc: Alloc) -> Array:
    """The first values of each row, as one row."""
    widen = rows.dtype != dtype and rows.dtype.kind in "iu" and rows.itemsize <= 4
    values = (rows if widen else cast(rows, dtype, name)).reshape(-1, *rows.shape[2:])
    starts, cuts = np.arange(0, len(values), rows.shape[1]), [0, len(rows)]
    return _native.gather((values,), None, starts, lengths, cuts, alloc, widen=widen)[0][None]
