"""The user's own dataset: anything with `__len__` and `__getitem__`."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, samples_of
from feedline.batch.tables import is_table
from feedline.common import checks, generators
from feedline.common.objects import is_a
from feedline.datasets.epochs import has_own_set_epoch
from feedline.datasets.node import Node, Traits
from feedline.datasets.source import Source
from feedline.datasets.turns import RowTurns
from feedline.execute.context import current, worker_info
from feedline.execute.kept_generators import after_set_up
from feedline.execute.options import Cost
from feedline.execute.watch import IDLE, SAMPLE
from feedline.plan.randomness import derive, digest
from feedline.plan.task import Rows, runs_of


class UserSource(Source):
    """Reads the user's object, or the one that the factory makes in each process."""

    inputs = ()
    _factory: Callable[[], Any] | None = None

    def __init__(self, data: Any, factory: Callable[[], Any] | None = None) -> None:
        self._data = data if factory else _checked(data)
        self._factory = factory
        self._opened_in: int | None = None
        self._epoch_lock = _EpochLock() if factory else _epoch_lock_of(data)

    def __getstate__(self) -> dict[str, Any]:
        return {"data": None if self._factory else self._data, "factory": self._factory}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In a reference cycle the data may not be whole yet, so it is not checked again.
        UserSource.__init__(self, [], state["factory"])
        self._data = state["data"]
        if not self._factory:
            self._epoch_lock = _epoch_lock_of(self._data)

    @property
    def data(self) -> Any:
        if self._factory and self._opened_in != os.getpid():
            with self._epoch_lock.condition:
                if self._opened_in != os.getpid():
                    with _seeded(derive(0, "factory")):
                        self._data, self._opened_in = _checked(self._factory()), os.getpid()
        return self._data

    @functools.cached_property
    def traits(self) -> Traits:  # type: ignore[override]
        """Found late, since it takes calling the factory."""
        varies = "a source with set_epoch" if has_own_set_epoch(self.data) else None
        return Traits(user_code=True, cost=Cost.CPU, varies=varies)

    @functools.cached_property
    def _reader(self) -> Callable[[Any, Rows], Iterator[Any]]:
        return _read_together if _has_getitems(self.data) else _read_each

    def __len__(self) -> int:
        return len(self.data)

    def describe(self) -> str:
        rows = subset_rows(None if self._factory else self._data)
        return f"source({rows})" if rows else "source"

    def reopen(self) -> None:
        if self._factory:
            self._opened_in, self._epoch_lock = None, _EpochLock()

    def begin_epoch(self, epoch: int, seed: int) -> None:
        with self._epoch_lock.at(epoch, seed, self.data):
            pass

    def take(self, rows: Rows) -> Columns:
        data, read = self.data, self._reader
        if not self.traits.varies:
            return read(data, rows)
        samples: list[Any] = []
        for epoch, run in runs_of(rows.epochs):
            with self._epoch_lock.at(epoch, rows.seed, data):
                samples += read(data, rows.pick(run))
        return iter(samples)

    def for_collate_function(self, rows: Rows) -> Any:
        """As in PyTorch, whatever `__getitems__` returns, which may be a finished batch."""
        if self._reader is _read_together and not self.traits.varies:
            return _get_items(self.data, rows)
        return list(samples_of(self.take(rows)))


def begin_epoch(source: Source, epoch: int, seed: int) -> None:
    """Calls `set_epoch` on this process's copies, whose length may depend on it."""
    if isinstance(source, UserSource) and source.traits.varies:
        source.begin_epoch(epoch, seed)
    elif source.traits.varies:
        for side, its_seed in source.sides(seed):
            begin_epoch(side, epoch, its_seed)


def opened(root: Node) -> Node:
    """The node, after its sources' factories have run in this process."""
    for node in root.walk():
        if isinstance(node, UserSource) and node._factory:
            len(node)
    return root


def subset_rows(data: Any) -> str | None:
    """Names the rows of PyTorch's Subset, as an unseeded random_split gives others in each run."""
    if not is_a(data, "Subset"):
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
    if (info := worker_info()) and info.executor == "thread":
        yield
        return
    with generators.BorrowedGenerators():
        generators.seed(key)
        yield
    after_set_up()


class _EpochLock:
    """Calls `set_epoch` when the epoch changes, but never while a thread reads another epoch."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self._key: int | None = None
        self._readers = 0

    @contextlib.contextmanager
    def at(self, epoch: int, seed: int, data: Any) -> Iterator[None]:
        key = derive(seed, "set_epoch", epoch)
        with self.condition:
            self.condition.wait_for(lambda: self._key == key or not self._readers)
            if self._key != key:
                self._key = None
                with _seeded(key), checks.blaming(f"by {type(data).__name__}.set_epoch({epoch})"):
                    data.set_epoch(epoch)
                self._key = key
            self._readers += 1
        try:
            yield
        finally:
            with self.condition:
                self._readers -= 1
                self.condition.notify_all()


_EPOCH_LOCKS: "weakref.WeakValueDictionary[int, _EpochLock]" = weakref.WeakValueDictionary()


def _epoch_lock_of(data: object) -> _EpochLock:
    """All sources over one object share a lock, as two loaders may be in different epochs."""
    return _EPOCH_LOCKS.setdefault(id(data), _EpochLock())


def _checked(data: Any) -> Any:
    kind = type(data)
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError(f"{checks.brief(data)} is not a dataset. For files, pass fl.read(path)")
    if is_table(data):
        raise TypeError(f"this {kind.__name__} is not indexed by row number. Pass fl.table(data)")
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


def _has_getitems(data: Any) -> bool:
    """An inherited `__getitems__` must not bypass a subclass's own `__getitem__`."""
    while type(data) is getattr(sys.modules.get("torch.utils.data"), "Subset", None):
        data = data.dataset
    for owner in type(data).__mro__:
        if "__getitems__" in vars(owner):
            return not isinstance(vars(owner)["__getitems__"], property | None)
        if "__getitem__" in vars(owner):
            break
    return False


def _read_each(data: Any, rows: Rows) -> Iterator[Any]:
    # Python ints: NumPy's halve the speed of a dataset that computes with its index.
    state, left = current.state, iter(rows.ids.tolist())
    marker, outer = state.marker, state.turn
    turns = RowTurns(outer, rows, None, left)
    for index in left:
        marker[SAMPLE], state.turn = index, turns
        try:
            sample = data[index]
        except Exception as error:
            raise checks.blame(error, f"by {type(data).__name__} while reading sample {index}")
        finally:
            state.turn = outer
        yield sample
    marker[SAMPLE] = IDLE


def _get_items(data: Any, rows: Rows) -> Any:
    name, ids = type(data).__name__, rows.ids.tolist()
    try:
        with RowTurns(current.state.turn, rows, None, None):
            return data.__getitems__(ids)
    except Exception as error:
        bad = next((index for index in ids if _fails(data, index)), None)
        which = f"samples {checks.brief(ids)}" if bad is None else f"sample {bad}"
        raise checks.blame(error, f"by {name} while reading {which}")


def _read_together(data: Any, rows: Rows) -> Iterator[Any]:
    for _, run in runs_of(rows.epochs):
        some = rows.pick(run)
        samples, name, count = _get_items(data, some), type(data).__name__, len(some.ids)
        if not isinstance(samples, list):  # A finished batch, which cannot safely be taken apart.
            samples = _read_each(data, some)
        elif len(samples) != count:
            raise ValueError(f"{name}.__getitems__ gave {len(samples)} samples for {count} indices")
        yield from samples


def _fails(data: Any, index: int) -> bool:
    try:
        data.__getitems__([index])
    except Exception:
        return True
    return False
