"""Prints how fast speech and clips of film load, against PyTorch with the same libraries.

The speech is Allison Smith's prompts for Asterisk. The films are made of a phone's footage from
Debian's forensics-samples. Set SPEECH or FILMS to a folder to use other data.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import corpora
import jobs
import numpy as np
import soundfile
import soxr
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import feedline as fl

RATE, LONGEST_SECONDS, FRAMES, CROP = 16000, 15, 16, 224
WORKERS, TARGET = (0, 1, 2, 3, 4), 1.5
_ENDLESS = 10**6
_LEAD_IN_BATCHES, _LEAD_IN_SECONDS = 10, 0.5


class Speech:
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, index: int) -> torch.Tensor:
        samples, rate = soundfile.read(self.paths[index % len(self.paths)], dtype="float32")
        samples = samples.mean(1) if samples.ndim > 1 else samples
        return torch.from_numpy(soxr.resample(samples, rate, RATE))


def padded(rows: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True)


class Clips:
    def __init__(
        self, paths: list[str], choose: Callable[[int, int], int] = random.randint
    ) -> None:
        self.paths, self.choose = paths, choose

    def __len__(self) -> int:
        return _ENDLESS

    def __getitem__(self, index: int) -> torch.Tensor:
        with av.open(self.paths[index % len(self.paths)]) as container:
            stream = container.streams.video[0]
            stream.thread_count = (
                1  # Threads here or in the conversion would only slow the workers.
            )
            first = self.choose(0, stream.frames - FRAMES)
            start = stream.start_time + round(first / stream.average_rate / stream.time_base)
            container.seek(start, stream=stream)
            wanted = (frame for frame in container.decode(stream) if frame.pts >= start)
            frames = [
                each.to_ndarray(format="rgb24", threads=1)
                for each in itertools.islice(wanted, FRAMES)
            ]
        top, left = (self.choose(0, side - CROP) for side in frames[0].shape[:2])
        clip = np.stack([frame[top : top + CROP, left : left + CROP] for frame in frames])
        return torch.from_numpy(clip).permute(0, 3, 1, 2)


def _write_films(folder: Path, count: int) -> None:
    """Like Kinetics as it is usually stored: 10 s, 256 pixels high, with x264's defaults.

    The footage is short, so it runs back and forth while the picture pans across it.
    """
    usual = "/usr/share/forensics-samples/original-files/movie1/VID_20191220_170832.mp4"
    with av.open(corpora.locate("FOOTAGE", usual, "forensics-samples-files")) as container:
        shots = [
            f.to_ndarray(width=768, height=432, format="rgb24", threads=1)
            for f in container.decode(video=0)
        ]
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        tops, lefts = (
            np.linspace(*rng.integers(0, room, 2), 300, dtype=int) for room in (176, 312)
        )
        with av.open(folder / f"{number}.mp4", "w") as container:
            stream = container.add_stream("libx264", 30, width=456, height=256)
            stream.codec_context.thread_count = 1  # More would cut each frame into slices.
            for top, left, shot in zip(tops, lefts, itertools.cycle(shots + shots[-2:0:-1])):
                picture = np.ascontiguousarray(shot[top : top + 256, left : left + 456])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture)))
            container.mux(stream.encode())


class Case(NamedTuple):
    name: str
    batch_size: int
    ours: fl.Dataset
    collate: fl.Collate | None
    theirs: Any
    their_collate: Any


def _require_same(ours: np.ndarray, theirs: torch.Tensor) -> None:
    if ours.dtype != theirs.numpy().dtype or not np.allclose(ours, theirs.numpy(), 0, 1e-6):
        raise SystemExit("PyTorch's dataset did not deliver the same values as Feedline")


def _endless(files: fl.Dataset) -> fl.Dataset:
    return files.select(np.arange(_ENDLESS) % len(files))


def speech(quick: bool) -> Case:
    usual = "/usr/share/asterisk/sounds/en_US_f_Allison"
    folder = corpora.locate("SPEECH", usual, "asterisk-core-sounds-en-wav")
    files = fl.read(folder, "audio", columns=["audio"])
    files = files.select(fl.audio.durations(files) <= LONGEST_SECONDS)
    ours, theirs = fl.audio.decode(_endless(files), rate=RATE), Speech(list(files.column("audio")))
    collate = fl.Collate(pad_value=0)
    _require_same(collate(ours.select(range(32)))["audio"], padded([theirs[n] for n in range(32)]))
    return Case(
        "Short speech files, resampled to 16 kHz and padded", 32, ours, collate, theirs, padded
    )


def clips(quick: bool) -> Case:
    count = 2 if quick else 4
    folder = os.environ.get("FILMS") or corpora.made(
        f"{count}-films", lambda to: _write_films(to, count)
    )
    files = fl.read(folder, "video", columns=["video"])
    paths = list(files.column("video"))
    centre = fl.video.decode(files, frames=FRAMES, ops=[fl.vision.CenterCrop(CROP)])
    _require_same(centre[0]["video"], Clips(paths, lambda low, high: high // 2)[0])
    ops = [fl.vision.RandomCrop(CROP)]
    ours = fl.video.decode(_endless(files), frames=FRAMES, clip="random", ops=ops)
    return Case("Random 16-frame clips, cropped to 224", 4, ours, None, Clips(paths), None)


def _batches_a_second(batches: Iterator[Any], seconds: float) -> float:
    """What a loader made while it stood idle is used up before the clock starts."""

    def run(least: int, seconds: float) -> float:
        began, count = time.perf_counter(), 0
        while count < least or time.perf_counter() - began < seconds:
            next(batches)
            count += 1
        return count / (time.perf_counter() - began)

    run(_LEAD_IN_BATCHES, _LEAD_IN_SECONDS)
    rate = run(1, seconds)
    time.sleep(min(_LEAD_IN_BATCHES / rate, 2))  # until its prefetching has come to rest
    return rate


def _row(name: str, case: Case, repeats: int, seconds: float) -> str:
    def peer(workers: int) -> Iterator[Any]:
        options = {"num_workers": workers, "collate_fn": case.their_collate}
        return iter(DataLoader(case.theirs, case.batch_size, shuffle=True, **options))

    trials = {workers: _batches_a_second(peer(workers), seconds / 2) for workers in WORKERS}
    peers = {workers: peer(workers) for workers in sorted(trials, key=trials.__getitem__)[-2:]}
    options = {"shuffle": True, "collate": case.collate, "framework": "torch"}
    with contextlib.closing(fl.Loader(case.ours, case.batch_size, **options)) as loader:
        loaders = {"ours": iter(loader), **peers}
        _batches_a_second(loaders["ours"], seconds)  # for the tuner
        runs = [
            [_batches_a_second(each, seconds) for each in loaders.values()] for _ in range(repeats)
        ]
    ours, *others = (case.batch_size * statistics.median(each) for each in zip(*runs))
    theirs, workers = max(zip(others, peers))
    jobs.record(name, jobs.Job("rows", ours, "PyTorch", theirs))
    verdict = "met" if ours / theirs >= TARGET else "**missed**"
    return (
        f"| {case.name} | {ours:,.0f} | {theirs:,.0f}, with {workers} workers "
        f"| {ours / theirs:.2f}x | {TARGET:g}x {verdict} |"
    )


def main() -> None:
    cases = {"speech": speech, "clips": clips}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)  # as in PyTorch's workers
    lines = [
        "| Workload | Feedline, rows/s | PyTorch, rows/s | Gain | Target |",
        "| --- " * 5 + "|",
    ]
    print(*lines, sep="\n")
    for name in arguments.cases:
        lines.append(
            _row(name, cases[name](arguments.quick), *((1, 1) if arguments.quick else (5, 2.5)))
        )
        print(lines[-1], flush=True)
    if arguments.cases == list(cases) and not arguments.quick:
        corpora.RESULTS.mkdir(parents=True, exist_ok=True)
        (corpora.RESULTS / "media.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
