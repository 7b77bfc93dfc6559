"""The arguments of `read`, checked."""

import codecs
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from feedline.common import checks

_TYPES = {"str": "string", "int": "int64", "float": "float64", "bool": "bool"}
_FALSE_IF_UNSET = ("types", "keep_blank", "escaped")
NO_FILL: Any = type("NoFill", (), {})


@dataclasses.dataclass
class Options:
    """The options of `read` that the format readers use, checked and normalised."""

    columns: list[str] | None
    fill: Any
    encoding: str | None = None
    types: Any = None
    delimiter: str | None = None
    decimal: str | None = None
    header: Any = None
    quoted: bool | None = None
    keep_blank: bool = False
    classes: Any = None
    dtype: Any = None
    escaped: bool = False
    takes_types: bool = dataclasses.field(default=False, init=False)
    """Whether the format accepts `types`, so that errors may suggest it. Set by `require_fit`."""

    def __post_init__(self) -> None:
        self.columns = None if self.columns is None else _names("columns", self.columns)
        self.classes = None if self.classes is None else _names("classes", self.classes)
        for value in self.fill.values() if isinstance(self.fill, Mapping) else [self.fill]:
            if not (value is None or np.isscalar(value) or (isinstance(value, list) and not value)):
                raise TypeError(
                    f"fill must be a number, a text, or a dict of them by column, "
                    f"not {checks.brief(value)}"
                )
        if self.encoding is not None:
            try:
                self.encoding = codecs.lookup(self.encoding).name
                b"\0\0\0\0".decode(self.encoding, "ignore")
            except (LookupError, TypeError):
                raise ValueError(f"encoding={self.encoding!r} is no known text encoding") from None
        if not isinstance(self.types, Mapping | None):
            raise TypeError(f"types must be like {{'id': str}}, not {checks.brief(self.types)}")
        self.types = {name: _type(name, kind) for name, kind in (self.types or {}).items()}
        if self.delimiter is not None and not (
            isinstance(self.delimiter, str)
            and len(self.delimiter.encode()) == 1
            and self.delimiter not in '"\r\n'
        ):
            raise ValueError(f"delimiter must be one ASCII character, not {self.delimiter!r}")
        checks.one_of("decimal", self.decimal, (None, ".", ","))
        if isinstance(self.header, list | tuple):
            self.header = _names("header", self.header)
        elif self.header is True:
            self.header = 1
        elif self.header is not None and self.header is not False:
            self.header = checks.whole("header, the number of its line,", self.header, 1)
        self.quoted = None if self.quoted is None else checks.flag("quoted", self.quoted)
        self.keep_blank = checks.flag("keep_blank", self.keep_blank)
        self.escaped = checks.flag("escaped", self.escaped)

    def require_fit(self, format: str, taken: Mapping[str, Collection[str]]) -> None:
        """`taken` holds the options of each format."""
        self.takes_types = "types" in taken[format]
        for name in sorted({name for names in taken.values() for name in names}):
            value = getattr(self, name)
            is_set = bool(value) if name in _FALSE_IF_UNSET else value is not None
            if is_set and name not in taken[format]:
                fitting = ", ".join(each for each, names in taken.items() if name in names)
                hint = ". Use types=" if name == "dtype" and self.takes_types else ""
                raise ValueError(f"{name}= is for {fitting}, but the format is {format}{hint}")

    def chosen(self, available: Iterable[str], where: str) -> list[str]:
        """The columns to read. Raises if an option names a column that does not exist."""
        names = dict.fromkeys(available)
        named = {"columns": self.columns, "types": self.types, "fill": self.named_fills}
        for option, wanted in named.items():
            for name in wanted or ():
                if name in names:
                    continue
                if not (option == "fill" and str(name).startswith(tuple(f"{n}." for n in names))):
                    raise ValueError(
                        f"{option} names {name!r}, but {where} has the columns {list(names)[:50]}"
                    )
        return self.columns or list(names)

    @property
    def named_fills(self) -> Mapping[str, Any]:
        """`fill`, if it is by column. Only these stand in for a column that may be mistyped."""
        return self.fill if self.fill is not None and isinstance(self.fill, Mapping) else {}

    def fill_for(self, path: tuple[str, ...]) -> Any:
        """The fill value at `path`. A dict may name a struct's field, as in "a.b", or a struct."""
        if self.fill is None:
            return NO_FILL
        if not isinstance(self.fill, Mapping):
            return self.fill
        names = (".".join(path[:depth]) for depth in range(len(path), 0, -1))
        return next((self.fill[name] for name in names if name in self.fill), NO_FILL)


def fill_bytes(fill: Any) -> bytes:
    """What stands in for null text. A number is meant for other columns, and leaves it empty."""
    return fill.encode() if isinstance(fill, str) else fill if isinstance(fill, bytes) else b""


def _names(option: str, value: Any) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise ValueError(f"{option} must be a list of different names, not {checks.brief(value)}")
    return names


def _type(column: str, kind: Any) -> str:
    name = getattr(kind, "__name__", kind)
    if name in _TYPES.values():
        return str(name)
    if name not in _TYPES:
        raise ValueError(
            f"types[{column!r}] must be str, int, float or bool, not {checks.brief(kind)}. "
            "For a narrower dtype, use fl.Field(dtype=...)"
        )
    return _TYPES[name]
