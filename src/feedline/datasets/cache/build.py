"""Makes a cache in memory, or opens one in a file after computing the rows that it lacks."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline.common import checks, permissions, storage
from feedline.datasets.cache import reuse
from feedline.datasets.cache.file import CacheFile, open_cache, write_cache
from feedline.datasets.cache.journal import Journal, Segment, journals_of
from feedline.datasets.cache.node import Cached
from feedline.datasets.cache.original import Original, listed
from feedline.datasets.flatten import Flattener
from feedline.datasets.source import Source
from feedline.plan.task import Skipped

_POLL_SECONDS = 0.25
"""Many ranks may wait for hours for one build, and each poll is a request to their file server."""


def cached(original: Original, path: Any, key: reuse.Key) -> Cached:
    if isinstance(key, bool) or not isinstance(key, str | int | None):
        raise TypeError(f"key must be text or an integer, such as 'v1', not {checks.brief(key)}")
    if path is None:
        flattener, skipped = Flattener(narrows=True), list[Skipped]()
        with contextlib.closing(original.chunks(None)) as chunks:
            for chunk in chunks:
                flattener.add(original.good_samples(chunk, skipped))
        kept = flattener.finish()
        original.warn_of(skipped)
    else:
        _, kept, skipped, *_ = _in_file(path, original, key)
    source = original.node if isinstance(original.node, Source) else None
    for node in source.walk() if source else ():
        if node.traits.reads_ahead:
            node.reopen()  # Frees the decoded blocks.
    return Cached(kept, source or original, skipped, path and str(path))


def _in_file(path: Any, original: Original, key: reuse.Key) -> CacheFile:
    if not isinstance(path, str | os.PathLike) or "://" in os.fspath(path):
        raise TypeError(f"cache takes the path of a local file, not {checks.brief(path)}")
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file, such as {path / 'data.cache'}")
    if not ((stored := open_cache(path)) and reuse.is_whole(stored, original)):
        with storage.locked(path, poll_seconds=_POLL_SECONDS):
            if not ((stored := open_cache(path)) and reuse.is_whole(stored, original)):
                if stored:
                    reuse.check(path, stored, reuse.before_append(path, stored, original), key)
                try:
                    return _build(path, original, key, stored)
                except PermissionError:
                    # Windows cannot replace a file that a quicker rank has built and mapped.
                    if not ((stored := open_cache(path)) and reuse.is_whole(stored, original)):
                        raise
    return reuse.accepted(path, stored, original, key)


def _build(path: Path, original: Original, key: reuse.Key, old: CacheFile | None) -> CacheFile:
    """Computes the rows that neither the `old` file nor an interrupted build has."""
    made_from: dict[str, Any] = {"key": key}
    if key is None:
        fingerprint = original.identity.fingerprint
        made_from = {"fingerprints": [fingerprint]} if fingerprint else {}
    segments = [Segment(0, old.rows, old.skipped, old.facts["ends"][-1], {})] if old else []
    segments += reuse.resumable(path, original, key, segments)
    earlier = journals_of(path)
    journal, computed = _computed(path, original, made_from, segments)
    segments += computed
    skipped = [each for segment in segments for each in segment.skipped]
    if not any(len(segment.rows) for segment in segments):
        storage.remove([journal])
        raise ValueError(f"the dataset is empty, so there is nothing to cache{listed(skipped[:1])}")
    end = segments[-1].end
    facts = {
        **({"key": old.facts["key"]} if old and "key" in old.facts else {}),
        **made_from,
        "structure": original.structure,
        "skipped": skipped,
        "ends": [end],
        "extents": [] if end is None else original.extents(),
    }
    mode = permissions.mode_for(path, original.identity.sources())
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
    path: Path, original: Original, made_from: dict[str, Any], before: Sequence[Segment]
) -> tuple[Path, list[Segment]]:
    """Computes the rows after those `before` into a new journal. Returns it and its segments."""
    first, start = (before[-1].stop, before[-1].end) if before else (0, None)
    skipped = [each for segment in before for each in segment.skipped]
    shape = {"structure": [original.structure, original.length]}
    journal = Journal(path, original, made_from | shape, first, skipped)
    chunks = original.chunks(start) if made_from else original.chunks_with_advice(start)
    try:
        with contextlib.closing(journal), contextlib.closing(chunks):
            for chunk in chunks:
                journal.add(chunk)
            return journal.path, journal.finish()
    except BaseException as error:
        is_full = isinstance(error, OSError) and storage.is_full(error)
        # Rows that need a key would make the next build refuse, which a short one is not worth.
        if is_full or journal.saved == first or not (made_from or original.is_slow):
            storage.remove([journal.path])
        if isinstance(error, OSError) and is_full:
            raise _no_room(path, error, "Free some, or choose another path") from None
        if journal.saved and journals_of(path):
            condition = "" if made_from else " if you give it a key="
            error.add_note(
                f"The first {journal.saved:,} samples are kept, and the next build goes on from "
                f"there{condition}. To compute them again, delete {reuse.journal_pattern(path)}"
            )
        raise


def _no_room(path: Path, error: OSError, fix: str) -> OSError:
    return OSError(
        error.errno,
        f"there is no room for the cache {path}, which takes twice its size while it is "
        f"built. {fix}",
    )
