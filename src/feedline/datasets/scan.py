"""One pass over a whole dataset, for the operations that must see every row."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.batch.columns import Columns, samples_of
from feedline.common import checks, generators
from feedline.common.skip import is_samples_fault
from feedline.datasets import frozen_draws
from feedline.datasets.epochs import needs_the_epoch
from feedline.datasets.node import Node
from feedline.datasets.source import Source
from feedline.execute.context import current
from feedline.execute.machine import usable_cpus
from feedline.execute.mapping import ordered_map
from feedline.execute.options import Cost, ExecutorOptions
from feedline.execute.protocol import WorkerContext
from feedline.execute.tuning import Tuner
from feedline.plan.randomness import derive
from feedline.plan.task import Rows

T = TypeVar("T")
CHUNK = 256
"""Rows that are read together. The global generators are seeded for each such chunk."""
_LOCATED_CHUNK = 2**16
_QUIET_SECONDS = 3
_LONG_SECONDS = 10
_has_advised = False


class _Scan(NamedTuple):
    """The job of a scan. Its items are the ranges of the chunks."""

    source: Source
    convert: Callable[[Columns], Any] | None
    finish: Callable[[Rows, Columns], Any] | None
    skips: bool
    operation: str
    kept: frozen_draws.KeptGenerators


def require_steady(node: Node | None, operation: str) -> None:
    """Refuses an operation that reads the rows once, if they change from epoch to epoch."""
    if node is not None and (varies := node.traits.varies):
        fix = f"Call {operation} before the part that changes"
        if operation == "Budget":
            fix = "Use fl.concat" if node.traits.moves_rows else "Give the lengths as an array"
        raise ValueError(
            f"{operation} cannot follow {varies}: it reads the rows once, and these "
            f"change every epoch. {fix}" + (", or use select(ids)" if operation == "filter" else "")
        )


def rows_from(start: int, stop: int) -> Rows:
    return Rows.by_hand(np.arange(start, stop, dtype=np.int64))


@contextlib.contextmanager
def seeded(start: int, attempt: int = 0) -> Iterator[int]:
    """Makes all ranks and workers agree on what user code draws from the global generators."""
    with generators.BorrowedGenerators():
        generators.seed(key := derive(attempt, "scan", start))
        yield key


def progress_bar(operation: str, total: int | None = None) -> Any:
    from tqdm.auto import tqdm

    return tqdm(None, operation, total, unit="row", delay=_QUIET_SECONDS, disable=None)


def listed(columns: Columns) -> list[Any]:
    return list(samples_of(columns))


def scan(
    source: Source,
    operation: str,
    finish: Callable[[Rows, Columns], T],
    workers: Any = 0,
    *,
    is_located: bool = False,
    convert: Callable[[Columns], Any] = listed,
    is_users: bool = False,
    first: int = 0,
    skips: bool = False,
) -> Iterator[T]:
    """`finish(rows, samples)` for each chunk of the rows, in order.

    is_located: give it the columns as the source does, where that runs no user code.
    convert: otherwise, makes what it is given from such columns, on the workers.
    is_users: whether `finish` calls the user's code.
    first: the row to begin at. Later chunks are those of a whole scan.
    skips: give a `Skipped` in place of each sample that raises.
    """
    require_steady(source, operation)
    options, traits, length = ExecutorOptions.checked("auto", workers), source.traits, len(source)
    is_cheap = not (traits.user_code or traits.decodes or traits.blocks)
    size = _LOCATED_CHUNK if is_located and is_cheap else CHUNK
    starts = range(first - first % size, length, size) if first < length else ()
    chunks = [range(max(start, first), min(start + size, length)) for start in starts]
    # Without workers the user's code stays in this thread, but native decoding may use others.
    is_serial = options.workers == 0
    if is_serial and traits.decodes and not traits.user_code:
        options = ExecutorOptions("thread")
    finishes_here = is_serial and not traits.user_code
    how = None if is_located else convert, None if finishes_here else finish, skips
    job = _Scan(source, *how, operation, frozen_draws.KeptGenerators(source))
    user_code = traits.user_code or (is_users and not is_serial)
    executor, began = Tuner(job, options, user_code, max(traits.cost, Cost.CPU)), time.monotonic()
    with contextlib.closing(executor), progress_bar(operation, length - first) as bar:
        executor.start()
        for chunk, made in zip(chunks, ordered_map(executor, _read_chunk, chunks)):
            yield finish(rows_from(chunk.start, chunk.stop), made) if finishes_here else made
            bar.update(len(chunk))
            if is_serial and (traits.user_code or is_users) and operation != "Budget":
                _advise_workers(operation, time.monotonic() - began)


def _read_chunk(context: WorkerContext, chunk: range) -> Any:
    source, convert, finish, skips, operation, kept = context.job
    rows, draws = rows_from(chunk.start, chunk.stop), list[bool]()

    def made(attempt: int) -> Any:
        read_rows = functools.partial(_read, source, convert, attempt, draws)
        columns = _skipping(source, rows, read_rows) if skips else read_rows(rows)
        return finish(rows, columns) if finish else columns

    if not source.traits.user_code:
        return made(0)
    states, current.state.varied = kept.states(), None
    result = made(0)
    if (wrapped := current.state.varied) and needs_the_epoch(wrapped):
        require_steady(wrapped, operation)
    has_drawn = wrapped or any(draws) or states != kept.states()
    if has_drawn and frozen_draws.outline(result) != frozen_draws.outline(made(1)):
        require_steady(wrapped, operation)
        raise frozen_draws.refusal(operation)
    return result


def _read(
    source: Source,
    convert: Callable[[Columns], Any] | None,
    attempt: int,
    draws: list[bool],
    rows: Rows,
) -> Any:
    """Consecutive rows. Those of the user's code come as a list of samples.

    Each `attempt` has other draws. Whether they used the global generators is appended to `draws`.
    """
    if not source.traits.user_code:
        columns = source.take(rows)
        return convert(columns) if convert else columns
    with seeded(int(rows.ids[0]), attempt) as key:
        samples = listed(source.take(rows._replace(salt=attempt)))
        draws.append(generators.drawn_since(key))
    return samples


def _skipping(source: Source, rows: Rows, read_rows: Callable[[Rows], Any]) -> Any:
    try:
        return read_rows(rows)
    except Exception as error:
        if not is_samples_fault(error):
            raise
        if len(rows.ids) == 1:
            return [source.skipped(rows, error)]
    return [sample for row in rows.singly() for sample in listed(_skipping(source, row, read_rows))]


def _advise_workers(operation: str, seconds: float) -> None:
    global _has_advised
    if seconds > _LONG_SECONDS and not _has_advised and usable_cpus() > 1:
        _has_advised = True
        checks.warn(
            f"{operation} has run on one core for {seconds:.0f} s. If your functions keep no "
            "state from row to row, pass workers='auto' to use them all"
        )


def integers_of(
    source: Source, operation: str, visit: Callable[[Any], int], shown: object, workers: Any
) -> np.ndarray[Any, np.dtype[np.int64]]:
    """`visit(sample)` for every row. Errors name the function `shown`."""
    label = f"{operation}({checks.name_of(shown)})"
    finish = functools.partial(_visit_each, source, label, visit)
    found = scan(source, operation, finish, workers, is_users=True)
    return np.concatenate([np.empty(0, np.int64), *found])


def _visit_each(
    source: Source, label: str, visit: Callable[[Any], int], rows: Rows, samples: Any
) -> Any:
    results = []
    with seeded(-1 - int(rows.ids[0])):
        for index, sample in enumerate(samples):
            try:
                results.append(visit(sample))
            except Exception as error:
                raise checks.blame(error, f"by {label} on {source.name_row(rows, index)}")
    return np.array(results, np.int64)


def iterate(source: Source, epoch: int, salt: int) -> Iterator[Any]:
    """Every sample in order, for a plain `for` loop. User code runs only for those asked for."""
    size, length = 1 if source.traits.user_code else 64, len(source)
    for start in range(0, length, size):
        ids = np.arange(start, min(start + size, length), dtype=np.int64)
        yield from samples_of(source.take(Rows.by_hand(ids, epoch, salt)))
