"""Documents packed into rows of one length."""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import Columns, Record, Slices, offsets_of
from feedline.common import checks
from feedline.common.mapped_files import require_unchanged
from feedline.common.tensors import Array, Ids
from feedline.datasets.pack.arrangement import Arrangement, PackedField, packed_rows
from feedline.datasets.pack.documents import as_runs, checked_fields
from feedline.datasets.pack.options import Output, Packing, partly_labelled
from feedline.datasets.scan import rows_from, scan
from feedline.datasets.source import Earlier, Source
from feedline.plan.blocks import SCATTERED_READS, Blocks
from feedline.plan.randomness import digest
from feedline.plan.task import Rows

_COSTLY_SECONDS, _MANY_DOCUMENTS = 10, 1000
_has_advised = False


class _Measured(NamedTuple):
    """One field of some documents."""

    stored: Array | None
    """The one array that they lie in, if there is one."""
    starts: Ids
    dtype: np.dtype[Any] | None
    """None if they are all empty."""


def _measure(
    parent: Source, packing: Packing, rows: Rows, columns: Columns
) -> tuple[Ids, list[_Measured]]:
    """The documents' sizes, and where their fields lie."""
    is_located = isinstance(columns, Record | Slices)
    fields, sizes = checked_fields(packing, columns, functools.partial(parent.name_row, rows))
    return sizes, [_measured(field, is_located) for field in fields]


def _measured(field: Slices, is_located: bool) -> _Measured:
    array, *others = field.arrays
    stored = array if is_located and array.flags.c_contiguous and not others else None
    return _Measured(stored, field.starts, field.dtype if np.any(field.lengths) else None)


class Packed(Source):
    """A packed dataset. It keeps a few integers for each document, and no tokens."""

    def __init__(self, parent: Source, packing: Packing, workers: Any) -> None:
        all_sizes, fields = [np.empty(0, np.int64)], [list[_Measured]() for _ in packing.names]
        measure, began = functools.partial(_measure, parent, packing), time.monotonic()
        for sizes, measured in scan(parent, "pack", measure, workers, is_located=True):
            has_labels = len(measured) > len(packing.names)
            if len(measured) != len(fields):
                if first := sum(map(len, all_sizes)):
                    document = parent.name_row(rows_from(first, first + 1), 0)
                    raise partly_labelled(document, has_labels)
                fields.append([])
            all_sizes.append(sizes)
            for chunks, chunk in zip(fields, measured):
                # Arrays that are not the one array would otherwise pile up, as blocks are decoded.
                is_same = not chunks or chunk.stored is chunks[-1].stored
                chunks.append(chunk if is_same else chunk._replace(stored=None))
            _advise_cache(parent, time.monotonic() - began)
        self.packing, sizes = packing, np.concatenate(all_sizes)
        self._with_labels = packing = packing.with_labels(len(fields) > len(packing.names))
        self._too_long = packing.count_too_long(sizes)
        self._outputs = [packing.output(n, _dtype(chunks)) for n, chunks in enumerate(fields)]
        self._arranged = Arrangement.of(sizes, packing)
        self._checksum = digest(self._arranged.offsets)
        self._stored = _stored_fields(fields, self._outputs, self._arranged)
        if (blocks := parent.traits.blocks) and packing.strategy == "fit":
            blocks = None
            checks.warn(f"strategy='fit' joins documents from anywhere. {SCATTERED_READS}")
        elif blocks:  # A row may run on into the next block, so half as many are mixed.
            firsts = -(-self._arranged.offsets[blocks.firsts] // packing.length)
            blocks = Blocks(firsts, max(1, blocks.window // 2))
        super().__init__(len(self._arranged.spans), parent, blocks=blocks)

    def take(self, rows: Rows) -> Record:
        parent, packing, arranged = self.inputs[0], self._with_labels, self._arranged
        if self._stored:
            require_unchanged(field.values for field in self._stored)
            spans = arranged.spans.take(rows.ids, axis=0)
            return packed_rows(arranged, spans, self._stored, packing.length)
        part, extra, fields = arranged.part(rows.ids), packing.eos is not None, []
        assert part.order is not None
        documents, lengths = Rows.by_hand(part.order), part.sizes() - extra
        name_row = functools.partial(parent.name_row, documents)
        # Only what the rows show of each document is copied, since it may be a whole file.
        trimmed, skipped, shown = part.trimmed(extra)
        for number, column in enumerate(packing.columns_of(parent.take(documents))):
            column = as_runs(column, number, name_row)
            assert column.lengths is not None
            for row in np.flatnonzero(column.lengths != lengths)[:1].tolist():
                raise RuntimeError(
                    f"{name_row(row)} had {lengths[row]} tokens when it was packed, and now has "
                    f"{column.lengths[row]}. It must be the same every time; cache() makes it so"
                )
            column = dataclasses.replace(column, starts=column.starts + skipped, lengths=shown)
            output = self._outputs[number]
            values = cast(column.joined(), output.dtype, output)
            fields.append(PackedField(output, values, offsets_of(shown)[:-1]))
        return packed_rows(trimmed, trimmed.spans, fields, packing.length)

    def routes(self, rows: Rows) -> list[tuple[Source, Rows]]:
        """Only the document that each row begins with."""
        places, order = self._arranged.spans[rows.ids, 0], self._arranged.order
        return [(self.inputs[0], Rows.by_hand(places if order is None else order[places]))]

    def locate(self, row: Rows) -> str:
        ((parent, documents),) = self.routes(row)
        return f"which begins with {parent.name_row(documents, 0)}"

    def origin(self, row: Rows) -> list[tuple[str | None, int]]:
        part = self._arranged.part(row.ids)
        assert part.order is not None
        documents = Rows.by_hand(part.order[part.sizes() > 0])
        return [each for document in documents.singly() for each in self.inputs[0].origin(document)]

    def on_earlier(self, *inputs: Earlier) -> Earlier:
        """With "concat", the rows that the same documents fill are the same. "fit" moves all."""
        ((parent, same),), packing = inputs, self.packing
        tokens = int(self._arranged.offsets[same]) if packing.strategy == "concat" else 0
        return Earlier(Packed(parent, packing, 0), tokens // packing.length)

    def cut_documents(self) -> Mapping[str, int]:
        return {self.packing.too_long: self._too_long}

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self.packing.describe()} {self._checksum}"


def _dtype(chunks: Sequence[_Measured]) -> np.dtype[Any]:
    return np.result_type(*{each.dtype for each in chunks if each.dtype is not None} or [np.int64])


def _stored_fields(
    fields: Sequence[Sequence[_Measured]], outputs: Sequence[Output], arranged: Arrangement
) -> list[PackedField]:
    """If each field lies in one array, it is read from there, without asking the parent again."""
    stored = []
    for chunks, output in zip(fields, outputs):
        array = chunks[-1].stored if chunks else None
        if array is None or not output.takes(array.dtype):
            return []
        starts = arranged.in_order(np.concatenate([chunk.starts for chunk in chunks]))
        stored.append(PackedField(output, array, starts))
    return stored


def _advise_cache(parent: Source, seconds: float) -> None:
    """Of maps over a corpus in files, and any whose scan is slow. The scan is still running."""
    global _has_advised
    maps = [each for each in parent.transforms() if each.user_code or each.decodes]
    if _has_advised or not maps:
        return
    if seconds > _COSTLY_SECONDS or (
        any(each.user_code for each in maps)
        and len(parent) >= _MANY_DOCUMENTS
        and parent.locate(rows_from(0, 1))
    ):
        _has_advised = True
        checks.warn(
            "pack runs the maps before it once now, to measure the documents, and in every epoch "
            "again for each row that a document is in. To tokenise only once, put .cache(path) "
            "before pack. To tokenise once an epoch with no scan, put .stream() before the map"
        )
