"""A stream in lanes gives the same steps on any number of ranks, and resumes on any other."""

import collections
import itertools
import json

import numpy as np
import pytest
from support import through_json

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:The state has lanes")
LANES, STEP = 4, 12


def part(number):
    return ([1000 * number + n + 1] * (1 + n % 3) for n in range(11 + number))


def in_parts(epoch_size=None, count=6):
    return fl.stream(part, count, epoch_size, window=5)


def negated(row):
    return [-x for x in row]


def packed(data, strategy):
    return data.pack(5, strategy=strategy).map(lambda row: row["tokens"])


def beside(other, size):
    return fl.mix({"a": in_parts(), "b": other}, {"a": 2, "b": 1}, size)


STREAMS = {
    "parts": in_parts,
    "interleaved": lambda size: fl.stream(part, 9, size, interleave=2),
    "random map": lambda size: in_parts(size).random_map(lambda row, rng: [rng.integers(999)]),
    "flat_map": lambda size: in_parts(size).flat_map(lambda row: [row] * (row[0] % 3)),
    "concat pack": lambda size: packed(in_parts(size), "concat"),
    "fit pack": lambda size: packed(in_parts(size), "fit"),
    "small source": lambda size: beside(in_parts(count=2).map(negated), size),
    "indexable source": lambda size: beside([[-n] for n in range(1, 8)], size),
    "filtered source": lambda size: beside(in_parts(count=1).filter(lambda r: r[0] % 3), size),
    "packed mix": lambda size: packed(beside(in_parts().map(negated), size), "concat"),
}


def loaders(data, ranks, size=STEP, **options):
    options = {"lanes": LANES, "collate": fl.Collate(pad_value=0), "workers": 0} | options
    size = size // ranks if isinstance(size, int) else size
    return [
        fl.Loader(data, size, shard=(n, ranks), with_info=True, **options) for n in range(ranks)
    ]


def steps(ranks, count):
    """The rows of each step without filler or padding, taken from the ranks in turn."""
    found = []
    for step in zip(*(loader.steps(count) for loader in ranks), strict=True):
        rows = {
            place * len(ranks) + rank: row[row != 0].tolist()
            for rank, (batch, info) in enumerate(step)
            for place, row in enumerate(batch)
            if info.valid[place]
        }
        assert sorted(rows) == list(range(len(rows)))
        found.append([rows[place] for place in sorted(rows)])
    return found


def joined(steps):
    return [row for step in steps for row in step]


def test_row_j_of_a_step_is_the_next_of_lane_j_modulo_the_lanes():
    lanes = [[row for n in range(lane, 6, LANES) for row in part(n)] for lane in range(LANES)]
    expected = [lanes[n % LANES][n // LANES] for n in range(4 * STEP)]
    assert joined(steps(loaders(in_parts(480), 2), 4)) == expected


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.parametrize(
    ("last", "epoch_size"), [("keep", 37), ("keep", 41), ("fill", 26), ("drop", 41), ("wrap", 29)]
)
def test_the_steps_are_the_same_on_any_ranks_and_after_resuming_on_others(name, last, epoch_size):
    data, options = STREAMS[name](epoch_size), {"last": last, "shuffle": last != "fill"}
    whole, given, states = steps(loaders(data, 1, **options), 15), [], None
    for count in 4, 3, 2, 6, 1:
        ranks = loaders(data, count, **options, **({"lanes": None} if states else {}))
        for loader in ranks if states else ():
            loader.load_state_dict(states)
        given += steps(ranks, 3)
        states = through_json([loader.state_dict() for loader in ranks])
    assert given == whole


@pytest.mark.parametrize("size", [None, fl.Budget(6, "t", window=7)], ids=["ready", "Budget"])
@pytest.mark.parametrize("count", [2, 3, 4])
def test_whole_batches_are_dealt_to_the_ranks_in_one_order(size, count):
    data = in_parts(240).map(lambda row: {"t": np.array(row)})
    options = {"shuffle": True} | ({} if size else {"collate": None})

    def batches(ranks, total):
        each = zip(*(loader.steps(total // len(ranks)) for loader in ranks))
        return [batch["t"].tolist() for step in each for batch, _ in step]

    first, later = loaders(data, count, size, **options), loaders(data, 2, size, **options)
    early = batches(first, 24)
    for loader in later:
        loader.load_state_dict([each.state_dict() for each in first])
    assert early + batches(later, 24) == batches(loaders(data, 1, size, **options), 48)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_parts_that_the_lanes_do_not_divide_get_equal_weight(shuffle, is_mixed):
    data = fl.stream(lambda number: [[number + 1]] * 5, 6, 240)
    data = fl.mix({"a": data, "b": data.map(negated)}, epoch_size=240) if is_mixed else data
    rows = joined(steps(loaders(data, 4, 120, shuffle=shuffle), 24))
    counts = collections.Counter(row[0] for row in rows)
    assert len(counts) == 6 * (1 + is_mixed)
    assert max(counts.values()) <= 1.1 * min(counts.values())


def test_a_source_that_all_lanes_read_gives_each_row_equally_often():
    rows = joined(steps(loaders(beside([[-n] for n in range(1, 8)], 120), 4, 120), 7))
    counts = collections.Counter(row[0] for row in rows if row[0] < 0)
    assert len(counts) == 7
    assert max(counts.values()) - min(counts.values()) <= 4


def test_a_rank_opens_only_its_own_files_even_beside_a_small_source(tmp_path):
    paths = [tmp_path / f"{number}.jsonl" for number in range(8)]
    for number, path in enumerate(paths):
        path.write_text(f"{json.dumps({'file': number})}\n" * 500)
    small = fl.stream(lambda: [{"file": -1}] * 9)
    data = fl.mix({"big": fl.read(paths, stream=True), "small": small}, epoch_size=800)
    for path in {*paths} - {paths[1], paths[5]}:
        path.unlink()
    loader = fl.Loader(data, 10, shuffle=True, shard=(1, 4), workers=0)
    assert {n for batch in loader for n in batch["file"].tolist()} == {-1, 1, 5}


@pytest.mark.parametrize("is_list", [False, True])
def test_a_state_may_be_loaded_before_the_ranks_start(is_list, monkeypatch):
    first = loaders(in_parts(48), 4 if is_list else 2, shuffle=True)
    steps(first, 5)
    states = [loader.state_dict() for loader in first]
    options = {"shuffle": True, "collate": fl.Collate(pad_value=0), "workers": 0}
    later = [fl.Loader(in_parts(48), 6, shard="auto", with_info=True, **options) for _ in range(2)]
    for rank, loader in enumerate(later):
        loader.load_state_dict(states if is_list else states[rank])
    expected = steps(first, 4)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, loader in enumerate(later):
        monkeypatch.setenv("RANK", str(rank))
        given = [[row[row != 0].tolist() for row in batch] for batch, _ in loader.steps(4)]
        assert given == [step[rank::2] for step in expected]


def test_each_rank_keeps_its_count_of_skipped_records_and_other_ranks_get_the_highest():
    data = in_parts(48).filter(lambda row: 1 / (row[0] not in (2, 3, 1002)))
    first, same, other = (loaders(data, count, on_error=fl.Skip(9)) for count in (2, 2, 1))
    steps(first, 2)
    states = [loader.state_dict() for loader in first]
    for loader, state in zip([*same, *other], [*states, states]):
        loader.load_state_dict(state)
    assert [loader.state_dict()["skipped"] for loader in (*same, *other)] == [2, 1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (in_parts(), "needs an epoch_size"),
        (in_parts(48, count=3), "needs 4 files or parts, and has 3"),
        (np.arange(9), "is for streams"),
    ],
)
def test_lanes_are_refused_where_the_data_cannot_be_divided(data, message):
    with pytest.raises(ValueError, match=message):
        fl.Loader(data, 4, lanes=4)


def test_states_that_lack_a_lane_or_do_not_belong_together_are_refused():
    first, (alone,) = loaders(in_parts(48), 2), loaders(in_parts(48), 1)
    steps(first, 1)
    states = [loader.state_dict() for loader in first]
    with pytest.raises(ValueError, match="Load the list of every rank's state"):
        alone.load_state_dict(states[0])
    with pytest.raises(ValueError, match="Pass lanes=4, not 2"):
        loaders(in_parts(48), 1, lanes=2)[0].load_state_dict(states)
    next(first[1].steps(1))
    with pytest.raises(ValueError, match="saved at one step"):
        alone.load_state_dict([states[0], first[1].state_dict()])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_empty_parts_are_refused_in_the_first_pass_or_never(is_mixed, shuffle):
    def rows(filled):
        data = fl.stream(lambda number: [[number + 1]] * 5 * (number in filled), 6, 48)
        data = fl.mix({"a": data}, epoch_size=48) if is_mixed else data
        return joined(steps(loaders(data, 2, shuffle=shuffle), 20))

    assert {row[0] for row in rows((2, 3, 4, 5))} == {3, 4, 5, 6}
    with pytest.raises(ValueError, match="lane 2 of 4"):
        rows((0, 1, 3))


@pytest.mark.parametrize("executor", ["inline", "thread", "process"])
def test_large_steps_whose_rows_the_workers_find_are_the_same_on_any_ranks(tmp_path, executor):
    for number in range(4):
        lines = (f"{n}\n" for n in range(10_000 * number, 10_000 * (number + 1)))
        (tmp_path / f"{number}.csv").write_text("x\n" + "".join(lines))

    def rows(rank, ranks, **how):
        data = fl.read(tmp_path, stream=True, epoch_size=40_000)
        with fl.Loader(
            data, 16_384 // ranks, shuffle=True, shard=(rank, ranks), lanes=4, **how
        ) as loader:
            return np.concatenate([batch["x"] for batch in loader])

    whole = rows(0, 1, workers=0)
    assert sorted(whole) == list(range(40_000))
    assert (rows(1, 2, executor=executor, workers=2 * (executor != "inline")) == whole[1::2]).all()


@pytest.mark.parametrize("shuffle", [False, True])
def test_appended_files_move_no_other_file_though_the_lanes_are_in_different_passes(
    tmp_path, shuffle
):
    paths = [tmp_path / f"{number}.jsonl" for number in range(9)]
    for number, path in enumerate(paths):
        path.write_text("".join(f'{{"n": {100 * number + n + 1}}}\n' for n in range(2 + number)))

    def ranks(count):
        data = fl.read(paths[:count], stream=True, epoch_size=480).map(lambda row: [row["n"]])
        return loaders(data, 2, shuffle=shuffle)

    def passes(rows):
        """For each lane, the rows of the six first files in each of its first hands."""
        lanes = ([n for (n,) in rows[lane::LANES] if n < 600] for lane in range(LANES))
        hands = (itertools.groupby(own, lambda n: n // 100 % LANES) for own in lanes)
        return [[sorted(hand) for _, hand in itertools.islice(each, 4)] for each in hands]

    expected, running, early = passes(joined(steps(ranks(6), 50))), ranks(6), []
    for _ in range(8):
        early += joined(steps(running, 1))
        later = ranks(9)
        for loader, earlier in zip(later, running):
            loader.load_state_dict(earlier.state_dict(), changed=True)
        rows = early + joined(steps(later, 50))
        assert passes(rows) == expected
        assert {n // 100 for (n,) in rows} == set(range(9))
