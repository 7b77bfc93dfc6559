"""Our entropy decoder gives libjpeg-turbo's pixels and errors, on sound files and damaged ones.

This also runs under the sanitizers. FUZZ_ROUNDS=1000 makes it a long run.
"""

import os

import cv2
import numpy as np
import pytest
from files import encoded
from pictures import photo

import feedline as fl
from feedline import _native

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 4))
SAMPLINGS = [0x111111, 0x211111, 0x121111, 0x221111, 0x411111]


def sound_file(rng):
    width, height = rng.integers(1, 120, 2)
    left, top = rng.integers(0, 390, 2)
    pixels = np.asarray(photo().crop((left, top, left + width, top + height)))
    if rng.random() < 0.3:  # Noise has long codes, large values and full blocks.
        pixels = (rng.random(pixels.shape) < 0.5).astype(np.uint8) * 255
    if rng.random() < 0.1:
        return encoded(photo().resize((width, height)).convert("CMYK"))
    options = {
        cv2.IMWRITE_JPEG_QUALITY: rng.choice([1, 30, 75, 95, 100]),
        cv2.IMWRITE_JPEG_OPTIMIZE: rng.integers(2),
        cv2.IMWRITE_JPEG_RST_INTERVAL: rng.choice([0, 0, 1, 7]),
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: rng.choice(SAMPLINGS),
    }
    pixels = pixels[..., 0] if rng.random() < 0.2 else pixels
    return cv2.imencode(".jpg", pixels, [int(n) for pair in options.items() for n in pair])[
        1
    ].tobytes()


def damaged(data, rng):
    data, scan = bytearray(data), data.index(b"\xff\xda")
    frame, tables = data.index(b"\xff\xc0"), data.index(b"\xff\xc4")
    # The size is spared, as a huge picture only makes the test slow.
    first, last = [
        (scan + 10, len(data)),
        (scan, len(data)),
        (tables, scan),
        (frame + 9, frame + 19),
    ][rng.integers(4)]
    for _ in range(rng.integers(1, 4)):
        place = min(rng.integers(first, last), len(data) - 1)
        changes = [
            bytes([data[place] ^ 1 << rng.integers(8)]),
            rng.bytes(1),
            rng.bytes(rng.integers(30)),
            b"\xff\x00" * rng.integers(1, 9),
            bytes([0xFF, rng.choice([0xFF, 0xD0, 0xD3, 0xD9])]),
        ]
        data[place : place + rng.choice([1, 1, 1, 20])] = changes[
            rng.choice(5, p=[0.4, 0.3, 0.1, 0.1, 0.1])
        ]
    return bytes(data)


def decoded(files, size, seed, jpeg, simd):
    """Random crops of them all, what is wrong with each, and how many our decoder finished."""
    crop = fl.vision.RandomResizedCrop(size, (0.01, 1))._spec
    out, rows = np.zeros((len(files), size, size, 3), np.uint8), np.arange(len(files))
    # As arrays, the sanitizer sees where each file ends.
    arrays = [np.frombuffer(each, np.uint8).copy() for each in files]
    problems, own = _native.render(
        arrays, [(crop, seed, out)], rows, rows, rows, 3, False, None, True, jpeg, simd
    )
    return out, problems, own


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_fuzzed_files_decode_as_in_the_library(seed):
    rng = np.random.default_rng(seed)
    sound = [sound_file(rng) for _ in range(60)]
    broken = [damaged(each, rng) for each in sound for _ in range(25)]
    for size in 48, 4:  # The second is decoded at a smaller scale.
        for files in sound, broken:
            ours, problems, own = decoded(files, size, seed, 2, seed % 2 == 0)
            theirs, expected, none = decoded(files, size, seed, 1, True)
            assert problems == expected and np.array_equal(ours, theirs) and not none
            if files is sound:
                assert own == len(files) and not problems
            else:  # All three ways are taken: ours, the library's after ours gave up, and an error.
                assert min(own, len(problems), len(files) - own - len(problems)) > 30


@pytest.mark.parametrize("options", [{"quality": 98}, {"progressive": True}], ids=str)
def test_the_environment_chooses_the_librarys_decoder(monkeypatch, options):
    data = [encoded(photo(), **options)] * 20
    ours = fl.Loader(fl.vision.decode(data, size=100, crop="random"), 20).peek()
    monkeypatch.setenv("FEEDLINE_JPEG", "library")
    assert np.array_equal(
        fl.Loader(fl.vision.decode(data, size=100, crop="random"), 20).peek(), ours
    )
