"""The steps that appended files and changed mixes may pass through, in states and in caches."""

import functools
import json
import pickle
import shutil

import numpy as np
import pytest
from files import write
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat, lists, through_json

import feedline as fl


def add_files(folder, count):
    for file in range(count):
        if not (path := folder / f"{file:02}.jsonl").exists():
            rows = ({"t": [file * 10 + row + 1] * (1 + row % 3)} for row in range(5 + file % 3))
            write(path, "\n".join(map(json.dumps, rows)))
    return folder


def head(row):
    return int(row["t"][0])


def is_odd(number):
    return number % 2 == 1


def packed(data, strategy="concat"):
    return data.pack(4, "t", strategy).map(lambda row: int(row["tokens"] @ 100 ** np.arange(4)))


def resumed(make, state, **options):
    (loader := make()).load_state_dict(through_json(state), **options)
    return loader


OTHER = fl.source(range(-4, 0))
SKIP = fl.Skip(9)
APPENDED = {
    "filter after pack": lambda read: packed(read(), "fit").filter(is_odd),
    "filter after permute": lambda read: read().permute(1).map(head).filter(is_odd, True),
    "flat_map after pack": lambda read: packed(read()).flat_map(lambda n: [n] * (n % 3)),
    "flat_map on blocks": lambda read: read(window=4).flat_map(lambda row: row["t"]),
    "slice after pack": lambda read: packed(read()).select(slice(2, None)),
    "slice of a concat": lambda read: fl.concat(read().map(head), OTHER).select(slice(2, None)),
    "filter of a concat": lambda read: fl.concat(read().map(head), OTHER).filter(is_odd),
    "nested concat": lambda read: fl.concat(
        OTHER, fl.concat(fl.concat(read().map(head)), OTHER), fl.concat(OTHER, read().map(head))
    ),
    "cache that skips": lambda read: read().map(lambda r: 99 // (head(r) % 7)).cache(on_error=SKIP),
    "cached stream": lambda read: packed(read(stream=True).map(dict).cache()),
    "cached stream that skips": lambda read: (
        read(stream=True).map(lambda row: 99 // (head(row) % 7)).cache(on_error=SKIP)
    ),
}


@pytest.mark.filterwarnings("ignore:cache left out")
@pytest.mark.parametrize("name", APPENDED)
def test_an_epoch_ends_on_the_old_rows_and_the_next_has_all(tmp_path, name):
    def loader(count):
        read = functools.partial(fl.read, add_files(tmp_path / str(count), count))
        return fl.Loader(APPENDED[name](read), 2, shuffle=True, workers=0)

    old, fresh = loader(4), loader(7)
    list(old.steps(1))
    more = resumed(lambda: loader(5), old.state_dict(), changed=True)
    assert lists(more.steps(1)) == lists(old.steps(1))
    most = resumed(lambda: loader(7), more.state_dict(), changed=True)
    again, rest = resumed(lambda: loader(7), most.state_dict()), lists(old)
    fresh.set_epoch(1)
    assert rest and [lists(again), lists(again)] == [rest, lists(fresh)]


STEPS = [
    lambda data: data.filter(lambda n: n % 3),
    lambda data: data.flat_map(lambda n: [n + 1] * (1 + n % 2)),
    lambda data: data.permute(2),
    lambda data: data.select(slice(1, None)),
    lambda data: data.select(slice(None, None, 2)),
    lambda data: data.select(slice(12)),
    lambda data: data.cache(),
    lambda data: fl.concat(data, OTHER),
    lambda data: fl.concat(OTHER, data),
    lambda data: fl.zip(data, data).map(sum),
    lambda data: packed(data.map(lambda n: {"t": [n % 97] * (1 + n % 3)})),
    lambda data: fl.windows(data.map(lambda n: [n, n + 1, n + 2]), 2).map(sum).map(int),
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(STEPS), max_size=5))
def test_whatever_steps_are_accepted_give_the_rows_of_a_fresh_start(tmp_path_factory, steps):
    """Both a state and a cache file of 3 files meet 5."""
    folder, path = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("cache") / "a"

    def data(count):
        rows = fl.read(add_files(folder / f"{count} files", count)).map(head)
        return functools.reduce(lambda rows, step: step(rows), steps, rows)

    before, now = data(3), data(5)
    old, new = (fl.Loader(each, 1, workers=0) for each in (before, now))
    first = flat(old.steps(1))
    try:
        new.load_state_dict(old.state_dict(), changed=True)
    except ValueError as error:
        assert "changed otherwise" in str(error) and set(steps) & set(STEPS[3:6])
    else:
        assert len(before) == 1 or (first + flat(new), flat(new)) == (list(before), list(now))
    before.cache(path, "v1")
    try:
        assert list(now.cache(path, "v1")) == list(now)
    except ValueError as error:
        assert "does not match" in str(error) and set(steps) & {STEPS[2], STEPS[7], STEPS[10]}


@pytest.mark.parametrize(
    "split",
    [
        lambda data: data.random_split([0.8, 0.2])[0],
        lambda data: data.permute(0).select(slice(4, None)),
        lambda data: data.permute(0).select([0, 1, 2, 3, 5]),
        lambda data: packed(data, "fit").select(slice(2, None)),
    ],
)
def test_a_split_whose_rows_would_change_sides_is_refused(tmp_path, split):
    def loader(count):
        return fl.Loader(split(fl.read(add_files(tmp_path, count)).map(dict)), 2, collate=len)

    list((old := loader(3)).steps(1))
    with pytest.raises(ValueError, match="changed otherwise than by files added"):
        loader(4).load_state_dict(old.state_dict(), changed=True)


CACHED = {
    "concat": lambda rows: fl.concat(OTHER, rows),
    "zip": lambda rows: fl.zip(rows, rows).map(sum),
    "slice": lambda rows: rows.select(slice(3, None, 2)),
    "another cache": lambda rows: rows.cache().filter(is_odd),
}


@pytest.mark.parametrize("name", CACHED)
def test_a_cache_computes_only_the_rows_that_follow_its_own(tmp_path, name):
    def data(count):
        return CACHED[name](fl.read(add_files(tmp_path / "data", count)).map(head))

    before, seen = len(data(2).map(int).cache(tmp_path / "a", "v1")), []
    rows = list(data(4).map(lambda n: seen.append(n) or n).cache(tmp_path / "a", "v1"))
    assert rows == list(data(4)) and seen == rows[before:] != []


@pytest.mark.parametrize(
    "step", [lambda rows: fl.concat(rows, rows), lambda rows: rows.permute(0), packed]
)
def test_a_cache_whose_rows_would_move_is_refused(tmp_path, step):
    step(fl.read(add_files(tmp_path / "data", 2))).cache(tmp_path / "a", "v1")
    with pytest.raises(ValueError, match="does not match its source"):
        step(fl.read(add_files(tmp_path / "data", 4))).cache(tmp_path / "a", "v1")


def add_shard(folder, number):
    write(folder / f"batch-{number}" / "data.txt", "".join(f"{number:02}{n}\n" for n in range(6)))


def numbers_in(folder, stream=False):
    return fl.read(folder, stream=stream).map(lambda row: int(row["text"]))


@pytest.mark.parametrize("old", [[8], [7, 8]])
@pytest.mark.parametrize("stream", [False, True])
def test_shards_of_one_name_and_size_are_told_apart_by_their_folders(tmp_path, old, stream):
    def cached(folder):
        return numbers_in(tmp_path / folder, stream).cache(tmp_path / "a.cache", "v1")

    for number in old:
        add_shard(tmp_path / "here", number)
    list((first := fl.Loader(cached("here"), 2, shuffle=True)).steps(1))
    for folder, number in ("inserted", 10), ("appended", 9):
        add_shard(shutil.copytree(tmp_path / "here", tmp_path / folder), number)
    with pytest.raises(ValueError, match="only after the last one"):
        cached("inserted")
    inserted = fl.Loader(numbers_in(tmp_path / "inserted", stream).cache(), 2, shuffle=True)
    with pytest.raises(ValueError, match="files added after its last"):
        inserted.load_state_dict(first.state_dict(), changed=True)
    appended = fl.Loader(cached("appended"), 2, shuffle=True)
    appended.load_state_dict(first.state_dict(), changed=True)
    assert lists(appended) == lists(first)
    assert sorted(flat(appended)) == [10 * number + n for number in [*old, 9] for n in range(6)]


def test_a_released_state_knows_shards_by_their_base_names_alone(tmp_path):
    """The release saved the state before and after it took a third shard for appended."""

    def loader(count):
        for number in range(count):
            (folder := tmp_path / str(count) / f"b{number}").mkdir(parents=True, exist_ok=True)
            if not (folder / "x.npy").exists():
                np.save(folder / "x.npy", np.arange(10, dtype=np.int64) + 10 * number)
        data = fl.read(tmp_path / str(count)).map(lambda row: int(row["data"]))
        return fl.Loader(data, 3, shuffle=True, workers=0)

    offsets = {"at": [0, 6], "is": "997be12c", "files": [[2, 160, 3660929127]]}
    before = {"feedline": 1, "epoch": 0, "position": 6, "step": 2, "length": 20, "seed": 0}
    before |= {"order": "shuffled", "data": offsets}
    before |= {"structure": "read(npy 2e6213350e4b3b26, {data: int64}).map"}
    after = before | {"feedline": 2, "position": 9, "step": 3, "length": 30, "since": [2, 0, 6, 2]}
    after |= {"structure": "read(npy d5747053e6a12804, {data: int64}).map"}
    after |= {"data": offsets | {"at": [0, 9]}, "changed": {"at": [0, 6, 2], "data": offsets}}
    expected = [[12, 15, 19], [18, 5, 3], [8, 14, 16], [11, 2], [20, 16, 8]]
    assert lists(resumed(lambda: loader(3), after).steps(5)) == expected
    with pytest.raises(ValueError, match="load it with the data as it was, and save it again"):
        loader(3).load_state_dict(before, changed=True)
    again = resumed(lambda: loader(2), before).state_dict()
    assert lists(resumed(lambda: loader(3), again, changed=True).steps(6))[1:] == expected


SIZES = {"a": 7, "b": 23, "c": 5}
ROWS = {name: 100 * (1 + number) + np.arange(SIZES[name]) for number, name in enumerate(SIZES)}
ABOVE_A_MIX = {
    "concat": lambda mix: fl.concat(OTHER, mix.map(int)),
    "zip": lambda mix: fl.zip(fl.source(range(len(mix))), mix).map(lambda pair: pair[1]),
    "select": lambda mix: mix.select(slice(1000)),
    "permute": lambda mix: mix.permute(3),
    "in another mix": lambda mix: fl.mix({"in": fl.concat(mix, OTHER), "out": OTHER}, None, 48),
}


def mix_of(size=20, **shares):
    return fl.mix({name: ROWS[name] for name in shares}, shares, size)


def assert_each_source_has_given_its_first_rows(rows):
    for own in ROWS.values():
        given = [row for row in rows if row in own]
        assert sorted(given) == sorted(np.resize(own, len(given)).tolist())


@pytest.mark.parametrize("name", ABOVE_A_MIX)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("stop", [0, 2])
def test_a_mix_under_other_steps_changes_when_its_epoch_ends(name, shuffle, stop):
    def loader(**shares):
        data = ABOVE_A_MIX[name](mix_of(**shares)).map(int)
        return fl.Loader(data, 3, shuffle=shuffle, workers=0)

    old = loader(a=3, b=1)
    rows = flat(old) + flat(old.steps(stop))
    for shares in {"a": 1, "b": 1}, {"a": 1, "b": 7, "c": 2}:
        make = functools.partial(loader, **shares)
        new = resumed(make, old.state_dict(), changed=True)
        rest = flat(new := resumed(make, new.state_dict())) if stop else []
        if stop and name != "in another mix":
            assert rest == flat(old)
        rows += rest + (latest := flat(new)) + flat(new.steps(stop))
        old = pickle.loads(pickle.dumps(new)) if name == "select" else new
    assert [sum(row in own for row in latest) for own in ROWS.values()] == [2, 14, 4]
    rows += flat(old) if stop else []
    assert_each_source_has_given_its_first_rows(rows)


def test_files_and_the_size_of_a_mix_change_together_under_a_concat(tmp_path):
    def loader(count, size):
        files = fl.read(add_files(tmp_path / str(count), count)).map(head)
        mix = fl.mix({"files": files, "other": OTHER}, {"files": 1, "other": 1}, size)
        return fl.Loader(fl.concat(mix, files.map(lambda n: -100 - n)), 4, shuffle=True)

    old = loader(2, 30)
    rows = flat(old.steps(2))
    new = resumed(lambda: loader(3, 50), old.state_dict(), changed=True)
    assert (rest := flat(new)) == flat(old)
    later = flat(new)
    before, after = ([head(row) for row in fl.read(tmp_path / name)] for name in "23")
    assert sorted(-100 - row for row in later if row < -100) == after
    # Its 15 and 25 rows of the files are two cycles of the old 11, and one of the new 18.
    assert sorted(row for row in rows + rest + later if row > 0) == sorted(before * 2 + after)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (fl.concat(OTHER, mix_of(a=1)), "To drop a source"),
        (fl.concat(OTHER.select([0]), mix_of(a=1, b=2)), "changed otherwise"),
        (mix_of(a=1, b=2), "changed otherwise"),
    ],
)
def test_other_changes_around_a_mix_are_refused(data, message):
    list((old := fl.Loader(fl.concat(OTHER, mix_of(a=1, b=1)), 2)).steps(1))
    with pytest.raises(ValueError, match=message):
        fl.Loader(data, 2).load_state_dict(old.state_dict(), changed=True)


def test_a_mix_under_an_order_function_is_refused(tmp_path):
    def loader(weight):
        files = fl.read(add_files(tmp_path, 2)).map(head)
        data = fl.mix({"files": files, "other": OTHER}, {"files": weight, "other": 1})
        return fl.Loader(data, 2, order=lambda epoch, count, rng: rng.permutation(count))

    list((old := loader(1)).steps(2))
    with pytest.raises(ValueError, match="another loader"):
        loader(2).load_state_dict(old.state_dict(), changed=True)
