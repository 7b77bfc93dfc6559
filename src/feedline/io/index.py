"""Indexes: the results of scanning a file, kept in the user's cache folder. A stored format."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline import _native
from feedline.common import checks, storage
from feedline.io.file import File

FORMAT = 1
Index: TypeAlias = storage.Stored
Progress: TypeAlias = Callable[[int], None]
"""A callback that receives the number of the file's bytes scanned so far."""
Scan: TypeAlias = Callable[[File, Progress], Index]

_MAPPED_FROM = 2**20
_QUIET_SECONDS = 0.5
_CLOCK_TICK_SECONDS = 0.02


def indexes(files: Sequence[File], scan: Scan, settings: Any) -> list[Index]:
    """Loads or builds each file's index. `settings` is the format and all that affects a scan."""
    folder = storage.cache_folder() / f"index-{FORMAT}"
    paths = [folder / _name(file, settings) for file in files]
    found = list(map(_load, paths, files))
    if all(found):
        return list(filter(None, found))
    from tqdm.auto import tqdm

    total = sum(file.size for file, index in zip(files, found) if index is None)
    done, failures = 0, list[OSError]()
    with tqdm(
        desc="indexing", total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS, disable=None
    ) as bar:

        def progress(taken: int) -> None:
            bar.update(max(done + taken - bar.n, 0))

        # Ranks that start together each index the unlocked files first, then wait for the rest.
        for wait in (False, True):
            for number, (file, path) in enumerate(zip(files, paths)):
                if found[number] is None:
                    with storage.locked(path, wait) as is_ours:
                        if is_ours:
                            index = _load(path, file)
                            found[number] = index or _build(path, file, scan, progress, failures)
                            done += file.size
                            progress(0)
    if failures:
        checks.warn(
            f"The index could not be stored, so the next start will scan again ({failures[0]}). "
            "Set FEEDLINE_CACHE to a folder that can be written"
        )
    return list(filter(None, found))


def _name(file: File, settings: Any) -> str:
    return hashlib.sha256(json.dumps([str(file), settings]).encode()).hexdigest()[:32]


def _stamp(file: File) -> dict[str, Any]:
    return {"format": FORMAT, "size": file.size, "version": file.version}


def _load(path: Path, file: File) -> Index | None:
    try:
        with open(path, "rb") as stored:
            size = os.fstat(stored.fileno()).st_size
            if size >= _MAPPED_FROM and hasattr(_native, "map_file"):
                memory = _native.map_file(stored.fileno(), 0, size, False)
            else:
                memory = np.fromfile(stored, np.uint8)
        index = storage.parse(memory, verify=True)
    except (OSError, storage.Damaged):
        return None
    return index if index.facts["index"] == _stamp(file) else None


def _build(
    path: Path, file: File, scan: Scan, progress: Progress, failures: list[OSError]
) -> Index:
    if file.remote is None:
        # Wait out the file system's clock tick: another write within it would keep the timestamp.
        age = time.time() - os.stat(file.path).st_ctime
        time.sleep(_CLOCK_TICK_SECONDS - age if 0 <= age < _CLOCK_TICK_SECONDS else 0)
    index = scan(file, progress)
    index = Index(json.loads(json.dumps({**index.facts, "index": _stamp(file)})), index.arrays)
    try:
        with storage.replacing(path, durable=False) as stored:
            storage.write(stored, *index)
    except OSError as error:
        if storage.is_full(error):
            raise OSError(
                error.errno,
                f"there is no room for the index of {file} in {path.parent}. "
                "Free some, or set FEEDLINE_CACHE to another folder",
            ) from None
        failures.append(error)
    return _load(path, file) or index
