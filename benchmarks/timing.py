"""One set-up, in a process of its own: how fast it runs, and what it delivers."""

import contextlib
import copy
import multiprocessing
import time
import zlib
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import psutil
from contenders import Epoch
from workloads import WORKLOADS

# What a loader made while it stood idle is used up before the clock starts.
_LEAD_IN_SECONDS = 0.2
_LONGEST_SECONDS = 3.0


class Work(NamedTuple):
    """What an epoch delivered."""

    batch_sizes: tuple[int, ...]
    dtypes: frozenset[tuple[str, ...]]
    checksum: int
    """Whatever the order."""
    order: int


def _cpu_seconds() -> float:
    seconds, this = 0.0, psutil.Process()
    for process in this, *this.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def _fields(batch: Any) -> list[Any]:
    if isinstance(batch, dict):
        return [batch[key] for key in sorted(batch)]
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def _as_array(field: Any) -> Any:
    is_text = isinstance(field, list) and isinstance(field[0], str)
    return np.asarray([zlib.crc32(text.encode()) for text in field] if is_text else field)


def _row_checksums(fields: list[Any], augmented: bool) -> list[int]:
    if augmented:  # Each loader draws its own crops, so only their shape can be compared.
        is_blank = fields[0].min() == fields[0].max()
        rows = ([v.item() if v.size == 1 else v.shape for v in row] for row in zip(*fields))
        return [zlib.crc32(f"{row} {is_blank}".encode()) for row in rows]
    if all(field.ndim == 1 for field in fields):
        return list(map(zlib.crc32, np.stack(fields, axis=1)))
    # Padding depends on a row's neighbours, so trailing zeros are left out.
    return [
        zlib.crc32(b"".join(field.tobytes().rstrip(b"\0") for field in row)) for row in zip(*fields)
    ]


class Contender:
    def __init__(self, workload: str, epoch: Epoch) -> None:
        self._workload, self._epoch = WORKLOADS[workload], epoch
        self._rest: Iterator[Any] = iter(())
        self._places = self._endless()

    def _endless(self) -> Iterator[int]:
        while True:
            self._rest = iter(self._epoch())
            for place, _ in enumerate(self._rest):
                yield place

    def run(self, seconds: float) -> tuple[float, float]:
        """Seconds and CPU seconds for each batch, from a place in one epoch to that in another."""
        clock, began = time.perf_counter, time.perf_counter()
        first = next(place for place in self._places if clock() - began > _LEAD_IN_SECONDS)
        longest = float("inf") if self._workload.opens else max(seconds, _LONGEST_SECONDS)
        cpu, began, count = _cpu_seconds(), clock(), 0
        for place in self._places:
            count, elapsed = count + 1, clock() - began
            if elapsed > seconds and (place == first or elapsed > longest):
                break
        return elapsed / count, (_cpu_seconds() - cpu) / count

    def inspect(self, values_too: bool) -> Work:
        for _ in self._rest:
            pass
        self._places = self._endless()
        sizes, dtypes, rows = [], set(), []
        for fields in map(_fields, self._epoch()):
            if values_too or not sizes:
                fields = list(map(_as_array, fields))
                dtypes.add(tuple(field.dtype.name for field in fields))
            sizes.append(len(fields[0] if hasattr(fields[0], "__len__") else _as_array(fields[0])))
            if values_too:
                rows += _row_checksums(fields, self._workload.augmented)
        return Work(tuple(sorted(sizes)), frozenset(dtypes), sum(rows), hash(tuple(rows)))


def serve(workload: str, setup: tuple[str, str], pipe: Connection) -> None:
    this = psutil.Process()
    this.cpu_affinity(this.cpu_affinity()[:2])  # The peers' settings are for two cores.
    # PyTorch's workers are then forked, as they are in a program started by hand.
    multiprocessing.set_start_method(None, force=True)
    # Unpickled arrays lack the huge pages that NumPy asks for, and repeated rows are one object.
    data = pipe.recv()
    data = list(map(copy.deepcopy, data)) if isinstance(data, list) else copy.deepcopy(data)
    contender = Contender(workload, WORKLOADS[workload].setups[setup](data))
    del data
    while request := pipe.recv():
        pipe.send(getattr(contender, request[0])(request[1]))
