"""Documents packed into rows of one length."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline import _native, checks
from feedline.batch.casting import cast
from feedline.batch.columns import Drawn, Record, offsets_of
from feedline.batch.structure import Layout
from feedline.datasets.base import Source
from feedline.datasets.documents import column_of, flat_tokens
from feedline.datasets.scan import chunks
from feedline.plan.blocks import SCATTERED_READS, Blocks
from feedline.plan.randomness import digest
from feedline.plan.task import Rows
from feedline.tensors import Array, Ids

_LAYOUT = Layout(dict, ("tokens", "segment_ids", "position_ids"))
_INT32 = np.dtype(np.int32)
_LONGEST_ROW = 2**24


class Packing(NamedTuple):
    length: int
    field: Any
    strategy: str
    eos: int | None
    pad_value: Any

    @classmethod
    def checked(cls, length: Any, field: Any, strategy: str, eos: Any, pad_value: Any) -> "Packing":
        if (length := checks.whole("length", length, 1)) > _LONGEST_ROW:
            raise ValueError(f"length={length} is over the limit of {_LONGEST_ROW}")
        if np.ndim(pad_value) or np.asarray(pad_value).dtype.kind not in "iuf":
            raise TypeError(f"pad_value must be a number, not {checks.brief(pad_value)}")
        eos = None if eos is None else checks.whole("eos", eos, None)
        return cls(
            length, field, checks.one_of("strategy", strategy, ("concat", "fit")), eos, pad_value
        )

    def describe(self) -> str:
        return f"pack({self.length}, {self.strategy}{', eos' * (self.eos is not None)})"

    def sizes(self, lengths: Ids, name_row: Callable[[int], str]) -> Ids:
        """What each document takes of a row."""
        sizes = lengths + (self.eos is not None)
        if self.strategy == "fit" and (too_long := np.flatnonzero(sizes > self.length)).size:
            row = int(too_long[0])
            raise ValueError(
                f"{name_row(row)} has {sizes[row]} tokens{' with eos' * (self.eos is not None)}, "
                f"too many for a row of {self.length}. Use strategy='concat', raise the length, "
                "or split or filter the long documents first"
            )
        return sizes

    def specials(self, dtype: np.dtype[Any]) -> tuple[bytes, bytes]:
        def element(name: str, value: Any) -> bytes:
            return cast(
                np.asarray(value), dtype, name, advice="Give the tokens a wider dtype"
            ).tobytes()

        return b"" if self.eos is None else element("eos", self.eos), element(
            "pad_value", self.pad_value
        )


class Pieces(NamedTuple):
    """Row r holds the pieces from cuts[r] to cuts[r + 1], less `skips[r]` tokens at first."""

    documents: Ids
    counts: Ids
    cuts: Ids
    skips: Ids


class Arrangement:
    """Lays the documents on one line, and says where each row begins."""

    def __init__(self, sizes: Ids, packing: Packing, skip: int = 0) -> None:
        self._length, self._skip = packing.length, skip
        self._order: Ids | None = None
        if packing.strategy == "fit":
            self._order, cuts = _native.best_fit(sizes, packing.length)
            sizes = sizes[self._order]
        self.offsets = offsets_of(sizes)
        self.rows = -(-(int(self.offsets[-1]) - skip) // packing.length)
        if self._order is not None:
            self._starts, self.rows = self.offsets[cuts], len(cuts) - 1

    def pieces(self, rows: Ids) -> tuple[Pieces, Ids]:
        """Also each piece's place on the line."""
        if self._order is None:
            starts = rows * self._length + self._skip
            pieces = Pieces(*_native.cut_pieces(self.offsets, starts, starts + self._length))
            return pieces, pieces.documents
        places, *rest = _native.cut_pieces(self.offsets, self._starts[rows], self._starts[rows + 1])
        return Pieces(self._order.take(places), *rest), places


def packed_rows(
    pieces: Pieces, tokens: tuple[Array, Ids, Ids], length: int, specials: tuple[bytes, bytes]
) -> Record:
    """`tokens` has a start and a length for each piece's document."""
    _, counts, cuts, skips = pieces

    def write_tokens(out: Array, slots: Ids) -> None:
        _native.pack_tokens(out, slots, cuts, counts, skips, *tokens, *specials)

    def write_numbers(positions: bool, out: Array, slots: Ids) -> None:
        _native.pack_numbers(out, slots, cuts, counts, positions)

    shape = len(skips), length
    numbers = [
        Drawn(shape, _INT32, functools.partial(write_numbers, each)) for each in (False, True)
    ]
    return Record(_LAYOUT, [Drawn(shape, tokens[0].dtype, write_tokens), *numbers], len(skips))


class Packed(Source):
    """Keeps a few integers for each document, and takes its tokens from the parent when asked."""

    def __init__(self, parent: Source, packing: Packing) -> None:
        self._packing, found, dtypes = packing, [np.empty(0, np.int64)], set()
        for rows, columns in chunks(parent, "pack", located=True):
            name_row = functools.partial(parent.name_row, rows)
            values, _, lengths = flat_tokens(column_of(columns, packing.field), name_row)
            found.append(packing.sizes(lengths, name_row))
            dtypes |= {values.dtype} if values.size else set()
        self._dtype = np.result_type(*dtypes or [np.int64])
        self._specials = packing.specials(self._dtype)
        self._arrangement = Arrangement(np.concatenate(found), packing)
        self._checksum = digest(self._arrangement.offsets)
        super().__init__(self._arrangement.rows, parent)
        if packing.strategy == "fit" and parent.blocks():
            checks.warn(f"strategy='fit' joins documents from anywhere. {SCATTERED_READS}")

    def take(self, rows: Rows) -> Record:
        parent, packing = self.inputs[0], self._packing
        pieces, places = self._arrangement.pieces(rows.ids)
        documents = Rows.by_hand(pieces.documents)
        name_row = functools.partial(parent.name_row, documents)
        values, starts, lengths = flat_tokens(
            column_of(parent.take(documents), packing.field), name_row
        )
        if self._runs_user_code:
            offsets = self._arrangement.offsets
            before = offsets[places + 1] - offsets[places] - (packing.eos is not None)
            for row in np.flatnonzero(lengths != before)[:1].tolist():
                raise RuntimeError(
                    f"{name_row(row)} had {before[row]} tokens when it was packed, and now has "
                    f"{lengths[row]}. It must be the same every time; cache() makes it so"
                )
        tokens = cast(values, self._dtype, "the tokens"), starts, lengths
        return packed_rows(pieces, tokens, packing.length, self._specials)

    @functools.cached_property
    def _runs_user_code(self) -> bool:
        return any(node.user_code for node in self.walk())

    def blocks(self) -> Blocks | None:
        blocks = super().blocks()
        if blocks is None or self._packing.strategy == "fit":
            return None
        firsts = -(-self._arrangement.offsets[blocks.firsts] // self._packing.length)
        # A row may run on into the next block.
        return Blocks(firsts, max(1, blocks.window // 2))

    def locate(self, row: Rows) -> str:
        documents = Rows.by_hand(self._arrangement.pieces(row.ids)[0].documents)
        return f"which begins with {self.inputs[0].name_row(documents, 0)}"

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self._packing.describe()} {self._checksum}"
