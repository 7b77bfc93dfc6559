"""Resuming a stream."""

import itertools
import random

import numpy as np
import pytest
from support import EXECUTORS, assert_same, flat, numbers, through_json

import feedline as fl
from feedline.plan.state_format import pack, unpack


class Resumable:
    """An iterator with a state of its own, which logs what it reads."""

    def __init__(self, values, log=None):
        self.values, self.state, self.log = values, {"next": [0]}, [] if log is None else log

    def __iter__(self):
        return self

    def __next__(self):
        (index,) = self.state["next"]
        if index == len(self.values):
            raise StopIteration
        self.state["next"][0] += 1
        self.log.append(self.values[index])
        return self.values[index]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def part_of(part):
    return range(100 * part, 100 * part + (0, 9, 14, 8)[part])


def globally_shuffled():
    return random.sample(range(23), 23)


STREAMS = {
    "plain": lambda: (fl.stream(lambda: range(23), window=7), (1, 2)),
    "own state": lambda: (fl.stream(lambda: Resumable(range(23)), window=7), (1, 2)),
    "endless": lambda: (fl.stream(itertools.count, epoch_size=11, window=5), (0, 2)),
    "parts": lambda: (fl.stream(lambda p: Resumable(part_of(p)), parts=4, window=6), None),
    "own parts": lambda: (fl.stream(part_of, parts=4, epoch_size=15, window=6), (1, 2)),
    "global generator": lambda: (fl.stream(globally_shuffled, window=4), None),
    "sifted": lambda: (
        fl.stream(lambda: range(23), window=7)
        .flat_map(lambda x: [x] * (x % 4))
        .random_map(lambda x, rng: x + rng.random())
        .filter(lambda x: x % 1 < 0.8),
        (0, 2),
    ),
}


@pytest.mark.parametrize(("shuffle", "last"), [(False, "keep"), (True, "wrap"), (True, "drop")])
@pytest.mark.parametrize("name", STREAMS)
def test_resume_at_every_step_equals_the_unbroken_run(name, shuffle, last):
    def make(**how):
        data, shard = STREAMS[name]()
        data = data.random_map(lambda x, rng: (x, rng.random()))
        return fl.Loader(data, 2, shuffle=shuffle, last=last, shard=shard, with_info=True, **how)

    with make() as unbroken:
        states, batches = [unbroken.state_dict()], []
        for batch in unbroken.steps(22):
            batches.append(batch)
            states.append(unbroken.state_dict())
    for how in EXECUTORS:
        if name == "global generator" and how.id == "thread":
            continue  # On threads the global generators carry no promise.
        if how.id == "process" and last != "wrap":
            continue
        with make(**how.values[0]) as loader:
            # Backwards, so that each load must open the stream afresh.
            for step, state in list(enumerate(states))[:: -1 if how.id == "inline" else -5]:
                loader.load_state_dict(through_json(state))
                assert loader.state_dict() == state
                expected = batches[step : step + 8]
                assert_same(list(loader.steps(len(expected))), expected)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_long_quick_streams_state_is_the_same_however_it_was_read(shuffle):
    def make(**options):
        data = fl.stream(lambda: range(3003), window=50)
        return fl.Loader(data, 2, shuffle=shuffle, valid=False, **options)

    def run(loader):
        return [(batch.tolist(), loader.state_dict()) for batch in loader]

    steps = run(make(shard=(0, 2)))
    assert steps == run(make(shard=(0, 2), prefetch=0))
    assert [state for _, state in steps] == [
        state for _, state in run(make(shard=(1, 2), workers=0))
    ]
    for step in range(0, len(steps) - 1, 97):
        loader = make(shard=(0, 2))
        loader.load_state_dict(steps[step][1])
        assert run(loader) == steps[step + 1 :]


def test_a_filter_that_draws_from_global_generators_resumes_exactly():
    data = fl.stream(lambda: range(200)).filter(lambda x: random.random() < 0.5)
    saver, loader = fl.Loader(data, 3), fl.Loader(data, 40)
    list(saver.steps(11))
    loader.load_state_dict(saver.state_dict())
    assert flat(loader) == flat(saver)


@pytest.mark.parametrize("name", ["plain", "sifted"])
def test_a_plain_stream_resumes_on_other_ranks_with_none_lost_or_repeated(name):
    def ranks(batch_size, world_size):
        return [
            fl.Loader(
                STREAMS[name]()[0], batch_size, shuffle=True, valid="ok", shard=(r, world_size)
            )
            for r in range(world_size)
        ]

    first = ranks(2, 2)
    batches = [batch for loader in first for batch in loader.steps(3)]
    assert first[0].state_dict() == first[1].state_dict()
    for loader in ranks(1, 3):
        loader.load_state_dict(first[0].state_dict())
        batches += loader
    seen = [value for values, ok in batches for value in values[ok]]
    assert sorted(seen) == sorted(value for values, _ in ranks(5, 1)[0] for value in values)


@pytest.mark.parametrize(("shuffle", "first_read"), [(False, 700), (True, 640)])
def test_an_iterators_own_state_spares_reading_what_lies_behind(shuffle, first_read):
    def make(log):
        return fl.Loader(
            fl.stream(lambda: Resumable(range(999), log), window=64), 7, shuffle=shuffle
        )

    log, saver = [], make([])
    list(saver.steps(100))
    loader = make(log)
    loader.load_state_dict(through_json(saver.state_dict()))
    assert flat(loader) == flat(saver)
    assert log == list(range(first_read, 999))


class StatefulIterable:
    """As in torchdata and Hugging Face, the state is the dataset's, not the iterator's."""

    def __init__(self):
        self.position, self.resume_at, self.read = 0, 0, 0

    def __iter__(self):
        self.position, self.resume_at = self.resume_at, 0
        while self.position < 50:
            self.position, self.read = self.position + 1, self.read + 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.resume_at = state["position"]


def test_an_iterables_own_state_is_used_too():
    saver, data = fl.Loader(StatefulIterable(), 4), StatefulIterable()
    list(saver.steps(10))
    loader = fl.Loader(data, 4)
    loader.load_state_dict(saver.state_dict())
    assert flat(loader) == list(range(41, 51)) and data.read == 10
    assert flat(loader) == list(range(1, 51))


def test_skipping_forward_runs_no_maps_and_opens_no_earlier_part():
    def make(opened, mapped):
        stream = fl.stream(lambda part: opened.append(part) or range(100), parts=3)
        return fl.Loader(
            stream.map(lambda x: mapped.append(x) or x).filter(np.isreal), 10, workers=0
        )

    opened, mapped, saver = [], [], make([], [])
    list(saver.steps(27))
    loader = make(opened, mapped)
    loader.load_state_dict(saver.state_dict())
    assert flat(loader) == list(range(70, 100)) and opened == [2]
    assert mapped == list(range(56, 100))  # from record 256, where its block of 16 begins


def saved(data, steps=2, **options):
    with fl.Loader(data, 2, **options) as loader:
        list(loader.steps(steps))
        return loader.state_dict()


def test_a_stream_that_no_longer_repeats_itself_is_noticed():
    state = saved(fl.stream(lambda: range(9)))
    loader = fl.Loader(fl.stream(lambda: range(3)), 2)
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="now ends after 3"):
        list(loader)
    loader = fl.Loader(fl.stream(lambda: range(9, 0, -1)), 2)
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="begins with another record"):
        list(loader)


def test_a_size_given_to_set_epoch_is_saved():
    saver, loader = (fl.Loader(fl.stream(itertools.count, epoch_size=4), 2) for _ in range(2))
    saver.set_epoch(0, size=7)
    next(iter(saver))
    loader.load_state_dict(saver.state_dict())
    assert (len(loader), flat(loader)) == (4, [2, 3, 4, 5, 6])


PARTS = fl.stream(part_of, parts=4, epoch_size=20)
PLAIN = fl.stream(lambda: range(9))


def with_index(state, index):
    entries = unpack(state)
    return pack(entries | {"streams": {0: entries["streams"][0] | {"index": index}}}, 0)


@pytest.mark.parametrize(
    ("state", "data", "options", "message"),
    [
        (lambda: saved(PARTS, shard=(0, 2)), PARTS, {}, r"lanes \[0\] of 2.*list of every"),
        (lambda: saved(PARTS, shard=(0, 2)), PARTS, {"shard": (1, 2)}, r"reads lanes \[1\]"),
        (lambda: saved(PARTS), fl.stream(part_of, 3, 20), {}, r"structure 'stream\(4 parts\)'"),
        (lambda: saved(PARTS), fl.stream(part_of, 4, 21), {}, "length 20"),
        (lambda: saved(PLAIN), PLAIN.filter(bool), {}, "structure"),
        (lambda: saved(PLAIN), numbers(9), {}, "structure"),
        (lambda: saved(numbers(9)), PLAIN, {}, "structure"),
        (
            lambda: saved(PLAIN, shuffle=True),
            fl.stream(list, window=5),
            {"shuffle": True},
            "of 1024",
        ),
        (lambda: saved(PLAIN) | {"lane 0": None}, PLAIN, {}, "damaged: its 'lane 0'"),
        (lambda: saved(PLAIN) | {"lane 0": "{"}, PLAIN, {}, "damaged: its 'lane 0'"),
        (lambda: with_index(saved(PLAIN), 1), PLAIN, {}, "damaged"),
    ],
)
def test_foreign_and_damaged_states_are_refused(state, data, options, message):
    with pytest.raises(ValueError, match=message):
        fl.Loader(data, 2, **options).load_state_dict(state())


class KeepsItsPlace(StatefulIterable):
    def __iter__(self):
        while self.position < 3000:
            self.position += 1
            yield self.position
        self.position = 0

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_iterable_that_keeps_its_place_is_rewound_when_a_pass_starts_again(shuffle):
    loader, whole = fl.Loader(KeepsItsPlace(), 10, shuffle=shuffle), list(range(1, 3001))
    first, state = flat(loader.steps(3)), loader.state_dict()
    list(loader.steps(200))
    loader.load_state_dict(state)
    assert sorted(first + flat(loader)) == whole
    loader.peek()
    loader.close()
    assert sorted(flat(loader)) == whole
    next(iter(loader))
    assert sorted(flat(loader)) == whole
