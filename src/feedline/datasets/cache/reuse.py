"""Decides whether stored rows may be used.

A key stands for every check of the contents. Without one, a file needs the right fingerprint, or
else every row is computed again and compared.
"""

import contextlib
import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from feedline.batch.columns import samples_of
from feedline.common import storage
from feedline.datasets.cache.file import CacheFile, remember, with_key
from feedline.datasets.cache.journal import Segment, journals_of, segments_in
from feedline.datasets.cache.original import IMPORTED_AT, Original, listed
from feedline.plan import ranks

Key: TypeAlias = str | int | None

_LATEST_START_SECONDS = 3600
"""How long after a build a launcher may start further ranks."""
_REBUILD = "Delete it to build it again, or choose another path"


def is_whole(stored: CacheFile, original: Original) -> bool:
    has_length = original.length in (None, stored.length)
    return has_length and stored.facts["structure"] == original.structure


def before_append(path: Path, stored: CacheFile, original: Original) -> Original:
    """The first files of the data, which a file that is not whole must have been made from."""
    facts, structure = stored.facts, original.structure
    difference = f"it was made from {facts['structure']}, and this is {structure}"
    if facts["structure"] == structure:
        difference = f"it has {stored.length} rows, and the source has {original.length}"
    if extents := facts["extents"]:
        before = original.earlier(extents)
        if before and is_whole(stored, before) and _has_same_bytes(stored, before):
            return before
        difference += ". Files can be added only after the last one, and with the others unchanged"
    raise ValueError(
        f"the cache {path} does not match its source: {difference}. No key= can settle that. "
        + _REBUILD
    )


def _has_same_bytes(stored: CacheFile, original: Original) -> bool:
    """Format 2 has no names of a dataset's files, but a CRC-32 of their bytes."""
    if stored.facts["extents"][0][1] is not None:
        return True
    *_, leaf = original.node.walk()
    total = 0
    for piece in (piece for file in leaf.input_files() or () for piece in file.chunks()):
        total = zlib.crc32(piece, total)
    return any(checksum == f"{total:08x}" for _, checksum in stored.facts["contents"])


def check(path: Path, stored: CacheFile, original: Original, key: Key) -> None:
    """Refuses a file that may hold other rows than `original`. Its structure is known to match."""
    if (count := len(stored.skipped)) > (original.limit or 0):
        raise ValueError(
            f"the cache {path} left out {count} of the samples. Pass on_error=fl.Skip({count}) to "
            f"use it, or delete it to build it again. The first is:{listed(stored.skipped[:1])}"
        )
    if key is None:
        _require_same_rows(path, stored, original)
    elif stored.facts.get("key", key) != key:
        raise _refusal(path, stored, f"has the key {stored.facts['key']!r}, not {key!r}")


def _require_same_rows(path: Path, stored: CacheFile, original: Original) -> None:
    fingerprint, known = original.identity.fingerprint, stored.facts.get("fingerprints", [])
    if fingerprint in known:
        return
    if not fingerprint and ("key" in stored.facts or not _may_be_of_this_run(path)):
        raise _refusal(path, stored, _may_be_out_of_date(original))
    if difference := original.first_difference(stored.rows, stored.skipped):
        problem = f"does not match its source: {difference}, so the code or the data has changed"
        raise _refusal(path, stored, problem)
    if fingerprint:
        remember(stored, {"fingerprints": [*known, fingerprint]})


def _refusal(path: Path, stored: CacheFile, problem: str) -> ValueError:
    key = stored.facts.get("key")
    given = "key='v1', or any other version of your own" if key is None else f"key={key!r}"
    return ValueError(
        f"the cache {path} {problem}. To use it as it is, pass {given}. To build it again, "
        "delete it or choose another path"
    )


def _may_be_out_of_date(original: Original) -> str:
    return (
        f"may be out of date, as Feedline cannot tell whether {original.identity.unknown}, or "
        "anything that it reads, has changed"
    )


def _may_be_of_this_run(path: Path) -> bool:
    """Whether rows of the user's code, without a key, are computed again instead of refused.

    It lets the ranks of one run share a file. It is a guess, so it never accepts a file by itself.
    """
    children = sys.modules.get("multiprocessing")
    is_launched = ranks.of_job().world_size > 1 or bool(children and children.parent_process())
    return os.path.getmtime(path) >= IMPORTED_AT - (_LATEST_START_SECONDS if is_launched else 0)


def accepted(path: Path, stored: CacheFile, original: Original, key: Key) -> CacheFile:
    """Checks a whole file, and gives it the key if it has none yet."""
    check(path, stored, original, key)
    if key is not None and "key" not in stored.facts:
        if stored.facts["cache"] < 3 and ".pack(" in original.structure:
            _require_packed_labels(path, stored, original)
        extents = stored.facts["extents"] and original.extents()
        stored = with_key(path, stored, {"key": key, "extents": extents})
        check(path, stored, original, key)  # Another process may have given it another key.
    return stored


def _require_packed_labels(path: Path, stored: CacheFile, original: Original) -> None:
    """Up to format 2, `pack` left labels behind. A user who gives a key could not know that."""
    with contextlib.closing(original.chunks(None)) as chunks:
        first = next(iter(samples_of(next(chunks).samples)))
    if isinstance(first, dict) and "labels" in first and "labels" not in stored.rows.describe():
        raise ValueError(
            f"the cache {path} lacks the documents' labels, which an earlier release's pack left "
            f"behind. {_REBUILD}"
        )


def resumable(path: Path, original: Original, key: Key, before: Sequence[Segment]) -> list[Segment]:
    """The rows of interrupted builds that follow those `before`, as far as they can be used.

    They are never compared, since that would take as long as computing them again.
    """
    journals = journals_of(path)
    found = [each for journal in journals for each in segments_in(journal)]
    keys = {each.made_from.get("key") for each in found}
    has_other_key = not keys <= {key, None}
    shape = [original.structure, original.length]
    found = [each for each in found if each.made_from.get("structure", shape) == shape]
    if key is not None:  # Rows without a key take on the first that a later build has.
        usable = {key} if has_other_key else {key, None}
        found = [each for each in found if each.made_from.get("key") in usable]
    elif fingerprint := original.identity.fingerprint:
        found = [each for each in found if each.made_from.get("fingerprints") == [fingerprint]]
    elif found:
        raise ValueError(
            f"the unfinished cache {path} {_may_be_out_of_date(original)}. To go on from its rows, "
            f"pass key={next(iter(keys - {None}), 'v1')!r}. To start again, delete "
            f"{journal_pattern(path)}"
        )
    segments = _consecutive(before, {each.first: each for each in found}, original)
    if not (segments or has_other_key):  # Otherwise a later key would accept them with new rows.
        storage.remove(journals)
    return segments


def _consecutive(
    before: Sequence[Segment], by_start: dict[int, Segment], original: Original
) -> list[Segment]:
    segments, skipped = list(before), sum(len(each.skipped) for each in before)
    while (each := by_start.get(segments[-1].stop if segments else 0)) and each.end is not None:
        skipped += len(each.skipped)
        if skipped > (original.limit or 0) or each.stop > (original.length or each.stop):
            break
        segments.append(each)
    return segments[len(before) :]


def journal_pattern(path: Path) -> Path:
    """For messages."""
    return path.with_name(f".{path.name}.*.unfinished")
