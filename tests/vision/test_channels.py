"""No channel, page or bit is dropped without a word, and `mode=None` keeps them all."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from files import encoded
from pictures import gap, opened, photo, result
from PIL import Image, ImageOps

import feedline as fl
from feedline import vision as V


def noise(channels, dtype="u1"):
    top = 256 if dtype == "u1" else 30_000
    return np.random.default_rng(0).integers(0, top, (9, 12, channels)).astype(dtype)


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def pages(pixels):
    first, *rest = (Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1))
    return encoded(first, "TIFF", save_all=True, append_images=rest)


def bands(pixels):
    return tiff(
        pixels.transpose(2, 0, 1),
        photometric="minisblack",
        planarconfig="separate",
        compression="lzw",
    )


def rgb_and_more(pixels):
    return tiff(pixels, photometric="rgb", extrasamples=["unspecified"] * (pixels.shape[2] - 3))


KINDS = {
    "two in an array": (noise(2), np.asarray, "further channels"),
    "four in an array": (noise(4), np.asarray, "further channels"),
    "pages": (noise(3), pages, "further pages"),
    "infrared": (noise(4), rgb_and_more, "further channels"),
    "alpha": (noise(4), lambda pixels: encoded(pixels, "PNG"), "transparency"),
    "deep array": (noise(3, "u2"), np.asarray, "bit depth"),
    "deep grey PNG": (noise(1, "u2"), lambda pixels: encoded(pixels[..., 0], "PNG"), "bit depth"),
    "deep colour PNG": (noise(3, "u2"), imagecodecs.png_encode, "bit depth"),
    "deep colour TIFF": (noise(3, "u2"), rgb_and_more, "bit depth"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_rgb_loses_is_named_and_no_mode_keeps_it(kind):
    pixels, store, lost = KINDS[kind]
    kept = result(store(pixels), V.RandomHorizontalFlip(1), mode=None)
    assert kept.dtype == pixels.dtype and np.array_equal(kept, pixels[:, ::-1])
    with pytest.warns(UserWarning, match=f"loses its {lost}.*mode=None"):
        assert result(store(pixels)).shape == (9, 12, 3)
    if lost.startswith("further"):
        with pytest.warns(UserWarning, match=f"loses its {lost}"):
            V.decode([store(pixels)], size=4)[0]


@pytest.mark.parametrize("store", [np.asarray, bands])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
def test_many_channels(store, dtype):
    pixels = np.tile(noise(13, dtype), (2, 2, 1))
    kept = result(store(pixels), mode=None)
    assert kept.dtype == dtype.replace("i2", "f4") and np.array_equal(kept, pixels)
    ops = V.Resize((7, 30), "bicubic"), V.RandomRotation((9, 9), "bilinear"), V.GaussianBlur(3, 1)
    planes = [result(pixels[..., c], *ops, mode=None) for c in range(13)]
    assert np.array_equal(result(store(pixels), *ops, mode=None), np.concatenate(planes, axis=2))
    with pytest.raises((ValueError, UserWarning), match="mode=None"):
        result(store(pixels))
    with pytest.raises(ValueError, match="need 1 or 3 channels, and the image has 13"):
        result(store(pixels), V.RandomGrayscale(1), mode=None)


def test_sixteen_bits_stay_apart_and_normalise_from_their_own_white():
    close = np.array([[1000, 1001]], np.uint16)
    assert result(close, V.Resize((2, 4)), mode=None)[1, :, 0].tolist() == [1000, 1000, 1001, 1001]
    assert np.allclose(result(close, V.Normalize(0, 1), mode=None)[..., 0], close / 65535)
    lossless = imagecodecs.jpeg2k_encode(noise(3, "u2"), codecformat="jp2")
    assert np.array_equal(result(lossless, mode=None), noise(3, "u2"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_are_turned_upright(orientation):
    deep, shallow = (
        tiff(pixels, photometric="rgb", extratags=[(0x0112, "H", 1, orientation)])
        for pixels in (noise(3) * np.uint16(257), noise(3))
    )
    assert np.array_equal(result(deep, mode=None) // 257, ImageOps.exif_transpose(opened(shallow)))
    assert np.array_equal(result(deep, mode=None, exif=False) // 257, noise(3))


@pytest.mark.parametrize("stored", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_each_mode(stored, format):
    data = encoded(photo().resize((50, 40)).convert(stored), format)
    for mode in "RGB", "L", None:
        expected = np.atleast_3d(opened(data).convert(mode or stored))
        assert gap(result(data, mode=mode), expected).max() <= 1


def test_what_cannot_be_kept_is_refused():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    for image, error, message in [
        (
            encoded(frames[0], "GIF", save_all=True, append_images=frames[1:]),
            ValueError,
            "all frames",
        ),
        (
            encoded(frames[0], "PNG", save_all=True, append_images=frames[1:]),
            ValueError,
            "all frames",
        ),
        (b"P6 1 1 65535\n" + bytes(6), ValueError, "all frames and bits of this PPM"),
        (np.zeros((4, 4, 3)), TypeError, "float64 would lose digits"),
        (np.zeros((3, 32, 32), np.uint8), ValueError, "Keep layout='HWC'"),
    ]:
        with pytest.raises(error, match=message):
            result(image, mode=None)
    assert result(frames[0].convert("RGBA"))[0, 0].tolist() == [255, 0, 0]  # Opaque: no warning.


@pytest.mark.parametrize("decoder", ["native", "pillow"])
def test_both_jpeg_decoders_read_xmp_and_unmarked_inks(monkeypatch, decoder):
    monkeypatch.setenv("FEEDLINE_JPEG", decoder)
    exif, wide = Image.Exif(), Image.new("RGB", (40, 20))
    exif[0x010F] = "a camera"
    for xmp in b'<a tiff:Orientation="6"/>', b"<tiff:Orientation>8</tiff:Orientation>":
        assert result(encoded(wide, xmp=xmp, exif=exif)).shape == (40, 20, 3)
    exif[0x0112] = 1
    assert result(encoded(wide, xmp=xmp, exif=exif)).shape == (20, 40, 3)
    data = encoded(Image.new("CMYK", (8, 8), (255, 0, 255, 0)))
    marker = data.index(b"\xff\xee")
    unmarked = fl.vision.decode([data[:marker] + data[marker + 16 :]])[0]
    assert unmarked[0, 0].tolist() == [0, 255, 0]


@pytest.mark.parametrize("channels", [1, 3])
def test_channels_may_come_first_where_that_is_plain(channels):
    pixels = noise(channels)
    first = [pixels.transpose(2, 0, 1), pixels]
    batch = fl.Loader(V.transform(first, [V.RandomHorizontalFlip(1)], layout="HWC"), 2).peek()
    assert batch.shape == (2, 9, 12, 3) and (batch == pixels[:, ::-1]).all()
