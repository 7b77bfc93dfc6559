"""The one interface through which a stream is read, by loaders, joins and caches alike."""

import abc
import bisect
import collections
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from feedline.plan.records import Records
from feedline.plan.task import Rows, Skipped

T = TypeVar("T", Records, Rows)

_SKIPPED_AT_ONCE = 1024


class Late(Generic[T]):
    """A block's data, worked out by the first thread that needs it.

    So the references of a large table are interleaved and shuffled by the workers.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._made: Callable[[], T] | T = make

    def get(self) -> T:
        if callable(made := self._made):  # Two threads may both do this, with the same result.
            made = self._made = made()
        return made

    def pick(self, which: slice) -> "Late[T]":
        return Late(lambda: self.get().pick(which))


def resolved(data: T | Late[T]) -> T:
    return data.get() if isinstance(data, Late) else data


def _joined(parts: Sequence[Any]) -> Any:
    parts = list(map(resolved, parts))
    return type(parts[0]).joined(parts)


class Block(NamedTuple, Generic[T]):
    """Consecutive rows: a producer's `Records`, or `Rows`, which add the keys of their draws."""

    data: T
    """It may be `Late` in a block from `_more`, from `some`, or from a call with `late=True`."""
    size: int
    after: Callable[[int], Any]
    """Gives the state from which the iterator goes on after the block's first n rows.

    It depends only on the rows up to there, and not on how far reading has got. It must hold
    neither the rows nor an iterator, as a position may be kept for long.
    """


NOT_READY: Block[Any] = Block(Records.among([], np.empty(0, np.int64)), 0, repr)
"""What an iterator gives if it has no rows yet, and was told not to wait."""


class BlockIterator(abc.ABC, Generic[T]):
    """Gives the rows of one pass in order. A subclass implements `_more`.

    Rows are buffered, so a reader can learn how many there are before it takes any. An error waits
    behind the rows that came before it, and is raised whenever it is reached:

        while block := iterator.next(256):
            rows, state = block.data, block.after(block.size)
    """

    inputs: Iterable["BlockIterator[Any]"] = ()
    """The iterators that it has open."""
    has_ended = False
    """Whether the buffer holds all that is left."""
    error: Exception | None = None
    """What follows the rows in the buffer."""
    _traceback: types.TracebackType | None = None

    def __init__(self, state: Any) -> None:
        """`state` is what it was opened with, or None at the start of its pass."""
        self.held = 0
        """How many rows the buffer holds."""
        self.state: Callable[[], Any] = lambda: state
        """Gives the state after the rows taken so far. It may be kept, and called later."""
        self._blocks: collections.deque[Block[T]] = collections.deque()
        self._used = self._owed = 0
        """How many rows of the first block are gone, and how many coming ones must go."""
        self._is_at_start = state is None

    @abc.abstractmethod
    def _more(self, rows: int, wait: bool) -> Block[T] | None:
        """The next rows, of which about `rows` are wanted. None after the last.

        Unless it may `wait`, it gives `NOT_READY` in place of anything that takes long.
        """

    def skipping(self, rows: int) -> Self:
        """Leaves out the first rows, which lie before the state that it was opened with."""
        self._owed += rows
        return self

    def ready(self, rows: int, wait: bool = True) -> int:
        """Fills the buffer up to so many rows, as far as it can. Gives how many it holds."""
        while self.held < rows and not (self.has_ended or self.error):
            try:
                block = self._more(min(self._owed, _SKIPPED_AT_ONCE) or rows - self.held, wait)
            except Exception as error:
                # It keeps the traceback that it had below, which every iterator would lengthen.
                below = (each._traceback for each in self.inputs if each.error is error)
                self.error, self._traceback = error, next(below, error.__traceback__)
                break
            if block is NOT_READY:
                break
            if block is not None:
                self._add(block)
            elif self._owed:
                self.error = RuntimeError("the stream now ends before the saved position")
            else:
                self.has_ended = True
        return self.held

    def _add(self, block: Block[T]) -> None:
        skipped = min(self._owed, block.size)
        self._owed -= skipped
        if skipped < block.size:
            self._used += skipped
            self._blocks.append(block)
            self.held += block.size - skipped

    @property
    def has_stopped(self) -> bool:
        """Whether no more rows will come than it holds."""
        return self.has_ended or self.error is not None

    def stalled(self) -> Block[Any] | None:
        """For a reader that needs more rows than it holds: the error, None or `NOT_READY`."""
        if self.error:
            raise self.error.with_traceback(self._traceback)
        return None if self.has_ended else NOT_READY

    def next(self, rows: int, wait: bool = True) -> Block[T] | None:
        """Up to so many rows. None after the last, and `NOT_READY` if it would have to wait."""
        count = min(rows, self.ready(rows, wait))
        return self.take(count) if count else self.stalled()

    def some(self, rows: int, wait: bool) -> Block[T] | None:
        """As `next`, but only rows that came together, for a reader that just passes them on."""
        if not (self.held or self.ready(rows, wait)):
            return self.stalled()
        return self.take(min(rows, self._blocks[0].size - self._used), late=True)

    def peek(self, rows: int, late: bool = False) -> Block[T]:
        """The first rows in the buffer, which stay there."""
        parts, ends, marks = [], [], []
        start, count = self._used, 0
        for data, size, after in self._blocks:
            stop = min(size, start + rows - count)
            parts.append(data if stop - start == size else data.pick(slice(start, stop)))
            marks.append((after, start - count))
            count += stop - start
            ends.append(count)
            if count == rows:
                break
            start = 0
        before = None if self._is_at_start else self.state
        whole: Any = parts[0] if len(parts) == 1 else Late(functools.partial(_joined, parts))
        after = functools.partial(_after, before, ends, marks)
        return Block(whole if late else resolved(whole), rows, after)

    def drop(self, rows: int) -> None:
        """Removes the first rows from the buffer."""
        if not rows:
            return
        self.held -= rows
        used, blocks = self._used + rows, self._blocks
        while used > blocks[0].size:
            used -= blocks.popleft().size
        self.state, self._is_at_start = functools.partial(blocks[0].after, used), False
        if used == blocks[0].size:
            used -= blocks.popleft().size
        self._used = used

    def take(self, rows: int, late: bool = False) -> Block[T]:
        """The first rows in the buffer, which leave it."""
        block = self.peek(rows, late)
        self.drop(rows)
        return block

    def unnoted(self) -> list[Skipped]:
        """Once it has ended, the bad records that it left out and could note on no row."""
        return [skipped for each in self.inputs for skipped in each.unnoted()]

    def close(self) -> None:
        """Ends the work that runs ahead. An iterator that has ended needs no such call."""
        for each in self.inputs:
            each.close()


def _after(
    before: Callable[[], Any] | None, ends: Sequence[int], marks: Sequence[Any], rows: int
) -> Any:
    """For a block of several parts. Each has its end, and a mark: its `after` and its offset."""
    if before and not rows:
        return before()
    after, shift = marks[bisect.bisect_left(ends, rows)]
    return after(rows + shift)
