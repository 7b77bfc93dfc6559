"""Decides whether stored rows may be used: by their key, their identity, or a full comparison."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline.common import storage
from feedline.datasets.cache import IMPORTED_AT
from feedline.datasets.cache.file import CacheFile, remember, with_key
from feedline.datasets.cache.identity import Identity, checksum_of
from feedline.datasets.cache.journal import Segment, journals_of, segments_in
from feedline.datasets.cache.original import Original, listed
from feedline.datasets.indexing import Concat
from feedline.plan import ranks

_LATEST_START_SECONDS = 3600
"""How long after a build a launcher may start further ranks."""


def is_whole(stored: CacheFile, original: Original) -> bool:
    has_length = original.length in (None, stored.length)
    return has_length and stored.facts["structure"] == original.identity.structure


def checked_whole(path: Path, stored: CacheFile, original: Original) -> CacheFile:
    """A file with the right structure, or a refusal. It takes on a key, if it had none."""
    _require_skips_allowed(path, stored, original)
    if original.key is not None and "key" not in stored.facts:
        _require_packed_labels(path, stored, original)
        stored = with_key(path, stored, {"key": original.key, "file names": original.file_names()})
    _require_same(path, stored, original, identity := original.identity, True)
    record = identity.quick_record() if original.key is None else {}
    if any(stored.facts.get(name) != value for name, value in record.items()):
        remember(stored, identity.record())  # The next start is spared the slower check.
    return stored


def require_first_files(path: Path, stored: CacheFile, original: Original) -> None:
    """Refuses a file that is not whole, unless files have only been appended to its data."""
    facts, structure = stored.facts, original.identity.structure
    difference = f"it was made from {facts['structure']}, and this is {structure}"
    if facts["structure"] == structure:
        difference = f"it has {stored.length} rows, and the source has {original.length}"
    if 0 < (count := facts.get("files", 0)) < original.file_count():
        before = original.with_files(count)
        if is_whole(stored, before) and _has_files(facts, before):
            _require_skips_allowed(path, stored, original)
            _require_same(path, stored, original, before.identity, False)
            return
        difference += ". Files can be added only after the last one, and with the others unchanged"
    raise ValueError(
        f"the cache {path} does not match its source: {difference}. No key= can settle that. "
        "Delete it to build it again, or choose another path"
    )


def _has_files(facts: dict[str, Any], original: Original) -> bool:
    if facts["file names"] is None:  # For a dataset, format 2 has a checksum instead.
        *_, leaf = original.node.walk()
        return checksum_of(leaf.input_files() or ()) in [each for _, each in facts["contents"]]
    return bool(facts["file names"] == original.file_names())


def _require_packed_labels(path: Path, stored: CacheFile, original: Original) -> None:
    """Up to format 2, `pack` left labels behind. A user who gives a key could not know that."""
    if stored.facts["cache"] > 2 or ".pack(" not in original.identity.structure:
        return
    with contextlib.closing(original.chunks(None)) as chunks:
        first = next(chunks).samples[0]
    if isinstance(first, dict) and "labels" in first and "labels" not in stored.rows.describe():
        raise ValueError(
            f"the cache {path} lacks the documents' labels, which pack used to leave behind. "
            "Delete it to build it again, or choose another path"
        )


def _require_skips_allowed(path: Path, stored: CacheFile, original: Original) -> None:
    if (count := len(stored.skipped)) > (original.limit or 0):
        raise ValueError(
            f"the cache {path} left out {count} of the samples. Pass on_error=fl.Skip({count}) to "
            f"use it, or delete it to build it again. The first is:{listed(stored.skipped[:1])}"
        )


def _require_same(
    path: Path, stored: CacheFile, original: Original, identity: Identity, is_whole: bool
) -> None:
    facts, key = stored.facts, stored.facts.get("key")

    def refusal(problem: str) -> ValueError:
        given = "key='v1', or any other version of your own" if key is None else f"key={key!r}"
        return ValueError(
            f"the cache {path} {problem}. To use it as it is, pass {given}. To build it again, "
            "delete it or choose another path"
        )

    if original.key is not None:
        if key not in (None, original.key):
            raise refusal(f"has the key {key!r}, not {original.key!r}")
        return
    if identity.unknown and (key is not None or not _may_be_of_this_run(path)):
        raise refusal(f"may be out of date, as {_unchecked(identity)}")
    if matches := identity.matches(facts):
        return
    if matches is False:
        raise refusal("does not match its source: the data has changed")
    if difference := original.first_difference(stored.rows, stored.skipped, is_whole):
        raise refusal(
            f"does not match its source: {difference}, so the code or the data has changed"
        )


def _unchecked(identity: Identity) -> str:
    return (
        f"Feedline cannot tell whether {identity.unknown}, or anything that it reads, has changed"
    )


def _may_be_of_this_run(path: Path) -> bool:
    """Whether rows without a key are worth computing again for a comparison, instead of a refusal.

    It lets the ranks of one run share a file. It is a guess, so it never accepts a file by itself.
    """
    children = sys.modules.get("multiprocessing")
    is_launched = ranks.of_job().world_size > 1 or bool(children and children.parent_process())
    return os.path.getmtime(path) >= IMPORTED_AT - _LATEST_START_SECONDS * is_launched


def resumable(path: Path, original: Original, before: Sequence[Segment]) -> list[Segment]:
    """The rows of interrupted builds that follow those `before`, as far as they can be used."""
    identity, key = original.identity, original.key
    journals = {each: segments_in(each) for each in journals_of(path)}
    found = [each for segments in journals.values() for each in segments]
    keys = {each.source.get("key") for each in found}
    # A journal of format 2 records no structure that could be compared.
    shape = [identity.structure, original.length]
    found = [each for each in found if each.source.get("structure", shape) == shape]
    if key is not None:  # Rows without a key have taken on the first that followed them.
        usable = {key, None} if keys <= {key, None} else {key}
        found = [each for each in found if each.source.get("key") in usable]
    elif identity.unknown:
        if found and (keys != {None} or not all(map(_may_be_of_this_run, journals))):
            given = next(iter(keys - {None}), "v1")
            raise ValueError(
                f"the unfinished cache {path} may be out of date, as {_unchecked(identity)}. To go "
                f"on from its rows, pass key={given!r}. To start again, delete {unfinished(path)}"
            )
    else:
        found = [each for each in found if identity.matches(each.source) is not False]
    segments = _consecutive(before, {each.first: each for each in found}, original)
    if key is None and not all(identity.matches(each.source) for each in segments[len(before) :]):
        skipped = [each for segment in segments for each in segment.skipped]
        if original.first_difference(Concat([each.rows for each in segments]), skipped, False):
            segments = list(before)
    if len(segments) == len(before) and keys <= {key, None}:  # Others stay until the build ends.
        storage.remove(journals)
    return segments[len(before) :]


def _consecutive(
    before: Sequence[Segment], found: dict[int, Segment], original: Original
) -> list[Segment]:
    segments, skipped = list(before), sum(len(each.skipped) for each in before)
    while (each := found.get(segments[-1].stop if segments else 0)) and each.end is not None:
        skipped += len(each.skipped)
        if skipped > (original.limit or 0) or each.stop > (original.length or each.stop):
            break
        segments.append(each)
    return segments


def unfinished(path: Path) -> Path:
    """The pattern of its journals, for messages."""
    return path.with_name(f".{path.name}.*.unfinished")
