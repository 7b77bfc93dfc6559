"""Decodes images and runs whole augmentation recipes on them, in one native pass.

The operations have the names, arguments and distributions of torchvision's v2.
"""

from feedline.vision._backend import backend
from feedline.vision._colour import (
    ColorJitter,
    GaussianBlur,
    Normalize,
    RandomErasing,
    RandomGrayscale,
    RandomSolarize,
)
from feedline.vision._decoding import decode
from feedline.vision._geometry import (
    CenterCrop,
    RandomAffine,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomRotation,
    RandomShortestSize,
    RandomVerticalFlip,
    Resize,
    ScaleJitter,
)
from feedline.vision._mixing import CutMix, MixUp
from feedline.vision._policies import RandAugment, TrivialAugmentWide
from feedline.vision._recipe import RandomApply
from feedline.vision._transform import transform

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "CutMix",
    "GaussianBlur",
    "MixUp",
    "Normalize",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ScaleJitter",
    "TrivialAugmentWide",
    "backend",
    "decode",
    "transform",
]
