"""Times set-ups in turn, each in a process of its own, and checks that they do the same work."""

import contextlib
import multiprocessing
import statistics
import time
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from contenders import Epoch
from workloads import WORKLOADS

_PAUSE_SECONDS = 0.15  # for the last contender's prefetching to come to rest


class Work(NamedTuple):
    """What an epoch delivered, whatever its order."""

    batch_sizes: tuple[int, ...]
    dtypes: frozenset[tuple[str, ...]]
    checksum: int


class Result(NamedTuple):
    median: float
    lowest: float
    highest: float


def _as_array(field: Any) -> Any:
    is_text = isinstance(field, list) and isinstance(field[0], str)
    return np.asarray([zlib.crc32(text.encode()) for text in field] if is_text else field)


def _inspect(epoch: Epoch, augmented: bool) -> tuple[Work, list[int]]:
    sizes, dtypes, rows = [], set(), []
    for batch in epoch():
        if isinstance(batch, dict):
            batch = [batch[key] for key in sorted(batch)]
        fields = list(map(_as_array, batch if isinstance(batch, list | tuple) else [batch]))
        sizes.append(len(fields[0]))
        dtypes.add(tuple(field.dtype.name for field in fields))
        if augmented:  # Each loader draws its own crops, so only their shape can be compared.
            rows += [zlib.crc32(f"{x.shape} {y.item()}".encode()) for x, y in zip(*fields)]
        elif all(field.ndim == 1 for field in fields):
            rows += map(zlib.crc32, np.stack(fields, axis=1))
        else:  # Padding depends on a row's neighbours, so trailing zeros are left out.
            rows += [
                zlib.crc32(b"".join(field.tobytes().rstrip(b"\0") for field in row))
                for row in zip(*fields)
            ]
    return Work(tuple(sorted(sizes)), frozenset(dtypes), sum(rows)), rows


def _epochs_per_second(epoch: Epoch, seconds: float) -> float:
    epochs, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        for _ in epoch():
            pass
        epochs += 1
    return epochs / elapsed


def _agree(workload: str, one: Work, other: Work) -> bool:
    return all(getattr(one, name) == getattr(other, name) for name in WORKLOADS[workload].same)


def _serve(workload: str, setup: tuple[str, str], data: Any, pipe: Connection) -> None:
    # PyTorch's workers are then forked, as they are in a program started by hand.
    multiprocessing.set_start_method(None, force=True)
    epoch = WORKLOADS[workload].setups[setup](data)
    while seconds := pipe.recv():
        pipe.send(_epochs_per_second(epoch, seconds))
    if seconds is None:
        return
    (work, order), (again, next_order) = (
        _inspect(epoch, WORKLOADS[workload].augmented) for _ in "12"
    )
    pipe.send(
        work
        if _agree(workload, work, again) and (order != next_order) == WORKLOADS[workload].shuffled
        else None
    )


@contextlib.contextmanager
def _contender(workload: str, setup: tuple[str, str], data: Any) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(workload, setup, data, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        ours.close()
        process.join(10)
        process.kill()


def _ask(pipe: Connection, seconds: float) -> Any:
    time.sleep(_PAUSE_SECONDS)
    pipe.send(seconds)
    return pipe.recv()


def measure(
    workload: str, setups: list[tuple[str, str]], repeats: int, seconds: float
) -> dict[tuple[str, str], Result]:
    """Rows per second. After a warm-up, a peer's settings far behind its best are left out."""
    data = WORKLOADS[workload].load()
    with contextlib.ExitStack() as stack:
        pipes, trial = {}, {}
        for setup in setups:
            pipes[setup] = stack.enter_context(_contender(workload, setup, data))
            _ask(pipes[setup], seconds)
            trial[setup] = _ask(pipes[setup], seconds / 2)
        rates: dict[tuple[str, str], list[float]] = {
            setup: []
            for setup, rate in trial.items()
            if rate > 0.6 * max(other for each, other in trial.items() if each[0] == setup[0])
        }
        for _ in range(repeats):
            for setup in rates:
                rates[setup].append(_ask(pipes[setup], seconds))
        works = {setup: _ask(pipes[setup], 0) for setup in rates}
        for setup in pipes.keys() - rates.keys():
            pipes[setup].send(None)
    expected = works[setups[0]]
    for setup, work in works.items():
        if work is None or not _agree(workload, work, expected):
            raise SystemExit(f"{setup} did not deliver the same work as {setups[0]}")
    rows = sum(expected.batch_sizes)
    return {
        setup: Result(*(rows * f(each) for f in (statistics.median, min, max)))
        for setup, each in rates.items()
    }
