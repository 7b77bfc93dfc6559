"""PyTorch's tensors in recipes. The other tests of images need no framework."""

import numpy as np
import pytest
import torch
from pictures import gap, ramp, result, results
from PIL import Image, ImageOps
from support import assert_same

import feedline as fl
from feedline import vision as V


@pytest.mark.parametrize("channels", [1, 3])
def test_a_tensor_may_have_its_channels_first_or_last(channels):
    pixels = torch.tensor(ramp(9, 12)[..., :channels])
    images = [pixels.permute(2, 0, 1), pixels, pixels.numpy()]
    batch = fl.Loader(V.transform(images, [V.RandomHorizontalFlip(1)], layout="HWC"), 3).peek()
    assert batch.shape == (3, 9, 12, 3) and (batch == pixels.numpy()[:, ::-1]).all()


def test_decode_takes_a_tensor_and_pytorchs_dtypes():
    pixels = ramp(9, 12)
    assert_same(V.decode([torch.tensor(pixels)])[0], pixels)
    normalised = V.decode([pixels], mean=0.5, std=0.25, dtype=torch.float32)[0]
    assert_same(normalised, ((pixels / 255 - 0.5) / 0.25).astype(np.float32))


def test_an_unknown_operation_runs_in_its_place_on_the_type_that_it_expects():
    seen = []

    def noting(change):
        return lambda image: seen.append(type(image)) or change(image)

    def to_tensor(image):
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    ops = [
        V.CenterCrop((30, 40)),
        noting(ImageOps.invert),
        V.RandomHorizontalFlip(1),
        noting(to_tensor),
        V.Normalize(0, 2),
        noting(lambda tensor: tensor[:2] + 1),
    ]
    with pytest.warns(UserWarning, match="<lambda>.*in Python") as said:
        ours = results(ramp(50, 60), ops, 2)
    assert len(said) == 1 and seen == [Image.Image, Image.Image, torch.Tensor] * 2
    assert gap(ours[1], (255 - ramp(50, 60)[10:40, 49:9:-1, :2]) / 510 + 1).max() < 1e-6
    with pytest.warns(UserWarning):
        assert result(ramp(3, 4), V.Normalize(0, 1), noting(np.ravel)).shape == (36,)
    assert seen[-1] is np.ndarray


@pytest.mark.filterwarnings("ignore:fl.vision has no native form")
def test_a_function_may_return_a_type_that_numpy_lacks():
    def halves(image):
        return torch.tensor(np.array(image), dtype=torch.bfloat16).permute(2, 0, 1)

    assert result(ramp(6, 9), halves).equal(torch.tensor(ramp(6, 9)).bfloat16())
    assert np.array_equal(result(ramp(6, 9), halves, V.CenterCrop((4, 5))), ramp(6, 9)[1:5, 2:7])


def test_a_batch_of_tensors_is_mixed():
    images = np.array([0, 200], np.uint8).repeat(300).reshape(2, 10, 10, 3)
    for mixer in V.MixUp(alpha=9), V.CutMix(alpha=9, layout="HWC"):
        mixed, labels = mixer([torch.tensor(images), torch.eye(2)], np.random.default_rng(0))
        assert mixed.dtype == torch.uint8 and 0.1 < labels[0, 1] < 0.9
        assert abs(mixed[0].double().mean() - 200 * labels[0, 1]) <= 0.5
        assert (mixed[..., 0] == mixed[..., 2]).all()
