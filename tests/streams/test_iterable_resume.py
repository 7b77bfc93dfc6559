"""`fl.Loader` resumes the user's iterables at every point, however they keep their state."""

import itertools

import pytest
from compat.iterable_kinds import (
    CountsPasses,
    LoadsLate,
    OpensLate,
    OwnIterator,
    Rounds,
    Shuffled,
    StartsOver,
    column,
    hugging_face_rows,
)
from support import lists, through_json

import feedline as fl

STEPS = 9


def assert_resumes_everywhere(make):
    loader, batches, states = make(), [], []
    while len(batches) < STEPS:
        states.append((through_json(loader.state_dict()), len(batches)))
        for batch in loader:
            batches.append(batch.tolist())
            states.append((through_json(loader.state_dict()), len(batches)))
    for state, done in states:
        for resumed in make(), loader:
            resumed.load_state_dict(state)
            rest = lists(itertools.islice(resumed.steps(), len(batches) - done))
            assert rest == batches[done:], f"after {done} batches, fresh {resumed is not loader}"
    return batches


@pytest.mark.parametrize("how", [{"workers": 0}, {"executor": "thread", "workers": 2}], ids=str)
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("kind", [OwnIterator, StartsOver, LoadsLate, OpensLate])
def test_an_iterable_resumes_everywhere(kind, size, how):
    assert_resumes_everywhere(lambda: fl.Loader(kind(), size, **how))


@pytest.mark.parametrize("kind", [Rounds, CountsPasses])
def test_a_state_that_goes_on_from_pass_to_pass_resumes_everywhere(kind):
    batches = assert_resumes_everywhere(lambda: fl.Loader(kind(), 2))
    assert batches[0] != batches[3] != batches[6]


def test_an_iterable_that_draws_from_the_global_generators_resumes_everywhere():
    batches = assert_resumes_everywhere(lambda: fl.Loader(Shuffled(), 2, workers=0))
    assert batches[0] != batches[3] != batches[6]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("buffer", [0, 10])
def test_a_hugging_face_iterable_resumes_everywhere(buffer, is_wrapped, tmp_path, monkeypatch):
    def make():
        rows = hugging_face_rows(buffer, tmp_path, monkeypatch)
        return fl.Loader(Wrapper(rows) if is_wrapped else rows, 8, collate=column)

    batches = assert_resumes_everywhere(make)
    epochs = [[row for batch in batches[at : at + 3] for row in batch] for at in (0, 3, 6)]
    assert list(map(sorted, epochs)) == [list(range(24))] * 3
    assert (epochs[0] != epochs[1]) == bool(buffer)


class Wrapper:
    """It passes on the state and the epoch of the rows that it holds."""

    def __init__(self, rows):
        self.rows, self.set_epoch = rows, rows.set_epoch
        self.state_dict, self.load_state_dict = rows.state_dict, rows.load_state_dict

    def __iter__(self):
        yield from self.rows
