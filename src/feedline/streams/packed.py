"""A stream's documents packed into rows, a few rows at a time."""

import collections
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.columns import samples_of
from feedline.common.tensors import Array
from feedline.datasets.documents import as_tokens, field_of, flat_tokens
from feedline.datasets.packed import Arrangement, Packing, packed_rows
from feedline.plan.randomness import derive
from feedline.streams.iterator import SampleIterator, SamplePosition
from feedline.streams.node import PassOptions, Producer, StreamNode

# How many rows' worth of tokens are arranged together. Saved states depend on these.
_ROWS_AT_ONCE = {"concat": 8, "fit": 256}


class Packed(Producer):
    """Packs each part of its input by itself, so it has the same parts."""

    name = "pack"

    def __init__(self, parent: StreamNode, packing: Packing) -> None:
        super().__init__(parent)
        inner, self._packing = parent.producer, packing
        self.parts, self.most_ranks = inner.parts, inner.most_ranks
        self.epoch_size, self.window = inner.epoch_size, inner.window

    def open(self, options: PassOptions) -> "_Packer":
        if options.part is not None:
            options = options._replace(seed=derive(options.seed, "part", options.part))
        return _Packer(SampleIterator(self.inputs[0], options), self._packing)

    def describe(self) -> str:
        return f"{self.inputs[0].describe()}.{self._packing.describe()}"


class _Packer:
    """One pass. Its state holds no tokens, but the position from which to read them again."""

    def __init__(self, documents: SampleIterator, packing: Packing) -> None:
        self._documents, self._packing = documents, packing
        self._begin(0, 0, None)

    def _begin(self, skip: int, given: int, dtype: str | None) -> None:
        self._start = self._documents.position
        """Where the held documents begin."""
        self._skip, self._given, self._dtype = skip, given, dtype
        """How many of their tokens earlier rows took, and how many of their rows are gone."""
        self._held: list[tuple[SamplePosition, Array]] = []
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
        start = self._start.saved()
        return {"documents": start, "tokens": self._skip, "rows": self._given, "dtype": self._dtype}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._documents.load_state_dict(state["documents"])
        self._begin(state["tokens"], state["rows"], state["dtype"])

    def _read(self) -> Exception | None:
        """Holds enough documents for the next rows. Returns what stopped it sooner."""
        packing, documents = self._packing, self._documents
        extra = packing.eos is not None
        wanted = _ROWS_AT_ONCE[packing.strategy] * packing.length + self._skip
        wanted -= sum(len(tokens) + extra for _, tokens in self._held)

        def name(_: int = 0) -> str:
            block, skip = documents.position
            return f"a document near record {block.index + skip}"

        try:
            while wanted > 0:
                before = documents.position
                tokens = as_tokens(field_of(next(documents), packing.field), name)
                if len(tokens) + extra > packing.length:
                    packing.sizes(np.array([len(tokens)]), name)
                if len(tokens) + extra:
                    self._held.append((before, tokens))
                    wanted -= len(tokens) + extra
        except StopIteration:
            return StopIteration()
        except Exception as error:
            return error
        return None

    def _arrange(self) -> None:
        packing = self._packing
        values, starts, lengths = flat_tokens([tokens for _, tokens in self._held], str)
        if self._dtype is None and values.size:
            self._dtype = values.dtype.name
        dtype = np.dtype(self._dtype or np.int64)
        arranged = Arrangement.of(packing.sizes(lengths, str), packing, self._skip)
        self._offsets, spans = arranged.offsets, arranged.spans
        if packing.strategy == "concat" and not isinstance(self._end, StopIteration):
            spans = spans[: (int(self._offsets[-1]) - self._skip) // packing.length]
        values = cast(values, dtype, "the tokens", advice="Give all documents one dtype")
        how = arranged.in_order(starts), packing.length, packing.specials(dtype)
        self._rows += samples_of(packed_rows(self._offsets, spans[self._given :], values, *how))

    def _carry_over(self) -> None:
        """Drops the documents whose tokens have all gone out."""
        first, used = len(self._held), self._skip + self._given * self._packing.length
        if self._packing.strategy == "concat":
            first = int(np.searchsorted(self._offsets, used, side="right")) - 1
        self._given, self._skip, self._start = 0, 0, self._documents.position
        if first < len(self._held):
            self._start, self._skip = self._held[first][0], used - int(self._offsets[first])
        del self._held[:first]
