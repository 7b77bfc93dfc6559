"""The options of `pack`, and what they mean for one document. Datasets and streams share them."""

import collections
import enum
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from feedline.batch.casting import cast
from feedline.batch.causal_lm import IGNORED, ROW_FIELDS
from feedline.batch.columns import Columns, Record, Slices, samples_of
from feedline.batch.structure import layout_of
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.datasets.documents import column_of, field_of
from feedline.datasets.node import Node

TooLong: TypeAlias = Literal["error", "truncate", "split"]
_LONGEST_ROW = 2**24
_LEAVE_LABELS = "pass carry={'labels': None}"


class Ending(enum.IntEnum):
    """What a field gets at an added `eos`. The kernel has the same numbers."""

    EOS = 0
    LAST_VALUE = 1
    EOS_IF_TRAINED_ON = 2


class Output(NamedTuple):
    """How the tokens, or a carried field, are written."""

    name: Any
    dtype: np.dtype[Any]
    eos: bytes
    pad: bytes
    ending: Ending

    def takes(self, stored: np.dtype[Any]) -> bool:
        """Whether the kernel can write values that have this dtype."""
        is_narrow = stored.kind in "iu" and stored.itemsize < 8
        return bool(stored == self.dtype or (is_narrow and self.dtype == np.int64))

    def __str__(self) -> str:
        return "the tokens" if self.name == "tokens" else f"the carried field {self.name!r}"


class Packing(NamedTuple):
    """The options of `pack`."""

    length: int
    field: Any
    strategy: str
    eos: int | None
    pad_value: Any
    carry: dict[Any, Any]
    too_long: str
    finds_labels: bool
    """Whether `labels` are carried if the documents have them, as no option names them."""

    @classmethod
    def checked(
        cls, length: Any, field: Any, strategy: str, eos: Any, pad: Any, carry: Any, too_long: str
    ) -> "Packing":
        if (length := checks.whole("length", length, 1)) > _LONGEST_ROW:
            raise ValueError(f"length={length} is over the limit of {_LONGEST_ROW}")
        _require_number("pad_value", pad, "iuf")
        eos = None if eos is None else checks.whole("eos", eos, None)
        checks.one_of("strategy", strategy, ("concat", "fit"))
        checks.one_of("too_long", too_long, ("error", "truncate", "split"))
        if too_long != "error" and strategy != "fit":
            raise ValueError(
                f"{too_long=} needs strategy='fit'. Under 'concat', long documents run on "
                "into the next row"
            )
        carried = _checked_carry(carry)
        finds_labels = "labels" not in (field, *(carry or ()))
        return cls(length, field, strategy, eos, pad, carried, too_long, finds_labels)

    def describe(self) -> str:
        """Labels that were found are not shown: a stream is described before it is read."""
        field = "" if self.field is None else f", {self.field!r}"
        eos = "" if self.eos is None else ", eos"
        too_long = "" if self.too_long == "error" else f", {self.too_long}"
        carry = f", carry {', '.join(sorted(map(repr, self.carry)))}" if self.carry else ""
        return f"pack({self.length}{field}, {self.strategy}{eos}{too_long}{carry})"

    def has_labels(self, sample: Any) -> bool:
        """Whether the document has `labels` to be found. A class's number or name is not those."""
        if not self.finds_labels:
            return False
        keys = sample if type(sample) is dict else getattr(layout_of(sample), "keys", ())
        return "labels" in keys and len(keys) > 1 and is_sequence(field_of(sample, "labels"))

    def with_labels(self, has_labels: bool) -> "Packing":
        """The options for documents that have been found to have labels, or to have none."""
        return self._replace(carry={**self.carry, "labels": IGNORED}) if has_labels else self

    @property
    def names(self) -> tuple[Any, ...]:
        """The fields that are packed, as the rows name them."""
        return "tokens", *self.carry

    def sizes(self, lengths: Ids, name_row: Callable[[int], str]) -> Ids:
        """How many tokens each document has, with its `eos`."""
        sizes = lengths + (self.eos is not None)
        if self.too_long == "error" and self.count_too_long(sizes):
            row = int(np.argmax(sizes > self.length))
            raise ValueError(
                f"{name_row(row)} has {sizes[row]} tokens{' with eos' * (self.eos is not None)}, "
                f"too many for a row of {self.length}. Use strategy='concat', raise the length, "
                "or pass too_long='truncate' or 'split'"
            )
        return sizes

    def count_too_long(self, sizes: Ids) -> int:
        return int(np.count_nonzero(sizes > self.length)) if self.strategy == "fit" else 0

    def output(self, number: int, dtype: np.dtype[Any]) -> Output:
        """Of the field at that place in `names`, whose values have this dtype."""
        name, pad, pad_name, ending = "tokens", self.pad_value, "pad_value", Ending.EOS
        if number:
            name = self.names[number]
            pad, pad_name = self.carry[name], f"carry[{name!r}]"
            ending = Ending.EOS_IF_TRAINED_ON if name == "labels" else Ending.LAST_VALUE
            if dtype.kind == "u" and dtype.itemsize < 8 and pad < 0:  # as labels copied from tokens
                dtype = np.dtype(np.int64)

        def element(name: str, value: Any) -> bytes:
            advice = f"Give {'that field' if number else 'the tokens'} a wider dtype"
            return cast(np.asarray(value), dtype, name, advice=advice).tobytes()

        eos = b""
        if self.eos is not None:
            eos = bytes(dtype.itemsize) if ending is Ending.LAST_VALUE else element("eos", self.eos)
        return Output(name, dtype, eos, element(pad_name, pad), ending)

    def columns_of(self, columns: Columns) -> list[Slices | list[Any]]:
        """The tokens of some documents, and then each carried field."""
        if self.carry and not isinstance(columns, Record):
            columns = list(samples_of(columns))
            self._require_fields(columns[0])
        return [column_of(columns, field) for field in (self.field, *self.carry)]

    def _require_fields(self, sample: Any) -> None:
        if type(sample) is not dict and layout_of(sample) is None:
            raise ValueError(
                f"carry names {list(self.carry)}, but the samples have no fields: one is "
                f"{checks.brief(sample)}. Return a dict from the map"
            )


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def kinds_of(number: int) -> str:
    """The dtype kinds that the field at that place may have. Only a carried one may be a mask."""
    return "biuf" if number else "iuf"


def unequal_lengths(document: str, name: Any, tokens: int, values: int) -> ValueError:
    return ValueError(
        f"{document} has {tokens} tokens, but {values} values in {name!r}. "
        "A carried field needs one value for each token"
        + (f". To leave them behind, {_LEAVE_LABELS}" if name == "labels" else "")
    )


def partly_labelled(document: str, has_labels: bool) -> ValueError:
    return ValueError(
        f"{document} has {'labels' if has_labels else 'no labels'}, unlike the documents before "
        f"it. Give labels to all of them, or to train on every token {_LEAVE_LABELS}"
    )


def _require_number(name: str, value: Any, kinds: str) -> None:
    if np.ndim(value) or np.asarray(value).dtype.kind not in kinds:
        raise TypeError(f"{name} must be a number, not {checks.brief(value)}")


def _checked_carry(carry: Any) -> dict[Any, Any]:
    if not isinstance(carry, Mapping | None):
        raise TypeError(
            "carry takes each field's value on padding, as in {'labels': -100}, "
            f"not {checks.brief(carry)}"
        )
    carried = dict(carry or {})
    if carried.get("labels") is None:
        carried.pop("labels", None)
    for name, pad in carried.items():
        if name in ROW_FIELDS:
            raise ValueError(f"cannot carry {name!r}, as packed rows have their own. Rename it")
        _require_number(f"carry[{name!r}]", pad, "biuf")
    return carried


def cut_documents(root: Node) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for node in {id(node): node for node in root.walk()}.values():
        counts.update(node.cut_documents())
    return counts
