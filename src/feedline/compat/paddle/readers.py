"""Reader decorators. A reader is a function that returns a fresh iterable."""

import collections
import contextlib
import itertools
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from feedline.common import checks
from feedline.common.generators import OwnGenerators
from feedline.execute.context import current
from feedline.loader import Loader
from feedline.streams.iterables import onward
from feedline.streams.stream import stream

Reader = Callable[[], Iterable[Any]]

_UNBOUNDED = 1024
_MISSING = object()


class ComposeNotAligned(ValueError):
    """The composed readers have different lengths."""


def _chunks(reader: Reader, size: int) -> Iterator[list[Any]]:
    items = onward(iter(reader()))
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Reader:
    """Lists of items.

    reader: a function that returns an iterable of items.
    batch_size: the items in each list.
    drop_last: leave out a short final list.
    """
    size = int(batch_size)
    if size < 1:
        raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")

    def batches() -> Iterator[list[Any]]:
        return (chunk for chunk in _chunks(reader, size) if len(chunk) == size or not drop_last)

    batches._drop_last = bool(drop_last)  # type: ignore[attr-defined]  # PyReader follows it over places.
    return batches


def cache(reader: Reader) -> Reader:
    """Reads everything now, and gives it from memory from then on.

    reader: a function that returns an iterable of items.
    """
    return tuple(reader()).__iter__


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    """`func` of one item from each reader, until the shortest ends.

    func: a function with one argument for each reader.
    readers: the readers, in the order of those arguments.
    """

    def mapped() -> Iterator[Any]:
        # Not the built-in map, which would take a StopIteration from func for the end.
        return (func(*items) for items in zip(*(reader() for reader in readers)))

    return mapped


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """Shuffles runs of items with Python's global generator.

    reader: a function that returns an iterable of items.
    buf_size: the items in each run.
    """
    size = checks.whole("buf_size", buf_size, 1)

    def shuffled() -> Iterator[Any]:
        for chunk in _chunks(reader, size):
            random.shuffle(chunk)
            yield from chunk

    return shuffled


def chain(*readers: Reader) -> Reader:
    """The items of one reader after another.

    readers: the readers, in order.
    """
    return lambda: (item for reader in readers for item in reader())


def compose(*readers: Reader, check_alignment: bool = True, **ignored: Any) -> Reader:
    """Tuples of one item from each reader. Items that are tuples are spliced in.

    readers: the readers, in order.
    check_alignment: raise `ComposeNotAligned` if their lengths differ. With False, end with the
        shortest.
    ignored: any other option, which gives a warning.
    """
    if ignored:
        checks.warn(f"compose ignores {', '.join(ignored)}; its one option is check_alignment")

    def composed() -> Iterator[tuple[Any, ...]]:
        rows = itertools.zip_longest(*(reader() for reader in readers), fillvalue=_MISSING)
        for count, items in enumerate(rows):
            ended = [index for index, item in enumerate(items) if item is _MISSING]
            if ended and check_alignment:
                raise ComposeNotAligned(
                    f"reader {ended[0]} ended after {count} items, before others"
                )
            if ended:
                return
            yield sum((item if isinstance(item, tuple) else (item,) for item in items), ())

    return composed


def firstn(reader: Reader, n: int) -> Reader:
    """The first items of a reader.

    reader: a function that returns an iterable of items.
    n: how many. A negative number means all of them.
    """
    stop = checks.whole("n", n, None)
    return lambda: itertools.islice(reader(), stop if stop >= 0 else None)


class _Opaque:
    """Carries an item through a loader untouched."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __copy__(self) -> "_Opaque":
        return self


def buffered(reader: Reader, size: int) -> Reader:
    """Reads ahead on a thread.

    reader: a function that returns an iterable of items.
    size: about how many items to read ahead.
    """
    return xmap_readers(lambda item: item, reader, 1, size)


def xmap_readers(
    mapper: Callable[[Any], Any],
    reader: Reader,
    process_num: int,
    buffer_size: int,
    order: bool = False,
) -> Reader:
    """Maps the items of a reader on threads.

    mapper: a function of one item.
    reader: a function that returns an iterable of items.
    process_num: the number of threads.
    buffer_size: about how many items to map ahead.
    order: has no effect, as the order is always kept.
    """
    workers = checks.whole("process_num", process_num, 1)
    size = checks.whole("buffer_size", buffer_size, None)
    ahead = max(size, workers) if size > 0 else _UNBOUNDED
    # An endless stream with a marked end, since a loader holds an item back to see if it is last.
    wrapped = stream(
        lambda: itertools.chain(map(_Opaque, reader()), itertools.repeat(None)),
        epoch_size=sys.maxsize,
    ).map(lambda each: each and _Opaque(mapper(each.item)))

    def mapped() -> Iterator[Any]:
        with Loader(
            wrapped, 1, shard=(0, 1), executor="thread", workers=workers, prefetch=ahead
        ) as loader:
            for (each,) in loader:
                if each is None:
                    return
                yield each.item

    return mapped


class _ReaderChunks:
    """A dataset for one worker process, whose every sample is the reader's next few items."""

    def __init__(self, reader: Reader, most: int, seed: int) -> None:
        self._reader, self._most, self._seed = reader, most, seed
        self._items: Iterator[Any] | None = None
        self._error: Exception | None = None
        self._generators = OwnGenerators()
        self._last = -1, _Opaque(None)

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, index: int) -> _Opaque:
        if running := current.state.running:
            running[1].keeps_state = True
        if index > 0 and self._items is None:
            raise RuntimeError(
                "a reader's process was lost, and starting it again would repeat its items"
            )
        if index != self._last[0]:  # A loader may read a sample again.
            self._last = index, self._advance()
        return self._last[1]

    def _advance(self) -> _Opaque:
        chunk: list[Any] = []
        deadline = time.perf_counter() + 0.02
        with self._generators:
            if self._items is None:
                self._generators.seed(self._seed)
                self._items = onward(iter(self._reader()))
            try:
                for item in itertools.islice(self._items, 0 if self._error else self._most):
                    chunk.append(item)
                    if time.perf_counter() > deadline:
                        break
            except Exception as error:  # The items before it go first.
                self._error = error
        if self._error and not chunk:
            raise self._error
        return _Opaque(chunk)


def multiprocess_reader(
    readers: Sequence[Reader], use_pipe: bool = True, queue_size: int = 1000
) -> Reader:
    """The items of all readers, each read in a process of its own.

    readers: a list of readers, which must be picklable.
    use_pipe: has no effect.
    queue_size: about how many items to read ahead.
    """
    if not isinstance(readers, list | tuple) or not readers:
        raise ValueError(
            f"readers must be a non-empty list of readers, not {checks.brief(readers)}"
        )
    most = max(1, checks.whole("queue_size", queue_size) // (3 * len(readers)))

    def merged() -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            running: collections.deque[Iterator[_Opaque]] = collections.deque()
            for reader in readers:
                data = _ReaderChunks(reader, most, random.getrandbits(64))
                # So little prefetch keeps each task to one sample, and so in order.
                loader = Loader(data, None, shard=(0, 1), executor="process", workers=1, prefetch=2)
                running.append(stack.enter_context(loader).steps())
            while running:
                chunks = running.popleft()
                if chunk := next(chunks).item:
                    running.append(chunks)
                    yield from chunk

    return merged
