"""Users' own transforms, run natively and by torchvision and timm themselves.

`make test-torchvision` runs this. It needs a build of PyTorch of several GB, and downloads a model.
"""

import random

import numpy as np
import pytest
import timm
import torch
from files import encoded
from pictures import gap, opened, photo, ramp, result, results
from PIL import Image, ImageOps
from scipy import stats
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import feedline as fl
from feedline import vision as V

pytestmark = pytest.mark.filterwarnings("ignore:The transform `ToTensor", "ignore:Anti-alias")
SMALL = photo("chelsea").resize((60, 44))
BICUBIC, BILINEAR = v2.InterpolationMode.BICUBIC, v2.InterpolationMode.BILINEAR
DRAWS = 1500


def pixels(image):
    return np.atleast_3d(image.permute(1, 2, 0) if torch.is_tensor(image) else image)


@pytest.mark.parametrize("T", [v1, v2])
@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (
            lambda T: [
                T.Resize(30, BICUBIC),
                T.CenterCrop(28),
                T.ToTensor(),
                T.Normalize([0.4] * 3, [0.5] * 3),
            ],
            0.016,
        ),
        (lambda T: [T.Resize(30, max_size=35, antialias=False), T.CenterCrop((40, 31))], 2),
        (lambda T: [T.ToTensor(), T.Resize((20, 25), antialias=False)], 1e-5),
        (
            lambda T: [
                T.PILToTensor(),
                T.ConvertImageDtype(torch.float32),
                T.RandomSolarize(0.5, 1),
            ],
            1e-6,
        ),
        (lambda T: [T.Pad((1, 2, 3, 4), padding_mode="reflect"), T.Grayscale()], 0),
        (lambda T: [T.RandomCrop((50, 64), (1, 2, 3, 4), fill=(1, 2, 3)), T.Grayscale(3)], 0),
        (lambda T: [T.RandomAffine((9, 9), None, (0.8, 0.8), (5, 5, 12, 12), BILINEAR, 70)], 2),
        (lambda T: [T.RandomRotation((33, 33), BILINEAR, True)], 2),
        (lambda T: [T.GaussianBlur((3, 7), (1.5, 1.5))], 1),
        (lambda T: [T.RandomInvert(1), T.RandomEqualize(1), T.RandomPosterize(3, 1)], 0),
        (lambda T: [T.RandomAutocontrast(1), T.RandomAdjustSharpness(2, 1)], 2),
        (lambda T: [T.ToTensor(), T.ColorJitter(hue=(0.3, 0.3))], 1e-5),
        (lambda T: [T.ToTensor(), T.RandomVerticalFlip(1), T.ToPILImage()], 0),
    ],
)
def test_fixed_transforms_give_the_same_pixels(T, make, tolerance):
    transform = T.Compose(make(T))
    ours, theirs = result(SMALL, transform), pixels(transform(SMALL))
    assert ours.dtype == theirs.dtype and gap(ours, theirs).max() <= tolerance


def features(image):
    """Numbers that move with an image's size, geometry, colour and sharpness."""
    image = np.asarray(image, float)
    height, width, _ = image.shape
    halves = image[: height // 2].mean(), image[:, : width // 2].mean()
    edges = np.abs(np.diff(image, axis=0)).mean(), np.abs(np.diff(image, axis=1)).mean()
    return height, width, *image.mean(axis=(0, 1)), image.std(), *halves, *edges


def assert_same_distribution(ours, transform):
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(0)
    theirs = np.array([features(pixels(transform(SMALL))) for _ in range(DRAWS)])
    drawn = np.array([features(each) for each in results(SMALL, ours, DRAWS)])
    # Many draws give the very same image, so a little noise hides differences in rounding.
    unit = 1 if theirs[:, 5].mean() > 5 else 1 / 50
    noise = np.random.default_rng(0).normal(0, 2 * unit, (2, *theirs.shape))
    assert stats.ks_2samp(drawn + noise[0], theirs + noise[1]).pvalue.min() > 1e-4


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomCrop", (50, 2, True)),
        ("RandomResizedCrop", (32,)),
        ("RandomHorizontalFlip", (0.3,)),
        ("RandomVerticalFlip", ()),
        ("RandomAffine", (30, (0.3, 0.1), (0.5, 1.5), (-20, 5, 0, 30))),
        ("RandomRotation", ((-10, 80), BILINEAR, True)),
        ("ScaleJitter", ((50, 90), (0.3, 2))),
        ("RandomShortestSize", ([20, 40, 70], 80)),
        ("ColorJitter", (0.4, 0.9, 0.6, 0.2)),
        ("RandomGrayscale", (0.3,)),
        ("GaussianBlur", (9,)),
        ("RandomSolarize", (100,)),
        ("RandAugment", (2, 17)),
        ("TrivialAugmentWide", ()),
        ("RandomErasing", (0.8,)),
    ],
)
def test_each_random_operation_has_torchvisions_distribution(name, arguments):
    before = [v2.PILToTensor()] * (name == "RandomErasing")
    theirs = v2.Compose([*before, getattr(v2, name)(*arguments)])
    assert_same_distribution(getattr(V, name)(*arguments), theirs)
    ours = results(SMALL, getattr(V, name)(*arguments), 20)
    for T in (v1, v2) if hasattr(v1, name) else (v2,):
        converted = results(SMALL, getattr(T, name)(*arguments), 20)
        assert all(map(np.array_equal, converted, ours))


def test_the_comparison_notices_another_distribution():
    with pytest.raises(AssertionError):
        assert_same_distribution(V.RandAugment(2, 12), v2.RandAugment(2, 17))


@pytest.mark.parametrize(
    "transform",
    [
        v1.AutoAugment(),
        v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
        v1.RandomChoice([v1.RandomInvert(1), v1.CenterCrop(20)], [3, 1]),
        v2.RandomOrder([v2.RandomSolarize(90, 1), v2.RandomInvert(1), v2.RandomApply([v2.Pad(9)])]),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_further_transforms_of_torchvision(transform):
    assert_same_distribution(transform, transform)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "interpolation": "bicubic",
            "re_prob": 0.25,
            "re_mode": "pixel",
        },
        {"auto_augment": "rand-m6-n3-mstd101-p0.9", "re_prob": 1, "re_mode": "rand", "re_count": 3},
        {"auto_augment": "rand-m7-tweights", "use_prefetcher": True},
        {
            "auto_augment": "original",
            "vflip": 0.5,
            "grayscale_prob": 0.2,
            "gaussian_blur_prob": 0.3,
        },
    ],
    ids=str,
)
def test_timms_training_transforms(options):
    transform = timm.data.create_transform(32, is_training=True, **options)
    assert_same_distribution(transform, transform)


@pytest.mark.parametrize("level", [3, 9])
@pytest.mark.parametrize("name", [n for n in timm.data.auto_augment.NAME_TO_OP if "Blur" not in n])
def test_each_of_timms_adjustments(name, level):
    settings = {"translate_const": 20, "img_mean": (9, 99, 199), "interpolation": Image.BICUBIC}
    op = timm.data.auto_augment.AugmentOp(name, 1, level, settings)
    random.seed(0)
    theirs = [op(SMALL) for _ in range(20)]
    for ours in results(SMALL, op, 6):
        assert min(gap(ours, each).max() for each in theirs) <= 2


def test_unknown_transforms_get_the_type_that_they_would_have():
    seen = []
    note = v2.Lambda(lambda image: seen.append(type(image)) or image)
    for ops, types in [
        (
            [note, v2.ToImage(), note, v2.ToPureTensor(), note],
            [Image.Image, tv_tensors.Image, torch.Tensor],
        ),
        (
            [note, v2.ToPILImage(), note, v1.ToTensor(), note],
            [torch.Tensor, Image.Image, torch.Tensor],
        ),
    ]:
        seen.clear()
        with pytest.warns(UserWarning, match="Lambda") as said:
            result(SMALL, v2.Compose(ops))
        assert len(said) == 1 and seen == types
    lanczos = v1.Compose([v1.Resize(20, Image.LANCZOS), ImageOps.invert, v1.ToTensor()])
    with pytest.warns(UserWarning, match="Resize, invert"):
        assert gap(result(SMALL, lanczos), pixels(lanczos(SMALL))).max() < 1e-6


@pytest.mark.parametrize("wrap", [lambda function: function, v1.Lambda, v2.Lambda])
def test_a_function_that_makes_the_tensor_gets_a_pillow_image(wrap):
    ops = v1.Compose([v1.CenterCrop(30), wrap(v1.functional.to_tensor), v1.Normalize(0.5, 0.5)])
    with pytest.warns(UserWarning, match="in Python"):
        assert gap(result(SMALL, ops), pixels(ops(SMALL))).max() < 1e-6


def test_timms_random_filter_is_native():
    ops = timm.data.create_transform(24, is_training=True, interpolation="random")
    assert result(SMALL, ops).shape == (24, 24, 3)  # A warning of Python would be an error.


def test_a_v2_transform_in_python_gets_an_empty_list_of_boxes():
    with pytest.warns(UserWarning, match="RandomIoUCrop"):
        data = V.transform([{"image": SMALL, "boxes": []}], [v2.RandomIoUCrop()], boxes="boxes")
    assert data[0]["boxes"].shape == (0, 4)


def test_masks_and_boxes_agree_with_torchvision():
    fill = {tv_tensors.Mask: 255, "others": 0}
    ops = v2.Compose(
        [
            v2.RandomHorizontalFlip(1),
            v2.Resize((88, 120)),
            v2.RandomAffine((15, 15), fill=fill),
            v2.CenterCrop(70),
            v2.SanitizeBoundingBoxes(),
            v2.ToImage(),
            v2.ToDtype(
                {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None},
                True,
            ),
        ]
    )
    boxes, mask = [[0.0, 0, 5, 4], [20, 10, 35, 30], [30, 20, 58, 26]], ramp(44, 60)[..., 0] // 9
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(44, 60)),
        "labels": torch.arange(3),
        "mask": tv_tensors.Mask(mask),
    }
    _, theirs = ops(SMALL, target)
    sample = {"image": SMALL, "boxes": boxes, "labels": [0, 1, 2], "mask": mask}
    ours = V.transform([sample], ops, masks="mask", boxes="boxes", labels="labels")[0]
    assert ours["labels"] == theirs["labels"].tolist() == [1, 2]
    assert np.allclose(ours["boxes"], theirs["boxes"], atol=1e-3)
    assert ours["mask"].dtype == np.int64 and (ours["mask"] != theirs["mask"].numpy()).mean() < 0.01


def test_a_v2_transform_in_python_moves_masks_and_boxes():
    mask = np.zeros((44, 60), np.uint8)
    mask[10:30, 20:35] = 1
    sample = {"image": mask * 255, "mask": mask, "boxes": [[20, 10, 35, 30]]}
    ops = [V.RandomHorizontalFlip(), v2.RandomZoomOut(p=1), V.RandomVerticalFlip()]
    with pytest.warns(UserWarning, match="RandomZoomOut, which will run in Python, more slowly$"):
        data = V.transform([sample] * 9, ops, masks="mask", boxes="boxes")
    for each in data:
        ys, xs = each["mask"].nonzero()
        assert np.array_equal(each["image"][0], each["mask"] * 255)
        assert each["boxes"].tolist() == [[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]]


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_has_torchvisions_distribution(name):
    rng, images = np.random.default_rng(0), torch.zeros(2, 1, 30, 50)
    torch.manual_seed(0)
    ours, theirs = (getattr(each, name)(alpha=0.8, num_classes=2) for each in (V, v2))
    shares = [
        (
            float(ours((images, torch.arange(2)), rng)[1][0, 0]),
            float(theirs(images, torch.arange(2))[1][0, 0]),
        )
        for _ in range(DRAWS)
    ]
    assert stats.ks_2samp(*zip(*shares)).pvalue > 1e-4


def test_a_pretrained_network_sees_the_same():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    rng, files = np.random.default_rng(0), []
    for name in ["astronaut", "coffee", "chelsea", "rocket"] * 100:
        (left, top), size = rng.integers(0, 60, 2), rng.integers([240, 180], [380, 240])
        # The largest are decoded at half scale.
        enlarged = (size * rng.choice([1, 2, 2, 5])).tolist()
        part = photo(name).resize(
            enlarged, Image.LANCZOS, (left, top, left + size[0], top + size[1])
        )
        files.append(encoded(part, quality=90))
    agreed = 0
    with torch.no_grad():
        for start, ours in zip(
            range(0, 400, 50), fl.Loader(V.transform(files, transform), 50, framework="torch")
        ):
            theirs = torch.stack([transform(opened(each)) for each in files[start : start + 50]])
            agreed += int((model(ours).argmax(1) == model(theirs).argmax(1)).sum())
    print(f"{agreed} of {len(files)} agree")
    assert agreed >= 0.98 * len(files)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("library", ["v1", "v2", "timm"])
def test_a_transform_that_is_changed_between_epochs_is_read_again(library, workers):
    def make(side):
        if library == "timm":
            return timm.data.create_transform(side, is_training=True)
        T = {"v1": v1, "v2": v2}[library]
        return T.Compose([T.RandomResizedCrop(side), T.ToTensor()])

    images = np.stack([np.asarray(SMALL)] * 4)
    transform = make(8)
    with fl.Loader(
        V.transform(images, transform), 4, executor="process", workers=workers
    ) as loader:
        for epoch, side in enumerate([8, 8, 12, 16]):
            transform.transforms[0].size = side, side
            fresh = fl.Loader(V.transform(images, make(side)), 4, workers=0)
            fresh.set_epoch(epoch)
            (batch,) = loader
            assert batch.shape == (4, 3, side, side) and np.array_equal(batch, fresh.peek())
