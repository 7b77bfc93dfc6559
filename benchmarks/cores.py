"""Prints how throughput grows with the workers, on all of this machine's cores, as Markdown."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader
from user_datasets import LargeImages, PurePython, Rows, Waiting

import feedline as fl

WORKLOADS: dict[str, tuple[Callable[[], Any], int]] = {
    "light": (lambda: Rows(np.ones((60_000, 784), np.float32), np.arange(60_000)), 32),
    "large": (lambda: LargeImages(4), 64),
    "python": (lambda: PurePython(2000, 8), 32),
    "waiting": (lambda: Waiting(8), 32),
}


def _endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def _rate(batches: Iterator[Any], seconds: float) -> float:
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        next(batches)
        count += 1
    return count / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    counts = sorted({max(2, cores // 4), cores})
    print(f"{cores} cores\n\n| Workload | Loader | Rows a second |\n| --- | --- | ---: |")
    for name in arguments.workloads:
        load, size = WORKLOADS[name]
        data = load()
        loaders: dict[str, Any] = {
            f"PyTorch, {count} workers": DataLoader(
                data, size, shuffle=True, num_workers=count, persistent_workers=True
            )
            for count in counts
        }
        loaders["Feedline, defaults"] = fl.Loader(data, size, shuffle=True)
        for count in counts:
            loaders[f"Feedline, {count} workers"] = fl.Loader(
                data, size, shuffle=True, workers=count
            )
        runs = {label: _endless(loader) for label, loader in loaders.items()}
        for batches in runs.values():
            next(batches)
            _rate(batches, 3)
        rates: dict[str, list[float]] = {label: [] for label in runs}
        for _ in range(arguments.repeats):
            for label, batches in runs.items():
                _rate(batches, 0.4)  # uses up what was prefetched while the others ran
                rates[label].append(size * _rate(batches, 1))
        for label, loader in loaders.items():
            if label == "Feedline, defaults":
                stats = loader.stats()
                chosen = f" ({stats.executor}, {stats.workers})"
            else:
                chosen = ""
            print(
                f"| {name} | {label}{chosen} | {statistics.median(rates[label]):,.0f} |", flush=True
            )
            if isinstance(loader, fl.Loader):
                loader.close()


if __name__ == "__main__":
    main()
