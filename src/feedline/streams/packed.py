"""A stream's documents packed into rows, a group of documents at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import Columns, Record, Slices, offsets_of, samples_of
from feedline.common.tensors import Ids
from feedline.datasets.documents import flat_tokens
from feedline.datasets.node import Node
from feedline.datasets.pack.arrangement import Arrangement, PackedField, packed_rows
from feedline.datasets.pack.documents import as_runs
from feedline.datasets.pack.options import Packing, kinds_of, partly_labelled
from feedline.plan.randomness import derive
from feedline.plan.records import Piece, Records, Values
from feedline.plan.state import fingerprint
from feedline.plan.stream_position import State
from feedline.plan.task import Rows
from feedline.streams import changes
from feedline.streams.blocks import Block, BlockIterator
from feedline.streams.context import Context
from feedline.streams.documents import Documents
from feedline.streams.node import PartState, Producer, StreamNode
from feedline.streams.passes import open_made

# How many rows' worth of tokens are arranged together. Saved states depend on these.
_ROWS_AT_ONCE = {"concat": 8, "fit": 256}
_MOST_AWAITED = 4096
_START: State = {"tokens": 0, "rows": 0, "dtype": None}


class Packed(Producer):
    """Packs each part of its input by itself, so it has the same parts.

    Its state holds no tokens, but the position from which to read the "documents" again, how many
    of their "tokens" earlier rows took, and how many "rows" of the group are gone.
    """

    name = "the pack"

    def __init__(self, parent: StreamNode, packing: Packing) -> None:
        super().__init__(Documents(parent, packing))
        inner, self.packing = parent.producer, packing
        self.parts, self.most_lanes = inner.parts, inner.most_lanes
        self.epoch_size, self.window = inner.epoch_size, inner.window
        self.can_change = inner.can_change
        self._too_long: dict[Any, int] = {}
        """For each part of each lane, the most documents longer than a row in any pass."""

    @property
    def staged_inputs(self) -> Sequence[Node]:
        return self.inputs

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        if context.part is not None:
            context = context._replace(seed=derive(context.seed, "part", context.part))
        documents = open_made(self.inputs[0], context, state and state["documents"])
        note = functools.partial(_keep_highest, self._too_long, (context.part, context.lane))
        return _Packer(documents, self.packing, state, note, context.in_order)

    def outline(self) -> dict[str, Any]:
        options = fingerprint(self.packing.describe())
        return {"options": options, "input": changes.outline(self.inputs[0])}

    def migrate(self, context: Context, at: PartState, outline: State, until: float) -> PartState:
        try:
            moved = changes.migrate_input(self, context, at, outline, until, "documents")
        except changes.SourceNeeded:
            if self.packing.strategy == "fit" or not at.own["tokens"]:
                raise
            # The rest of the document that is partly delivered goes with its source.
            own, start = at.own, at.own["documents"]
            after = start | {"done": own["until"] - start["index"], "skip": 0}
            own = own | {"documents": after, "tokens": 0, "until": 0}
            return self.migrate(context, at._replace(own=own), outline, until)
        return moved._replace(own=moved.own and _START | moved.own)

    def cut_documents(self) -> Mapping[str, int]:
        return {self.packing.too_long: sum(list(self._too_long.values()))}

    def describe(self) -> str:
        return f"{self.inputs[0].inputs[0].describe()}.{self.packing.describe()}"


def _keep_highest(counts: dict[Any, int], key: Any, count: int) -> None:
    counts[key] = max(counts.get(key, 0), count)


class _Rows(Piece):
    """The rows of one arrangement. They are written straight into their batches."""

    def __init__(self, arranged: Arrangement, fields: list[PackedField], length: int) -> None:
        self._arranged, self._fields, self._length = arranged, fields, length

    def gather(self, pieces: Sequence[Self], which: Ids, rows: Ids) -> Values:
        spans = self._arranged.spans[rows]
        return Values(packed_rows(self._arranged, spans, self._fields, self._length))


class _Packer(BlockIterator[Records]):
    """One pass, or one part of it. Documents stay in their iterator's buffer until used."""

    def __init__(
        self,
        documents: BlockIterator[Rows],
        packing: Packing,
        state: State | None,
        note_too_long: Callable[[int], None],
        in_order: bool,
    ) -> None:
        super().__init__(state)
        own = state or _START
        self.inputs, self._documents, self._packing = [documents], documents, packing
        self._note_too_long, self._in_order = note_too_long, in_order
        self._skip, self._too_long = own["tokens"], own.get("too long", 0)
        """How many tokens earlier rows took, and how many earlier documents were too long."""
        self._dtypes = [own["dtype"], *own.get("carried dtypes", ())]
        self._width = 0
        """How many fields the documents have. The first one that is read decides that."""
        self._group: int | None = own.get("held")
        """How many documents the first group has, if that is partly delivered."""
        self._lengths: Ids = np.empty(0, np.int64)
        """Those of the first documents in the buffer."""
        self._usual = 1
        """How many documents the latest group took."""
        self.skipping(own["rows"])

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        packing, documents, is_fit = self._packing, self._documents, self._packing.strategy == "fit"
        is_fixed = is_fit or self._in_order or self._dtypes[0] is None
        group_rows = max(_ROWS_AT_ONCE[packing.strategy], 0 if is_fixed else rows)
        count, is_whole = self._hold(group_rows * packing.length + self._skip, wait)
        is_last = not is_whole and documents.has_ended
        # After an error, "fit" would arrange other rows than the next attempt does.
        may_cut = is_whole or is_last or (not is_fit and (documents.error or not is_fixed))
        sizes = self._lengths[:count] + (packing.eos is not None)
        tokens = int(sizes.sum()) - self._skip
        if not may_cut or tokens < (1 if is_fit or is_last else packing.length):
            return documents.stalled()
        return self._arranged(documents.peek(count), sizes, is_last)

    def _hold(self, tokens: int, wait: bool) -> tuple[int, bool]:
        """How many documents hold so many tokens, or else how many there are, and which it is."""
        packing, documents = self._packing, self._documents
        while True:
            sizes = self._lengths + (packing.eos is not None)
            if packing.too_long == "truncate":
                sizes = np.minimum(sizes, packing.length)
            ends, known = sizes.cumsum(), len(sizes)
            total = ends.item(-1) if known else 0
            if self._group and known >= self._group:
                return self._group, True
            if total >= tokens and not self._group:
                return int(ends.searchsorted(tokens)) + 1, True
            # It waits for half of the documents that seem to be lacking, so as not to overshoot.
            lacking = (tokens - total) * known // total if total else known or self._usual
            more = 1 if self._in_order else min(max(1, lacking // 2), _MOST_AWAITED)
            if (ready := documents.ready(known + more, wait)) == known:
                return known, False
            if not self._measure(documents.peek(ready).data.pick(slice(known, None))):
                return known, False

    def _measure(self, rows: Rows) -> bool:
        """Adds the documents' lengths, up to one that has other fields. False if there are none."""
        widths, lengths = np.empty((2, len(rows.ids)), np.int64)
        for piece, places in rows.records.gathered():
            where = slice(None) if places is None else places
            widths[where], lengths[where] = _measures(piece.columns(None))
        self._width = self._width or widths.item(0)
        others = (widths != self._width).nonzero()[0]
        stop = others.item(0) if len(others) else len(widths)
        if not stop:
            has_labels = self._width == len(self._packing.names)
            self._documents.error = partly_labelled(f"sample {rows.ids[0]}", has_labels)
            self._documents.has_ended = False
        self._lengths = np.concatenate([self._lengths, lengths[:stop]])
        return bool(stop)

    def _arranged(self, documents: Block[Rows], sizes: Ids, is_last: bool) -> Block[Records]:
        packing = self._packing.with_labels(self._width > len(self._packing.names))
        kept, skip, length = sizes.nonzero()[0], self._skip, packing.length
        arranged = Arrangement.of(sizes[kept], packing, skip)
        fields = self._fields(documents.data.records.pick(kept).columns(), packing, arranged)
        dtype, *carried = self._dtypes
        shared = {"dtype": dtype} | ({"carried dtypes": carried} if carried else {})
        count, offsets, after = len(arranged.spans), arranged.offsets, documents.after
        if packing.strategy == "fit":
            too_long = self._too_long, self._too_long + packing.count_too_long(sizes)
            self._note_too_long(too_long[1])
            self._too_long, used, note_rows = too_long[1], documents.size, np.zeros_like(sizes)
            state = functools.partial(_after_fit, shared, after, used, count, too_long)
        else:
            count = count if is_last else (offsets.item(-1) - skip) // length
            taken = np.concatenate([[0], kept + 1])
            state = functools.partial(_after_concat, shared, after, offsets, taken, skip, length)
            stop = min(skip + count * length, offsets.item(-1))
            whole = int(offsets.searchsorted(stop, "right")) - 1
            used = documents.size if is_last else taken.item(whole)
            self._skip = stop - offsets.item(whole)
            note_rows = (offsets_of(sizes)[:-1] - skip) // length
        notes: dict[int, list[Any]] = {}
        for document, skipped in documents.data.records.notes_by_row().items():
            if (row := note_rows.item(document)) >= 0 and (row < count or is_last):
                notes.setdefault(min(row, count - 1), []).extend(skipped)
        self._documents.drop(used)
        self._lengths, self._usual, self._group = self._lengths[used:], documents.size, None
        return Block(Records.of(_Rows(arranged, fields, length), count, notes), count, state)

    def _fields(
        self, columns: Columns, packing: Packing, arranged: Arrangement
    ) -> list[PackedField]:
        """The first values that a field has decide its dtype."""
        count, fields = len(packing.names), []
        self._dtypes = self._dtypes[:count] + [None] * (count - len(self._dtypes))
        each_field: Any = (
            columns.fields if isinstance(columns, Record) else zip(*samples_of(columns))
        )
        for number, column in enumerate(each_field):
            column = as_runs(column if isinstance(column, Slices) else list(column), number, str)
            values, starts, lengths = flat_tokens(column, str, kinds_of(number))
            if self._dtypes[number] is None and lengths.any():
                self._dtypes[number] = column.dtype.name
            output = packing.output(number, np.dtype(self._dtypes[number] or np.int64))
            if not output.takes(values.dtype):
                values = cast(values, output.dtype, output, advice="Give all documents one dtype")
            fields.append(PackedField(output, values, arranged.in_order(starts)))
        return fields

    def drop(self, rows: int) -> None:
        super().drop(rows)
        if not self._in_order:  # The next group is read as this one goes out.
            self._documents.ready(self._usual, False)


def _measures(columns: Columns) -> tuple[Any, Any]:
    """Each document's numbers of fields and of tokens. Unlike documents come as samples."""
    if isinstance(columns, Record) and isinstance(columns.fields[0], Slices):
        return len(columns.fields), columns.fields[0].lengths
    documents = list(samples_of(columns))
    return list(map(len, documents)), [len(each[0]) for each in documents]


def _after_concat(
    shared: State,
    after: Callable[[int], State],
    offsets: Ids,
    taken: Ids,
    skip: int,
    length: int,
    rows: int,
) -> State:
    """`taken` says how many documents lie before each offset, as empty ones have none."""
    stop = min(skip + rows * length, offsets.item(-1))
    whole = int(offsets.searchsorted(stop, "right")) - 1
    tokens = stop - offsets.item(whole)
    state = shared | {"documents": after(taken.item(whole)), "tokens": tokens, "rows": 0}
    if not tokens:
        return state
    return state | {"until": changes.records_before(after(taken.item(whole + 1)))}


def _after_fit(
    shared: State,
    after: Callable[[int], State],
    documents: int,
    count: int,
    too_long: tuple[int, int],
    rows: int,
) -> State:
    """The group has `count` rows. `too_long` counts such documents before it and after it."""
    is_over = rows == count
    state = shared | {"tokens": 0, "rows": rows % count}
    if cut := too_long[1] if is_over else too_long[0]:
        state["too long"] = cut
    if is_over:
        return state | {"documents": after(documents)}
    until = changes.records_before(after(documents))
    return state | {"documents": after(0), "until": until, "held": documents}
