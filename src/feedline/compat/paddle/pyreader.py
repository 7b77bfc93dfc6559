"""Paddle's `PyReader`, over a stream."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from feedline.common import checks
from feedline.compat.paddle.feeds import as_variable, from_batch, from_samples
from feedline.compat.paddle.readers import Reader, batch
from feedline.deliver.transfer import to_device
from feedline.loader import Loader
from feedline.plan.batching import EmptyEpoch
from feedline.streams.stream import stream


class EOFException(Exception):
    """`read()` has reached the end of the epoch."""


class PyReader:
    """Turns a reader into feeds. Each step is a list with one feed for each place.

    feed_list: the inputs, declared with `data` or with Paddle. Without it, as in Paddle's dynamic
        mode, a step is just the list of fields.
    capacity: the most batches to read ahead, on a thread.
    use_double_buffer: put the feeds for a GPU place on that GPU.
    iterable: loop over the reader. With False, call `start`, `read` and `reset` instead.
    return_list: make each feed a list of arrays, and not a dict of them by name.
    """

    def __init__(
        self,
        feed_list: Sequence[Any] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        self._variables = list(map(as_variable, feed_list or ()))
        self._capacity = None if capacity is None else checks.whole("capacity", capacity, 1)
        self._use_double_buffer, self._return_list = use_double_buffer, return_list
        self.iterable = iterable
        self._make_loader: Callable[[], Loader] | None = None
        self._places: list[Any] = [None]
        self._drop_last: bool | None = None
        self._started: Generator[list[Any], None, None] | None = None

    def decorate_sample_generator(
        self, sample_generator: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> None:
        """Read single samples.

        sample_generator: a function that returns an iterable of samples.
        batch_size: the samples in each batch.
        drop_last: leave out a short final batch, and final batches that are too few for all places.
        places: as for `decorate_batch_generator`.
        """
        self.decorate_sample_list_generator(batch(sample_generator, batch_size, drop_last), places)

    def decorate_sample_list_generator(self, reader: Reader, places: Any = None) -> None:
        """Read lists of samples, such as `batch` makes.

        reader: a function that returns an iterable of such lists.
        places: as for `decorate_batch_generator`.
        """
        self._decorate(reader, from_samples, places)

    def decorate_batch_generator(self, reader: Reader, places: Any = None) -> None:
        """Read whole batches.

        reader: a function that returns an iterable of batches.
        places: a place or a list of them. Each step has one batch for each.
        """
        self._decorate(reader, from_batch, places)

    def __iter__(self) -> Iterator[list[Any]]:
        if not self.iterable:
            raise RuntimeError("with iterable=False, use start(), read() and reset()")
        return self._epoch()

    __call__ = __iter__

    def start(self) -> None:
        """Begins an epoch for `read`. Needs `iterable=False`."""
        if self.iterable:
            raise RuntimeError("start() needs iterable=False; otherwise loop over the reader")
        self.reset()
        self._started = self._epoch()

    def read(self) -> list[Any]:
        """The next step, to pass as an executor's `feed`. Raises EOFException after the last."""
        if self._started is None:
            raise RuntimeError("call start() before read()")
        step = next(self._started, None)
        if step is None:
            raise EOFException("the epoch is over; call reset(), then start()")
        return step

    def reset(self) -> None:
        """Ends the epoch that `start` began."""
        if self._started is not None:
            self._started.close()
            self._started = None

    def _decorate(self, reader: Reader, convert: Callable[..., Any], places: Any) -> None:
        checks.function("the reader", reader)
        self._places = list(places) if isinstance(places, list | tuple) else [places]
        if not self._places:
            raise ValueError("places is empty; give at least one place, or None")
        self._drop_last = getattr(reader, "_drop_last", None)
        variables = self._variables

        def read() -> Iterator[Any]:
            return (convert(variables, item) for item in reader())

        # On threads whatever the reader draws from, as Paddle's programs expect.
        self._make_loader = functools.partial(
            Loader,
            stream(read),
            None,
            shard=(0, 1),  # Paddle's programs shard within their readers.
            executor="thread",
            workers=1,
            prefetch=self._capacity or "auto",
        )

    def _epoch(self) -> Generator[list[Any], None, None]:
        if self._make_loader is None:
            raise RuntimeError("call one of the decorate_ methods first, to give it a reader")
        return self._steps(self._make_loader())

    def _steps(self, loader: Loader) -> Generator[list[Any], None, None]:
        with loader, contextlib.suppress(EmptyEpoch):  # Paddle allows one.
            batches = iter(loader)
            while group := list(itertools.islice(batches, len(self._places))):
                if len(group) == len(self._places) or self._drop_last is False:
                    feeds = list(map(self._feed, group, self._places))
                    yield feeds if self._variables or len(self._places) > 1 else feeds[0]
                elif self._drop_last is None:
                    checks.warn(
                        f"The last {len(group)} batches are dropped, as there are not enough for "
                        f"{len(self._places)} places. Batch with drop_last=False to get them"
                    )

    def _feed(self, arrays: list[Any], place: Any) -> Any:
        is_dynamic = not self._variables and "paddle" in sys.modules
        if is_dynamic or (self._use_double_buffer and "gpu" in str(place)):
            arrays = to_device(arrays, place, "paddle")
        if self._return_list or not self._variables:
            return arrays
        return {variable.name: array for variable, array in zip(self._variables, arrays)}
