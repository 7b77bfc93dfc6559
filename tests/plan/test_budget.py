"""A `Budget` on seconds, mixes, orders and streams, and lowered on resume."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, flat, numbers, on_each_executor, through_json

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


@settings(max_examples=25)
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
        ([{"s": np.array(0.5)}, {"s": 2}, {"s": "x"}], (9, "s"), {}, "sample 2 has length 'x'"),
        ([1], (9, [0.5]), {"collate": fl.Collate(pad_multiple=2)}, "whole numbers"),
        ([1], (9, [1]), {"collate": sum}, "collate function"),
    ],
)
def test_refusals(data, budget, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.Loader(data, fl.Budget(*budget, count_padding=bool(options)), **options)


def stream(**options):
    def read(part):
        return ({"t": [n] * max(1, int(length_of(n)))} for n in range(part * 50, part * 50 + 50))

    return fl.stream(read, 3, window=7, **options)


def stream_loader(limit, window=25, data=None, **options):
    options = {"shuffle": True, "workers": 0, "with_info": True, **options}
    budget = fl.Budget(limit, "t", window=window)
    return fl.Loader(data or stream(), budget, collate=padded, **options)


def padded(samples):
    """As the rows of `case` begin."""
    return np.array([[sample["t"][0]] for sample in samples])


@settings(max_examples=12)
@given(st.integers(22, 150), st.integers(1, 200), st.integers(1, 4), st.booleans())
def test_a_streams_pass_has_each_row_once_on_level_ranks(limit, window, ranks, shuffle):
    steps = list(stream_loader(limit, window, shuffle=shuffle))
    assert sorted(real_rows(steps)) == [(n,) for n in range(150)]
    assert sorted(n for _, info in steps for n in info.ids) == list(range(150))
    assert all(size_of(batch) <= limit for batch, _ in steps)
    for rank in range(ranks):
        own = list(stream_loader(limit, window, shuffle=shuffle, shard=(rank, ranks)))
        assert len(own) == -(-len(steps) // ranks)
        assert real_rows(own) == real_rows(steps[rank::ranks])


@on_each_executor
@pytest.mark.parametrize("epoch_size", [None, 14])
def test_a_stream_resumes_and_gives_the_same_batches_on_any_executor(how, epoch_size):
    data = stream(epoch_size=epoch_size).random_map(
        lambda s, rng: {"t": s["t"][rng.integers(2) :] or [0]}
    )
    whole = stream_loader(60, data=data, shard=(1, 2))
    with stream_loader(60, data=data, shard=(1, 2), **how) as resumed:
        for stop in 0, 3, 4, 11:
            list(whole.steps(stop))
            resumed.load_state_dict(through_json(whole.state_dict()))
            assert_same(list(resumed.steps(9)), list(whole.steps(9)))
    assert epoch_size is None or len(whole) == 7


def test_ranks_that_read_their_own_parts_share_no_row():
    ranks = [stream_loader(60, data=stream(epoch_size=18), shard=(n, 3)) for n in range(3)]
    rows = [real_rows(each) for each in ranks]
    assert [{row[0] // 50 for row in own} for own in rows] == [{0}, {1}, {2}]


@settings(max_examples=40)
@given(
    st.sampled_from(["plain", "mix", "weighted", "function", "stream"]),
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 4), st.integers(1, 3)), max_size=6),
    st.integers(1, 60),
)
def test_a_budget_that_is_lowered_again_and_again_loses_and_repeats_no_row(kind, legs, window):
    def make(limit, **options):
        maker = stream_loader if kind == "stream" else lambda *a, **k: loader(kind, *a, **k)
        return maker(limit, window, **options)

    limit, state, seen = 130, make(130).state_dict(), []
    for lower_by, steps, world_size in [*legs, (0, None, 1)]:
        limit = max(22, limit - lower_by)
        ranks = [make(limit, shard=(rank, world_size)) for rank in range(world_size)]
        for each in ranks:
            each.load_state_dict(through_json(state))
            taken = list(itertools.takewhile(lambda step: step[1].epoch < 2, each.steps(steps)))
            assert all(size_of(batch) <= limit for batch, _ in taken)
            seen += [(step[1].epoch, row) for step in taken for row in real_rows([step])]
        state = ranks[0].state_dict()
        assert all(each.state_dict() == state for each in ranks)
    unbroken = make(130)
    assert sorted(seen) == sorted((epoch, row) for epoch in (0, 1) for row in real_rows(unbroken))


def test_the_rest_of_an_epoch_fills_the_lower_budget():
    lengths = np.random.default_rng(0).integers(20, 300, 5000)
    first, second = (fl.Loader(lengths, fl.Budget(n, lengths), shuffle=True) for n in (4000, 3500))
    list(first.steps(50))
    second.load_state_dict(first.state_dict())
    length, sizes = len(second), [len(batch) * batch.max() for batch in second]
    assert np.mean(sizes) > 0.9 * 3500 and length == 50 + len(sizes)


def test_raising_a_budget_takes_changed_and_other_lengths_are_refused():
    low, high = loader("mix", 50), loader("mix", 90)
    seen = real_rows(low.steps(3))
    with pytest.raises(ValueError, match=r"limit 50.*changed=True"):
        high.load_state_dict(low.state_dict())
    high.load_state_dict(low.state_dict(), changed=True)
    assert sorted(seen + real_rows(high)) == sorted(real_rows(loader("mix", 50)))
    data, lengths, order = case("mix")
    other = fl.Loader(data, fl.Budget(50, lengths | {"a": [1] * 40}, window=25), **order)
    with pytest.raises(ValueError, match="other lengths"):
        other.load_state_dict(low.state_dict())


def test_filler_for_bad_rows_of_a_mix_stays_within_the_budget():
    lengths = np.arange(30) % 7 + 1
    rows = numbers(30).map(lambda n: [1 // int(n % 5 > 0)] * lengths[n])
    budget = fl.Budget(14, {"a": lengths, "b": lengths})
    options = {"collate": fl.Collate(pad_value=0), "on_error": fl.Skip(12), "valid": "valid"}
    steps = list(fl.Loader(fl.mix({"a": rows, "b": rows}), budget, workers=0, **options))
    assert max(batch.size for batch, _ in steps) <= 14
    assert sum(valid.sum() for _, valid in steps) == 48


@pytest.mark.parametrize("kind", ["mix", "weighted"])
def test_the_repeats_of_a_row_go_to_different_batches(kind):
    lengths = np.random.default_rng(0).integers(10, 500, 5500)
    if kind == "mix":
        data = fl.mix({"large": np.arange(5000), "small": np.arange(5000, 5500)}, epoch_size=9000)
        given, order = {"large": lengths[:5000], "small": lengths[5000:]}, {"shuffle": True}
    else:
        data, given = numbers(5500), lengths
        order = {"order": fl.Weighted(1 + 9 * (np.arange(5500) >= 5000), 9000)}
    batches = list(fl.Loader(data, fl.Budget(2048, given), workers=0, **order))
    assert sorted(flat(batches)) == sorted(flat(fl.Loader(data, 100, workers=0, **order)))
    assert not [batch for batch in batches[:1000] if len(set(batch)) < len(batch)]
    padded = sum(len(batch) * lengths[batch].max() for batch in batches)
    assert padded < 1.05 * lengths[flat(batches)].sum()
