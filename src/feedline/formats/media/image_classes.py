"""Takes each file's class from its folder, and notices layouts in which that is wrong."""

import collections
import os

from feedline.common import checks
from feedline.formats.core.detection import SPLIT
from feedline.io.listing import Listing
from feedline.io.urls import normal, plain, shown

_NOT_CLASSES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations"}


def class_names(listing: Listing) -> list[str]:
    """Each file's class: the first folder below the one the user named, or else its parent."""
    names = [
        normal(entry.matched or os.path.basename(os.path.dirname(plain(entry.path))))
        if entry.folders is None
        else normal("".join(entry.folders[:1]))
        for entry in listing.entries
    ]
    if any(names) and not all(names):
        raise ValueError(
            f"{shown(listing.entries[names.index('')].path)} lies beside the class folders, so it "
            "has no label. Move it, or read only those folders with a pattern ending in /*/*"
        )
    inner = collections.defaultdict[str, set[str]](set)
    for folders in filter(None, {entry.folders for entry in listing.entries}):
        inner[folders[0]].update(folders[1:2])
    deep = sorted(name for name, below in inner.items() if below)
    splits = [name for name in deep if SPLIT.search(name)]
    if len(splits) > (len(deep) > 2) or (len(inner) == 1 and len(inner["".join(deep)]) > 1):
        raise ValueError(
            f"the folders {splits or deep} in {listing.shown} look like splits or wrappers, not "
            "classes. Read one of them, or end the path in /* if they are the classes"
        )
    return names


def warn_if_not_classes(listing: Listing, classes: list[str], what: str, column: str) -> None:
    splits = {match[1].lower() for name in classes if (match := SPLIT.search(name))}
    if len(classes) == 1 and len(listing.entries) > 1:
        problem = f"all get the label 0, from the folder {classes[0]!r}"
    elif (
        len(classes) > 1
        and (len(splits) > 1 or _NOT_CLASSES.intersection(map(str.lower, classes)))
        and len(classes) <= 10
    ):
        problem = f"are labelled by the folders {classes}, which do not look like classes"
    else:
        return
    checks.warn(
        f"The {what} in {listing.shown} {problem}. Read the folder that holds the class folders; "
        f"or give columns=[{column!r}, 'path'] for no labels; or confirm these with classes="
    )
