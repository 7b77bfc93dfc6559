"""Reads remote files in pages: each from the cache, from another thread's request, or fetched."""

import collections
import contextlib
import hashlib
import itertools
import os
import struct
import threading
import zlib
from collections.abc import Generator, Iterable, Iterator, Sequence

from feedline.io import hub
from feedline.io.concurrency import concurrently
from feedline.io.fetch import PAGE, Object, fetch

_REQUEST_PAGES = 4
_FARTHEST_SKIP = 8


class _Claim:
    """Pages that one thread is getting, and that others wait for."""

    def __init__(self) -> None:
        self.pages: dict[int, bytes] = {}
        self.done = threading.Event()


_claims: dict[tuple[str, int], _Claim] = {}
_scans: dict[tuple[Object, int], "_Scan"] = {}
"""By file and thread."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_claims.clear)


def checksum(page: bytes) -> bytes:
    return struct.pack("<I", zlib.crc32(page))


def read(file: Object, start: int, stop: int) -> bytes:
    number, first = divmod(start, PAGE)
    if (
        scan := _scans.get((file, threading.get_ident()))
    ) and stop - start <= _REQUEST_PAGES * PAGE:
        return b"".join(scan.page(n)[part] for n, part in _parts(start, stop))
    if first + stop - start <= PAGE and file.url not in file.remote.checksums:
        name, size = f"{_key(file)}-{number}", _size(file, number)
        if data := file.remote.cache.read(name, first, stop - start, size):
            return data
    return read_many([(file, start, stop)])[0]


def read_many(ranges: Sequence[tuple[Object, int, int]]) -> list[bytes]:
    """The bytes of each (file, start, stop)."""
    uses: dict[Object, dict[int, list[tuple[int, slice]]]] = {}
    for index, (file, start, stop) in enumerate(ranges):
        by_page = uses.setdefault(file, collections.defaultdict(list))
        for number, part in _parts(start, stop):
            by_page[number].append((index, part))

    def cut(request: tuple[Object, range]) -> list[tuple[int, bytes]]:
        file, run = request
        pages = zip(run, _pages(file, run))
        return [(index, page[part]) for n, page in pages for index, part in uses[file][n]]

    requests = [(file, run) for file in uses for run in _runs(sorted(uses[file]))]
    pieces: list[list[bytes]] = [[] for _ in ranges]
    for found in concurrently(cut, requests) if len(requests) > 1 else map(cut, requests):
        for index, piece in found:
            pieces[index].append(piece)
    pieces.reverse()  # Each range's pieces are freed as soon as they are joined.
    return [b"".join(pieces.pop()) for _ in ranges]


def chunks(file: Object, start: int, stop: int, ahead: int) -> Generator[bytes, None, None]:
    """A page at a time. The first is fetched alone, as it may be all that is wanted."""
    first, last = start // PAGE, -(-stop // PAGE)

    def later() -> Iterator[range]:
        number = first + 1
        while number < last:  # Small requests first, so that the next pages do not wait for later.
            count = min(1 + (number - first - 1) // 4, _REQUEST_PAGES)
            yield range(number, min(number + count, last))
            number += count

    parts = _parts(start, stop)
    yield _pages(file, range(first, first + 1))[0][next(parts)[1]]
    with contextlib.closing(
        concurrently(lambda run: _pages(file, run), later(), ahead, ahead)
    ) as runs:
        for pages in runs:
            while pages:
                yield pages.pop(0)[next(parts)[1]]


@contextlib.contextmanager
def scanning(file: Object, ahead: int) -> Iterator[None]:
    """Meanwhile, this thread's reads of the file are fetched ahead once they go page by page."""
    key = file, threading.get_ident()
    scan = _scans[key] = _Scan(file, ahead)
    try:
        yield
    finally:
        del _scans[key]
        scan.stop()


class _Scan:
    """The last two pages that a scan has read, and the requests for those that follow."""

    def __init__(self, file: Object, ahead: int) -> None:
        self._file, self._ahead = file, ahead
        self._recent: dict[int, bytes] = {}
        self._coming: Generator[bytes, None, None] | None = None
        self._next = -1

    def page(self, number: int) -> bytes:
        if number in self._recent:
            return self._recent[number]
        if not 0 <= number - self._next < _FARTHEST_SKIP:
            self.stop()
        if not self._coming and number == self._next:
            self._coming = chunks(self._file, number * PAGE, self._file.size, self._ahead)
        if coming := self._coming:
            self._coming = None  # An error ends the generator.
            page = next(itertools.islice(coming, number - self._next, None))
            self._coming = coming
        else:
            (page,) = _pages(self._file, range(number, number + 1))
        self._recent = dict([*self._recent.items()][-1:]) | {number: page}
        self._next = number + 1
        return page

    def stop(self) -> None:
        if self._coming:
            self._coming.close()
        self._coming = None


def _pages(file: Object, run: range) -> list[bytes]:
    if copy := hub.local_copy(file.url, file.size, file.version):
        with open(copy, "rb") as stream:
            stream.seek(run.start * PAGE)
            pages = [stream.read(PAGE) for _ in run]
    else:
        pages = _shared(file, run)
    expected = file.remote.checksums.get(file.url)
    if expected and expected[4 * run.start : 4 * run.stop] != b"".join(map(checksum, pages)):
        raise file.changed()
    return pages


def _shared(file: Object, run: range) -> list[bytes]:
    """Gets the pages that no other thread is getting, and then waits for the rest."""
    key, cache = _key(file), file.remote.cache
    found: dict[int, bytes] = {}

    def keep(number: int, page: bytes) -> None:
        if not (file.is_read_once and number in run and number):
            with contextlib.suppress(OSError):  # Without a cache, the page is only fetched again.
                cache.write(f"{key}-{number}", [page])

    # If another thread's request fails, this one makes its own on the next round.
    while missing := [number for number in run if number not in found]:
        ours = _Claim()
        try:
            claims = {number: _claims.setdefault((key, number), ours) for number in missing}
            claimed = [number for number in missing if claims[number] is ours]
            for number in claimed:
                if page := cache.read(f"{key}-{number}", 0, PAGE, _size(file, number)):
                    ours.pages[number] = page
            for gap in _runs(number for number in claimed if number not in ours.pages):
                pages = fetch(file, gap.start * PAGE, min(gap.stop * PAGE, file.size), keep)
                for number, page in zip(gap, pages, strict=True):
                    ours.pages[number] = page
                    keep(number, page)
        finally:
            for number in missing:
                if _claims.get((key, number)) is ours:
                    del _claims[key, number]
            ours.done.set()
        for number, claim in claims.items():
            claim.done.wait()
            if number in claim.pages:
                found[number] = claim.pages[number]
    return [found[number] for number in run]


def _runs(numbers: Iterable[int]) -> list[range]:
    """Rising page numbers as runs of neighbours, each short enough for one request."""
    runs: list[range] = []
    for number in numbers:
        if runs and runs[-1].stop == number and len(runs[-1]) < _REQUEST_PAGES:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs


def _parts(start: int, stop: int) -> Iterator[tuple[int, slice]]:
    """Each page that holds some of these bytes, and which of its bytes they are."""
    for number in range(start // PAGE, -(-stop // PAGE)):
        yield number, slice(max(start - number * PAGE, 0), stop - number * PAGE)


def _key(file: Object) -> str:
    text = f"{file.url} {file.size} {file.version}"
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _size(file: Object, number: int) -> int:
    return min(PAGE, file.size - number * PAGE)
