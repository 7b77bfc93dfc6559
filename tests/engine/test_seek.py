"""`seek`, `peek` and `origin`, against a loader that simply runs."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest
from files import write
from hypothesis import given, settings
from hypothesis import strategies as st
from pipelines import Builder, summary
from support import Function, assert_same, lists, numbers, on_each_executor, through_json

import feedline as fl

STEPS = 40
steps = st.integers(0, STEPS - 2)


def random_loader(seed):
    rng = random.Random(seed)
    data, options = Builder(rng).pipeline()
    if isinstance(data, fl.Dataset) and rng.random() < 0.4:
        order = rng.choice([fl.Weighted([1] * len(data), 17), lambda e, n, _: [e % n] * (9 + e)])
        options |= {"shuffle": False, "order": order}
    return fl.Loader(data, **options, workers=0)


def budget_loader(seed):
    rng, lengths = random.Random(seed), np.arange(30) % 7 + 1
    rows = fl.arrays([[n] * length for n, length in enumerate(lengths)])
    data = rng.choice([rows, fl.mix({"a": rows, "b": rows}), rows.stream()])
    return fl.Loader(
        data,
        fl.Budget(rng.randint(7, 30), 0, window=rng.randint(3, 40)),
        shuffle=True,
        last=rng.choice(["keep", "fill", "wrap", "drop"]),
        shard=(1, 2),
        collate=fl.Collate(pad_value=-1),
        workers=0,
        with_info=True,
    )


@settings(max_examples=50)
@given(
    st.sampled_from([random_loader, random_loader, budget_loader]),
    st.integers(0, 2**32),
    st.lists(
        st.tuples(st.sampled_from(["seek", "peek", "load"]), steps, st.booleans()), max_size=6
    ),
)
def test_any_moves_find_the_batches_of_an_unbroken_run(make, seed, moves):
    whole, loader, at = list(make(seed).steps(STEPS + 7)), make(seed), 0
    for move, step, by_epoch in moves:
        info = whole[step][1]
        where = (info.step, info.epoch) if by_epoch else (step,)
        if move == "seek":
            loader.seek(*where)
            at = step
        elif move == "peek":
            assert summary(loader.peek(*where)) == summary(whole[step])
        else:
            state, loader = through_json(loader.state_dict()), make(seed)
            loader.load_state_dict(state)
        assert summary(next(loader.steps(1))) == summary(whole[at])
        at += 1


@pytest.mark.parametrize("last", ["keep", "drop", "wrap"])
def test_a_far_step_reads_no_other_row(last):
    read = []
    source = fl.source(Function(1001, lambda n: read.append(n) or n))
    data = fl.mix({"a": source, "b": source})
    loader, other = (fl.Loader(data, 8, shuffle=True, last=last, workers=0) for _ in "12")
    batch = loader.peek(10**12)
    assert read and sorted(read) == sorted(batch) == sorted(
        n for ((_, n),) in loader.origin(10**12)
    )
    loader.seek(10**12)
    assert len(read) == 8
    epoch = {"keep": 10**12 // 251, "drop": 10**12 // 250, "wrap": 8 * 10**12 // 2002}[last]
    other.set_epoch(epoch)
    assert loader.epoch == epoch
    assert_same(list(other.steps(loader.state_dict()["step"] + 1))[-1], batch)


@on_each_executor
@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: d.stream().filter(lambda n: True)])
def test_a_running_loop_goes_on_through_peek_and_from_a_seek(how, wrap):
    seen = []
    with fl.Loader(wrap(numbers(200)), 2, with_info=True, **how) as loader:
        for batch, info in loader:
            seen.append(int(batch[0]) // 2)
            assert loader.peek(70)[0].tolist() == [140, 141]
            if info.step == 2:
                loader.seek(97)
        assert seen == [0, 1, 2, 97, 98, 99]
        assert [loader.seek(205) for _ in loader] == [None]  # It has left the loop's epoch.
        loader.set_epoch(2)
        assert [info.step for _, info in loader] == list(range(5, 100))


def test_a_near_peek_works_on_a_stream_that_can_be_read_only_once():
    loader = fl.Loader(iter(range(100)), 2)
    assert loader.peek(20).tolist() == [40, 41]
    assert lists(loader.steps(2)) == [[0, 1], [2, 3]]


def test_going_back_in_a_counted_stream_finds_what_an_abandoned_epoch_led_to():
    loader = fl.Loader(fl.stream(itertools.count, epoch_size=10), 2)
    list(itertools.islice(loader, 2))
    second = lists(loader)
    assert second[0] == [4, 5] and loader.peek(3, epoch=1).tolist() == second[3]


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: d.stream()])
def test_steps_keep_their_numbers_when_the_batch_size_changes(wrap):
    first, second, third = (fl.Loader(wrap(numbers(100)), size) for size in (10, 4, 4))
    list(first.steps(23))
    second.load_state_dict(first.state_dict())
    later = lists(second.steps(60))
    assert [second.peek(step).tolist() for step in (23, 50, 82)] == [later[n] for n in (0, 27, 59)]
    third.load_state_dict(through_json(second.state_dict()))
    assert third.peek(83).tolist() == second.peek().tolist()
    if isinstance(third.dataset, fl.Dataset):
        assert third.peek(23).tolist() == later[0]
    for each in second, third:
        with pytest.raises(ValueError, match=r"step 22 lies before.*load a state"):
            each.seek(22)
    second.set_epoch(0)
    assert second.peek(1).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize("data", [numbers(10), numbers(10).stream()])
@pytest.mark.parametrize(
    ("where", "message"),
    [((-1,), "step"), ((1.5,), "step"), ((0, -1), "epoch"), ((5, 1), "epoch 1 ends before")],
)
def test_a_step_that_does_not_exist_is_refused_and_the_loader_stays(data, where, message):
    loader = fl.Loader(data, 2)
    for call in loader.seek, loader.peek:
        with pytest.raises((TypeError, ValueError), match=message):
            call(*where)
    assert loader.peek().tolist() == [0, 1]


def test_a_seek_before_the_ranks_have_started_counts_their_steps(monkeypatch):
    early = fl.Loader(numbers(100), 5, shard="auto")
    early.seek(13)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_same(early.peek(), fl.Loader(numbers(100), 5, shard=(1, 2)).peek(13))


def test_a_copy_of_a_loader_counts_steps_alike():
    first, second = fl.Loader(numbers(100), 10), fl.Loader(numbers(100), 4)
    first.seek(23)
    second.load_state_dict(first.state_dict())
    assert_same(pickle.loads(pickle.dumps(second)).peek(40), second.peek(40))


def corpus(folder, name, first):
    """Each token tells its document, from which the file and the row follow."""
    for file in range(3):
        rows = ({"t": [first + file * 10 + row] * (1 + row % 4)} for row in range(10))
        write(folder / name / f"{file}.jsonl", "\n".join(map(json.dumps, rows)))
    return fl.read(folder / name)


@pytest.mark.filterwarnings("ignore:pack runs the maps")
@pytest.mark.parametrize("strategy", ["concat", "fit"])
def test_origin_names_each_document_through_maps_selections_caches_packs_and_mixes(
    tmp_path, strategy
):
    web = corpus(tmp_path, "web", 100).filter(lambda row: row["t"][0] % 3).map(dict)
    web = web.cache(tmp_path / "web.cache").permute(1).flat_map(lambda row: [row])
    memory = fl.arrays(t=[[300 + n] * 2 for n in range(9)], other=np.arange(9))
    code = fl.concat(corpus(tmp_path, "code", 200).select(slice(3, None)), memory.map(dict))
    packed = {name: each.pack(7, "t", strategy) for name, each in {"a": web, "b": code}.items()}
    data = fl.zip(fl.mix(packed), fl.mix(packed)).map(lambda rows: [r["tokens"] for r in rows])
    loader = fl.Loader(data, 3, shuffle=True, last="wrap", shard=(1, 2), workers=0)

    def place(token):
        folder = {1: "web", 2: "code"}.get(token // 100)
        return folder and str(tmp_path / folder / f"{token % 100 // 10}.jsonl"), token % 10

    for step, sides in enumerate(list(loader.steps(12))):
        tokens = np.concatenate(sides, axis=1).tolist()
        expected = [[place(token) for token in dict.fromkeys(row) if token] for row in tokens]
        assert loader.origin(step) == expected


def test_origin_of_images_and_of_streams(tmp_path):
    for name in "a/1.png", "b/2.png":
        write(tmp_path / name, b"\x89PNG\r\n\x1a\n")
    found = fl.Loader(fl.read(tmp_path), 2).origin(0, epoch=3)
    assert found == [[(str(tmp_path / "a/1.png"), 0)], [(str(tmp_path / "b/2.png"), 0)]]
    with pytest.raises(TypeError, match="indexable"):
        fl.Loader(numbers(3).stream(), 2).origin(0)
