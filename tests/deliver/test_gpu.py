"""These skip without a CUDA device."""

import numpy as np
import pytest
import torch
from support import on_each_executor

import feedline as fl
from feedline.compat import chainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")

WIDE = np.arange(256, dtype=np.float32)[:, None] + np.zeros(2**18, np.float32)


@on_each_executor
def test_batches_are_right_while_the_gpu_lags_behind_the_loader(how):
    weights, results = torch.ones(4096, 4096, device="cuda"), []
    options = {"shuffle": True, "framework": "torch", "device": "cuda", "with_info": True}
    with fl.Loader(WIDE, 8, **options, **how) as loader:
        for batch, info in loader.steps(100):
            for _ in range(5):  # The read below then runs long after the next copies began.
                weights @ weights
            results.append((batch.aminmax(dim=1), info.ids.tolist()))
    for (low, high), ids in results:
        assert low.tolist() == high.tolist() == ids


def test_batches_are_right_on_a_stream_of_the_users():
    with torch.cuda.stream(torch.cuda.Stream()):
        loader = fl.Loader(WIDE, 8, framework="torch", device="cuda")
        assert torch.cat([batch[:, -1] for batch in loader]).tolist() == list(range(256))


def test_only_the_chosen_fields_move():
    fields = {1: fl.Field(to_device=False)}
    x, y = fl.collate([(1, 2)], fields=fields, device=torch.device("cuda"))
    assert x.is_cuda and y.is_cpu and (x.item(), y.item()) == (1, 2)


@on_each_executor
def test_cupy(how):
    cupy = pytest.importorskip("cupy")
    with fl.Loader(WIDE, 8, framework="cupy", **how) as loader:
        assert cupy.concatenate([batch.max(axis=1) for batch in loader]).tolist() == list(
            range(256)
        )
    moved = chainer.concat_examples([np.ones(2)], device=0)
    assert isinstance(moved, cupy.ndarray) and chainer.to_device(-1, moved).tolist() == [[1, 1]]
