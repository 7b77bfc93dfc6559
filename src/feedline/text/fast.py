"""Encodes with gigatoken, for the tokenizers and documents on which it gives Hugging Face's ids.

The rules were found by comparing the two, as `tests/text/test_exact.py` does.
"""

import importlib.metadata
import queue
import time
from typing import Any

import numpy as np

from feedline import _native
from feedline.batch.columns import Slices, offsets_of
from feedline.common.tensors import Array, Ids

_VERSION = "0.10."
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "Llama 3": _WORDS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "Qwen 2": _WORDS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "Qwen 3.5": _WORDS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES,
    "o200k": "".join(
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    )
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _SPACES,
}
"""The patterns that may split the text into words, besides GPT-2's."""

# The libraries know different versions of Unicode, so recent letters and marks are left out. So are
# the rare scripts past U+FFFF, and the three characters that NFC turns into ASCII.
_LEFT_OUT = (
    "295 37E 7FD 88F 897-89F 8CA-8D3 9FE C3C C5C CDC CF3 D3B-D3C EBA ECE 1715 1ABF-1AFF 1C89-1C8F "
    "1DF6-1DFA 1FEF 212A A7CB-A7F1 A82C "
    "10000-1D3FF 1D800-1EFFF 1FC00-1FFFF 2A6E0-DFFFF E01F0-10FFFF"
)
ALLOWED = np.ones(0x110000, np.uint8)
"""For each code point, whether gigatoken may see it."""
for _span in (each.split("-") for each in _LEFT_OUT.split()):
    ALLOWED[int(_span[0], 16) : int(_span[-1], 16) + 1] = 0

# A byte-level vocabulary writes each byte as one of these characters.
_BYTES = set(map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]))
_UTF8_BYTES = _BYTES - set(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))
# An instance keeps every word that it meets, and new words are what takes its time. So it is
# dropped after some CPU time: enough that loading the next one, under the GIL, costs little.
_LEAST_LIFE_SECONDS, _LIFE_IN_LOADS = 0.5, 30
# For the same reason, threads share the instances until encoding has taken this many times as long
# as loading. The wait for one is limited, since a forked child never gets a borrowed one back.
_WORK_IN_LOADS, _LONGEST_WAIT_SECONDS = 4, 1.0
# Text that falls into short tokens has few known words, so its time counts several times.
_ODD_TOKENS_PER_BYTE, _ODD_WEIGHT = 0.45, 9


def _suits(spec: dict[str, Any]) -> bool:
    """Whether gigatoken is installed, and is known to match all parts of this tokenizer.json."""
    model, added = spec["model"], {token["content"] for token in spec["added_tokens"]}
    changes_ids = ("byte_fallback", "continuing_subword_prefix", "end_of_word_suffix")
    if spec["version"] != "1.0" or model["type"] != "BPE" or any(map(model.get, changes_ids)):
        return False
    if spec["truncation"] or spec["padding"] or not _splits_alike(spec["pre_tokenizer"]):
        return False
    is_nfc = spec["normalizer"] == {"type": "NFC"}
    if not is_nfc and spec["normalizer"] not in (None, {"type": "Sequence", "normalizers": []}):
        return False
    # gigatoken would take a word for an added token where NFC or a prefixed space has made it one.
    prefixes = spec["pre_tokenizer"].get("add_prefix_space")
    if any((is_nfc and not text.isascii()) or (prefixes and text[0] == " ") for text in added):
        return False
    vocab, merges = model["vocab"], model["merges"]
    if set("".join(vocab.keys() - added)) - _BYTES or _UTF8_BYTES - vocab.keys():
        return False
    if len(set(vocab.values())) < len(vocab) or len(set(map(" ".join, merges))) < len(merges):
        return False
    installed = importlib.metadata.distributions(name="gigatoken")
    return next((each.version for each in installed), "").startswith(_VERSION)


def _splits_alike(splitter: dict[str, Any] | None) -> bool:
    match splitter:
        case {"type": "ByteLevel", "use_regex": True}:
            return True
        case {
            "pretokenizers": [
                {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False},
            ]
        }:
            return pattern in PATTERNS.values()
    return False


def _doubtful_ids(spec: dict[str, Any], splits_special: bool) -> list[int]:
    """The added tokens that the tokenizer may not find where gigatoken does."""
    added = spec["added_tokens"]
    # The tokenizer looks for normalized tokens in a second pass, and gigatoken for all in one.
    has_two_passes = spec["normalizer"] or not all(token["normalized"] for token in added)
    # That makes no difference to a run of spaces, unless a token of the first pass has a space.
    is_spaced = any(not token["normalized"] and " " in token["content"] for token in added)
    return [
        token["id"]
        for token in added
        if any(map(token.get, ("single_word", "lstrip", "rstrip")))
        or (token["special"] and splits_special)
        or (token["normalized"] and has_two_passes and (is_spaced or token["content"].strip(" ")))
    ]


class FastEncoder:
    """gigatoken on the calling thread. An instance has a lock, so each caller borrows its own."""

    def __init__(self, source: str, doubtful: list[int]) -> None:
        import awkward  # noqa: F401  Without it, gigatoken would give an array for each document.
        import gigatoken

        self._gigatoken, self._source, self._doubtful = gigatoken, source, doubtful
        self._loading_seconds = self._encoding_seconds = 0.0
        self._idle = queue.SimpleQueue[tuple[Any, float]]()
        self._idle.put(self._load())
        self._before, self._after = list[int](), list[int]()

    def _load(self) -> tuple[Any, float]:
        """A new instance, and the CPU seconds for which to use it."""
        began = time.thread_time()
        instance = self._gigatoken.Tokenizer.from_json(self._source)
        self._loading_seconds += (seconds := time.thread_time() - began)
        return instance, max(_LEAST_LIFE_SECONDS, _LIFE_IN_LOADS * seconds)

    def agrees(self, texts: Slices, right: list[list[int]], added: list[int]) -> bool:
        """Whether the texts get the right ids. It finds where the ids `added` to each text go."""
        for cut in range(len(added) + 1):
            self._before, self._after = added[:cut], added[cut:]
            rows, ids = self.encode(texts)
            if [each.tolist() for each in ids.values()] == [right[row] for row in rows]:
                return len(rows) > 0
        return False

    def encode(self, texts: Slices) -> tuple[Ids, Slices]:
        """The rows whose ids are certain, and those ids."""
        assert texts.lengths is not None
        data, starts = texts.arrays[0], texts.starts
        if len(texts.arrays) > 1 or not data.flags.c_contiguous:
            data, starts = texts.joined(), offsets_of(texts.lengths)[:-1]
        joined, rows = _native.join_documents(data, starts, texts.lengths, ALLOWED)
        ids, offsets = self._encode_joined(joined)
        certain: Any = slice(None)
        if self._doubtful:
            places = np.flatnonzero(np.isin(ids, self._doubtful))
            certain = np.delete(np.arange(len(rows)), offsets.searchsorted(places, "right") - 1)
        if added := self._before + self._after:
            places = np.stack([offsets[:-1], offsets[1:]], 1)
            places = places.repeat([len(self._before), len(self._after)], 1)
            ids = np.insert(ids, places.ravel(), np.tile(added, len(rows)))
            offsets = offsets + len(added) * np.arange(len(offsets))
        return rows[certain], Slices.from_offsets(ids, offsets).pick(certain)

    def _encode_joined(self, joined: bytes) -> tuple[Array, Ids]:
        must_share = self._encoding_seconds < _WORK_IN_LOADS * self._loading_seconds
        try:
            instance, life = self._idle.get(must_share, _LONGEST_WAIT_SECONDS)
        except queue.Empty:
            instance, life = self._load()
        began, documents = time.thread_time(), self._gigatoken.BytesSource(joined, b"\xff")
        layout = instance.encode_batch(documents, parallel=False).layout
        is_odd = layout.content.length > _ODD_TOKENS_PER_BYTE * len(joined)
        seconds = (time.thread_time() - began) * (_ODD_WEIGHT if is_odd else 1)
        self._encoding_seconds += seconds
        if life > seconds:
            self._idle.put((instance, life - seconds))
        return layout.content.data, layout.offsets.data


def encoder_of(source: str, spec: dict[str, Any], splits_special: bool) -> FastEncoder | None:
    """For the text of a tokenizer.json, and its parsed form. None if gigatoken might differ."""
    return FastEncoder(source, _doubtful_ids(spec, splits_special)) if _suits(spec) else None
