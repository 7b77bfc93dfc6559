"""Identifies a list of files, so that states and caches can tell appended files from other changes.

Identities are stored, so what they cover must never change.
"""

import itertools
import os
import posixpath
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.batch.compare import checksum
from feedline.batch.structure import leaves
from feedline.plan.state import fingerprint

_FOLDERS, _DIGITS = 6, 4


class FileList(NamedTuple):
    """The files or parts that a node reads, in their order."""

    names: Sequence[Any] = ()
    """Paths or URLs. A stream's parts may be any values, also with paths inside them."""
    sizes: Sequence[int] = ()
    """Empty if they are not known."""

    def identity(self) -> list[Any]:
        """The count, a checksum of the sizes and the paths below the shared folder, and its names.

        It differs once the data has moved, so compare it only through `leading`.
        """
        folder, keys = self._keys()
        return [len(keys), checksum(keys), _marks(folder[-_FOLDERS:])]

    def leading(self, saved: Sequence[Any]) -> int:
        """How many files had the identity `saved`, if they are the first of these. Otherwise 0.

        Releases stored `[count, checksum]`, of names without their folders. `[count]` alone stands
        for files that were compared earlier.
        """
        count, *known = saved
        if not 0 < count <= len(self.names):
            return 0
        first, (folder, keys) = FileList(self.names[:count], self.sizes[:count]), self._keys()
        if len(known) == 2:
            own_folder, own_keys = first._keys()
            # Where the files share less now, the folders that they no longer share count too.
            below = _marks(own_folder[len(folder) :])
            is_same = checksum(own_keys) == known[0] and known[1].endswith(below)
        elif known:
            is_same = known[0] in first._released_checksums()
            keys = [[posixpath.basename(v) if type(v) is str else v for v in key] for key in keys]
        else:
            return int(count)
        # A later file that looks like the last of them may be that one, pushed on by a new file.
        is_ambiguous = checksum(keys[count - 1]) in map(checksum, keys[count:])
        return count if is_same and not is_ambiguous else 0

    def _keys(self) -> tuple[list[str], list[list[Any]]]:
        """The folder that the paths share, and for each file its path below that and its size."""
        parts = [list(map(_plain, leaves(name))) for name in self.names]
        paths = [each for part in parts for each in part if type(each) is str and "/" in each]
        folder = _shared_folder(paths)
        for number, part in enumerate(parts):
            part[:] = [v.removeprefix(f"{folder}/") if type(v) is str else v for v in part]
            part += self.sizes[number : number + 1]
        return folder.split("/") if folder else [], parts

    def _released_checksums(self) -> list[int | str]:
        """Those of a dataset's state, a stream's state and a stream's cache."""
        names = [posixpath.basename(str(name)) for name in self.names]
        paths = [each for each in leaves(list(self.names)) if isinstance(each, str | os.PathLike)]
        return [
            zlib.crc32(repr(list(zip(names, self.sizes))).encode()),
            fingerprint(*names),
            checksum(list(map(os.path.basename, paths))),
        ]


def _shared_folder(paths: Sequence[str]) -> str:
    """`commonpath` would not do: it rewrites URLs, and refuses relative paths beside absolute."""
    first, last = (each(paths, default="").split("/")[:-1] for each in (min, max))
    shared = itertools.takewhile(lambda names: names[0] == names[1], zip(first, last))
    return "/".join(name for name, _ in shared)


def _plain(value: Any) -> Any:
    """A path as text. A URL loses its password and its query, as signatures expire."""
    if not isinstance(value, str | os.PathLike):
        return value
    text = os.fsdecode(value).replace(os.sep, "/")
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", text) if "://" in text else text


def _marks(folders: Sequence[str]) -> str:
    return "".join(checksum(name)[:_DIGITS] for name in folders)
