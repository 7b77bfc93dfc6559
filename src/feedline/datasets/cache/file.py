"""A cache in a file, which is mapped and checked against its source. A stored format."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.common import checks, storage
from feedline.common.mapped_files import Version, map_file
from feedline.datasets.cache.columns import Arrays, outline, restored
from feedline.datasets.cache.journal import Journal, Segment, journals_of, segments_in
from feedline.datasets.cache.original import Identity, Original, Part, listed
from feedline.datasets.indexing import Concat
from feedline.datasets.source import Source
from feedline.plan.task import Skipped

FORMAT = 2


class _Found(NamedTuple):
    """A cache file that was made from this data, or from its first files."""

    part: Part
    is_whole: bool


def cached_in_file(path: Any, original: Original) -> tuple[Source, list[Skipped]]:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise TypeError(f"cache takes the path of a local file, not {checks.brief(path)}")
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'data.cache'}")
    if not ((found := _find(path, original)) and found.is_whole):
        with storage.locked(path):
            if not ((found := _find(path, original)) and found.is_whole):
                try:
                    return _build(path, original, found and _checked(path, original, found))[:2]
                except PermissionError:
                    # Windows has no such lock, and cannot replace a file that another rank maps.
                    if not ((found := _find(path, original)) and found.is_whole):
                        raise
    return _checked(path, original, found)[:2]


def _find(path: Path, original: Original) -> _Found | None:
    if not path.exists():
        return None
    part, facts = _open(path)
    # A file without "file sizes" records nothing of the inputs of a stream's joins.
    if not (difference := _difference(facts, original.identity("file sizes" in facts))):
        return _Found(part, True)
    if 0 < (files := facts.get("files", 0)) < original.file_count():
        before = original.identity_with(files)
        if facts["file names"] == before.file_names and not _difference(facts, before):
            return _Found(part, False)
        difference += ". Files can be added only after the last one, and with the others unchanged"
    raise _mismatch(path, difference)


def _checked(path: Path, original: Original, found: _Found) -> Part:
    if (count := len(skipped := found.part.skipped)) > (original.limit or 0):
        raise ValueError(
            f"the cache {path} left out {count} of the samples. Pass on_error=fl.Skip({count}) to "
            f"use it, or delete it to build it again. The first is:{listed(skipped[:1])}"
        )
    if difference := original.first_difference(*found):
        raise _mismatch(path, difference)
    return found.part


def _mismatch(path: Path, difference: str) -> ValueError:
    return ValueError(
        f"the cache {path} does not match its source: {difference}. "
        "Delete it to build it again, or choose another path"
    )


def _open(path: Path) -> tuple[Part, dict[str, Any]]:
    try:
        # Appending replaces the file. So do ranks that each build it, where files cannot be locked.
        memory = map_file(Version.of(str(path), path.stat(), may_be_replaced=True))
        facts, arrays = storage.parse(memory, verify=False)
        if facts.get("cache") in (1, FORMAT):
            skipped = [Skipped(*each) for each in facts.get("skipped", ())]
            return Part(restored(facts["columns"], arrays), skipped, facts.get("ends", [])), facts
    except ValueError as error:
        raise ValueError(
            f"{path} is no usable cache: {error}. Delete it, or choose another path"
        ) from None
    raise ValueError(
        f"the cache {path} has format {facts.get('cache')}, and this Feedline reads formats up to "
        f"{FORMAT}. If a newer release wrote it, upgrade"
    )


def _difference(facts: Mapping[str, Any], identity: Identity) -> str | None:
    if facts["structure"] != identity.structure:
        return f"it was made from {facts['structure']}, and this is {identity.structure}"
    if facts.get("file sizes", identity.file_sizes) != identity.file_sizes:
        return "the data has changed"
    # Only data is compared, so that the nodes between may be arranged otherwise.
    saved = [pair for pair in facts["contents"] if pair[1]]
    stamped = [(leaf, stamp) for leaf in identity.leaves if (stamp := leaf.stamp())]
    for (leaf, stamp), (saved_stamp, checksum) in zip(stamped, saved):
        if stamp != saved_stamp and leaf.checksum() != checksum:
            return "the data has changed"
    return None


def _build(path: Path, original: Original, old: Part | None) -> Part:
    """Computes the rows that neither the `old` file nor an interrupted build has."""
    structure, leaves, file_sizes, file_names = original.identity()
    facts: dict[str, Any] = {"cache": FORMAT, "structure": structure, "file names": file_names}
    facts["contents"] = [[leaf.stamp(), leaf.checksum()] for leaf in leaves]
    if file_sizes is not None:
        facts["file sizes"] = file_sizes
    known = FORMAT, structure, [checksum for _, checksum in facts["contents"]], file_sizes
    source = hashlib.blake2b(json.dumps(known).encode(), digest_size=8).hexdigest()
    segments = [Segment(0, old.rows, old.skipped, old.ends[-1])] if old else []
    earlier, ends = journals_of(path), old.ends if old else []
    if resumed := _resumable(earlier, source, original, segments, ends):
        segments += resumed
    else:
        storage.remove(earlier)
    journal, computed = _computed(path, original, source, segments)
    segments += computed
    skipped = [each for segment in segments for each in segment.skipped]
    if not any(len(segment.rows) for segment in segments):
        storage.remove([*earlier, journal])
        raise ValueError(f"the dataset is empty, so there is nothing to cache{listed(skipped[:1])}")
    arrays: Arrays = {}
    end = segments[-1].end
    facts |= {
        "skipped": skipped,
        "ends": [*ends, end],
        "files": original.file_count() * (end is not None),
    }
    facts["columns"] = outline([segment.rows for segment in segments], arrays)
    try:
        with storage.replacing(path) as file:
            storage.write(file, facts, arrays)
    except OSError as error:
        if not storage.is_full(error):
            raise
        raise _no_room(path, error, "Free some: the rows computed so far are kept") from None
    storage.remove([*earlier, journal])
    original.warn_of(skipped[len(old.skipped) if old else 0 :])
    return _open(path)[0]


def _resumable(
    journals: list[Path],
    source: str,
    original: Original,
    before: Sequence[Segment],
    ends: list[Any],
) -> list[Segment]:
    """The segments that follow those `before`, as far as they can still be used."""
    found = {each.first: each for path in journals for each in segments_in(path, source)}
    segments, skipped = list(before), [each for segment in before for each in segment.skipped]
    while (each := found.get(segments[-1].stop if segments else 0)) and each.end is not None:
        if len(skipped) + len(each.skipped) > (original.limit or 0):
            break
        segments.append(each)
        skipped += each.skipped
    if len(segments) == len(before):
        return []
    part = Part(Concat([each.rows for each in segments]), skipped, ends)
    return [] if original.first_difference(part, False) else segments[len(before) :]


def _computed(
    path: Path, original: Original, source: str, before: Sequence[Segment]
) -> tuple[Path, list[Segment]]:
    """The journal, and the segments in it."""
    first, start = (before[-1].stop, before[-1].end) if before else (0, None)
    skipped = [each for segment in before for each in segment.skipped]
    journal = Journal(path, original, source, first, skipped)
    try:
        with contextlib.closing(journal), contextlib.closing(original.chunks(start)) as chunks:
            for chunk in chunks:
                journal.add(chunk)
            return journal.path, journal.finish()
    except BaseException as error:
        is_full = isinstance(error, OSError) and storage.is_full(error)
        if is_full or journal.saved == first:
            storage.remove([journal.path])
        if isinstance(error, OSError) and is_full:
            raise _no_room(path, error, "Free some, or choose another path") from None
        if journal.saved and journals_of(path):
            pattern = path.with_name(f".{path.name}.*.unfinished")
            error.add_note(
                f"The first {journal.saved:,} samples are kept, and the next build goes on from "
                f"there. To compute them again, delete {pattern}"
            )
        raise


def _no_room(path: Path, error: OSError, fix: str) -> OSError:
    return OSError(
        error.errno,
        f"there is no room for the cache {path}, which takes twice its size while it is "
        f"built. {fix}",
    )
