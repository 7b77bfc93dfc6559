"""One pass over a whole dataset, for the operations that must see every row."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from feedline.batch.columns import Columns, samples_of
from feedline.common import checks
from feedline.datasets.base import Source
from feedline.execute.machine import usable_cpus
from feedline.plan.randomness import BorrowedGenerators, derive
from feedline.plan.task import Rows

MIX = "mix"
"""The `varies` of a mix, whose rows change places from epoch to epoch."""
CHUNK = 256
_LOCATED_CHUNK = 2**16
_QUIET_SECONDS = 3


def require_steady(source: Source, operation: str) -> None:
    for node in source.walk():
        if node.varies:
            fix = f"Call {operation} before the part that changes"
            if operation == "Budget":
                fix = "Give the lengths as an array" if node.varies != MIX else "Use fl.concat"
            raise ValueError(
                f"{operation} cannot follow {node.varies}: it reads the rows once, and these "
                f"change every epoch. {fix}"
                + (", or use select(ids)" if operation == "filter" else "")
            )


def rows_from(start: int, stop: int) -> Rows:
    return Rows.by_hand(np.arange(start, stop, dtype=np.int64))


@contextlib.contextmanager
def seeded(start: int) -> Iterator[None]:
    """So that all ranks agree on what user code draws from the global generators."""
    with BorrowedGenerators() as borrowed:
        borrowed.seed(derive(0, "scan", start))
        yield


def chunks(source: Source, operation: str, located: bool = False) -> Iterator[tuple[Rows, Columns]]:
    """All rows in order, as lists of samples; or with `located`, as the source gives them."""
    require_steady(source, operation)
    nodes, length = list(source.walk()), len(source)
    user_code, decodes = any(n.user_code for n in nodes), any(n.decodes for n in nodes)
    size = _LOCATED_CHUNK if located and not (user_code or decodes or source.blocks()) else CHUNK

    def read(start: int) -> tuple[Rows, Columns]:
        rows = rows_from(start, min(start + size, length))
        with seeded(start) if user_code else contextlib.nullcontext():
            columns = source.take(rows)
            return rows, columns if located and not user_code else list(samples_of(columns))

    starts = range(0, length, size)
    from tqdm.auto import tqdm

    with tqdm(desc=operation, total=length, unit="row", delay=_QUIET_SECONDS, disable=None) as bar:
        for rows, columns in (
            _on_threads(read, starts) if decodes and not user_code else map(read, starts)
        ):
            yield rows, columns
            bar.update(len(rows.ids))


def counted(samples: Iterable[Any], operation: str) -> Iterator[Any]:
    from tqdm.auto import tqdm

    return iter(tqdm(samples, operation, unit="row", delay=_QUIET_SECONDS, disable=None))


def _on_threads(read: Callable[[int], Any], starts: range) -> Iterator[Any]:
    from concurrent.futures import Future, ThreadPoolExecutor

    threads = min(usable_cpus(), 16)
    ring: collections.deque[Future[Any]] = collections.deque()
    with ThreadPoolExecutor(threads, "feedline-scan") as pool:
        for start in starts:
            ring.append(pool.submit(read, start))
            if len(ring) > threads:
                yield ring.popleft().result()
        while ring:
            yield ring.popleft().result()


def scan(
    source: Source, operation: str, visit: Callable[[Any], Any], shown: object
) -> Iterator[Any]:
    """`visit(sample)` for every row."""
    label = f"{operation}({checks.name_of(shown)})"
    for rows, samples in chunks(source, operation):
        results = []
        with seeded(-1 - int(rows.ids[0])):
            for index, sample in enumerate(samples_of(samples)):
                try:
                    results.append(visit(sample))
                except Exception as error:
                    failure = checks.blame(error, f"by {label} on {source.name_row(rows, index)}")
                    raise failure
        yield from results


def all_samples(source: Source, operation: str) -> Iterator[Any]:
    for _, samples in chunks(source, operation):
        yield from samples_of(samples)
