"""Seeded texts on which tokenizers tend to differ, and a comparison with a tokenizer's own ids."""

import contextlib
import os
import random
from unittest import mock

import pytest

import feedline as fl
from feedline.text import encoder

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
"""FUZZ_SCALE=100 multiplies the texts by that, and tries every character."""
MODELS = [
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "EleutherAI/pythia-70m",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
BYTE_LEVEL = MODELS[:3]
_WORDS = "the The THE tokenizer camelCase McDonald a I x 0 12 345 67890 3.14 ... ?! -- / // _ < > |"
_ENDINGS = "' 's 'S 't 'll 'LL 'Re 've 'm 'd '\u017f \u2019s"
_PIECES = [
    *_WORDS.split(),
    *_ENDINGS.split(),
    *[" "] * 12,
    *["  ", "   ", "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\0", "\x7f"],
    *"\x0b\x0c\x1c\x1f\x85\xa0\xad\u1680\u180e\u2000\u2009\u200b\u200d\u2028\u202f\u3000\ufeff",
    *"\xe9\xdf\xb2\xbd\u0120\u0130\u01c5\u02b0\u0301\u0323\u0338\u0345\u0663\u2167\u212b\ufb01\ufffd",
    *[
        "\u4f60\u597d",
        "\u3053\u30ab",
        "\ud55c",
        "\u1112\u1161\u11ab",
        "\u0915\u093f",
        "\u0416\u0443",
    ],
    *["\U0001f600", "\U0001f468\u200d\U0001f469", "\u2764\ufe0f", "\U0001d400", "\U00020000"],
]


def odd_texts(count, added=(), seed=0):
    """Mixtures of words, spaces, marks, any characters, and whole and broken `added` tokens."""
    rng = random.Random(seed)

    def piece():
        kind = rng.random()
        if kind < 0.04:
            code = rng.randrange(rng.choice([0x80, 0x800, 0x3000, 0x10000, 0x20000, 0x110000]))
            return "?" if 0xD800 <= code < 0xE000 else chr(code)
        if kind < 0.08 and added:
            token = rng.choice(added)
            return rng.choice([token, token, token[:-1], token[1:]])
        return rng.choice(_PIECES) * (rng.randrange(80) if kind > 0.99 else 1)

    sizes = (rng.choice([0, 1, 2, 3, 5, 8, 13, 30, 80]) for _ in range(count * SCALE))
    return ["".join(piece() for _ in range(size)) for size in sizes]


@contextlib.contextmanager
def slow_rows():
    """Gives a list of how many rows each call left to the tokenizer itself."""
    counts, encode_each = [], encoder.Encoder._encode_each

    def counting(self, texts, rows, blame):
        counts.append(len(rows))
        return encode_each(self, texts, rows, blame)

    with mock.patch.object(encoder.Encoder, "_encode_each", counting):
        yield counts


def fast_share(tokenizer, texts, own, special=False):
    """Requires the ids `own(text)` for each text. Returns the share that gigatoken encoded."""
    data = fl.tokenize(fl.source(texts), tokenizer, add_special_tokens=special)
    with slow_rows() as counts:
        found = list(data)
    assert len(found) == len(texts)
    for text, ids in zip(texts, found):
        assert ids == own(text), ascii(text[:300])
    return 1 - sum(counts) / len(texts)


def downloaded(name):
    """The folder of a model's tokenizer."""
    hub = pytest.importorskip("huggingface_hub")
    for offline in True, False:
        with contextlib.suppress(Exception):
            for file in "config.json", "tokenizer_config.json", "tokenizer.json":
                path = hub.hf_hub_download(name, file, local_files_only=offline)
            return os.path.dirname(path)
    pytest.skip(f"{name} cannot be downloaded")
