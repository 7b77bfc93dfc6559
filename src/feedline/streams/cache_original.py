"""A stream as what a cache is made from."""

import contextlib
import functools
import itertools
import json
from collections.abc import Generator
from typing import Any

from feedline.batch.columns import samples_of
from feedline.common import generators
from feedline.datasets import frozen_draws, scan
from feedline.datasets.cache.original import Chunk, Original
from feedline.datasets.flatten import Storable, count_of, storable
from feedline.execute.context import current
from feedline.execute.machine import usable_cpus
from feedline.execute.options import ExecutorOptions
from feedline.plan.file_list import FileList
from feedline.plan.stream_position import START, State
from feedline.plan.task import Rows, Skipped
from feedline.streams.changes import on_first_files
from feedline.streams.context import Context
from feedline.streams.node import StreamNode, users_producers
from feedline.streams.passes import open_made
from feedline.streams.samples import new_runtime, staged_nodes
from feedline.streams.stage import Stage

_Chunks = Generator[Chunk, None, None]


class StreamOriginal(Original):
    """A chunk's `end` is the state of the pass. It is None once the user's iterable has drawn."""

    def __init__(self, stream: StreamNode, workers: Any, limit: int | None) -> None:
        self._options = ExecutorOptions.checked(
            "auto", usable_cpus() if workers == "auto" else workers
        )
        super().__init__(stream, limit)
        self._stream = stream

    def chunks(self, start: Any) -> _Chunks:
        with scan.progress_bar("cache") as bar, contextlib.closing(self._steady(start)) as chunks:
            for chunk in chunks:
                yield chunk._replace(end=_if_json(chunk.end))
                bar.update(count_of(chunk.samples))

    def _pass(self, start: Any, attempt: int) -> _Chunks:
        """Each attempt has other draws. The maps' own are compared where they run."""
        stream, options = self._stream, self._options
        nodes = [stream, *staged_nodes(stream)]
        if options.workers == 0 and not any(each.traits.user_code for each in nodes):
            options = ExecutorOptions()  # Only the user's code must stay on this thread.
        runtime = new_runtime(nodes, None, options, self.limit, is_scan=True)
        users = users_producers(stream)
        kept = list(map(frozen_draws.KeptGenerators, users))
        with scan.seeded(0, attempt), contextlib.closing(runtime):
            before, states = generators.capture(), [each.states() for each in kept]
            with contextlib.closing(open_made(stream, Context(runtime), start)) as rows:
                current.state.varied = None
                while block := rows.next(scan.CHUNK):
                    scan.require_steady(current.state.varied, "cache")
                    has_drawn = users and (
                        before.are_outdated() or states != [each.states() for each in kept]
                    )
                    yield _chunk(_samples(block.data), start := block.after(block.size), has_drawn)
                if isinstance(rows, Stage) and rows.unnoted():  # No row follows them.
                    yield _chunk(rows.unnoted(), start or START, False)

    def _steady(self, start: Any) -> _Chunks:
        """One pass, which is refused if it depends on what the user's iterable draws."""
        done = 0
        with contextlib.closing(self._pass(start, 0)) as first:
            for chunk in first:
                if chunk.end is None:
                    break
                done += 1
                yield chunk
            else:
                return
        # It has drawn, so a pass with other draws must give the same. The passes run one at a
        # time, as an iterable may keep its position in itself.
        with contextlib.closing(self._pass(start, 1)) as second:
            others = (_outline(e) for e in itertools.islice(second, done, None))
            outlines = [next(others, None)]
            if outlines[0] != _outline(chunk):
                raise frozen_draws.refusal("cache")
            outlines += others
        with contextlib.closing(self._pass(start, 0)) as third:
            for each, outline in itertools.zip_longest(
                itertools.islice(third, done, None), outlines
            ):
                if each is None or _outline(each) != outline:
                    raise frozen_draws.refusal("cache")
                yield Chunk(each.samples, None)

    @functools.cached_property
    def _files(self) -> FileList:
        """Those of a producer that reads its parts one after another, and each record by itself."""
        return self._stream.producer.file_list

    def extents(self) -> list[Any]:
        return [self._files.identity()] if self._files.names else []

    def earlier(self, extents: list[Any]) -> Original | None:
        if not (count := self._files.leading(extents[0])):
            return None
        return StreamOriginal(
            on_first_files(self._stream, count), self._options.workers, self.limit
        )


def _outline(chunk: Chunk) -> int:
    return frozen_draws.outline(list(samples_of(chunk.samples)))


def _chunk(samples: Storable, end: State, has_drawn: object) -> Chunk:
    """A build that goes on must not find the bad records after the last row again."""
    if isinstance(samples, list) and type(last := samples[-1]) is Skipped:
        end = end | {"done": max(end.get("done", 0), last.id + 1 - end["index"])}
    return Chunk(samples, None if has_drawn else end)


def _samples(rows: Rows) -> Storable:
    """With a `Skipped` in place of each bad one."""
    columns, notes = rows.records.columns(), rows.records.notes_by_row()
    if not notes:
        return storable(columns)
    samples = list(samples_of(columns))
    for row, skipped in reversed(notes.items()):
        samples[row + 1 : row + 1] = [each for each in skipped if each.id > rows.ids[row]]
        samples[row:row] = [each for each in skipped if each.id <= rows.ids[row]]
    return samples


def _if_json(state: Any) -> Any:
    """An iterable's own state may hold anything."""
    try:
        return state if json.loads(json.dumps(state)) == state else None
    except (TypeError, ValueError):
        return None
