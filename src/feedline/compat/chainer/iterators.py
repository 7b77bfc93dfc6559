"""Chainer's iterators. The state machine picks the examples; a `Loader` reads them in parallel."""

import collections
import contextlib
import functools
import pickle
import sys
import threading
import zlib
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from feedline.common import checks
from feedline.common.tensors import Array
from feedline.compat.chainer.statemachine import (
    IteratorState,
    OrderSampler,
    ShuffleOrderSampler,
    iterator_statemachine,
)
from feedline.execute.machine import usable_cpus
from feedline.loader import Loader


class _Order(NamedTuple):
    """One epoch's order of examples."""

    indices: Array
    generator: Any
    """The stock shuffle's state just after it drew these."""


class _Planned(NamedTuple):
    """A batch to come: the state after it, its examples, and the orders drawn for it."""

    state: IteratorState
    indices: Array | None
    drawn: list[_Order]


class _Base:
    """Python lets a class gain a base later only if it has one other than `object`."""

    def __del__(self) -> None:
        """Chainer's would stop workers that a copy shares. They stop with their loader."""


def _join_chainers_iterators() -> None:
    """Chainer's updaters and evaluators take only instances of its own `Iterator`."""
    theirs = getattr(sys.modules.get("chainer.dataset.iterator"), "Iterator", None)
    if theirs and not issubclass(SerialIterator, theirs):
        SerialIterator.__bases__ = (_Base, theirs)


class SerialIterator(_Base):
    """Lists of examples, read in the calling thread. Batches wrap across epochs.

    dataset: anything with `__len__` and `__getitem__`.
    batch_size: the examples in each batch.
    repeat: go on for ever. With False, stop after one epoch.
    shuffle: take a new order every epoch. That is the default, unless there is an `order_sampler`.
    order_sampler: `fn(order, position)`, which returns the next epoch's indices.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        order_sampler: OrderSampler | None = None,
    ) -> None:
        if shuffle is not None and order_sampler is not None:
            raise ValueError("give shuffle or order_sampler, not both")
        if len(dataset) == 0:
            raise ValueError("the dataset is empty")
        if order_sampler is None and shuffle is not False:
            order_sampler = ShuffleOrderSampler()
        _join_chainers_iterators()
        self.dataset = dataset
        self.batch_size = checks.whole("batch_size", batch_size, 1)
        self.repeat = repeat
        self.order_sampler = order_sampler
        self._planned: collections.deque[_Planned] = collections.deque()
        self._spare: collections.deque[_Order] = collections.deque()
        """Orders drawn for prefetching that a reset then undid. They are the next to be used."""
        self._generator: Any = None
        self._previous_epoch_detail: float
        self._lock = threading.RLock()
        self.reset()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        """The next list of examples. Threads that share the iterator each get other ones."""
        with self._lock:
            return self._next_batch()

    next = __next__
    """The next list of examples, as `next(iterator)` gives it."""

    def _next_batch(self) -> list[Any]:
        if not self._planned:
            self._plan()
        state, indices, drawn = self._planned[0]
        if indices is None:
            self._previous_epoch_detail = self.epoch_detail
            raise StopIteration
        batch = self._read(indices)
        self._planned.popleft()
        self._previous_epoch_detail, self._state = self.epoch_detail, state
        self._generator = drawn[-1].generator if drawn else self._generator
        return batch

    @property
    def current_position(self) -> int:
        """How many examples of this epoch have been given."""
        return self._state.current_position

    @property
    def epoch(self) -> int:
        """How many epochs are complete."""
        return self._state.epoch

    @property
    def is_new_epoch(self) -> bool:
        """Whether the last batch completed an epoch."""
        return self._state.is_new_epoch

    @property
    def epoch_detail(self) -> float:
        """`epoch`, plus the fraction of this one that has been given."""
        order = self._state.order
        return self.epoch + self.current_position / len(self.dataset if order is None else order)

    @property
    def previous_epoch_detail(self) -> float | None:
        """`epoch_detail` before the last batch, or None before the first."""
        return None if self._previous_epoch_detail < 0 else self._previous_epoch_detail

    def reset(self) -> None:
        """Goes back to the start of epoch 0, and draws a new order."""
        with self._lock:
            self._forget_plans()
            order = None
            if self.order_sampler is not None:
                order, self._generator = self._draw(np.arange(len(self.dataset)), 0)
            self._state = IteratorState(0, 0, False, order)
            self._previous_epoch_detail = -1.0

    def serialize(self, serializer: Any) -> None:
        """Saves or loads the position, under Chainer's keys.

        serializer: called as `serializer(key, value)`, and returns the value to use.
        """
        with self._lock:
            self._serialize(serializer)

    def _serialize(self, serializer: Any) -> None:
        before = self._state
        position = int(serializer("current_position", before.current_position))
        epoch = int(serializer("epoch", before.epoch))
        is_new_epoch = bool(serializer("is_new_epoch", before.is_new_epoch))
        order = None if before.order is None else _exchange_order(serializer, before.order)
        size = len(self.dataset if order is None else order)
        previous = (
            max(epoch + (position - self.batch_size) / size, 0.0) if epoch or position else -1.0
        )
        with contextlib.suppress(KeyError):  # Chainer's older snapshots lack it.
            previous = float(serializer("previous_epoch_detail", self._previous_epoch_detail))
        generator = self._generator
        if generator is not None:
            with contextlib.suppress(KeyError):  # Chainer's own snapshots lack it.
                generator = _exchange(serializer, "shuffle_generator", generator)
        state = IteratorState(position, epoch, is_new_epoch, order)
        if state[:3] != before[:3] or not (
            np.array_equal(order, before.order) and np.array_equal(generator, self._generator)  # type: ignore[arg-type]
        ):
            self._forget_plans()
            if generator is not None and isinstance(self.order_sampler, ShuffleOrderSampler):
                self._spare.clear()
                self.order_sampler._restore(generator)
        self._state, self._previous_epoch_detail, self._generator = state, previous, generator

    def finalize(self) -> None:
        """Does nothing, as there are no workers to stop."""

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        with self._lock:
            own = {"_planned": self._planned.copy(), "_spare": self._spare.copy()}
            twin.__setstate__(vars(self) | own)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _join_chainers_iterators()
        vars(self).update(state, _lock=threading.RLock())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.finalize()

    def _read(self, indices: Array) -> list[Any]:
        with checks.blaming(f"while reading examples {checks.brief(indices.tolist())}"):
            return [self.dataset[index] for index in indices.tolist()]

    def _plan(self) -> None:
        drawn: list[_Order] = []

        def sample(order: Array, position: int) -> Array:
            drawn.append(self._draw(order, position))
            return drawn[-1].indices

        state = self._planned[-1].state if self._planned else self._state
        step = iterator_statemachine(state, self.batch_size, self.repeat, sample, len(self.dataset))
        self._planned.append(_Planned(*step, drawn))

    def _draw(self, order: Array, position: int) -> _Order:
        if self._spare:
            return self._spare.popleft()
        sampler = self.order_sampler
        assert sampler is not None
        with checks.blaming("by the order sampler"):
            indices = np.array(sampler(order, position))
        return _Order(
            indices, sampler._state() if isinstance(sampler, ShuffleOrderSampler) else None
        )

    def _forget_plans(self) -> None:
        while self._planned:
            self._spare.extendleft(reversed(self._planned.pop().drawn))


def _exchange(serializer: Any, key: str, value: Array) -> Array:
    """Chainer's deserializers fill the array that they are given; others return a new one."""
    given = value.copy()
    returned = serializer(key, given)
    return given if returned is None else np.asarray(returned)


def _exchange_order(serializer: Any, order: Array) -> Array:
    try:
        return _exchange(serializer, "order", order)
    except KeyError:  # Chainer's older snapshots have another key.
        return _exchange(serializer, "_order", order)


class _ParallelIterator(SerialIterator):
    """Each planned batch is one epoch of a loader, whose order looks up that batch's indices."""

    _loader: Loader | None = None
    _loader_for: object = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_loader": None, "_loader_for": None}

    def _parallelise(
        self, executor: Literal["thread", "process"], workers: int, prefetch: int
    ) -> None:
        self._ahead = max(prefetch, workers)
        self._how: dict[str, Any] = {"executor": executor, "workers": workers}

    def _next_batch(self) -> list[Any]:
        # Chainer's programs assign to these attributes as they go. A copy has another id.
        wanted = id(self), id(self.dataset), len(self.dataset), self.batch_size
        if wanted != self._loader_for:
            self._loader, self._loader_for = None, wanted
            self._forget_plans()
        return super()._next_batch()

    def _read(self, indices: Array) -> list[Any]:
        loader = self._loader = self._loader or self._start()
        # A failure in planning ahead comes again when its batch is due.
        with contextlib.suppress(Exception):
            while len(self._planned) <= self._ahead and self._planned[-1].indices is not None:
                self._plan()
        self._orders.clear()
        for epoch, planned in enumerate(self._planned, loader.epoch):
            if planned.indices is not None:
                self._orders[epoch] = planned.indices
        batch: list[Any] = next(loader.steps(1))
        return batch

    def _start(self) -> Loader:
        self._orders: dict[int, Array] = {}
        return Loader(
            _Examples(self.dataset),
            self.batch_size,
            shard=(0, 1),
            # np.random.seed decides what the examples draw, as it does in a SerialIterator.
            seed=zlib.crc32(pickle.dumps(np.random.get_state(legacy=False))),
            order=functools.partial(_look_up, self._orders),
            collate=list,
            prefetch=self._ahead,
            **self._how,
        )

    def _forget_plans(self) -> None:
        if self._loader:  # It may have read these ahead, so it jumps past them.
            self._loader.set_epoch(self._loader.epoch + len(self._planned))
        super()._forget_plans()

    def finalize(self) -> None:
        """Stops the workers."""
        with self._lock:
            if self._loader:
                self._loader.close()


def _look_up(orders: dict[int, Array], epoch: int, rows: int, rng: object) -> Array:
    return orders[epoch]


class _Examples:
    """Only the two methods that Chainer asks of a dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]


class MultithreadIterator(_ParallelIterator):
    """The batches of a `SerialIterator`, read ahead on threads.

    dataset, batch_size, repeat, shuffle, order_sampler: as for `SerialIterator`.
    n_threads: how many threads read examples.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_threads: int = 1,
        order_sampler: OrderSampler | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)
        self.n_threads = checks.whole("n_threads", n_threads, 1)
        self._parallelise("thread", self.n_threads, 1)


class MultiprocessIterator(_ParallelIterator):
    """The batches of a `SerialIterator`, read ahead in processes.

    dataset, batch_size, repeat, shuffle, order_sampler: as for `SerialIterator`.
    n_processes: how many processes read examples. By default, one for each core.
    n_prefetch: how many batches to read ahead.
    shared_mem, dataset_timeout, maxtasksperchild: accepted, with no effect.
    """

    class TimeoutWarning(RuntimeWarning):
        """For programs that filter it."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        repeat: bool = True,
        shuffle: bool | None = None,
        n_processes: int | None = None,
        n_prefetch: int = 1,
        shared_mem: int | None = None,
        order_sampler: OrderSampler | None = None,
        dataset_timeout: float | None = 30.0,
        maxtasksperchild: int | None = None,
    ) -> None:
        super().__init__(dataset, batch_size, repeat, shuffle, order_sampler)
        self.n_processes = checks.whole("n_processes", n_processes or usable_cpus(), 1)
        self.n_prefetch = checks.whole("n_prefetch", n_prefetch)
        self._parallelise("process", self.n_processes, self.n_prefetch)
