"""Measures throughput, and how the time divides between the stages."""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline import audio, video, vision
from feedline.batch.collate import Collate
from feedline.cli.columns import files_of, image_columns
from feedline.cli.media import media_columns
from feedline.datasets.dataset import Dataset
from feedline.loader import Loader
from feedline.plan.batching import Batching
from feedline.plan.indexed import IndexedPlan

_ROWS_AT_ONCE = 1024
_RATE, _FRAMES = 16000, 16


def run(read: Callable[[], Dataset], arguments: argparse.Namespace) -> int:
    began = time.perf_counter()
    data = read()
    print(f"opened {len(data):,} rows in {time.perf_counter() - began:.2f} s")
    size, seconds, decoded = arguments.batch_size, arguments.seconds, data
    for column in image_columns(files_of(data)):
        decoded = vision.decode(decoded, column, arguments.size, "random", flip=True)
        print(f"{column}: random crops of {arguments.size}, by {vision.backend().jpeg}")
    media = media_columns(files_of(data))
    for column, kind in media.items():
        if kind.name == "audio":
            decoded = audio.decode(decoded, column, rate=_RATE)
            print(f"{column}: whole recordings at {_RATE:,} Hz")
        else:
            ops = [vision.RandomResizedCrop(arguments.size)]
            decoded = video.decode(decoded, column, frames=_FRAMES, clip="random", ops=ops)
            print(f"{column}: random clips of {_FRAMES} frames, cropped to {arguments.size}")
    padding = Collate(pad_value=0)
    make = functools.partial(Loader, decoded, size, shuffle=True, last="wrap", collate=padding)

    with make(workers=arguments.workers) as loader:
        began = time.perf_counter()
        loader.peek()
        print(f"first batch after {time.perf_counter() - began:.2f} s")
        rate = 1 / _seconds_per_row(itertools.repeat(size), loader.steps(), seconds / 2)
    print(f"\n{rate:,.0f} rows/s, shuffled, in batches of {size}")
    with make(workers=0) as loader:
        whole = _seconds_per_row(itertools.repeat(size), loader.steps(), seconds / 4)
    sizes, reads = itertools.tee(_reads(data, size))
    reading = min(_seconds_per_row(sizes, reads, seconds / 4), whole)
    print(f"{1 / whole:,.0f} rows/s without workers, of which")
    rest = "collating" if decoded is data else "decoding" if media else "decoding images"
    for stage, cost in ("reading and parsing", reading), (rest, whole - reading):
        print(f"  {cost / whole:4.0%}  {cost * 1e6:9,.2f} us a row  {stage}")
    return 0


def _reads(data: Dataset, size: int) -> Iterator[int]:
    """Takes the rows as a loader would, and does nothing with them."""
    files = files_of(data)
    plan = IndexedPlan(files.order(0, True), Batching(size, "wrap", 0, 1), "")
    cursor, run = plan.first, 1 if not files.reader.files else max(1, _ROWS_AT_ONCE // size)
    while True:
        task = plan.next(cursor, run, True)
        files.take(task.rows)
        cursor = task.end
        yield len(task.rows.ids)


def _seconds_per_row(sizes: Iterator[int], work: Iterator[Any], seconds: float) -> float:
    rows, began = 0, time.perf_counter()
    for _, size in zip(work, sizes):
        rows += size
        if (elapsed := time.perf_counter() - began) >= seconds:
            break
    return elapsed / rows
