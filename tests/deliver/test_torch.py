import collections
import dataclasses

import numpy as np
import pytest
import torch
from support import Function, assert_same, on_each_executor, run_script
from torch.utils import data as tud

import feedline as fl
from feedline.compat.torch import DataLoader

X, Y = torch.arange(120.0).reshape(10, 3, 4), torch.arange(10)


@pytest.mark.parametrize(
    "dataset",
    [
        tud.TensorDataset(X, Y),
        tud.Subset(tud.TensorDataset(X.permute(0, 2, 1), Y > 4), [7, 1, 3, 5, 2]),
        tud.ConcatDataset([tud.TensorDataset(X.half(), Y)] * 2),
        tud.StackDataset(x=X.bfloat16(), name=list("abcdefghij"), weight=[0.5] * 10),
        Function(10, lambda i: [X[i].clone().requires_grad_(), i]),
        Function(10, lambda i: (torch.full((100, 100), i).T, np.float32(i))),
    ],
)
def test_pytorch_datasets_give_what_pytorchs_loader_gives(dataset):
    expected = [b if isinstance(b, dict) else tuple(b) for b in tud.DataLoader(dataset, 4)]
    assert_same(list(fl.Loader(dataset, 4, framework="torch")), expected)


@pytest.mark.parametrize("make", [fl.Loader, DataLoader])
def test_a_state_is_refused_by_another_subset(make):
    def loader(seed):
        generator = torch.Generator().manual_seed(seed)
        return make(torch.utils.data.random_split(range(50), [40, 10], generator)[0], 8)

    loader(0).load_state_dict(loader(0).state_dict())
    with pytest.raises(ValueError, match="subset .* in the state"):
        loader(1).load_state_dict(loader(0).state_dict())


def test_pytorchs_loader_and_sampler_are_answered_with_the_fix():
    batches = torch.utils.data.DataLoader(range(8), 4)
    with pytest.raises(TypeError, match=r"Pass its \.dataset"):
        fl.Loader(batches, 2)
    assert [batch.tolist() for batch in fl.Loader(batches, None)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(TypeError, match=r"fl\.Weighted\(sampler"):
        fl.Loader(range(2), 2, order=torch.utils.data.WeightedRandomSampler([1, 2], 2))


def test_tensors_of_any_dtype_cross_to_workers_and_back():
    big = torch.arange(40_000).reshape(10, -1)
    dataset = tud.TensorDataset(big.float(), big.bfloat16(), big % 2 == 0, Y)
    expected = list(tud.DataLoader(dataset, 4))
    with fl.Loader(dataset, 4, workers=1, collate=tud.default_collate) as loader:
        assert_same(list(loader), expected)


def test_tensor_columns_stay_tensors_for_maps_and_through_a_cache():
    data = fl.arrays(X, Y).map(lambda pair: (pair[0].t(), pair[1].float())).cache()
    assert_same(data[3], (X[3].t(), Y[3].float()))
    doubled = data.map(lambda columns: columns[1].mul(2), batched=True)
    assert_same(fl.Loader(doubled, 2).peek(), np.array([0, 2], np.float32))


def test_ragged_tensors_pad_also_in_dtypes_that_numpy_lacks():
    rows = [torch.ones(n, dtype=torch.bfloat16) for n in (2, 1)]
    assert_same(fl.collate(rows, pad_value=0), torch.nn.utils.rnn.pad_sequence(rows, True))
    assert fl.collate(rows, pad_value=0, dtype=torch.float32).dtype == np.float32


def test_delivery_makes_no_copy_and_leaves_other_values_alone():
    made = []

    def note(batch, rng):
        made.append(batch)
        return {"x": batch, "reversed": batch[::-1], "day": np.zeros(2, "M8[D]"), "s": ["a"]}

    x = torch.arange(40_000.0).reshape(4, -1)
    batch = next(iter(fl.Loader(x.numpy(), 2, framework="torch", batch_map=note, workers=0)))
    assert batch["x"].data_ptr() == made[0].ctypes.data
    assert_same(batch["reversed"], x[:2].flip(0))
    assert_same((batch["day"], batch["s"]), (np.zeros(2, "M8[D]"), ["a"]))
    assert_same(fl.split(batch["x"], 2), [x[:1], x[1:2]])


@on_each_executor
def test_a_batch_kept_only_through_a_tensor_never_changes(how):
    wide = np.arange(300.0)[:, None] + np.zeros(4096)
    with fl.Loader(wide, 2, framework="torch", **how) as loader:
        kept = [batch[:, -1] for step, batch in enumerate(loader.steps(900)) if step % 50 == 0]
    assert [view.tolist() for view in kept] == [[0, 1], [100, 101], [200, 201]] * 6


def test_torchs_generator_and_sums_match_in_processes_and_the_callers_state_is_kept():
    def sample(index):
        noise = torch.rand(300, 400)
        return noise.sum(), noise.flatten() @ noise.flatten(), (noise.T @ noise)[0]

    state, threads = torch.get_rng_state(), torch.get_num_threads()
    inline = list(fl.Loader(Function(12, sample), 2, workers=0))
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads
    assert len(np.unique([batch[0] for batch in inline])) == 12
    with fl.Loader(Function(12, sample), 2, workers=2) as loader:
        assert_same(list(loader), inline)


def test_torch_imported_first_by_a_sample_is_seeded_too(tmp_path):
    script = """
        import feedline as fl

        def sample(index):
            import torch
            return torch.rand(())

        loader = fl.Loader(fl.source(range(2)).map(sample), 2)
        first = list(loader)[0]
        loader.set_epoch(0)
        assert (first == list(loader)[0]).all()
    """
    run_script(tmp_path, script)


def test_a_list_of_views_within_a_sample_stays_a_sequence_of_views():
    dataset = Function(4, lambda i: ([X[i], X[i, :2]], [Y[i].float(), i]))
    expected = tuple(map(tuple, next(iter(tud.DataLoader(dataset, 4)))))
    assert_same(fl.Loader(dataset, 4, framework="torch").peek(), expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collate_function_may_reuse_its_output_buffer(workers):
    out = torch.empty(4, dtype=torch.long)
    data = list(torch.arange(400))
    with fl.Loader(data, 4, collate=lambda s: torch.stack(s, out=out), workers=workers) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(400))


def test_what_a_collate_function_returns_keeps_its_other_attributes():
    @dataclasses.dataclass
    class Batch:
        x: object

    def collate(samples):
        made = Batch(np.array(samples)), collections.UserDict(x=np.array(samples))
        made[0].note = made[1].note = "kept"
        return made

    one, other = next(iter(fl.Loader([1, 2], 2, collate=collate, framework="torch")))
    assert (one.note, other.note) == ("kept", "kept")
    assert_same([one.x, other["x"]], [torch.tensor([1, 2])] * 2)


def test_workers_take_over_the_default_dtype(tmp_path):
    script = """
        import torch
        import feedline as fl
        torch.set_default_dtype(torch.float64)
        print(fl.Loader(fl.source([1]).map(torch.ones), 1, workers=1).peek().dtype)
    """
    assert run_script(tmp_path, script).stdout == "float64\n"
