"""The guarantees, on pipelines built at random from every kind of node."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from interrupts import interrupted
from pipelines import Builder, at_its_start, is_as_released, summary
from support import through_json

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:.*unfinished")
seeds = st.integers(0, 2**32)
STEPS = 40


THREADS = {"executor": "thread", "workers": 3}


@pytest.fixture(scope="module", autouse=True)
def folders(tmp_path_factory):
    Folders.root = tmp_path_factory.mktemp("pipelines")


class Folders:
    """Each seed writes its files to one folder, however often its pipeline is built."""

    root = None

    @classmethod
    def of(cls, seed):
        (folder := Path(cls.root, str(seed))).mkdir(exist_ok=True)
        return folder


def built(seed, release=3):
    builder = Builder(random.Random(seed), release, Folders.of(seed) if release > 2 else None)
    return *builder.pipeline(), builder.draws_globals


def built_stream(seed, kind=Builder, is_counted=False, **attributes):
    """A stream that draws from no global generator, and the arguments of its loader."""
    builder = kind(rng := random.Random(seed), folder=Folders.of(seed))
    vars(builder).update(may_draw_globals=False, **attributes)
    size = rng.randint(15, 70) if is_counted or rng.random() < 0.4 else None
    data = builder.stream(rng.randint(0, 3), size)
    if has_budget := rng.random() < 0.2:
        data = data.map(lambda row: {"t": row})
    return data, {
        "batch_size": fl.Budget(20, "t", window=12) if has_budget else rng.randint(1, 5),
        "shuffle": rng.random() < 0.6,
        "seed": 1,
        "last": rng.choice(["keep", "fill", "wrap"]),
        "collate": fl.Collate(pad_value=-1, dtype=np.int64),
        "with_info": True,
    }


def history(data, options, steps=STEPS, state=None, **how):
    """Each step's summary, with the state after it."""
    with fl.Loader(data, **options, **(how or {"workers": 0})) as loader:
        if state:
            loader.load_state_dict(state)
        return [(summary(step), loader.state_dict()) for step in loader.steps(steps)]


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


@settings(max_examples=30)
@given(seeds, st.integers(0, STEPS - 2))
def test_a_streams_states_depend_on_neither_workers_nor_resuming(seed, stop):
    whole = history(*built_stream(seed))
    assert history(*built_stream(seed), **THREADS) == whole
    later = whole[stop + 1 :]
    assert history(*built_stream(seed), len(later), whole[stop][1], **THREADS) == later


def is_bad(row):
    return row[0] % 11 == 3


def checked(row):
    if is_bad(row):
        raise ValueError(f"bad row {row[0]}")
    return row


class Dirty(Builder):
    """Some lines of its files are cut short, and a map raises on some other records."""

    def line(self, row):
        return '{"values": [1,\n' if is_bad(row) else super().line(row)

    def at_leaf(self, stream):
        return stream.map(checked).filter(lambda row: True)


class Cleaned(Builder):
    """It filters out the records that are bad in `Dirty`."""

    def at_leaf(self, stream):
        return stream.map(lambda row: row).filter(lambda row: not is_bad(row))


@settings(max_examples=20)
@given(seeds, st.integers(0, STEPS - 2))
def test_bad_records_are_left_out_as_a_filter_would_and_counted_at_fixed_steps(seed, stop):
    expected = [step for step, _ in history(*built_stream(seed, Cleaned))]
    data, options = built_stream(seed, Dirty)
    options["on_error"] = fl.Skip(999)
    whole = history(data, options)
    assert [step for step, _ in whole] == expected
    assert history(data, options, **THREADS) == whole
    assume(whole[stop][1]["skipped"] <= 48)  # A state names no more.
    later = whole[stop + 1 :]
    assert history(data, options, len(later), whole[stop][1]) == later


class Outages:
    """Raises at some of the calls that it gets, wherever they come from."""

    def __init__(self, failing):
        self._calls = iter([call in failing for call in range(max(failing) + 1)])

    def __call__(self, row):
        if next(self._calls, False):
            raise ConnectionError("the store is away")
        return row


class Flaky(Builder):
    """Its iterables and the maps on its leaves pass every record through `outages`."""

    def outages(self, row):
        return row

    def records(self, wrap, rows):
        return map(self.outages, rows) if wrap is iter else wrap(rows)

    def at_leaf(self, stream):
        return stream.map(self.outages)


@settings(max_examples=30)
@given(seeds, st.sets(st.integers(0, 400), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_passing_errors_change_no_batch(seed, failing, has_threads, resumes):
    expected, given = [step for step, _ in history(*built_stream(seed, Flaky))], []
    data, options = built_stream(seed, Flaky, outages=Outages(failing))
    options |= THREADS if has_threads else {"workers": 0}
    loader, errors = fl.Loader(data, **options), 0
    while len(given) < STEPS:
        try:
            for step in loader.steps(STEPS - len(given)):
                given.append(summary(step))
        except ConnectionError:
            assert (errors := errors + 1) <= len(failing)
            if resumes:
                state, loader = loader.state_dict(), fl.Loader(data, **options)
                loader.load_state_dict(state)
    loader.close()
    assert given == expected


@settings(max_examples=30)
@given(seeds, st.booleans(), st.booleans())
def test_after_interrupts_a_loader_goes_on_from_its_state(seed, is_stream, has_threads):
    data, options, draws_globals = (*built_stream(seed), False) if is_stream else built(seed)
    assume(not (draws_globals and has_threads))
    rng, how = random.Random(seed), THREADS if has_threads else {"workers": 0}
    whole, done = history(data, options), 1
    with fl.Loader(data, **options, **how) as loader:
        next(loader.steps(1))
        while done < STEPS - 2:
            interrupted(loader.steps(1).__next__, int(2 ** rng.uniform(0, 11)))
            done += loader.state_dict() != whole[done - 1][1]
            assert loader.state_dict() == whole[done - 1][1]
            assert summary(next(loader.steps(1))) == whole[done][0]
            done += 1


@settings(max_examples=30)
@given(seeds, st.integers(0, STEPS - 2))
def test_after_files_are_appended_a_run_goes_on_alike_wherever_it_is_stopped(seed, stop):
    state = history(*built_stream(seed), stop + 1)[-1][1]
    data, options = built_stream(seed, appended_files=1)
    with fl.Loader(data, **options, workers=0) as loader:
        try:
            loader.load_state_dict(state, changed=True)
        except ValueError as error:
            is_under_pack = "made of its packed rows" in str(error)
            cause = r"mix\(.*\.pack" if is_under_pack else r"concat\(|zip\(|\.select\("
            assert re.search(cause, data._node.describe())
            return
        state = loader.state_dict()
        whole = [(summary(step), loader.state_dict()) for step in loader.steps(STEPS)]
    assert history(data, options, STEPS, state, **THREADS) == whole
    assert history(data, options, STEPS - stop - 1, whole[stop][1]) == whole[stop + 1 :]


def global_steps(data, options, world_size, steps, states=None):
    """The real rows of each step over all ranks, and the ranks' states after the last."""
    found, later = [], []
    for rank in range(world_size):
        own = {"shard": (rank, world_size), "batch_size": 6 // world_size}
        with fl.Loader(data, **options | own, workers=0) as loader:
            if states:
                loader.load_state_dict(states)
            for step, (batch, info) in enumerate(loader.steps(steps)):
                rows = batch[info.valid].tolist()
                found += [
                    (step, place * world_size + rank, [x for x in row if x >= 0])
                    for place, row in enumerate(rows)
                ]
            later.append(loader.state_dict())
    return sorted(found), later


@pytest.mark.filterwarnings("ignore:The state has lanes")
@settings(max_examples=30)
@given(seeds, st.sampled_from([1, 2, 3, 6]), st.sampled_from([1, 2, 3, 6]), st.integers(1, 12))
def test_lanes_give_the_same_steps_on_any_ranks_and_resume_on_others(seed, before, after, stop):
    data, options = built_stream(seed, is_counted=True)
    assume(not isinstance(options["batch_size"], fl.Budget))
    options["lanes"] = data._node.producer.most_lanes
    whole, _ = global_steps(data, options, 1, stop + 10)
    early, states = global_steps(data, options, before, stop)
    late, _ = global_steps(data, options, after, 10, states)
    assert early + [(step + stop, *rest) for step, *rest in late] == whole


def test_pipelines_recorded_at_format_1_give_the_same_batches_and_resume():
    recorded = json.loads((Path(__file__).parent / "fixtures/pipelines-format-1.json").read_text())
    for seed, case in recorded.items():
        data, options, draws_globals = built(int(seed), release=1)
        is_new = is_as_released(fl.Loader(data, **options), draws_globals)
        start = None if is_new else at_its_start(case["state after 17"])
        assert run(data, options, len(case["steps"]), start)[0] == case["steps"], seed
        later = case["steps"][17:]
        assert run(data, options, len(later), case["state after 17"])[0] == later, seed
