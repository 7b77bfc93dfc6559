"""Datasets as people write them. Every loader is given the same ones."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np


class Rows:
    def __init__(self, x: Any, y: Any) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.x[index], self.y[index]


class LargeImages:
    def __init__(self, scale: int = 1) -> None:
        self.scale = scale
        self.base = np.random.default_rng(0).random((3, 224, 224), np.float32)

    def __len__(self) -> int:
        return 4096 * self.scale

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.base + index, index


class PurePython:
    def __init__(self, iterations: int, scale: int = 1) -> None:
        self.iterations, self.scale = iterations, scale

    def __len__(self) -> int:
        return 8192 * self.scale

    def __getitem__(self, index: int) -> tuple[Any, int]:
        total = 0
        for step in range(self.iterations):
            total = (total + step * index) % 65521
        return np.full(16, total, np.float32), index


class Waiting:
    """Each sample waits 10 ms, as for a request to a server."""

    def __init__(self, scale: int = 1) -> None:
        self.scale = scale

    def __len__(self) -> int:
        return 1024 * self.scale

    def __getitem__(self, index: int) -> tuple[Any, int]:
        time.sleep(0.01)
        return np.full(16, index, np.float32), index


class SmallSamples:
    def __init__(self, scale: int = 1) -> None:
        self.x = np.random.default_rng(0).random((64_000 * scale, 16), np.float32)

    def read(self, first: int = 0, step: int = 1) -> Iterator[tuple[Any, int]]:
        for index in range(first, len(self.x), step):
            yield self.x[index], index
