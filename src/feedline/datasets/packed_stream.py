"""A stream's documents packed into rows, a few rows at a time."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import samples_of
from feedline.common.tensors import Array
from feedline.datasets.base import Source
from feedline.datasets.documents import as_tokens, field_of, flat_tokens
from feedline.datasets.packed import Line, Packing, packed_rows
from feedline.datasets.resumable import Point, resumable_pass
from feedline.datasets.streamed import Opening, Origin, origin_of
from feedline.plan.randomness import derive

# Rows' worth of tokens that are arranged together. Saved states depend on these.
_ROWS_AT_ONCE = {"concat": 8, "fit": 256}


def packed_origin(source: Source, packing: Packing) -> Origin:
    inner = origin_of(source)
    assert inner is not None
    return dataclasses.replace(
        inner,
        open=lambda opening: _Packer(source, packing, opening),
        name="pack",
        parts=inner.parts and range(len(inner.parts)),
        made_from=f"{source.describe()}.{packing.describe()}",
        varies=next((node.varies for node in source.walk() if node.varies), None),
        claimed_length=None,
    )


class _Packer:
    """Its state holds no tokens: the carry-over is a place in the stream, and is read again."""

    def __init__(self, source: Source, packing: Packing, opening: Opening) -> None:
        if opening.part is not None:
            opening = opening._replace(seed=derive(opening.seed, "part", opening.part))
        self._packing, self._documents = packing, resumable_pass(source, opening)
        self._start = self._documents._point
        """Where the documents of the rows now going out begin."""
        self._dtype: str | None = None
        self._skip = self._given = 0
        """The first one's tokens that earlier rows hold, and how many of these rows are gone."""
        self._rows = self._all_rows()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._rows)

    def state_dict(self) -> dict[str, Any]:
        return {
            "documents": self._start.saved(),
            "tokens": self._skip,
            "rows": self._given,
            "dtype": self._dtype,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dtype = state["dtype"]
        self._documents.load_state_dict(state["documents"])
        self._start, self._skip, self._given = (
            self._documents._point,
            state["tokens"],
            state["rows"],
        )
        self._rows = self._all_rows()

    def _all_rows(self) -> Iterator[Any]:
        packing, held = self._packing, list[tuple[Point, Array]]()
        while True:
            has_ended, error = self._read(held)
            if held:
                values, starts, lengths = flat_tokens([tokens for _, tokens in held], str)
                if self._dtype is None and values.size:
                    self._dtype = values.dtype.name
                dtype = np.dtype(self._dtype or np.int64)
                line = Line.arranged(packing.sizes(lengths, str), packing, self._skip)
                full = (int(line.offsets[-1]) - self._skip) // packing.length
                count = len(line.spans) if has_ended or packing.strategy == "fit" else full
                tokens = (
                    cast(values, dtype, "the tokens", advice="Give all documents one dtype"),
                    line.in_order(starts),
                )
                spans = line.spans[self._given : count]
                rows = packed_rows(
                    line.offsets, spans, *tokens, packing.length, packing.specials(dtype)
                )
                for row in samples_of(rows):
                    self._given += 1
                    yield row
            if error:
                raise error
            if has_ended:
                return
            held = self._carried(held, line, count)

    def _read(self, held: list[tuple[Point, Array]]) -> tuple[bool, Exception | None]:
        """Whether the stream has ended, or else the error that is due after these documents."""
        packing, documents = self._packing, self._documents
        extra = packing.eos is not None
        wanted = _ROWS_AT_ONCE[packing.strategy] * packing.length + self._skip
        wanted -= sum(len(tokens) + extra for _, tokens in held)

        def name(_: int = 0) -> str:
            return f"a document near record {documents._point.block.index + documents._point.skip}"

        try:
            while wanted > 0:
                before = documents._point
                tokens = as_tokens(field_of(next(documents), packing.field), name)
                if len(tokens) + extra > packing.length:
                    packing.sizes(np.array([len(tokens)]), name)
                if len(tokens) + extra:
                    held.append((before, tokens))
                    wanted -= len(tokens) + extra
        except StopIteration:
            return True, None
        except Exception as error:
            return False, error
        return False, None

    def _carried(
        self, held: list[tuple[Point, Array]], line: Line, count: int
    ) -> list[tuple[Point, Array]]:
        first, used = len(held), self._skip + count * self._packing.length
        if self._packing.strategy == "concat":
            first = int(np.searchsorted(line.offsets, used, side="right")) - 1
        self._given, self._skip, self._start = 0, 0, self._documents._point
        if first < len(held):
            self._start, self._skip = held[first][0], used - int(line.offsets[first])
        return held[first:]
