"""A zip archive is listed as the folder that it would unpack to."""

import itertools
import re

from feedline.io.listing import Entry, Listing, is_data, path_order
from feedline.io.zip_members import members

_TABLE_LOG = re.compile(r"(^|/)(_delta_log/|metadata/[^/]*\.metadata\.json$)")


def entries_in(archive: Entry, listing: Listing) -> list[Entry]:
    """The archive's files, or those at or below the path that the user gave within it."""
    found, within = members(archive.file()), archive.within
    if any(map(_TABLE_LOG.search, found)):
        raise ValueError(f"{archive.name} holds a Delta or Iceberg table. Unpack it first")
    if within in found:
        member = found[within]
        return [Entry(member.path, (), True, None, {"file": member})]
    prefix = f"{within}/" if within else ""
    names = [name for name in found if name.startswith(prefix) and is_data(name[len(prefix) :])]
    if within and not names:
        known = sorted({"/".join(name.split("/")[:2]) for name in found if is_data(name)})
        raise FileNotFoundError(f"{archive.name} does not hold {within}. It has {known[:10]}")
    entries, folders = [], set()
    for name in sorted(names, key=path_order):
        *above, base = name[len(prefix) :].split("/")
        if base:
            entries.append(
                Entry(found[name].path, tuple(above), False, None, {"file": found[name]})
            )
        else:
            folders.add(tuple(above))
    used = {e.folders[:n] for e in entries if e.folders for n in range(len(e.folders) + 1)}
    listing.empty_zip_folders |= folders - used
    return entries


def without_wrapper(entries: list[Entry], listing: Listing) -> list[Entry]:
    """Drops the folders that enclose all images. Zipping a folder usually keeps its name."""
    levels = zip(*(entry.folders or () for entry in entries))
    wrapper = tuple(names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, levels))
    listing.empty_subfolders |= {
        folder[-1] for folder in listing.empty_zip_folders if folder and folder[:-1] == wrapper
    }
    return [entry._replace(folders=(entry.folders or ())[len(wrapper) :]) for entry in entries]
