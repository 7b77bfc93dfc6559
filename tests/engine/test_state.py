import json

import numpy as np
import pytest
from support import EXECUTORS, Function, assert_same, flat, lists, numbers, through_json

import feedline as fl

ORDERS = {
    "shuffled": {"shuffle": True},
    "weighted": {"order": fl.Weighted(np.arange(23), epoch_size=19)},
    "function": {"order": lambda epoch, n, rng: rng.permutation(n)[: 15 + epoch]},
}


@pytest.mark.parametrize("last", ["keep", "drop", "fill", "wrap"])
@pytest.mark.parametrize("order", ORDERS)
def test_resume_at_every_step_equals_the_unbroken_run(order, last):
    def make(**how):
        data = numbers(23).random_map(lambda x, rng: {"x": [x] * rng.integers(1, 4)})
        return fl.Loader(
            data,
            2,
            seed=7,
            last=last,
            shard=(1, 2),
            collate=fl.Collate(pad_value=-1),
            batch_map=lambda batch, rng: {**batch, "noise": rng.random(2)},
            with_info=True,
            **ORDERS[order],
            **how,
        )

    with make(executor="thread", workers=2, prefetch=9) as unbroken:
        states, batches = [unbroken.state_dict()], []
        for batch in unbroken.steps(16):
            batches.append(batch)
            states.append(unbroken.state_dict())
    for how in EXECUTORS if last == "wrap" else EXECUTORS[:1]:
        with make(**how.values[0]) as loader:
            for step, state in enumerate(states):
                loader.load_state_dict(through_json(state))
                assert loader.state_dict() == state
                assert_same(list(loader.steps(16 - step)), batches[step:])


def test_state_is_exact_inside_long_prefetched_runs():
    loader = fl.Loader(numbers(3000), 2, executor="thread")
    for step, _ in enumerate(loader, 1):
        assert loader.state_dict()["position"] == 2 * step % 3000


def test_a_loaded_state_finishes_its_epoch_also_after_set_epoch():
    reference = fl.Loader(numbers(10), 2, shuffle=True)
    list(reference.steps(7))
    state, rest, following = reference.state_dict(), lists(reference), lists(reference)
    loader = fl.Loader(numbers(10), 2, shuffle=True)
    next(iter(loader))
    loader.load_state_dict(state)
    loader.set_epoch(1)
    loader.sampler.set_epoch(1)
    assert (loader.epoch, len(loader), len(rest)) == (1, 5, 3)
    assert [lists(loader), lists(loader)] == [rest, following]
    loader.load_state_dict(state)
    loader.set_epoch(2)
    assert lists(loader) == following


def test_a_state_with_no_full_batch_left_under_drop_moves_to_the_next_epoch():
    saver = fl.Loader(numbers(10), 2)
    list(saver.steps(4))
    loader = fl.Loader(numbers(10), 4, last="drop")
    loader.load_state_dict(saver.state_dict())
    assert (loader.epoch, flat(loader)) == (1, list(range(8)))


@pytest.mark.parametrize("last", ["keep", "fill"])
def test_resume_reads_nothing_before_the_position(last):
    read = []
    data = Function(10**10 + 1, lambda index: read.append(index) or index)
    loader = fl.Loader(data, 4, last=last, valid="valid", workers=0)
    loader.load_state_dict({**loader.state_dict(), "position": 10**10 - 8, "step": 5})
    assert len(list(loader)) == 3
    assert set(read) == set(range(10**10 - 8, 10**10 + 1))


def test_the_state_stays_under_a_kilobyte_and_still_tells_structures_apart():
    def make(last_part):
        parts = [fl.arrays(**{"größe" * 9: np.arange(3)}) for _ in range(500)]
        return fl.Loader(fl.concat(*parts, last_part), 2, seed=2**64)

    state = make(numbers(2)).state_dict()
    assert len(json.dumps(state)) < 1000
    with pytest.raises(ValueError, match="structure"):
        make(numbers(2).permute(0)).load_state_dict(state)


def test_changed_code_and_a_cache_do_not_change_the_structure():
    state = fl.Loader(numbers(6).map(lambda x: x), 2).state_dict() | {"position": 4, "step": 2}
    loader = fl.Loader(numbers(6).map(lambda x: -x).cache(), 2)
    loader.load_state_dict(state)
    assert flat(loader) == [-4, -5]


def saved():
    loader = fl.Loader(numbers(10), 2, shuffle=True)
    list(loader.steps(2))
    return loader.state_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": numbers(11)}, "length 10 in the state, but 11 here"),
        ({"seed": 1}, "seed 0 in the state, but 1 here"),
        ({"shuffle": False}, "order 'shuffled' in the state, but 'sequential' here"),
        ({"data": numbers(10).permute(1)}, "structure 'int64' in the state, but .*permute"),
        ({"data": fl.arrays(x=np.arange(10))}, "structure .* but '{x: int64}' here"),
    ],
)
def test_a_foreign_state_is_refused_with_the_difference_named(options, message):
    loader = fl.Loader(**{"data": numbers(10), "batch_size": 2, "shuffle": True, **options})
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(saved())
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"order": fl.Weighted([1, 1, 2, 2])}, {"order": fl.Weighted([1, 1, 2, 3])}),
        ({"order": lambda *_: [0, 1, 2]}, {"order": lambda *_: [0, 2, 1]}),
        (
            {"data": numbers(8).filter(lambda x: x < 4)},
            {"data": numbers(8).filter(lambda x: x > 3)},
        ),
        dict(zip("ab", ({"data": part} for part in numbers(8).random_split([0.5, 0.5])))).values(),
    ],
)
def test_a_state_is_refused_where_only_the_chosen_rows_differ(one, other):
    saver, loader = (fl.Loader(**{"data": numbers(4), "batch_size": 1, **o}) for o in (one, other))
    next(iter(saver))
    with pytest.raises(ValueError, match="from another"):
        loader.load_state_dict(saver.state_dict())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "not a Feedline state"),
        (json.dumps(saved()), "not a Feedline state"),
        ({"data": saved()}, "not a Feedline state"),
        (saved() | {"feedline": 99}, "format 99"),
        (saved() | {"position": -2}, "damaged: its 'position' is -2"),
        (saved() | {"position": "4"}, "damaged: its 'position' is '4'"),
        (saved() | {"epoch": 0.5}, "damaged: its 'epoch'"),
        (saved() | {"epoch": 2**80}, "damaged: its 'epoch'"),
        (saved() | {"position": 10}, "damaged: step 2 at position 10"),
        (saved() | {"step": 5}, "damaged: step 5 at position 4"),
        *[({k: v for k, v in saved().items() if k != key}, "damaged|not a") for key in saved()],
    ],
)
def test_a_damaged_state_is_refused_and_a_running_pass_goes_on(state, message):
    loader = fl.Loader(numbers(10), 2, shuffle=True)
    batches = iter(loader)
    first = next(batches).tolist()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert sorted(first + flat(batches)) == list(range(10))
