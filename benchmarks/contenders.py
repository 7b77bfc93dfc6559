"""Each loader, set up as its documentation advises. All give a function that runs one epoch."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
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


def memcpy(x: Any, y: Any, batch_size: int) -> Epoch:
    """No loader: one thread copies rows in order, into a buffer that stays in its cache."""
    out = np.empty_like(x[:batch_size])
    spans = [slice(start, start + batch_size) for start in range(0, len(x), batch_size)]
    copies = [(out[: len(x[span])], x[span], y[span]) for span in spans]

    def epoch() -> Iterable[Any]:
        for target, rows, labels in copies:
            target[...] = rows
            yield target, labels

    return epoch


def pytorch(
    data: Any, batch_size: int, workers: int, collate: Any = None, stand_in: bool = False
) -> Epoch:
    if stand_in:
        from feedline.compat.torch import DataLoader
    else:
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


def pytorch_iterable(data: Any, batch_size: int, workers: int) -> Epoch:
    from torch.utils.data import DataLoader, IterableDataset, get_worker_info

    class Sharded(IterableDataset[Any]):
        def __iter__(self) -> Any:
            worker = get_worker_info()
            return data.read(worker.id, worker.num_workers) if worker else data.read()

    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return DataLoader(Sharded(), batch_size, **options).__iter__


def paddle(data: Any, batch_size: int, mode: str, through_feedline: bool = False) -> Epoch:
    import paddle

    from feedline.compat.paddle import PyReader

    paddle.enable_static()
    x, y = paddle.static.data("x", [-1, 16], "float32"), paddle.static.data("y", [-1], "int64")
    reader = (PyReader if through_feedline else paddle.base.io.PyReader)([x, y], capacity=64)
    if mode == "samples":
        reader.decorate_sample_generator(data.read, batch_size, places=paddle.CPUPlace())
    else:
        lists = paddle.batch(data.read, batch_size)
        reader.decorate_sample_list_generator(lists, places=paddle.CPUPlace())
    return lambda: (feeds[0] for feeds in reader())


def bare(data: Any, batch_size: int) -> Epoch:
    """No loader: two processes each read half an epoch, and send it back in one message."""
    pool, rng = multiprocessing.Pool(2), np.random.default_rng(0)

    def epoch() -> Iterable[Any]:
        halves = np.split(rng.permutation(len(data)), 2)
        for x, y in pool.starmap(_read_all, [(data, half.tolist()) for half in halves]):
            for start in range(0, len(y), batch_size):
                yield x[start : start + batch_size], y[start : start + batch_size]

    return epoch


def _read_all(data: Any, ids: list[int]) -> tuple[Any, ...]:
    return tuple(map(np.array, zip(*map(data.__getitem__, ids))))


def pad_with_numpy(samples: Sequence[Any]) -> Any:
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


def mlx(samples: list[dict[str, Any]], batch_size: int, mode: str, change: Any = None) -> Epoch:
    import mlx.data

    buffer = mlx.data.buffer_from_vector(samples)
    if change:
        buffer = change(buffer)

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

    samples = [{"index": index} for index in range(len(data))]
    return mlx(samples, batch_size, mode, lambda buffer: buffer.sample_transform(read))
