"""The columns that folders named `key=value` stand for, as Hive and Spark write them."""

import os
import re
import urllib.parse
import weakref
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from feedline.common import checks
from feedline.common.tensors import Ids
from feedline.formats.core.arrow_columns import to_table
from feedline.formats.core.lazy_arrow import pa
from feedline.formats.core.options import Options
from feedline.formats.core.table import Table
from feedline.io.listing import Entry, Listing
from feedline.io.urls import plain

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_OF_STREAMS: "weakref.WeakKeyDictionary[Listing, Any]" = weakref.WeakKeyDictionary()


class Partitions:
    """The partition columns of a listing, less the `stored` columns that the files hold.

    A key is a column if every file has it, and one of these holds: its folder was found and not
    named by the user; its value differs between files; `columns` names it. `whole_patterns`
    counts every folder of a pattern as found.

    A reader offers `types` after its own columns, and gets their values from `column`.
    """

    def __init__(
        self,
        listing: Listing,
        options: Options,
        stored: Collection[str] = (),
        whole_patterns: bool = False,
    ) -> None:
        self._options = options
        if listing.part_of:  # A stream reads one file at a time, but all files settle the columns.
            whole, number = listing.part_of
            if whole not in _OF_STREAMS:
                _OF_STREAMS[whole] = _columns(whole, options, (), whole_patterns)
            every, found = _OF_STREAMS[whole]
            self._values = {key: every[key].slice(number, 1) for key in every if key not in stored}
        else:
            self._values, found = _columns(listing, options, stored, whole_patterns)
        self.types = {key: values.type for key, values in self._values.items()}
        """Each column's Arrow type."""
        self.unrecorded = set(self.types) - (found if whole_patterns else set())
        """Format 1 of the saved state knows only the keys that were found for Parquet files."""

    def column(self, name: str, files: Ids) -> Any:
        """An Arrow array of the value of each of these files, numbered as in the listing."""
        return self._values[name].take(files)

    def added_to(self, table: Table, names: Collection[str], firsts: Ids, ids: Ids) -> Table:
        """The columns `names`, from `table` or from its rows' folders. `firsts` is the reader's."""
        columns = table.columns
        if added := {name: kind for name, kind in self.types.items() if name in names}:
            files = np.searchsorted(firsts, ids, side="right") - 1
            arrow = pa.table({name: self.column(name, files) for name in added})
            columns = columns | to_table(arrow, added, self._options, table.faults).columns
        return Table({name: columns[name] for name in names}, table.faults)


def _columns(
    listing: Listing, options: Options, stored: Collection[str], whole_patterns: bool
) -> tuple[dict[str, Any], set[str]]:
    """Each column's value for each file, and the keys whose folders were found."""
    named = set() if whole_patterns else set(_folders(os.path.abspath(listing.shown)))
    pairs = [_pairs(_folders(entry.path)) for entry in listing.entries]
    found = {key for entry in listing.entries for key in _pairs(_found_folders(entry, named))}
    values = {}
    for key in dict.fromkeys(key for each in pairs for key in each if key not in stored):
        texts = [each[key] for each in pairs if key in each]
        if len(texts) < len(pairs):
            if key in found and not options.columns:
                checks.warn(
                    f"only some files of {listing.shown} are in a folder named {key}=..., so "
                    f"{key!r} is no column. Choose those files with a pattern, or give columns="
                )
        elif key in found or key in (options.columns or ()) or len(set(texts)) > 1:
            values[key] = _typed(key, texts, options.types.get(key))
    return values, found


def _folders(path: str) -> list[str]:
    return (plain(path) if "://" in path else path.replace(os.sep, "/")).split("/")[:-1]


def _found_folders(entry: Entry, named: set[str]) -> Iterable[str]:
    if entry.folders is None and not entry.is_named:
        return (name for name in _folders(entry.path) if name not in named)
    return entry.folders or ()


def _pairs(folders: Iterable[str]) -> dict[str, str]:
    unquote = urllib.parse.unquote
    split = (name.partition("=") for name in folders if "=" in name)
    return {unquote(key): unquote(text) for key, _, text in split}


def _typed(key: str, texts: list[str], stated: str | None) -> Any:
    values = [None if text == _NO_VALUE else text for text in texts]
    numeric = all(text is None or (len(text) < 19 and _INTEGER.fullmatch(text)) for text in values)
    try:
        return pa.array(values, pa.string()).cast(stated or ("int64" if numeric else "string"))
    except pa.ArrowInvalid as error:
        raise ValueError(f"the folders named {key}=... do not fit types=: {error}") from None
