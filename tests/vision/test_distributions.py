"""The random operations draw as torchvision's do. against_torchvision.py compares them directly."""

import numpy as np
import pytest
from pictures import ramp, results
from scipy import stats

from feedline import vision as V

DRAWS = 2000
SURE = 1e-4


def assert_uniform(values, low, high):
    assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > SURE


def assert_evenly_among(values, choices):
    found, counts = np.unique(values, return_counts=True)
    assert found.tolist() == list(choices) and stats.chisquare(counts).pvalue > SURE


def in_floats(image, op):
    return np.stack(results(image.astype(np.float32), op, DRAWS, mode=None))


@pytest.mark.parametrize(
    ("op", "p"),
    [
        (V.RandomHorizontalFlip(), 0.5),
        (V.RandomVerticalFlip(0.2), 0.2),
        (V.RandomGrayscale(), 0.1),
        (V.RandomSolarize(128), 0.5),
        (V.RandomErasing(0.25, (0.1, 0.2)), 0.25),
        (V.RandomApply([V.RandomVerticalFlip(0.5)], 0.6), 0.3),
    ],
    ids=str,
)
def test_how_often_an_operation_applies(op, p):
    changed = sum((each != ramp(9, 9)).any() for each in results(ramp(9, 9), op, DRAWS))
    assert stats.binomtest(int(changed), DRAWS, p).pvalue > SURE


def test_operations_draw_independently():
    corners = np.stack(
        results(ramp(2, 2), [V.RandomHorizontalFlip(), V.RandomVerticalFlip()], DRAWS)
    )
    assert_evenly_among(corners[:, 0, 0, 0] + 2 * corners[:, 0, 0, 1], range(4))


def test_random_crop():
    crops = np.stack(results(ramp(12, 10), V.RandomCrop(8, 2), DRAWS))
    assert_evenly_among(crops[:, 4, 4, 0], range(2, 9))
    assert_evenly_among(crops[:, 4, 4, 1], range(2, 11))
    small = np.stack(results(ramp(5, 8), V.RandomCrop(8, pad_if_needed=True), DRAWS))
    assert_evenly_among(small[:, :, 0, 2].argmax(axis=1), range(4))


def test_random_resized_crop():
    crop = V.RandomResizedCrop(2, (0.1, 0.4), (0.5, 2), "nearest")
    corners = np.stack(results(ramp(250, 250), crop, DRAWS))[:, [0, 1], [0, 1], :2].astype(int)
    width, height = 2 * (corners[:, 1] - corners[:, 0]).T
    assert_uniform(width * height / 250**2, 0.1, 0.4)
    assert_uniform(np.log2(width / height), -1, 1)
    assert_uniform((corners[:, 0, 0] + 0.5 - width / 4) / (250 - width), 0, 1)


def test_random_sizes():
    jittered = results(ramp(20, 40), V.ScaleJitter((200, 400), (0.5, 1.5), "nearest"), 500)
    assert_uniform([each.shape[1] + 0.5 for each in jittered], 100, 300)
    assert all(each.shape[0] == each.shape[1] // 2 for each in jittered)
    shortest = results(ramp(20, 40), V.RandomShortestSize([10, 15, 30], 50), 600)
    assert_evenly_among([each.shape[0] for each in shortest], [10, 15, 25])


def slopes(warped):
    """How far the source moves for a step to the right, at the middle of the result."""
    return (warped[:, 5, 6, :2] - warped[:, 5, 5, :2]).T


def test_rotation_and_affine():
    across, down = slopes(in_floats(ramp(11, 11), V.RandomRotation((-10, 50), "bilinear")))
    assert_uniform(np.degrees(np.arctan2(down, across)), -10, 50)
    across, down = slopes(
        in_floats(ramp(11, 11), V.RandomAffine(30, None, (1, 2), None, "bilinear"))
    )
    assert_uniform(np.degrees(np.arctan2(down, across)), -30, 30)
    assert_uniform(1 / np.hypot(across, down), 1, 2)
    sheared = in_floats(ramp(11, 11), V.RandomAffine(0, shear=20, interpolation="bilinear"))
    assert_uniform(np.degrees(np.arctan(sheared[:, 6, 5, 0] - sheared[:, 5, 5, 0])), -20, 20)
    shifted = in_floats(ramp(10, 10), V.RandomAffine(0, (0.25, 0.15)))
    assert_evenly_among(shifted[:, 5, 5, 0], range(3, 8))
    assert_evenly_among(shifted[:, 5, 5, 1], range(4, 7))


def test_colour_jitter():
    two = np.array([[[0.3] * 3, [0.5] * 3]])
    assert_uniform(in_floats(two, V.ColorJitter(0.4))[:, 0, 1, 0] / 0.5, 0.6, 1.4)
    assert_uniform(np.ptp(in_floats(two, V.ColorJitter(contrast=1.5)), (1, 2, 3)) / 0.2, 0, 2.5)
    red = np.array([[[0.5, 0.3, 0.3]]])
    assert_uniform(
        np.ptp(in_floats(red, V.ColorJitter(saturation=(0.5, 2))), 3).ravel() / 0.2, 0.5, 2
    )
    turned = in_floats(red, V.ColorJitter(hue=0.1))[:, 0, 0]
    assert_uniform((turned[:, 1] - turned[:, 2]) / 0.2 / 6, -0.1, 0.1)
    # Clipping makes the order show.
    both = in_floats(two, V.ColorJitter((3, 3), (0, 0)))[:, 0, 0, 0]
    assert_evenly_among(both.astype(float).round(3), [0.95, 1])


def test_blur_sigma():
    spread = in_floats(np.eye(1, 9, 4), V.GaussianBlur((3, 1), (0.5, 2)))[:, 0, :, 0]
    assert_uniform(np.sqrt(0.5 / np.log(spread[:, 4] / spread[:, 5])), 0.5, 2)


def test_erasing():
    erased = (
        np.stack(results(ramp(150, 150), V.RandomErasing(1, (0.1, 0.3), (0.5, 3)), 500))[..., 2]
        == 0
    )
    height, width = erased.any(axis=2).sum(axis=1), erased.any(axis=1).sum(axis=1)
    assert_uniform(erased.mean(axis=(1, 2)), 0.1, 0.3)
    assert_uniform(np.log(height / width), np.log(0.5), np.log(3))
    assert_uniform((erased.any(axis=1).argmax(axis=1) + 0.5) / (151 - width), 0, 1)
    ops = [V.Normalize(0, 0.01), V.RandomErasing(1, value="random")]
    noisy = np.stack(results(np.full((40, 40), 255, np.uint8), ops, 10))
    noise = noisy[noisy[..., 0] < 50]
    assert stats.kstest(noise.ravel(), "norm").pvalue > SURE
    assert abs(np.corrcoef(noise[:, 0], noise[:, 1])[0, 1]) < 0.08
