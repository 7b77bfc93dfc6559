import collections
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import flat, lists, numbers

import feedline as fl


def shuffled(n, seed=0, epochs=1):
    loader = fl.Loader(numbers(n), n, shuffle=True, seed=seed, workers=0)
    return np.array(list(loader.steps(epochs)))


def test_every_small_size_is_permuted_exactly():
    for n in range(1, 2200):
        assert np.array_equal(np.sort(shuffled(n)[0]), np.arange(n)), n


@pytest.mark.parametrize("power", range(1, 23))
def test_powers_of_two_and_their_neighbours_are_permuted_exactly(power):
    for n in (2**power - 1, 2**power, 2**power + 1):
        assert (np.bincount(shuffled(n, seed=power)[0], minlength=n) == 1).all()


@given(st.integers(1, 50_000), st.integers(0, 2**70), st.integers(1, 3000))
def test_the_order_is_a_permutation_that_batch_size_does_not_change(n, seed, batch_size):
    batch_size = max(batch_size, n // 200)
    order = flat(fl.Loader(numbers(n), batch_size, shuffle=True, seed=seed, workers=0))
    assert order == shuffled(n, seed)[0].tolist()
    assert sorted(order) == list(range(n))


@pytest.mark.parametrize("n", [10**10, 2**62 + 1, 2**63 - 1])
def test_huge_orders_are_in_range_distinct_and_spread(n):
    ids = fl.Loader(range(n), 20_000, shuffle=True, workers=0).peek()
    assert len(set(ids.tolist())) == 20_000
    assert ids.min() >= 0 and ids.max() < n
    assert stats.kstest(ids / n, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("n", [4, 5])
@pytest.mark.parametrize("varied", ["epoch", "seed"])
def test_all_orders_of_a_few_items_are_equally_likely(n, varied):
    draws = 60 * math.factorial(n)
    if varied == "epoch":
        orders = shuffled(n, epochs=draws)
    else:
        orders = [shuffled(n, seed)[0] for seed in range(draws)]
    counts = collections.Counter(map(tuple, orders))
    assert set(counts) == set(itertools.permutations(range(n)))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize("n", [1000, 1025, 4096, 65_537, 1_000_003])
def test_low_bits_have_no_runs_and_do_not_follow_the_position(n):
    order = shuffled(n)[0]
    low, place = order % 8, np.arange(n) % 8
    pairs = [(low[:-lag], low[lag:]) for lag in (1, 2, 32, 256)] + [(low, place)]
    for one, other in pairs:
        table = np.bincount(one * 8 + other, minlength=64)
        assert 1e-4 < stats.chisquare(table).pvalue < 1 - 1e-6
    assert abs(stats.spearmanr(order, np.arange(n)).statistic) < 4 / math.sqrt(n)


def test_just_above_the_table_size_places_and_gaps_are_uniform():
    orders = shuffled(1025, epochs=10_000)
    assert stats.chisquare(np.bincount(orders[:, 0], minlength=1025)).pvalue > 1e-3
    for apart in (1, 32):
        gaps = (orders[:, apart] - orders[:, 0]) % 1025
        assert stats.chisquare(np.bincount(gaps, minlength=1025)[1:]).pvalue > 1e-3


def test_neighbouring_seeds_share_no_orders():
    orders = [tuple(order) for seed in range(6) for order in shuffled(50, seed, epochs=6)]
    assert len(set(orders)) == 36


def test_weighted_draws_follow_the_weights_and_never_a_zero():
    weights = np.array([0, 1, 0, 3, 6, 0])
    loader = fl.Loader(numbers(6), 999, order=fl.Weighted(weights, epoch_size=50_000))
    first, second = flat(loader), flat(loader)
    counts = np.bincount(first, minlength=6)
    assert counts.sum() == 50_000 and not counts[weights == 0].any()
    assert stats.chisquare(counts[weights > 0], [5000, 15_000, 30_000]).pvalue > 1e-3
    assert first != second


def test_weighted_takes_more_than_2_to_the_24_weights():
    weights = np.zeros(2**24 + 10, np.float32)
    weights[[3, -1]] = 1e38
    loader = fl.Loader(range(len(weights)), 100, order=fl.Weighted(weights))
    assert set(loader.peek().tolist()) == {3, 2**24 + 9}
    assert len(loader) == math.ceil(len(weights) / 100)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2, 1], r"weights\[1\] is -2"),
        ([1, 1, float("nan")], r"weights\[2\] is nan"),
        ([0, 0, 0], "all weights are 0"),
        ([[1, 1, 1]], "one number for each row"),
        ([1, 1], "2 weights for 3 rows"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        fl.Loader(numbers(3), 1, order=fl.Weighted(weights))


def test_an_order_function_may_change_length_each_epoch():
    loader = fl.Loader(numbers(10), 2, order=lambda epoch, n, rng: range(n - 1, 6 - epoch, -1))
    assert len(loader) == 2
    assert lists(loader) == [[9, 8], [7]]
    assert lists(loader) == [[9, 8], [7, 6]]
    assert len(loader) == 3


@pytest.mark.parametrize("draw", [lambda rng: rng, lambda rng: np.random])
def test_an_order_functions_randomness_is_keyed_by_seed_and_epoch(draw):
    def two_epochs(seed):
        loader = fl.Loader(numbers(20), 20, seed=seed, order=lambda e, n, r: draw(r).permutation(n))
        return lists(loader.steps(2))

    assert two_epochs(1) == two_epochs(1) != two_epochs(2)
    assert two_epochs(1)[0] != two_epochs(1)[1]


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        ([0, 5], IndexError, "id 5 for epoch 1"),
        ([-1], IndexError, "id -1"),
        ([0.5], ValueError, "dtype float64"),
        ([], ValueError, "non-empty"),
    ],
)
def test_a_bad_order_fails_at_its_own_epoch(ids, error, message):
    loader = fl.Loader(
        numbers(5), 2, order=lambda epoch, n, rng: ids if epoch else range(n), executor="thread"
    )
    assert flat(loader) == [0, 1, 2, 3, 4]
    assert loader.state_dict()["epoch"] == 1
    with pytest.raises(error, match=message):
        next(iter(loader))
