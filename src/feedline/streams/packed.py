"""A stream's documents packed into rows, a few rows at a time."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import samples_of
from feedline.common.tensors import Array
from feedline.datasets.documents import joined_tokens
from feedline.datasets.pack.arrangement import Arrangement, PackedField, packed_rows
from feedline.datasets.pack.options import CutsDocuments, Packing, partly_labelled
from feedline.plan.randomness import derive
from feedline.streams.iterator import SampleIterator, SamplePosition
from feedline.streams.node import PassOptions, Producer, StreamNode

# How many rows' worth of tokens are arranged together. Saved states depend on these.
_ROWS_AT_ONCE = {"concat": 8, "fit": 256}


class Packed(Producer, CutsDocuments):
    """Packs each part of its input by itself, so it has the same parts."""

    name = "pack"

    def __init__(self, parent: StreamNode, packing: Packing) -> None:
        super().__init__(parent)
        inner, self._packing = parent.producer, packing
        self.parts, self.most_ranks = inner.parts, inner.most_ranks
        self.epoch_size, self.window = inner.epoch_size, inner.window
        self._too_long: dict[int | None, int] = {}
        """For each part, the most documents longer than a row that any pass has met."""

    def open(self, options: PassOptions) -> "_Packer":
        if options.part is not None:
            options = options._replace(seed=derive(options.seed, "part", options.part))
        note = functools.partial(_keep_highest, self._too_long, options.part)
        return _Packer(SampleIterator(self.inputs[0], options), self._packing, note)

    def cut_documents(self) -> Mapping[str, int]:
        return {self._packing.too_long: sum(list(self._too_long.values()))}

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self._packing.describe()}"


def _keep_highest(counts: dict[int | None, int], part: int | None, count: int) -> None:
    counts[part] = max(counts.get(part, 0), count)


class _Packer:
    """One pass. Its state holds no tokens, but the position from which to read them again."""

    def __init__(
        self, documents: SampleIterator, packing: Packing, note_too_long: Callable[[int], None]
    ) -> None:
        self._documents, self._packing, self._note_too_long = documents, packing, note_too_long
        self._has_labels: bool | None = None
        """The first document that is read decides it."""
        self._begin(0, 0, [None] * len(packing.names), 0)

    def _begin(self, skip: int, given: int, dtypes: list[str | None], too_long: int) -> None:
        self._start = self._documents.position
        """Where the held documents begin."""
        self._skip, self._given, self._dtypes = skip, given, dtypes
        """How many of their tokens earlier rows took, and how many of their rows are gone."""
        self._too_long = too_long
        """How many documents before the held ones were longer than a row."""
        self._held: list[tuple[SamplePosition, list[Array]]] = []
        self._rows: collections.deque[Any] = collections.deque()
        self._end: Exception | None = None
        """What follows the rows: StopIteration, or an error."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._rows:
            if self._end:
                end, self._end = self._end, StopIteration()
                raise end
            if self._held:
                self._carry_over()
            self._end = self._read()
            if self._held:
                self._arrange()
        self._given += 1
        return self._rows.popleft()

    def state_dict(self) -> dict[str, Any]:
        start, (dtype, *carried) = self._documents.saved(self._start), self._dtypes
        state = {"documents": start, "tokens": self._skip, "rows": self._given, "dtype": dtype}
        optional = {"carried dtypes": carried, "too long": self._too_long}
        return state | {key: value for key, value in optional.items() if value}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._documents.load_state_dict(state["documents"])
        dtypes = [state["dtype"], *state.get("carried dtypes", [None] * len(self._packing.carry))]
        self._begin(state["tokens"], state["rows"], dtypes, state.get("too long", 0))

    def _read(self) -> Exception | None:
        """Holds enough documents for the next rows. Returns what stopped it sooner."""
        packing, documents = self._packing, self._documents
        extra = packing.eos is not None
        wanted = _ROWS_AT_ONCE[packing.strategy] * packing.length + self._skip
        wanted -= sum(len(fields[0]) + extra for _, fields in self._held)

        def name(_: int = 0) -> str:
            block, skip = documents.position
            return f"a document near record {block.index + skip}"

        try:
            while wanted > 0:
                before, document = documents.position, next(documents)
                if (has_labels := packing.has_labels(document)) is not self._has_labels:
                    if self._has_labels is not None:
                        raise partly_labelled(name(), has_labels)
                    self._has_labels = has_labels
                    self._packing = packing = packing.with_labels(has_labels)
                    self._dtypes = [*self._dtypes, None][: len(packing.names)]
                fields = packing.fields_of(document, name)
                if (size := len(fields[0]) + extra) > packing.length:
                    packing.sizes(np.array([size - extra]), name)
                    size = packing.length if packing.too_long == "truncate" else size
                if size:
                    self._held.append((before, fields))
                    wanted -= size
        except StopIteration:
            return StopIteration()
        except Exception as error:
            return error
        return None

    def _arrange(self) -> None:
        packing = self._packing
        joined = [joined_tokens(list(each)) for each in zip(*(held for _, held in self._held))]
        _, starts, lengths = joined[0]
        sizes = packing.sizes(lengths, str)
        self._too_long_with_held = self._too_long + packing.count_too_long(sizes)
        self._note_too_long(self._too_long_with_held)
        arranged = Arrangement.of(sizes, packing, self._skip)
        self._offsets, spans = arranged.offsets, arranged.spans
        if packing.strategy == "concat" and not isinstance(self._end, StopIteration):
            spans = spans[: (int(self._offsets[-1]) - self._skip) // packing.length]
        fields, starts = [], arranged.in_order(starts)
        for number, (values, _, _) in enumerate(joined):
            if self._dtypes[number] is None and values.size:
                self._dtypes[number] = values.dtype.name
            output = packing.output(number, np.dtype(self._dtypes[number] or np.int64))
            values = cast(values, output.dtype, output, advice="Give all documents one dtype")
            fields.append(PackedField(output, values, starts))
        self._rows += samples_of(
            packed_rows(arranged, spans[self._given :], fields, packing.length)
        )

    def _carry_over(self) -> None:
        """Drops the documents whose tokens have all gone out."""
        first, used = len(self._held), self._skip + self._given * self._packing.length
        if self._packing.strategy == "concat":
            first = int(np.searchsorted(self._offsets, used, side="right")) - 1
        self._given, self._skip, self._start = 0, 0, self._documents.position
        self._too_long = self._too_long_with_held
        if first < len(self._held):
            self._start, self._skip = self._held[first][0], used - int(self._offsets[first])
        del self._held[:first]
