"""Photographs, and short ways to put them through `vision.transform`."""

import functools
import io

import numpy as np
import skimage.data
from PIL import Image

import feedline as fl


@functools.cache
def photo(name="astronaut"):
    return Image.fromarray(getattr(skimage.data, name)())


def opened(data):
    return Image.open(io.BytesIO(data))


def gap(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return np.abs(ours.astype(float) - np.asarray(theirs))


def results(image, ops, count, seed=0, **options):
    """That many draws of one image, with their channels last."""
    data = fl.vision.transform([image] * count, ops, **{"layout": "HWC", **options})
    return fl.Loader(data, count, seed=seed, workers=0, collate=list).peek()


def result(image, *ops, **options):
    return results(image, list(ops), 1, **options)[0]


def ramp(height, width):
    """Each pixel holds its own x and y, and 255 where it has not been filled in."""
    x, y = np.meshgrid(np.arange(width), np.arange(height))
    return np.stack([x, y, np.full_like(x, 255)], axis=2).astype(np.uint8)
