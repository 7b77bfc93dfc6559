"""`workers=` on the operations that read every row."""

import os
import random
import warnings

import numpy as np
import PIL.Image
import pytest
import torch
from support import Function, assert_same, flat, numbers

import feedline as fl
from feedline.datasets import scan


def documents():
    return fl.source(Function(1500, lambda n: [n] * (1 + n % 4)))


def noisy():
    return documents().map(lambda row: [*row, random.Random(row[0]).randrange(99)])


SCANS = {
    "filter": lambda **how: documents().filter(lambda row: random.random() < 0.5, **how),
    "flat_map": lambda **how: documents().flat_map(iter, **how),
    "pack": lambda **how: documents().pack(9, strategy="fit", **how),
    "cache": lambda **how: noisy().cache(**how),
    "cache of a stream": lambda **how: documents().stream().map(sum).cache(**how),
}


@pytest.mark.parametrize("workers", [2, "auto"])
@pytest.mark.parametrize("name", SCANS)
def test_workers_give_what_a_serial_scan_does(name, workers):
    assert_same(list(SCANS[name](workers=workers)), list(SCANS[name]()))


def test_a_cache_file_is_the_same_whoever_made_it(tmp_path):
    noisy().cache(tmp_path / "serial")
    noisy().cache(tmp_path / "parallel", workers=2)
    assert (tmp_path / "serial").read_bytes() == (tmp_path / "parallel").read_bytes()


def test_the_work_is_done_in_other_processes_only_if_asked():
    here, seen = os.getpid(), []
    assert len(numbers(900).filter(lambda _: os.getpid() == here, workers=2)) == 0
    assert here not in list(
        fl.stream(lambda: range(900)).map(lambda _: os.getpid()).cache(workers=2)
    )
    numbers(900).filter(lambda n: seen.append(int(n)))
    assert seen == list(range(900))


def test_an_error_in_a_worker_names_the_sample():
    with pytest.raises(ZeroDivisionError, match="filter.*sample 700"):
        numbers(900).filter(lambda n: 1 // (int(n) - 700), workers=2)


def test_a_bad_number_of_workers_is_refused():
    with pytest.raises(ValueError, match="workers.*-1"):
        numbers(9).filter(bool, workers=-1)


def test_a_long_serial_scan_says_so_once(monkeypatch):
    monkeypatch.setattr(scan, "_LONG_SECONDS", 0)
    monkeypatch.setattr(scan, "_has_advised", False)
    monkeypatch.setattr(scan, "usable_cpus", lambda: 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fl.arrays(np.ones((900, 2), int)).pack(4)  # This runs no code of the user's.
        assert not caught
        documents().filter(bool).cache()
    assert ["workers='auto'" in str(each.message) for each in caught] == [True]


class Hooked:
    """Like MONAI's transforms, it draws from its class's generator until it is seeded."""

    shared = np.random.RandomState(0)

    def set_random_state(self, seed=None):
        self.shared = np.random.RandomState(seed)

    def __call__(self):
        return self.shared.randint(1, 9)


def drawing(way):
    """A function that gives a number from 1 to 8."""
    kept, torchs, hooked = np.random.default_rng(0), torch.Generator(), Hooked()
    wrapped = numbers(1).random_map(lambda _, rng: int(rng.integers(1, 9)))
    return {
        "random": lambda: random.randrange(1, 9),
        "numpy": lambda: np.random.randint(1, 9),
        "torch": lambda: int(torch.randint(1, 9, ())),
        "kept": lambda: int(kept.integers(1, 9)),
        "kept by torch": lambda: int(torch.randint(1, 9, (), generator=torchs)),
        "hooked": hooked,
        "wrapped": lambda: wrapped[0],
    }[way]


def cropped(draw, first=0):
    """From row `first` on, the lengths are random."""
    return fl.source(Function(600, lambda n: {"id": n, "tokens": [n] * (n < first or draw())}))


OWN_DRAWS = ["random", "numpy", "torch", "kept", "kept by torch", "hooked"]
FREEZING = {
    "cache": lambda data: data.cache(),
    "stream's cache": lambda data: data.stream().cache(),
    "iterable's cache": lambda data: fl.stream(lambda: (data[n] for n in range(600))).cache(),
    "filter": lambda data: data.filter(lambda row: len(row["tokens"]) < 5),
    "flat_map": lambda data: data.flat_map(lambda row: row["tokens"]),
    "pack": lambda data: data.pack(9),
    "column": lambda data: data.column("tokens"),
    "Budget": lambda data: list(fl.Loader(data, fl.Budget(64, "tokens"), workers=0)),
}


@pytest.mark.parametrize("scan", FREEZING)
@pytest.mark.parametrize("way", [*OWN_DRAWS, "wrapped"])
def test_a_scan_that_would_freeze_a_draw_is_refused(way, scan):
    with pytest.raises(ValueError, match="random draws|cannot follow random_map"):
        FREEZING[scan](cropped(drawing(way), first=550))


@pytest.mark.parametrize("way", ["numpy", "kept", "wrapped"])
@pytest.mark.parametrize("as_stream", [False, True])
def test_so_it_is_in_workers(way, as_stream):
    data = cropped(drawing(way), first=550)
    with pytest.raises((ValueError, RuntimeError), match="random( draws| generator|_map:)"):
        (data.stream() if as_stream else data).cache(workers=1)


def test_so_is_a_cache_of_images_with_random_pixels():
    images = numbers(9).map(lambda _: PIL.Image.new("L", (2, 2), random.randrange(256)))
    with pytest.raises(ValueError, match="random draws.*default_rng"):
        images.cache()


@pytest.mark.parametrize("way", OWN_DRAWS)
def test_a_scan_whose_result_does_not_depend_on_the_draws_leaves_them_fresh(way):
    data = cropped(drawing(way))
    assert data.column("id").tolist() == list(range(600))
    even = data.filter(lambda row: row["id"] % 2 == 0).map(lambda row: len(row["tokens"]))
    loader = fl.Loader(even, 50, workers=0)
    assert len(even) == 300 and flat(loader) != flat(loader)


def test_code_that_seeds_what_it_draws_from_may_be_cached():
    def seeded(n):
        np.random.seed(n)
        return np.random.randint(10**6)

    data, expected = fl.source(Function(600, seeded)), list(map(seeded, range(600)))
    assert list(data.cache()) == list(data.stream().cache()) == expected


def test_so_may_a_stream_whose_draws_do_not_reach_its_records():
    loader = torch.utils.data.DataLoader(range(600), None)  # It draws a seed for each pass.
    assert list(fl.stream(lambda: loader).cache()) == list(range(600))


def test_a_filter_may_follow_wrapped_draws_that_it_ignores_but_not_a_wrapped_mix():
    wrapped = cropped(drawing("wrapped"))
    assert len(wrapped.filter(lambda row: row["id"] % 2)) == 300
    mixed = fl.mix({"a": numbers(9), "b": numbers(9)})
    with pytest.raises(ValueError, match="filter cannot follow mix"):
        fl.source(Function(9, mixed.__getitem__)).filter(lambda _: True)
