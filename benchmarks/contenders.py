"""Each loader, set up as its documentation advises. All give a function that runs one epoch."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Epoch = Callable[[], Iterable[Any]]


def feedline(data: Any, batch_size: int, **options: Any) -> Epoch:
    import feedline as fl

    return fl.Loader(data, batch_size, shuffle=True, **options).__iter__


def plain_loop(x: Any, y: Any, batch_size: int) -> Epoch:
    rng = np.random.default_rng(0)

    def epoch() -> Iterable[Any]:
        order = rng.permutation(len(x))
        for start in range(0, len(x), batch_size):
            ids = order[start : start + batch_size]
            yield x[ids], y[ids]

    return epoch


def pytorch(data: Any, batch_size: int, workers: int, collate: Any = None) -> Epoch:
    from torch.utils.data import DataLoader

    return DataLoader(
        data,
        batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=collate,
    ).__iter__


def pytorch_padded(rows: list[Any], batch_size: int, workers: int) -> Epoch:
    import torch

    def pad(samples: list[Any]) -> Any:
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)

    return pytorch(list(map(torch.from_numpy, rows)), batch_size, workers, pad)


def pad_with_numpy(samples: list[Any]) -> Any:
    batch = np.zeros((len(samples), max(map(len, samples))), samples[0].dtype)
    for row, sample in zip(batch, samples):
        row[: len(sample)] = sample
    return batch


def grain(data: Any, batch_size: int, mode: str, batch_fn: Any = None) -> Epoch:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(data).shuffle(seed=0).batch(batch_size, batch_fn=batch_fn)
    threads = 2 if mode == "2 threads" else 0
    endless = batches.repeat().to_iter_dataset(grain.ReadOptions(threads, 2 * threads))
    if mode == "2 processes":
        endless = endless.mp_prefetch(grain.MultiprocessingOptions(2, per_worker_buffer_size=2))
    iterator = iter(endless)
    return lambda: itertools.islice(iterator, len(batches))


def mlx(samples: list[dict[str, Any]], batch_size: int, mode: str, transform: Any = None) -> Epoch:
    import mlx.data

    buffer = mlx.data.buffer_from_vector(samples)
    if transform:
        buffer = buffer.sample_transform(transform)

    def epoch() -> Iterable[Any]:
        batches = buffer.shuffle().batch(batch_size)
        if mode == "no prefetch":
            return batches.to_stream()
        if mode == "ordered prefetch":
            return batches.ordered_prefetch(8, 2)
        return batches.to_stream().prefetch(8, 2)

    return epoch


def mlx_from_getitem(data: Any, batch_size: int, mode: str) -> Epoch:
    def read(sample: dict[str, Any]) -> dict[str, Any]:
        x, y = data[int(sample["index"])]
        return {"x": x, "y": int(y)}

    return mlx([{"index": index} for index in range(len(data))], batch_size, mode, read)
