"""Guards against the ways in which users' iterables would silently lose or repeat records."""

import copy
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from feedline.batch.compare import checksum
from feedline.batch.structure import copy_record


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def onward(iterator: Iterator[Any]) -> Iterator[Any]:
    """Safe to slice again and again, which calls `__iter__`: some classes start over in that."""
    return iterator if inspect.isgenerator(iterator) else map(next, itertools.repeat(iterator))


def unshared(records: Iterator[Any], always: bool) -> Iterator[Any]:
    """Copies every record if making the second changed the first: the buffer is reused."""

    def pieces() -> Iterator[Any]:
        for first in records:
            before = checksum(first)
            yield (copy_record(first),)
            for second in records:
                rest = itertools.chain([second], records)
                reused = first is second or checksum(first) != before
                yield map(copy_record, rest) if reused else rest
                break
            break

    return map(copy_record, records) if always else itertools.chain.from_iterable(pieces())


def _reference(thing: object) -> Callable[[], object]:
    """Weak where possible, so that a generator or file ends on the thread that reads it."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing


class History:
    """What has been read of a stream's objects, for when its factory gives the same one again."""

    def __init__(self) -> None:
        self._last_iterator: Callable[[], object] = lambda: None
        self._first_states: dict[int, tuple[Callable[[], object], Any]] = {}
        self._unfinished: set[int] = set()

    def require_fresh(self, iterator: Iterator[Any]) -> None:
        """A class may reset itself in `__iter__`, and a file be rewound. A generator cannot."""
        restarts = inspect.isfunction(type(iterator).__iter__) or hasattr(iterator, "seek")
        if iterator is self._last_iterator() and not restarts:
            raise RuntimeError(
                f"the stream must start again, but its {type(iterator).__name__} can be read only "
                "once. Pass fl.stream a function that makes a fresh one"
            )
        self._last_iterator = _reference(iterator)

    def rewind(self, part: int, iterable: Any) -> None:
        """An iterable that keeps its own position would go on from where reading ahead left it."""
        if not has_state(iterable):
            return
        seen = self._first_states.get(part)
        if seen is None or id(seen[0]()) != id(iterable):
            self._first_states[part] = _reference(iterable), copy.deepcopy(iterable.state_dict())
        elif part in self._unfinished:
            iterable.load_state_dict(copy.deepcopy(seen[1]))
        self._unfinished.add(part)

    def finished(self, part: int) -> None:
        self._unfinished.discard(part)
