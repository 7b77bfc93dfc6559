"""What moves a loader, and what doesn't."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Function, flat, lists, numbers, on_each_executor

import feedline as fl


def make(**options):
    return fl.Loader(numbers(10), 3, **{"shuffle": True, **options})


def epochs(count, **options):
    loader = make(**options)
    return [lists(loader) for _ in range(count)]


EPOCHS = epochs(4)


@pytest.mark.parametrize(
    ("last", "first", "second"),
    [
        ("keep", [[0, 1, 2], [3, 4]], [[0, 1, 2], [3, 4]]),
        ("drop", [[0, 1, 2]], [[0, 1, 2]]),
        ("fill", [[0, 1, 2], [3, 4, 3]], [[0, 1, 2], [3, 4, 3]]),
        ("wrap", [[0, 1, 2], [3, 4, 0]], [[1, 2, 3], [4, 0, 1]]),
    ],
)
def test_last_policies(last, first, second):
    loader = fl.Loader(numbers(5), 3, last=last, with_info=True)
    for expected in (first, second):
        assert len(loader) == len(expected)
        assert [batch.tolist() for batch, _ in loader] == expected


@given(st.integers(1, 30), st.integers(1, 70))
def test_wrap_cuts_the_concatenated_epochs_into_full_batches(n, batch_size):
    plain = fl.Loader(numbers(n), n, shuffle=True)
    expected = flat(plain.steps(12 * batch_size // n + 1))
    loader = fl.Loader(numbers(n), batch_size, shuffle=True, last="wrap", with_info=True)
    for step, (batch, info) in enumerate(loader.steps(12)):
        start, stop = step * batch_size, (step + 1) * batch_size
        assert batch.tolist() == info.ids.tolist() == expected[start:stop]
        assert (info.epoch, info.is_new_epoch) == (start // n, stop // n > start // n)
        assert info.epoch_detail == pytest.approx(stop / n)


@pytest.mark.parametrize("order", [None, lambda epoch, n, rng: range(n - epoch)])
def test_set_epoch_under_wrap_gives_the_unbroken_runs_batches(order):
    options = {"last": "wrap", "order": order, "shuffle": order is None}
    for epoch, expected in enumerate(epochs(5, **options)):
        loader = make(**options)
        loader.set_epoch(epoch)
        assert lists(loader) == expected


def test_each_for_is_the_next_epoch_and_iter_moves_nothing():
    loader = make()
    unused = iter(loader)
    assert [lists(loader), lists(loader)] == EPOCHS[:2]
    assert EPOCHS[0] != EPOCHS[1]
    assert lists(unused) == EPOCHS[2]


def test_a_pass_ends_with_its_last_batch_even_if_never_asked_again():
    loader = make()
    first = iter(loader)
    assert lists(itertools.islice(first, len(loader))) == EPOCHS[0]
    assert loader.epoch == 1
    assert lists(loader) == EPOCHS[1]
    assert list(first) == []


@on_each_executor
def test_after_an_abandoned_pass_the_next_for_starts_the_next_epoch(how):
    with make(**how) as loader:
        for expected in EPOCHS[:3]:
            assert lists(itertools.islice(loader, 2)) == expected[:2]
        assert lists(loader) == EPOCHS[3]


def test_a_sharded_shuffled_loader_that_left_a_pass_must_be_told_the_epoch():
    loader, told = (fl.Loader(numbers(20), 2, shuffle=True, shard=(0, 2)) for _ in range(2))
    list(itertools.islice(loader, 2))
    with pytest.raises(RuntimeError, match=r"left unfinished.*set_epoch\(1\)"):
        next(iter(loader))
    loader.sampler.set_epoch(1), told.set_epoch(1)
    assert lists(loader) == lists(told)


@pytest.mark.parametrize(
    "supersede",
    [
        lambda loader: next(iter(loader)),
        lambda loader: next(loader.steps()),
        lambda loader: loader.set_epoch(0),
        lambda loader: loader.load_state_dict(loader.state_dict()),
    ],
)
def test_a_superseded_iterator_raises(supersede):
    loader = fl.Loader(numbers(1000), 2)
    old = iter(loader)
    for _ in range(10):
        next(old)
    supersede(loader)
    with pytest.raises(RuntimeError, match="superseded"):
        next(old)


@given(st.lists(st.integers(0, 5), max_size=3))
def test_steps_go_on_from_where_the_loader_stands(counts):
    loader, unbroken = make(), [batch for epoch in EPOCHS for batch in epoch]
    got = [batch for count in counts for batch in lists(loader.steps(count))]
    assert got == unbroken[: sum(counts)]
    assert lists(loader) == EPOCHS[sum(counts) // 4][sum(counts) % 4 :]


def test_steps_without_a_count_is_endless_and_continues_a_broken_loop():
    loader = make()
    list(itertools.islice(loader, 2))
    assert lists(itertools.islice(loader.steps(), 6)) == EPOCHS[0][2:] + EPOCHS[1]


@on_each_executor
def test_peek_moves_nothing_and_gives_a_copy(how):
    with make(**how) as loader:
        loader.peek()[:] = -1
        seen = []
        for batch in loader:
            seen.append(batch.tolist())
            state = loader.state_dict()
            assert loader.peek().tolist() == (EPOCHS[0] + EPOCHS[1])[len(seen)]
            assert loader.state_dict() == state
        assert seen == EPOCHS[0]


def test_set_epoch_restarts_or_jumps():
    loader = make()
    list(loader.steps(2))
    assert len(loader) == 4
    loader.set_epoch(0)
    assert lists(loader) == EPOCHS[0]
    loader.set_epoch(3)
    assert (loader.epoch, lists(loader)) == (3, EPOCHS[3])


def test_info():
    infos = [info for _, info in fl.Loader(numbers(5), 2, with_info=True).steps(4)]
    assert [(i.epoch, i.step, i.ids.tolist(), i.is_new_epoch, i.epoch_detail) for i in infos] == [
        (0, 0, [0, 1], False, 0.4),
        (0, 1, [2, 3], False, 0.8),
        (0, 2, [4], True, 1.0),
        (1, 0, [0, 1], False, 1.4),
    ]


@on_each_executor
def test_close_keeps_the_position(how):
    with make(**how) as loader:
        batches = iter(loader)
        first = next(batches).tolist()
        loader.close()
        loader.close()
        assert [first, *lists(batches)] == EPOCHS[0]


def test_progress_shows_the_epoch_and_counts_from_a_resumed_step(capsys):
    loader = make(progress=True)
    list(loader.steps(1))
    capsys.readouterr()
    assert lists(loader) == EPOCHS[0][1:]
    shown = capsys.readouterr().err
    assert "epoch 0" in shown and "1/4" in shown and "4/4" in shown and "0/4" not in shown


@on_each_executor
def test_refresh_takes_up_changes(how):
    data = Function(4, lambda index: index)
    with fl.Loader(fl.source(data).map(int), 2, **how) as loader:
        batches = iter(loader)
        assert next(batches).tolist() == [0, 1]
        data.function = lambda index: -index
        loader.refresh()
        assert lists(batches) == [[-2, -3]]
        data.length = 5
        assert flat(loader) == [0, -1, -2, -3, -4]


def test_a_source_that_changed_length_under_a_split_is_noticed():
    data = list(range(10))
    loader = fl.Loader(fl.source(data).select(slice(8)), 4)
    data.pop()
    with pytest.raises(RuntimeError, match="had 10 rows .* now has 9"):
        list(loader)


class Curriculum(Function):
    def set_epoch(self, epoch):
        self.function = lambda index: 100 * epoch + index


@on_each_executor
def test_a_sources_set_epoch_is_called_on_every_copy(how):
    data = Curriculum(7, None)
    with fl.Loader(data, 3, last="wrap", **how) as loader:
        expected = [100 * epoch + index for epoch in range(30) for index in range(7)]
        assert flat(loader.steps(70)) == expected
        loader.set_epoch(3)
        assert next(iter(loader)).tolist() == [300, 301, 302]
        assert data[0] >= 300  # this process's copy, which prefetching may have moved on


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, not 0"),
        ({"batch_size": 2.0}, TypeError, "batch_size must be an integer, not 2.0"),
        ({"batch_size": True}, TypeError, "batch_size must be an integer"),
        ({"shuffle": "no"}, TypeError, "shuffle must be True or False, not 'no'"),
        ({"seed": None}, TypeError, "seed must be an integer, not None"),
        ({"last": "pad"}, ValueError, "'keep', 'drop', 'fill', 'wrap', not 'pad'"),
        ({"last": "drop", "batch_size": 6}, ValueError, "5 rows and a step takes 6"),
        ({"shuffle": True, "order": lambda *_: [0]}, ValueError, "not both"),
        ({"order": [2, 1]}, TypeError, "data.select"),
        ({"shard": (2, 2)}, ValueError, "rank must be below world_size"),
        ({"shard": 1}, TypeError, r"\(rank, world_size\)"),
        ({"workers": -1}, ValueError, "workers must be at least 0"),
        ({"workers": "many"}, ValueError, "an integer or 'auto'"),
        ({"executor": "fork"}, ValueError, "executor must be one of"),
        ({"executor": "inline", "workers": 2}, ValueError, "has no workers"),
        ({"prefetch": -1}, ValueError, "prefetch must be at least 0"),
        ({"collate": "pad"}, TypeError, "collate must be a function"),
        ({"valid": True}, TypeError, "valid names the field"),
        ({"framework": "keras"}, ValueError, "framework must be one of"),
        ({"collate": fl.Collate}, TypeError, r"Pass Collate\(...\), not the class"),
        ({"batch_map": lambda batch: batch}, TypeError, r"called as fn\(batch, rng\)"),
        ({"num_workers": 2, "drop_last": True}, TypeError, "use workers=.*use last='drop'"),
        ({"data": []}, ValueError, "the dataset is empty"),
        ({"data": 5}, TypeError, "__len__ and __getitem__"),
        ({"data": "train.csv"}, TypeError, "'train.csv' is not a dataset"),
        ({"data": {"x": np.ones(3)}}, TypeError, r"fl.arrays\(\*\*columns\)"),
        ({"data": (np.ones(3), np.ones(3))}, TypeError, r"fl.arrays\(x, y\)"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        fl.Loader(**{"data": numbers(5), "batch_size": 2, **options})


@pytest.mark.parametrize("interrupt", [fl.Loader.refresh, fl.Loader.close, fl.Loader.peek])
def test_steps_gives_its_full_count_whatever_happens_on_the_way(interrupt):
    loader, seen = fl.Loader(numbers(10_000), 4), []
    for batch in loader.steps(100):
        seen += batch.tolist()
        if len(seen) % 100 == 0:
            interrupt(loader)
    assert seen == list(range(400))


class Reshuffling(Function):
    def set_epoch(self, epoch):
        self.function = np.random.permutation(self.length).__getitem__


def test_set_epoch_and_factories_draw_the_same_in_every_copy_and_disturb_nothing():
    def open_dataset():
        np.random.seed(5)
        return Reshuffling(64, None)

    def run(workers):
        data = fl.source(factory=open_dataset).map(lambda x: (x, np.random.random()))
        with fl.Loader(data, 4, workers=workers) as loader:
            return [row for batch in loader.steps(32) for row in zip(*batch)]

    np.random.seed(1)
    inline = run(0)
    assert np.random.random() == np.random.RandomState(1).random()
    assert inline == run(2)
    first, second = ([x for x, _ in epoch] for epoch in (inline[:64], inline[64:]))
    assert first != second and sorted(first) == sorted(second) == list(range(64))


def test_two_loaders_over_one_source_each_read_their_own_epoch():
    data = Curriculum(4, None)
    training = fl.Loader(data, 1, prefetch=0)
    training.set_epoch(5)
    pairs = [(int(batch[0]), int(fl.Loader(data, 1).peek()[0])) for batch in training]
    assert pairs == [(500 + index, 0) for index in range(4)]


def test_a_set_epoch_that_changes_the_length_takes_effect_in_that_epoch():
    class Growing(Function):
        def set_epoch(self, epoch):
            self.length = 2 + epoch

    loader = fl.Loader(Growing(2, int), 2)
    assert flat(loader) == [0, 1]
    assert flat(loader) == [0, 1, 2]
    assert flat(loader.steps(5)) == [0, 1, 2, 3, 0, 1, 2, 3, 4]


def test_refresh_runs_a_factory_again():
    values = [1]
    loader = fl.Loader(fl.source(factory=values.copy), 1)
    values[0] = 2
    loader.refresh()
    assert flat(loader) == [2]


def test_a_loader_tells_what_it_loads_and_where_it_stands():
    rows = list(range(10))
    loader = fl.Loader(rows, 4, shuffle=True, shard=(1, 2))
    next(iter(loader))
    assert loader.dataset is rows and loader.batch_size == 4
    for shown in "epoch 0, step 1", "batch_size=4", "shuffle=True", "shard=(1, 2)", "10 rows":
        assert shown in repr(loader)
    assert fl.Loader(rows, fl.Budget(9, rows)).batch_size is None
