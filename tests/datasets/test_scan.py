"""`workers=` on the operations that read every row."""

import os
import random
import warnings

import numpy as np
import pytest
from support import Function, assert_same, numbers

import feedline as fl
from feedline.datasets import scan


def documents():
    return fl.source(Function(1500, lambda n: [n] * (1 + n % 4)))


def noisy():
    return documents().map(lambda row: [*row, random.randrange(99)])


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
