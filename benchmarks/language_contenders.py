"""Each way to get the language benchmarks' batches. A function yields the batches of one epoch."""

import functools
import gc
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any

import language_data
import numpy as np
from language_data import LENGTH, WEIGHTS

import feedline as fl

ROWS, WINDOW, EOS = 8, 1024, 50256
TOKENIZER = os.environ.get("TOKENIZER", "openai-community/gpt2")
Batches = Callable[[], Iterator[Any]]


@functools.cache
def tokenizer() -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(TOKENIZER)


def wrapped_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=2**30)


def _ids(texts: list[str]) -> list[list[int]]:
    return [each.ids for each in tokenizer().encode_batch_fast(texts)]


def _count(texts: list[str]) -> int:
    return sum(map(len, _ids(texts)))


def bare(processes: int) -> Batches:
    """No loader: texts in memory go in, and lists of ids come out. It yields their number."""
    texts = language_data.texts(8192)
    groups = [texts[start : start + 128] for start in range(0, len(texts), 128)]

    def epoch() -> Iterator[int]:
        if not processes:
            yield from map(_count, itertools.cycle(groups))
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            yield from pool.imap_unordered(_count, groups * 20)

    return epoch


def stream_loader(**options: Any) -> fl.Loader:
    files = {name: fl.read(language_data.documents() / name, stream=True) for name in WEIGHTS}
    packed = {name: fl.tokenize(files[name], TOKENIZER).pack(LENGTH, eos=EOS) for name in files}
    return fl.Loader(fl.mix(packed, WEIGHTS), ROWS, shuffle=True, collate=fl.CausalLM(), **options)


def feedline_stream(workers: Any) -> Batches:
    """Every epoch is a first one: it loads the tokenizer, which has met no word yet."""

    def epoch() -> Iterator[Any]:
        gc.collect()  # Frees the last epoch's tokenizer, which would be shared.
        with stream_loader(framework="torch", workers=workers) as loader:
            yield from loader

    return epoch


def _tokenise_and_group(columns: dict[str, list[str]]) -> dict[str, Any]:
    """As in transformers' `run_clm.py`, which drops the tokens left over, but with NumPy."""
    joined = np.concatenate([np.array([*ids, EOS]) for ids in _ids(columns["text"])])
    return {"input_ids": list(joined[: len(joined) // LENGTH * LENGTH].reshape(-1, LENGTH))}


def datasets_stream(workers: int) -> Batches:
    import datasets
    from torch.utils.data import DataLoader

    def source(name: str) -> Any:
        files = sorted(map(str, (language_data.documents() / name).iterdir()))
        stream = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
        return stream.shuffle(0, buffer_size=WINDOW)

    # Documents are mixed before they are packed, since `interleave_datasets` would turn packed
    # rows into Python lists.
    mixed = datasets.interleave_datasets(list(map(source, WEIGHTS)), list(WEIGHTS.values()), 0)
    rows = mixed.map(_tokenise_and_group, batched=True, batch_size=256, remove_columns=["text"])
    return lambda: iter(DataLoader(rows, ROWS, num_workers=workers))


def _tokenise_one(sample: dict[str, str]) -> dict[str, Any]:
    return {"input_ids": np.array([*_ids([sample["text"]])[0], EOS])}


def zephon_stream(runner: str, parallelism: int, has_own_op: bool) -> Batches:
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    sources = [Dataset.from_path(name, str(language_data.documents() / name)) for name in WEIGHTS]
    loaded = wrapped_tokenizer()
    tokenising = {"add_attention_mask": False, "special_tokens": "eos", "parallelism": parallelism}

    def epoch() -> Iterator[Any]:
        work = StaticMixtureWorkSource(sources, WEIGHTS, shuffle_block_size=WINDOW)
        if has_own_op:
            pipeline = Pipeline(work).tokenize(loaded, field="text", **tokenising)
        else:
            pipeline = Pipeline(work).map_transform(_tokenise_one, parallelism=parallelism)
        pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap").batch(ROWS)
        for batch in pipeline.options(runner=runner, shutdown_mode="hard"):
            yield batch.to_training()

    return epoch


def _saved_chats() -> Any:
    import datasets

    return datasets.load_from_disk(language_data.chats() / "saved")


def feedline_chats() -> Batches:
    chats = fl.source(_saved_chats()).cache(language_data.chats() / "chats.cache", key="v1")
    rows = chats.pack(LENGTH, strategy="fit", carry={"labels": -100})
    collate = fl.CausalLM(flatten=True)
    return fl.Loader(rows, ROWS, shuffle=True, collate=collate, framework="torch").__iter__


def _flattened(collator: Any, samples: list[Any]) -> Any:
    """The collator makes NumPy arrays faster than tensors."""
    from torch.utils.data import default_convert

    return default_convert(collator(samples, "np"))


def datasets_chats(workers: int, format: str | None) -> Batches:
    from torch.utils.data import DataLoader
    from transformers import DataCollatorWithFlattening

    chats = _saved_chats()
    size = round(ROWS * LENGTH / np.mean([len(ids) for ids in chats[:2000]["input_ids"]]))
    collate = functools.partial(
        _flattened, DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    )
    options = {"num_workers": workers, "persistent_workers": workers > 0, "collate_fn": collate}
    return DataLoader(chats.with_format(format), size, shuffle=True, **options).__iter__
