"""`fl.tokenize`, and its transform."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, overload

import numpy as np

from feedline.batch.columns import Columns, Record, Slices, interleave, samples_of
from feedline.batch.structure import Layout, layout_of
from feedline.batch.transpose import transpose
from feedline.common import checks
from feedline.common.errors import unskippable
from feedline.datasets.dataset import Dataset
from feedline.datasets.node import Node, Transform
from feedline.plan.task import Rows
from feedline.streams.combine import as_node, as_public
from feedline.streams.stream import Stream
from feedline.text.encoder import Encoder, encoder_of


@overload
def tokenize(ds: Dataset, tokenizer: Any, field: Any = "text", **options: Any) -> Dataset: ...
@overload
def tokenize(ds: Stream, tokenizer: Any, field: Any = "text", **options: Any) -> Stream: ...
@overload
def tokenize(
    ds: object, tokenizer: Any, field: Any = "text", **options: Any
) -> Dataset | Stream: ...
def tokenize(  # type: ignore[misc]
    ds: Any,
    tokenizer: Any,
    field: Any = "text",
    *,
    into: str = "tokens",
    add_special_tokens: bool = False,
) -> Dataset | Stream:
    """The dataset or stream with one field's text turned into the tokenizer's own ids, lazily.

    The ids are lists of ints in samples, and int64 in batches.

    ds: the dataset or stream.
    tokenizer: a tokenizer of `tokenizers` or `transformers`, a model's name on the Hugging Face
        Hub, or the path of a tokenizer.json or of its folder.
    field: the key or tuple index of the text. Samples that are strings are the text themselves.
    into: the key of the ids, which take the place of the text. A tuple keeps its index.
    add_special_tokens: add what the tokenizer puts around a text, such as [CLS] and [SEP].
    """
    node, into = as_node(ds), checks.field_name("into", into)
    special = checks.flag("add_special_tokens", add_special_tokens)
    return as_public(node.transformed(Tokenize(encoder_of(tokenizer, special), field, into)))


class Tokenize(Transform):
    """Replaces one field's text with its ids."""

    def __init__(self, encoder: Encoder, field: Any, into: str) -> None:
        self._encoder, self._field, self._into = encoder, field, into
        self.name = f"tokenize({encoder.digest}, {field!r}, {into!r})"
        self.user_code, self.decodes = encoder.user_code, not encoder.user_code
        self.writes, self.removes = into, field

    def arguments(self) -> Any:
        return self._encoder.tokenizer if self.user_code else self.name

    def apply(self, parent: Node, rows: Rows) -> Columns:
        columns = parent.take(rows)
        if isinstance(columns, Record) and self._field not in columns.layout.keys:
            raise unskippable(self._missing_field(columns))
        if isinstance(columns, Record | Slices):
            return self._replaced(columns, parent, rows)
        # The samples may differ in their other fields, as those of two corpora do.
        samples, parts, slots = list(samples_of(columns)), [], []
        places_by_layout = collections.defaultdict(list)
        for place, sample in enumerate(samples):
            places_by_layout[layout_of(sample)].append(place)
        for places in places_by_layout.values():
            alike = [samples[place] for place in places]
            slots.append(slot := np.array(places, np.int64))
            own = transpose(alike, "tokenize", True) or alike
            parts.append(self._replaced(own, parent, rows.pick(slot)))
        return parts[0] if len(parts) == 1 else interleave(parts, slots, len(samples))

    def _missing_field(self, columns: Record) -> KeyError:
        fields = list(columns.layout.keys)
        return KeyError(f"tokenize has field={self._field!r}, but the fields are {fields}")

    def _replaced(self, columns: Columns, parent: Node, rows: Rows) -> Columns:
        if not isinstance(columns, Record):
            return self._ids(columns, parent, rows)
        kind, keys = columns.layout
        if self._field not in keys:
            raise checks.blame(self._missing_field(columns), f"on {parent.name_row(rows, 0)}")
        place, fields = keys.index(self._field), list(columns.fields)
        if issubclass(kind, Mapping):
            if self._into in keys and self._into != self._field:
                problem = f"the samples have a field {self._into!r} already. Give another into="
                raise unskippable(ValueError(problem))
            keys = (*keys[:place], self._into, *keys[place + 1 :])
        fields[place] = self._ids(fields[place], parent, rows)
        return Record(Layout(kind, keys), fields, columns.count)

    def _ids(self, texts: Columns, parent: Node, rows: Rows) -> Slices:
        blame = functools.partial(_blame, parent, rows)
        if not (isinstance(texts, Slices) and texts.form == "str"):
            values = list(samples_of(texts))
            for row, value in enumerate(values):
                if not isinstance(value, str):
                    raise blame(row, TypeError(f"it holds {checks.brief(value)}, not text"))
            texts = Slices.from_strings(values, "str")
        return self._encoder.encode(texts, blame)


def _blame(parent: Node, rows: Rows, row: int, error: Exception) -> Exception:
    problem = str(error)
    if isinstance(error, UnicodeDecodeError):
        problem = f"it has a lone surrogate or is not UTF-8, at its byte {error.start}"
    kind = TypeError if isinstance(error, TypeError) else ValueError
    failure = kind(f"cannot tokenize {parent.name_row(rows, row)}: {problem}")
    failure.add_note("Filter such samples out first, or pass on_error=fl.Skip(n)")
    return failure
