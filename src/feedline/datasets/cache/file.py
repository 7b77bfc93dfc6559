"""A cache in a file: how it is opened, labelled and written. A stored format."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from feedline.common import cache_folder, storage
from feedline.common.mapped_files import Version, map_file
from feedline.datasets.cache.columns import Arrays, outline, restored
from feedline.datasets.source import Source
from feedline.plan.task import Skipped

FORMAT = 3


class CacheFile(NamedTuple):
    """A cache file, mapped into memory."""

    version: Version
    rows: Source
    skipped: list[Skipped]
    facts: dict[str, Any]
    arrays: Arrays

    @property
    def length(self) -> int:
        """How many samples it was made from."""
        return len(self.rows) + len(self.skipped)


def open_cache(path: Path) -> CacheFile | None:
    if not path.exists():
        return None
    try:
        # Appending replaces the file. So do ranks that each build it, where files cannot be locked.
        version = Version.of(str(path), path.stat(), may_be_replaced=True)
        facts, arrays = storage.parse(map_file(version), verify=False)
    except ValueError as error:
        raise ValueError(
            f"{path} is no usable cache: {error}. Delete it, or choose another path"
        ) from None
    if facts.get("cache") not in range(1, FORMAT + 1):
        raise ValueError(
            f"the cache {path} has format {facts.get('cache')}, and this Feedline reads formats up "
            f"to {FORMAT}. If a newer release wrote it, upgrade"
        )
    with contextlib.suppress(OSError, ValueError):
        facts |= json.loads(_label_path(version).read_bytes())
    # Format 2 has a checksum of the names of a stream's files, and None for a dataset's.
    facts.setdefault(
        "extents", [[facts["files"], facts["file names"]]] if facts.get("files") else []
    )
    skipped = [Skipped(*each) for each in facts.get("skipped", ())]
    return CacheFile(version, restored(facts["columns"], arrays), skipped, facts, dict(arrays))


def write_cache(path: Path, mode: int, facts: Mapping[str, Any], parts: Sequence[Source]) -> None:
    arrays: Arrays = {}
    with storage.replacing(path, mode) as file:
        storage.write(file, {"cache": FORMAT, **facts, "columns": outline(parts, arrays)}, arrays)


def with_key(path: Path, stored: CacheFile, facts: dict[str, Any]) -> CacheFile:
    """Adds the `facts` with a file's first key, unless another process is quicker to give it one.

    The file is replaced by a copy, because other processes may have it mapped.
    """
    with storage.locked(path):
        stored = open_cache(path) or stored
        if "key" not in stored.facts:
            try:
                _replace(path, stored._replace(facts=stored.facts | facts))
            except OSError:
                remember(stored, facts)
        return open_cache(path) or stored


def remember(stored: CacheFile, facts: dict[str, Any]) -> None:
    """Keeps further facts about a file in the cache folder, for this user on this machine."""
    with contextlib.suppress(OSError):
        cache_folder.make((path := _label_path(stored.version)).parent)
        with storage.replacing(path, durable=False) as file:
            file.write(json.dumps(stored.facts | facts).encode())


def _replace(path: Path, stored: CacheFile) -> None:
    """The copy has the owner, permissions and times that the file had."""
    if not ((old := path.stat()).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only")
    with storage.replacing(path) as file:
        if ((new := os.fstat(file.fileno())).st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            os.chown(file.name, old.st_uid, old.st_gid)
        storage.write(file, stored.facts, stored.arrays)
        file.flush()
        shutil.copystat(path, file.name)


def _label_path(version: Version) -> Path:
    name = ascii([version.path, version.size, version.modified])
    return cache_folder.part_of_cache("labels") / hashlib.sha256(name.encode()).hexdigest()[:32]
