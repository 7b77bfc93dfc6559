"""`fl.tokenize` in pipelines. These tests also run on tokenizers 1.0, which cannot train."""

import collections
import json
import pickle

import numpy as np
import pytest
import tokenizers
from support import on_each_executor, run_script, through_json

import feedline as fl
from feedline.batch.columns import Slices
from feedline.text import fast

TEXTS = [f"the {'other ' * (n % 7)}text {n}" + "\U00010940" * (n % 9 == 0) for n in range(300)]
TEXTS[5] = ""
# A byte-level vocabulary writes the bytes that print as themselves, and the others from U+0100.
_PRINTED = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTED]
VOCAB = {chr(b): b for b in _PRINTED} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}


def tokenizer_json(merge="th", normalizer=None):
    """Each byte's id is its value, and the two letters of `merge` together are 256."""
    levels = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": VOCAB | {merge: 256}, "merges": [list(merge)]}
    parts = {"normalizer": normalizer, "pre_tokenizer": levels, "decoder": levels, "model": model}
    return json.dumps({"version": "1.0", "added_tokens": [], **parts})


def made(**options):
    return tokenizers.Tokenizer.from_str(tokenizer_json(**options))


def ids_of(text):
    return [256 if byte == 1 else byte for byte in text.replace("th", "\1").encode()]


IDS = list(map(ids_of, TEXTS))


@pytest.fixture(params=[None, {"type": "Lowercase"}], ids=["fast", "own"])
def tokenizer(request):
    return made(normalizer=request.param)


@pytest.fixture
def corpus(tmp_path):
    lines = (json.dumps({"n": n, "text": text, "m": -n}) for n, text in enumerate(TEXTS))
    (path := tmp_path / "corpus.jsonl").write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("stream", [False, True])
def test_the_ids_take_the_place_of_the_text(corpus, tokenizer, stream):
    rows = list(fl.tokenize(fl.read(corpus, stream=stream), tokenizer))
    assert rows == [{"n": n, "tokens": ids, "m": -n} for n, ids in enumerate(IDS)]
    assert list(rows[0]) == ["n", "tokens", "m"] and type(rows[0]["tokens"][0]) is int


def test_samples_of_every_shape(tokenizer):
    pair, numbers = collections.namedtuple("Pair", "n text"), fl.source(range(300))
    assert list(fl.tokenize(TEXTS, tokenizer)) == IDS
    assert list(fl.tokenize(fl.stream(lambda: iter(TEXTS)), tokenizer)) == IDS
    assert list(fl.tokenize(fl.arrays(np.array(TEXTS)), tokenizer)) == IDS
    assert list(fl.tokenize(list(enumerate(TEXTS)), tokenizer, 1)) == list(enumerate(IDS))
    assert fl.tokenize(numbers.map(lambda n: pair(n, TEXTS[n])), tokenizer)[3] == pair(3, IDS[3])
    pairs = numbers.map(lambda n: {"a": TEXTS[n], "b": TEXTS[-n]})
    both = fl.tokenize(fl.tokenize(pairs, tokenizer, "a", into="a"), tokenizer, "b", into="ids")
    assert both[1] == {"a": IDS[1], "ids": IDS[-1]}


@pytest.mark.parametrize("stream", [False, True])
def test_samples_may_differ_in_their_other_fields(stream):
    samples = [{"text": text, f"field {n % 3}": n} for n, text in enumerate(TEXTS)]
    data = fl.tokenize(fl.stream(lambda: iter(samples)) if stream else samples, made())
    right = [{"tokens": ids, f"field {n % 3}": n} for n, ids in enumerate(IDS)]
    assert next(iter(fl.Loader(data, 300, collate=list))) == right
    packed = np.concatenate([row["tokens"] for row in data.pack(16, pad_value=-1)])
    assert packed[packed >= 0].tolist() == [token for ids in IDS for token in ids]


def test_one_sample_without_the_field_is_named_and_can_be_skipped():
    data = fl.tokenize([{"text": "a"}, {"title": "b"}, {"text": "c"}], made())
    with pytest.raises(KeyError, match=r"(?s)the fields are \['title'\].*sample 1"):
        list(fl.Loader(data, 3))
    (batch,) = fl.Loader(data, 3, on_error=fl.Skip(1), valid="valid")
    assert batch["tokens"][batch["valid"]].tolist() == [[97], [99]]


def test_text_from_several_arrays(tokenizer):
    halves = (fl.arrays(text=fl.Ragged.from_list(half)) for half in (TEXTS[:100], TEXTS[100:]))
    data = fl.tokenize(fl.concat(*halves), tokenizer)
    assert next(iter(fl.Loader(data, 300, collate=list))) == [{"tokens": ids} for ids in IDS]


@on_each_executor
@pytest.mark.parametrize("stream", [False, True])
def test_packed_batches_are_int64(corpus, how, stream):
    data = fl.tokenize(fl.read(corpus, stream=stream), made()).pack(16, eos=0)
    with fl.Loader(data, 8, **how) as loader:
        tokens = np.concatenate([batch["tokens"] for batch in loader]).ravel()
    right = [token for ids in IDS for token in (*ids, 0)]
    assert tokens.dtype == np.int64 and tokens[: len(right)].tolist() == right


def test_padded_batches_within_a_budget(corpus, tokenizer):
    data, seen = fl.tokenize(fl.read(corpus), tokenizer), {}
    for batch in fl.Loader(data, fl.Budget(200, "tokens"), collate=fl.Collate(pad_value=-1)):
        assert batch["tokens"].dtype == np.int64 and batch["tokens"].size <= 200
        seen |= {n: ids[ids >= 0].tolist() for n, ids in zip(batch["n"], batch["tokens"])}
    assert seen == dict(enumerate(IDS))


def test_a_column_of_the_tokenized_rows(corpus):
    pairs = fl.tokenize([(1, "a"), (2, "b")], made(), 1)
    assert pairs.column(1).tolist() == [[97], [98]]
    assert fl.tokenize([{"n": 1, "text": None}], made()).column("n").tolist() == [1]
    data = fl.tokenize(fl.read(corpus), made())
    assert data.column("n").tolist() == list(range(300))
    assert [ids.tolist() for ids in data.column("tokens")] == IDS
    with pytest.raises(ValueError, match="None is 'text'"):
        data.column("text")


@pytest.mark.parametrize(
    ("value", "kind", "problem"),
    [
        (None, TypeError, "it holds None, not text"),
        (b"x", TypeError, "it holds b'x', not text"),
        (["a"], TypeError, r"it holds \['a'\], not text"),
        ("ab\ud83d", ValueError, "it has a lone surrogate or is not UTF-8, at its byte 2"),
    ],
)
def test_a_value_that_is_no_text_fails_its_own_sample(tokenizer, tmp_path, value, kind, problem):
    data = fl.tokenize([{"text": text} for text in ("a", "b", value, "d")], tokenizer)
    with pytest.raises(kind, match=f"cannot tokenize sample 2: {problem}"):
        list(fl.Loader(data, 4))
    with pytest.warns(UserWarning, match="sample 2"):
        kept = data.cache(tmp_path / "kept", on_error=fl.Skip(1))
    assert [row["tokens"] for row in kept] == [[97], [98], [100]]


def test_a_null_in_a_file_is_named_and_can_be_skipped(tmp_path, tokenizer):
    (path := tmp_path / "holes.jsonl").write_text('{"text": "a"}\n{"text": null}\n{"text": "c"}\n')
    data = fl.tokenize(fl.read(path), tokenizer)
    with pytest.raises((TypeError, ValueError), match=r"holes\.jsonl"):
        list(fl.Loader(data, 3))
    (batch,) = fl.Loader(data, 3, on_error=fl.Skip(1), valid="valid")
    assert batch["tokens"][batch["valid"]].tolist() == [[97], [99]]


def test_wrong_arguments(corpus, tmp_path):
    data = fl.read(corpus)
    with pytest.raises(KeyError, match=r"field='body', but the fields are \['n', 'text', 'm'\]"):
        list(fl.Loader(fl.tokenize(data, made(), "body"), 2, on_error=fl.Skip(1000), valid=False))
    with pytest.raises(ValueError, match="a field 'n' already. Give another into="):
        fl.tokenize(data, made(), into="n")[0]
    with pytest.raises(TypeError, match="Call any other in a map"):
        fl.tokenize(data, str.split)
    for missing in tmp_path, tmp_path / "gone", str(tmp_path / "gone.json"):
        with pytest.raises(FileNotFoundError, match="looked for the tokenizer.json of"):
            fl.tokenize(data, missing)


# No sample shows the last one's difference.
OTHERS = [
    {"merge": "zq"},
    {"normalizer": {"type": "Replace", "pattern": {"String": "r t"}, "content": "t t"}},
]


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_state_needs_the_same_tokenizer_but_not_the_same_library(
    corpus, tmp_path, monkeypatch, stream, other
):
    def loader(tokenizer):
        data = fl.tokenize(fl.read(corpus, stream=stream), tokenizer)
        return fl.Loader(data, 7, shuffle=True, collate=list, workers=0)

    first = loader(made())
    list(first.steps(3))
    state = through_json(first.state_dict())
    with pytest.raises(ValueError, match="tokenize"):
        loader(made(**other)).load_state_dict(state)
    spec = json.loads(tokenizer_json()) | {"decoder": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    monkeypatch.setattr(fast, "encoder_of", lambda *arguments: None)
    (second := loader(tmp_path)).load_state_dict(state)
    assert list(second.steps(3)) == list(first.steps(3))


def test_a_cache_is_narrow_and_needs_no_key(corpus, tmp_path, monkeypatch):
    def cached(**options):
        return fl.tokenize(fl.read(corpus, columns=["text"]), made(**options)).cache(path)

    path = tmp_path / "ids.cache"
    assert [row["tokens"] for row in cached()] == IDS
    assert path.stat().st_size < 2 * sum(map(len, IDS)) + 8 * len(IDS) + 2000
    monkeypatch.setattr("feedline.text.transform.Tokenize.apply", None)
    assert cached()[7] == {"tokens": IDS[7]}
    for other in OTHERS:
        with pytest.raises(ValueError, match="tokenize"):
            cached(**other)


@pytest.mark.parametrize("path", [None, "ids.cache"])
def test_a_cache_makes_no_python_object_of_a_token(corpus, tmp_path, monkeypatch, path):
    values = Slices.values

    def not_of_tokens(column):
        assert column.form != "python" or column.lengths is None
        return values(column)

    data = fl.tokenize(fl.read(corpus), made())
    with monkeypatch.context() as patch:
        patch.setattr(Slices, "values", not_of_tokens)
        cached = data.cache(path and tmp_path / path, on_error=fl.Skip(1))
    assert list(cached) == list(data)


def test_a_map_that_follows_runs_in_processes(corpus, tokenizer):
    data = fl.tokenize(fl.read(corpus), tokenizer).map(lambda row: sum(row["tokens"]))
    with fl.Loader(data, 300, executor="process", workers=1) as loader:
        assert [batch.tolist() for batch in loader] == [list(map(sum, IDS))]
    assert pickle.loads(pickle.dumps(fl.tokenize(TEXTS, tokenizer)))[3] == IDS[3]


def test_a_forked_child_goes_on(tmp_path):
    program = """
        import multiprocessing, sys
        import feedline as fl

        def total(_):
            return [sum(map(len, each)) for each in data]

        data = [fl.tokenize(["the text " * 999] * 200, path) for path in sys.argv[1:]]
        before = total(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map(total, [0]) == [before] == [[8 * 999 * 200] * 2]
    """
    (tmp_path / "a.json").write_text(tokenizer_json())
    (tmp_path / "b.json").write_text(tokenizer_json(normalizer={"type": "Lowercase"}))
    run_script(tmp_path, program, "a.json", "b.json")
