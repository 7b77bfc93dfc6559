"""Each loader of randomly cropped JPEGs, set up as its documentation advises."""

import itertools
import os
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import contenders
import corpora
import numpy as np
from contenders import Epoch

import feedline as fl

SIDE = 224
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def listed(folder: Path) -> tuple[list[str], list[int]]:
    """The same files and labels for every loader."""
    rows = list(fl.read(folder, columns=["path", "label"]))
    return [row["path"] for row in rows], [int(row["label"]) for row in rows]


def decoded(folder: Path, normalised: bool) -> Any:
    options: Any = {"mean": MEAN, "std": STD, "layout": "CHW"} if normalised else {}
    return fl.vision.decode(fl.read(folder), size=SIDE, crop="random", flip=True, **options)


def mlx_images(folder: Path, batch_size: int, mode: str) -> Epoch:
    def augment(buffer: Any) -> Any:
        cropped = buffer.load_image("image").image_random_area_crop(
            "image", (0.08, 1), (3 / 4, 4 / 3)
        )
        return cropped.image_resize("image", SIDE, SIDE).image_random_h_flip("image", 0.5)

    samples = [{"image": os.fsencode(path), "label": label} for path, label in zip(*listed(folder))]
    return contenders.mlx(samples, batch_size, mode, augment)


def dali_images(folder: Path, batch_size: int, threads: int) -> Epoch:
    from nvidia.dali import fn, pipeline_def, types

    paths, labels = listed(folder)

    @pipeline_def(batch_size=batch_size, num_threads=threads, device_id=None)
    def define() -> Any:
        data, label = fn.readers.file(
            files=paths, labels=labels, shuffle_after_epoch=True, pad_last_batch=True
        )
        shapes = {"random_area": [0.08, 1], "random_aspect_ratio": [3 / 4, 4 / 3]}
        image = fn.decoders.image_random_crop(data, device="cpu", **shapes)
        image = fn.resize(image, size=[SIDE, SIDE], interp_type=types.INTERP_LINEAR, antialias=True)
        return fn.flip(image, horizontal=fn.random.coin_flip()), fn.cast(label, dtype=types.INT64)

    pipeline = define()

    def epoch() -> Iterable[Any]:
        for start in range(0, len(paths), batch_size):
            yield [each.as_array()[: len(paths) - start] for each in pipeline.run()]

    return epoch


class Images:
    def __init__(self, folder: Path, load: Any) -> None:
        (self.paths, self.labels), self.load = listed(folder), load

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.load(self.paths[index]), self.labels[index]


def torchvision_images(folder: Path, batch_size: int, workers: int) -> Epoch:
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    augment = v2.Compose([v2.RandomResizedCrop(SIDE, antialias=True), v2.RandomHorizontalFlip()])
    data = Images(folder, lambda path: augment(decode_image(path, mode="RGB")))
    epoch = contenders.pytorch(data, batch_size, workers)
    return lambda: ((images.permute(0, 2, 3, 1), labels) for images, labels in epoch())


def pillow_images(folder: Path, batch_size: int, workers: int) -> Epoch:
    from torchvision import transforms
    from torchvision.datasets.folder import pil_loader

    steps = [transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return contenders.pytorch(
        Images(folder, transforms.Compose([pil_loader, *steps])), batch_size, workers
    )


def turboloader_images(folder: Path, batch_size: int, workers: int) -> Epoch:
    """It reads a tar file, and gives only floats."""
    import turboloader

    paths, labels = listed(folder)

    def write(path: Path) -> None:
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
            for number, each in enumerate(paths):
                archive.add(each, f"{number:08}.jpg")

    loader = turboloader.DataLoader(
        str(corpora.made(f"{folder.name}.tar", write)),
        batch_size,
        workers,
        shuffle=True,
        transform=turboloader.ImageNetNormalize(),
        image_size=SIDE,
        output_format="pytorch",
        antialias=True,
        train_aug=True,
    )
    epochs, classes = itertools.count(), np.array(labels)

    def epoch() -> Iterable[Any]:
        loader.set_epoch(next(epochs))
        return ((images, classes[about["indices"]]) for images, about in loader)

    return epoch
