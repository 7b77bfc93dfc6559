"""A loader's share follows the launcher's variables, as they are when a loop begins."""

import copy
import pickle

import numpy as np
import pytest
from support import Function, flat, lists

import feedline as fl


@pytest.fixture
def start_rank(monkeypatch):
    def start(**variables):
        for name, value in (variables or {"RANK": 1, "WORLD_SIZE": 2}).items():
            monkeypatch.setenv(name, str(value))

    return start


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=1 WORLD_SIZE=3",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3",
        "PMI_RANK=1 PMI_SIZE=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2",
        "LOCAL_RANK=1 WORLD_SIZE=3 NODE_RANK=0",
        "LOCAL_RANK=1 WORLD_SIZE=3 NODE_RANK=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
        "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3 LOCAL_RANK=0 WORLD_SIZE=3 NODE_RANK=1",
    ],
)
def test_ranks_may_start_after_the_loader_is_built(start_rank, variables):
    auto, unsharded, whole = (fl.Loader(np.arange(6), 2, shard=s) for s in ("auto", None, (0, 1)))
    assert (len(auto), auto.peek().tolist()) == (3, [0, 1])
    start_rank(**dict(each.split("=") for each in variables.split()))
    assert (len(auto), lists(auto)) == (1, [[1, 4]])
    assert flat(whole) == list(range(6))
    with pytest.warns(UserWarning, match=f"3 ranks, going by {variables.split('=')[0]}") as caught:
        assert flat(unsharded) == flat(unsharded) == list(range(6))
    assert len(caught) == 1


def in_parts():
    return fl.stream(lambda part: range(100 * part, 100 * part + 9), 4, epoch_size=14, window=3)


@pytest.mark.filterwarnings("ignore:.*unfinished")
@pytest.mark.parametrize("data", [np.arange(15), fl.stream(lambda: range(15)), in_parts()])
@pytest.mark.parametrize("before", [lambda loader: loader.set_epoch(3), fl.Loader.peek])
def test_a_late_rank_goes_on_like_one_that_knew_its_share(start_rank, data, before):
    late, known = (fl.Loader(data, 2, shuffle=True, last="wrap", shard=s) for s in ("auto", (1, 2)))
    before(late), before(known)
    start_rank()
    assert lists(late.steps(9)) == lists(known.steps(9))
    assert late.state_dict() == known.state_dict()


@pytest.mark.parametrize("data", [np.arange(16), in_parts()])
def test_a_state_may_be_loaded_before_the_ranks_start(start_rank, data):
    saved, late = (fl.Loader(data, 2, shuffle=True, shard=s) for s in ((1, 2), "auto"))
    lists(saved.steps(2))
    late.load_state_dict(saved.state_dict())
    start_rank()
    assert lists(late.steps(6)) == lists(saved.steps(6))


def test_a_ranks_own_state_is_refused_if_no_ranks_start():
    loader = fl.Loader(in_parts(), 2, shard="auto")
    loader.load_state_dict(fl.Loader(in_parts(), 2, shard=(1, 2)).state_dict())
    with pytest.raises(ValueError, match=r"\(1, 2\), but no ranks have been started"):
        next(iter(loader))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("data", [np.arange(16), fl.stream(range, [9, 7], interleave=2)])
def test_a_copy_for_a_spawned_rank_goes_on_from_the_same_place(clone, data):
    with fl.Loader(data, 2, shuffle=True, executor="thread") as loader:
        lists(loader.steps(3))
        with clone(loader) as other:
            assert lists(other.steps(9)) == lists(loader.steps(9))


def test_an_iterator_made_before_the_ranks_start_follows_them(start_rank):
    batches = fl.Loader(np.arange(8), 2, shard="auto").steps(2)
    start_rank()
    assert flat(batches) == [1, 3, 5, 7]


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy])
def test_a_copy_made_after_a_look_at_one_batch_begins_a_whole_epoch(clone):
    loader = fl.Loader(np.arange(8), 2, shuffle=True)
    next(iter(loader))
    other, rewound = clone(loader), clone(loader)
    rewound.set_epoch(0)
    assert lists(other) == lists(loader) and len(lists(rewound)) == 4


def test_a_dataset_that_holds_its_loader_can_be_copied():
    data = Function(4, int)
    data.loader = fl.Loader(data, 2)
    assert flat(copy.deepcopy(data).loader) == [0, 1, 2, 3]


def test_a_subclass_may_assign_the_names_that_trainers_read():
    class Mine(fl.Loader):
        def __init__(self):
            self.dataset = self.collate_fn = "mine"
            super().__init__([1, 2], 2)
            self.batch_size = self.batch_sampler = "mine"

    loader = Mine()
    assert {loader.dataset, loader.collate_fn, loader.batch_size, loader.batch_sampler} == {"mine"}
    assert lists(loader) == [[1, 2]]
