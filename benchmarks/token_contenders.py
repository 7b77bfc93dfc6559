"""Each way to get packed rows of three mixed sources."""

import itertools
from collections.abc import Iterable
from typing import Any

import corpora
import numpy as np
from contenders import Epoch

import feedline as fl

LENGTH, ROWS, DOCUMENTS = 2048, 2048, 80_000
WEIGHTS = (0.6, 0.3, 0.1)


def three_sources(scale: int = 1) -> list[fl.Ragged]:
    rows = corpora.token_rows(3 * DOCUMENTS, LENGTH)
    starts = range(0, len(rows), DOCUMENTS)
    return [fl.Ragged.from_list(rows[start : start + DOCUMENTS] * scale) for start in starts]


def _epoch_size(texts: list[fl.Ragged]) -> int:
    return ROWS * len(texts[0]) // DOCUMENTS


def mixed(texts: list[fl.Ragged]) -> Any:
    folder = corpora.made(f"{len(texts[0])}-tokens", lambda path: path.mkdir())
    packed = {
        str(n): fl.arrays(text).cache(folder / f"{n}.cache").pack(LENGTH)
        for n, text in enumerate(texts)
    }
    return fl.mix(packed, dict(zip(packed, WEIGHTS)), _epoch_size(texts))


def copying(texts: list[fl.Ragged], batch_size: int) -> Epoch:
    """No loader: finished batches, copied into one reused buffer."""
    rng = np.random.default_rng(0)
    shape = _epoch_size(texts) // batch_size, 3, batch_size, LENGTH
    finished = rng.integers(0, 2**31, shape, np.int32)
    out = np.empty_like(finished[0])
    fields = tuple(out)

    def epoch() -> Iterable[Any]:
        for index in rng.permutation(len(finished)).tolist():
            np.copyto(out, finished[index])
            yield fields

    return epoch


class _Documents:
    def __init__(self, text: fl.Ragged) -> None:
        self.values, self.offsets = text.values, text.offsets.tolist()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Any:
        return {"tokens": self.values[self.offsets[index] : self.offsets[index + 1]]}


def grain(texts: list[fl.Ragged], batch_size: int, mode: str) -> Epoch:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    sources = [grain.MapDataset.source(_Documents(text)).shuffle(seed=0).repeat() for text in texts]
    threads = 2 if mode == "2 threads" else 0
    documents = grain.MapDataset.mix(sources, WEIGHTS).to_iter_dataset(
        grain.ReadOptions(threads, 32 * threads)
    )
    rows = grain.experimental.ConcatThenSplitIterDataset(
        documents, length_struct={"tokens": LENGTH}
    )
    batches = rows.batch(batch_size)
    if mode == "2 processes":
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(2, per_worker_buffer_size=2))
    iterator = iter(batches)
    return lambda: itertools.islice(iterator, _epoch_size(texts) // batch_size)
