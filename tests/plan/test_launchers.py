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
    with pytest.raises(ValueError, match=f"3 ranks, going by {variables.split('=')[0]}.*shard="):
        next(iter(unsharded))


def test_an_interactive_slurm_shell_is_one_rank(start_rank):
    start_rank(SLURM_PROCID=0, SLURM_STEP_NUM_TASKS=4, SLURM_PTY_PORT=40000)
    for shard in None, "auto":
        assert flat(fl.Loader(np.arange(8), 2, shard=shard)) == list(range(8))
    start_rank()  # A launcher that is run from that shell still counts.
    assert flat(fl.Loader(np.arange(8), 2, shard="auto")) == [1, 3, 5, 7]


class Half:
    """An iterable that takes its own share."""

    def __init__(self, rank, world_size):
        self.rank, self.world_size = rank, world_size

    def __iter__(self):
        return iter(range(self.rank, 8, self.world_size))


class Subset(Function):
    """Shaped like PyTorch's."""

    def __init__(self, dataset, indices):
        super().__init__(len(indices), lambda index: dataset[indices[index]])
        self.dataset, self.indices = dataset, indices


@pytest.mark.parametrize(
    "data",
    [
        Half(1, 2),
        Subset(range(8), [1, 3, 5, 7]),
        fl.source(Subset(range(8), range(1, 8, 2))).map(int),
    ],
)
def test_data_that_is_split_already_is_not_split_again(start_rank, data):
    start_rank()
    with pytest.raises(ValueError, match=r"(Half|Subset) seems to hold.*shard=\(0, 1\)"):
        next(iter(fl.Loader(data, 2, shard="auto", last="drop")))
    assert flat(fl.Loader(data, 2, shard=(0, 1))) == [1, 3, 5, 7]
    assert flat(fl.Loader(data, 2, shard=(1, 2), last="drop")) == [3, 7]


@pytest.mark.parametrize("data", [Half(0, 1), Subset(range(16), range(8))])
def test_data_that_only_could_be_split_is_sharded(start_rank, data):
    start_rank()
    assert flat(fl.Loader(data, 2, shard="auto", last="drop")) == [1, 3, 5, 7]


def in_parts():
    return fl.stream(lambda part: range(100 * part, 100 * part + 9), 4, epoch_size=14, window=3)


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


@pytest.mark.parametrize("name", ["batch_size", "shuffle", "seed", "workers"])
def test_a_setting_that_would_have_no_effect_cannot_be_assigned(name):
    loader = fl.Loader([1, 2], 2)
    with pytest.raises(AttributeError, match=f"Build another with {name}=1"):
        setattr(loader, name, 1)
    loader.note = "mine"
    assert (loader.batch_size, loader.note, lists(loader)) == (2, "mine", [[1, 2]])
