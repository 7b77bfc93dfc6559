"""Whole recipes. Feedline and PyTorch are given the very same timm or torchvision transform."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import corpora
import numpy as np
from image_contenders import MEAN, STD, listed

import feedline as fl

INPUTS = ("Pillow", "tensors")
"""What PyTorch's dataset may hand to the transform. timm's takes only the first."""


class Recipe(NamedTuple):
    load: Callable[[int], Any]
    feedline: Callable[[Any], Any]
    pytorch: Callable[[Any, str], Any]
    inputs: tuple[str, ...] = INPUTS


class _Dataset:
    def __init__(self, length: int, sample: Callable[[int], Any]) -> None:
        self._length, self._sample = length, sample

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        return self._sample(index)


def _opened(path: Any, kind: str) -> Any:
    from torchvision.datasets.folder import pil_loader
    from torchvision.io import decode_image

    return pil_loader(path) if kind == "Pillow" else decode_image(str(path), mode="RGB")


def _normalising() -> list[Any]:
    import torch
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    dtypes = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}
    return [v2.ToImage(), v2.ToDtype(dtypes, scale=True), v2.Normalize(MEAN, STD)]


def _of_a_folder(views: Callable[[], dict[str, Any]], inputs: tuple[str, ...]) -> Recipe:
    def pytorch(folder: Path, kind: str) -> Any:
        (paths, labels), transforms = listed(folder), views()

        def sample(index: int) -> Any:
            image = _opened(paths[index], kind)
            return {name: each(image) for name, each in transforms.items()} | {
                "label": labels[index]
            }

        return _Dataset(len(paths), sample)

    return Recipe(
        corpora.jpeg_folder,
        lambda folder: fl.vision.transform(fl.read(folder), views()),
        pytorch,
        inputs,
    )


def _deit() -> dict[str, Any]:
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return {"image": create_transform(224, is_training=True, interpolation="bicubic", **options)}


def _dino() -> dict[str, Any]:
    from torchvision.transforms import v2

    def view(side: int, scale: tuple[float, float], blurs: float, solarises: float = 0) -> Any:
        return v2.Compose(
            [
                v2.RandomResizedCrop(side, scale, interpolation=v2.InterpolationMode.BICUBIC),
                v2.RandomHorizontalFlip(),
                v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                v2.RandomGrayscale(0.2),
                v2.RandomApply([v2.GaussianBlur(9)], blurs),
                v2.RandomSolarize(128, solarises),
                *_normalising(),
            ]
        )

    large = {"global 0": view(224, (0.4, 1), 1), "global 1": view(224, (0.4, 1), 0.1, 0.2)}
    return large | {f"local {number}": view(96, (0.05, 0.4), 0.5) for number in range(8)}


def _cifar_transform(kind: str) -> Any:
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    if kind == "tensors":
        return v2.Compose([v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), *_normalising()])
    return v1.Compose(
        [v1.RandomCrop(32, 4), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    )


def _cifar_in_pytorch(data: Any, kind: str) -> Any:
    import torch
    from PIL import Image

    (images, labels), transform = data, _cifar_transform(kind)
    wrap = Image.fromarray if kind == "Pillow" else lambda x: torch.from_numpy(x).permute(2, 0, 1)
    return _Dataset(len(images), lambda index: (transform(wrap(images[index])), labels[index]))


def _segmenting() -> Any:
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    fill = {tv_tensors.Mask: 255, "others": 0}
    return v2.Compose(
        [
            v2.ScaleJitter((512, 512), (0.5, 2)),
            v2.RandomCrop(512, pad_if_needed=True, fill=fill),
            v2.RandomHorizontalFlip(),
            *_normalising(),
        ]
    )


def _scenes_in_feedline(pairs: list[dict[str, Any]]) -> Any:
    files = fl.source(pairs).cache().read_files("image").read_files("mask")
    return fl.vision.transform(files, _segmenting(), masks="mask")


def _scenes_in_pytorch(pairs: list[dict[str, Any]], kind: str) -> Any:
    from PIL import Image
    from torchvision import tv_tensors

    transform = _segmenting()

    def sample(index: int) -> Any:
        image = _opened(pairs[index]["image"], kind)
        mask = tv_tensors.Mask(np.array(Image.open(pairs[index]["mask"])))
        image, mask = transform(image, mask)
        return {"image": image, "mask": mask, "label": pairs[index]["label"]}

    return _Dataset(len(pairs), sample)


DEIT = _of_a_folder(_deit, INPUTS[:1])
DINO = _of_a_folder(_dino, INPUTS)
CIFAR = Recipe(
    corpora.small_images,
    lambda data: fl.vision.transform(fl.arrays(*data), _cifar_transform("Pillow"), 0),
    _cifar_in_pytorch,
)
SEGMENTATION = Recipe(corpora.images_with_masks, _scenes_in_feedline, _scenes_in_pytorch)
