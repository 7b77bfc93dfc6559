"""Streams give the batches that version 0.2 gave, and go on from the states that it saved."""

import itertools
import random

import numpy as np
import pytest
from pipelines import Builder, Counter, at_its_start, is_as_released
from replay import assert_replays, record_legs, recorded

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished", "ignore:A Budget joins")


DRAWING = set()


def at_random(seed):
    def make(leg):
        rng = random.Random(seed)
        builder, world_size = Builder(rng, release=2), rng.choice([1, 1, 2, 3])
        data = builder.stream(rng.randint(0, 4), rng.choice([None, None, rng.randint(15, 70)]))
        DRAWING.update([f"random {seed}"] * builder.draws_globals)
        return fl.Loader(
            data,
            rng.randint(1, 5),
            shuffle=rng.random() < 0.6,
            seed=rng.randrange(9),
            last=rng.choice(["keep", "fill", "wrap"]),
            shard=(rng.randrange(world_size), world_size),
            collate=fl.Collate(pad_value=-1, dtype=np.int64),
            with_info=True,
            workers=0,
        )

    return make


def documents(first, count=30):
    return [{"t": [n] * (1 + n * 7 % 5)} for n in range(first, first + count)]


def in_parts(first, wrap=iter, **options):
    return fl.stream(lambda part: wrap(documents(first + 100 * part, 15)), 4, window=6, **options)


def labelled(row):
    return {**row, "u": [-n for n in row["t"]]}


def noisy(row, rng):
    return {"t": [*row["t"][1:], int(rng.integers(999))]}


def packed(data, strategy="concat"):
    return data.pack(7, "t", strategy, eos=0).map(lambda row: {"t": row["tokens"]})


def mixed(weights, wrap=lambda data: data, epoch_size=50, **options):
    sources = {
        "a": wrap(in_parts(1000, interleave=2)),
        "b": wrap(fl.stream(lambda: Counter(documents(2000)), window=4)),
        "c": wrap(fl.source(documents(3000, 11)).stream()),
        "d": fl.arrays(t=[row["t"] for row in documents(4000, 9)]),
    }
    return fl.mix({name: sources[name] for name in weights}, weights, epoch_size, **options)


def own_parts(weights):
    sources = {name: packed(in_parts(1000 * ord(name))) for name in weights}
    return fl.mix(sources, weights, 26)


def changing(leg):
    return [{"a": 3, "b": 1, "d": 1}, {"b": 1, "c": 2, "d": 0}, {"a": 1, "b": 1, "c": 1}][leg]


def budget(leg):
    return fl.Budget(20 - 5 * leg, "t", window=25)


STEADY = {
    "endless": lambda: (fl.stream(itertools.count, epoch_size=20, window=8), 3),
    "own state": lambda: (in_parts(0, Counter, interleave=3).random_map(noisy), 4),
    "own parts": lambda: (in_parts(0, epoch_size=22).random_map(noisy), 3),
    "own parts, interleaved": lambda: (in_parts(0, Counter, epoch_size=22, interleave=2), 3),
    "dataset": lambda: (fl.source(documents(0)).random_map(noisy).stream().filter(bool), 4),
    "carry": lambda: (in_parts(0).map(labelled).pack(6, "t", carry={"u": 0}), 2),
    "split documents": lambda: (in_parts(0).pack(3, "t", "fit", too_long="split"), 3),
    "cut documents": lambda: (in_parts(0).pack(3, "t", "fit", too_long="truncate"), 3),
    "mix with its source": lambda: (mixed({"a": 2, "c": 1}, source_field="from"), 4),
    "mix of one pass": lambda: (mixed({"a": 1, "b": 1}, epoch_size=None), 6),
    "ready batches": lambda: (in_parts(0).map(lambda row: np.array(row["t"])), None),
    "budget": lambda: (in_parts(0).random_map(noisy), budget(0)),
    "budget on own parts": lambda: (in_parts(0, epoch_size=8), budget(0)),
    "mix under a budget": lambda: (mixed(changing(0)), budget(0)),
    "padded budget": lambda: (in_parts(0), fl.Budget(16, "t", 5, count_padding=True, window=9)),
}
CHANGING = {
    "changed mix": lambda leg: (mixed(changing(leg)).random_map(noisy), 4),
    "changed mix of packs": lambda leg: (mixed(changing(leg), packed), 3),
    "changed mix on own parts": lambda leg: (own_parts(changing(leg)), 3),
    "changed batch size": lambda leg: (in_parts(0).random_map(noisy), 3 + leg),
    "lowered budget": lambda leg: (in_parts(0), budget(leg)),
}


def by_hand(name, shuffle, shard):
    def make(leg):
        data, size = CHANGING[name](leg) if name in CHANGING else STEADY[name]()
        collate = fl.Collate(pad_value=-1) if size else None
        options = {"shuffle": shuffle, "seed": 3, "shard": shard, "collate": collate}
        return fl.Loader(data, size, **options, with_info=True, workers=0)

    return make


WAYS = {"in order": (False, (0, 1)), "shuffled": (True, (0, 1)), "rank 1 of 2": (True, (1, 2))}
CASES = {f"random {seed}": at_random(seed) for seed in range(100)} | {
    f"{name}, {way}": by_hand(name, *WAYS[way]) for name in STEADY | CHANGING for way in WAYS
}


def record(name, folder):
    legs = 3 if name.split(",")[0] in CHANGING else 1
    return record_legs(CASES[name], legs, 28, (15, 2, 7))


@pytest.mark.parametrize("name", CASES)
def test_a_stream_replays(name):
    case = recorded("streams")[name]
    state, *_ = case[0]["states"].values()
    assert_replays(CASES[name], case, at_its_start(state))
    if is_as_released(CASES[name](0), name in DRAWING):
        assert_replays(CASES[name], case)
