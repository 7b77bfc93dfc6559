"""A stream as what a cache is made from."""

import contextlib
import copy
import json
from collections.abc import Generator
from typing import Any, cast

from feedline.datasets import scan
from feedline.datasets.cache.original import Chunk, Original
from feedline.execute.context import UserCode
from feedline.execute.machine import usable_cpus
from feedline.execute.options import ExecutorOptions
from feedline.plan.file_list import FileList
from feedline.streams.factory import Factory
from feedline.streams.interleaved import Interleaved
from feedline.streams.map_stage import MapWorkers, Skipping
from feedline.streams.node import StreamNode
from feedline.streams.steady_pass import steady_chunks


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
            code, pool = UserCode(None, (0, 1)), None
            if self._options.workers != 0:
                pool = MapWorkers.needed(self._stream, code, self._options, True)
            if pool:
                stack.callback(pool.close)
                pool.start()
            bar = stack.enter_context(scan.progress_bar("cache"))
            chunks = steady_chunks(self._stream, start, pool)
            for chunk, state in stack.enter_context(contextlib.closing(chunks)):
                yield Chunk(chunk, _if_json(state))
                bar.update(len(chunk))

    def _factory(self) -> Factory | None:
        """The producer, if its parts are read one after another and each record by itself."""
        producer = self._stream.producer
        if isinstance(producer, Interleaved) and producer._only_if_shuffled:
            return producer.factory
        return producer if isinstance(producer, Factory) else None

    def _files(self) -> FileList:
        if not (factory := self._factory()):
            return FileList()
        return FileList(factory.parts or (), [file.size for file in factory.input_files() or ()])

    def extents(self) -> list[Any]:
        return [files.identity()] if (files := self._files()).names else []

    def earlier(self, extents: list[Any]) -> Original | None:
        return self.with_files(count) if (count := self._files().leading(extents[0])) else None

    def file_count(self) -> int:
        return factory.file_count() if (factory := self._factory()) else 0

    def file_names(self) -> str:
        return factory.file_names() if (factory := self._factory()) else ""

    def with_files(self, count: int) -> Original:
        return StreamOriginal(_with_files(self.node, count), self._options.workers, self.limit)


def _with_files(node: Any, count: int) -> StreamNode:
    """A copy of a chain, on the first parts of its factory."""
    if isinstance(node, Factory):
        return node.first_files(count)
    if isinstance(node, Interleaved):
        return Interleaved(node.factory.first_files(count), node.width, only_if_shuffled=True)
    twin: Any = copy.copy(node)
    twin.inputs = (parent := _with_files(node.inputs[0], count),)
    twin.producer = parent.producer
    return cast(StreamNode, twin)


def _if_json(state: Any) -> Any:
    """An iterable's own state may hold anything."""
    try:
        return state if json.loads(json.dumps(state)) == state else None
    except (TypeError, ValueError):
        return None
