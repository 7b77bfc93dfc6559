import math

import jax
import numpy as np
import pytest
import torch
from recorded import cases

from feedline.compat.mxnet import split_and_load, split_data

FRAMEWORKS = {"numpy": np.asarray, "torch": torch.from_numpy, "jax": jax.numpy.asarray}


def check(split, array, case):
    axis, expected = case["batch_axis"], case["pr_rule"]
    if expected is None or "error" in expected:
        with pytest.raises(
            IndexError if case["mxnet"].get("error") == "IndexError" else ValueError
        ):
            split()
        return []
    parts = split()
    assert type(parts) is list and [part.shape[axis] for part in parts] == expected["sizes"]
    assert np.array_equal(np.concatenate(list(map(np.asarray, parts)), axis), array)
    return parts


def arange(case):
    return np.arange(math.prod(case["shape"]), dtype=case.get("dtype", "f4")).reshape(case["shape"])


@cases("split_data", "split_data")
def test_split_data(case):
    array = arange(case)
    options = case["num_slice"], case["batch_axis"], case["even_split"]
    for name, convert in FRAMEWORKS.items():
        if name == "jax" and min(case["num_slice"], array.size) > 8:
            continue  # JAX compiles each slice, and the rule is the same code for all three.
        data = convert(array)
        for part in check(lambda data=data: split_data(data, *options), array, case):
            assert type(part) is type(data)
            assert name == "jax" or np.shares_memory(np.asarray(part), array)


@cases("split_data", "split_and_load")
def test_split_and_load(case):
    array, devices = arange(case), [jax.devices()[i % 4] for i in range(case["num_ctx"])]
    data = {"ndarray": torch.from_numpy(array), "numpy": array, "list": array.tolist()}[
        case["input"]
    ]
    options = case["batch_axis"], case["even_split"]
    parts = check(lambda: split_and_load(data, devices, *options), array, case)
    assert [part.devices() for part in parts] == [{device} for device in devices[: len(parts)]]


def test_an_uneven_split_names_the_fix():
    assert [len(part) for part in split_data(np.ones(33), 4, even_split=False)] == [9, 8, 8, 8]
    with pytest.raises(ValueError, match=r"shape \(33,\).*multiple of 4, or set even_split=False"):
        split_data(np.ones(33), 4)


def test_named_devices_are_those_of_the_datas_framework():
    assert [part.device.type for part in split_and_load(torch.ones(4), ["cpu", "meta"])] == [
        "cpu",
        "meta",
    ]
    assert type(split_and_load(np.ones(4), ["cpu"])[0]) is np.ndarray
