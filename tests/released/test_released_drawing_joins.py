"""Joins whose inputs draw from the global generators go on from the states of version 0.2."""

import random

import numpy as np
import pytest
from pipelines import Counter, at_its_start, joined, tokens
from replay import assert_replays, record_legs, recorded

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished")


def rows(first, count=25):
    return [[n] * (1 + n % 4) for n in range(first, first + count)]


def noisy(row):
    return [*row[1:], random.randrange(999)]


def noisy_by_numpy(row):
    return [*row[1:], int(np.random.randint(999))]


def mapped():
    return fl.stream(lambda: Counter(rows(0)), window=6).map(noisy)


def drawing(**options):
    return fl.stream(lambda part: map(noisy, rows(100 * part, 9)), 4, window=5, **options)


def halved():
    return fl.stream(lambda: rows(500, 60)).filter(lambda row: random.random() < 0.5)


def packed(data, strategy="concat"):
    return data.pack(7, strategy=strategy, eos=0).map(tokens)


JOINS = {
    "pack": lambda: packed(mapped()),
    "fit": lambda: packed(drawing(), "fit"),
    "mix": lambda: fl.mix({"a": mapped(), "b": drawing(interleave=2)}, {"a": 2, "b": 1}),
    "mix with a filter": lambda: fl.mix({"a": halved(), "b": mapped()}, epoch_size=40),
    "mix with a dataset": lambda: fl.mix(
        {"a": drawing(), "b": fl.arrays(rows(900)).map(noisy_by_numpy)}, epoch_size=40
    ),
    "mix of packs in lanes": lambda: fl.mix(
        {"a": packed(drawing()), "b": packed(drawing().map(noisy_by_numpy))}, epoch_size=40
    ),
    "packed mix": lambda: packed(fl.mix({"a": mapped(), "b": halved()})).map(noisy),
    "concat": lambda: fl.concat(mapped(), drawing()).select(slice(50)),
    "zip": lambda: fl.zip(mapped(), drawing().select(slice(25))).map(joined),
}


def case(name, shuffle, shard):
    options = {"shuffle": shuffle, "seed": 3, "shard": shard, "with_info": True, "workers": 0}
    return lambda leg: fl.Loader(JOINS[name](), 3, collate=fl.Collate(pad_value=-1), **options)


WAYS = {"in order": (False, (0, 1)), "rank 1 of 2": (True, (1, 2))}
CASES = {f"{name}, {way}": case(name, *WAYS[way]) for name in JOINS for way in WAYS}


def record(name, folder):
    return record_legs(CASES[name], 1, 40, (2, 11, 27))


@pytest.mark.parametrize("name", CASES)
def test_a_drawing_join_replays(name):
    (leg,) = legs = recorded("drawing_joins")[name]
    assert_replays(CASES[name], legs, at_its_start(leg["states"]["2"]))
