"""The user's own dataset: anything with `__len__` and `__getitem__`."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline import checks
from feedline.batch.columns import Columns
from feedline.datasets.base import Source
from feedline.plan.task import Rows


class UserSource(Source):
    user_code = True

    def __init__(self, data: Any, factory: Callable[[], Any] | None = None) -> None:
        super().__init__(0)
        self._data = data if factory else _checked(data)
        self._factory = factory
        self._opened_in: int | None = None
        self._gate = _EpochGate()

    def __getstate__(self) -> dict[str, Any]:
        return {"data": None if self._factory else self._data, "factory": self._factory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In a cycle the data may not be whole yet, so it is not checked again.
        UserSource.__init__(self, [], state["factory"])
        self._data = state["data"]

    @property
    def data(self) -> Any:
        if self._factory and self._opened_in != os.getpid():
            with self._gate.lock:
                if self._opened_in != os.getpid():
                    self._data, self._opened_in = _checked(self._factory()), os.getpid()
        return self._data

    @property
    def varies(self) -> str | None:  # type: ignore[override]
        return "a source with set_epoch" if hasattr(self.data, "set_epoch") else None

    def __len__(self) -> int:
        return len(self.data)

    def describe(self) -> str:
        return "source"

    def begin_epoch(self, epoch: int) -> None:
        if hasattr(self.data, "set_epoch"):
            with self._gate.at(epoch, self.data):
                pass

    def take(self, rows: Rows) -> Columns:
        data = self.data
        # Python ints: NumPy's halve the speed of a dataset that computes with its index.
        if not hasattr(data, "set_epoch"):
            return _read(data, rows.ids.tolist())
        samples: list[Any] = []
        for epoch in np.unique(rows.epochs).tolist():
            with self._gate.at(epoch, data):
                samples += _read(data, rows.ids[rows.epochs == epoch].tolist())
        return iter(samples)


class _EpochGate:
    """Calls `set_epoch` when the epoch changes, but never while a thread reads another epoch."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._epoch: int | None = None
        self._readers = 0

    @contextlib.contextmanager
    def at(self, epoch: int, data: Any) -> Iterator[None]:
        with self.lock:
            self.lock.wait_for(lambda: self._epoch == epoch or not self._readers)
            if self._epoch != epoch:
                self._epoch = None
                with checks.blaming(f"by {type(data).__name__}.set_epoch({epoch})"):
                    data.set_epoch(epoch)
                self._epoch = epoch
            self._readers += 1
        try:
            yield
        finally:
            with self.lock:
                self._readers -= 1
                self.lock.notify_all()


def _checked(data: Any) -> Any:
    kind = type(data)
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError(f"{checks.brief(data)} is not a dataset. Load the data, then pass that")
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        raise TypeError(
            f"a dataset needs __len__ and __getitem__, which {kind.__name__} does not have"
        )
    if (isinstance(data, Mapping) and data and 0 not in data) or hasattr(kind, "iloc"):
        raise TypeError(
            f"this {kind.__name__} is not indexed by row number. "
            "If it holds columns, use fl.arrays(**columns)"
        )
    return data


def _reads_batches(kind: type) -> bool:
    """An inherited `__getitems__` must not bypass a subclass's own `__getitem__`."""
    for owner in kind.__mro__:
        if "__getitems__" in vars(owner):
            return vars(owner)["__getitems__"] is not None
        if "__getitem__" in vars(owner):
            break
    return False


def _read(data: Any, ids: list[int]) -> Iterator[Any]:
    together = hasattr(data, "__getitems__") and _reads_batches(type(data))
    return _read_together(data, ids) if together else _read_each(data, ids)


def _read_each(data: Any, ids: list[int]) -> Iterator[Any]:
    try:
        for index in ids:
            yield data[index]
    except Exception as error:
        error = checks.blame(error, f"by {type(data).__name__} while reading sample {index}")
        raise error from error.__cause__


def _read_together(data: Any, ids: list[int]) -> Iterator[Any]:
    name = type(data).__name__
    try:
        samples = data.__getitems__(ids)
    except Exception as error:
        culprit = next((index for index in ids if _fails(data, index)), None)
        which = f"samples {checks.brief(ids)}" if culprit is None else f"sample {culprit}"
        error = checks.blame(error, f"by {name} while reading {which}")
        raise error from error.__cause__
    if not isinstance(samples, list):
        # Some datasets return a collated batch here, for use with an identity collate_fn.
        samples = _read_each(data, ids)
    elif len(samples) != len(ids):
        raise ValueError(f"{name}.__getitems__ gave {len(samples)} samples for {len(ids)} indices")
    yield from samples


def _fails(data: Any, index: int) -> bool:
    try:
        data.__getitems__([index])
    except Exception:
        return True
    return False
