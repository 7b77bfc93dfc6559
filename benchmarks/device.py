"""Prints host-to-device throughput and a ResNet-50 training rate on a CUDA device, as Markdown."""

import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import feedline as fl

ROWS, REPEATS = 8192, 5
Batches = Iterator[Any]


def _endless(loader: Any) -> Batches:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _loaders(images: Any, labels: Any, size: int) -> dict[str, Batches]:
    """PyTorch takes part at two worker counts, with the copy that its tutorial advises."""
    data = fl.arrays(images, labels)
    found = {"Feedline": fl.Loader(data, size, shuffle=True, device=torch.device("cuda")).steps()}
    cores = len(os.sched_getaffinity(0))
    for workers in sorted({max(cores // 4, 1), max(cores - 2, 1)}):
        options = {"num_workers": workers, "persistent_workers": True, "pin_memory": True}
        loader = DataLoader(TensorDataset(images, labels), size, shuffle=True, **options)
        found[f"PyTorch, pinned, {workers} workers"] = (
            [field.cuda(non_blocking=True) for field in batch] for batch in _endless(loader)
        )
    return found


def _timed(batches: Batches, step: Callable[..., object], steps: int) -> tuple[float, float]:
    """The seconds of one step, and the share of them that the loop spent asking for its batch."""
    torch.cuda.synchronize()
    began, asking = time.perf_counter(), 0.0
    for _ in range(steps):
        asked = time.perf_counter()
        batch = next(batches)
        asking += time.perf_counter() - asked
        step(*batch)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return seconds / steps, asking / seconds


def _medians(
    loaders: dict[str, Batches], step: Callable[..., object], steps: int
) -> dict[str, list[float]]:
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in loaders}
    for repeat in range(2 + REPEATS):
        for name, batches in loaders.items():
            _timed(batches, step, 40)  # uses up what was prefetched while the others ran
            if repeat >= 2:
                runs[name].append(_timed(batches, step, steps))
            elif name == "Feedline":
                _timed(batches, step, 3 * steps)  # lets it choose its workers
            time.sleep(0.2)
    return {name: list(map(statistics.median, zip(*each))) for name, each in runs.items()}


def throughput(images: Any, labels: Any, size: int = 64) -> None:
    pinned = images[:size].pin_memory()
    bare = ((pinned.cuda(non_blocking=True),) for _ in itertools.count())
    found = _medians({"A bare pinned copy": bare, **_loaders(images, labels, size)}, slice, 128)
    print(f"\n| Batches of {pinned.nbytes / 1e6:.0f} MB | GB/s | Share |\n| --- | ---: | ---: |")
    for name, (seconds, _) in found.items():
        share = found["A bare pinned copy"][0] / seconds
        print(f"| {name} | {pinned.nbytes / seconds / 1e9:.1f} | {share:.0%} |", flush=True)


def training(images: Any, labels: Any, size: int = 128) -> None:
    import timm

    model = timm.create_model("resnet50").cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(x: Any, y: Any) -> float:
        with torch.autocast("cuda", torch.bfloat16):
            x = x.contiguous(memory_format=torch.channels_last)
            loss = torch.nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return float(loss.item())  # This waits for the GPU, as most loops do at every step.

    resident = itertools.repeat((images[:size].cuda(), labels[:size].cuda()))
    found = _medians({"No loading": resident, **_loaders(images, labels, size)}, step, 30)
    print(
        f"\n| ResNet-50, batch {size} | Images/s | Share | Waiting |\n| --- " + "| ---: " * 3 + "|"
    )
    for name, (seconds, waiting) in found.items():
        share = found["No loading"][0] / seconds
        print(f"| {name} | {size / seconds:,.0f} | {share:.1%} | {waiting:.2%} |", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device and a CUDA build of PyTorch")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores")
    images, labels = torch.rand(ROWS, 3, 224, 224), torch.randint(1000, (ROWS,))
    throughput(images, labels)
    training(images, labels)


if __name__ == "__main__":
    main()
