"""`vision.transform` in a loader: keyed draws, views, Python operations, and mixing batches."""

import pickle
import random
import zlib

import numpy as np
import pytest
from files import encoded, write
from pictures import gap, photo, ramp, result, results
from PIL import ImageOps
from support import assert_same, on_each_executor, through_json

import feedline as fl
from feedline import vision as V

RECIPE = [
    V.RandomResizedCrop(24, interpolation="bicubic"),
    V.RandomHorizontalFlip(),
    V.RandAugment(2, 9),
    V.Normalize(0.45, 0.25),
    V.RandomErasing(0.5, value="random"),
]


@pytest.fixture
def files(tmp_path):
    for index in range(12):
        image = photo().crop((index * 9, 0, 100 + index * 20, 90))
        kind = "PNG" if index == 3 else "JPEG"
        write(tmp_path / f"class{index % 2}/{index}.jpg", encoded(image, kind))
    return fl.read(tmp_path)


@on_each_executor
def test_draws_are_the_same_everywhere_and_resume(files, how):
    data = V.transform(files, {"a": RECIPE, "b": [V.RandomCrop(20), V.ColorJitter(0.4)]})
    loader = fl.Loader(data, 5, shuffle=True, workers=0)
    list(loader.steps(2))
    with fl.Loader(data, 5, shuffle=True, **how) as resumed:
        resumed.load_state_dict(through_json(loader.state_dict()))
        assert_same(list(resumed.steps(4)), list(loader.steps(4)))


def test_draws_follow_the_epoch_seed_and_position_alone(files):
    data = V.transform(files, RECIPE)
    first, second = (batch["image"] for batch in fl.Loader(data, 12).steps(2))
    reseeded = fl.Loader(data, 12, seed=1).peek()["image"]
    assert all((a != b).any() and (a != c).any() for a, b, c in zip(first, second, reseeded))
    assert np.array_equal(fl.Loader(data, 6, shard=(1, 2)).peek()["image"], first[1::2])
    assert np.array_equal(np.concatenate([b["image"] for b in fl.Loader(data, 5)]), first)
    assert np.array_equal(fl.Loader(V.transform(files.stream(), RECIPE), 12).peek()["image"], first)
    nested = pickle.loads(pickle.dumps([RECIPE[:2], [RECIPE[2], RECIPE[3:]]]))
    assert np.array_equal(fl.Loader(V.transform(files, nested), 12).peek()["image"], first)
    flip = V.RandomHorizontalFlip()
    twice = V.transform(V.transform([ramp(1, 2)] * 64, flip, layout="HWC"), flip)
    assert set(fl.Loader(twice, 64).peek()[:, 0, 0, 0].tolist()) == {0, 1}


def test_saved_states_go_on_with_these_images():
    """The draws are a stored format. If this fails, old checkpoints get other images."""
    ops = [
        V.ScaleJitter((60, 60), (0.8, 1.5)),
        V.RandomShortestSize([50, 60]),
        V.RandomCrop(48, 3),
        V.RandomAffine(10, (0.1, 0.1), (0.9, 1.1), 5),
        V.RandomRotation(10),
        V.RandomVerticalFlip(),
        V.RandomApply([V.ColorJitter(0.4, 0.4, 0.4, 0.1), V.GaussianBlur(5)]),
        V.RandomGrayscale(),
        V.RandomSolarize(200),
        V.TrivialAugmentWide(),
        *RECIPE,
    ]
    batch = fl.Loader(V.transform([ramp(70, 90)] * 50, {"a": ops, "b": RECIPE}), 50, seed=7).peek()
    assert [zlib.crc32(batch[name].tobytes()) for name in "ab"] == [1064959234, 1682715867]


def test_a_fixed_recipe_can_be_cached_and_a_random_one_cannot(files):
    small = V.transform(files, [V.Resize(40), V.RandomHorizontalFlip(0)], layout="HWC")
    assert_same(*(fl.Loader(V.transform(d, RECIPE), 12).peek() for d in (small, small.cache())))
    for op in *RECIPE[:3], V.RandomCrop(4), V.GaussianBlur(3), V.RandomRotation(5):
        with pytest.raises(ValueError, match="cache cannot follow a random image operation"):
            V.transform(files, op).cache()


def test_views_are_fields_with_draws_of_their_own(files):
    crop = [V.RandomResizedCrop(64, (0.7, 1), (1, 4))]
    views = {"a": crop, "b": crop, "whole": [V.Resize((50, 60)), V.Normalize(0, 1)]}
    batch = fl.Loader(V.transform(files, views), 12).peek()
    assert list(batch) == ["a", "b", "whole", "label"] and batch["whole"].shape == (12, 3, 50, 60)
    assert all((a != b).any() for a, b in zip(batch["a"], batch["b"]))
    assert np.array_equal(fl.Loader(V.transform(files, {"b": crop}), 12).peek()["b"], batch["b"])
    halves = fl.concat(*(V.transform(files.select(range(n, n + 6)), views) for n in (0, 6)))
    assert_same(fl.Loader(halves, 12).peek(), batch)
    own_sizes = V.transform(files, {"b": crop, "all": []})[0]
    assert np.array_equal(own_sizes["b"], batch["b"][0]) and own_sizes["all"].shape == (3, 90, 100)
    assert list(V.transform([(ramp(9, 9), 1)], views, 0)[0][0]) == list(views)
    with pytest.raises(KeyError, match="a field 'label' already"):
        V.transform(files, {"label": crop})[0]


def test_python_operations_are_drawn_resumed_and_blamed(files):
    def shaken(image):
        return image.rotate(random.random() * 90)

    with pytest.warns(UserWarning, match="in Python"):
        data = V.transform(
            files, {"a": [RECIPE[0], V.RandomApply([shaken]), *RECIPE[1:]], "b": RECIPE}
        )
        sometimes = results(ramp(2, 2), [V.RandomApply([ImageOps.mirror], 0.25)], 400)
        failing = V.transform(files, [lambda image: 1 / 0])
    assert 70 < sum(each[0, 0, 0] for each in sometimes) < 130
    with fl.Loader(data, 4, workers=2, executor="process") as loader:
        assert_same(list(loader), list(fl.Loader(data, 4, workers=0)))
    with pytest.raises(ZeroDivisionError) as caught:
        failing[0]
    assert caught.match(r"by <lambda> on sample 0 \(.*0.jpg")


def test_a_bad_image_can_be_skipped(files):
    rows = [row["image"] for row in files]
    rows[5] = rows[5][:900]
    data = V.transform(rows, {"a": RECIPE, "b": [V.RandomCrop(85)]})
    with pytest.raises(ValueError, match="sample 5.*truncated"):
        fl.Loader(data, 12).peek()
    _, info = fl.Loader(data, 12, on_error=fl.Skip(1), with_info=True).peek()
    assert info.valid.tolist() == [index != 5 for index in range(12)]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: V.Resize(0), ValueError, "size must be at least 1"),
        (lambda: V.Resize(9, "lanczos"), ValueError, "interpolation must be one of"),
        (lambda: V.Resize(9, max_size=9), ValueError, "larger than the short side"),
        (lambda: V.RandomHorizontalFlip(2), ValueError, "p must be from 0 to 1"),
        (lambda: V.RandomCrop(4, (1, 2, 3)), ValueError, "1, 2 or 4 integers"),
        (lambda: V.RandomCrop(4, fill={"masks": 1}), ValueError, "the key 'masks'"),
        (lambda: V.RandomCrop(10), ValueError, "wants 10 x 10.*has 9 x 8.*pad_if_needed"),
        (lambda: V.RandomCrop(9, 1, fill=(1, 2)), ValueError, "2 values.*3 channels"),
        (lambda: V.ColorJitter(hue=0.6), ValueError, "hue must be from 0 to 0.5"),
        (lambda: V.GaussianBlur(4), ValueError, "must be odd"),
        (lambda: V.RandAugment(2, 31), ValueError, "less than the 31 bins"),
        (lambda: V.Normalize(123, 58), ValueError, "Divide mean and std by 255"),
        (lambda: V.Normalize(0, 0), ValueError, "std must be positive"),
        (lambda: V.ScaleJitter(9, (1e7, 1e7)), ValueError, "limit"),
        (lambda: V.RandomHorizontalFlip, TypeError, "not the class"),
        (lambda: V.MixUp(num_classes=2), TypeError, "batch_map"),
        (lambda: "flip", TypeError, "an operation must be"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        result(ramp(8, 9), make())


def numbered(count):
    return fl.arrays(
        image=np.arange(count, dtype="f4").repeat(600).reshape(-1, 2, 15, 20),
        label=np.arange(count),
    )


@pytest.mark.parametrize("mixer", [V.MixUp, V.CutMix])
def test_images_and_labels_are_mixed_alike(mixer):
    loader = fl.Loader(numbered(4), 4, batch_map=mixer(num_classes=4), workers=0)
    batches = list(loader.steps(300))
    for batch in batches:
        share = batch["label"][0, 0]
        assert np.allclose(
            batch["label"], share * np.eye(4) + (1 - share) * np.eye(4)[[3, 0, 1, 2]], atol=1e-6
        )
        assert np.allclose(
            batch["image"].mean(axis=(1, 2, 3)), batch["label"] @ range(4), atol=1e-5
        )
        assert batch["label"].dtype == batch["image"].dtype == np.float32
        assert mixer is V.MixUp or set(np.unique(batch["image"][1])) <= {0, 1}
    # Beta(1, 1) is uniform. CutMix's rectangle is cut by the edges, so more is kept.
    low, high = (0.45, 0.55) if mixer is V.MixUp else (0.68, 0.78)
    assert low < np.mean([batch["label"][0, 0] for batch in batches]) < high


def test_mixing_refuses_labels_that_it_cannot_use():
    for options, error, message in [
        ({}, ValueError, "need num_classes"),
        ({"num_classes": 3}, ValueError, "below num_classes=3"),
        ({"labels_getter": "y"}, KeyError, "needs the field 'y'"),
    ]:
        with pytest.raises(error, match=message):
            fl.Loader(numbered(4), 4, batch_map=V.MixUp(**options)).peek()


@pytest.mark.parametrize(("layout", "other"), [("CHW", "HWC"), ("HWC", "CHW")])
def test_cutmix_refuses_the_other_layout(files, layout, other):
    data = V.decode(files, size=16, layout=other)
    with pytest.raises(ValueError, match=f"layout='{other}'"):
        fl.Loader(data, 2, batch_map=V.CutMix(num_classes=2, layout=layout)).peek()


@pytest.mark.filterwarnings("ignore:fl.vision has no native form")
class TestWhatAFunctionReturns:
    @pytest.mark.parametrize("mode", ["HSV", "YCbCr", "CMYK"])
    def test_pillows_mode_outlasts_a_native_operation(self, mode):
        ops = [lambda x: x.convert(mode), V.RandomHorizontalFlip(1), lambda x: x.convert("RGB")]
        expected = ImageOps.mirror(photo()).convert(mode).convert("RGB")
        assert not gap(result(photo(), *ops), expected).any()

    @pytest.mark.parametrize("after", [[], [V.RandomVerticalFlip(0)]])
    def test_an_array_may_have_its_channels_first(self, after):
        planes = result(ramp(6, 9), lambda x: np.array(x).transpose(2, 0, 1), *after, layout="CHW")
        assert np.array_equal(planes, ramp(6, 9).transpose(2, 0, 1))


def test_grey_and_solarising_do_not_clip_normalised_values():
    image, normalize = np.full((4, 5, 3), [0, 51, 255], np.uint8), V.Normalize(0.5, 0.25)
    grey = -2 * 0.299 - 1.2 * 0.587 + 2 * 0.114
    assert np.allclose(result(image, normalize, V.RandomGrayscale(1)), grey)
    assert np.allclose(result(image, normalize, V.RandomSolarize(0.5, 1)), [-2, -1.2, -1])
