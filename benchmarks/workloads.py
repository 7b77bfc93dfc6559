"""What is measured, who takes part, and the ratio that Feedline aims for."""

import functools
import itertools
import timeit
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import contenders
import corpora
import file_contenders as files
import image_contenders as images
import image_recipes as recipes
import numpy as np
import token_contenders as tokens
from contenders import Epoch
from user_datasets import LargeImages, PurePython, Rows, SmallSamples

import feedline as fl
from feedline.compat.chainer import concat_examples

FEEDLINE = "Feedline"
FIXED, STAND_IN = "fixed settings", "Feedline's DataLoader"
MEMCPY, BARE, COPYING, PLAIN_RAGGED = "memcpy", "no loader", "copying the output", "plain batches"
NOT_PEERS = {FIXED, MEMCPY, BARE, COPYING, PLAIN_RAGGED}
FIXED_SETTINGS: dict[str, dict[str, Any]] = {
    "inline": {"workers": 0},
    "2 threads": {"executor": "thread", "workers": 2},
    "2 processes": {"executor": "process", "workers": 2},
}
GRAIN_MODES = ("no threads", "2 threads", "2 processes")
MLX_MODES = ("no prefetch", "prefetch", "ordered prefetch")

Setups = dict[tuple[str, str], Callable[[Any], Epoch]]
"""(loader, setting) to a function of the workload's data. A peer counts with its best setting."""


class Workload(NamedTuple):
    label: str
    title: str
    load: Callable[[int], Any]
    """Gives the data, at that many times its usual size."""
    setups: Setups
    targets: dict[str, float]
    aims: Mapping[str, float] = {}
    """Near what the machine allows."""
    shuffled: bool = True
    augmented: bool = False
    opens: bool = False
    """Whether each epoch opens the data, so that only whole ones can be timed."""
    same: tuple[str, ...] = ("batch_sizes", "dtypes", "checksum")
    """What all set-ups must agree on."""


def _feedline(prepare: Callable[[Any], Any], size: int, **options: Any) -> Setups:
    def setup(data: Any, **more: Any) -> Epoch:
        return contenders.feedline(prepare(data), size, **options, **more)

    return {
        (FEEDLINE, "defaults"): setup,
        ("Feedline, as tensors", "framework='torch'"): functools.partial(setup, framework="torch"),
        **{(FIXED, name): functools.partial(setup, **how) for name, how in FIXED_SETTINGS.items()},
    }


def _each(loader: str, settings: Any, setup: Callable[[Any, Any], Epoch]) -> Setups:
    return {
        (loader, f"{setting} workers" if isinstance(setting, int) else setting): (
            lambda data, setting=setting: setup(data, setting)
        )
        for setting in settings
    }


def _map_style_peers(size: int) -> Setups:
    return {
        **_each("PyTorch", (0, 2), lambda data, n: contenders.pytorch(data, size, n)),
        **_each("Grain", GRAIN_MODES, lambda data, mode: contenders.grain(data, size, mode)),
    }


def _fashion(scale: int) -> Rows:
    return Rows(*(np.concatenate([column] * scale) for column in corpora.fashion_mnist()))


def _token_rows(scale: int) -> list[Any]:
    return corpora.token_rows(200_000) * scale


def _arrays(size: int, target: float = 1.2) -> Workload:
    def mlx(data: Rows, mode: str) -> Epoch:
        return contenders.mlx([{"x": x, "y": int(y)} for x, y in zip(data.x, data.y)], size, mode)

    setups = {
        **_feedline(lambda data: fl.arrays(data.x, data.y), size),
        ("plain loop", "x[ids], y[ids]"): lambda data: contenders.plain_loop(data.x, data.y, size),
        **_map_style_peers(size),
        **_each("mlx-data", MLX_MODES, mlx),
        (MEMCPY, "in order, one buffer"): lambda data: contenders.memcpy(data.x, data.y, size),
    }
    label, title = f"Arrays, batch {size}", f"Fashion-MNIST arrays, batch {size}"
    return Workload(label, title, _fashion, setups, {"plain loop": target}, {MEMCPY: 0.8})


def _arrays_that_are_read(size: int) -> Workload:
    """A loop that reads its batches gains if they were made on its own core, just before."""

    def reading(setup: Callable[[Any], Epoch], data: Any) -> Epoch:
        def read(batch: Any) -> Any:
            np.asarray(batch["x" if isinstance(batch, dict) else 0]).max()
            return batch

        epoch = setup(data)
        return lambda: map(read, epoch())

    setups: Setups = {
        name: functools.partial(reading, setup)
        for name, setup in _arrays(size).setups.items()
        if name[0] in (FEEDLINE, FIXED, "plain loop", "mlx-data")
    }
    title = f"Fashion-MNIST arrays, with the loop reading every value, batch {size}"
    return Workload("Arrays, read by the loop", title, _fashion, setups, {})


def _ragged(size: int) -> Workload:
    pad = contenders.pad_with_numpy
    setups = {
        **_feedline(fl.Ragged.from_list, size, collate=fl.Collate(pad_value=0)),
        **_each("PyTorch", (0, 2), lambda rows, n: contenders.pytorch_padded(rows, size, n)),
        **_each("Grain", GRAIN_MODES, lambda rows, mode: contenders.grain(rows, size, mode, pad)),
        **_each(
            "mlx-data",
            MLX_MODES,
            lambda rows, mode: contenders.mlx([{"x": row} for row in rows], size, mode),
        ),
    }
    title = f"200k ragged token rows, padded, batch {size}"
    return Workload("Ragged, padded", title, _token_rows, setups, {"mlx-data": 2}, {"mlx-data": 4})


def _user(label: str, title: str, load: Callable[[int], Any], size: int, target: float) -> Workload:
    setups = {
        **_feedline(lambda data: data, size),
        **_map_style_peers(size),
        **_each("mlx-data", MLX_MODES, lambda data, m: contenders.mlx_from_getitem(data, size, m)),
        **_each(STAND_IN, (0, 2), lambda data, n: contenders.pytorch(data, size, n, stand_in=True)),
    }
    targets = {"PyTorch": target, STAND_IN: 2.5}
    return Workload(label, f"{title}, batch {size}", load, setups, targets, {"PyTorch": 5})


def _tiny(size: int) -> Workload:
    def load(scale: int) -> Rows:
        return Rows(*(column[: 100 * scale] for column in corpora.fashion_mnist()))

    workload = _user("100 rows", "`__getitem__` of 100 rows, epoch after epoch", load, size, 1)
    return workload._replace(targets={"mlx-data": 1, "PyTorch": 1}, aims={})


def _tensor_dataset(size: int) -> Workload:
    def setup(data: Rows, workers: int, stand_in: bool) -> Epoch:
        import torch

        dataset = torch.utils.data.TensorDataset(torch.from_numpy(data.x), torch.from_numpy(data.y))
        return contenders.pytorch(dataset, size, workers, stand_in=stand_in)

    setups = {
        (FEEDLINE, "DataLoader, 0 workers"): lambda data: setup(data, 0, True),
        **_each("PyTorch", (0, 2), lambda data, workers: setup(data, workers, False)),
    }
    title = f"A `TensorDataset` of Fashion-MNIST, batch {size}"
    return Workload("TensorDataset", title, _fashion, setups, {"PyTorch": 10})


def _pure_python(size: int) -> Workload:
    title = "`__getitem__` of 100 us of pure Python"
    workload = _user("Pure Python", title, _100_microseconds, size, 1.5)
    workload.setups[BARE, "2 bare processes"] = lambda data: contenders.bare(data, size)
    return workload._replace(targets={"PyTorch": 1.5}, aims={BARE: 0.9})


def _generator(size: int) -> Workload:
    setups = {
        (FEEDLINE, "defaults"): lambda data: fl.Loader(fl.stream(data.read), size).__iter__,
        ("Feedline, not read ahead", "workers=0"): lambda data: (
            fl.Loader(fl.stream(data.read), size, workers=0).__iter__
        ),
        **_each("PyTorch", (0, 2), lambda data, n: contenders.pytorch_iterable(data, size, n)),
        **_each("Paddle", ("samples", "sample lists"), lambda d, m: contenders.paddle(d, size, m)),
        ("Feedline's PyReader", "samples"): lambda d: contenders.paddle(d, size, "samples", True),
    }
    title, targets = f"A generator of small samples, batch {size}", {"PyTorch": 3, "Paddle": 3}
    return Workload("Generator", title, SmallSamples, setups, targets, shuffled=False)


def _concat_examples(size: int) -> Workload:
    def load(scale: int) -> list[Any]:
        examples = [(row, len(row)) for row in corpora.token_rows(20_000 * scale)]
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def with_numpy(examples: list[Any]) -> Any:
        rows, labels = zip(*examples)
        return contenders.pad_with_numpy(rows), np.array(labels)

    def over(convert: Callable[[Any], Any]) -> Callable[[Any], Epoch]:
        return lambda batches: lambda: map(convert, batches)

    setups = {
        (FEEDLINE, "concat_examples"): over(lambda batch: concat_examples(batch, padding=0)),
        ("NumPy", "stack-and-pad loop"): over(with_numpy),
    }
    title = f"`concat_examples` of ragged tokens and a label, batch {size}"
    return Workload("concat_examples", title, load, setups, {"NumPy": 2}, shuffled=False)


def _jpeg(size: int, normalised: bool) -> Workload:
    setups = _feedline(lambda folder: images.decoded(folder, normalised), size)
    if normalised:
        peer = "PyTorch with Pillow"
        setups |= _each(peer, (0, 2), lambda folder, n: images.pillow_images(folder, size, n))
        setups |= _each("TurboLoader", (2, 3), lambda f, n: images.turboloader_images(f, size, n))
        label, title = "JPEG to float32", "normalised to float32 CHW"
        targets = {peer: 3.0, "TurboLoader": 1}
    else:
        setups |= _each("mlx-data", MLX_MODES, lambda folder, m: images.mlx_images(folder, size, m))
        setups |= _each(
            "DALI on CPU", (2, 3), lambda folder, n: images.dali_images(folder, size, n)
        )
        setups |= _each("torchvision", (0, 2), lambda f, n: images.torchvision_images(f, size, n))
        label, title = "JPEG", "uint8"
        targets = {"mlx-data": 2.2, "DALI on CPU": 1.4, "torchvision": 1.4}
    title = f"JPEG folder, random resized crop to 224 and flip, {title}, batch {size}"
    return Workload(label, title, corpora.jpeg_folder, setups, targets, augmented=True)


def _recipe(label: str, title: str, recipe: recipes.Recipe, size: int, target: float) -> Workload:
    def pytorch(kind: str, workers: int, data: Any) -> Epoch:
        return contenders.pytorch(recipe.pytorch(data, kind), size, workers)

    setups = {
        (FEEDLINE, "defaults"): lambda data: contenders.feedline(recipe.feedline(data), size),
        **{
            ("PyTorch", f"{workers} workers, on {kind}"): functools.partial(pytorch, kind, workers)
            for kind, workers in itertools.product(recipe.inputs, (0, 2))
        },
    }
    title = f"{title}, float32, batch {size}"
    return Workload(label, title, recipe.load, setups, {"PyTorch": target}, augmented=True)


def _parquet(size: int) -> Workload:
    def opened_every_epoch(path: Any) -> Epoch:
        seeds = itertools.count()
        return lambda: fl.Loader(fl.read(path), size, shuffle=True, seed=next(seeds))

    peer = "read_table and NumPy"
    setups = {
        (FEEDLINE, "defaults"): opened_every_epoch,
        **_each(peer, ("by column", "as one matrix"), lambda p, m: files.read_table(p, size, m)),
    }
    title = f"Parquet, 2M rows of 20 numeric columns, opening included, batch {size}"
    return Workload("Parquet", title, corpora.parquet_file, setups, {peer: 1.3}, opens=True)


def _json_lines(size: int) -> Workload:
    setups = {
        **_feedline(fl.read, size),
        **_each("PyTorch", (0, 2), lambda p, n: contenders.pytorch(files.JsonLines(p), size, n)),
    }
    title = f"JSON Lines, 200k records of text, index built, batch {size}"
    return Workload("JSON Lines", title, corpora.json_lines_file, setups, {"PyTorch": 2})


def _packed(size: int) -> Workload:
    setups = {
        **_feedline(tokens.mixed, size),
        (COPYING, "np.copyto"): lambda texts: tokens.copying(texts, size),
        **_each("Grain", GRAIN_MODES, lambda texts, mode: tokens.grain(texts, size, mode)),
    }
    title = f"Rows of 2,048 packed from cached tokens, mixed from 3 sources, batch {size}"
    targets, same = {"Grain": 10, COPYING: 0.33}, ("batch_sizes", "dtypes")
    return Workload("Packed and mixed", title, tokens.three_sources, setups, targets, same=same)


def _budget(limit: int) -> Workload:
    def setup(rows: list[Any], size: Any) -> Epoch:
        return contenders.feedline(fl.Ragged.from_list(rows), size, collate=fl.Collate(pad_value=0))

    setups = {
        (FEEDLINE, "Budget"): lambda rows: setup(rows, fl.Budget(limit, list(map(len, rows)))),
        (PLAIN_RAGGED, "batch 64"): lambda rows: setup(rows, 64),
    }
    title, targets = f"200k ragged token rows, `Budget({limit})`", {PLAIN_RAGGED: 0.5}
    return Workload("Budget", title, _token_rows, setups, targets, same=("dtypes", "checksum"))


def _100_microseconds(scale: int) -> PurePython:
    trial = PurePython(2000)
    seconds = min(timeit.repeat(lambda: trial[4000], number=50, repeat=9)) / 50
    return PurePython(round(trial.iterations * 100e-6 / seconds), scale)


WORKLOADS = {
    "arrays32": _arrays(32, 1.5),
    "arrays256": _arrays(256),
    "arrays-read": _arrays_that_are_read(256),
    "ragged": _ragged(64),
    "light": _user("Light samples", "`__getitem__` of `(x[i], y[i])`", _fashion, 32, 3),
    "large": _user("Large samples", "`__getitem__` of 3x224x224 float32", LargeImages, 64, 3.5),
    "python": _pure_python(32),
    "tiny": _tiny(32),
    "tensors": _tensor_dataset(32),
    "generator": _generator(32),
    "concat": _concat_examples(32),
    "packed": _packed(16),
    "budget": _budget(2048),
    "parquet": _parquet(1024),
    "jsonl": _json_lines(64),
    "jpeg": _jpeg(64, normalised=False),
    "jpeg-float": _jpeg(64, normalised=True),
    "deit": _recipe("DeiT recipe", "timm's DeiT recipe on JPEG files", recipes.DEIT, 64, 4),
    "dino": _recipe("DINO's ten views", "DINO's ten views of JPEG files", recipes.DINO, 32, 4),
    "cifar": _recipe("CIFAR recipe", "Pad, crop and flip of 32x32 arrays", recipes.CIFAR, 128, 15),
    "segmentation": _recipe(
        "Segmentation",
        "Scale jitter, crop to 512 and flip, with PNG masks",
        recipes.SEGMENTATION,
        16,
        2.5,
    ),
}
