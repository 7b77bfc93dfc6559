"""Decoding, measured against Pillow on real photographs."""

import numpy as np
import pytest
from files import encoded, parquet, write
from hypothesis import given, settings
from hypothesis import strategies as st
from pictures import gap, opened, photo
from PIL import Image, ImageFile, ImageOps
from support import assert_same, on_each_executor, through_json

import feedline as fl
from feedline.vision import decode


def one(image, **options):
    return decode([{"image": image}], **options)[0]["image"]


@pytest.fixture(params=["native", "pillow"])
def each_decoder(request, monkeypatch):
    monkeypatch.setenv("FEEDLINE_JPEG", request.param)
    expected = "Pillow" if request.param == "pillow" else "libjpeg-turbo"
    assert fl.vision.backend().jpeg.startswith(expected), "the tests need libjpeg-turbo's headers"


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "rocket"])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_results_stay_within_the_stated_tolerance(each_decoder, name, subsampling):
    data = encoded(photo(name), quality=92, subsampling=subsampling)
    whole = opened(data)
    assert gap(one(data), whole).max() <= 1
    for height, width in (224, 224), (700, 333), (100, 64), (32, 32), (1, 1):
        error = gap(one(data, size=(height, width)), whole.resize((width, height), Image.BILINEAR))
        shrinks = min(whole.height / height, whole.width / width) >= 3
        assert error.mean() <= 2 if shrinks else error.max() <= 2
    size = [int(256 * side / min(whole.size)) for side in whole.size]
    left, top = (round((side - 224) / 2) for side in size)
    centre = whole.resize(size, Image.BILINEAR).crop((left, top, left + 224, top + 224))
    assert gap(one(data, size=224, crop="center", resize=256), centre).max() <= 2


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0},
        {"subsampling": 1},
        {"subsampling": 2},
        {"progressive": True},
        {"restart_marker_blocks": 3},
    ],
    ids=str,
)
def test_decoding_only_the_crop_changes_nothing(options):
    data = encoded(photo("chelsea").crop((0, 0, 301, 203)), **options)
    files, arrays = (
        fl.Loader(
            decode([image] * 200, size=80, crop="random", flip=True, scale=(0.001, 1)), 200
        ).peek()
        for image in (data, one(data))
    )
    assert np.array_equal(files, arrays)


def test_random_crops_have_the_usual_distribution():
    x, y = np.meshgrid(np.arange(250), np.arange(250))
    ramp = np.stack([x, y, x], axis=2).astype(np.uint8)
    loader = fl.Loader(decode([ramp] * 1000, size=250, crop="random", flip=True), 50)
    corners = np.concatenate([batch[:, [0, -1], [0, -1], :2] for batch in loader]).astype(int)
    width, height = (np.abs(corners[:, 1] - corners[:, 0]) + 1).T
    area, ratio = width * height / 250**2, width / height
    assert 0.075 < area.min() < 0.1 and area.max() > 0.9 and 0.44 < area.mean() < 0.52
    assert 0.73 < ratio.min() < 0.77 and 1.3 < ratio.max() < 1.37
    assert 0.45 < (corners[:, 0, 0] > corners[:, 1, 0]).mean() < 0.55
    assert np.abs(corners.mean(axis=(0, 1)) - 124.5).max() < 4
    assert (corners[:, :, 0].min(), corners[:, :, 0].max()) == (0, 249)
    strip = one(ramp[:5], size=5, crop="random", scale=(0.9, 1), ratio=(1, 1))
    assert strip[0, :, 0].tolist() == [122, 123, 124, 125, 126]


@settings(max_examples=60)
@given(*[st.integers(1, 90)] * 4, st.sampled_from([None, "center", "random"]))
def test_any_shape_resizes_like_pillow_on_both_paths(height, width, to_height, to_width, crop):
    image = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    options = {"size": (to_height, to_width), "crop": crop}
    fast = one(image, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEEDLINE_SIMD", "0")
        assert fl.vision.backend().resize == "portable"
        assert np.array_equal(one(image, **options), fast)
    if crop is None:
        assert (
            gap(fast, Image.fromarray(image).resize((to_width, to_height), Image.BILINEAR)).max()
            <= 2
        )


@pytest.mark.parametrize("dtype", [None, "float16", np.float64])
def test_normalising_and_layout(dtype):
    data, mean, std = encoded(photo()), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    levels = one(data, size=(30, 40))
    ours = one(data, size=(30, 40), mean=mean, std=std, layout="CHW", dtype=dtype)
    assert ours.itemsize == {"float16": 2, np.float64: 8}.get(dtype, 4) and ours.flags.c_contiguous
    assert np.array_equal(ours, ((levels / 255 - mean) / std).astype(ours.dtype).transpose(2, 0, 1))
    assert np.array_equal(one(data, size=(30, 40), layout="CHW"), levels.transpose(2, 0, 1))
    assert np.array_equal(one(data, size=(30, 40), dtype="float64"), levels / 255)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("P", "PNG", {"transparency": bytes(range(200))}),
        ("P", "GIF", {}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("1", "BMP", {}),
        ("CMYK", "TIFF", {}),
        ("RGB", "WEBP", {}),
    ],
)
def test_every_mode_becomes_rgb(each_decoder, mode, format, options):
    data = encoded(photo("chelsea").convert(mode), format, **options)
    assert gap(one(data), np.asarray(opened(data).convert("RGBA"))[..., :3]).max() <= 1
    if mode == "CMYK":
        assert gap(one(data), photo("chelsea")).mean() < 5


def test_sixteen_bits_are_scaled_and_arrays_are_taken():
    grey = np.asarray(photo().convert("L"))
    deep, expected = grey.astype(np.uint16) * 257, np.stack([grey] * 3, axis=2)
    for image in (
        encoded(deep, "PNG"),
        encoded(deep, "TIFF"),
        deep,
        grey,
        Image.fromarray(grey),
    ):
        assert np.array_equal(one(image), expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_exif_orientation(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(photo("chelsea").crop((100, 0, 261, 117)), format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(opened(data)))
    assert gap(one(data), upright).max() <= 1
    assert gap(one(data, exif=False), opened(data)).max() <= 1
    for crop in ("random", "center"):
        ours, theirs = (
            fl.Loader(decode([image] * 8, size=(60, 70), crop=crop, flip=True), 8).peek()
            for image in (data, upright)
        )
        assert gap(ours, theirs).max() <= 2


def claiming(data, width, height):
    start = data.index(b"\xff\xc0") + 5
    return data[:start] + height.to_bytes(2) + width.to_bytes(2) + data[start + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) * 9 // 10], "truncated"),
        (lambda data: data[:100], "(?i:truncated)"),
        (lambda data: b"", "empty"),
        (lambda data: b"<html>404</html>", "no image.*<html>"),
        (lambda data: encoded(photo(), "PNG")[:200_000], "truncated"),
        (lambda data: claiming(data, 60000, 60000), "limit"),
    ],
)
def test_a_bad_file_is_an_error_with_its_path(each_decoder, tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    good = encoded(photo())
    for name, content in ("a.jpg", good), ("b.jpg", damage(good)), ("c.jpg", good):
        write(tmp_path / name, content)
    for options in ({}, {"size": 8, "crop": "random", "scale": (0.01, 0.01)}):
        batches = iter(fl.Loader(decode(fl.read(tmp_path), **options), 1))
        next(batches)
        with pytest.raises(ValueError, match=f"b.jpg.*{message}") as caught:
            next(batches)
        assert caught.match(r"on_error=fl.Skip\(n\).*feedline check")
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_pillow_misses_damage_before_an_end_marker_as_the_manual_says(monkeypatch):
    monkeypatch.setenv("FEEDLINE_JPEG", "pillow")
    data = encoded(photo())
    assert (one(data[: len(data) // 2] + b"\xff\xd9")[-1] == 128).all()


def test_what_the_decoder_only_warns_of():
    data = encoded(photo())
    with pytest.raises(ValueError, match="damaged"):
        one(data[: len(data) // 2] + b"\xff\xd9")
    assert np.array_equal(one(data + b"trailer"), one(data))
    data = encoded(photo().resize((16, 16)), progressive=True)
    end = data.index(b"\xff\xc4", start := data.index(b"\xff\xda"))
    with pytest.raises(ValueError, match="limit of 256 scans"):
        one(data[:end] + data[start:end] * 300 + data[end:])


@settings(max_examples=300)
@given(
    st.booleans(),
    st.lists(st.tuples(st.integers(0, 1200), st.integers(0, 255)), max_size=6),
    st.sampled_from([None, 5, 40]),
)
def test_damaged_bytes_give_an_image_or_an_error(progressive, changes, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = bytearray(encoded(photo().resize((50, 40)), progressive=progressive, exif=exif))
    for place, value in changes:
        data[place % len(data)] = value
    try:
        assert one(bytes(data), size=size, crop=size and "random").shape[2] == 3
    except ValueError as error:
        assert "cannot decode sample 0" in str(error)


@pytest.fixture
def folder(tmp_path):
    for index in range(12):
        image = photo().crop((index * 9, 0, 200 + index * 20, 150))
        write(
            tmp_path / f"class{index % 2}/{index}.jpg",
            encoded(image, "PNG" if index == 3 else "JPEG"),
        )
    return tmp_path


@on_each_executor
def test_crops_are_the_same_everywhere_and_resume(folder, how):
    data = decode(fl.read(folder), size=24, crop="random", flip=True)
    loader = fl.Loader(data, 5, shuffle=True, workers=0)
    list(loader.steps(2))
    with fl.Loader(data, 5, shuffle=True, **how) as resumed:
        resumed.load_state_dict(through_json(loader.state_dict()))
        assert_same(list(resumed.steps(4)), list(loader.steps(4)))


def test_crops_change_by_epoch_and_seed_but_not_by_rank(folder):
    data = decode(fl.read(folder), size=24, crop="random")
    first, second = (batch["image"] for batch in fl.Loader(data, 12).steps(2))
    reseeded = fl.Loader(data, 12, seed=1).peek()["image"]
    assert all((a != b).any() and (a != c).any() for a, b, c in zip(first, second, reseeded))
    assert np.array_equal(fl.Loader(data, 6, shard=(1, 2)).peek()["image"], first[1::2])
    with pytest.raises(ValueError, match="cache cannot follow a random crop"):
        data.cache()


@pytest.mark.parametrize("first", [{}, {"size": 64, "crop": "center"}], ids=str)
def test_decode_then_cache_then_crop(folder, first):
    decoded = decode(fl.read(folder), **first)
    batches = (
        fl.Loader(decode(data, size=24, crop="random", flip=True), 12).peek()
        for data in (decoded.cache(), decoded)
    )
    assert_same(*batches)


def test_bytes_come_from_any_source(folder, tmp_path):
    files = [row["image"] for row in fl.read(folder)]
    expected = fl.Loader(decode(files, size=8), 12).peek()
    table = write(
        tmp_path / "a.parquet", parquet({"image": [{"bytes": b, "path": None} for b in files]})
    )
    for data, field in [
        (fl.read(table), "image"),
        ([(0, image) for image in files], 1),
        (fl.stream(lambda: ({"jpg": image} for image in files)), "jpg"),
    ]:
        assert np.array_equal(fl.Loader(decode(data, field, 8), 12).peek()[field], expected)
    halves = fl.concat(decode(files[:5], size=8), decode(files[5:], size=8).map(np.copy))
    assert np.array_equal(fl.Loader(halves, 12).peek(), expected)
    padded = fl.Loader(decode(files), 12, collate=fl.Collate(pad_value=0)).peek()
    assert padded.shape == (12, 150, 321, 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"crop": "random"}, ValueError, "needs the size"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 8, "crop": "centre"}, ValueError, "crop must be one of"),
        ({"size": 8, "resize": 9}, ValueError, "before crop='center'"),
        ({"size": 8, "crop": "center", "resize": 7}, ValueError, "at least 8"),
        ({"mean": (123, 116, 103)}, ValueError, "Divide both by 255"),
        ({"std": (1, 0, 1)}, ValueError, "std must be positive"),
        ({"mean": 0.5, "dtype": "uint8"}, ValueError, "cannot hold"),
        ({"scale": (0.5, 0.1)}, ValueError, "low <= high"),
        ({"field": "jpg"}, KeyError, "the fields are"),
        ({}, TypeError, "must be bytes or an array, not 'a.jpg'"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        one("a.jpg", **options)


@pytest.mark.parametrize("size", [64, (64, 48)])
def test_a_size_in_the_place_of_the_field(size):
    image = np.zeros((4, 4, 3), np.uint8)
    for sample in {"image": image}, (image, 0), image:
        with pytest.raises(KeyError) as caught:
            fl.Loader(decode([sample], size), 1).peek()
        assert f"Did you mean size={size}?" in str(caught.value)
