"""The guarantees, on pipelines built at random from every kind of node."""

import json
import random
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pipelines import Builder, at_its_start, is_as_released, summary
from support import through_json

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished")
seeds = st.integers(0, 2**32)
STEPS = 40


def built(seed, **options):
    builder = Builder(random.Random(seed), **options)
    return *builder.pipeline(), builder.draws_globals


def run(data, options, steps=STEPS, state=None, **how):
    with fl.Loader(data, **options, **(how or {"workers": 0})) as loader:
        if state:
            loader.load_state_dict(state)
        return list(map(summary, loader.steps(steps))), through_json(loader.state_dict())


@settings(max_examples=120)
@given(seeds, st.integers(0, STEPS - 1), st.integers(0, 5))
def test_a_run_that_is_stopped_twice_gives_the_batches_of_an_unbroken_one(seed, first, second):
    data, options, _ = built(seed)
    whole, _ = run(data, options, STEPS + 5)
    early, state = run(data, options, first)
    middle, state = run(built(seed)[0], options, second, state)
    late, _ = run(built(seed)[0], options, STEPS + 5 - first - second, state)
    assert early + middle + late == whole


@settings(max_examples=60)
@given(seeds, st.integers(1, 4), st.sampled_from([1, 3, "auto"]))
def test_threads_give_the_batches_that_inline_does(seed, workers, prefetch):
    data, options, draws_globals = built(seed)
    assume(not draws_globals)
    how = {"executor": "thread", "workers": workers, "prefetch": prefetch}
    assert run(data, options, **how)[0] == run(data, options)[0]


@settings(max_examples=15)
@given(seeds)
def test_processes_give_the_batches_that_inline_does_and_a_state_that_it_takes(seed):
    data, options, draws_globals = built(seed)
    # A stream's global draws are promised only if they begin with its first records.
    assume(not (draws_globals and isinstance(data, fl.Stream)))
    early, state = run(data, options, 25, executor="process", workers=2)
    assert early + run(data, options, STEPS - 25, state)[0] == run(data, options)[0]


@settings(max_examples=60)
@given(seeds, st.integers(2, 3))
def test_ranks_stay_level_and_share_out_an_epoch(seed, world_size):
    data, options, _ = built(seed)

    def epoch(rank, world_size, scale=1):
        changed = {"shard": (rank, world_size), "batch_size": options["batch_size"] * scale}
        loader = fl.Loader(data, **{**options, **changed, "last": "fill"}, workers=0)
        return [info.ids[info.valid].tolist() for _, info in loader]

    ranks, alone = [epoch(rank, world_size) for rank in range(world_size)], epoch(0, 1, world_size)
    assert {len(steps) for steps in ranks} == {len(alone)}
    shared = sorted(n for steps in ranks for step in steps for n in step)
    whole = sorted(n for step in alone for n in step)
    # Ranks that read parts of their own number their records apart.
    assert len(shared) == len(whole) if "rows an epoch" in repr(data) else shared == whole


def test_pipelines_recorded_at_format_1_give_the_same_batches_and_resume():
    recorded = json.loads((Path(__file__).parent / "fixtures/pipelines-format-1.json").read_text())
    for seed, case in recorded.items():
        data, options, draws_globals = built(int(seed), release=1)
        is_new = is_as_released(fl.Loader(data, **options), draws_globals)
        start = None if is_new else at_its_start(case["state after 17"])
        assert run(data, options, len(case["steps"]), start)[0] == case["steps"], seed
        later = case["steps"][17:]
        assert run(data, options, len(later), case["state after 17"])[0] == later, seed
