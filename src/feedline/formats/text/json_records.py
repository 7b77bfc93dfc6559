"""Parses JSON records into columns, for a stream and by index alike."""

import contextlib
import copy
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from feedline import _native
from feedline.batch.columns import Slices
from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import NO_FILL, Options
from feedline.formats.core.table import Column, Faults, JsonValues, Table
from feedline.formats.text.encoding import ENCODING_ADVICE
from feedline.formats.text.json_kinds import Kinds, is_odd, size_of
from feedline.formats.text.parsed import NULLS, Parsed, from_arrow, to_column
from feedline.io import limits

_STATED_KINDS = {"string": "string", "int64": "int", "float64": "float", "bool": "bool"}
_NEED_NO_CONVERSION = {"int": ("int", "wide"), "float": ("int", "wide", "float")}


class Records(NamedTuple):
    """Some records, each column in the narrowest kind that holds its values."""

    columns: dict[str, Parsed]
    """Only those that some record has."""
    uneven: list[str]
    widest: int
    """The most keys that one record has."""
    bad_rows: Ids
    """Those that are no JSON objects. They are null in every column."""
    lone_surrogates: dict[str, Ids]
    """By column, the rows with an escape such as \\ud800, which is no character."""

    def kinds_with(self, others: Kinds) -> Kinds:
        return others.merged({name: each[0] for name, each in self.columns.items()}, self.uneven)


def parse(lines: Slices, names: Iterable[str] | None = None, as_text: bool = False) -> Records:
    """Parses these columns, or all. `as_text` leaves each value as its JSON text."""
    assert lines.lengths is not None
    keys = None if names is None else [name.encode(errors="surrogatepass") for name in names]
    where = lines.flat, lines.starts, lines.lengths
    return Records(*_native.parse_json(*where, keys, as_text, limits.MOST_NESTING))


def line_at(lines: Slices, row: int) -> bytes:
    return lines.pick(slice(row, row + 1)).joined().tobytes()


def problem_of(line: bytes) -> str:
    """Why the kernel refused a record."""
    try:
        if not isinstance(json.loads(line.decode()), dict):
            return f"it is not a JSON object, and begins with {line[:20]!r}"
    except UnicodeDecodeError as error:
        return f"the line is not UTF-8, at its byte {error.start}{ENCODING_ADVICE}"
    except json.JSONDecodeError as error:
        return f"it is not JSON: {error.msg}, at character {error.pos + 1}"
    except ValueError as error:
        return str(error)
    except RecursionError:
        pass
    return f"it nests deeper than the limit of {limits.MOST_NESTING}"


class Decoder:
    """Makes tables of the columns `names`, in types that hold all of `kinds`."""

    def __init__(self, kinds: Kinds, names: Iterable[str], options: Options) -> None:
        self._options, self.names = options, list(names)
        self.typed: dict[str, Any] = {}
        """Each column's kind. The others fit no type, and come as `json.loads` gives them."""
        for name in self.names:
            kind = kinds.by_column.get(name)
            if stated := options.types.get(name):
                self.typed[name] = _STATED_KINDS[stated]
            elif not (is_odd(kind) or (name in kinds.uneven and not self._fills_members(name))):
                self.typed[name] = kind
        self.width = len(self.names) - len(self.typed) + sum(map(size_of, self.typed.values()))
        """How many values a row has once it is filled in, nested ones included."""

    def _fills_members(self, name: str) -> bool:
        """Whether the user's fill stands in for the keys that some of a column's objects lack."""
        fill = self._options.fill
        if isinstance(fill, Mapping):
            within = (str(path).startswith(f"{name}.") for path in fill)
            return fill.get(name) is not None or any(within)
        if fill is not None:
            checks.warn(
                f"the objects in column {name!r} have different keys, and fill={fill!r} gives "
                f"each one all of them. To keep them as they are, give fill={{{name!r}: None}}; "
                f"if it is meant, fill={{{name!r}: {fill!r}}}"
            )
        return fill is not None

    def narrowed(self, name: str) -> "Decoder":
        narrow = copy.copy(self)
        narrow.names = [name] if name in self.names else []
        narrow.typed = {name: self.typed[name]} if name in self.typed else {}
        return narrow

    def decode(
        self, lines: Slices, records: Records | None = None, unseen: Iterable[str] = ()
    ) -> Table:
        """`records` are the lines, if they are parsed already. No line has the columns `unseen`."""
        records, faults = records or parse(lines, self.typed), Faults(len(lines))
        for row in records.bad_rows.tolist():
            faults.add(row, problem_of(line_at(lines, row)))
        for name in unseen:
            if name not in self._options.named_fills:
                faults.add(
                    slice(None), f"column {name!r} has no value. Give fill={{{name!r}: ...}}"
                )
        direct = {
            name: parsed
            for name in self.typed
            if not self._needs_conversion(name, parsed := records.columns.get(name, NULLS))
        }
        texts = _texts(lines, [name for name in self.names if name not in direct])
        columns = {}
        for name in self.names:
            if name not in self.typed:
                columns[name] = self._plain(name, texts[name])
            elif name not in direct:
                columns[name] = self._converted(name, texts[name], faults)
            else:
                if (rows := records.lone_surrogates.get(name)) is not None:
                    faults.add(rows, _lone_surrogate(name))
                kind = self.typed[name]
                columns[name] = to_column(name, direct[name], kind, self._options, faults)
        return Table(columns, faults)

    def _needs_conversion(self, name: str, parsed: Parsed) -> bool:
        kind = self.typed[name]
        is_stated = name in self._options.types
        return is_stated and parsed[0] not in (None, kind, *_NEED_NO_CONVERSION.get(kind, ()))

    def _plain(self, name: str, texts: list[str]) -> Column:
        fill = self._options.fill_for((name,))
        absent = json.dumps(None if fill is NO_FILL else fill, default=lambda scalar: scalar.item())
        return JsonValues([text or absent for text in texts])

    def _converted(self, name: str, texts: list[str], faults: Faults) -> Column:
        """A column whose values do not all have the type that `types` gives it."""
        stated, values = self._options.types[name], list[Any]()
        for row, text in enumerate(texts):
            try:
                values.append(_converted(name, json.loads(text), stated) if text else None)
            except ValueError as error:
                values.append(None)
                faults.add(row, str(error))
        return from_arrow(name, pa.array(values, stated), self.typed[name], self._options, faults)


def _texts(lines: Slices, names: Collection[str]) -> dict[str, list[str]]:
    """The JSON text of each row's value, or "" for a null."""
    texts = {name: [""] * len(lines) for name in names}
    columns = parse(lines, names, as_text=True).columns if names else {}
    for name, (kind, places, offsets, data) in columns.items():
        values = Slices.from_offsets(data, offsets, "str").values() if kind else []
        for row, text in enumerate(values) if places is None else zip(places.tolist(), values):
            texts[name][row] = text
    return texts


def _lone_surrogate(name: str) -> str:
    problem = f"a value does not fit its column: {name!r} has half of a surrogate pair"
    return f"{problem}. If you do not use that column, leave it out with columns="


def _converted(name: str, value: Any, stated: str) -> Any:
    if stated == "string":
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        try:
            return text.encode()
        except UnicodeEncodeError:
            raise ValueError(_lone_surrogate(name)) from None
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if stated == "float64":
            return float(value)
        if stated == "bool" and value in (0, 1):
            return bool(value)
        is_whole = stated == "int64" and (isinstance(value, str) or int(value) == value)
        if is_whole and -(2**63) <= int(value) < 2**63:
            return int(value)
    raise ValueError(f"column {name!r} is {json.dumps(value)[:40]}, which is no {stated}")
