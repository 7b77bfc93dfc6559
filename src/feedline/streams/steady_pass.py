"""One pass over a stream, for a cache. It is refused if it depends on random draws."""

import contextlib
import itertools
from collections.abc import Generator
from typing import Any

from feedline.common import generators
from feedline.datasets import frozen_draws, scan
from feedline.execute.context import current
from feedline.streams.iterator import SampleIterator
from feedline.streams.map_stage import MapWorkers
from feedline.streams.node import PassOptions, StreamNode

_Chunks = Generator[tuple[list[Any], Any], None, None]


def steady_chunks(stream: StreamNode, start: Any, workers: MapWorkers | None) -> _Chunks:
    """Each chunk with the state after it. That is None once the stream has drawn."""

    def chunks(attempt: int) -> _Chunks:
        with scan.seeded(0, attempt):
            samples = SampleIterator(stream, PassOptions(0, 0, workers=workers))
            if start is not None:
                samples.load_state_dict(start)
            before, states = generators.capture(), kept.states()
            while True:
                current.state.varied = None
                if not (chunk := list(itertools.islice(samples, scan.CHUNK))):
                    return
                scan.require_steady(current.state.varied, "cache")
                has_drawn = before.are_outdated() or states != kept.states()
                yield chunk, None if has_drawn else samples.state_dict()

    kept, done = frozen_draws.KeptGenerators(stream), 0
    with contextlib.closing(chunks(0)) as first:
        for chunk, state in first:
            if state is None:
                break
            done += 1
            yield chunk, state
        else:
            return
    # It has drawn, so a pass with other draws must give the same. The passes run one at a time,
    # as an iterable may keep its position in itself.
    with contextlib.closing(chunks(1)) as second:
        others = (frozen_draws.outline(each) for each, _ in itertools.islice(second, done, None))
        outlines = [next(others, None)]
        if outlines[0] != frozen_draws.outline(chunk):
            raise frozen_draws.refusal("cache")
        outlines += others
    with contextlib.closing(chunks(0)) as third:
        for pair, outline in itertools.zip_longest(itertools.islice(third, done, None), outlines):
            if pair is None or frozen_draws.outline(pair[0]) != outline:
                raise frozen_draws.refusal("cache")
            yield pair[0], None
