"""`feedline.compat.torch.DataLoader`, against PyTorch's own."""

import collections
import inspect
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Function, assert_same, through_json
from torch.utils import data as torch_data

from feedline.compat.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
Pair = collections.namedtuple("Pair", ["a", "b"])

LEAVES = [
    lambda i: i,
    lambda i: i / 2,
    lambda i: i % 2 == 0,
    lambda i: i if i % 2 else i + 0.5,
    lambda i: f"s{i}",
    lambda i: b"x" * i,
    lambda i: np.float32(i),
    lambda i: np.uint8(i),
    lambda i: np.array(i),
    lambda i: np.full((2, 3), i, np.int16),
    lambda i: np.full((3, 2), i, np.float32).T,
    lambda i: np.full(9000, i, np.float32 if i % 3 else np.float64),
    lambda i: np.zeros(0),
    lambda i: torch.tensor(i),
    lambda i: torch.full((9000,), i, dtype=torch.float32 if i < 3 else torch.float64),
    lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    lambda i: np.zeros(i % 2),
    lambda i: [0] * (i % 2),
    lambda i: np.array(["text"]),
    lambda i: None,
]
CONTAINERS = [
    tuple,
    list,
    lambda values: dict(zip("xyz", values)),
    lambda values: collections.OrderedDict(zip("xyz", values)),
    lambda values: Pair(values[0], values[-1]),
]
makers = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.builds(
        lambda build, parts: lambda i: build([part(i) for part in parts]),
        st.sampled_from(CONTAINERS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=5,
)


def epochs(kind, dataset, count=2, **options):
    torch.manual_seed(0)
    loader = kind(dataset, **options)
    return [list(loader) for _ in range(count)]


def assert_like_pytorch(dataset, **options):
    assert_same(
        epochs(DataLoader, dataset, **options), epochs(torch_data.DataLoader, dataset, **options)
    )


@settings(max_examples=150)
@given(makers, st.integers(1, 7), st.none() | st.integers(1, 4), st.booleans())
def test_structures_dtypes_values_and_errors(make, length, size, shuffle):
    options = {"batch_size": size, "shuffle": shuffle}
    try:
        expected = epochs(torch_data.DataLoader, Function(length, make), 1, **options)
    except Exception as error:
        with pytest.raises(type(error)):
            epochs(DataLoader, Function(length, make), 1, **options)
    else:
        assert_same(epochs(DataLoader, Function(length, make), 1, **options), expected)


def mixed(index):
    return {"x": (np.full(9000, index, np.float32), f"s{index}"), "y": Pair(index, torch.ones(2))}


class Batched(Function):
    """Its batched reads give other values than its single ones."""

    def __getitems__(self, keys):
        return [self.function(key) * 2 for key in keys]


TENSORS = torch_data.TensorDataset(torch.arange(30.0).reshape(10, 3), torch.arange(10) % 2 == 0)
CASES = {
    "shuffle": lambda: (Function(10, mixed), {"batch_size": 3, "shuffle": True, "drop_last": True}),
    "tensors": lambda: (TENSORS, {"batch_size": 3, "shuffle": True}),
    "some of a shuffle": lambda: (
        TENSORS,
        {"batch_size": 3, "sampler": torch_data.RandomSampler(TENSORS, num_samples=7)},
    ),
    "replacement": lambda: (TENSORS, {"sampler": torch_data.RandomSampler(TENSORS, True)}),
    "shuffled getitems": lambda: (Batched(5, int), {"batch_size": 2, "shuffle": True}),
    "subset": lambda: (torch_data.Subset(TENSORS, [7, -1, 2]), {"batch_size": 2}),
    "weights": lambda: (
        TENSORS,
        {"batch_size": 4, "sampler": torch_data.WeightedRandomSampler(range(10), 25)},
    ),
    "generator": lambda: (
        range(10),
        {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    ),
    "batch_sampler": lambda: (range(10), {"batch_sampler": [[3], [1, 1, 9], np.array([0, 2])]}),
    "keys": lambda: ({"a": 1, ("b", 2): 2}, {"sampler": [("b", 2), "a"], "batch_size": 2}),
    "unbatched": lambda: (np.arange(9), {"sampler": [[0, 1], [5]], "batch_size": None}),
    "collate_fn": lambda: (
        range(5),
        {"batch_size": 2, "collate_fn": lambda rows: (np.array(rows), rows)},
    ),
    "getitems": lambda: (Batched(5, int), {"batch_size": 2}),
    "random draws": lambda: (Function(5, lambda i: torch.rand(1)), {"shuffle": True}),
    "empty": lambda: ([], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_same_batches_for_the_same_seed(name):
    def run(kind, **more):
        dataset, options = CASES[name]()
        return epochs(kind, dataset, **options, **more)

    assert_same(run(DataLoader), run(torch_data.DataLoader))
    if name in ("shuffle", "keys", "collate_fn"):
        assert_same(run(DataLoader, num_workers=1), run(torch_data.DataLoader))


def test_arguments_attributes_and_refusals_are_pytorchs():
    names = list(inspect.signature(torch_data.DataLoader).parameters)
    assert list(inspect.signature(DataLoader).parameters) == [*names, "shard"]
    ours, theirs = (
        kind(TENSORS, 4, num_workers=1, timeout=5) for kind in (DataLoader, torch_data.DataLoader)
    )
    for name in set(names) - {"shuffle", "sampler", "batch_sampler"}:
        assert getattr(ours, name) == getattr(theirs, name)
    assert len(ours) == len(iter(ours)) == 3 and ours.batch_sampler.sampler is ours.sampler
    assert isinstance(ours, torch_data.DataLoader)
    with pytest.raises(ValueError, match="mutually exclusive"):
        DataLoader(TENSORS, shuffle=True, sampler=[0])
    with pytest.raises(ValueError, match="should not be set"):
        ours.batch_size = 2
    ours.num_workers, ours.collate_fn = 0, len
    assert list(ours) == [4, 4, 2]


class SelfSharding(torch_data.IterableDataset):
    """Each worker gives other records, and another number of them."""

    offset = 0

    def __iter__(self):
        info = torch_data.get_worker_info()
        start, step = (info.id, info.num_workers) if info else (0, 1)
        yield from range(self.offset + start, self.offset + 11 + 9 * start, step)


def shift(worker):
    info = torch_data.get_worker_info()
    assert info.id == worker and torch.initial_seed() == info.seed
    info.dataset.offset = 100


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": None},
        {"batch_size": 3, "drop_last": True},
        {"batch_size": 3, "num_workers": 2, "worker_init_fn": shift},
    ],
)
def test_an_iterable_dataset_that_shards_itself(options):
    expected = epochs(torch_data.DataLoader, SelfSharding(), 1, **options, **spawned(options))[0]
    loader = DataLoader(SelfSharding(), **options)
    states = [through_json(loader.state_dict()) for _ in loader]
    assert_same(list(loader), expected)
    for done, state in enumerate(states, 1):
        loader.load_state_dict(state)
        assert_same(list(loader), expected[done:])
    loader.close()


def spawned(options):
    """A fork of this process would be unsafe: other tests have started JAX."""
    return {"multiprocessing_context": "spawn"} if options.get("num_workers") else {}


class Halved(torch_data.IterableDataset):
    """Two workers split one shuffle, which needs them to draw alike."""

    def __init__(self):
        self.values = list(range(12))

    def __iter__(self):
        return iter(
            random.sample(self.values, len(self.values))[torch_data.get_worker_info().id :: 2]
        )


def narrow(worker):
    random.seed(42)
    del torch_data.get_worker_info().dataset.values[-2:]


def test_worker_init_fn_seeds_and_changes_a_fresh_copy_in_every_epoch():
    loader = DataLoader(Halved(), 2, num_workers=2, worker_init_fn=narrow)
    assert [sorted(torch.cat(list(loader)).tolist()) for _ in "12"] == [list(range(10))] * 2
    loader.close()


class Counting(torch_data.IterableDataset):
    """An endless count with a state of its own."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_without_workers_nothing_is_read_ahead_and_a_datasets_own_state_is_used():
    loader, resumed = DataLoader(Counting(), None), DataLoader(Counting(), None)
    assert [value for _ in "123" for value in itertools.islice(loader, 9)] == list(range(1, 28))
    resumed.load_state_dict(through_json(loader.state_dict()))
    assert next(iter(resumed)) == 28


SCALE = 1


class Scaled(Function):
    """Its sample depends on a variable of this module."""

    def __getitem__(self, index):
        return SCALE * int(self.function)


def test_workers_see_module_settings_and_shared_tensors(monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 10)
    data = Scaled(1, torch.ones(()).share_memory_())
    loader = DataLoader(data, num_workers=1, persistent_workers=True)
    assert list(loader) == [10]
    data.function += 1
    assert list(loader) == [20]
    loader.close()


def test_workers_see_changes_between_epochs():
    values = np.zeros(5000, np.int64)
    data = Function(2, lambda i: (values[i], os.getpid()))
    usual, lasting = (
        DataLoader(data, 2, num_workers=1, persistent_workers=p) for p in (False, True)
    )
    ((_, pids),), ((_, again),), _ = usual, usual, list(lasting)
    values[1] = 7
    assert pids[0] == again[0] != os.getpid()
    assert [batch[0].tolist() for each in (usual, lasting) for batch in each] == [[0, 7], [0, 7]]
    usual.close(), lasting.close()


class Shuffling(torch_data.Sampler):
    """A sampler that draws from Python's global generator."""

    def __iter__(self):
        return iter(random.sample(range(10), 10))

    def __len__(self):
        return 10


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"shuffle": True},
        lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(random.randrange(99))},
        lambda: {"sampler": torch_data.DistributedSampler(range(20), 2, 1)},
        lambda: {"sampler": Shuffling()},
    ],
)
def test_resume_at_every_step_with_the_same_random_draws(options):
    data = Function(20, lambda i: i + torch.rand(1))
    loader = DataLoader(data, 3, **options())
    list(loader)
    getattr(loader.sampler, "set_epoch", int)(1)
    batches, states = zip(*((batch, through_json(loader.state_dict())) for batch in loader))
    following = list(loader)
    for done, state in enumerate(states, 1):
        resumed = DataLoader(data, 3, **options())
        resumed.load_state_dict(state)
        iter(resumed)
        if done < len(states):
            assert resumed.state_dict() == state
            assert_same(tuple(resumed), batches[done:])
        assert_same(list(resumed), following)
    with pytest.raises(ValueError, match="batch_size 3 in the state, but 4"):
        DataLoader(data, 4, **options()).load_state_dict(states[0])


def test_a_sampler_that_cannot_be_drawn_again_is_refused():
    class Fresh(torch_data.Sampler):
        """A sampler that no seed controls."""

        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000).tolist())

    loader = DataLoader(range(1000), 8, sampler=Fresh())
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="another order"):
        list(loader)


def test_iterators_are_independent_and_samplers_may_be_endless():
    loader = DataLoader(range(6), 2)
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader)][-1] == ([4, 5], [4, 5])
    endless = DataLoader(range(3), 2, sampler=itertools.cycle(range(3)))
    assert torch.cat(list(itertools.islice(endless, 3))).tolist() == [0, 1, 2, 0, 1, 2]


def test_after_an_error_the_next_batch_follows():
    batches = iter(DataLoader(Function(6, lambda i: 6 // (i - 2)), 2))
    next(batches)
    with pytest.raises(ZeroDivisionError, match="sample 2"):
        next(batches)
    assert [batch.tolist() for batch in batches] == [[3, 2]]


def test_with_a_worker_init_fn_workers_take_batches_in_turn():
    class Uneven:
        """Its samples tell which worker read them."""

        def __len__(self):
            return 40

        def __getitem__(self, index):
            time.sleep(0.01 * (index % 4 == 0))
            return torch.utils.data.get_worker_info().id

    loader = DataLoader(Uneven(), num_workers=2, worker_init_fn=int)
    assert [int(batch) for batch in loader] == [0, 1] * 20
    loader.close()
