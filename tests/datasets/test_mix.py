"""Mixing, of indexable data and of streams."""

import collections
import itertools
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Function, assert_same, flat, lists, on_each_executor, through_json

import feedline as fl

BASE = 10**6


def source(number, length, as_stream=False):
    values = np.arange(length) + number * BASE
    return fl.stream(lambda: values, window=4) if as_stream else fl.arrays(values)


def mixed(weights, lengths, size=None, as_stream=False):
    sources = {f"s{n}": source(n, length, as_stream) for n, length in enumerate(lengths)}
    return fl.mix(sources, dict(zip(sources, weights)), size)


both_kinds = pytest.mark.parametrize("as_stream", [False, True], ids=["indexable", "stream"])


@both_kinds
@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 40)), min_size=1, max_size=6),
    st.integers(1, 200),
    st.booleans(),
)
def test_quotas_are_exact_and_even_and_each_source_cycles_on(as_stream, parts, size, shuffle):
    weights, lengths = zip(*parts)
    loader = fl.Loader(mixed(weights, lengths, size, as_stream), 16, shuffle=shuffle, workers=0)
    epochs = np.array([flat(loader) for _ in range(3)])
    for number, (weight, length) in enumerate(parts):
        share, is_its = weight / sum(weights), epochs // BASE == number
        assert (np.abs(is_its.sum(axis=1) - share * size) < 1 + 1e-9).all()
        assert np.abs(is_its.cumsum(axis=1) - share * np.arange(1, size + 1)).max() <= 4
        rows = (epochs[is_its] % BASE).tolist()
        for start in range(0, len(rows), length):
            cycle = rows[start : start + length]
            assert len(set(cycle)) == len(cycle) and (shuffle or cycle == list(range(len(cycle))))


@both_kinds
def test_whole_shares_are_met_in_every_epoch_and_cycles_are_reshuffled(as_stream):
    loader = fl.Loader(mixed([0.7, 0.2, 0.1], [35, 20, 500], 100, as_stream), 10, shuffle=True)
    epochs = np.array([flat(loader) for _ in range(20)])
    assert all(np.bincount(epoch // BASE).tolist() == [70, 20, 10] for epoch in epochs)
    assert len({tuple(epoch[epoch // BASE == 1]) for epoch in epochs}) == 20


def test_a_weight_below_one_row_an_epoch_is_honoured():
    loader = fl.Loader(mixed([1, 1e-4], [10, 1000], 100), 100)
    rare = [value for value in flat(loader.steps(1000)) if value >= BASE]
    assert 9 <= len(rare) <= 11 and rare == list(range(BASE, BASE + len(rare)))


@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (7, 1), (1, 1, 1), (5, 2, 1), (1, 1, 1, 1)])
@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 64])
def test_every_rank_sees_the_mixture(weights, ranks):
    data = mixed(weights, [100] * len(weights), ranks * 1024)
    for rank in range(0, ranks, max(1, ranks // 8)):
        batch = fl.Loader(data, 1024, shuffle=True, shard=(rank, ranks)).peek()
        assert (
            np.abs(np.bincount(batch // BASE) / 1024 - np.array(weights) / sum(weights)).max()
            < 0.03
        )


def test_random_access_takes_no_memory_at_any_size():
    tracemalloc.start()
    data = fl.mix({"a": range(10**11), "b": range(-7, 0)}, {"a": 1, "b": 1e-9})
    loader = fl.Loader(data, 4, shuffle=True)
    loader.set_epoch(10**6)
    assert len(data) == 10**11 + 7 and data[-1] < 10**11 and len(set(loader.peek())) == 4
    assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
    tracemalloc.stop()


@both_kinds
@on_each_executor
def test_resume_on_other_ranks_with_the_same_draws(as_stream, how):
    def make(size, **options):
        noisy = (
            source(0, 9, as_stream).filter(lambda x: x % 3).random_map(lambda x, r: x + r.random())
        )
        data = fl.mix({"a": noisy, "b": source(1, 50).map(float)}, {"a": 2, "b": 1}, 36)
        return fl.Loader(
            data.random_map(lambda x, r: x + r.random()), size, shuffle=True, **options
        )

    whole = make(4, workers=0)
    states, steps = zip(*((whole.state_dict(), sorted(next(whole.steps(1)))) for _ in range(24)))
    with make(2, shard=(0, 2), **how) as even, make(2, shard=(1, 2), workers=0) as odd:
        for start, state in enumerate(states):
            for rank in even, odd:
                rank.load_state_dict(through_json(state))
            pairs = zip(lists(even.steps(3)), lists(odd.steps(3)), steps[start:])
            assert all(sorted(a + b) == step for a, b, step in pairs)


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: d.map(dict), lambda d: fl.stream(lambda: d)]
)
def test_source_field_names_each_rows_source(wrap):
    sources = {name: wrap(fl.arrays(x=np.full(5, n))) for n, name in enumerate(["web", "code"])}
    batch = fl.Loader(fl.mix(sources, epoch_size=10, source_field="from"), 10).peek()
    assert batch["from"] == [["web", "code"][n] for n in batch["x"]] and batch["x"].sum() == 5


def test_the_order_of_writing_and_the_unit_of_weights_do_not_matter():
    a, b = source(0, 5), source(1, 5)
    one = fl.Loader(fl.mix({"a": a, "b": b}, {"a": 0.3, "b": 0.1}), 4, shuffle=True)
    other = fl.Loader(
        fl.mix({"b": b, "a": a, "c": []}, {"c": 0, "b": 1, "a": np.int64(3)}), 4, shuffle=True
    )
    other.load_state_dict(one.state_dict())
    assert_same(list(one), list(other))
    with pytest.raises(ValueError, match="structure"):
        fl.Loader(fl.mix({"a": a, "b": b}), 4, shuffle=True).load_state_dict(one.state_dict())


def test_mixes_nest():
    inner = mixed([1, 1], [6, 6])
    loader = fl.Loader(fl.mix({"in": inner, "out": source(2, 12)}), 24, shuffle=True)
    assert sorted(flat(loader)) == [
        n * BASE + i for n in range(3) for i in range(12 if n == 2 else 6)
    ]


def test_streams_without_a_size_end_when_all_have_been_through():
    loader = fl.Loader(mixed([1, 1], [3, 10], None, True), 4)
    for _ in range(2):
        values = flat(loader)
        assert [v - BASE for v in values if v >= BASE] == list(range(10)) and 19 <= len(
            values
        ) <= 22
    endless = fl.mix({"a": fl.stream(itertools.count), "b": [-1]})
    assert sum(value < 0 for value in itertools.islice(endless, 1000)) == 500


def test_streams_without_a_size_repeat_only_the_first_rows_of_those_that_ran_out():
    values = np.array(list(mixed([3, 1], [30, 10], None, True)))
    rows = [(values[values // BASE == n] % BASE).tolist() for n in range(2)]
    extra = sorted([len(rows[0]) - 30, len(rows[1]) - 10])
    assert extra[0] == 0 <= extra[1] <= 4
    assert all(each == [i % n for i in range(len(each))] for each, n in zip(rows, [30, 10]))
    assert sorted(mixed([30, 10], [30, 10])) == sorted(set(values))


def test_resuming_a_mix_of_streams_runs_no_map_on_what_lies_behind():
    calls = []
    counted = fl.stream(itertools.count).map(lambda x: calls.append(x) or x)
    loader, resumed = (
        fl.Loader(fl.mix({"a": counted, "b": [-1]}), 10, workers=0, prefetch=0) for _ in "12"
    )
    list(loader.steps(200))
    expected = loader.peek().tolist()
    calls.clear()
    resumed.load_state_dict(loader.state_dict())
    assert resumed.peek().tolist() == expected and min(calls) > 950


def test_streams_that_draw_from_the_global_generators_resume_too():
    noisy = fl.stream(lambda: range(50)).map(lambda x: x + random.random())
    loader, resumed = (fl.Loader(fl.mix({"a": noisy, "b": noisy}, epoch_size=90), 7) for _ in "12")
    list(loader.steps(17))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert lists(resumed.steps(20)) == lists(loader.steps(20))


def test_ranks_read_their_own_parts_of_every_source():
    sources = {n: fl.stream(lambda p, n=n: [(n, p, i) for i in range(9)], parts=4) for n in "ab"}
    data, counts = fl.mix(sources, {"a": 3, "b": 1}, 40), collections.Counter()
    for rank in range(2):
        loader = fl.Loader(data, 20, shard=(rank, 2))
        ((names, parts, _),) = loader
        counts.update(names)
        assert set(parts % 2) == {rank}
    assert counts == {"a": 30, "b": 10}
    with pytest.raises(ValueError, match="list of every rank"):
        fl.Loader(data, 40).load_state_dict(loader.state_dict())


def test_a_state_knows_the_windows_within_and_ranks_draw_apart():
    def make(window, rank=0):
        noise = fl.stream(lambda part: range(9), 2, window=window).map(lambda x: random.random())
        return fl.Loader(fl.mix({"a": noise}, epoch_size=8), 2, shuffle=True, shard=(rank, 2))

    with pytest.raises(ValueError, match="by 4.*by 5"):
        make(5).load_state_dict(make(4).state_dict())
    assert not set(flat(make(4))) & set(flat(make(4, 1)))


def test_an_error_names_the_source():
    data = fl.mix({"good": [1], "bad": Function(3, lambda i: i)}).map(lambda x: 1 / x)
    with pytest.raises(ZeroDivisionError, match="from 'bad', sample 0"):
        list(fl.Loader(data, 4))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fl.mix([[1], [2]]), TypeError, "by name"),
        (lambda: fl.mix({"a": [1], "b": []}), ValueError, "'b' is empty"),
        (
            lambda: list(fl.mix({"a": [1], "b": fl.stream(list)}, None, 4)),
            ValueError,
            "'b' gave no",
        ),
        (lambda: list(fl.mix({"a": fl.stream(list)})), ValueError, "'a' gave no"),
        (lambda: fl.mix({"a": [1]}, {"a": -1}), ValueError, "weight of 'a' is -1"),
        (lambda: fl.mix({"a": [1]}, {"a": np.nan}), ValueError, "weight of 'a' is nan"),
        (lambda: fl.mix({"a": [1], "b": [1]}, {"a": 1}), ValueError, "'b' has no weight"),
        (lambda: fl.mix({"a": [1]}, {"a": 1, "c": 1}), ValueError, "weight for 'c'"),
        (lambda: fl.mix({"a": [1]}, {"a": 0}), ValueError, "all weights are 0"),
        (lambda: fl.mix({"a": [[1]]}).pack(4), ValueError, "pack cannot follow mix"),
        (lambda: fl.mix({"a": [1, 2]}).random_split([1, 1]), ValueError, "would overlap"),
        (lambda: fl.mix({"a": [1]}).cache(), ValueError, "cache cannot follow mix"),
        (
            lambda: fl.mix({"a": [{"x": 1}]}, source_field="x")[0],
            ValueError,
            "cannot add the field",
        ),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()
