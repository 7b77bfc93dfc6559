"""Prints what workers gain on scans, on a map ahead of a stream's pack, and on waiting samples."""

import collections
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import corpora
from torch.utils.data import DataLoader
from user_datasets import Waiting

import feedline as fl

REPEATS, DOCUMENTS = 3, 100_000
Work = Callable[[], object]


def tokenise(text: str) -> list[int]:
    """Hashes each word in pure Python."""
    return [
        functools.reduce(lambda total, letter: (total * 31 + ord(letter)) % 50_000, word * 4, 0)
        for word in text.split()
    ]


def _epoch(loader: Any) -> None:
    collections.deque(loader, 0)


def _cases() -> dict[str, tuple[Work, Work, float]]:
    """For each: the work done as it is compared against, the same work in parallel, the target."""
    texts = corpora.paragraphs()[:DOCUMENTS]
    data = fl.arrays(texts)
    scans: dict[str, Callable[..., object]] = {
        "cache": data.map(tokenise).cache,
        "filter": functools.partial(data.filter, lambda text: sum(tokenise(text)) % 2),
        "pack": functools.partial(data.map(tokenise).pack, 2048),
    }
    packed = fl.stream(lambda: texts).map(tokenise).pack(2048)
    waiting = Waiting(4)
    loaders = {
        "A map ahead of a stream's `pack`, `workers=2` against none": (
            (fl.Loader(packed, 8, workers=0), fl.Loader(packed, 8, workers=2)),
            1.6,
        ),
        "A `__getitem__` that waits 10 ms, the default against PyTorch with 8 workers": (
            (
                DataLoader(waiting, 32, shuffle=True, num_workers=8, persistent_workers=True),
                fl.Loader(waiting, 32, shuffle=True),
            ),
            1.0,
        ),
    }
    cases: dict[str, Any] = {
        f"`{name}`, `workers=2` against none, their start included": (
            scan,
            functools.partial(scan, workers=2),
            1.6,
        )
        for name, scan in scans.items()
    }
    for name, (pair, target) in loaders.items():
        cases[name] = *(functools.partial(_epoch, each) for each in pair), target
    return cases


def _seconds(work: Work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main() -> None:
    lines = ["| Case | First run, s | Later runs, s | Gain | Target |", "| --- " * 5 + "|"]
    for name, (*pair, target) in _cases().items():
        first, *later = [list(map(_seconds, pair)) for _ in range(1 + REPEATS)]
        before, after = map(statistics.median, zip(*later))
        verdict = "met" if before / after >= target else "**missed**"
        lines.append(
            f"| {name} | {first[1]:.2f} against {first[0]:.2f} | {after:.2f} against {before:.2f} "
            f"| {before / after:.2f}x | {target:g}x {verdict} |"
        )
    print(table := "\n".join(lines))
    corpora.RESULTS.mkdir(parents=True, exist_ok=True)
    (corpora.RESULTS / "parallel.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
