"""`fl.read(stream=True)`: files read from front to back, several at once, with no index."""

import collections
import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from feedline.execute.machine import usable_cpus
from feedline.formats.core.chunks import Split
from feedline.formats.core.file_stream import FileStream
from feedline.formats.core.options import Options
from feedline.formats.core.registry import all_formats
from feedline.io.file import File
from feedline.io.listing import Listing
from feedline.plan.file_list import FileList
from feedline.plan.randomness import digest
from feedline.plan.records import Records
from feedline.plan.state import fingerprint, other_change
from feedline.plan.stream_position import State
from feedline.streams.blocks import Block, BlockIterator, Late, resolved
from feedline.streams.context import Context
from feedline.streams.node import DEFAULT_WINDOW, PartState, Producer

# Changing either of the next two values changes the shuffle order.
_OPEN_FILES = 8
_FIRST_WINDOW = 128
# Files that wait are opened only once this many records are out, so as not to delay the first.
_WAITING_AFTER = 512
_LEAST_WAITING = 4
_REMOTE_THREADS = 2 * _OPEN_FILES


class StreamedFiles(Producer):
    """A shuffle takes one row from each of several open files in turn.

    Its state says how many files it has "begun", and has a position in each "open" one, in the
    order of their turns. After files were appended, "parts" says how many the pass began with.
    """

    first_window, can_change = _FIRST_WINDOW, True

    def __init__(
        self,
        name: str,
        split: Split,
        listing: Listing,
        options: Options,
        window: int | None,
        epoch_size: int | None,
    ) -> None:
        super().__init__()
        self.files, self.name = listing.files(), f"read({listing.shown})"
        self.window, self.epoch_size = window or DEFAULT_WINDOW, epoch_size
        self._format, self._split, self._listing, self._options = name, split, listing, options
        self.most_lanes = len(self.files)

    def open(self, context: Context, state: Any) -> BlockIterator[Records]:
        count = (state or {}).get("parts", len(self.files))
        width, cpus = _OPEN_FILES if context.shuffle else 1, usable_cpus()
        threads = context.runtime.threads("a file", cpus)
        if self.files[0].remote and threads.workers < _REMOTE_THREADS:
            threads.resize(_REMOTE_THREADS)
        numbers = context.part_numbers(count)
        # Between them, the open files keep every core busy.
        sharing = min(width, len(numbers))

        def open_file(number: int, offset: int = 0, _: Any = None, own: Any = None) -> FileStream:
            one = self._listing.only(number, self.files[number])
            split = functools.partial(self._split, one, self._options)
            place = number, str(self.files[number]), offset
            return FileStream(split, *place, own, context.runtime, threads, sharing)

        return _RoundRobin(open_file, numbers, width, state)

    @property
    def file_list(self) -> FileList:
        return FileList(list(map(str, self.files)), [file.size for file in self.files])

    def first_files(self, count: int) -> Self:
        shorter = copy.copy(self)
        shorter.files, shorter.most_lanes = self.files[:count], count
        return shorter

    def outline(self) -> dict[str, Any]:
        return {"format": fingerprint(self._format), "files": self.file_list.identity()}

    def migrate(self, context: Context, at: PartState, outline: State, until: float) -> PartState:
        """A pass that has begun ends on the files that it had."""
        is_alike = outline.get("format") == fingerprint(self._format)
        if not (count := is_alike and self.file_list.leading(outline["files"])):
            raise other_change(
                f"{self.name} has changed otherwise than by files added after its last"
            )
        return at._replace(own={"parts": count, **(at.own or {})}) if at.offset or until else at

    def input_files(self) -> list[File]:
        return self.files

    def arguments(self) -> Any:
        entries = self._listing.entries[: len(self.files)]
        # Another package's reader is code that cannot be identified.
        code = self._split if all_formats()[self._format].is_plugin else self._format
        # How the files were named decides which `key=value` folders are columns.
        named = self._listing.shown.count("="), [(each.folders, each.is_named) for each in entries]
        return code, self._options, named

    def describe(self) -> str:
        sizes = np.array([file.size for file in self.files], np.int64)
        return f"read({self._format} stream {digest(sizes)}).interleave({_OPEN_FILES})"


class _RoundRobin(BlockIterator[Records]):
    """Takes one row from each open file in turn. The next file replaces one that ends."""

    def __init__(
        self,
        open_file: Callable[..., FileStream],
        numbers: list[int],
        width: int,
        state: State | None,
    ) -> None:
        super().__init__(state)
        self._open_file, self._numbers = open_file, numbers
        self._pinned = {"parts": state["parts"]} if state and "parts" in state else {}
        first = [[number] for number in numbers[:width]]
        self._begun = (state or {}).get("begun", len(first))
        self._open = collections.deque(
            itertools.starmap(open_file, (state or {}).get("open", first))
        )
        self._waiting: collections.deque[FileStream] = collections.deque()
        """The next files, opened ahead."""
        self._most_waiting, self._given = max(width, _LEAST_WAITING), 0

    def _more(self, rows: int, wait: bool) -> Block[Records] | None:
        while files := list(self._open):
            rounds = math.ceil(rows / len(files))
            counts = [file.ready(rounds, wait) for file in files]
            if counts[0]:
                if 0 in counts:
                    return self._rounds(files[: counts.index(0)], 1)
                return self._rounds(files, min(rounds, *counts))
            if (stalled := files[0].stalled()) is not None:
                return stalled
            self._open.popleft()
            if self._begun < len(self._numbers):
                self._open_ahead()
                self._open.appendleft(self._waiting.popleft())
                self._begun += 1
        return None

    def _rounds(self, files: Sequence[FileStream], rounds: int) -> Block[Records]:
        """So many rows from each of the first open files."""
        before = [(file.number, file.offset, file.state) for file in self._open]
        parts, _, afters = zip(*(file.take(rounds, late=True) for file in files))
        self._open.rotate(-len(files))
        self._given += (size := rounds * len(files))
        if self._given >= _WAITING_AFTER:
            self._open_ahead()
        state = self._pinned | {"begun": self._begun}
        after = functools.partial(_after, state, before, afters)
        records: Any = Late(functools.partial(_in_turns, parts))
        return Block(records, size, after)

    def _open_ahead(self) -> None:
        first = self._begun + len(self._waiting)
        stop = self._begun + self._most_waiting
        self._waiting += map(self._open_file, self._numbers[first:stop])

    def close(self) -> None:
        for file in *self._open, *self._waiting:
            file.close()


def _in_turns(files: Sequence[Records]) -> Records:
    parts = list(map(resolved, files))
    return Records.among(parts, np.stack([part.refs for part in parts], axis=1).ravel())


def _after(state: State, before: Sequence[Any], afters: Sequence[Any], rows: int) -> State:
    files = []
    for turn, (number, offset, unmoved) in enumerate(before):
        count = len(range(turn, rows, len(afters))) if turn < len(afters) else 0
        files.append([number, offset + count, None, afters[turn](count) if count else unmoved()])
    turn = rows % len(files)
    return state | {"open": files[turn:] + files[:turn]}
