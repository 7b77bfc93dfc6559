"""Masks and boxes follow the image."""

import numpy as np
import pytest
from files import encoded
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import ramp
from PIL import Image

import feedline as fl
from feedline import vision as V

FILL = {"image": 0, "mask": 255}
MOVES = [
    V.RandomHorizontalFlip(),
    V.RandomVerticalFlip(),
    V.Resize((61, 97), "nearest"),
    V.RandomResizedCrop(64, (0.3, 1), interpolation="nearest"),
    V.ScaleJitter((80, 80), (0.7, 1.5), "nearest"),
    V.RandomShortestSize([50, 90], 120, "nearest"),
    V.RandomCrop(60, 5, True, FILL),
]
WARPS = [
    V.RandomRotation(180, expand=True, fill=FILL),
    V.RandomAffine(40, (0.2, 0.2), (0.8, 1.4), 15, fill=FILL),
]


def samples(sample, ops, count=1, **options):
    data = V.transform([sample] * count, ops, **{"layout": "HWC", **options})
    return fl.Loader(data, count, workers=0, collate=list).peek()


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MOVES + WARPS), max_size=4), st.booleans())
def test_a_mask_moves_with_its_image(ops, through_python):
    image = ramp(70, 90)
    sample = {
        "image": image,
        "x": image[..., 0],
        "both": image[..., :2].transpose(2, 0, 1).astype(int),
    }
    if through_python:
        with pytest.warns(UserWarning, match="must leave the geometry"):
            moved = samples(sample, [*ops[:1], np.asarray, *ops[1:]], 3, masks=["x", "both"])
    else:
        moved = samples(sample, ops, 3, masks=["x", "both"])
    for each in moved:
        expected = np.where(each["image"][..., 2:] == 255, each["image"][..., :2], 255)
        assert each["x"].dtype == np.uint8 and np.array_equal(each["x"], expected[..., 0])
        assert each["both"].dtype == int and np.array_equal(
            each["both"], expected.transpose(2, 0, 1)
        )


@settings(max_examples=60)
@given(st.lists(st.sampled_from(MOVES), max_size=3), st.sampled_from([[], *([w] for w in WARPS)]))
def test_a_box_stays_around_its_mask(ops, warp):
    boxes = [[5, 5, 30, 25], [40, 20, 85, 65], [70, 0, 90, 12]]
    masks = np.zeros((3, 70, 90), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes):
        mask[top:bottom, left:right] = True
    sample = {"image": ramp(70, 90), "ids": masks.astype(np.uint8), "boxes": boxes, "n": [0, 1, 2]}
    for each in samples(sample, ops + warp, 4, masks="ids", boxes="boxes", labels="n"):
        assert each["boxes"].dtype == np.float32 and each["boxes"].shape == (len(each["n"]), 4)
        for number, mask in enumerate(each["ids"] == 1):
            ys, xs = mask.nonzero()
            if len(xs) > 30:
                box = each["boxes"][each["n"].index(number)]
                outside = (box - [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) * [-1, -1, 1, 1]
                # A turned box that is cut by the edge is larger than what shows of it.
                assert outside.min() > -4 and (warp or outside.max() < 4)
        assert (each["boxes"] >= 0).all() and (
            each["boxes"] <= each["image"].shape[1::-1] * 2
        ).all()


def test_a_box_that_leaves_is_dropped_with_its_entries():
    sample = {
        "image": encoded(ramp(40, 60)),
        "boxes": np.array([[0, 0, 10, 10], [15, 5, 30, 20], [25, 12, 35, 18]]),
        "kind": np.array([7, 8, 9], np.int16),
        "name": ["a", "b", "c"],
        "shapes": np.arange(3, dtype=np.uint8)[:, None, None].repeat(40, 1).repeat(60, 2) > 1,
        "id": 5,
    }
    ops = [V.CenterCrop(20), V.Resize(40), V.RandomHorizontalFlip(1)]
    options = {"masks": "shapes", "boxes": "boxes", "labels": ["kind", "name", "shapes"]}
    (each,) = samples(sample, ops, **options)
    assert each["boxes"].tolist() == [[20, 0, 40, 20], [10, 4, 30, 16]]
    assert (each["kind"].tolist(), each["kind"].dtype, each["name"]) == (
        [8, 9],
        np.int16,
        ["b", "c"],
    )
    assert each["shapes"].dtype == bool and each["shapes"].mean(axis=(1, 2)).tolist() == [0, 1]
    assert each["id"] == 5 and sample["boxes"][1].tolist() == [15, 5, 30, 20]
    nothing = {
        "boxes": [],
        "kind": np.zeros(0, np.int16),
        "name": [],
        "shapes": np.zeros((0, 40, 60), bool),
    }
    (each,) = samples(sample | nothing, ops, **options)
    assert each["boxes"].shape == (0, 4) and each["shapes"].shape == (0, 40, 40)
    (each,) = samples(sample, [V.RandomCrop((42, 62), 1, fill=FILL)], **options)
    assert each["shapes"].sum(axis=(1, 2)).tolist() == [0, 0, 40 * 60]
    # What a crop has cut off does not come back with a turn.
    (each,) = samples(sample, [V.CenterCrop(20), V.RandomRotation((45, 45))], **options)
    assert each["name"] == ["b", "c"]


@pytest.mark.parametrize("mode", ["P", "L", "I;16"])
def test_class_ids_are_never_blended_or_coloured(mode):
    ids = (
        np.random.default_rng(0).choice([3, 200], (30, 40)).astype("u2" if mode == "I;16" else "u1")
    )
    mask = Image.fromarray(ids)
    if mode == "P":
        mask.putpalette(bytes(range(256))[::-1] * 3)
    ops = [
        V.RandomResizedCrop(50, interpolation="bicubic"),
        V.ColorJitter(0.9),
        V.GaussianBlur(5),
        V.RandomRotation(30, "bicubic", fill=FILL),
        V.Normalize(0.5, 0.5),
        V.RandomErasing(1),
    ]
    rows = [{"image": encoded(ramp(30, 40)), "mask": each} for each in (mask, encoded(mask, "PNG"))]
    batch = fl.Loader(V.transform(rows * 4, ops, masks="mask"), 8).peek()
    assert batch["image"].shape == (8, 3, 50, 50) and batch["mask"].shape == (8, 50, 50)
    assert batch["mask"].dtype == ids.dtype and np.unique(batch["mask"]).tolist() == [3, 200, 255]


def test_the_image_is_the_same_with_and_without_a_mask():
    sample = {"image": encoded(ramp(70, 90)), "mask": np.zeros((70, 90), np.float32)}
    ops = [V.RandomResizedCrop(20), V.RandAugment()]
    for one, other in zip(samples(sample, ops, 9), samples(sample, ops, 9, masks="mask")):
        assert np.array_equal(one["image"], other["image"])


def test_bad_masks_and_boxes_are_named():
    exif = Image.Exif()
    exif[0x0112] = 6
    sound = {"image": ramp(4, 6), "mask": np.zeros((4, 6), "u1"), "boxes": [[0, 0, 2, 2]], "n": [1]}
    options = {"masks": "mask", "boxes": "boxes", "labels": "n"}
    for change, error, message in [
        (
            {"mask": np.zeros((2, 3))},
            ValueError,
            r"mask has shape \(2, 3\), but the image is \(4, 6\)",
        ),
        ({"image": encoded(ramp(4, 6), exif=exif)}, ValueError, "exif=False"),
        ({"mask": "a.png"}, TypeError, "read_files"),
        ({"mask": b"\x89PNG"}, ValueError, "no image of a known format"),
        ({"boxes": [[3, 3, 1, 1]]}, ValueError, "COCO's are"),
        ({"boxes": [1, 2, 3]}, TypeError, r"shape \(boxes, 4\)"),
        ({"n": [1, 2]}, ValueError, "1 boxes, but its field 'n' has 2 entries"),
    ]:
        with pytest.raises(error, match=f"sample 0.*{message}"):
            samples(sound | change, [], **options)
    with pytest.raises(TypeError, match="uint8 cannot hold the fill -100"):
        samples(sound, [V.RandomCrop(9, 4, fill={"mask": -100})], **options)
    with pytest.raises(TypeError, match="cannot follow"), pytest.warns(UserWarning):
        samples(sound, [lambda image: image.resize((3, 3))], **options)
    with pytest.raises(ValueError, match="Give boxes= too"):
        samples(sound, [], labels="n")
    with pytest.raises(ValueError, match="one view only"):
        samples(sound, {"a": []}, masks="mask")
    with pytest.raises(KeyError, match="field='masks', but the fields are"):
        samples(sound, [], masks="masks")


def test_dropping_a_box_warns_unless_its_labels_are_named():
    sample = {"image": ramp(40, 60), "boxes": [[0, 0, 10, 10], [25, 12, 35, 18]], "kind": [7, 8]}
    with pytest.warns(UserWarning, match="labels="):
        samples(sample, [V.CenterCrop(20)], boxes="boxes")
    (cropped,) = samples(sample, [V.CenterCrop(20)], boxes="boxes", labels=[])
    (whole,) = samples(sample, [V.Resize(20)], boxes="boxes")
    assert (len(cropped["boxes"]), len(whole["boxes"])) == (1, 2)
