"""A stream's records, as references into the pieces in which they were read or made.

Windows, mixes and steps move only the references. The values are first touched when a batch is
collated, in the workers.
"""

import abc
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline import _native
from feedline.batch.columns import Columns, copied, interleave, picked, settled
from feedline.common.tensors import Ids

_ROW_BITS = 28
_SERIALS, _MOST_SERIALS = itertools.count(), 2 ** (63 - _ROW_BITS) - 2


class Piece(abc.ABC):
    """Some consecutive records, in whatever form their source holds them."""

    kind: Hashable = None
    """Pieces of one kind are gathered together. One without a kind is gathered by itself."""
    serial = 0
    """Given out when records first refer to it. A gathered piece has none, and may be pickled."""

    @abc.abstractmethod
    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "Piece":
        """The piece of row `rows[i]` of `pieces[which[i]]`, for each i. It is `pieces[0]`."""

    def columns(self, node: Any) -> Columns:
        """The values of a gathered piece. `node` is the one that the records belong to."""
        raise NotImplementedError

    def locate(self, node: Any) -> str | None:
        """Where the first row of a gathered piece comes from."""
        return None

    def compact(self) -> "Piece":
        """A gathered piece that holds only its own rows' values, and can be pickled."""
        return self


class Values(Piece):
    """Records that are columns already, or a list of the user's samples."""

    def __init__(self, values: Columns) -> None:
        self.values = values
        self.kind: Hashable = list if type(values) is list else None

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> "Values":
        if self.kind is None:
            return Values(picked(self.values, rows))
        lists: list[Any] = [each.values for each in pieces]
        return Values(_native.pick_items(lists, which, rows))

    def columns(self, node: Any) -> Columns:
        return self.values

    def compact(self) -> "Values":
        return Values(copied(settled(self.values)))


@dataclasses.dataclass(slots=True)
class Records:
    """Each reference is a piece's serial number in its high bits, and a row in the others."""

    refs: Ids
    pieces: Mapping[int, Piece]
    notes: Mapping[int, Sequence[Any]]
    """By reference, the bad records that were left out next to that one."""

    @classmethod
    def of(
        cls,
        piece: Piece,
        stop: int,
        notes: Mapping[int, Sequence[Any]] | None = None,
        first: int = 0,
    ) -> Self:
        """A piece's rows from `first` up to `stop`. `notes` are by row."""
        if stop > 2**_ROW_BITS:
            raise ValueError(f"{stop} rows are too many for one block. Write smaller row groups")
        serial = piece.serial = piece.serial or 1 + next(_SERIALS) % _MOST_SERIALS
        base = serial << _ROW_BITS
        by_ref = {base + row: each for row, each in notes.items()} if notes else {}
        return cls(np.arange(base + first, base + stop, dtype=np.int64), {serial: piece}, by_ref)

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> "Records":
        return cls.among(parts, np.concatenate([part.refs for part in parts]))

    @classmethod
    def among(cls, parts: Sequence["Records"], refs: Ids) -> "Records":
        """The records with these references, each of which one of the parts holds."""
        pieces: dict[int, Piece] = {}
        notes: dict[int, Sequence[Any]] = {}
        for part in parts:
            pieces |= part.pieces
            notes |= part.notes
        return cls(refs, pieces, notes)

    def __len__(self) -> int:
        return len(self.refs)

    def pick(self, which: slice | Ids) -> "Records":
        return Records(self.refs[which], self.pieces, self.notes)

    __getitem__ = pick

    def notes_by_row(self) -> dict[int, Sequence[Any]]:
        rows = np.isin(self.refs, list(self.notes)).nonzero()[0].tolist() if self.notes else ()
        return {row: self.notes[self.refs.item(row)] for row in rows}

    def gathered(self) -> list[tuple[Piece, Ids | None]]:
        """One piece for each kind, with the places of its rows. Those are None if it has all."""
        serials, which, rows = _native.split_bits(self.refs, _ROW_BITS)
        pieces = [self.pieces[serial] for serial in serials]
        kinds: dict[Hashable, list[int]] = {}
        for number, piece in enumerate(pieces):
            kinds.setdefault(piece.kind or number, []).append(number)
        if len(kinds) == 1:
            return [(pieces[0].gather(pieces, which, rows), None)]
        found: list[tuple[Piece, Ids | None]] = []
        for numbers in kinds.values():
            renumbered = np.full(len(pieces), -1, np.int64)
            renumbered[numbers] = range(len(numbers))
            own, group = renumbered[which], [pieces[number] for number in numbers]
            places = (own >= 0).nonzero()[0]
            found.append((group[0].gather(group, own[places], rows[places]), places))
        return found

    def columns(self, node: Any = None) -> Columns:
        if not len(self):
            return []
        parts, slots = zip(*((piece.columns(node), places) for piece, places in self.gathered()))
        return parts[0] if len(parts) == 1 else interleave(parts, slots, len(self))

    def locate(self, node: Any) -> str | None:
        return self.pick(slice(1)).gathered()[0][0].locate(node)

    def compact(self) -> "Records":
        """The same records, which no longer keep the rest of their pieces alive."""
        return _scattered(*self.__reduce__()[1])

    def __reduce__(self) -> Any:
        return _scattered, ([(piece.compact(), at) for piece, at in self.gathered()], len(self))


def _scattered(parts: Sequence[tuple[Piece, Ids | None]], count: int) -> Records:
    refs, each = np.empty(count, np.int64), []
    for piece, places in parts:
        each.append(Records.of(piece, count if places is None else len(places)))
        refs[slice(None) if places is None else places] = each[-1].refs
    return Records.among(each, refs)
