"""Small records are kept as columns, which must never show in a batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, on_each_executor

import feedline as fl

RECORDS = [
    lambda n: n,
    lambda n: n / 2,
    lambda n: (np.full(3, n, np.float32), n),
    lambda n: (np.full(3, n, np.int16), n / 2),
    lambda n: (np.full(3, n, np.int16), np.uint8(n % 256)),
    lambda n: (np.full(1 + n % 3, n, np.int16), n % 2 == 0),
    lambda n: (np.full(5, n, ">i4")[::2], np.array(n)),
    lambda n: {"x": np.full((2, 2), n), "more": (n, {"y": np.float16(n)})},
    lambda n: {"x": np.full((2, 2), n), "more": (str(n), {"y": [n]})},
    lambda n: [n, n + 1],
    lambda n: {"x": n, "more": (n, n)} if n % 7 else {"more": (n, n), "x": n},
]
OPTIONS = [
    {"pad_value": 0},
    {"pad_value": 1, "pad_to": 4, "pad_side": "left", "mask": "mask"},
    {"pad_value": 0, "dtype": "float32"},
    {"stack": False},
    {"stack": "ragged"},
]


def outcome(make):
    try:
        return make()
    except (TypeError, ValueError) as error:
        return type(error)


@given(
    before=st.sampled_from(RECORDS),
    after=st.sampled_from([None, *RECORDS]),
    change=st.integers(0, 300),
    options=st.sampled_from(OPTIONS),
    size=st.sampled_from([3, 16, 50]),
    shuffle=st.booleans(),
    rank=st.sampled_from([(0, 1), (1, 2)]),
)
def test_batches_are_those_of_the_records_themselves(
    before, after, change, options, size, shuffle, rank
):
    records = [(after if after and n > change else before)(n) for n in range(301)]
    collate = fl.Collate(**options)
    how = {"shuffle": shuffle, "shard": rank, "last": "fill", "with_info": True, "workers": 0}
    places = fl.Loader(fl.stream(lambda: range(301), window=40), size, **how)
    batches = iter(fl.Loader(fl.stream(lambda: records, window=40), size, collate=collate, **how))
    for _, info in places:
        expected = outcome(lambda: collate([records[n] for n in info.ids]))  # noqa: B023
        actual = outcome(lambda: next(batches)[0])
        if isinstance(expected, type):
            assert actual is expected
            break
        assert_same(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"pad_to": 4, "pad_value": 0, "fields": {"x": fl.Field(shape=(1,))}},
        {"fields": {"box": fl.Field(stack=False, lengths="n")}},
    ],
)
@pytest.mark.parametrize("odd", [[], [3, 20, 45]])
def test_field_options_and_key_order_hold(options, odd):
    records = [{"x": n, "box": (n, n)} for n in range(400)]
    for n in odd:
        records[8 * n] = dict(reversed(records[8 * n].items()))
    collate = fl.Collate(**options)
    batches = list(fl.Loader(fl.stream(lambda: records), 8, collate=collate))
    assert_same(batches, [collate(records[n : n + 8]) for n in range(0, 400, 8)])


@on_each_executor
@pytest.mark.parametrize("shuffle", [False, True])
def test_they_reach_any_executor_and_resume(how, shuffle):
    def loader():
        data = fl.stream(lambda: map(RECORDS[2], range(5000)))
        return fl.Loader(data, 32, shuffle=shuffle, **how)

    with loader() as first, loader() as second:
        batches = list(first.steps(70))
        second.load_state_dict(first.state_dict())
        x, y = map(np.concatenate, zip(*batches, *second))
    assert sorted(y.tolist()) == list(range(5000)) and (x == y[:, None]).all()
