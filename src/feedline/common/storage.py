"""Files of named arrays, written atomically. This is the stored format of indexes and caches.

The arrays come first, each on a 64-byte boundary. Then a JSON header, its length and its CRC-32,
and the magic word. The header is last so that a truncated file is always detected.
"""

import contextlib
import errno
import glob
import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from feedline.common.permissions import PRIVATE
from feedline.common.tensors import Array

_MAGIC = b"FEEDLINE"
_FOOTER = struct.Struct("<QI8s")
_ALIGNMENT = 64
_WRITE_BYTES = 16 * 2**20
_TAG_BYTES = 6
ANY_TAG = "?" * 2 * _TAG_BYTES
"""Matches the tag of `hidden_beside`. With `*`, "train" would match the files of "train.small"."""


class Damaged(ValueError):
    """A stored file is truncated, corrupt, or was not written by Feedline."""


class Stored(NamedTuple):
    """The contents of a stored file: JSON metadata (`facts`) and named arrays."""

    facts: dict[str, Any]
    arrays: dict[str, Array]


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def locked(path: Path, wait: bool = True, poll_seconds: float = 0.01) -> Iterator[bool]:
    """Locks `path` for writing. Yields False if another process has the lock and `wait` is false.

    The lock is released if its holder dies. It only avoids duplicate work: where locks are
    unavailable, each process writes a complete file of its own.
    """
    import filelock

    name = path.with_name(f".{path.name}.lock")
    was_held, is_busy = os.path.exists(name), False
    # A soft lock would outlive a holder that was killed on another machine.
    lock = filelock.FileLock(name, mode=PRIVATE, fallback_to_soft=False)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=wait, poll_interval=poll_seconds))
        except OSError as error:
            is_busy = isinstance(error, filelock.Timeout)
        else:
            stack.callback(remove, [name])
            if was_held:  # Perhaps by a writer that was killed. The folder may be slow to list.
                remove(path.parent.glob(f".{glob.escape(path.name)}.{ANY_TAG}.part"))
        yield not is_busy


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # Windows keeps a file that is open or mapped.
            path.unlink()


def hidden_beside(path: Path, suffix: str) -> Path:
    """A name that no other writer has."""
    return path.with_name(f".{path.name}.{os.urandom(_TAG_BYTES).hex()}.{suffix}")


def create(path: Path, mode: int = PRIVATE) -> BinaryIO:
    """A new file, which has its mode before anyone can open it."""
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))


@contextlib.contextmanager
def replacing(path: Path, mode: int = PRIVATE, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is renamed to `path` only once it is complete."""
    partial = hidden_beside(path, "part")
    try:
        with create(partial, mode) as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write(
    file: BinaryIO, facts: Mapping[str, Any], arrays: Mapping[str, Array | Iterable[Array]]
) -> None:
    """An array may be given as one or more pieces of one dtype, cut along its first axis."""
    entries = {}
    for name, array in arrays.items():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset, checksum, shape = file.tell(), 0, tuple[int, ...]()
        for piece in [array] if isinstance(array, np.ndarray | np.generic) else array:
            shape = (shape[0] + len(piece), *shape[1:]) if shape else piece.shape
            flat = np.ascontiguousarray(piece).reshape(-1).view(np.uint8)
            for start in range(0, len(flat), _WRITE_BYTES):
                data = flat[start : start + _WRITE_BYTES].data
                checksum = zlib.crc32(data, checksum)
                file.write(data)
        entries[name] = np.lib.format.dtype_to_descr(piece.dtype), shape, offset, checksum
    header = json.dumps({"facts": facts, "arrays": entries}).encode()
    file.write(header + _FOOTER.pack(len(header), zlib.crc32(header), _MAGIC))


def parse(memory: Array, verify: bool) -> Stored:
    """Parses a file's bytes into views. Checks the header, and with `verify` the arrays too."""
    end = len(memory) - _FOOTER.size
    length, checksum, magic = _FOOTER.unpack(memory[end:].data) if end > 0 else (0, 0, b"")
    if magic != _MAGIC:
        raise Damaged("it is cut short, or Feedline did not write it")
    text = memory[max(end - length, 0) : end].tobytes()
    if zlib.crc32(text) != checksum:
        raise Damaged("its header is damaged")
    header, arrays = json.loads(text), {}
    for name, (descr, shape, offset, checksum) in header["arrays"].items():
        dtype = np.lib.format.descr_to_dtype(descr)
        try:
            if dtype.hasobject:
                raise TypeError
            array = arrays[name] = np.ndarray(shape, dtype, memory, offset)
        except TypeError:
            raise Damaged(f"its array {name!r} is damaged") from None
        if verify and zlib.crc32(memory[offset : offset + array.nbytes].data) != checksum:
            raise Damaged(f"its array {name!r} is damaged")
    return Stored(header["facts"], arrays)
