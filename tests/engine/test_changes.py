"""`load_state_dict(changed=True)`, and the count of skipped samples in a state."""

import collections
import functools
import itertools
import json
import pickle

import numpy as np
import pytest
from files import write
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, flat, lists, numbers, on_each_executor, through_json

import feedline as fl
from feedline.plan.state_format import pack, unpack

SIZES = {"a": 7, "b": 23, "c": 1, "d": 40}
ROWS = {name: 100 * number + np.arange(SIZES[name]) for number, name in enumerate(SIZES)}
weights = st.dictionaries(st.sampled_from(list(SIZES)), st.integers(1, 5), min_size=1)
legs = st.lists(
    st.tuples(weights, st.integers(0, 14), st.integers(1, 3), st.integers(1, 4)),
    min_size=2,
    max_size=5,
)


def run_leg(make, state, steps, world_size):
    """The rows of all ranks in their global order, and the state after them.

    Each rank is also stopped halfway, and resumed without `changed`.
    """
    ranks, states = [], []
    for rank in range(world_size):
        first, second = (make(shard=(rank, world_size), with_info=True, workers=0) for _ in "12")
        if state:
            first.load_state_dict(through_json(state), changed=True)
        early = list(first.steps(steps // 2))
        second.load_state_dict(json.loads(json.dumps(first.state_dict(), sort_keys=True)))
        late = list(second.steps(steps - len(early)))
        assert_same(list(first.steps(len(late))), late)
        ranks.append([batch[info.valid].tolist() for batch, info in early + late])
        states.append(second.state_dict())
    assert all(each == states[0] for each in states)
    turns = (turn for step in zip(*ranks) for turn in itertools.zip_longest(*step))
    return [row for turn in turns for row in turn if row is not None], states[0]


def by_source(rows):
    found = collections.defaultdict(list)
    for row in rows:
        found["abcd"[row // 100]].append(row)
    return found


def assert_whole_cycles(rows, shuffle):
    """Each source gives all of its rows, then all of them again, and so on."""
    for name, own in by_source(rows).items():
        for start in range(0, len(own), SIZES[name]):
            cycle = own[start : start + SIZES[name]]
            assert len(set(cycle)) == len(cycle)
            assert shuffle or cycle == ROWS[name][: len(cycle)].tolist()


def mixed(shares, kind, wrap=lambda rows: rows, epoch_size=None):
    sources = {name: wrap(ROWS[name]) for name in shares}
    if kind == "nested":  # Each source stays in its group.
        groups = {
            group: {name: sources[name] for name in group if name in shares}
            for group in ("ab", "cd")
        }
        sources = {
            group: fl.mix(own, {name: shares[name] for name in own})
            for group, own in groups.items()
            if own
        }
        shares = {group: sum(shares.get(name, 0) for name in group) for group in sources}
    return fl.mix(sources, shares, epoch_size, run_length=3 if kind == "runs" else 1).map(int)


@settings(max_examples=40)
@given(legs, st.sampled_from(["flat", "nested", "runs"]), st.booleans(), st.booleans())
def test_each_source_of_a_mix_goes_on_where_it_stood(legs, kind, shuffle, wraps):
    rows, state = [], None
    for shares, steps, world_size, size in legs:
        options = {"shuffle": shuffle, "seed": 5, "last": "wrap" if wraps else "keep"}
        make = functools.partial(fl.Loader, mixed(shares, kind), size, **options)
        given, state = run_leg(make, state, steps, world_size)
        for name, own in by_source(given).items():
            expected = len(given) * shares[name] / sum(shares.values())
            assert abs(len(own) - expected) <= (20 if kind == "runs" else 8)
        rows += given
    assert_whole_cycles(rows, shuffle)
    assert unpack(state).get("steps", state["step"]) == sum(steps for _, steps, _, _ in legs)


@settings(max_examples=40)
@given(legs, st.booleans(), st.sampled_from(["keep", "wrap"]), st.integers(5, 40))
def test_each_source_of_a_mix_of_streams_goes_on_where_it_stood(legs, shuffle, last, epoch_size):
    def wrap(rows):
        return fl.stream(lambda: iter(rows), window=5) if len(rows) != 23 else rows

    rows, state = [], None
    for shares, steps, world_size, size in legs:
        data = mixed({"a": 1} | shares, "flat", wrap, epoch_size + steps % 2)
        make = functools.partial(fl.Loader, data, size, shuffle=shuffle, last=last)
        given, state = run_leg(make, state, steps, world_size)
        for name, own in by_source(given).items():
            expected = len(given) * ({"a": 1} | shares)[name] / sum(({"a": 1} | shares).values())
            assert abs(len(own) - expected) <= 8
        rows += given
    assert_whole_cycles(rows, shuffle)
    assert unpack(state).get("steps", state["step"]) == sum(steps for _, steps, _, _ in legs)


@settings(max_examples=25)
@given(legs, st.sampled_from(["flat", "nested"]), st.integers(1, 30))
def test_under_a_budget_a_changed_mix_loses_and_repeats_no_row(legs, kind, window):
    def make(shares, limit, **options):
        data = mixed(shares, kind).map(lambda n: {"t": [n] * (1 + n % 5)})
        first = lambda samples: np.array([each["t"][0] for each in samples])  # noqa: E731
        return fl.Loader(data, fl.Budget(limit, "t", window=window), collate=first, **options)

    rows, state = [], None
    for shares, steps, world_size, size in legs:
        given, state = run_leg(functools.partial(make, shares, 5 * size), state, steps, world_size)
        rows += given
    # Once an epoch has ended, each source has given exactly its first so many rows.
    loader = make(dict.fromkeys(SIZES, 1), 20, workers=0)
    loader.load_state_dict(state, changed=True)
    rows += [row for _ in range(4) for row in flat(loader)]
    for name, own in by_source(rows).items():
        assert sorted(own) == sorted(np.resize(ROWS[name], len(own)).tolist())


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_that_read_their_own_parts_of_packed_streams_change_their_mix(shuffle):
    def packed(first):
        def read(part):
            return ([first + 300 * part + 3 * n + k for k in range(3)] for n in range(100))

        return fl.stream(read, 4, window=6).pack(4).map(lambda row: row["tokens"])

    tokens = []
    for rank in range(2):
        state = None
        for shares in {"a": 3, "b": 1}, {"b": 1, "c": 2}, {"a": 1, "b": 1, "c": 0}:
            sources = {name: packed(2000 * "abc".index(name)) for name in shares}
            data = fl.mix(sources, shares, epoch_size=26)
            loader = fl.Loader(data, 3, shuffle=shuffle, shard=(rank, 2), last="wrap", workers=0)
            if state:
                loader.load_state_dict(state, changed=True)
            tokens += [token for batch in loader.steps(7) for token in batch.flat]
            state = through_json(loader.state_dict())
    assert len(set(tokens)) == len(tokens) == 2 * 21 * 12
    if not shuffle:  # Each rank has given the start of its first part of each source.
        assert all(token - 1 in tokens for token in tokens if token % 2000 % 300)


def test_a_pass_without_an_epoch_size_waits_for_an_added_stream_and_not_for_a_dropped_one():
    def loader(**shares):
        return fl.Loader(mixed(shares, "flat", lambda rows: fl.stream(lambda: iter(rows))), 4)

    first, added, dropped = loader(a=1, d=1), loader(a=1, b=1, d=9), loader(a=1)
    rows = flat(first.steps(8))
    for each in added, dropped:
        each.load_state_dict(first.state_dict(), changed=True)
    assert_whole_cycles(rows + (rest := flat(added)), False)
    assert by_source(rest)["b"] == ROWS["b"].tolist()
    assert lists(dropped) == [[16 % 7]]


@on_each_executor
def test_a_changed_mix_in_workers_in_a_copy_and_under_seek(how):
    old = fl.Loader(mixed({"a": 1, "b": 1}, "flat"), 4, shuffle=True)
    old.seek(11)
    options = {"data": mixed({"b": 1, "d": 3}, "flat"), "batch_size": 4, "shuffle": True}
    inline = fl.Loader(**options, workers=0)
    inline.load_state_dict(old.state_dict(), changed=True)
    expected = lists(inline.steps(30))
    with fl.Loader(**options, **how) as loader:
        list(loader.steps(3))
        loader.load_state_dict(old.state_dict(), changed=True)
        loader.set_epoch(1)
        assert lists(pickle.loads(pickle.dumps(loader)).steps(2)) == expected[:2]
        assert lists(loader.steps(30)) == expected
        loader.load_state_dict(through_json(loader.state_dict()))
        assert [loader.peek(step).tolist() for step in (11, 35)] == [expected[0], expected[24]]
        for go_back in lambda: loader.seek(10), lambda: loader.set_epoch(0):
            with pytest.raises(ValueError, match="load a state from then"):
                go_back()


def test_the_state_does_not_grow_with_the_number_of_changes():
    state, sizes = None, []
    for number in range(1, 30):
        data = mixed({"a": number, "b": 2, "d": number % 2}, "flat")
        _, state = run_leg(functools.partial(fl.Loader, data, 4), state, 3, 1)
        sizes.append(len(json.dumps(state)))
    assert max(sizes) < 1000


def add_files(folder, count, suffix="jsonl"):
    for file in range(count):
        if not (path := folder / f"{file:02}.{suffix}").exists():
            rows = ({"t": [file * 10 + row + 1] * (1 + row % 3)} for row in range(5 + file % 3))
            write(path, "\n".join(map(json.dumps, rows)))


def head(row):
    return int(row["t"][0])


def packs(data, strategy="concat", **options):
    return data.pack(4, "t", strategy, **options).map(
        lambda row: int(row["tokens"] @ 100 ** np.arange(4))
    )


PIPELINES = {
    "plain": lambda read: read().map(head),
    "blocks": lambda read: read(window=4).map(head),
    "filter": lambda read: read().map(head).filter(lambda n: n % 3).flat_map(lambda n: [n, -n]),
    "slice": lambda read: fl.concat(numbers(3).map(int), read().map(head).select(slice(2, None))),
    "zip": lambda read: fl.zip(read(), read()).map(lambda pair: head(pair[0])),
    "pack": lambda read: packs(read().map(dict).cache().permute(3)),
    "cached pack": lambda read: packs(read(), "fit").cache(),
    "windows": lambda read: fl.windows(read(), 2).map(head),
    "stream": lambda read: read(stream=True, window=4).map(head).filter(lambda n: n % 3),
    "packed stream": lambda read: packs(read(stream=True, window=3)),
    "carried stream": lambda read: packs(
        read(stream=True, window=3).map(lambda row: row | {"u": row["t"]}), carry={"u": 0}
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_ends_on_the_old_rows_and_the_next_has_all(tmp_path, name, shuffle):
    def loader(count, **options):
        add_files(folder := tmp_path / str(count), count, "jsonl")
        data = PIPELINES[name](functools.partial(fl.read, folder))
        return fl.Loader(data, **{"batch_size": 2, **options}, shuffle=shuffle, workers=0)

    old, more, most, resumed = loader(3), loader(5), loader(6), loader(6)
    list(old)
    list(old.steps(1))
    with pytest.raises(ValueError, match="changed=True"):
        more.load_state_dict(old.state_dict())
    more.load_state_dict(through_json(old.state_dict()), changed=True)
    assert_same(list(more.steps(1)), list(old.steps(1)))
    most.load_state_dict(through_json(more.state_dict()), changed=True)
    resumed.load_state_dict(through_json(most.state_dict()))
    rest, fresh = lists(old), loader(6)
    fresh.set_epoch(2)
    assert [lists(resumed), lists(resumed)] == [rest, lists(fresh)]
    # Between epochs the new files join at once.
    most.load_state_dict(old.state_dict(), changed=True)
    fresh.set_epoch(2)
    assert lists(most) == lists(fresh)


@pytest.mark.parametrize("kind", ["wrap", "function", "budget", "function budget", "stream budget"])
def test_appended_files_under_other_plans(tmp_path, kind):
    def loader(count, limit):
        add_files(folder := tmp_path / str(count), count)
        data = fl.read(folder, stream="stream" in kind)
        size = fl.Budget(limit, "t", window=5) if "budget" in kind else limit
        order = {"order": lambda e, n, rng: rng.permutation(n)} if "function" in kind else {}
        options = {"last": "wrap" if kind == "wrap" else "keep", **(order or {"shuffle": True})}
        return fl.Loader(
            data, size, collate=lambda rows: np.array(list(map(head, rows))), **options
        )

    old, new, resumed = loader(3, 7), loader(5, 4), loader(5, 4)
    rows = flat(old.steps(2))
    new.load_state_dict(through_json(old.state_dict()), changed=True)
    resumed.load_state_dict(through_json(new.state_dict()))
    later = lists(resumed.steps(40))
    assert new.peek(2 + 39).tolist() == later[-1]
    rows += itertools.chain(*later)
    before, after = ([head(row) for row in fl.read(tmp_path / name)] for name in "35")
    assert sorted(rows[:18]) == before and sorted(rows[18 : 18 + len(after)]) == after


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stop", [2, 7, 15])
def test_a_source_of_a_mix_ends_its_cycle_on_its_old_rows(tmp_path, stream, stop):
    def loader(count, **shares):
        add_files(folder := tmp_path / str(count), count)
        files = fl.read(folder, stream=stream, window=4).map(head)
        data = fl.mix({"files": files, "other": -np.arange(5)}, shares, 25)
        return fl.Loader(data, 3, shuffle=True, workers=0)

    rows, state = [], None
    for each in loader(3, files=1, other=1), loader(4, files=0 + stream, other=1):
        if state:
            each.load_state_dict(state, changed=True)
        rows += flat(each.steps(1 if state else stop))
        state = through_json(each.state_dict())
    cycles = -(-sum(row > 0 for row in rows) // 18)
    new = loader(5, files=2, other=1)
    new.load_state_dict(state, changed=True)
    own = [row for row in rows + flat(new.steps(60)) if row > 0]
    before, after = ([head(row) for row in fl.read(tmp_path / name)] for name in "35")
    assert sorted(own[: 18 * cycles]) == sorted(before * cycles)
    assert sorted(own[18 * cycles :][: len(after)]) == after


@pytest.mark.parametrize("suffix", ["parquet", "npy", "bin"])
def test_files_of_other_formats_can_be_appended(tmp_path, suffix):
    def loader(count):
        for file in range(count):
            values, path = np.arange(20, dtype=np.uint16) + 20 * file, tmp_path / f"{file}.{suffix}"
            if suffix == "parquet" and not path.exists():
                table = pytest.importorskip("pyarrow").table({"x": values})
                pytest.importorskip("pyarrow.parquet").write_table(table, path, row_group_size=4)
            elif not path.exists():
                np.save(path, values) if suffix == "npy" else values.tofile(path)
        data = fl.read(tmp_path, window=8, dtype="uint16" if suffix == "bin" else None)
        data = fl.windows(data, 1) if suffix == "bin" else data
        return fl.Loader(data.map(lambda row: np.max(*row.values())), 4, shuffle=True)

    old = loader(2)
    list(old.steps(3))
    new = loader(3)
    new.load_state_dict(old.state_dict(), changed=True)
    assert lists(new) == lists(old) and sorted(flat(new)) == list(range(60))


def test_blocks_are_read_ahead_across_a_change(tmp_path):
    def loader(count, weight, **how):
        add_files(folder := tmp_path / str(count), count)
        data = fl.mix(
            {"a": fl.read(folder, window=4).map(head), "b": -ROWS["a"]}, {"a": weight, "b": 1}
        )
        return fl.Loader(data, 3, shuffle=True, **how)

    old, inline = loader(4, 1), loader(9, 4, workers=0)
    old.seek(5)
    with loader(9, 4, executor="thread", workers=2) as ahead:
        for each in inline, ahead:
            each.load_state_dict(old.state_dict(), changed=True)
        assert lists(ahead.steps(50)) == lists(inline.steps(50))


def test_a_file_that_is_put_in_among_others_of_its_size_is_refused(tmp_path):
    for name in "13":
        np.save(tmp_path / f"part-{name}", np.arange(4))
    old = fl.Loader(fl.read(tmp_path), 2)
    list(old.steps(1))
    np.save(tmp_path / "part-2", np.arange(4))
    with pytest.raises(ValueError, match="files added after its last"):
        fl.Loader(fl.read(tmp_path), 2).load_state_dict(old.state_dict(), changed=True)


def pair(a=ROWS["a"], **shares):
    return fl.mix({"a": a, "b": ROWS["b"]}, shares or None)


STREAM = fl.stream(lambda: iter(ROWS["a"]))


@pytest.mark.parametrize(
    ("before", "after", "options", "message"),
    [
        (pair(), pair(a=ROWS["a"][:5]), {}, "'a' has changed otherwise"),
        (pair(STREAM), pair(STREAM.map(int)), {}, "'a' has changed otherwise"),
        (pair(), pair().map(int), {}, "same maps"),
        (pair(), numbers(9), {}, "no longer a mix"),
        (pair(), pair(STREAM), {}, "stream"),
        (pair(), fl.mix({"a": ROWS["a"]}), {"seed": 1}, "seed 0 in the state"),
        (pair(), fl.mix({"a": ROWS["a"]}), {"shuffle": True}, "order 'sequential' in the state"),
        (fl.concat(pair(STREAM)), fl.concat(fl.mix({"a": STREAM})), {}, "no mix or files"),
        (numbers(9), numbers(10), {}, "length 9 in the state"),
    ],
)
def test_any_other_change_is_refused_and_the_loader_stays(before, after, options, message):
    old, new = fl.Loader(before, 2), fl.Loader(after, 2, **options)
    list(old.steps(2))
    state = new.state_dict()
    with pytest.raises(ValueError, match=message):
        new.load_state_dict(old.state_dict(), changed=True)
    assert new.state_dict() == state


@pytest.mark.parametrize("key", ["data", "changed", "since"])
def test_damage_to_a_nested_entry_is_named(key):
    old, new, last = (fl.Loader(mixed({"a": n, "b": 1}, "flat"), 2) for n in (1, 2, 3))
    old.seek(3)
    new.load_state_dict(old.state_dict(), changed=True)
    damaged = pack(unpack(new.state_dict()) | {key: 7}, 0)
    with pytest.raises(ValueError, match=f"damaged: its '{key}'"):
        (last if key == "data" else new).load_state_dict(damaged, changed=True)


@pytest.mark.parametrize("bad", [3, 70])
def test_the_limit_of_skipped_samples_holds_for_the_whole_run(bad):
    def loader(limit, state=None):
        data = numbers(2 * bad).map(lambda n: 1 // int(n % 2))
        made = fl.Loader(data, 2, on_error=fl.Skip(limit), with_info=True, workers=0)
        if state:
            made.load_state_dict(through_json(state))
        return made

    first = loader(bad)
    list(first.steps(bad - 1))
    state = first.state_dict()
    assert state["skipped"] == bad - 1 and len(json.dumps(state)) < 1000
    with pytest.raises(RuntimeError, match="more samples are bad"):
        list(loader(bad - 1, state))
    for _ in range(3):  # A sample that fails in every epoch still counts once.
        list((resumed := loader(bad, state)).steps(bad))
        state = resumed.state_dict()
        assert state["skipped"] == bad


@pytest.mark.parametrize("stream", [False, True])
def test_a_file_of_the_same_size_put_in_before_the_others_is_no_append(tmp_path, stream):
    def loader(first):
        write(tmp_path / f"{first}.jsonl", "".join(f'{{"x": {first + n}}}\n' for n in range(10)))
        return fl.Loader(fl.read(tmp_path, stream=stream), 4, workers=0)

    before = loader(20)
    list(before.steps(1))
    with pytest.raises(ValueError, match="files added after its last"):
        loader(10).load_state_dict(before.state_dict(), changed=True)
