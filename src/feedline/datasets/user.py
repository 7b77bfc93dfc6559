"""The user's own dataset: anything with `__len__` and `__getitem__`."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.batch.columns import Columns
from feedline.batch.compare import checksum
from feedline.common import checks
from feedline.datasets.base import Source
from feedline.execute.context import current
from feedline.execute.watch import IDLE, SAMPLE
from feedline.plan.randomness import BorrowedGenerators, derive, digest
from feedline.plan.task import Rows, runs_of


class UserSource(Source):
    user_code = True

    def __init__(self, data: Any, factory: Callable[[], Any] | None = None) -> None:
        super().__init__(0)
        self._data = data if factory else _checked(data)
        self._factory = factory
        self._opened_in: int | None = None
        self._gate = _EpochGate() if factory else _gate_of(data)

    def __getstate__(self) -> dict[str, Any]:
        return {"data": None if self._factory else self._data, "factory": self._factory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In a cycle the data may not be whole yet, so it is not checked again.
        UserSource.__init__(self, [], state["factory"])
        self._data = state["data"]
        if not self._factory:
            self._gate = _gate_of(self._data)

    @property
    def data(self) -> Any:
        if self._factory and self._opened_in != os.getpid():
            with self._gate.lock:
                if self._opened_in != os.getpid():
                    with _seeded(derive(0, "factory")):
                        self._data, self._opened_in = _checked(self._factory()), os.getpid()
        return self._data

    @property
    def varies(self) -> str | None:  # type: ignore[override]
        return "a source with set_epoch" if hasattr(self.data, "set_epoch") else None

    def __len__(self) -> int:
        return len(self.data)

    def describe(self) -> str:
        rows = subset_rows(None if self._factory else self._data)
        return f"source({rows})" if rows else "source"

    def checksum(self) -> str | None:
        return checksum(self._data) if type(self._data) in (list, tuple) else None

    def reopen(self) -> None:
        if self._factory:
            self._opened_in, self._gate = None, _EpochGate()

    def begin_epoch(self, epoch: int, seed: int) -> None:
        if hasattr(self.data, "set_epoch"):
            with self._gate.at(epoch, seed, self.data):
                pass

    def take(self, rows: Rows) -> Columns:
        data = self.data
        # Python ints: NumPy's halve the speed of a dataset that computes with its index.
        if not hasattr(data, "set_epoch"):
            return _read(data, rows.ids.tolist())
        samples: list[Any] = []
        for epoch, run in runs_of(rows.epochs):
            with self._gate.at(epoch, rows.seed, data):
                samples += _read(data, rows.ids[run].tolist())
        return iter(samples)

    def for_collate_function(self, rows: Rows) -> Any:
        """As in PyTorch, whatever `__getitems__` returns, which may be a finished batch."""
        data = self.data
        if _reads_batches(data) and not hasattr(data, "set_epoch"):
            return _get_items(data, rows.ids.tolist())
        return super().for_collate_function(rows)


def subset_rows(data: Any) -> str | None:
    """Names the rows of PyTorch's Subset, as an unseeded random_split gives others in each run."""
    if not any(kind.__name__ == "Subset" for kind in type(data).__mro__):
        return None
    try:
        ids = np.asarray(getattr(data, "indices", None))
    except (TypeError, ValueError):  # Its keys may be of any kind.
        return None
    if ids.dtype.kind not in "iu":
        return None
    inner = subset_rows(getattr(data, "dataset", None))
    return f"subset {digest(ids.astype(np.int64))}" + (f" of {inner}" if inner else "")


@contextlib.contextmanager
def _seeded(key: int) -> Iterator[None]:
    """For code that runs once in each copy: all copies draw the same, and no batch is affected."""
    if current.info and current.info.executor == "thread":
        yield
        return
    with BorrowedGenerators() as borrowed:
        borrowed.seed(key)
        yield


class _EpochGate:
    """Calls `set_epoch` when the epoch changes, but never while a thread reads another epoch."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._key: int | None = None
        self._readers = 0

    @contextlib.contextmanager
    def at(self, epoch: int, seed: int, data: Any) -> Iterator[None]:
        key = derive(seed, "set_epoch", epoch)
        with self.lock:
            self.lock.wait_for(lambda: self._key == key or not self._readers)
            if self._key != key:
                self._key = None
                with _seeded(key), checks.blaming(f"by {type(data).__name__}.set_epoch({epoch})"):
                    data.set_epoch(epoch)
                self._key = key
            self._readers += 1
        try:
            yield
        finally:
            with self.lock:
                self._readers -= 1
                self.lock.notify_all()


_GATES: "weakref.WeakValueDictionary[int, _EpochGate]" = weakref.WeakValueDictionary()


def _gate_of(data: object) -> _EpochGate:
    """One for each object, as two loaders over it may be in different epochs."""
    return _GATES.setdefault(id(data), _EpochGate())


def _checked(data: Any) -> Any:
    kind = type(data)
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError(f"{checks.brief(data)} is not a dataset. For files, pass fl.read(path)")
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(
            f"a dataset needs __len__ and __getitem__, which {kind.__name__} does not have. "
            "For a function that returns an iterator, use fl.stream"
        )
    if (isinstance(data, Mapping) and data and 0 not in data) or hasattr(kind, "iloc"):
        raise TypeError(
            f"this {kind.__name__} is not indexed by row number. "
            "If it holds columns, use fl.arrays(**columns)"
        )
    return data


def _reads_batches(data: object) -> bool:
    """An inherited `__getitems__` must not bypass a subclass's own `__getitem__`."""
    if not hasattr(data, "__getitems__"):
        return False
    for owner in type(data).__mro__:
        if "__getitems__" in vars(owner):
            return vars(owner)["__getitems__"] is not None
        if "__getitem__" in vars(owner):
            break
    return False


def _read(data: Any, ids: list[int]) -> Iterator[Any]:
    return _read_together(data, ids) if _reads_batches(data) else read_each(data, ids)


def read_each(data: Any, ids: list[int]) -> Iterator[Any]:
    marker = current.marker
    try:
        for index in ids:
            marker[SAMPLE] = index
            yield data[index]
        marker[SAMPLE] = IDLE
    except Exception as error:
        raise checks.blame(error, f"by {type(data).__name__} while reading sample {index}")


def _get_items(data: Any, ids: list[int]) -> Any:
    name = type(data).__name__
    try:
        return data.__getitems__(ids)
    except Exception as error:
        culprit = next((index for index in ids if _fails(data, index)), None)
        which = f"samples {checks.brief(ids)}" if culprit is None else f"sample {culprit}"
        raise checks.blame(error, f"by {name} while reading {which}")


def _read_together(data: Any, ids: list[int]) -> Iterator[Any]:
    samples, name = _get_items(data, ids), type(data).__name__
    if not isinstance(samples, list):  # A finished batch, which cannot be taken apart for sure.
        samples = read_each(data, ids)
    elif len(samples) != len(ids):
        raise ValueError(f"{name}.__getitems__ gave {len(samples)} samples for {len(ids)} indices")
    yield from samples


def _fails(data: Any, index: int) -> bool:
    try:
        data.__getitems__([index])
    except Exception:
        return True
    return False
