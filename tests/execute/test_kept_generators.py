"""A generator that the data keeps never gives two workers the same draws."""

import random

import numpy as np
import pytest
from clocks import script_waits
from support import Function, flat

import feedline as fl

KINDS = {
    "Generator": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).random_sample,
    "bit generator": lambda: (lambda bits: lambda: bits.random_raw() / 2**64)(np.random.PCG64(0)),
    "Random": lambda: random.Random(0).random,
}
MODULE_RNG, UNSEEDED = np.random.default_rng(0), np.random.default_rng()


class Noisy:
    def __init__(self, length=8, first=0, seed=0):
        self.length, self.first, self.rng = length, first, random.Random(seed)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.rng.random() if index >= self.first else -1.0


def refused(data, match="generator", **how):
    """The draws that came before the refusal."""
    seen = []
    loader = fl.Loader(data, 2, **{"workers": 2} | how)
    with loader, pytest.raises(RuntimeError, match=f"{match}.*worker_init"):
        for batch in loader.steps(9000):
            seen += [draw for draw in batch.tolist() if draw >= 0]
    assert len(set(seen)) == len(seen)
    return seen


def distinct(data, **how):
    with fl.Loader(data, 2, **{"workers": 2} | how) as loader:
        draws = flat(loader.steps(40))
        assert len(set(draws)) == 80 and loader.stats().executor == "process"


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_refused_before_the_first_batch(kind):
    draw = KINDS[kind]()
    assert not refused(Function(8, lambda index: draw()), "Function.function -> draw", workers=1)


def from_the_module(index):
    return MODULE_RNG.random()


@pytest.mark.parametrize(
    ("data", "where"),
    [
        (lambda: Noisy(), "Noisy.rng"),
        (lambda: Noisy(5000, first=4000), "Noisy.rng"),
        (lambda: fl.source(factory=Noisy), "Noisy.rng"),
        (lambda: Function(8, from_the_module), "test_kept_generators.MODULE_RNG"),
        (lambda: fl.stream(lambda: range(8)).map(from_the_module), "MODULE_RNG"),
    ],
    ids=["attribute", "late", "factory", "module", "stream"],
)
def test_the_refusal_says_where_it_is(data, where):
    assert not refused(data(), where)


def test_a_worker_init_that_leaves_the_copies_alike_is_no_cure():
    def alike(worker):
        fl.worker_info().dataset.rng.seed(5)

    refused(Noisy(), worker_init=alike, prefetch=4)
    assert not refused(Function(8, from_the_module), worker_init=int)


def test_one_that_each_worker_makes_alike_is_refused():
    class Lazy(Noisy):
        def __getitem__(self, index):
            self.made = getattr(self, "made", None) or random.Random(0)
            return self.made.random()

    class Epochal(Noisy):
        def set_epoch(self, epoch):
            self.rng = random.Random(epoch)

    class Uneven(Noisy):
        def __getitem__(self, index):
            self.made = getattr(self, "made", None) or np.random.default_rng(0)
            return self.made.random(index + 1)[0]

    # With so little prefetch, both workers take single batches of each epoch.
    refused(Lazy(), "Lazy.made", prefetch=4)
    refused(Uneven(), "Uneven.made", prefetch=4)
    refused(Epochal(400, first=100), "Epochal.rng", prefetch=4)


@pytest.mark.parametrize("first", [0, 3000])
def test_the_default_stays_inline(first, monkeypatch):
    script_waits(monkeypatch)
    with fl.Loader(Noisy(10**9, first), 8, prefetch=8) as loader:
        draws = []
        with pytest.warns(UserWarning, match="stays in this process.*Noisy.rng") as warned:
            for batch in loader:
                draws += batch.tolist()
                if warned:
                    break
        draws = [draw for draw in draws + flat(loader.steps(99)) if draw >= 0]
        assert len(set(draws)) == len(draws) > 700 and loader.stats().executor == "inline"


def test_worker_init_may_reseed_it_in_place_or_replace_it():
    def in_place(worker):
        fl.worker_info().dataset.rng.seed(worker)  # Worker 0 gets the state that it had.

    def replace(worker):
        fl.worker_info().dataset.rng = np.random.default_rng(worker)

    distinct(Noisy(), worker_init=in_place)
    distinct(Noisy(), worker_init=replace)


def unseeded(index):
    return UNSEEDED.random()


def test_copies_that_differ_and_the_global_generators_are_left_alone():
    distinct(Function(8, unseeded))
    distinct(fl.source(factory=lambda: Noisy(seed=None)))
    draws = random.random, np.random.rand
    data = Function(8, lambda index: draws[index % 2]())
    with fl.Loader(data, 2, workers=2) as loader:
        assert flat(loader.steps(9)) == flat(fl.Loader(data, 2, workers=0).steps(9))


@pytest.mark.parametrize("workers", ["auto", 2])
def test_one_that_is_reseeded_for_each_sample_or_never_drawn_from_is_pure(workers, monkeypatch):
    script_waits(monkeypatch)

    class Keyed(Noisy):
        def __getitem__(self, index):
            self.rng.seed(index)
            self.anew = np.random.default_rng(index)
            return self.rng.random() + self.anew.random()

    data = Keyed()
    data.idle = np.random.default_rng(0)
    expected = [data[index] for index in range(8)]
    with fl.Loader(data, 2, workers=workers) as loader:
        epochs_on_workers = 0
        while epochs_on_workers < 3:
            assert flat(loader) == expected
            epochs_on_workers += loader.stats().executor == "process"


class Opened(Noisy):
    """Seeds its generator by the worker's number, on first use or in `worker_init`."""

    def __init__(self, kind):
        self.length, self.kind, self.rng = 4, kind, None

    def open(self, worker):
        self.rng = self.kind(worker)

    def __getitem__(self, index):
        if self.rng is None:
            self.open(fl.worker_info().id)
        return self.rng.random()


@pytest.mark.parametrize(
    ("kind", "in_init"),
    [
        (np.random.default_rng, False),
        (np.random.default_rng, True),
        (np.random.RandomState, True),
        (random.Random, True),
    ],
)
def test_a_workers_own_generator_goes_on_after_a_change_of_the_dataset(kind, in_init):
    init = (lambda worker: fl.worker_info().dataset.open(worker)) if in_init else None
    data, draws = Opened(kind), []
    with fl.Loader(data, 2, workers=1, worker_init=init) as loader:
        for data.size in range(4):
            draws += flat(loader)
    assert len(set(draws)) == len(draws) == 16
