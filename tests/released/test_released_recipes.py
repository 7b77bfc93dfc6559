"""The random operations on images, audio and video draw as in version 0.2, and resume from it.

All inputs are lossless, so no decoder's version shows in the checksums.
"""

import io
import wave

import av
import numpy as np
import pytest
from replay import assert_replays, record_legs, recorded

import feedline as fl
from feedline import vision as V

ROWS = 14


def picture(number):
    y, x, channel = np.indices((20, 26, 3))
    return ((x * (9 + channel) + y * y * (2 - channel) + 31 * number) % 256).astype(np.uint8)


def pictures():
    return fl.arrays(image=np.stack(list(map(picture, range(ROWS)))), label=np.arange(ROWS) % 3)


def scenes():
    boxes = np.array([[0, 0, 5, 4], [8, 5, 20, 15], [21, 14, 26, 20]], np.float32)
    targets = {"boxes": boxes, "kind": np.arange(3)}
    return fl.source(
        [{"image": picture(n), "mask": picture(n)[..., 0] // 64, **targets} for n in range(ROWS)]
    )


def recordings():
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 1000, 0, "NONE", ""))
        file.writeframes((np.arange(500) * 64).astype("<i2").tobytes())
    return fl.source([{"audio": stream.getvalue()}] * ROWS)


def videos():
    with av.open(stream := io.BytesIO(), "w", format="mov") as container:
        video = container.add_stream("png", 25, width=26, height=20, pix_fmt="rgb24")
        for number in range(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(picture(number))))
        container.mux(video.encode())
    return fl.source([{"video": stream.getvalue()}] * ROWS)


GEOMETRY = {
    "RandomAffine": [V.RandomAffine(30, (0.2, 0.1), (0.7, 1.3), (-9, 9, -5, 5))],
    "RandomCrop": [V.RandomCrop((9, 12))],
    "RandomCrop with padding": [V.RandomCrop((24, 28), 1, pad_if_needed=True)],
    "RandomHorizontalFlip": [V.RandomHorizontalFlip()],
    "RandomResizedCrop": [V.RandomResizedCrop(8)],
    "RandomRotation": [V.RandomRotation(50, "bilinear", expand=True)],
    "RandomShortestSize": [V.RandomShortestSize([8, 12, 16], 18)],
    "RandomVerticalFlip": [V.RandomVerticalFlip()],
    "ScaleJitter": [V.ScaleJitter((16, 16), (0.5, 1.5))],
}
OPERATIONS = GEOMETRY | {
    "ColorJitter": [V.ColorJitter(0.4, 0.4, 0.2, 0.1)],
    "GaussianBlur": [V.GaussianBlur(5)],
    "RandAugment": [V.RandAugment(3)],
    "RandomApply": [V.RandomApply([V.RandomCrop(9), V.RandomVerticalFlip()]), V.RandomCrop(7)],
    "RandomErasing": [V.RandomErasing(0.8)],
    "RandomErasing with noise": [V.Normalize(0.5, 0.25), V.RandomErasing(0.8, value="random")],
    "RandomGrayscale": [V.RandomGrayscale(0.5)],
    "RandomSolarize": [V.RandomSolarize(128)],
    "TrivialAugmentWide": [V.TrivialAugmentWide()],
}
CROP = [V.RandomResizedCrop(8), V.RandomHorizontalFlip()]
TARGETS = {"masks": "mask", "boxes": "boxes", "labels": ["kind"]}
DATA = {
    **{name: lambda ops=ops: V.transform(pictures(), ops) for name, ops in OPERATIONS.items()},
    **{
        f"{name} with targets": lambda ops=ops: V.transform(scenes(), ops, **TARGETS)
        for name, ops in GEOMETRY.items()
    },
    "DeiT": lambda: V.transform(pictures(), [*CROP, V.RandAugment(), V.RandomErasing()]),
    "views": lambda: V.transform(pictures(), {"one": CROP, "two": CROP, "small": CROP[:1]}),
    "twice": lambda: V.transform(V.transform(pictures(), CROP, layout="HWC"), [V.RandomCrop(5)]),
    "after random_map": lambda: V.transform(pictures().random_map(lambda row, _: row), CROP),
    "short form": lambda: V.decode(pictures(), size=8, crop="random", flip=True),
    "images in a mix": lambda: fl.mix({key: V.transform(pictures(), CROP) for key in "ab"}),
    "streamed images": lambda: V.transform(fl.stream(lambda: iter(pictures()), window=5), CROP),
    "audio": lambda: fl.audio.decode(recordings(), seconds=0.02, crop="random"),
    "streamed audio": lambda: fl.audio.decode(recordings().stream(), seconds=0.02, crop="random"),
    "video": lambda: fl.video.decode(videos(), frames=3, stride=2, clip="random", ops=CROP),
    "centre of a video": lambda: fl.video.decode(videos(), frames=2, ops=[V.RandomCrop(6)]),
}
BATCH_MAPS = {"MixUp": V.MixUp(alpha=0.8, num_classes=3), "CutMix": V.CutMix(num_classes=3)}
CASES = [*DATA, *BATCH_MAPS]


def maker(name):
    def make(leg):
        if name in BATCH_MAPS:
            data, options = V.transform(pictures(), CROP), {"batch_map": BATCH_MAPS[name]}
        else:  # Some sizes vary from row to row.
            data, options = DATA[name](), {"collate": list}
        return fl.Loader(data, 4, shuffle=True, seed=3, **options, with_info=True, workers=0)

    return make


def record(name, folder):
    return record_legs(maker(name), 1, 7, (2,))


@pytest.mark.parametrize("name", CASES)
def test_a_recipe_replays(name):
    assert_replays(maker(name), recorded("recipes")[name])
