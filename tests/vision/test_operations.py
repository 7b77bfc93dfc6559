"""Each operation against Pillow, within the tolerances that docs/images.md states."""

import math

import numpy as np
import pytest
import scipy.ndimage
from files import encoded
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import gap, opened, photo, result, results
from PIL import Image, ImageEnhance, ImageOps

from feedline import vision as V

FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
CAT = photo("chelsea").crop((100, 30, 301, 187))


def assert_close(ours, theirs, interpolation):
    error = gap(ours, theirs)
    if interpolation == "nearest":  # A centre that falls on an edge may go either way.
        assert error.any(axis=2).mean() <= 0.02
    else:
        assert error.max() <= 2


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"size": 100}, (128, 100)),
        ({"size": [300]}, (384, 300)),
        ({"size": (90, 333)}, (333, 90)),
        ({"size": 150, "max_size": 160}, (160, 125)),
        ({"size": None, "max_size": 110}, (110, 85)),
    ],
)
def test_resize(options, size, interpolation):
    data = encoded(CAT, quality=95)
    expected = opened(data).resize(size, FILTERS[interpolation])
    for image in data, opened(data):
        assert_close(
            result(image, V.Resize(**options, interpolation=interpolation)), expected, interpolation
        )


def test_resize_without_antialiasing_reads_two_pixels():
    stripes = np.tile(np.array([0, 100, 200, 40], np.uint8), (8, 4))
    assert (result(stripes, V.Resize((2, 4), antialias=False)) == 150).all()


@pytest.mark.parametrize("interpolation", FILTERS)
def test_crops_flips_and_resizes_in_any_order(interpolation):
    ops = [
        V.RandomHorizontalFlip(1),
        V.CenterCrop((150, 180)),
        V.Resize((201, 140), interpolation),
        V.RandomVerticalFlip(1),
        V.CenterCrop((100, 111)),
        V.Resize((77, 131), interpolation),
        V.CenterCrop((80, 120)),
    ]
    resample = FILTERS[interpolation]
    expected = ImageOps.mirror(CAT).crop((10, 4, 190, 154)).resize((140, 201), resample)
    expected = ImageOps.flip(expected).crop((14, 50, 125, 150)).resize((131, 77), resample)
    assert_close(result(CAT, *ops), expected.crop((6, -1, 126, 79)), interpolation)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding(mode):
    crop = V.RandomCrop((157 + 6, 201 + 4), (1, 2, 3, 4), fill=7, padding_mode=mode)
    fill = {"constant_values": 7} if mode == "constant" else {}
    assert np.array_equal(result(CAT, crop), np.pad(CAT, [(2, 4), (1, 3), (0, 0)], mode, **fill))


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("options", [{}, {"expand": True}, {"center": (20, 100)}], ids=str)
@pytest.mark.parametrize("angle", [17, -100, 90, 180])
def test_rotation(angle, options, interpolation):
    turn = V.RandomRotation((angle, angle), interpolation, fill=(1, 2, 3), **options)
    expected = CAT.rotate(angle, FILTERS[interpolation], fillcolor=(1, 2, 3), **options)
    assert_close(result(CAT, turn), expected, interpolation)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_affine(interpolation):
    warp = V.RandomAffine((20, 20), None, (1.3, 1.3), (10, 10, -5, -5), interpolation, 9, (70, 60))
    cos, sin, tan = (lambda d, f=f: f(math.radians(d)) for f in (math.cos, math.sin, math.tan))
    turn = 1.3 * np.array([[cos(20), -sin(20)], [sin(20), cos(20)]])
    back = np.linalg.inv(turn @ [[1, 0], [-tan(-5), 1]] @ [[1, -tan(10)], [0, 1]])
    matrix = np.c_[back, (70, 60) - back @ (70, 60)].ravel()
    expected = CAT.transform(
        CAT.size, Image.AFFINE, matrix, FILTERS[interpolation], fillcolor=(9,) * 3
    )
    assert_close(result(CAT, warp), expected, interpolation)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("factor", [0, 0.6, 1.7])
@pytest.mark.parametrize("name", ["Brightness", "Contrast", "Color"])
def test_jitter_is_exact(name, factor, mode):
    jitter = V.ColorJitter(**{name.lower().replace("color", "saturation"): (factor, factor)})
    expected = getattr(ImageEnhance, name)(CAT.convert(mode)).enhance(factor)
    assert np.array_equal(result(CAT, jitter, mode=mode), np.atleast_3d(expected))


@pytest.mark.parametrize("steps", [-127, -25, 51, 127])
def test_hue(steps):
    hue, *others = photo().convert("HSV").split()
    expected = Image.merge("HSV", [hue.point(lambda level: (level + steps) % 255), *others])
    error = gap(result(photo(), V.ColorJitter(hue=(steps / 255,) * 2)), expected.convert("RGB"))
    assert error.mean() <= 1 and error.max() <= 8
    red = np.array([[[200, 10, 10]]], np.uint8)
    assert result(red, V.ColorJitter(hue=(1 / 3, 1 / 3))).tolist() == [[[10, 200, 10]]]


def test_grey_and_solarize_are_exact():
    assert np.array_equal(result(CAT, V.RandomGrayscale(1)), CAT.convert("L").convert("RGB"))
    assert np.array_equal(result(CAT, V.RandomSolarize(100, 1)), ImageOps.solarize(CAT, 100))


@pytest.mark.parametrize("image", [CAT, CAT.crop((0, 0, 13, 5))], ids=["large", "small"])
@pytest.mark.parametrize(("kernel", "sigma"), [((23, 23), 2), ((3, 9), 1.5), ((5, 5), 0.1)])
def test_blur(image, kernel, sigma):
    """Pillow's own only approximates a Gaussian, by boxes."""
    radius = kernel[1] // 2, kernel[0] // 2
    exact = scipy.ndimage.gaussian_filter(
        np.asarray(image, float), sigma, mode="mirror", radius=radius, axes=(0, 1)
    )
    assert gap(result(image, V.GaussianBlur(kernel, sigma)), exact).max() <= 0.6


def test_normalize_and_what_follows_it():
    mean, std = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
    expected = (np.asarray(CAT) / 255 - mean) / std
    ours = result(CAT, V.Normalize(mean, std), layout="CHW")
    assert ours.dtype == np.float32 and gap(ours, expected.transpose(2, 0, 1)).max() < 1e-5
    later = V.Normalize(mean, std), V.Normalize(2, 4), V.RandomCrop((159, 203), 1, fill=-3)
    padded = np.pad((expected - 2) / 4, [(1, 1), (1, 1), (0, 0)], constant_values=-3)
    assert gap(result(CAT, *later), padded).max() < 1e-5


def candidates(image, shear, shift, degrees, factor, bits, threshold, resample):
    """All that one of the 14 adjustments can give at a magnitude."""

    def moved(index, amount):
        matrix = [1, 0, 0, 0, 1, 0]
        matrix[index] = amount
        return image.transform(image.size, Image.AFFINE, matrix, resample)

    yield from {
        "Identity": image,
        "Posterize": ImageOps.posterize(image, bits),
        "Solarize": ImageOps.solarize(image, threshold),
        "AutoContrast": ImageOps.autocontrast(image),
        "Equalize": ImageOps.equalize(image),
    }.items()
    for sign in -1, 1:
        yield "ShearX", moved(1, sign * shear)
        yield "ShearY", moved(3, sign * shear)
        yield "TranslateX", moved(2, sign * int(shift[0]))
        yield "TranslateY", moved(5, sign * int(shift[1]))
        yield "Rotate", image.rotate(sign * degrees, resample)
        for name in "Brightness", "Color", "Contrast", "Sharpness":
            yield name, getattr(ImageEnhance, name)(image).enhance(1 + sign * factor)


def assert_each_is_one_of(drawn, options, tolerance):
    names, images = zip(*((name, np.asarray(image, np.int16)) for name, image in options))
    errors = [np.abs(np.stack(images) - each).max(axis=(1, 2, 3)) for each in drawn]
    assert max(map(min, errors)) <= tolerance
    return [names[error.argmin()] for error in errors]


def test_rand_augment_is_one_of_pillows_adjustments():
    image = CAT.resize((40, 31))
    shift = [150 / 331 * side * 0.7 for side in image.size]
    options = candidates(image, 0.21, shift, 21, 0.63, 5, 76.5, Image.BICUBIC)
    drawn = results(image, V.RandAugment(1, 21, interpolation="bicubic"), 1400)
    counts = np.unique(assert_each_is_one_of(drawn, options, 2), return_counts=True)[1]
    assert len(counts) == 14 and counts.min() > 70 and counts.max() < 130
    twice = results(image, V.RandAugment(2, 21), 1960)
    # With two adjustments, one image in 196 stays as it was.
    assert 3 <= sum(np.array_equal(each, image) for each in twice) <= 25


def test_trivial_augment_is_one_of_pillows_adjustments():
    image = CAT.resize((40, 36))
    options = [
        (f"{name} {share}", each)
        for share in (0, 0.5, 1)
        for name, each in candidates(
            image,
            0.99 * share,
            [32 * share] * 2,
            135 * share,
            0.99 * share,
            round(8 - 6 * share),
            255 * (1 - share),
            Image.BILINEAR,
        )
    ]
    drawn = results(image, V.TrivialAugmentWide(3, "bilinear"), 700)
    assert (
        len(set(assert_each_is_one_of(drawn, options, 2))) == 3 + 11 * 2
    )  # Three have no magnitude.


FILTER = st.sampled_from(list(FILTERS))
SIZE = st.tuples(st.integers(1, 70), st.integers(1, 70))
OPERATIONS = st.one_of(
    st.builds(V.Resize, SIZE, FILTER, antialias=st.booleans()),
    st.builds(V.RandomResizedCrop, SIZE, interpolation=FILTER),
    st.builds(V.CenterCrop, SIZE),
    st.builds(
        V.RandomCrop,
        SIZE,
        st.integers(0, 80),
        st.just(True),
        padding_mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    ),
    st.builds(V.ScaleJitter, SIZE, interpolation=FILTER),
    st.builds(V.RandomRotation, st.just(180), FILTER, st.booleans()),
    st.builds(V.RandomAffine, st.just(30), st.just((1, 1)), st.just((0.1, 9)), st.just(80), FILTER),
    st.builds(V.TrivialAugmentWide, interpolation=FILTER),
    st.builds(V.GaussianBlur, st.sampled_from([1, 5, 23])),
    st.sampled_from(
        [
            V.RandomHorizontalFlip(),
            V.RandomVerticalFlip(),
            V.ColorJitter(0.9, 0.9, 0.9, 0.5),
            V.RandomGrayscale(0.5),
            V.RandomSolarize(0.5),
            V.Normalize(0.5, 0.2),
            V.RandomErasing(1, value="random"),
            V.RandomErasing(1, (0, 0.1), value=3),
        ]
    ),
)


@settings(max_examples=150)
@given(
    SIZE,
    st.sampled_from([1, 3]),
    st.sampled_from(["u1", "u1", "u2", "f4"]),
    st.lists(OPERATIONS, max_size=4),
)
def test_any_recipe_gives_the_same_on_both_paths_and_layouts(size, channels, dtype, ops):
    image = np.random.default_rng(size).integers(0, 256, (*size, channels)).astype(dtype)
    fast = results(image, ops, 4, mode=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_SIMD", "0")
        plain = results(np.asfortranarray(image), ops, 4, mode=None, layout="CHW")
    for one, other in zip(fast, plain, strict=True):
        assert one.dtype == other.dtype and np.array_equal(one, other.transpose(1, 2, 0))


@pytest.mark.parametrize(
    "op",
    [
        V.Resize((50, 300), "bicubic"),
        V.RandomRotation(30, "bicubic"),
        V.ColorJitter(0.5, 0.5, 0.5, 0.2),
        V.GaussianBlur(7),
        V.RandAugment(1, 15),
    ],
    ids=str,
)
def test_sixteen_bits_and_floats_agree_with_bytes(op):
    image = np.asarray(CAT)
    expected = np.stack(results(image, op, 40))
    for deep, scale in (image * np.uint16(257), 257), (image / np.float32(255), 1 / 255):
        ours = np.stack(results(deep, op, 40, mode=None))
        assert ours.dtype == deep.dtype
        assert gap(ours / scale, expected).mean(axis=(1, 2, 3)).max() < 2
