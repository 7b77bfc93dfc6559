"""`next(iter(loader))` changes nothing that is trained on, nor does building a loader again."""

import copy
import itertools

import numpy as np
import pytest
from support import flat, lists, numbers, on_each_executor

import feedline as fl

KINDS = {
    "dataset": lambda: numbers(12),
    "one batch": lambda: numbers(2),
    "stream": lambda: fl.stream(lambda: range(12), window=5),
    "counted stream": lambda: fl.stream(itertools.count, epoch_size=12, window=5),
}
SEQUELS = {
    "loops": lambda loader: [lists(loader) for _ in range(loader.epoch, 8)],
    "steps": lambda loader: lists(loader.steps(9)),
    "peek": lambda loader: (loader.peek().tolist(), lists(loader)),
    "set_epoch": lambda loader: (loader.set_epoch(loader.epoch), lists(loader)),
}


def make(kind="dataset", **options):
    return fl.Loader(KINDS[kind](), 2, shuffle=True, **options)


def look(loader):
    return next(iter(loader)).tolist()


@pytest.mark.parametrize("sequel", SEQUELS)
@pytest.mark.parametrize("resumed_at", [0, 2, 5, 6])
@pytest.mark.parametrize("kind", KINDS)
def test_one_look_is_undone(kind, resumed_at, sequel):
    saved, looked, untouched = (make(kind, workers=0) for _ in range(3))
    list(saved.steps(resumed_at))
    for loader in (looked, untouched) if resumed_at else ():
        loader.load_state_dict(saved.state_dict())
    assert look(looked) == saved.peek().tolist()
    assert SEQUELS[sequel](looked) == SEQUELS[sequel](untouched)
    assert looked.state_dict() == untouched.state_dict()


@on_each_executor
def test_a_look_before_each_epoch_is_undone_though_its_batch_was_changed(how):
    untouched = make(shard=(0, 2))
    with make(shard=(0, 2), **how) as loader:
        for _ in range(3):
            next(iter(loader))[:] = -1
            assert lists(loader) == lists(untouched)


@pytest.mark.parametrize("sequel", SEQUELS)
@pytest.mark.parametrize("taken", [1, 2])
def test_a_copy_goes_on_as_its_original_after_a_loop_was_left(taken, sequel):
    loader = make(workers=0)
    list(itertools.islice(loader, taken))
    twin = copy.deepcopy(copy.deepcopy(loader))
    assert SEQUELS[sequel](twin) == SEQUELS[sequel](loader)


def test_a_look_does_not_use_up_a_generator():
    loader = fl.Loader((n for n in range(9)), 2)
    assert look(loader) == [0, 1] and flat(loader) == list(range(9))


@pytest.mark.parametrize("shard", [None, (1, 2)])
@pytest.mark.parametrize("data", [numbers(9999), fl.stream(itertools.count, epoch_size=40)])
def test_a_program_that_only_looks_gets_new_batches(data, shard):
    loader = fl.Loader(data, 4, shuffle=True, seed=1, shard=shard)
    looks = [tuple(look(loader)) for _ in range(9)]
    assert looks[0] == looks[1] and len(set(looks)) == 8


def test_epochs_of_one_batch_each_go_on_in_a_counted_stream():
    loader, seen = fl.Loader(fl.stream(itertools.count, epoch_size=40), 2), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        seen += look(loader)
    assert seen == list(range(6))


@pytest.mark.parametrize(("shard", "steps"), [((0, 2), 0), (None, 2)])
def test_a_loop_after_several_looks_is_refused_where_rows_would_be_lost(shard, steps):
    loader, untouched = make(shard=shard), make(shard=shard)
    list(loader.steps(steps)), list(untouched.steps(steps))
    look(loader), look(loader)
    with pytest.raises(RuntimeError, match=r"follows 2 that took one batch.*peek"):
        list(loader)
    assert lists(loader) == lists(untouched)


def test_several_looks_cost_no_epoch_of_a_loop_that_counts_them():
    loader = make()
    look(loader), look(loader)
    with pytest.raises(RuntimeError, match="follows 2 that took one batch"):
        SEQUELS["loops"](loader)
    assert SEQUELS["loops"](loader) == SEQUELS["loops"](make())


def test_a_state_counts_the_one_batch_of_a_loop_that_was_stopped():
    stopped, resumed = make(), make()
    first = look(stopped)
    resumed.load_state_dict(stopped.state_dict())
    assert [first, *lists(resumed)] == lists(make())


@pytest.mark.parametrize("data", [np.arange(12), numbers(12), fl.stream(lambda: range(12))])
def test_a_loader_built_for_each_epoch_must_be_told_the_epoch_or_the_seed(data):
    def epoch(number=None, **options):
        loader = fl.Loader(data, 4, shuffle=True, **options)
        if number is not None:
            loader.set_epoch(number)
        return flat(loader)

    first = epoch()
    with pytest.raises(ValueError, match=r"would repeat its order.*set_epoch.*seed=0"):
        epoch()
    assert epoch(seed=0) == epoch(0) == first != epoch(1)


def test_runs_of_several_epochs_and_unshuffled_passes_may_share_their_data():
    data = numbers(12)
    runs = [lists(fl.Loader(data, 4, shuffle=True).steps(6)) for _ in range(2)]
    assert runs[0] == runs[1] and flat(fl.Loader(data, 4)) == flat(fl.Loader(data, 4))
