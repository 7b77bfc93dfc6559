"""Times set-ups in turn, and checks that they do the same work."""

import contextlib
import multiprocessing
import re
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from timing import Work, serve
from workloads import MEMCPY, WORKLOADS

_PAUSE_SECONDS = 0.1
_WARM_UP_SECONDS = 1.5

Setup = tuple[str, str]


class Result(NamedTuple):
    loader: str
    setting: str
    median: float
    """In rows a second, like the next two."""
    lowest: float
    highest: float
    cpu_per_row: float
    peak_bytes: int


class _Remote:
    def __init__(self, workload: str, setup: Setup, data: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(workload, setup, theirs))
        self._process.start()
        theirs.close()
        self._tree = psutil.Process(self._process.pid)
        self._pipe.send(data)

    def ask(self, method: str, argument: Any) -> Any:
        self._pipe.send((method, argument))
        answer = self._pipe.recv()
        for _ in range(20):  # until its prefetching has come to rest
            before = self._cpu_seconds()
            time.sleep(_PAUSE_SECONDS)
            if self._cpu_seconds() - before < _PAUSE_SECONDS / 4:
                break
        return answer

    def peak_bytes(self, seconds: float) -> int:
        """In a run of its own, as looking slows it. Shared pages count once, and files not."""
        self._pipe.send(("run", seconds))
        peak = 0
        while not self._pipe.poll(0.02):
            reports = self._each(lambda each: Path(f"/proc/{each.pid}/smaps_rollup").read_text())
            sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", "".join(reports))
            peak = max(peak, 1024 * sum(map(int, sizes)))
        self._pipe.recv()
        return peak

    def _cpu_seconds(self) -> float:
        return sum(self._each(lambda each: sum(each.cpu_times()[:4])))

    def _each(self, read: Any) -> list[Any]:
        found = []
        for process in self._tree, *self._tree.children(recursive=True):
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                found.append(read(process))
        return found

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(None)
        self._process.join(10)
        self._process.kill()


def _require_same(workload: str, setup: Setup, work: Work, expected: Work) -> None:
    for name in WORKLOADS[workload].same:
        if getattr(work, name) != getattr(expected, name):
            raise SystemExit(f"{setup} did not deliver the same {name} as Feedline")


def _inspected(workload: str, setup: Setup, remote: _Remote) -> Work:
    work, again = remote.ask("inspect", True), remote.ask("inspect", True)
    _require_same(workload, setup, again, work)
    if (work.order != again.order) != (WORKLOADS[workload].shuffled and setup[0] != MEMCPY):
        raise SystemExit(f"{setup} did not order its epochs as the workload asks")
    return work


def measure(
    workload: str, setups: list[Setup], scale: int, repeats: int, seconds: float
) -> list[Result]:
    """Each loader at its best setting. Those far behind that after a warm-up are left out."""
    data = WORKLOADS[workload].load(scale)
    with contextlib.ExitStack() as stack:
        remotes, trial, works = {}, {}, {}
        for setup in setups:
            remote = remotes[setup] = _Remote(workload, setup, data)
            stack.callback(remote.close)
            if scale > 1:  # Values are compared at the usual size. This also warms every row.
                works[setup] = remote.ask("inspect", False)
            trial[setup] = remote.ask("run", _WARM_UP_SECONDS * min(scale, 3))[0]
            if sum(loader == setup[0] for loader, _ in setups) > 1:
                trial[setup] = remote.ask("run", seconds / 2)[0]
        runs: dict[Setup, list[tuple[float, float]]] = {
            setup: []
            for setup, cost in trial.items()
            if 0.6 * cost < min(other for each, other in trial.items() if each[0] == setup[0])
        }
        for _ in range(repeats):
            for setup in runs:
                runs[setup].append(remotes[setup].ask("run", seconds))
        by_speed = sorted(runs, key=lambda setup: -statistics.median(t for t, _ in runs[setup]))
        best = {setup[0]: setup for setup in (*runs, *by_speed)}
        results = []
        for setup in best.values():
            peak = remotes[setup].peak_bytes(seconds)
            if setup not in works:
                works[setup] = _inspected(workload, setup, remotes[setup])
            _require_same(workload, setup, works[setup], works[setups[0]])
            rows = statistics.fmean(works[setup].batch_sizes)
            rates = [rows / each for each, _ in runs[setup]]
            cpu = statistics.median(each for _, each in runs[setup]) / rows
            results.append(
                Result(*setup, statistics.median(rates), min(rates), max(rates), cpu, peak)
            )
    return results
