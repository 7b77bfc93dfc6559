"""These skip without a CUDA device."""

import numpy as np
import pytest
import torch
from support import Function, on_each_executor, run_script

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


@on_each_executor
@pytest.mark.parametrize("row", [np.asarray, torch.from_numpy])
def test_the_gpu_reads_the_batch_where_it_was_collated(how, row, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", None)  # A staging buffer would come from it.
    data = Function(len(WIDE), lambda n: row(np.full(2**18, n, np.float32)))
    with fl.Loader(data, 8, device=torch.device("cuda"), **how) as loader:
        assert torch.cat([batch[:, -1] for batch in loader.steps(64)]).tolist() == [*range(256)] * 2


def test_a_subclass_is_kept_and_inference_mode_is_not():
    class Picture(torch.Tensor):
        pass

    def collate(rows):
        return torch.tensor(rows).as_subclass(Picture), torch.tensor(rows)

    batches = iter(fl.Loader(range(99), 2, collate=collate, device=torch.device("cuda"), workers=0))
    for _ in range(20):
        with torch.inference_mode():
            next(batches)
        picture, plain = next(batches)
        assert type(picture) is Picture and picture.is_cuda and not plain.is_inference()


def test_no_context_is_opened_before_a_loop_or_on_another_gpu(tmp_path):
    program = """
        import numpy as np, torch, feedline as fl

        loader = fl.Loader(np.ones((64, 2**16)), 4, framework="torch", device="cuda")
        assert not torch.cuda.is_initialized()
        torch.cuda.set_device(last := torch.cuda.device_count() - 1)
        assert {batch.device.index for batch in loader} == {last}
        assert not any(map(torch._C._cuda_hasPrimaryContext, range(last)))
    """
    assert run_script(tmp_path, program).stderr == ""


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
