"""Modes for the files that Feedline writes, so that none is more readable than its sources."""

import functools
import os
import stat
from collections.abc import Iterable
from pathlib import Path

PRIVATE, _GROUP, _PUBLIC = 0o600, 0o660, 0o666


def mode_for(target: Path, sources: Iterable[str | None]) -> int:
    """The mode to create `target` with, which the umask narrows further.

    A source that is None, such as a URL or data in memory, is taken to be private.
    """
    if os.name != "posix":  # There a file takes the access rules of its folder.
        return _PUBLIC
    folder = target.parent.resolve()
    # The folders above the target guard it as well as they guard the sources.
    seen, mode = {str(each) for each in (folder, *folder.parents)}, _PUBLIC
    real_folder = functools.cache(os.path.realpath)
    try:
        group = _group_of_new_files(folder)
        for source in sources:
            if source is None:
                return PRIVATE
            file = os.path.realpath(source) if os.path.islink(source) else source
            above, name = os.path.split(file)
            path, needed = os.path.join(real_folder(above), name), stat.S_IROTH
            while path not in seen:
                seen.add(path)
                mode &= _shared_with(path, needed, group)
                path, needed = os.path.dirname(path), stat.S_IXOTH
    except OSError:
        return PRIVATE
    return mode


def _shared_with(path: str, needed: int, group: int | None) -> int:
    """The widest mode whose readers all have the `needed` permission on `path`."""
    status = os.stat(path)
    if not status.st_mode & needed << 3 or _has_acl(path, "access"):
        return PRIVATE
    if status.st_mode & needed:
        return _PUBLIC
    return _GROUP if status.st_gid == group else PRIVATE


def _group_of_new_files(folder: Path) -> int | None:
    """None if that differs between systems, or if the folder gives further users its rights."""
    status = folder.stat()
    is_certain = status.st_mode & stat.S_ISGID or status.st_gid == os.getegid()
    return status.st_gid if is_certain and not _has_acl(folder, "default") else None


def _has_acl(path: str | Path, kind: str) -> bool:
    """With an access control list, the mode no longer tells who can read."""
    try:
        return hasattr(os, "getxattr") and bool(os.getxattr(path, f"system.posix_acl_{kind}"))
    except OSError:
        return False
