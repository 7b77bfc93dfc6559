"""Work grows in line with the data. It is counted in calls, as times would vary."""

import functools
import sys

import pytest
from support import flat, numbers

import feedline as fl


def calls(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_a_sparse_filter_of_a_stream_costs_no_more_than_a_dense_one():
    def keep(every):
        data = fl.stream(lambda: range(32_000)).filter(lambda x: x % every == 0)
        return calls(lambda: list(fl.Loader(data, 64, workers=0)))

    assert keep(1000) < 1.2 * keep(10)


def test_ten_times_the_sources_of_a_mix_cost_ten_times_as_much():
    def mix(count):
        sources = {str(n): numbers(5) for n in range(count)}
        return calls(lambda: fl.Loader(fl.mix(sources), 8, workers=0).peek())

    assert mix(500) < 12 * mix(50)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_sample_that_makes_many_rows_is_not_expanded_for_each_batch(shuffle):
    expanded = []
    data = numbers(3).flat_map(lambda n: expanded.append(n) or range(n * 2000, n * 2000 + 2000))
    assert sorted(flat(fl.Loader(data, 8, shuffle=shuffle, workers=0))) == list(range(6000))
    assert len(expanded) == 6


@pytest.mark.parametrize("how", [{"workers": 0}, {"executor": "process", "workers": 1}])
@pytest.mark.parametrize("one", [fl.arrays, lambda rows: fl.stream(lambda: rows)])
def test_hundreds_of_nested_concats_work(one, how):
    data = functools.reduce(fl.concat, (one([n]) for n in range(600))).map(int)
    with fl.Loader(data, 100, **how) as loader:
        assert flat(loader.steps(2)) == list(range(200))
        loader.load_state_dict(loader.state_dict())
        assert flat(loader) == list(range(200, 600))
