"""Prints how fast files come from a slow store, and how well large ones hide behind the steps."""

import argparse
import concurrent.futures
import io
import itertools
import multiprocessing
import os
import statistics
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import jobs
import numpy as np
import psutil
from slow_store import serving

import feedline as fl

SHARDS, SHARD_ROWS, BATCH, STEP_SECONDS = 16, 288, 64, 0.003


class Timing(NamedTuple):
    first: float
    """Seconds to the first batch, opening included."""
    whole: float
    checksum: int
    """Of all rows, whatever their order."""


def _write_shards(folder: Path) -> None:
    folder.mkdir()
    images = itertools.cycle(sorted(corpora.jpeg_folder(1).glob("*/*")))
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard:02}.tar", "w", format=tarfile.GNU_FORMAT) as archive:
            for row in range(shard * SHARD_ROWS, (shard + 1) * SHARD_ROWS):
                for suffix, data in ("cls", b"%d" % row), ("jpg", next(images).read_bytes()):
                    info = tarfile.TarInfo(f"{row}.{suffix}")
                    info.size = len(data)
                    archive.addfile(info, io.BytesIO(data))


def _write_parquet(folder: Path, files: int, compression: str) -> None:
    """Files of 66 MB: rows of 256 random floats and an id, in row groups of 8 MB."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    rng, rows = np.random.default_rng(0), 64_000
    for number in range(files):
        values = pa.FixedSizeListArray.from_arrays(rng.random(rows * 256, np.float32), 256)
        table = pa.table({"id": np.arange(rows) + number * rows, "x": values})
        path = folder / f"{number:02}.parquet"
        pq.write_table(table, path, 8000, compression=compression, use_dictionary=False)


def _timed(batches: Callable[[], Iterable[int]]) -> Timing:
    began, first, total = time.perf_counter(), 0.0, 0
    for checksum in batches():
        first, total = first or time.perf_counter() - began, total + checksum
    return Timing(first, time.perf_counter() - began, total)


def feedline_shards(url: str, stream: bool) -> Timing:
    def batches() -> Iterable[int]:
        for batch in fl.Loader(fl.read(url, stream=stream), BATCH, shuffle=True):
            yield sum(map(len, batch["jpg"])) + int(batch["cls"].sum())

    return _timed(batches)


def webdataset_shards(url: str) -> Timing:
    import torch
    import webdataset

    def batches() -> Iterable[int]:
        data = webdataset.WebDataset(url, shardshuffle=SHARDS).shuffle(1000)
        data = data.to_tuple("jpg", "cls").map_tuple(None, int).batched(BATCH)
        for images, labels in torch.utils.data.DataLoader(data, None, num_workers=2):
            yield sum(map(len, images)) + int(labels.sum())

    return _timed(batches)


def feedline_parquet(url: str) -> Timing:
    return _timed(lambda: (len(b["id"]) for b in fl.Loader(fl.read(url), 256, shuffle=True)))


def one_connection(url: str) -> Timing:
    """Only downloads the files, one after another."""

    def sizes() -> Iterable[int]:
        for number in range(10):
            with urllib.request.urlopen(url.replace("{00..09}", f"{number:02}")) as response:
                while data := response.read(2**20):
                    yield len(data)

    return _timed(sizes)


def training(folder: Path, steps: int) -> tuple[float, float]:
    """The share of the time that the loop spends in its steps, and the peak megabytes."""
    loader, this = fl.Loader(fl.read(folder), 256, shuffle=True), psutil.Process()
    stepping, peak, batches = 0.0, 0, loader.steps(steps + 1)
    next(batches)
    began = time.perf_counter()
    for step, _ in enumerate(batches):
        stepped = time.perf_counter()
        if step % 16 == 0:
            peak = max(peak, (memory := this.memory_info()).rss - memory.shared)
        time.sleep(STEP_SECONDS)
        stepping += time.perf_counter() - stepped
    return stepping / (time.perf_counter() - began), peak / 1e6


def _with_cold_cache(function: Callable[..., Any], *arguments: Any) -> Any:
    """Imports are left out of the time, for the peers too."""
    import aiohttp  # noqa: F401
    import fsspec.implementations.http  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    multiprocessing.set_start_method("fork", force=True)  # as in a program started by hand
    fl.Loader, fl.read  # noqa: B018
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FEEDLINE_CACHE"] = cache
        return function(*arguments)


def _medians(repeats: int, *cases: tuple[Any, ...]) -> list[list[float]]:
    """Each run has a new process, and the cases take turns."""

    def run(case: tuple[Any, ...]) -> Any:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
            return one.submit(_with_cold_cache, *case).result()

    rounds = [list(map(run, cases)) for _ in range(repeats)]
    return [list(map(statistics.median, zip(*runs))) for runs in zip(*rounds)]


def _row(case: str, ours: float, theirs: float, peer: str, target: float) -> str:
    verdict = "met" if theirs / ours >= target else "**missed**"
    measured = f"{ours:.2f} s against {theirs:.2f} s for {peer}: {theirs / ours:.2f}x"
    return f"| {case} | {measured} | {target:g}x {verdict} |"


def shard_rows(url: str, repeats: int) -> Iterable[str]:
    folder = corpora.made("tar-shards", _write_shards)
    size = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    url += "/tar-shards/{00..15}.tar"
    cases = (feedline_shards, url, True), (feedline_shards, url, False), (webdataset_shards, url)
    stream, indexed, peer = (Timing(*each) for each in _medians(repeats, *cases))
    if not stream.checksum == indexed.checksum == peer.checksum:
        raise SystemExit("The loaders did not deliver the same rows")
    name = f"{size:.0f} MB of JPEGs in 16 tar shards, `stream=True`: first batch"
    jobs.record("shards", jobs.Job("MB", size / stream.whole, "webdataset", size / peer.whole))
    yield _row(name, stream.first, peer.first, "webdataset", 1)
    yield _row("The same: one epoch", stream.whole, peer.whole, "webdataset", 2)
    yield _row("The same, indexable: one epoch", indexed.whole, peer.whole, "webdataset", 1.2)


def parquet_rows(url: str, repeats: int) -> Iterable[str]:
    corpora.made("parquet-650", lambda folder: _write_parquet(folder, 10, "snappy"))
    url += "/parquet-650/{00..09}.parquet"
    ours, peer = _medians(repeats, (feedline_parquet, url), (one_connection, url))
    name = f"{peer[2] / 1e6:.0f} MB of Parquet: one epoch"
    yield _row(name, ours[1], peer[1], "one connection", 2.5)


def local_rows(url: str, repeats: int) -> Iterable[str]:
    folder = corpora.made("parquet-zstd", lambda folder: _write_parquet(folder, 17, "zstd"))

    def link(larger: Path) -> None:
        larger.mkdir()
        for number, path in itertools.product(range(10), folder.iterdir()):
            os.link(path, larger / f"{number}-{path.name}")

    larger, steps = corpora.made("parquet-zstd-10", link), 17 * 250 * 5 // 4
    cases = (training, folder, steps), (training, larger, steps)
    (share, memory), (_, more) = _medians(repeats, *cases)
    name = "1 GB of local zstd Parquet under a 3 ms step: share of the time spent training"
    yield f"| {name} | {share:.1%} | 97% {'met' if share >= 0.97 else '**missed**'} |"
    yield f"| Its peak memory, and at ten times the data | {memory:.0f} and {more:.0f} MB | level |"


def main() -> None:
    parts = {"shards": shard_rows, "parquet": parquet_rows, "local": local_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    corpora.RESULTS.mkdir(parents=True, exist_ok=True)
    lines = ["| Case | Measured | Target |", "| --- | --- | --- |"]
    with serving(corpora.BUILD) as url:
        for name in arguments.parts:
            for line in parts[name](url, arguments.repeats):
                print(line, flush=True)
                lines.append(line)
    if arguments.parts == list(parts):
        (corpora.RESULTS / "storage.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
