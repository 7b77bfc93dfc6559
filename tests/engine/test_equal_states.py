"""A state is a function of the position, and not of how the loader got there."""

import json
import random

import pytest
from files import write
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pipelines import Builder
from support import through_json

import feedline as fl

STEPS = 45


def states(loader, steps):
    with loader:
        return [loader.state_dict(), *(loader.state_dict() for _ in loader.steps(steps))]


def assert_one_state_for_each_step(make, stop, steps=STEPS, **how):
    unbroken = states(make(workers=0, prefetch=0), steps)
    assert all(state.keys() == unbroken[0].keys() for state in unbroken)
    assert through_json(unbroken) == unbroken
    assert states(make(**how), steps) == unbroken
    resumed, sought = make(workers=0), make(workers=0)
    resumed.load_state_dict(unbroken[stop])
    assert states(resumed, steps - stop) == unbroken[stop:]
    sought.peek(3)
    assert sought.state_dict() == unbroken[0]
    sought.seek(stop)
    assert states(sought, steps - stop) == unbroken[stop:]


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(0, STEPS), st.booleans(), st.booleans())
def test_prefetching_resuming_and_seeking_leave_no_trace(seed, stop, on_threads, skips):
    def make(**how):
        data, options = Builder(random.Random(seed)).pipeline()
        return fl.Loader(data, **options, **how, on_error=fl.Skip(1) if skips else "raise")

    (builder := Builder(random.Random(seed))).pipeline()
    assume(not builder.draws_globals)
    how = {"executor": "thread", "workers": 2} if on_threads else {"workers": 0}
    assert_one_state_for_each_step(make, stop, **how)


@pytest.mark.parametrize("window", [1, 6, 7])
@pytest.mark.parametrize("epoch_size", [None, 24, 31])
@pytest.mark.parametrize("rows", [(24,), (25,), (0, 12, 0, 12), (5, 0, 19, 0)], ids=str)
def test_at_the_ends_of_parts_windows_and_passes(rows, epoch_size, window):
    def make(**how):
        parts = [range(100 * part, 100 * part + count) for part, count in enumerate(rows)]
        return fl.Loader(fl.stream(iter, parts, epoch_size, window=window), 2, shuffle=True, **how)

    for stop in 3, 6, 12, 13:
        assert_one_state_for_each_step(make, stop, 30, workers=0)


def test_in_a_text_file_of_several_megabytes(tmp_path):
    lines = (json.dumps({"id": n, "text": "x" * (9000 + n * 37 % 999)}) for n in range(450))
    write(tmp_path / "rows.jsonl", "\n".join(lines))
    data = fl.read(tmp_path / "rows.jsonl", stream=True)
    assert_one_state_for_each_step(lambda **how: fl.Loader(data, 10, **how), 15, 44, workers=0)
