"""Records that are ranges of bytes in files."""

import os
from collections.abc import Sequence

import numpy as np

from feedline import _native
from feedline.batch.columns import Slices, offsets_of
from feedline.common.tensors import Array, Ids
from feedline.formats.table import gathered, numbered
from feedline.io.content import Content
from feedline.io.file import changed

_WORTH_SKIPPING = 2**22


def read_ranges(
    contents: Sequence[Content], ranges: Sequence[Array], which: Ids, rows: Ids
) -> tuple[Array, Ids]:
    """The records end to end, and their lengths. `ranges[f][r]` is a start and a length.

    A length of -1 stands for a record that is absent.
    """
    numbers, which = numbered(which, len(contents))
    found = gathered([ranges[number] for number in numbers], which, rows).T
    (starts, lengths), stated = np.maximum(found, 0), found[1]
    used = [contents[number] for number in numbers]
    if all(content.is_seekable for content in used):
        paths = [os.fsencode(content.file.path) for content in used]
        sizes = np.array([content.file.size for content in used], np.int64)
        data, errors = _native.read_ranges(paths, sizes, which, starts, lengths)
        for row in np.flatnonzero(errors)[:1]:
            path, code = used[which[row]].file.path, int(errors[row])
            raise changed(path) if code < 0 else OSError(code, os.strerror(code), path)
        return data, stated
    return _in_spans(used, which, starts, lengths), stated


def _in_spans(contents: Sequence[Content], which: Ids, starts: Ids, lengths: Ids) -> Array:
    """Reads neighbouring records together, and each file from front to back."""
    order = np.lexsort((starts, which))
    order = order[lengths[order] > 0]
    begins, ends = starts[order], (starts + lengths)[order]
    apart = (np.diff(which[order]) != 0) | (begins[1:] - ends[:-1] > _WORTH_SKIPPING)
    cuts = offsets_of(np.diff([0, *np.flatnonzero(apart) + 1, len(order)])).tolist()
    spans = [np.empty(0, np.uint8)]
    span_of, places = np.zeros_like(which), np.zeros_like(which)
    for first, stop in zip(cuts, cuts[1:] if len(order) else []):
        content, start = contents[which[order[first]]], int(begins[first])
        size = int(ends[first:stop].max()) - start
        data = content.read(start, size)
        if len(data) < size:
            raise changed(str(content.file))
        span_of[order[first:stop]], places[order[first:stop]] = (
            len(spans),
            begins[first:stop] - start,
        )
        spans.append(np.frombuffer(data, np.uint8))
    return Slices(tuple(spans), places, lengths, "bytes", span_of).joined()
