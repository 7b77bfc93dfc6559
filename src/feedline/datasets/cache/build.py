"""Opens the cache at a path, after computing the rows that it lacks."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline.common import checks, permissions, storage
from feedline.datasets.cache import reuse
from feedline.datasets.cache.file import CacheFile, open_cache, write_cache
from feedline.datasets.cache.journal import Journal, Segment, journals_of
from feedline.datasets.cache.original import Original, listed


def cached_in_file(path: Any, original: Original) -> CacheFile:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise TypeError(f"cache takes the path of a local file, not {checks.brief(path)}")
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'data.cache'}")
    if not ((stored := open_cache(path)) and reuse.is_whole(stored, original)):
        with storage.locked(path):
            if not ((stored := open_cache(path)) and reuse.is_whole(stored, original)):
                if stored:
                    reuse.require_first_files(path, stored, original)
                try:
                    return _build(path, original, stored)
                except PermissionError:
                    # Windows cannot replace a file that a quicker rank has built and mapped.
                    if not ((stored := open_cache(path)) and reuse.is_whole(stored, original)):
                        raise
    return reuse.checked_whole(path, stored, original)


def _build(path: Path, original: Original, old: CacheFile | None) -> CacheFile:
    """Computes the rows that neither the `old` file nor an interrupted build has."""
    identity, key = original.identity, original.key
    source = identity.record() if key is None else {"key": key}
    segments = [Segment(0, old.rows, old.skipped, old.facts["ends"][-1], {})] if old else []
    segments += reuse.resumable(path, original, segments)
    earlier = journals_of(path)
    journal, computed = _computed(path, original, source, segments)
    segments += computed
    skipped = [each for segment in segments for each in segment.skipped]
    if not any(len(segment.rows) for segment in segments):
        storage.remove([journal])
        raise ValueError(f"the dataset is empty, so there is nothing to cache{listed(skipped[:1])}")
    end = segments[-1].end
    facts = {
        **({"key": old.facts["key"]} if old and "key" in old.facts else {}),
        **source,
        "structure": identity.structure,
        "skipped": skipped,
        "ends": [end],
        "files": original.file_count() * (end is not None),
        "file names": original.file_names(),
    }
    mode = permissions.mode_for(path, identity.sources())
    try:
        write_cache(path, mode, facts, [segment.rows for segment in segments])
    except OSError as error:
        if not storage.is_full(error):
            raise
        raise _no_room(path, error, "Free some: the rows computed so far are kept") from None
    storage.remove([*earlier, journal])
    original.warn_of(skipped[len(old.skipped) if old else 0 :])
    built = open_cache(path)
    assert built is not None
    return built


def _computed(
    path: Path, original: Original, source: dict[str, Any], before: Sequence[Segment]
) -> tuple[Path, list[Segment]]:
    """The journal, and the segments in it."""
    first, start = (before[-1].stop, before[-1].end) if before else (0, None)
    skipped = [each for segment in before for each in segment.skipped]
    source = {**source, "structure": [original.identity.structure, original.length]}
    journal = Journal(path, original, source, first, skipped)
    needs_key = original.key is None and original.identity.unknown
    chunks = original.chunks_with_advice(start) if needs_key else original.chunks(start)
    try:
        with contextlib.closing(journal), contextlib.closing(chunks):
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
            error.add_note(
                f"The first {journal.saved:,} samples are kept, and the next build goes on from "
                f"there{' if you give it a key=' * bool(needs_key)}. To compute them again, delete "
                f"{reuse.unfinished(path)}"
            )
        raise


def _no_room(path: Path, error: OSError, fix: str) -> OSError:
    return OSError(
        error.errno,
        f"there is no room for the cache {path}, which takes twice its size while it is "
        f"built. {fix}",
    )
