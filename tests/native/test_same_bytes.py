"""AVX2, NEON and the portable code give the same bytes, on whichever processor this runs."""

import zlib

import numpy as np
import pytest

import feedline as fl
from feedline import vision as V

# Each with the checksum that the portable code gave on x86-64.
RECIPES = {
    "shrink": ([V.Resize((23, 31))], 0xB22087EE),
    "enlarge": ([V.Resize((97, 131), interpolation="bicubic")], 0x93AB71C7),
    "rotate": ([V.RandomRotation((30, 30), interpolation="bilinear")], 0x945CC5D7),
    "shear": ([V.RandomAffine(0, shear=(20, 20), interpolation="bicubic")], 0xF8D771BF),
    "jitter": ([V.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0xDC4B0250),
    "blur": ([V.GaussianBlur(7, 1.5)], 0x06C6682F),
    # Compilers evaluate arguments in different orders, which must not reorder the draws.
    "augment": ([V.RandomResizedCrop(40), V.RandAugment(12), V.RandomErasing(1)], 0xE61C9657),
    "crop": ([V.RandomAffine(20, (0.2, 0.2), (0.5, 2), 9), V.RandomCrop(9, padding=4)], 0x4F5BCC71),
    "normalize": ([V.Normalize([0.4], [0.25])], 0xA7E93AFB),
}


def images():
    for width, channels in (3, 3), (70, 1), (83, 3):
        levels = (np.arange(61 * width * channels) ** 2 * 7919 % 65521 % 256).astype(np.uint8)
        levels = levels.reshape(61, width, channels)
        yield levels
        yield levels // 128 * 255  # At hard edges a bicubic filter overshoots, and must clip.


@pytest.mark.parametrize("simd", ["1", "0"])
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_the_recorded_bytes(monkeypatch, name, simd):
    monkeypatch.setenv("FEEDLINE_SIMD", simd)
    operations, checksum = RECIPES[name]
    data = V.transform(list(images()), operations, mode=None)
    results = fl.Loader(data, len(data), workers=0, collate=list).peek()
    assert zlib.crc32(b"".join(result.tobytes() for result in results)) == checksum
