"""Guards against the ways in which users' iterables would silently lose or repeat records."""

import collections
import copy
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from feedline.batch.compare import checksum, same
from feedline.batch.structure import copy_record
from feedline.common.objects import instances_in, is_a
from feedline.execute.context import current


def has_state(thing: object) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def has_exact_state(thing: object) -> bool:
    """Hugging Face leaves the records in a shuffle buffer out of its state, so that is not used."""
    buffer = "BufferShuffledExamplesIterable"
    return has_state(thing) and not any(is_a(each, buffer) for each in _of_hugging_face(thing))


def is_feedlines(thing: object) -> bool:
    return type(thing).__module__.startswith("feedline.")


def _of_hugging_face(thing: object) -> list[Any]:
    """The objects of that library in the user's iterable, which may wrap one of its datasets."""
    if "datasets" not in sys.modules or is_feedlines(thing):
        return []
    return [each for each in instances_in(thing) if type(each).__module__.startswith("datasets.")]


def state_before_reading(iterable: Any) -> Any:
    """None for an iterable that sets up its state only in `__iter__`."""
    try:
        return copy.deepcopy(iterable.state_dict())
    except AttributeError:
        return None


def load_before_reading(iterable: Any, state: Any) -> None:
    """An iterable that sets up its state only in `__iter__` is begun first."""
    try:
        iterable.load_state_dict(copy.deepcopy(state))
    except AttributeError:
        next(iter(iterable), None)
        iterable.load_state_dict(copy.deepcopy(state))


def after(iterator: Iterator[Any], count: int, check_first: Callable[[Any], None]) -> Iterator[Any]:
    """Reads past `count` records."""
    iterator = onward(iterator)
    skipped = enumerate(itertools.islice(iterator, count), 1)
    if ends := list(itertools.islice(skipped, 1)):
        check_first(ends[0][1])  # Now, as the iterator may reuse the record's buffer.
        ends += collections.deque(skipped, maxlen=1)
    if (found := ends[-1][0] if ends else 0) < count:
        raise RuntimeError(f"cannot go on after record {count}: the stream now ends after {found}")
    return iterator


def resumed(iterable: Any, state: Any, count: int, first: str | None) -> Iterator[Any]:
    """The records that follow an iterable's own state, which it had after `count` of them.

    Some iterables start over in `__iter__`, whatever was loaded. One that gives its first record
    again, and has the saved state after `count` of them, is read on from there.
    """
    current.state.varied = None
    head, iterator = _loaded(iterable, state)
    if count and head and checksum(head[0]) == first:
        collections.deque(itertools.islice(iterator, count - 1), maxlen=0)
        if same(iterable.state_dict(), state):
            return iterator
    elif not current.state.varied:  # A wrapped dataset has drawn as for the first record.
        return itertools.chain(head, iterator)
    # It is loaded again when its next record is due, so that this gets its own draws.
    again = (itertools.chain(*_loaded(iterable, state)) for _ in range(1))
    return itertools.chain.from_iterable(again)


def _loaded(iterable: Any, state: Any) -> tuple[list[Any], Iterator[Any]]:
    load_before_reading(iterable, state)
    iterator = iter(iterable)
    if iterator is iterable and not same(iterable.state_dict(), state):
        iterable.load_state_dict(copy.deepcopy(state))
    return _begun(iterable, iterator)


def next_pass(iterable: Any) -> Iterator[Any]:
    """For an iterable given a state from between passes, which may mean the end of the last."""
    head, iterator = _begun(iterable, iter(iterable))
    return itertools.chain(head, iterator) if head else onward(iter(iterable))


def _begun(iterable: Any, iterator: Iterator[Any]) -> tuple[list[Any], Iterator[Any]]:
    """Reads one record, by when a loaded state has taken effect."""
    head = list(map(copy_record, itertools.islice(iterator := onward(iterator), 1)))
    # Hugging Face would load the state again in every later pass.
    for each in _of_hugging_face(iterable):
        if is_a(each, "IterableDataset"):
            each.load_state_dict({})
    return head, iterator


def onward(iterator: Iterator[Any]) -> Iterator[Any]:
    """The iterator, safe to slice repeatedly. Slicing calls `__iter__`, where some start over."""
    is_built_in = type(iterator).__module__ in ("builtins", "itertools")
    return iterator if is_built_in else map(next, itertools.repeat(iterator))


def _reference(thing: object) -> Callable[[], object]:
    """Weak where possible, so that a generator or file ends on the thread that reads it."""
    try:
        return weakref.ref(thing)
    except TypeError:
        return lambda: thing


class History:
    """Remembers the objects that a stream has read, in case it is given the same one again."""

    def __init__(self) -> None:
        self._last_iterator: Callable[[], object] = lambda: None
        self._first_states: dict[int, tuple[Callable[[], object], Any]] = {}
        self._unfinished: set[int] = set()

    def __reduce__(self) -> Any:
        return History, ()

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
        if not has_state(iterable) or is_feedlines(iterable):
            return
        seen = self._first_states.get(part)
        if seen is None or id(seen[0]()) != id(iterable):
            self._first_states[part] = _reference(iterable), state_before_reading(iterable)
        elif part in self._unfinished and seen[1] is not None:
            iterable.load_state_dict(copy.deepcopy(seen[1]))
        self._unfinished.add(part)

    def finished(self, part: int) -> None:
        self._unfinished.discard(part)
