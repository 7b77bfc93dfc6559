"""Finds a tokenizer by name, and calls the tokenizers of Hugging Face's libraries in one way."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from feedline.common import checks

_EXTRA = "'feedline[tokens]'"
Encode = Callable[[str], Any]
"""Gives a text's ids, as a list or an array."""


def tokenizers() -> Any:
    return checks.needs("tokenizers", "fl.tokenize", _EXTRA)


def read(name: str | os.PathLike[str]) -> str:
    """The tokenizer.json of a file, a folder or a model on the hub."""
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            path /= "tokenizer.json"
        elif isinstance(name, str) and not (path.exists() or path.suffix == ".json"):
            hub = checks.needs("huggingface_hub", "fl.tokenize", _EXTRA)
            path = Path(hub.hf_hub_download(name, "tokenizer.json"))
        return path.read_text("utf-8")
    except Exception as error:
        error.add_note(
            f"fl.tokenize looked for the tokenizer.json of {os.fspath(name)!r}. If the model has "
            "none, pass the tokenizer that transformers' AutoTokenizer loads"
        )
        raise


def parse(source: str) -> Any:
    """As in transformers, the padding and truncation that a file holds are turned off."""
    tokenizer = tokenizers().Tokenizer.from_str(source)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0
        tokenizer.padding = tokenizer.truncation = None
    else:
        tokenizer.no_padding()
        tokenizer.no_truncation()
    return tokenizer


def exact_copy(source: str, model: dict[str, Any], splits_special: bool) -> Any:
    """The tokenizer whose `to_str` gave `source`. `model` is that part of it, parsed."""
    tokenizer = tokenizers().Tokenizer.from_str(source)
    if model["type"] == "Unigram":
        # The library's parser may change a score's last bit, which decides ties.
        scores, fallback = list(map(tuple, model["vocab"])), model.get("byte_fallback", False)
        tokenizer.model = tokenizers().models.Unigram(scores, model["unk_id"], fallback)
    if splits_special:
        tokenizer.encode_special_tokens = True
    return tokenizer


def _is_from_transformers(tokenizer: Any) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(tokenizer, library.PreTrainedTokenizerBase)


def own_encoding(tokenizer: Any, special: bool) -> Encode:
    """What the tokenizer gives for one text. This defines the right ids."""
    if _is_from_transformers(tokenizer):
        return lambda text: tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
    if not any(kind.__module__.partition(".")[0] == "tokenizers" for kind in type(tokenizer).mro()):
        raise TypeError(
            "tokenizer must be one of tokenizers or transformers, or its name or path, not "
            f"{checks.brief(tokenizer)}. Call any other in a map"
        )
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda text: compiled.encode(text, add_special_tokens=special).ids


def native_encoding(tokenizer: Any, special: bool) -> Encode:
    """`own_encoding` for a `tokenizers.Tokenizer`, on the calling thread and without the GIL."""
    if hasattr(tokenizer, "compile"):
        encode = tokenizer.compile().encode
        return lambda text: np.from_dlpack(encode(text, add_special_tokens=special).ids_dlpack)
    # `encode` holds the GIL, and a longer batch would go to the library's pool of threads.
    return lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids


def native_part(tokenizer: Any) -> Any:
    """The object of the `tokenizers` library that does all of the work, if one does."""
    if not _is_from_transformers(tokenizer):
        return tokenizer if type(tokenizer).__module__.partition(".")[0] == "tokenizers" else None
    base = sys.modules["transformers"].PreTrainedTokenizerFast
    methods = "__call__", "_encode_plus", "_batch_encode_plus"
    if all(getattr(type(tokenizer), name, None) is getattr(base, name, None) for name in methods):
        return tokenizer.backend_tokenizer
    return None
