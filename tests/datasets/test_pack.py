"""Packing and token budgets."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, on_each_executor, through_json

import feedline as fl

KINDS = {
    "ragged": lambda docs: fl.arrays(fl.Ragged.from_list(docs)),
    "mapped": lambda docs: fl.source(docs).map(lambda doc: {"tokens": doc, "other": "x"}),
    "stream": lambda docs: fl.stream(lambda: docs),
}


def documents(lengths):
    numbers = itertools.count(1)
    return [list(itertools.islice(numbers, length)) for length in lengths]


def natural_lengths(count, most):
    return np.random.default_rng(0).lognormal(4, 1.2, count).astype(int).clip(1, most)


def segments(row):
    """Checks the row's numbers, and gives its pieces of documents."""
    tokens, ids, positions = (
        row[key].tolist() for key in ("tokens", "segment_ids", "position_ids")
    )
    pieces = [[t for t, s in zip(tokens, ids) if s == n] for n in range(1, max(ids) + 1)]
    padding = len(ids) - sum(map(len, pieces))
    assert all(pieces) and tokens[len(ids) - padding :] == [-9] * padding
    assert ids == [n for n, piece in enumerate(pieces, 1) for _ in piece] + [0] * padding
    assert positions == [p for piece in pieces for p in range(len(piece))] + [0] * padding
    return pieces


@pytest.mark.parametrize("kind", KINDS)
@given(
    st.lists(st.integers(0, 150), min_size=1).filter(any),
    st.integers(1, 70),
    st.sampled_from([None, 0]),
)
def test_concat_keeps_every_token_once_and_in_order(kind, lengths, length, eos):
    docs = documents(lengths)
    rows = list(map(segments, KINDS[kind](docs).pack(length, eos=eos, pad_value=-9)))
    tagged = [(n, t) for n, doc in enumerate(docs) for t in doc + [eos] * (eos is not None)]
    assert rows == [
        [
            [t for _, t in piece]
            for _, piece in itertools.groupby(tagged[a : a + length], lambda p: p[0])
        ]
        for a in range(0, len(tagged), length)
    ]


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.integers(0, 39), min_size=1).filter(any), st.sampled_from([None, 0]))
def test_fit_keeps_every_document_whole(kind, lengths, eos):
    docs = documents(lengths)
    rows = list(map(segments, KINDS[kind](docs).pack(40, None, "fit", eos, -9)))
    expected = [doc + [eos] * (eos is not None) for doc in docs]
    assert sorted(itertools.chain(*rows)) == sorted(filter(None, expected))
    used = sorted(sum(map(len, row)) for row in rows)
    assert len(rows) == 1 or used[0] + used[1] > 40


@pytest.mark.parametrize("kind", ["ragged", "stream"])
def test_fit_pads_little(kind):
    docs = [np.ones(length, np.uint16) for length in natural_lengths(8000, 512)]
    batch = fl.Loader(KINDS[kind](docs).pack(512, strategy="fit"), 10**4).peek()
    assert batch["tokens"].dtype == np.uint16 and batch["segment_ids"].dtype == np.int32
    assert (batch["segment_ids"] == 0).mean() < 0.02


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("docs", "options", "error", "message"),
    [
        (
            [[1], [1] * 8],
            {"strategy": "fit", "eos": 0},
            ValueError,
            r"(sample 1|record 2) has 9 tokens.*'concat'",
        ),
        (["some text"], {}, TypeError, "Tokenise it"),
        ([np.ones(2, np.uint8)], {"eos": 256}, ValueError, "eos: the value 256 does not fit"),
        ([[1]], {"strategy": "best"}, ValueError, "strategy must be one of"),
    ],
)
def test_refusals(kind, docs, options, error, message):
    with pytest.raises(error, match=message):
        list(KINDS[kind](docs).pack(8, **options))


def test_the_field_is_named_when_in_doubt():
    data = fl.arrays(a=[[1, 2]], b=[[3]])
    assert data.pack(2, "b")[0]["tokens"].tolist() == [3, 0]
    with pytest.raises(ValueError, match=r"\['a', 'b'\]. Name one"):
        data.pack(2)


def test_a_document_that_changes_is_an_error():
    docs = [[1, 2], [3]]
    packed = fl.source(docs).pack(4)
    docs[1].append(4)
    with pytest.raises(RuntimeError, match="sample 1 had 1 tokens"):
        packed[0]


@pytest.mark.parametrize("strategy", ["concat", "fit"])
@on_each_executor
@pytest.mark.filterwarnings("ignore:The state has lanes=1")
def test_a_filtered_packed_mixed_stream_resumes_on_other_ranks(strategy, how):
    def make(size, **options):
        docs = documents(natural_lengths(1500, 999) % 13)
        noisy = (
            fl.stream(lambda: docs, window=50).filter(len).random_map(lambda d, r: r.permutation(d))
        )
        short = fl.stream(lambda part: documents([part, 7, 2]), parts=3)
        sources = {
            "a": noisy.pack(12, None, strategy),
            "b": short.pack(12, None, strategy, 0),
            "c": fl.source(docs).pack(12),
        }
        return fl.Loader(
            fl.mix(sources, {"a": 8, "b": 1, "c": 1}, 600), size, shuffle=True, **options
        )

    whole = make(60, workers=0)
    states, steps = zip(*((whole.state_dict(), next(whole.steps(1))) for _ in range(30)))
    assert max(len(json.dumps(state)) for state in states) < 1500
    with make(20, shard=(1, 3), **how) as resumed:
        for start in range(0, 28, 3):
            resumed.load_state_dict(through_json(states[start]))
            expected = [
                {key: rows[1::3] for key, rows in step.items()} for step in steps[start:][:2]
            ]
            assert_same(list(resumed.steps(2)), expected)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("strategy", ["concat", "fit"])
def test_a_packed_stream_resumes_at_every_step(strategy, shuffle):
    docs = documents(np.arange(300) % (4 if strategy == "fit" else 50))
    data = fl.stream(lambda part: docs[part::2], parts=2, window=9).pack(4, None, strategy, 0)
    whole, resumed = (fl.Loader(data, 7, shuffle=shuffle, workers=0) for _ in "12")
    for _ in range(70):
        resumed.load_state_dict(through_json(whole.state_dict()))
        resumed.close()
        assert_same(resumed.peek(), next(whole.steps(1)))


def test_a_stream_is_packed_lazily_and_its_error_comes_after_the_rows_before_it():
    assert next(iter(fl.stream(lambda: itertools.repeat([1, 2])).pack(3)))["tokens"].tolist() == [
        1,
        2,
        1,
    ]
    batches = iter(
        fl.Loader(fl.stream(lambda: range(3, -1, -1)).map(lambda n: [6 // n] * 3).pack(4), 1)
    )
    assert [next(batches)["tokens"].tolist() for _ in "12"] == [[[2, 2, 2, 3]], [[3, 3, 6, 6]]]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_packed_sources_mix_into_one_batch():
    sources = {name: fl.arrays([[n] * 5, [n] * 2]).pack(4) for n, name in enumerate("abc", 1)}
    batch = fl.Loader(fl.mix(sources, source_field="from"), 6, shuffle=True).peek()
    rows = sorted(zip(batch["from"], batch["tokens"].tolist(), batch["position_ids"].tolist()))
    assert rows[2:4] == [("b", [2, 2, 2, 0], [0, 0, 1, 0]), ("b", [2] * 4, [0, 1, 2, 3])]


class TestBudget:
    @staticmethod
    def loader(lengths, limit, max_rows=None, **options):
        budget = fl.Budget(limit, lengths, max_rows)
        return fl.Loader(fl.arrays(np.arange(len(lengths))), budget, with_info=True, **options)

    @given(
        st.lists(st.integers(0, 200), min_size=1),
        st.integers(200, 900),
        st.none() | st.integers(1, 9),
        st.integers(1, 5),
        st.sampled_from(["keep", "fill"]),
    )
    def test_each_row_once_within_the_limit_and_ranks_level(
        self, lengths, limit, most, ranks, last
    ):
        alone = [ids.tolist() for ids, _ in self.loader(lengths, limit, most, shuffle=True)]
        assert sorted(itertools.chain(*alone)) == list(range(len(lengths)))
        assert all(len(ids) * max(lengths[i] for i in ids) <= limit for ids in alone)
        assert max(map(len, alone)) <= (most or limit)
        for rank in range(ranks):
            loader = self.loader(lengths, limit, most, shuffle=True, shard=(rank, ranks), last=last)
            assert len(loader) == -(-len(alone) // ranks)
            real = [ids[info.valid].tolist() for ids, info in loader]
            assert len(real) == len(loader) and list(filter(None, real)) == alone[rank::ranks]

    @pytest.mark.parametrize(("length", "shape"), [(5, (6, 8)), (8, (4, 8))])
    def test_added_padding_counts_only_if_the_lengths_include_it(self, length, shape):
        padding = fl.Collate(pad_value=0, pad_multiple=8)
        budget = fl.Budget(32, [length] * 12)
        assert fl.Loader(np.ones((12, 5)), budget, collate=padding).peek().shape == shape

    def test_little_padding_and_new_batches_every_epoch(self):
        lengths = natural_lengths(20_000, 2000)
        loader = self.loader(lengths, 4096, shuffle=True)
        first, second = ([ids for ids, _ in loader] for _ in "12")
        assert lengths.sum() / sum(len(ids) * lengths[ids].max() for ids in first) > 0.95
        assert lengths.sum() / (4096 * len(first)) > 0.85
        assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 0.05 * len(first)
        assert abs(np.corrcoef(list(map(len, first)), range(len(first)))[0, 1]) < 0.15

    @on_each_executor
    @pytest.mark.parametrize("last", ["keep", "drop", "wrap"])
    def test_resume_on_other_ranks(self, how, last):
        data = fl.arrays(t=fl.Ragged.from_list(documents(natural_lengths(90, 50))))
        options = {"shuffle": True, "collate": fl.Collate(pad_value=0), "valid": "valid"}
        whole = fl.Loader(data, fl.Budget(100, "t"), last=last, **options)
        list(whole.steps(5))
        with fl.Loader(
            data, fl.Budget(100, "t"), shard=(1, 2), last=last, **options, **how
        ) as half:
            half.load_state_dict(through_json(whole.state_dict()))
            count = 60 if last == "wrap" else 10
            assert_same(list(half.steps(count)), list(whole.steps(2 * count))[1::2])
        with pytest.raises(ValueError, match="another loader"):
            fl.Loader(data, fl.Budget(150, "t"), **options).load_state_dict(whole.state_dict())

    @pytest.mark.parametrize(
        ("data", "budget", "error", "message"),
        [
            ([[1], [1] * 9], (8, 0), ValueError, "sample 1 has length 9"),
            ([1, 2], (8, [1]), ValueError, "1 lengths for 2 rows"),
            ([1], (8, [-1]), ValueError, "from 0 up"),
            ([{"t": 1}], (8, "t"), TypeError, "has no length"),
            ([{"t": [1]}], (8, "u"), ValueError, "None is 'u'"),
            (fl.stream(list), (8, [1]), ValueError, "cache"),
            (fl.mix({"a": [1]}), (8, [1]), ValueError, "cannot follow mix"),
            (fl.source([1]).random_map(max), (8, "t"), ValueError, "as an array"),
        ],
    )
    def test_refusals(self, data, budget, error, message):
        with pytest.raises(error, match=message):
            fl.Loader(data, fl.Budget(*budget))
