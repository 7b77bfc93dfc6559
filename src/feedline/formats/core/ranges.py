"""Records that are ranges of bytes in files."""

import os
from collections.abc import Sequence

import numpy as np

from feedline import _native
from feedline.batch.columns import Slices, offsets_of
from feedline.common.tensors import Array, Ids
from feedline.io import limits
from feedline.io.content import Content
from feedline.io.fetch import changed
from feedline.io.file import read_many

_WORTH_SKIPPING = 2**22


def read_fields(
    contents: Sequence[Content], fields: Sequence[Sequence[Array]], firsts: Ids, ids: Ids
) -> list[tuple[Array, Ids]]:
    """For each field, these rows' records end to end, and their lengths.

    `field[f][r]` is a start and a length in file f, whose first row has the id `firsts[f]`.
    A length of -1 stands for a record that is absent.
    """
    if not fields:
        return []
    numbers, which, rows = _native.locate(firsts, ids)
    found = [
        Slices(tuple(field[n] for n in numbers), rows, which=which).joined() for field in fields
    ]
    starts, lengths = np.maximum(np.concatenate(found), 0).T
    used = [contents[number] for number in numbers]
    read = _from_disk if all(content.is_seekable for content in used) else _in_spans
    data = read(used, np.tile(which, len(fields)), starts, lengths)
    ends = np.cumsum(lengths.reshape(len(fields), -1).sum(axis=1))
    return [(part, each[:, 1]) for part, each in zip(np.split(data, ends[:-1]), found)]


def read_whole(paths: list[bytes]) -> tuple[Array, Ids, Ids, Ids]:
    """Local files end to end, with each one's length there, its size, and its error.

    A file over the limit gets no length. An error is 0, an errno, or -1 if the file has changed.
    """
    sizes, which = _native.file_sizes(paths), np.arange(len(paths), dtype=np.int64)
    lengths = np.where((sizes > 0) & (sizes <= limits.MOST_BLOCK_BYTES), sizes, 0)
    data, errors = _native.read_ranges(paths, sizes, which, np.zeros_like(which), lengths)
    return data, lengths, sizes, errors


def _from_disk(contents: Sequence[Content], which: Ids, starts: Ids, lengths: Ids) -> Array:
    files = [content.file for content in contents]
    paths = [os.fsencode(file.path) for file in files]
    sizes = np.array([file.size for file in files], np.int64)
    times = np.array([int(file.version.split()[0]) for file in files], np.int64)
    data, errors = _native.read_ranges(paths, sizes, which, starts, lengths, times)
    for row in np.flatnonzero(errors)[:1]:
        path, code = files[which[row]].path, int(errors[row])
        raise changed(path) if code < 0 else OSError(code, os.strerror(code), path)
    return data


def _in_spans(contents: Sequence[Content], which: Ids, starts: Ids, lengths: Ids) -> Array:
    """Reads neighbouring records together, and each file from front to back."""
    order = np.lexsort((starts, which))
    order = order[lengths[order] > 0]
    begins, ends = starts[order], (starts + lengths)[order]
    apart = (np.diff(which[order]) != 0) | (begins[1:] - ends[:-1] > _WORTH_SKIPPING)
    cuts = offsets_of(np.diff([0, *np.flatnonzero(apart) + 1, len(order)])).tolist()
    wanted: list[tuple[Content, int, int]] = []
    span_of, places = np.zeros_like(which), np.zeros_like(which)
    for first, stop in zip(cuts, cuts[1:] if len(order) else []):
        start, records = int(begins[first]), order[first:stop]
        wanted.append((contents[which[records[0]]], start, int(ends[first:stop].max()) - start))
        span_of[records], places[records] = len(wanted), begins[first:stop] - start
    plain = iter(read_many((c.file, c.start + at, size) for c, at, size in wanted if c.is_plain))
    spans = [np.empty(0, np.uint8)]
    for content, start, size in wanted:
        data = next(plain) if content.is_plain else content.read(start, size)
        if len(data) < size:
            raise changed(str(content.file))
        spans.append(np.frombuffer(data, np.uint8))
    return Slices(tuple(spans), places, lengths, "bytes", span_of).joined()
