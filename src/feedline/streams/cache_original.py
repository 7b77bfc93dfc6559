"""A stream as what a cache is made from."""

import contextlib
import itertools
import json
import os
from collections.abc import Generator
from typing import Any

from feedline.batch.compare import checksum
from feedline.batch.structure import leaves
from feedline.common import generators
from feedline.datasets import scan
from feedline.datasets.cache.original import SPOT_CHECKS, Chunk, Identity, Original, Part, agrees
from feedline.execute.context import UserCode
from feedline.execute.machine import usable_cpus
from feedline.execute.options import ExecutorOptions
from feedline.plan.task import Skipped
from feedline.streams.factory import Factory
from feedline.streams.interleaved import Interleaved
from feedline.streams.iterator import SampleIterator
from feedline.streams.map_stage import MapWorkers, Skipping
from feedline.streams.node import PassOptions, StreamNode


class StreamOriginal(Original):
    """A chunk's `end` is the state of the pass."""

    def __init__(self, stream: StreamNode, workers: Any, limit: int | None) -> None:
        self._options = ExecutorOptions.checked(
            "auto", usable_cpus() if workers == "auto" else workers
        )
        super().__init__(stream, limit)
        self._stream = stream if limit is None else Skipping(stream)

    def chunks(self, start: Any) -> Generator[Chunk, None, None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(scan.seeded(0))
            code, pool = UserCode(None, (0, 1)), None
            if self._options.workers != 0:
                pool = MapWorkers.needed(self._stream, code, self._options, True)
            if pool:
                stack.callback(pool.close)
                pool.start()
            samples = SampleIterator(self._stream, PassOptions(0, 0, workers=pool))
            if start is not None:
                samples.load_state_dict(start)
            bar, seeded = stack.enter_context(scan.progress_bar("cache")), generators.capture()
            while chunk := list(itertools.islice(samples, scan.CHUNK)):
                # The state holds no global generator, so what has drawn from one cannot go on.
                has_drawn = any(seeded.changed(generators.capture()))
                yield Chunk(chunk, None if has_drawn else _if_json(samples.state_dict()))
                bar.update(len(chunk))

    def first_difference(self, stored: Part, is_whole: bool) -> str | None:
        count = min(len(stored.rows), SPOT_CHECKS)
        with scan.seeded(0):
            samples = SampleIterator(self._stream, PassOptions(0, 0))
            most = SPOT_CHECKS + len(stored.skipped)
            first = [each for each in itertools.islice(samples, most) if type(each) is not Skipped]
        if len(first[: SPOT_CHECKS if is_whole else count]) != count:
            return f"it has {len(stored.rows)} rows, and the stream now has another number"
        odd = (index for index in range(count) if not agrees(first[index], stored.rows, index))
        return next((f"row {index} now comes out otherwise" for index in odd), None)

    def identity(self, across_joins: bool = True) -> Identity:
        factories = (each for each in self.node.walk() if isinstance(each, Factory))
        sizes = [size for each in factories for size in each.file_sizes()]
        names = _names(factory) if (factory := self._factory()) else None
        return super().identity(across_joins)._replace(file_sizes=sizes, file_names=names)

    def _factory(self) -> Factory | None:
        """The producer, if its parts are read one after another and each record by itself."""
        producer = self._stream.producer
        if isinstance(producer, Interleaved) and producer._only_if_shuffled:
            return producer.factory
        return producer if isinstance(producer, Factory) else None

    def file_count(self) -> int:
        return factory.file_count() if (factory := self._factory()) else 0

    def identity_with(self, files: int) -> Identity:
        factory = self._factory()
        assert factory is not None
        fewer = factory.first_files(files)
        structure = self.node.describe().replace(factory.describe(), fewer.describe(), 1)
        return Identity(structure, [fewer], fewer.file_sizes(), _names(fewer))


def _names(factory: Factory) -> str:
    """Without their folders, as data moves."""
    paths = (
        each for each in leaves(list(factory.parts or ())) if isinstance(each, str | os.PathLike)
    )
    return checksum(list(map(os.path.basename, paths)))


def _if_json(state: Any) -> Any:
    """An iterable's own state may hold anything."""
    try:
        return state if json.loads(json.dumps(state)) == state else None
    except (TypeError, ValueError):
        return None
