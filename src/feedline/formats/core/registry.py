"""What a format is, and the list of all formats."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from feedline import formats
from feedline.formats.core.chunks import Split
from feedline.formats.core.options import Options
from feedline.formats.core.reader import Reader
from feedline.io.listing import Entry, Listing


class Format(NamedTuple):
    """One format. Each module under `formats` that has some lists them in its `FORMATS`."""

    name: str
    """Saved states record it."""
    open: Callable[[Listing, Options], Reader]
    suffixes: str = ""
    """With spaces between, in lower case and without the dot."""
    magic: bytes | None = None
    """A pattern for a file's first 512 bytes. Of two that match, the longer pattern counts."""
    names: str | None = None
    """A pattern for the ends of file names that have no suffix to go by."""
    options: tuple[str, ...] = ()
    """The arguments of `read` that it takes, beyond those that all formats do."""
    gives_way: bool = False
    """Whether any other format in a folder counts instead, as models are stored in it too."""
    needs: str | None = None
    """The optional package that it is read with."""
    claim: Callable[[Listing], list[Entry] | None] | None = None
    """Given any listing, the data files, if it is of a folder in a layout of this format's."""
    split: Split | None = None
    """Cuts one file into chunks, for a stream. None if the format opens without a scan anyway."""
    is_last_resort: bool = False
    """Whether its files count as unknown, unless it is asked for or no other format is found."""
    is_plugin: bool = False

    def fits_name(self, name: str) -> bool:
        _, dot, suffix = name.rpartition(".")
        return bool(
            (dot and suffix in self.suffixes.split())
            or (self.names and re.search(f"(?:{self.names})$", name))
        )


@functools.cache
def all_formats() -> Mapping[str, Format]:
    from feedline.formats.core.plugins import installed

    names = (each.name for each in pkgutil.walk_packages(formats.__path__, "feedline.formats."))
    own = [
        each for name in names for each in vars(importlib.import_module(name)).get("FORMATS", ())
    ]
    # Other packages may have taken a last resort's name before it was Feedline's.
    others = {each.name: each for each in installed()}
    return others | {f.name: f for f in own if not (f.is_last_resort and f.name in others)}
