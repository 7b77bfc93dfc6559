"""The folders that Hugging Face's `save_to_disk` writes. `state.json` lists the data files."""

import json
import os
import posixpath

from feedline.common import checks
from feedline.io.file import File
from feedline.io.listing import Entry, Listing
from feedline.io.urls import shown

_MOST_STATE_BYTES = 2**26
_BESIDE_THE_DATA = (".arrow", ".json", ".md")


def claim_saved(listing: Listing) -> list[Entry] | None:
    """The data files, if the listing is of saved datasets and nothing else."""
    found = [e for e in listing.entries if e.folders is not None and e.name == "state.json"]
    if not found or not all(entry.name.endswith(_BESIDE_THE_DATA) for entry in listing.entries):
        return None
    arrows = {_path(entry): entry for entry in listing.entries if entry.name.endswith(".arrow")}
    saved = {_folder(entry): paths for entry in found if (paths := _listed(entry))}
    if not saved or any(_folder(entry) not in saved for entry in arrows.values()):
        return None
    paths = [path for each in saved.values() for path in each]
    if absent := [path for path in paths if path not in arrows]:
        raise FileNotFoundError(f"{shown(absent[0])} is listed in state.json, but is missing")
    if len(saved) > 1:
        checks.warn(
            f"the splits {', '.join(map(posixpath.basename, saved))} in {listing.shown} are joined "
            f"as shards of one set. Read one, as in fl.read({shown(next(iter(saved)))!r}), or end "
            "the path in /*/*.arrow if that is meant"
        )
    return [arrows[path] for path in paths]


def without_caches(entries: list[Entry]) -> list[Entry]:
    """Leaves out the files that `map` has written beside saved data files that are also here."""
    caches = [entry for entry in entries if entry.name.startswith("cache-")]
    paths, stray = set(map(_path, entries)), set[str]()
    for folder, entry in {_folder(entry): entry for entry in caches}.items():
        if paths.intersection(listed := _listed(entry)):
            stray |= {_path(each) for each in caches if _folder(each) == folder} - set(listed)
    return [entry for entry in entries if _path(entry) not in stray]


def _path(entry: Entry) -> str:
    return entry.path.replace(os.sep, "/")


def _folder(entry: Entry) -> str:
    return posixpath.dirname(_path(entry))


def _listed(entry: Entry) -> list[str]:
    """The paths in the `state.json` of this entry's folder, if it has one of that kind."""
    folder = _folder(entry)
    try:
        state = json.loads(File.at(f"{folder}/state.json", entry.remote).read(0, _MOST_STATE_BYTES))
        return [f"{folder}/{each['filename']}" for each in state["_data_files"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []
