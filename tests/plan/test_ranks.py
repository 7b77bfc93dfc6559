import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flat, numbers

import feedline as fl


def draws(n):
    return numbers(n).random_map(lambda x, rng: {"id": x, "draw": rng.integers(2**40)})


def ranks(data, batch_size, world_size, **options):
    return [
        fl.Loader(
            data, batch_size, shuffle=True, valid="valid", shard=(rank, world_size), **options
        )
        for rank in range(world_size)
    ]


def real_rows(step):
    return sorted(
        (batch["id"][row], batch["draw"][row])
        for batch in step
        for row in np.flatnonzero(batch["valid"])
    )


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 6), st.sampled_from(["keep", "fill"]))
def test_ranks_are_level_and_count_each_sample_once(n, batch_size, world_size, last):
    loaders = ranks(draws(n), batch_size, world_size, last=last)
    assert len({len(loader) for loader in loaders}) == 1
    steps = list(zip(*loaders, strict=True))
    assert [row for row, _ in real_rows(sum(steps, ()))] == list(range(n))
    for step in steps[:-1] if last == "keep" else steps:
        assert {len(batch["id"]) for batch in step} == {batch_size}
    sizes = [len(batch["id"]) for batch in steps[-1]]
    assert min(sizes) >= 1 and max(sizes) - min(sizes) <= 1
    for batch in steps[-1]:
        assert set(zip(batch["id"], batch["draw"])) <= set(real_rows(steps[-1]))
        assert last == "fill" or batch["valid"].all() or len(batch["id"]) == 1


@given(st.integers(12, 50), st.sampled_from(["keep", "drop", "fill", "wrap"]))
def test_a_step_holds_the_same_samples_and_draws_on_any_number_of_ranks(n, last):
    def run(world_size):
        loaders = ranks(draws(n), 12 // world_size, world_size, last=last)
        steps = zip(*(loader.steps(9) for loader in loaders))
        return [(real_rows(step), [loader.state_dict() for loader in loaders]) for step in steps]

    alone = run(1)
    for world_size in (2, 3, 12):
        assert run(world_size) == [(rows, states * world_size) for rows, states in alone]


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 7), st.integers(1, 5))
def test_another_global_batch_goes_on_with_none_lost_or_repeated(steps, before, size, after):
    first = ranks(draws(61), 3, before)
    seen = [batch for loader in first for batch in loader.steps(steps)]
    for loader in ranks(draws(61), size, after):
        loader.load_state_dict(first[0].state_dict())
        rest = list(loader.steps(len(loader) - steps))
        assert loader.state_dict()["position"] == 0
        seen += rest
    assert real_rows(seen) == real_rows(list(ranks(draws(61), 8, 1)[0]))


def test_info_marks_filler_and_valid_is_appended_to_tuples():
    loader = fl.Loader(numbers(3), 2, shard=(3, 4), valid="ok", with_info=True)
    (((ids, ok), info),) = loader
    assert ids.tolist() == info.ids.tolist() == [0]
    assert ok.tolist() == info.valid.tolist() == [False]


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 4), st.sampled_from(["keep", "fill"]))
def test_an_unshuffled_pass_is_refused_on_all_ranks_just_if_one_has_unmarked_filler(
    rows, size, world_size, last
):
    def loaders(**options):
        shards = ((rank, world_size) for rank in range(world_size))
        return [fl.Loader(numbers(rows), size, last=last, shard=s, **options) for s in shards]

    allowed = [flat(loader) for loader in loaders(valid=False)]
    if sum(map(len, allowed)) == rows:
        assert [flat(loader) for loader in loaders()] == allowed
        return
    for loader in loaders():
        with pytest.raises(ValueError, match="needs filler.*valid='valid'.*valid=False"):
            next(iter(loader))
    assert sum(len(flat(loader)) for loader in loaders(shuffle=True)) == sum(map(len, allowed))


def test_an_unshuffled_stream_is_refused_unless_it_is_known_to_need_no_filler():
    def loader(epoch_size=None, **options):
        return fl.Loader(fl.stream(lambda: range(9), epoch_size=epoch_size), 2, **options)

    for refused in loader(shard=(1, 2)), loader(9, shard=(1, 2)), loader(last="fill"):
        with pytest.raises(ValueError, match="filler"):
            next(refused.steps())
    assert flat(loader(8, shard=(1, 2))) == flat(loader(shard=(1, 2), last="drop")) == [1, 3, 5, 7]


def test_global_generators_differ_between_ranks():
    data = numbers(4).map(lambda x: np.random.random())
    one, other = (fl.Loader(data, 2, shard=(rank, 2)).peek() for rank in range(2))
    assert not np.isin(one, other).any()
