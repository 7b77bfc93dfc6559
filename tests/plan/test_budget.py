"""A `Budget` on seconds, mixes, orders and streams, and lowered on resume."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, numbers, on_each_executor, through_json

import feedline as fl

LASTS = st.sampled_from(["keep", "fill", "wrap"])


def length_of(ids):
    return np.asarray(ids) * 7 % 23


def drawn(row, rng):
    return [int(row), int(rng.integers(999))]


def case(kind):
    """The data, its lengths and its order. A row is its id, and a draw that tells its position."""
    a, b, c = np.arange(40), np.arange(100, 113), np.arange(200, 230)
    if kind == "mix":
        inner = fl.mix({"b": b, "c": c}, {"b": 1, "c": 2})
        data = fl.mix({"a": a, "inner": inner}, {"a": 3, "inner": 2}, epoch_size=90)
        lengths = {"a": length_of(a), "inner": {"b": length_of(b), "c": length_of(c) * 1.0}}
        return data.random_map(drawn), lengths, {"shuffle": True}
    order = {
        "plain": {"shuffle": True},
        "weighted": {"order": fl.Weighted(a % 3, 70)},
        "function": {"order": lambda epoch, n, rng: rng.integers(n, size=50 + 9 * epoch)},
    }[kind]
    return numbers(40).random_map(drawn), length_of(a), order


def loader(kind, limit, window=25, **options):
    data, lengths, order = case(kind)
    budget = fl.Budget(limit, lengths, window=window)
    return fl.Loader(data, budget, with_info=True, workers=0, **order, **options)


def real_rows(steps):
    return [tuple(row) for batch, info in steps for row in batch[info.valid].tolist()]


def size_of(batch):
    return len(batch) * length_of(batch[:, 0]).max()


@settings(max_examples=40)
@given(st.lists(st.floats(0, 30), min_size=1), st.floats(30, 99) | st.integers(30, 99))
def test_seconds(seconds, limit):
    batches = list(fl.Loader(numbers(len(seconds)), fl.Budget(limit, seconds), shuffle=True))
    assert sorted(itertools.chain(*batches)) == list(range(len(seconds)))
    assert all(len(ids) * max(seconds[n] for n in ids) <= limit for ids in batches)


def test_a_field_of_floats_is_the_length_and_rows_under_a_second_fill_a_batch():
    data = fl.arrays(seconds=np.full(50, 0.25, np.float32))
    for each in data, data.map(dict):
        sizes = [len(batch["seconds"]) for batch in fl.Loader(each, fl.Budget(5, "seconds"))]
        assert sizes == [20, 20, 10]


@settings(max_examples=40)
@given(
    st.sampled_from(["mix", "weighted", "function"]),
    st.integers(22, 150),
    st.integers(1, 100),
    st.integers(1, 4),
)
def test_an_epoch_has_the_rows_and_draws_of_plain_batches(kind, limit, window, ranks):
    data, _, order = case(kind)
    plain = fl.Loader(data, 9, with_info=True, workers=0, **order)
    alone = loader(kind, limit, window)
    shared = [loader(kind, limit, window, shard=(rank, ranks)) for rank in range(ranks)]
    for _ in range(2):
        length, steps = len(alone), list(alone)
        assert sorted(real_rows(steps)) == sorted(real_rows(plain)) and len(steps) == length
        assert all(size_of(batch) <= limit for batch, _ in steps)
        done = [info.epoch_detail for _, info in steps]
        assert done == sorted(set(done)) and done[-1] == alone.epoch
        for rank, each in enumerate(shared):
            own = list(each)
            assert len(own) == -(-length // ranks)
            assert real_rows(own) == real_rows(steps[rank::ranks])


@settings(max_examples=40)
@given(st.sampled_from(["mix", "weighted", "function"]), LASTS, st.integers(0, 30))
def test_resume(kind, last, stop):
    first, second = (loader(kind, 70, last=last, shard=(1, 2)) for _ in "12")
    list(first.steps(stop))
    second.load_state_dict(state := through_json(first.state_dict()))
    assert second.state_dict() == state
    assert_same(list(second.steps(20)), list(first.steps(20)))


@on_each_executor
def test_a_field_is_measured_through_the_maps_after_a_mix(how):
    def tokenise(row):
        return {"tokens": np.ones(row["n"] * (2 if row["from"] == "a" else 1), np.int8)}

    sources = {name: fl.arrays(n=np.arange(1, 30)) for name in "ab"}
    data = fl.mix(sources, source_field="from").map(tokenise)
    padding = fl.Collate(pad_value=0)
    with fl.Loader(data, fl.Budget(120, "tokens"), shuffle=True, collate=padding, **how) as each:
        batches = [batch["tokens"] for batch in each]
    assert max(batch.size for batch in batches) <= 120
    assert sum(batch.sum() for batch in batches) == 3 * sum(range(30))


def test_a_huge_epoch_of_a_mix_starts_at_once_with_little_padding():
    lengths = np.random.default_rng(0).integers(20, 500, 5000)
    data = fl.mix({"a": lengths, "b": lengths}, epoch_size=10**12)
    budget = fl.Budget(4096, {"a": lengths, "b": lengths})
    first, second = (fl.Loader(data, budget, shuffle=True) for _ in "12")
    batches = list(first.steps(2000))
    assert sum(map(np.sum, batches)) / sum(len(each) * each.max() for each in batches) > 0.97
    second.load_state_dict(first.state_dict())
    assert_same(second.peek(), first.peek())


@pytest.mark.parametrize("lengths", ["t", np.arange(1, 30)], ids=["field", "array"])
@pytest.mark.parametrize(
    "options",
    [
        {"pad_multiple": 8},
        {"fields": {"t": fl.Field(pad_to=[4, 16, 32])}},
        {"pad_to": 8, "truncate": True},
    ],
)
def test_the_collations_padding_can_count(lengths, options):
    data = fl.arrays(t=[[1] * n for n in range(1, 30)])
    budget = fl.Budget(64, lengths, count_padding=True)
    shapes = [
        b["t"].shape for b in fl.Loader(data, budget, collate=fl.Collate(pad_value=0, **options))
    ]
    assert max(rows * width for rows, width in shapes) == 64
    assert sum(rows for rows, _ in shapes) == 29


MIX = fl.mix({"a": [[1]], "b": [[1, 2, 3]]})


@pytest.mark.parametrize(
    ("data", "budget", "options", "message"),
    [
        (MIX, (2, 0), {}, "sample 0 of 'b' has length 3"),
        (MIX, (9, {"a": [1]}), {}, "'b' has no lengths"),
        (MIX, (9, {"a": [1], "b": [1, 1]}), {}, "2 lengths for 1 rows of 'b'"),
        (fl.concat(MIX, MIX), (9, 0), {}, "mix them last"),
        ([1], (9, {"a": [1]}), {}, "for a mix"),
        ([1], (9, [np.nan]), {}, "from 0 up"),
        ([1], (np.inf, [1]), {}, "finite"),
        ([{"s": np.nan}], (9, "s"), {}, "sample 0 has length nan"),
        ([1], (9, [0.5]), {"collate": fl.Collate(pad_multiple=2)}, "whole numbers"),
        ([1], (9, [1]), {"collate": sum}, "collate function"),
    ],
)
def test_refusals(data, budget, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.Loader(data, fl.Budget(*budget, count_padding=bool(options)), **options)
