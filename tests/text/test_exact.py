"""The ids are the tokenizer's own, whichever library computes them."""

import functools
import json
import math
import pickle
import random
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import gigatoken
import numpy as np
import pytest
from odd_text import BYTE_LEVEL, MODELS, SCALE, downloaded, fast_share, odd_texts
from support import HANG_SECONDS
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
    trainers,
)
from tokenizers import pre_tokenizers as pre

import feedline as fl
from feedline import _native
from feedline.text import fast

BYTES = sorted(pre.ByteLevel.alphabet())
SPLITS = ["GPT-2", *fast.PATTERNS]


def splitter(name, behavior="isolated", **options):
    if name == "GPT-2":
        return pre.ByteLevel(add_prefix_space=False)
    split = pre.Split(Regex(fast.PATTERNS.get(name, name)), behavior, **options)
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


@functools.cache
def trained_json():
    """It is trained on whole texts, so that its merges show where words are split."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=BYTES, show_progress=False)
    tokenizer.train_from_iterator(odd_texts(1500, seed=1)[:1500], trainer)
    tokenizer.pre_tokenizer = splitter("GPT-2")
    tokenizer.add_special_tokens(["<|end|>", "<s>"])
    return tokenizer.to_str()


def trained(**parts):
    tokenizer = Tokenizer.from_str(trained_json())
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def compared(tokenizer, texts=300, special=False, given=None):
    if isinstance(texts, int):
        added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
        texts = odd_texts(texts, added)

    def own(text):
        return tokenizer.encode(text, add_special_tokens=special).ids

    return fast_share(given or tokenizer, texts, own, special)


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()], ids=["plain", "NFC"])
@pytest.mark.parametrize("name", SPLITS)
def test_each_split_that_is_fast(name, normalizer):
    assert compared(trained(pre_tokenizer=splitter(name), normalizer=normalizer)) > 0.6


@pytest.mark.parametrize("name", [*SPLITS, "NFC"])
def test_each_character_is_of_the_same_class(name):
    """The vocabulary joins some ASCII to any byte, so ids show on which side a character falls."""
    probes = "aA1!'s\u0120\u010a"
    pairs = [(p, byte) for p in probes for byte in BYTES if byte > "~"]
    pairs += [pair for p in probes for byte in BYTES for pair in ((byte, p), (p, byte))]
    merges = list(dict.fromkeys(pairs))
    vocab = {token: n for n, token in enumerate([*BYTES, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = splitter("GPT-2" if name == "NFC" else name)
    form = "a{0}a1{0}1!{0}!A{0}A {0}\n{0} a'{0}a {0}Aa a{0}Aa"
    if name == "NFC":
        tokenizer.normalizer, form = normalizers.NFC(), "{0} x\u0345{0}x{0}\u0334 a{0}\u0301 {1}"
    # The libraries are known to differ on these.
    codes = [0x295, 0x88F, 0xC3C, 0xC5C, 0x1ACF, 0x1DF6, 0xA7CE, 0x10940, 0x11DB0, 0x323B0]
    codes += [*range(0x100), *range(0x100, sys.maxunicode + 1, 1009)]
    codes += fast.ALLOWED.nonzero()[0].tolist() if SCALE > 1 else []
    characters = [chr(code) for code in codes if not 0xD800 <= code < 0xE000]
    texts = [form.format(each, unicodedata.normalize("NFD", each)) for each in characters]
    assert compared(tokenizer, texts) > 0.2


@pytest.mark.parametrize("seed", range(12 * min(SCALE, 20)))
def test_added_tokens_of_every_kind(seed):
    rng = random.Random(seed)
    tokenizer = trained(
        normalizer=rng.choice([None, normalizers.NFC()]),
        pre_tokenizer=rng.choice([splitter("Llama 3"), pre.ByteLevel(add_prefix_space=True)]),
    )
    contents = ["<a>", "<a><b>", "a><", "the", "he ", " x", "  ", "   ", "\n", "12", "K", "\xe9"]
    contents += ["\u0100", "\u4f60\u597d", " the"]
    for content in rng.sample(contents, 4):
        flags = "single_word", "lstrip", "rstrip", "special"
        options = {flag: rng.random() < 0.2 for flag in flags}
        tokenizer.add_tokens([AddedToken(content, normalized=rng.random() < 0.6, **options)])
    tokenizer.encode_special_tokens = rng.random() < 0.3
    texts = odd_texts(200, [*contents, "<|end|>", "<a>\u0338", "\u212a", "e\u0301", "x"] * 3, seed)
    texts += [
        "".join(rng.choices([*contents, " ", "x", "e\u0301", "\u0100"], k=rng.randrange(6)))
        for _ in range(200)
    ]
    try:
        [tokenizer.encode(text) for text in texts]
    except BaseException as panic:  # A token that strips spaces overlaps a token of spaces.
        assert "bad split" in str(panic)
    else:
        compared(tokenizer, texts)


@pytest.mark.parametrize(
    ("content", "text"), [(" zq", "zq"), ("\u0107", "c\u0301"), ("\u01d8", "u\u0308\u0301")]
)
def test_a_word_that_only_becomes_an_added_token_is_not_one(content, text):
    prefixed = pre.ByteLevel(add_prefix_space=content.startswith(" "))
    tokenizer = trained(pre_tokenizer=prefixed, normalizer=normalizers.NFC())
    tokenizer.add_tokens([AddedToken(content, normalized=False)])
    assert compared(tokenizer, [text, f"<s>{text}", content, "the"]) == 0


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    "processor",
    [
        processors.TemplateProcessing(
            "<s> <s> $A <|end|>", None, [("<s>", 7), ("<|end|>", 70_000)]
        ),
        processors.TemplateProcessing("$A <s>", None, [("<s>", 7)]),
        processors.RobertaProcessing(("</s>", 2), ("<s>", 0)),
        processors.Sequence(
            [processors.ByteLevel(), processors.BertProcessing(("a", 1), ("b", 2))]
        ),
    ],
    ids=["both", "after", "roberta", "sequence"],
)
def test_special_tokens_around_a_text(processor, special):
    assert compared(trained(post_processor=processor), 100, special) > 0.6


def edited(edit):
    spec = json.loads(trained_json())
    edit(spec["model"])
    return Tokenizer.from_str(json.dumps(spec))


def shuffle_ids(model):
    ids = random.Random(0).sample(range(len(model["vocab"])), len(model["vocab"]))
    model["vocab"] = dict(zip(model["vocab"], ids))


def add_every_split(model):
    """As in a vocabulary that was converted from tiktoken, several merges give one token."""
    vocab = model["vocab"]
    cuts = ([token[:n], token[n:]] for token in vocab for n in range(1, len(token)))
    model["merges"] = [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]
    model["ignore_merges"] = True


FAST_MODELS = {
    "ids in any order": shuffle_ids,
    "merges in any order": lambda model: random.Random(0).shuffle(model["merges"]),
    "every split": add_every_split,
    "whole words first": lambda model: model.update(
        ignore_merges=True, merges=model["merges"][::2]
    ),
}


@pytest.mark.parametrize("name", FAST_MODELS)
def test_unusual_merges(name):
    assert compared(edited(FAST_MODELS[name])) > 0.6


def with_call(method, **options):
    tokenizer = trained()
    getattr(tokenizer, method)(**options)
    return tokenizer


def without_a_byte(model):
    model["vocab"] = {token: n for token, n in model["vocab"].items() if "~" not in token}
    model["merges"] = [pair for pair in model["merges"] if "~" not in "".join(pair)]


def of_kind(model, trainer, **parts):
    tokenizer = Tokenizer(model)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    options = {"special_tokens": ["[UNK]", "<s>"], "vocab_size": 600, "show_progress": False}
    tokenizer.train_from_iterator(odd_texts(200, seed=1)[:200], trainer(**options))
    return tokenizer


SLOW = {
    "truncation": lambda: with_call("enable_truncation", max_length=900),
    "short truncation": lambda: with_call("enable_truncation", max_length=5, direction="left"),
    "fixed padding": lambda: with_call("enable_padding", length=9, pad_id=70_000),
    "padding to the longest": lambda: with_call("enable_padding"),
    "lower case": lambda: trained(normalizer=normalizers.Lowercase()),
    "a rare replacement": lambda: trained(normalizer=normalizers.Replace("McDonald", "x")),
    "no split": lambda: trained(pre_tokenizer=pre.ByteLevel(use_regex=False)),
    "no bytes": lambda: trained(pre_tokenizer=None),
    "another pattern": lambda: trained(pre_tokenizer=splitter(r"\w+")),
    "inverted": lambda: trained(pre_tokenizer=splitter("Qwen 2", "removed", invert=True)),
    "digits": lambda: trained(pre_tokenizer=pre.Sequence([pre.Digits(), splitter("GPT-2")])),
    "a suffix": lambda: edited(lambda model: model.update(end_of_word_suffix="s")),
    "a byte missing": lambda: edited(without_a_byte),
    "raw text in the vocabulary": lambda: edited(lambda model: model["vocab"].update({" ": 9999})),
    "WordPiece": lambda: of_kind(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer,
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre.BertPreTokenizer(),
    ),
    "Unigram": lambda: of_kind(
        models.Unigram(),
        functools.partial(trainers.UnigramTrainer, unk_token="[UNK]"),
        pre_tokenizer=pre.Metaspace(),
    ),
}


@pytest.mark.parametrize("name", SLOW)
def test_any_other_tokenizer_encodes_by_itself(name):
    assert compared(SLOW[name](), 100, special=True) == 0


def test_unigram_scores_keep_their_last_bit():
    """Each pair's score is the sum of its letters', or a bit less, so that bit decides the ids."""
    rng, letters = random.Random(0), [chr(0x100 + n) for n in range(300)]
    scores = [(letter, -10 * rng.random()) for letter in letters]
    scores += [(2 * a, math.nextafter(2 * s, rng.choice([2 * s, -99]))) for a, s in scores]
    tokenizer = Tokenizer(models.Unigram([("?", -50.0), *scores], 0))
    texts = [2 * letter for letter in letters]
    right = [tokenizer.encode(text).ids for text in texts]
    assert [
        each.ids for each in Tokenizer.from_str(tokenizer.to_str()).encode_batch(texts)
    ] != right
    assert list(pickle.loads(pickle.dumps(fl.tokenize(texts, tokenizer)))) == right


def test_a_part_that_is_written_in_python():
    class Upper:
        def normalize(self, text):
            text.uppercase()

    assert compared(trained(normalizer=normalizers.Normalizer.custom(Upper())), 50) == 0


def test_empty_and_huge_documents():
    words = "".join(text for text in odd_texts(300)[:300] if text.isascii())
    texts = ["", words * (300_000 // len(words)), "", "a" * 100_000, " " * 100_000 + "x", ""]
    assert compared(trained(), texts) == 0.5
    assert compared(trained(), ["", ""]) == 0


def test_the_sample_check_refuses_a_library_that_differs(monkeypatch):
    monkeypatch.setattr(fast, "_splits_alike", lambda splitter: True)
    tokenizer = trained(pre_tokenizer=pre.ByteLevel(add_prefix_space=False, use_regex=False))
    with pytest.warns(UserWarning, match="gigatoken gave other ids"):
        assert compared(tokenizer, 50) == 0


def test_another_version_of_gigatoken_is_not_used(monkeypatch):
    monkeypatch.setattr(fast, "_VERSION", "0.0.")
    assert compared(trained(normalizer=normalizers.Sequence([])), 50) == 0


def test_each_thread_has_an_instance_of_its_own_until_its_time_is_up(monkeypatch):
    """An instance of gigatoken has a lock, and keeps every word that it has met."""
    tokenizer, both_inside, used = trained(decoder=decoders.Fuse()), threading.Barrier(2), []
    clock, texts = threading.local(), ["tokenizer" * 3, "\1\2\3\4"]
    monkeypatch.setattr(fast, "time", Mock(thread_time=lambda: getattr(clock, "now", 0)))
    data, encode_batch = fl.tokenize(texts, tokenizer), gigatoken.Tokenizer.encode_batch

    def slowly(instance, documents, parallel):
        used.append(instance)
        both_inside.wait(HANG_SECONDS)
        clock.now = getattr(clock, "now", 0) + seconds
        return encode_batch(instance, documents, parallel=parallel)

    monkeypatch.setattr(gigatoken.Tokenizer, "encode_batch", slowly)
    # Two calls at a time, on a row, for so many seconds; and the instances used by then.
    calls = (0, 0.1, 2), (0, 1000, 2), (0, 0.1, 4), (1, 0.1, 4), (0, 0, 6)
    with ThreadPoolExecutor(2) as pool:
        for row, seconds, instances in calls:  # noqa: B007
            found = list(pool.map(data.__getitem__, [row, row]))
            assert found == [tokenizer.encode(texts[row]).ids] * 2
            assert len(set(map(id, used))) == instances


def test_threads_share_an_instance_until_encoding_outweighs_loading(monkeypatch):
    loads, clock, load = [], Mock(now=0), gigatoken.Tokenizer.from_json

    def timed_load(source):
        clock.now += 1
        loads.append(source)
        return load(source)

    monkeypatch.setattr(fast, "time", Mock(thread_time=lambda: clock.now))
    monkeypatch.setattr(fast, "_LONGEST_WAIT_SECONDS", HANG_SECONDS)
    monkeypatch.setattr(gigatoken.Tokenizer, "from_json", timed_load)
    tokenizer, text = trained(decoder=decoders.Strip()), "tokenizer " * 20_000
    data = fl.tokenize([text], tokenizer)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(data.__getitem__, [0] * 16)) == [tokenizer.encode(text).ids] * 16
    assert len(loads) == 1


def test_the_kernel_keeps_only_utf8_and_checks_its_arguments():
    rows = [
        b"ok",
        b"",
        b"\xff",
        b"caf\xc3",
        b"\xa9",
        b"\xc0\x80",
        b"\xed\xa0\x80",
        b"\xf4\x90\x80\x80",
    ]
    rows += [each.encode() for each in ("12345678\xe9", "\u0295", "\u4f60\U0001f600", "\U00010940")]
    data, lengths = np.frombuffer(b"".join(rows), np.uint8), np.array(list(map(len, rows)))
    starts = lengths.cumsum() - lengths
    joined, kept = _native.join_documents(data, starts, lengths, fast.ALLOWED)
    assert kept.tolist() == [0, 8, 10]
    assert joined.rstrip(b"\xff").split(b"\xff") == [rows[n] for n in kept]
    for wrong in (
        (starts + 1, lengths, fast.ALLOWED),
        (starts, -lengths, fast.ALLOWED),
        (starts, lengths, data),
    ):
        with pytest.raises(ValueError):
            _native.join_documents(data, *wrong)


SAMPLING = ["dropout", "alpha"] if hasattr(models.Unigram, "alpha") else ["dropout"]


@pytest.mark.parametrize("name", SAMPLING)
def test_a_tokenizer_that_draws_is_refused(name):
    tokenizer = trained() if name == "dropout" else SLOW["Unigram"]()
    setattr(tokenizer.model, name, 1e-9)
    with pytest.raises(ValueError, match="draws its ids at random"):
        fl.tokenize(fl.source(["a"]), tokenizer)


def test_a_name_neither_pads_nor_truncates(tmp_path):
    tokenizer = with_call("enable_truncation", max_length=3)
    tokenizer.enable_padding(length=3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert compared(trained(), 50, given=tmp_path) > 0.6


def test_a_later_change_of_the_tokenizer_has_no_effect():
    tokenizer = trained(normalizer=normalizers.Lowercase())
    data, right = fl.tokenize(fl.source(["The x"]), tokenizer), tokenizer.encode("The x").ids
    tokenizer.add_tokens(["he x"])
    assert data[0] == right != tokenizer.encode("The x").ids


@pytest.mark.parametrize("name", MODELS)
def test_real_tokenizers(name):
    folder = downloaded(name)
    share = compared(Tokenizer.from_file(f"{folder}/tokenizer.json"), 500, True, given=name)
    assert share > 0.6 if name in BYTE_LEVEL else share == 0
