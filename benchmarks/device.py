"""Prints how long a training loop takes with its batches copied to a CUDA device, as Markdown."""

import statistics
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset

import feedline as fl

BATCH, STEPS, REPEATS = 64, 64, 5


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA device and a CUDA build of PyTorch")
    images = torch.rand(BATCH * STEPS, 3, 224, 224)
    weights = torch.rand(6144, 6144, device="cuda")
    resident = images[:BATCH].cuda()
    options: dict[str, Any] = {"num_workers": 4, "persistent_workers": True, "pin_memory": True}
    pytorch = DataLoader(TensorDataset(images), BATCH, shuffle=True, **options)
    feedline = fl.Loader(images, BATCH, shuffle=True, framework="torch", device="cuda")
    epochs = {
        "the steps alone": lambda: [resident] * STEPS,
        "Feedline": lambda: feedline,
        "PyTorch, pinned": lambda: (x.cuda(non_blocking=True) for (x,) in pytorch),
    }

    def seconds(batches: Iterable[Any]) -> float:
        began = time.perf_counter()
        for batch in batches:
            # Reading the loss waits for the GPU, as most loops do at every step.
            ((weights @ weights).mean() + batch.mean()).item()
        return time.perf_counter() - began

    rounds = [[seconds(epoch()) for epoch in epochs.values()] for _ in range(2 + REPEATS)][2:]
    medians = [statistics.median(times) for times in zip(*rounds)]
    print(f"{torch.cuda.get_device_name()}\n\n| Loop | ms a step | Ratio |\n| --- | ---: | ---: |")
    for name, median in zip(epochs, medians):
        print(f"| {name} | {median / STEPS * 1000:.1f} | {median / medians[0]:.2f}x |")


if __name__ == "__main__":
    main()
