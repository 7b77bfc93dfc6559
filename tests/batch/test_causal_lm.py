"""`CausalLM`, and cutting the start off long samples."""

import numpy as np
import pytest
from support import assert_same, on_each_executor

import feedline as fl

DOCUMENTS = [
    {"tokens": [5, 6, 7], "labels": [5, -100, 7], "weight": [1.0, 2.0, 3.0]},
    {"tokens": [8], "labels": [8], "weight": [4.0]},
    {"tokens": [1, 2, 3, 4], "labels": [-100, -100, 3, 4], "weight": [5.0] * 4},
]


def rows(**options):
    return fl.source(DOCUMENTS).cache().pack(5, strategy="fit", **options)


def as_lists(batch):
    return {name: np.asarray(value).tolist() for name, value in batch.items()}


def test_labels_are_the_tokens_unless_the_documents_have_their_own():
    batch = fl.Loader(rows(carry={"labels": None}), 2, collate=fl.CausalLM(bare=True)).peek()
    assert as_lists(batch) == {
        "input_ids": [[5, 6, 7, 0, 0], [8, 1, 2, 3, 4]],
        "labels": [[-100, 6, 7, -100, -100], [-100, -100, 2, 3, 4]],
        "position_ids": [[0, 1, 2, 0, 0], [0, 0, 1, 2, 3]],
    }
    for options in {}, {"carry": {"labels": 0}}:
        own = fl.Loader(rows(**options), 2, collate=fl.CausalLM(bare=True)).peek()
        assert own["labels"].tolist() == [[-100, -100, 7, -100, -100], [-100, -100, -100, 3, 4]]
        assert {each.dtype for each in (*batch.values(), *own.values())} == {np.dtype(np.int64)}


@pytest.mark.parametrize("device", [None, "cpu", "meta"])
def test_a_padded_batch_is_delivered_with_what_keeps_its_documents_apart(device):
    batch = fl.Loader(rows(), 2, collate=fl.CausalLM(), framework="torch", device=device).peek()
    batch = {name: each.to(device or "cpu", non_blocking=True) for name, each in batch.items()}
    numbers = [batch[name] for name in ("use_cache", "max_length_q", "max_length_k")]
    assert numbers == [False, 5, 5] and all(isinstance(each, int) for each in numbers)
    for bounds in batch["cu_seq_lens_q"], batch["cu_seq_lens_k"]:
        assert (str(bounds.dtype), bounds.device.type) == ("torch.int32", device or "cpu")
        assert device == "meta" or bounds.tolist() == [0, 5, 6, 10]


def test_batches_for_jax_have_only_fields_of_one_shape():
    batch = fl.Loader(rows(), 2, collate=fl.CausalLM(), framework="jax").peek()
    assert {name: each.shape for name, each in batch.items()} == dict.fromkeys(
        ["input_ids", "labels", "position_ids"], (2, 5)
    )


@pytest.mark.parametrize("wrap", [lambda rows: rows, fl.Dataset.stream])
def test_in_a_mix_only_the_rows_without_labels_are_trained_on_every_token(wrap):
    text = fl.arrays([np.arange(11, 16, dtype=np.uint16)] * 2).pack(5)
    data = fl.mix({"chats": wrap(rows()), "text": wrap(text)})
    assert sorted(fl.Loader(data, 4, collate=fl.CausalLM()).peek()["labels"].tolist()) == [
        [-100, -100, -100, 3, 4],
        [-100, -100, 7, -100, -100],
        *[[-100, 12, 13, 14, 15]] * 2,
    ]


def test_a_flat_batch_has_no_padding_and_keeps_other_fields():
    data = fl.mix({"a": rows(carry={"labels": -100, "weight": 0})}, source_field="source")
    batch = fl.Loader(data, 2, collate=fl.CausalLM(flatten=True), framework="torch").peek()
    assert as_lists(batch) == {
        "input_ids": [[5, 6, 7, 8, 1, 2, 3, 4]],
        "labels": [[-100, -100, 7, -100, -100, -100, 3, 4]],
        "position_ids": [[0, 1, 2, 0, 0, 1, 2, 3]],
        "cu_seq_lens_q": [0, 3, 4, 8],
        "cu_seq_lens_k": [0, 3, 4, 8],
        **dict.fromkeys(["max_length_q", "max_length_k"], 4),
        "use_cache": False,
        "weight": [[1, 2, 3, 4, 5, 5, 5, 5]],
        "source": ["a", "a"],
    }
    assert str(batch["cu_seq_lens_q"].dtype) == "torch.int32" and type(batch["max_length_q"]) is int


@pytest.mark.parametrize("flatten", [False, True])
@on_each_executor
def test_every_path_gives_what_a_call_on_the_samples_does(flatten, how):
    docs = [np.arange(n % 9, dtype=np.uint16) for n in range(200)]
    data, collate = fl.arrays(docs).pack(11, strategy="fit", eos=9), fl.CausalLM(flatten)
    samples = list(data)
    expected = [collate(samples[n : n + 4]) for n in range(0, len(samples), 4)]
    with fl.Loader(data, 4, collate=collate, **how) as loader:
        assert_same(list(loader), expected)
    for other in data.map(dict), fl.stream(lambda: samples):
        assert_same(list(fl.Loader(other, 4, collate=collate, workers=0)), expected)


@pytest.mark.parametrize("flatten", [False, True])
def test_large_batches_share_no_memory_with_the_data_or_each_other(flatten):
    tokens = np.arange(1, 200_001)
    data = fl.arrays(fl.Ragged(tokens, np.arange(0, 200_001, 1000))).pack(2048, strategy="fit")
    batches = list(fl.Loader(data, 8, collate=fl.CausalLM(flatten), workers=0))
    ids, labels = (
        np.concatenate([b[name].ravel() for b in batches]) for name in list(batches[0])[:2]
    )
    assert np.array_equal(ids[ids > 0], tokens) and np.array_equal(tokens, np.arange(1, 200_001))
    assert np.array_equal(labels[ids > 0], np.where(tokens % 1000 == 1, -100, tokens))


def test_rows_that_a_model_would_misread_are_refused():
    with pytest.raises(ValueError, match="Call pack first"):
        fl.CausalLM()(DOCUMENTS[:1])
    with pytest.raises(ValueError, match="rows of pack"):
        fl.CausalLM()(DOCUMENTS)
    masked = fl.arrays(input_ids=[[1]], attention_mask=[[1]]).pack(2, carry={"attention_mask": 0})
    with pytest.raises(ValueError, match="attend to each other"):
        fl.CausalLM()(list(masked))
    with pytest.raises(ValueError, match="0.5 does not fit int64"):
        fl.CausalLM()(list(fl.arrays([[0.5]]).pack(2)))


@pytest.mark.parametrize("wrap", [fl.arrays, fl.source, lambda rows: fl.source(rows).cache()])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"truncate": "left"}, [[3, 4, 5], [6, -1, -1]]),
        ({"truncate": "left", "pad_side": "left"}, [[3, 4, 5], [-1, -1, 6]]),
        ({"truncate": "right"}, [[1, 2, 3], [6, -1, -1]]),
    ],
)
def test_either_end_is_truncated(wrap, options, expected):
    collate = fl.Collate(pad_to=3, pad_value=-1, lengths="n", **options)
    batch, lengths = fl.Loader(wrap([[1, 2, 3, 4, 5], [6]]), 2, collate=collate).peek()
    assert (batch.tolist(), lengths.tolist()) == (expected, [3, 1])


def test_only_the_named_axis_is_truncated_on_the_left():
    field = fl.Field(pad_to=2, axis=1, truncate="left", pad_value=0)
    (batch,) = fl.collate(
        [(np.arange(6).reshape(2, 3),), (np.ones((1, 1), int),)], fields={0: field}
    )
    assert batch.tolist() == [[[1, 2], [4, 5]], [[1, 0], [0, 0]]]
    with pytest.raises(ValueError, match="truncate must be one of.*'start'"):
        fl.Field(truncate="start")
