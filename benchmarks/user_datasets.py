"""Datasets as people write them. Every loader is given the same ones."""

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
    def __init__(self) -> None:
        self.base = np.random.default_rng(0).random((3, 224, 224), np.float32)

    def __len__(self) -> int:
        return 4096

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.base + index, index


class PurePython:
    def __init__(self, iterations: int) -> None:
        self.iterations = iterations

    def __len__(self) -> int:
        return 8192

    def __getitem__(self, index: int) -> tuple[Any, int]:
        total = 0
        for step in range(self.iterations):
            total = (total + step * index) % 65521
        return np.full(16, total, np.float32), index


class SmallSamples:
    def __init__(self) -> None:
        self.x = np.random.default_rng(0).random((64_000, 16), np.float32)

    def read(self, first: int = 0, step: int = 1) -> Iterator[tuple[Any, int]]:
        for index in range(first, len(self.x), step):
            yield self.x[index], index
