"""Frameworks and devices, on the CPU. PyTorch's meta device stands in for one that is elsewhere."""

import pkgutil
import sys

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import assert_same, numbers, on_each_executor

import feedline as fl
from feedline import Field

X, Y = np.arange(64, dtype=np.float32).reshape(16, 4), np.arange(16)
TYPES = {"numpy": "ndarray", "torch": "Tensor", "jax": "Array", "paddle": "Tensor"}
FRAMEWORKS = ["torch", "jax", pytest.param("paddle", marks=pytest.mark.heavy)]
MESH = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))


def array_type(framework):
    return pkgutil.resolve_name(f"{framework}:{TYPES[framework]}")


@on_each_executor
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_kept_batches_arrive_in_order_as_the_frameworks_arrays(framework, how):
    wide = np.arange(200, dtype=np.float32)[:, None] + np.zeros(4096, np.float32)
    data = fl.arrays(x=wide, name=list(map(str, range(200))))
    with fl.Loader(data, 4, shuffle=True, framework=framework, with_info=True, **how) as loader:
        kept = []
        for step, (batch, info) in enumerate(loader.steps(300), 1):
            assert loader.state_dict()["position"] == 4 * step % 200
            kept += [(batch, info)] * (step % 7 == 0)
    for batch, info in kept:
        assert isinstance(batch["x"], array_type(framework))
        assert np.array_equal(np.asarray(batch["x"]), wide[info.ids])
        assert batch["name"] == list(map(str, info.ids))


@pytest.mark.parametrize("source", ["numpy", *FRAMEWORKS])
@pytest.mark.parametrize("target", ["numpy", *FRAMEWORKS])
def test_to_device_converts_between_frameworks_and_keeps_the_rest(source, target):
    batch = {"x": (X, [X[0], X[1, ::-2]]), "text": ["a"], "n": 3, "day": np.zeros(1, "M8[D]")}
    moved = fl.to_device(fl.to_device(batch, "cpu", source), "cpu", target)
    assert isinstance(moved["x"][0], array_type(target)) and isinstance(
        moved["x"][1][1], array_type(target)
    )
    assert_same(fl.to_device(moved, None, "numpy"), batch)


def test_the_framework_is_told_from_the_device_or_the_data():
    assert fl.to_device(X, torch.device("meta")).is_meta
    assert fl.to_device(torch.ones(1), "meta").is_meta
    assert fl.Loader(X, 2, device=torch.device("meta")).peek().is_meta
    assert isinstance(fl.Loader(X, 2, device=jax.devices()[1]).peek(), jax.Array)
    assert fl.to_device(X, jax.devices()[2]).devices() == {jax.devices()[2]}
    assert isinstance(fl.collate([1, 2], framework="torch"), torch.Tensor)


def test_a_field_with_to_device_false_stays_on_the_host_with_its_siblings():
    samples = [{"x": [1] * n, "y": [2] * n, "rows": [3] * n} for n in (1, 2)]
    fields = {"y": Field(to_device=False, lengths="n"), "rows": Field(stack=False)}
    collate = fl.Collate(pad_value=0, fields=fields)
    batch = fl.Loader(samples, 2, collate=collate, framework="torch", device="meta").peek()
    assert batch["x"].is_meta and [row.is_meta for row in batch["rows"]] == [True, True]
    assert_same((batch["y"], batch["n"]), (torch.tensor([[2, 0], [2, 2]]), torch.tensor([1, 2])))
    batch = fl.Loader(samples, 2, collate=collate, framework="jax", device="cpu:1").peek()
    assert batch["x"].devices() == {jax.devices()[1]} and type(batch["y"]) is np.ndarray


def test_a_named_sharding_gives_global_arrays_whatever_each_fields_rank():
    sharding = NamedSharding(MESH, PartitionSpec("data", "model"))
    total = jax.jit(lambda batch: batch["x"].sum() + batch["y"].sum())
    loader = fl.Loader(fl.arrays(x=X, y=Y), 8, framework="jax", device=sharding)
    first = loader.peek()
    assert first["x"].sharding == sharding and first["x"].shape == (8, 4)
    assert {shard.data.shape for shard in first["x"].addressable_shards} == {(4, 2)}
    assert {shard.data.shape for shard in first["y"].addressable_shards} == {(4,)}
    assert sum(map(total, loader)) == X.sum() + Y.sum()


def test_a_batch_that_a_sharding_cannot_split_names_the_fix():
    sharding = NamedSharding(MESH, PartitionSpec(("data", "model")))
    batches = iter(fl.Loader(fl.arrays(y=Y[:6]), 4, framework="jax", device=sharding))
    assert next(batches)["y"].tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"field 'y': shape \(2,\).*last='fill'"):
        next(batches)


@pytest.mark.parametrize("value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), 1e39])
def test_a_value_that_32_bits_cannot_hold_is_an_error_at_its_own_step(value):
    values = np.ones(100, type(value))
    values[61] = value
    with fl.Loader(fl.arrays(id=values), 2, framework="jax", executor="thread") as loader:
        with pytest.raises(ValueError, match=r"field 'id': the value .* jax_enable_x64"):
            list(loader)
        assert loader.state_dict()["position"] == 60
        with jax.enable_x64():
            assert next(iter(loader))["id"].tolist() == [1, value]


@pytest.mark.heavy
def test_paddle_is_told_from_its_place():
    import paddle

    assert isinstance(fl.collate([1, 2], device=paddle.CPUPlace()), paddle.Tensor)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_values_that_paddle_lacks_are_widened(dtype):
    assert fl.to_device(np.array([1, 65535], dtype), None, "paddle").tolist() == [1, 65535]
    with pytest.raises(ValueError, match="does not fit int64"):
        fl.to_device(np.array([2**63], np.uint64), None, "paddle")


def test_a_pytorch_iterable_dataset_yields_each_record_once():
    class Records(torch.utils.data.IterableDataset):
        def __len__(self):
            return 16

        def __iter__(self):
            assert torch.utils.data.get_worker_info() is None
            return zip(torch.from_numpy(X), range(16))

    expected = list(map(tuple, torch.utils.data.DataLoader(Records(), 5)))
    with fl.Loader(Records(), 5, framework="torch", workers=2) as loader:
        assert len(loader) == 4
        assert_same([list(loader), list(loader)], [expected, expected])


@pytest.mark.parametrize(
    ("framework", "device", "message"),
    [
        ("numpy", "cuda", "needs a framework, as in framework='torch'"),
        ("torch", "gpu", "not a PyTorch device"),
        ("torch", "cuda:99", r"sees \d+ CUDA devices"),
        ("jax", "cpu:9", "JAX has no device 'cpu:9'"),
        ("jax", 0, "neither a JAX device nor a sharding"),
        pytest.param("paddle", "nowhere", "not a Paddle device", marks=pytest.mark.heavy),
    ],
)
def test_a_wrong_device_is_refused_at_once(framework, device, message):
    with pytest.raises(ValueError, match=message):
        fl.Loader(numbers(2), 1, framework=framework, device=device)


def test_a_missing_framework_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match="pip install cupy"):
        fl.Loader(numbers(2), 1, framework="cupy")


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_bfloat16_is_delivered(framework):
    small = X.astype(jax.numpy.bfloat16)
    for data in (small, list(small), *[torch.from_numpy(X).bfloat16()] * (framework != "paddle")):
        batch = fl.Loader(data, 16, framework=framework).peek()
        assert isinstance(batch, array_type(framework)) and str(batch.dtype).endswith("bfloat16")
        assert (
            batch.float() if framework == "torch" else batch.astype("float32")
        ).tolist() == X.tolist()
