"""The user's cache folder, which nobody else may read: it holds copies of private data."""

import contextlib
import functools
import os
import re
import stat
from pathlib import Path

from feedline.common import storage
from feedline.common.permissions import PRIVATE

_PRIVATE_FOLDER = 0o700
_PARTS = ("index-1", "labels", "remote", "unpacked")
# The names that Feedline gives, with those of their lock files and temporary files.
_OUR_PART = re.compile(rf"\.?({'|'.join(_PARTS)})(\.tally.*)?")
_OUR_FILE = re.compile(r"\.?[0-9a-f]{32}(-\d+)?(\.lock|\.\w+\.part)?")


def part_of_cache(name: str) -> Path:
    """The path of one subfolder. What an earlier release left open to others is closed first."""
    if chosen := os.environ.get("FEEDLINE_CACHE"):
        root = Path(chosen).expanduser()
    else:
        root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "feedline")
    _close(root)
    return root / name


def make(part: Path) -> None:
    for folder in part.parent, part:
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)


def locked(path: Path, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
    with contextlib.suppress(OSError):  # The write that follows reports this.
        make(path.parent)
    return storage.locked(path, wait)


@functools.cache
def _close(root: Path) -> None:
    for part in _PARTS:
        _close_folder(root / part, _OUR_FILE)
    _close_folder(root, _OUR_PART)


def _close_folder(folder: Path, our_names: re.Pattern[str]) -> None:
    """Closes our files in it, and then the folder, unless it also holds what is not ours."""
    with contextlib.suppress(OSError):
        if os.name != "posix" or not (status := folder.stat()).st_mode & 0o077:
            return
        # A sticky folder, such as /tmp, is there for everyone.
        is_all_ours = status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if not our_names.fullmatch(path.name) or path.lstat().st_uid != os.geteuid():
                    is_all_ours = False
                elif path.is_file() and not path.is_symlink():
                    path.chmod(PRIVATE)
        if is_all_ours:
            folder.chmod(_PRIVATE_FOLDER)
