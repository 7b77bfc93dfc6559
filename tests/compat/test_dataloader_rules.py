"""Rules of PyTorch's loader, checked against that loader itself."""

import json
import random

import numpy as np
import pytest
import torch
from support import Function, lists, run_script, through_json
from torch.utils import data as torch_data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from feedline.compat.torch import DataLoader

PIPES = {
    "sharded": lambda: IterableWrapper(range(12)).sharding_filter(),
    "shuffled": lambda: IterableWrapper(range(12)).shuffle().sharding_filter(),
    "twice": lambda: IterableWrapper(range(12)).shuffle().sharding_filter().shuffle(buffer_size=3),
    "joined": lambda: PIPES["shuffled"]().concat(PIPES["twice"]()),
    "indexable": lambda: SequenceWrapper(range(12)),
    "indexable shuffled": lambda: SequenceWrapper(range(12)).shuffle(),
}


def two_epochs(loader):
    torch.manual_seed(0)
    return [lists(loader), lists(loader), int(torch.randint(2**40, ()))]


@pytest.mark.filterwarnings("ignore:`shuffle=True` was set")
@pytest.mark.parametrize("shuffle", [None, True, False])
@pytest.mark.parametrize("name", PIPES)
def test_a_datapipe_is_shuffled_as_in_pytorch_and_resumes(name, shuffle):
    expected = two_epochs(torch_data.DataLoader(PIPES[name](), 3, shuffle))
    loader, resumed = (DataLoader(PIPES[name](), 3, shuffle) for _ in range(2))
    assert two_epochs(loader) == expected
    batches = iter(loader)
    before = through_json(loader.state_dict())
    first, after = next(batches).tolist(), through_json(loader.state_dict())
    rest = lists(batches)
    for state, wanted in (before, [first, *rest]), (after, rest):
        resumed.load_state_dict(state)
        assert lists(resumed) == wanted


def test_an_iterator_that_was_dropped_unused_leaves_nothing_in_the_state():
    loader, resumed = (DataLoader(range(20), 4, shuffle=True) for _ in range(2))
    iter(loader)
    resumed.load_state_dict(loader.state_dict())
    assert lists(loader) == lists(resumed)


def test_a_state_is_that_of_the_iterator_that_was_made_or_used_last():
    loader, resumed = (DataLoader(range(20), 4, shuffle=True) for _ in range(2))
    older = iter(loader)
    next(older)
    waiting = iter(loader)
    next(older)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed) == lists(older)
    next(waiting)
    newest = iter(loader)
    resumed.load_state_dict(state := loader.state_dict())
    expected = lists(newest)
    assert state["given"] == 0 and lists(resumed) == expected


def test_workers_shard_shuffle_and_seed_a_datapipe_as_pytorchs_do(tmp_path):
    """In a program of its own, where PyTorch can safely fork."""
    program = """
        import json, random
        import numpy as np, torch
        from torch.utils import data
        from torch.utils.data.datapipes.iter import IterableWrapper
        from feedline.compat.torch import DataLoader

        def draw(value):
            return [value, random.random(), np.random.rand(), torch.rand(()).item()]

        def seed(worker):
            random.seed(worker), np.random.seed(worker + 1), torch.manual_seed(worker + 2)

        for kind in data.DataLoader, DataLoader:
            torch.manual_seed(0)
            pipe = IterableWrapper(range(12)).shuffle().sharding_filter().shuffle().map(draw)
            loader = kind(pipe, 2, num_workers=2, worker_init_fn=seed, collate_fn=list)
            print(json.dumps([list(loader), list(loader), int(torch.randint(999, ()))]))
    """
    theirs, ours = map(json.loads, run_script(tmp_path, program).stdout.splitlines())
    assert ours == theirs
    assert sorted(row[0] for batch in ours[1] for row in batch) == list(range(12))


def draw(index):
    return torch.tensor(
        [random.getrandbits(30), np.random.randint(2**30), torch.randint(2**30, ())]
    )


def seed_all_but_torch(worker):
    random.seed(worker), np.random.seed(worker)


@pytest.mark.parametrize("persistent", [False, True])
def test_what_worker_init_fn_seeds_repeats_from_run_to_run_and_resumes(persistent):
    options = {"worker_init_fn": seed_all_but_torch, "persistent_workers": persistent}
    loader, runs = DataLoader(Function(4, draw), None, num_workers=1, **options), []
    for seed in 0, 1:
        torch.manual_seed(seed)
        loader.load_state_dict(DataLoader(Function(4, draw), None).state_dict())
        steps = [(b.tolist(), loader.state_dict()) for _ in range(2) for b in loader]
        runs.append(np.array([batch for batch, _ in steps]))
    assert (runs[0] == runs[1]).tolist() == [[True, True, False]] * 8
    # As in PyTorch, only workers that are seeded anew repeat the last epoch's draws.
    assert len(np.unique(runs[0][:, :2])) == (16 if persistent else 8)
    loader.load_state_dict(through_json(steps[5][1]))
    assert lists(loader) == runs[1][6:].tolist()
    loader.close()


def nest(layout):
    parts = [torch.arange(4.0).view(2, 2), torch.arange(6.0).view(3, 2)]
    return torch.nested.nested_tensor(parts, layout=layout)


def with_new_nests(samples):
    return {"given": samples, "made": [nest(sample.layout) for sample in samples]}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_reach_a_worker_and_come_back():
    rows = [nest(torch.strided), nest(torch.jagged)]
    (expected,) = torch_data.DataLoader(rows, 2, collate_fn=with_new_nests)
    loader = DataLoader(rows, 2, collate_fn=with_new_nests, num_workers=1)
    (batch,) = loader
    for key in expected:
        for ours, theirs in zip(batch[key], expected[key], strict=True):
            assert (ours.is_nested, ours.layout, ours.dtype) == (True, theirs.layout, theirs.dtype)
            assert lists(ours.unbind()) == lists(theirs.unbind())
    loader.close()


class Claiming(torch_data.IterableDataset):
    """It claims 6 records, whatever it has."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))

    def __len__(self):
        return 6


def test_a_wrong_length_is_an_error_only_if_the_workers_repeat_each_other():
    alone, doubled = DataLoader(Claiming(20), 2), DataLoader(Claiming(6), 1, num_workers=2)
    assert (len(alone), len(list(alone)), len(doubled)) == (3, 10, 6)
    with pytest.raises(RuntimeError, match="length of 6, but each of the 2 workers gives all"):
        list(doubled)
    doubled.close()
