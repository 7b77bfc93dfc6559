"""The corpora of the language benchmarks, made from an English dictionary."""

import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import corpora
import numpy as np

WEIGHTS = {"first": 0.5, "second": 0.3, "third": 0.2}
SHARDS, CHATS, LENGTH = 4, 30_000, 2048


@functools.cache
def _paragraphs() -> list[str]:
    return list(filter(None, (" ".join(each.split()) for each in corpora.paragraphs())))


def _documents(seed: int) -> Iterator[str]:
    """Runs of paragraphs, about 3 KB on average and long-tailed, as web pages are."""
    rng = np.random.default_rng(seed)
    remaining = iter(_paragraphs())
    while run := list(itertools.islice(remaining, 1 + int(rng.lognormal(2.6, 1)))):
        yield "\n".join(run)


def documents() -> Path:
    """A folder of zstd JSON Lines files for each source."""

    def make(folder: Path) -> None:
        import pyarrow as pa

        for seed, name in enumerate(WEIGHTS):
            (folder / name).mkdir(parents=True)
            lines = [json.dumps({"text": text}) + "\n" for text in _documents(seed)]
            np.random.default_rng(seed).shuffle(lines)
            for shard in range(SHARDS):
                with pa.CompressedOutputStream(
                    folder / f"{name}/{shard}.jsonl.zst", "zstd"
                ) as file:
                    file.write("".join(lines[shard::SHARDS]).encode())

    return corpora.made("language-documents", make)


def texts(count: int) -> list[str]:
    return list(itertools.islice(_documents(0), count))


def whole_text() -> str:
    return "\n".join(_paragraphs())


def chats() -> Path:
    """Tokenised conversations, saved by `datasets`. Only every second turn has labels."""

    def make(folder: Path) -> None:
        import datasets

        rng, rows = np.random.default_rng(0), []
        words = np.concatenate(corpora.token_rows(100_000)) % 49_152
        for _ in range(CHATS):
            turns = rng.lognormal(4.2, 0.8, 2 * rng.integers(1, 5)).astype(int) + 1
            is_reply = (np.arange(len(turns)) % 2).repeat(turns)[:LENGTH]
            ids = words[rng.integers(len(words) - LENGTH) :][: len(is_reply)]
            rows.append({"input_ids": ids, "labels": np.where(is_reply, ids, -100)})
        datasets.Dataset.from_list(rows).save_to_disk(folder / "saved")

    return corpora.made("language-chats", make)
