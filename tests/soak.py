"""Runs mixed pipelines side by side while their workers are killed at random.

python tests/soak.py [MINUTES] [SEED]

Every batch must equal that of an inline loader, and memory and descriptors must stay level.
"""

import contextlib
import random
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
from files import encoded, json_lines, parquet, write
from media.recordings import film, sound
from pictures import photo
from support import assert_same, through_json

import feedline as fl
from feedline import vision as V

SECONDS_BETWEEN_KILLS = 3
MOST_GROWTH = 1.1


def tokenised(row):
    return list(row["text"].encode())


def pipelines(folder):
    """By name: the data, the batch size, and the loader's other arguments."""
    for n in range(200):
        write(folder / f"photos/{n % 3}/{n}.jpg", encoded(photo().crop((n, 0, 200 + n, 150))))
    for n in range(4):
        texts = ({"text": f"{n} {row} " * (row % 9 + 1)} for row in range(2000))
        write(folder / f"text/{n}.jsonl", json_lines(texts))
    write(folder / "a.parquet", parquet({"id": range(20_000)}, 500))
    recipe = [V.RandomResizedCrop(64), V.RandAugment(), V.Normalize(0.5, 0.2), V.RandomErasing()]
    photos = V.transform(fl.read(folder / "photos"), recipe)
    cached = fl.read(folder / "text").map(tokenised).cache(folder / "cache")
    streamed = fl.read(folder / "text", stream=True, window=64).map(tokenised)
    rows = {"a": cached.pack(256, eos=0), "b": cached.pack(256, strategy="fit")}
    sounds = [{"audio": sound("flac", 0.2 + n % 7 / 10)} for n in range(300)]
    films = [{"video": film(count=20 + n % 3)} for n in range(40)]
    lengths = fl.Budget(4.0, fl.audio.durations(sounds))
    table = fl.read(folder / "a.parquet", window=2000)
    padded = {"collate": fl.Collate(pad_value=0)}
    return {
        "images": (photos, 16, {"batch_map": V.CutMix(num_classes=3)}),
        "packed mix": (fl.mix(rows, {"a": 2, "b": 1}), 8, {"collate": fl.CausalLM()}),
        "stream": (streamed.filter(lambda row: len(row) % 5).pack(128, eos=0), 8, {}),
        "blocks": (table.random_map(lambda row, rng: rng.random(500) + row["id"]), 32, {}),
        "global draws": (fl.source(range(999)).map(lambda n: np.random.rand(3000) + n), 16, {}),
        "audio": (fl.audio.decode(sounds, rate=8000), lengths, padded),
        "video": (fl.video.decode(films, frames=4, clip="random", ops=recipe[:1]), 4, {}),
    }


def footprint():
    """The megabytes and descriptors of this process and its workers. Shared pages count once."""
    megabytes = descriptors = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            megabytes += process.memory_full_info().pss / 1e6
            descriptors += process.num_fds()
    return megabytes, descriptors


def kill_a_worker(rng):
    with contextlib.suppress(psutil.NoSuchProcess):
        children = psutil.Process().children()
        rng.choice([c for c in children if "feedline.execute" in " ".join(c.cmdline())]).kill()


def soak(pairs, minutes, rng):
    began = killed = time.monotonic()
    batches, samples = 0, []
    while (now := time.monotonic()) < began + 60 * minutes:
        name = rng.choice(list(pairs))
        inline, parallel = pairs[name]
        if rng.random() < 0.05:  # What was made ahead is thrown away.
            inline.load_state_dict(through_json(parallel.state_dict()))
            list(parallel.steps(2))
            parallel.load_state_dict(through_json(inline.state_dict()))
        steps = rng.randint(1, 30)
        for expected, batch in zip(inline.steps(steps), parallel.steps(steps), strict=True):
            assert_same(batch, expected)
            if time.monotonic() > killed + SECONDS_BETWEEN_KILLS:
                kill_a_worker(rng)
                killed = time.monotonic()
        batches += steps
        if now > began + minutes * len(samples):
            samples.append(footprint())
            print(f"{now - began:5.0f} s: {batches:,} batches, {samples[-1][0]:.0f} MB", flush=True)
    return batches, samples


def main(minutes=30.0, seed=0.0):
    warnings.filterwarnings("ignore", "Worker process")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pairs = {}
        for name, (data, size, options) in pipelines(Path(folder)).items():
            pairs[name] = [
                stack.enter_context(fl.Loader(data, size, shuffle=True, **options, **how))
                for how in ({"workers": 0}, {"workers": 2, "executor": "process"})
            ]
            assert_same(*(loader.peek() for loader in pairs[name]))
        batches, samples = soak(pairs, minutes, random.Random(seed))
        restarts = {name: parallel.stats().restarts for name, (_, parallel) in pairs.items()}
    print(f"{batches:,} batches were equal. Workers replaced: {restarts}")
    assert all(restarts.values())
    quarter = len(samples) // 4
    for name, values in zip(("MB", "descriptors"), zip(*samples)):
        early, late = map(statistics.median, (values[quarter : 2 * quarter], values[-quarter:]))
        print(f"{name}: {early:.0f} in the second quarter, and {late:.0f} in the last")
        assert late <= MOST_GROWTH * early


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
