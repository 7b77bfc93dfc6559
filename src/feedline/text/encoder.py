"""Gives a tokenizer's ids for a column of text, by the fastest way that is exact."""

import contextlib
import hashlib
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from feedline.batch.columns import Slices, offsets_of
from feedline.common import checks
from feedline.common.tensors import Array, Ids
from feedline.text import fast, loading

# Saved states record a hash of these texts' ids, so they never change.
_SAMPLE = (
    "",
    "The tokenizer's ids, as they'll ALWAYS be:  1234567.89 (or -0x1F)...\r\n\r\n\tdone ",
    "Cafe\u0301 Stra\xdfe \ufb01n \xbd\xa0\u0416\u0443 \u4f60\u597d \u0915\u093f \U0001f600\0",
)
_DECIDING = "normalizer piece_normalizer pre_tokenizer added_tokens truncation padding"
_shared: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
T = TypeVar("T")
Blame = Callable[[int, Exception], Exception]
"""Gives the error to raise for that of a row."""


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, check_circular=False).encode()).hexdigest()[:32]


def _sampled(encode: loading.Encode, texts: Iterable[str] = _SAMPLE) -> list[list[int]]:
    return [list(map(int, encode(text))) for text in texts]


class Encoder:
    """Calls the user's tokenizer for each text. It may run any Python code."""

    user_code = True
    _dtype: Any = np.int64

    def __init__(self, tokenizer: Any, special: bool) -> None:
        self.tokenizer, self._special = tokenizer, special
        self._encode = loading.own_encoding(tokenizer, special)
        vocabulary = sorted(tokenizer.get_vocab().items())
        self.digest = _digest(type(tokenizer).__name__, vocabulary, _sampled(self._encode))

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoder, (self.tokenizer, self._special)

    def encode(self, texts: Slices, blame: Blame) -> Slices:
        ids, lengths = self._encode_each(texts, np.arange(len(texts)), blame)
        return Slices((ids,), offsets_of(lengths)[:-1], lengths, "python")

    def _encode_each(self, texts: Slices, rows: Ids, blame: Blame) -> tuple[Array, Ids]:
        picked, found = texts.pick(rows), [np.empty(0, self._dtype)]
        picked.form = "bytes"
        for row, text in zip(rows.tolist(), picked.values()):
            try:
                found.append(np.asarray(self._encode(text.decode()), self._dtype))
            except (ImportError, MemoryError):
                raise
            except Exception as error:
                raise blame(row, error) from error
        return np.concatenate(found), np.fromiter(map(len, found[1:]), np.int64, len(rows))


class NativeEncoder(Encoder):
    """A private copy of a tokenizer that its tokenizer.json describes in full."""

    user_code = False

    def __init__(self, source: str, special: bool, splits_special: bool, copy: Any = None) -> None:
        """`copy` is the tokenizer of that `source`, if there is one that the user cannot change."""
        self._made_from, spec = (source, special, splits_special), json.loads(source)
        tokenizer = copy or loading.exact_copy(source, spec["model"], splits_special)
        self._encode = loading.native_encoding(tokenizer, special)
        self.sample = _sampled(self._encode)
        # The sample shows all that the post-processor does.
        model = {key: value for key, value in spec["model"].items() if value}
        parts = [spec.get(key) for key in _DECIDING.split()]
        self.digest = _digest(parts, model, splits_special, self.sample)
        vocab = model.get("vocab", {})
        known = [*(vocab.values() if isinstance(vocab, dict) else [len(vocab)])]
        known += [token["id"] for token in spec["added_tokens"]]
        known += itertools.chain(*self.sample)
        self._dtype = np.uint16 if max(known, default=0) < 2**16 else np.uint32
        self._fast = fast.encoder_of(source, spec, splits_special)
        if self._fast and not self._fast.agrees(*self._trial(tokenizer, spec), self.sample[0]):
            checks.warn("gigatoken gave other ids than the tokenizer, so the slower tokenizer runs")
            self._fast = None

    def _trial(self, tokenizer: Any, spec: dict[str, Any]) -> tuple[Slices, list[list[int]]]:
        """Some texts and their ids. They have words from all over the vocabulary."""
        size = len(spec["model"]["vocab"])
        ids = [*range(0, size, 1 + size // 512)]
        texts = [f"a {token['content']} b" for token in spec["added_tokens"][-64:]]
        texts += [*_SAMPLE, "0", *(tokenizer.decode(ids[n::64]) for n in range(64))]
        return Slices.from_strings(texts, "str"), _sampled(self._encode, texts)

    def __reduce__(self) -> tuple[Any, ...]:
        return _once, (NativeEncoder, *self._made_from)

    def encode(self, texts: Slices, blame: Blame) -> Slices:
        if self._fast is None:
            return super().encode(texts, blame)
        rows, found = self._fast.encode(texts)
        ids = found.flat.astype(self._dtype, copy=False)
        if len(rows) == len(texts):
            return Slices((ids,), found.starts, found.lengths, "python")
        starts, lengths = np.empty((2, len(texts)), np.int64)
        assert found.lengths is not None
        starts[rows], lengths[rows] = found.starts, found.lengths
        others = np.delete(np.arange(len(texts)), rows)
        more, lengths[others] = self._encode_each(texts, others, blame)
        starts[others] = len(ids) + offsets_of(lengths[others])[:-1]
        return Slices((np.concatenate([ids, more]),), starts, lengths, "python")


def _once(make: Callable[..., T], *arguments: Any) -> T:
    """The sources of a mix share an encoder, as do the jobs that a worker is sent."""
    key = make, arguments
    found: T = _shared.get(key) or _shared.setdefault(key, make(*arguments))
    return found


def _of_file(source: str, special: bool) -> Encoder:
    _steady_sample(tokenizer := loading.parse(source), special)
    return NativeEncoder(tokenizer.to_str(), special, False, tokenizer)


def _steady_sample(tokenizer: Any, special: bool) -> list[list[int]]:
    """The ids of the sample texts. It refuses a tokenizer that might give others next time."""
    encode = loading.own_encoding(tokenizer, special)
    sample, model = _sampled(encode), getattr(loading.native_part(tokenizer), "model", None)
    if any(getattr(model, name, 0) for name in ("dropout", "alpha")) or sample != _sampled(encode):
        raise ValueError(
            "the tokenizer draws its ids at random, so a run could not be repeated or resumed. "
            "Set its model's dropout or alpha to None"
        )
    return sample


def encoder_of(tokenizer: Any, special: bool) -> Encoder:
    if isinstance(tokenizer, str | os.PathLike):
        return _once(_of_file, loading.read(tokenizer), special)
    # The sample also clears the padding and truncation that transformers kept from its last call.
    sample = _steady_sample(tokenizer, special)
    native, source = loading.native_part(tokenizer), None
    with contextlib.suppress(Exception):  # A part that is written in Python has no JSON.
        source = native.to_str()
    if source:
        splits_special = getattr(native, "encode_special_tokens", False)
        copy = _once(NativeEncoder, source, special, splits_special)
        if copy.sample == sample:
            return copy
    return Encoder(tokenizer, special)
