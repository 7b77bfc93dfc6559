"""Indexes: the results of scanning a file, kept in the user's cache folder. A stored format."""

import contextlib
import functools
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from feedline import _native
from feedline.common import cache_folder, checks, storage
from feedline.io import stored_index, urls
from feedline.io.concurrency import WIDTH, concurrently
from feedline.io.file import File

FORMAT = 1
Index: TypeAlias = storage.Stored
Progress: TypeAlias = Callable[[int], None]
"""A callback that receives the number of the file's bytes scanned so far."""
Scan: TypeAlias = Callable[[File, Progress], Index]

_MAPPED_FROM = 2**20
_LOCKED_FROM = 2**16
"""A smaller local file is scanned in about the time that its lock would take."""
_QUIET_SECONDS = 0.5
_CLOCK_TICK_SECONDS = 0.02
_UNCHECKED = "page checksums"
"""The fact that marks an index as taken from beside the data, and only right if the pages are."""


def current_indexes(
    files: Sequence[File],
    scan: Scan,
    settings: Any,
    is_outdated: Callable[[Index], bool],
    new_settings: Any,
) -> list[Index]:
    """As `indexes`, for a scan that has changed. An outdated index is made again, beside it."""
    found = indexes(files, scan, settings)
    outdated = [number for number, index in enumerate(found) if is_outdated(index)]
    for number, index in zip(outdated, indexes([files[n] for n in outdated], scan, new_settings)):
        found[number] = index
    return found


def indexes(files: Sequence[File], scan: Scan, settings: Any) -> list[Index]:
    """Loads or builds each file's index. `settings` is the format and all that affects a scan."""
    cache = cache_folder.part_of_cache(f"index-{FORMAT}")
    paths = [cache / _name(file, settings) for file in files]
    if stored_index.recordings:
        return _record(files, paths, scan, settings)
    found = list(map(_load, paths, files))
    failures = list[OSError]()
    if not all(found) and (folder := _folder(files)):
        missing = [number for number, index in enumerate(found) if index is None]
        stored = stored_index.StoredIndex(files[0].remote, folder)
        for place, index, checksums in stored.load([files[n] for n in missing], settings):
            number, facts = missing[place], {_UNCHECKED: checksums} if checksums else {}
            index = Index({**index.facts, **facts}, index.arrays)
            found[number] = _keep(paths[number], files[number], index, failures)
        failures.clear()  # The next start will find these again.

    def build(number: int, scan: Callable[[], Index], wait: bool) -> bool:
        path, file = paths[number], files[number]
        is_quick = file.size < _LOCKED_FROM and not file.remote
        with (
            contextlib.nullcontext(True) if is_quick else cache_folder.locked(path, wait) as is_ours
        ):
            if is_ours:
                found[number] = _load(path, file) or _keep(path, file, scan(), failures)
        return is_ours

    _scan_all({n: file for n, file in enumerate(files) if found[n] is None}, scan, build)
    if failures:
        checks.warn(
            f"The index could not be stored, so the next start will scan again ({failures[0]}). "
            "Set FEEDLINE_CACHE to a folder that can be written"
        )
    return list(filter(None, found))


def _record(files: Sequence[File], paths: list[Path], scan: Scan, settings: Any) -> list[Index]:
    """Scans every file anew, for `feedline index`."""
    found: dict[int, stored_index.Scanned] = {}

    def build(number: int, scan: Callable[[], Index], wait: bool) -> bool:
        file, began = files[number], time.monotonic()
        index, seconds = scan(), time.monotonic() - began
        index = _keep(paths[number], file, index, [])
        checksums = stored_index.checksums_of(file)
        found[number] = stored_index.Scanned(file, settings, index, seconds, checksums)
        return True

    if not files:
        return []
    if not (folder := _folder(files)):
        raise ValueError(
            f"no index can be stored beside {files[0]}: "
            "the files must be under one folder, outside any zip archive, and have no URL query"
        )
    _scan_all(dict(enumerate(files)), scan, build)
    scans = [found[number] for number in range(len(files))]
    stored_index.recordings[-1].setdefault((files[0].remote, folder), []).extend(scans)
    return [each.result for each in scans]


def _scan_all(
    files: dict[int, File], scan: Scan, build: Callable[[int, Callable[[], Index], bool], bool]
) -> None:
    """Calls `build(number, scan, wait)` for each file. If not to wait, it may decline."""
    if not files:
        return
    from tqdm.auto import tqdm

    # Local scans are limited by Python, where threads would only get in each other's way.
    width = min(WIDTH, len(files)) if any(file.remote for file in files.values()) else 1
    taken, lock, has_ended = dict.fromkeys(files, 0), threading.Lock(), False

    def advance(number: int, to: int) -> None:
        if has_ended:  # Another scan has failed, or the user has interrupted.
            raise KeyboardInterrupt
        if to > taken[number]:
            with lock:
                bar.update(to - taken[number])
            taken[number] = to

    def scanned(number: int) -> Index:
        if (file := files[number]).remote is None:
            # Wait out the clock's tick: another write within it would keep the file's timestamp.
            age = time.time() - os.stat(file.path).st_ctime
            time.sleep(_CLOCK_TICK_SECONDS - age if 0 <= age < _CLOCK_TICK_SECONDS else 0)
        with file.scanning(ahead=min(2 * WIDTH // width, WIDTH // 2)):
            return scan(file, lambda to: advance(number, to))

    def attempt(number: int, wait: bool) -> bool:
        if is_built := build(number, lambda: scanned(number), wait):
            advance(number, files[number].size)
        return is_built

    total, left = sum(file.size for file in files.values()), list(files)
    with tqdm(
        desc="indexing", total=total, unit="B", unit_scale=True, delay=_QUIET_SECONDS, disable=None
    ) as bar:
        try:
            # Ranks that start together each index the unlocked files first, then wait for the rest.
            for wait in (False, True):
                each = functools.partial(attempt, wait=wait)
                built = list(concurrently(each, left, width))
                left = [number for number, is_built in zip(left, built) if not is_built]
        finally:
            has_ended = True


def _folder(files: Sequence[File]) -> str | None:
    # A member of an archive has a class of its own, and is in no folder.
    is_one_store = len({file.remote for file in files}) == 1 and type(files[0]) is File
    return stored_index.folder_of([file.path for file in files]) if is_one_store else None


def _name(file: File, settings: Any) -> str:
    path = str(file) + urls.query(file.path)
    return hashlib.sha256(json.dumps([path, settings]).encode()).hexdigest()[:32]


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
    return _adopted(index, file) if index.facts["index"] == _stamp(file) else None


def _adopted(index: Index, file: File) -> Index:
    """Has the file's reads check its pages, if the index depends on that."""
    if (checksums := index.facts.pop(_UNCHECKED, None)) and file.remote:
        file.remote.checksums[file.path] = bytes.fromhex(checksums)
    return index


def _keep(path: Path, file: File, index: Index, failures: list[OSError]) -> Index:
    index = Index(json.loads(json.dumps({**index.facts, "index": _stamp(file)})), index.arrays)
    try:
        cache_folder.make(path.parent)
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
    return _load(path, file) or _adopted(index, file)
