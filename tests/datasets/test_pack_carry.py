"""`pack(carry=, too_long=)`."""

import itertools
import warnings

import numpy as np
import pytest
from files import json_lines, write
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, through_json

import feedline as fl
from feedline.datasets.pack import node as packed

CARRY = {"labels": -100, "weight": 0.5, "mask": False}
KINDS = {
    "cached": lambda docs: fl.source(docs).cache(),
    "selected": lambda docs: fl.concat(*[fl.source(docs).cache() for _ in "12"]).select(
        [n + len(docs) * (n % 2) for n in range(len(docs))]
    ),
    "mapped": lambda docs: fl.source(docs).map(dict),
    "stream": lambda docs: fl.stream(lambda: docs),
}
on_each_kind = pytest.mark.parametrize("kind", KINDS)


def chats(lengths):
    numbers = itertools.count(1)
    return [
        {
            "input_ids": (ids := list(itertools.islice(numbers, length))),
            "labels": [n if n % 3 else -100 for n in ids],
            "weight": np.array(ids, np.float32) / 4,
            "mask": np.array([n % 2 == 0 for n in ids], bool),
        }
        for length in lengths
    ]


def places(chat, eos):
    """What a document should become: the token and the carried values at each place."""
    own = list(zip(*(list(chat[name]) for name in ("input_ids", *CARRY))))
    if eos is None:
        return own
    _, label, *others = own[-1] if own else (None, *CARRY.values())
    return [*own, (eos, eos if label >= 0 else label, *others)]


def pieces_of(rows):
    found = []
    for row in rows:
        values = list(zip(*(row[name].tolist() for name in ("tokens", *CARRY))))
        segments = row["segment_ids"].tolist()
        for segment in dict.fromkeys(segments):
            run = [pair for pair in enumerate(values) if segments[pair[0]] == segment]
            at, piece = zip(*run)
            if segment:
                assert row["position_ids"][list(at)].tolist() == list(range(len(at)))
                found.append(list(piece))
            else:
                assert set(piece) == {(0, *CARRY.values())}
    return found


LENGTHS = st.lists(st.integers(0, 20), min_size=1, max_size=12).filter(any)


@on_each_kind
@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 9), st.sampled_from([None, 70_000]))
def test_carried_values_stay_beside_their_tokens(kind, lengths, length, eos):
    docs = chats(lengths)
    rows = list(KINDS[kind](docs).pack(length, eos=eos, carry=CARRY))
    expected = [each for doc in docs for each in places(doc, eos)]
    assert list(itertools.chain(*pieces_of(rows))) == expected
    assert [rows[0][name].dtype for name in ("tokens", *CARRY)] == ["i8", "i8", "f4", "?"]


@on_each_kind
@pytest.mark.parametrize("too_long", ["truncate", "split"])
@settings(max_examples=40)
@given(LENGTHS, st.integers(1, 9), st.sampled_from([None, 70_000]))
def test_long_documents_are_cut_and_counted(kind, too_long, lengths, length, eos):
    docs = chats(lengths)
    rows = KINDS[kind](docs).pack(length, None, "fit", eos, carry=CARRY, too_long=too_long)
    whole = [places(doc, eos) for doc in docs]
    expected = [doc[n : n + length] for doc in whole for n in range(0, len(doc), length)]
    if too_long == "truncate":
        expected = [doc[:length] for doc in whole if doc]
    assert sorted(pieces_of(rows)) == sorted(expected)
    loader = fl.Loader(rows, 3, shuffle=True, workers=0)
    assert len(list(loader)) == len(list(loader))
    count, stats = sum(len(doc) > length for doc in whole), loader.stats()
    assert (stats.truncated, stats.split) == ((0, count) if too_long == "split" else (count, 0))
    assert (f"{count} of the documents" in str(stats)) == bool(count)


def test_counts_add_up_over_a_mix_and_pass_through_a_cache():
    docs = fl.arrays([[1] * 9, [2], [3] * 5])
    cut, spread = (docs.pack(4, strategy="fit", too_long=how) for how in ("truncate", "split"))
    other = docs.pack(4, strategy="fit", eos=0, too_long="truncate").cache()
    stats = fl.Loader(fl.mix({"a": cut, "again": cut, "b": spread, "c": other}), 2).stats()
    assert (stats.truncated, stats.split) == (4, 2)


@pytest.mark.parametrize("too_long", ["truncate", "split"])
def test_a_stream_resumes_with_its_carried_fields_and_its_count(too_long):
    docs = chats(np.arange(900) % 7)

    def make():
        data = fl.stream(lambda: docs, window=9)
        rows = data.pack(4, None, "fit", 0, carry=CARRY, too_long=too_long)
        return fl.Loader(rows, 100, shuffle=True, workers=0)

    whole = make()
    for _ in range(7):
        resumed = make()
        resumed.load_state_dict(through_json(whole.state_dict()))
        assert_same(resumed.peek(), next(whole.steps(1)))
    list(resumed)
    stats = resumed.stats()
    assert stats.truncated + stats.split == sum(len(doc["labels"]) > 3 for doc in docs)


@on_each_kind
def test_unsigned_labels_are_widened_to_hold_their_padding(kind):
    ids = np.array([7, 65535, 9], np.uint16)
    docs = [{"tokens": ids[:n], "labels": ids[:n]} for n in (2, 1)]
    (row,) = KINDS[kind](docs).pack(6, eos=1, carry={"labels": -100})
    assert row["labels"].tolist() == [7, 65535, 1, 7, 1, -100] and row["tokens"].dtype == np.uint16


@on_each_kind
@pytest.mark.parametrize(
    ("doc", "options", "error", "message"),
    [
        ({"tokens": [1, 2], "x": [1]}, {"carry": {"x": 0}}, ValueError, "2 tokens, but 1 values"),
        ({"tokens": [1, 2], "labels": [1]}, {}, ValueError, "carry={'labels': None}"),
        ({"tokens": [1]}, {"carry": {"x": 0}}, ValueError, "None is 'x'"),
        ({"tokens": [1], "x": 1}, {"carry": {"x": 0}}, TypeError, "flat sequence"),
        ({"tokens": [1], "x": [1]}, {"carry": {"x": 0.5}}, ValueError, r"carry\['x'\]: the value"),
        ({"tokens": [1]}, {"carry": ["labels"]}, TypeError, "value on padding"),
        ({"tokens": [1]}, {"carry": {"x": None}}, TypeError, "must be a number"),
        ({"tokens": [1]}, {"carry": {"position_ids": 0}}, ValueError, "have their own"),
        ({"tokens": [1]}, {"too_long": "split"}, ValueError, "needs strategy='fit'"),
        ({"tokens": [1]}, {"too_long": "drop"}, ValueError, "too_long must be one of"),
        ({"tokens": [1] * 9}, {"strategy": "fit"}, ValueError, "too_long='truncate'"),
    ],
)
def test_refusals(kind, doc, options, error, message):
    with pytest.raises(error, match=message):
        list(KINDS[kind]([doc]).pack(8, **options))


@pytest.mark.parametrize("wrap", [fl.arrays, fl.source, lambda docs: fl.stream(lambda: docs)])
def test_bare_documents_have_nothing_to_carry(wrap):
    with pytest.raises(ValueError, match="no fields"):
        list(wrap([[1], [2, 3]]).pack(4, carry={"labels": -100}))


@on_each_kind
@pytest.mark.parametrize("others", [{}, {"weight": 0.5}])
@pytest.mark.parametrize(
    "options", [{}, {"strategy": "fit", "too_long": "split"}, {"strategy": "fit", "length": 9}]
)
def test_labels_are_carried_unasked(kind, others, options):
    docs, options = KINDS[kind](chats([3, 0, 8, 1, 5])), {"length": 4, "eos": 99, **options}
    named = list(docs.pack(**options, carry={**others, "labels": -100}))
    assert_same(list(docs.pack(**options, carry=others or None)), named)
    for row in named:
        del row["labels"]
    assert_same(list(docs.pack(**options, carry={**others, "labels": None})), named)


def test_labels_are_found_in_columns_and_by_workers(tmp_path):
    docs = [{"input_ids": [7, 1], "labels": [-100, 1]}, {"input_ids": [7, 2], "labels": [-100, 2]}]
    path = write(tmp_path / "a.jsonl", json_lines(docs))
    square = fl.arrays(**{name: np.array([each[name] for each in docs]) for name in docs[0]})
    for rows in (
        square.pack(5),
        square.map(dict).pack(5, workers=1),
        fl.read(path).pack(5),
        fl.read(path, stream=True).pack(5),
    ):
        assert [row["labels"].tolist() for row in rows] == [[-100, 1, -100, 2, -100]]


@on_each_kind
@pytest.mark.parametrize(
    ("doc", "field"),
    [
        ({"tokens": [4, 5], "labels": 1}, None),
        ({"tokens": [4, 5], "labels": "ab"}, None),
        ({"labels": [4, 5]}, None),
        ({"tokens": [1], "labels": [4, 5]}, "labels"),
    ],
)
def test_a_class_and_the_packed_field_itself_are_not_carried_as_labels(kind, doc, field):
    (row,) = KINDS[kind]([doc, doc]).pack(4, field)
    assert row["tokens"].tolist() == [4, 5, 4, 5] and "labels" not in row


@pytest.mark.parametrize("kind", ["mapped", "stream"])
@pytest.mark.parametrize("count", [2, 256])  # A scan takes 256 documents at a time.
@pytest.mark.parametrize("order", [1, -1])
def test_documents_of_which_only_some_have_labels_are_refused(kind, count, order):
    first, later = [{"tokens": [1]}, {"tokens": [1], "labels": [-100]}][::order]
    docs = KINDS[kind]([first] * count + [later])
    with pytest.raises(ValueError, match="labels, unlike the documents before.*'labels': None"):
        list(docs.pack(4))
    assert len(list(docs.pack(1, carry={"labels": None}))) == count + 1


@on_each_kind
@pytest.mark.parametrize("others", [{}, {"weight": 0.5}])
def test_a_state_of_rows_without_labels_goes_on_with_them(kind, others):
    """The first releases left labels behind, and saved the states that `None` does now."""

    def make(**labels):
        rows = KINDS[kind](chats(np.arange(60) % 7)).pack(4, eos=0, carry=others | labels)
        return fl.Loader(rows, 2, shuffle=True, workers=0)

    old, whole, resumed = make(labels=None), make(), make()
    list(zip(old.steps(5), whole.steps(5), strict=True))
    resumed.load_state_dict(through_json(old.state_dict()))
    assert_same(list(resumed.steps(30)), list(whole.steps(30)))


def test_a_state_of_other_options_is_refused():
    data = fl.source(chats([3, 9])).cache()
    state = fl.Loader(data.pack(9, None, "fit"), 1).state_dict()
    with pytest.raises(ValueError, match="carry 'labels'"):
        fl.Loader(data.pack(9, None, "fit", carry={"labels": -100}), 1).load_state_dict(state)


def test_tokenising_files_without_a_cache_is_advised_against_once(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "_has_advised", False)
    texts = fl.read(write(tmp_path / "a.jsonl", json_lines([{"text": "abc"}] * 1000)))

    def tokenise(row):
        return list(row["text"].encode())

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts.map(tokenise).cache().pack(4)
        list(texts.stream().map(tokenise).pack(4))
        texts.select(slice(9)).map(tokenise).pack(4)
        assert not caught
        texts.map(tokenise).pack(4)
        texts.map(tokenise).pack(8)
    (message,) = (str(each.message) for each in caught)
    assert ".cache(path)" in message and ".stream()" in message
