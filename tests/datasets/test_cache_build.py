"""Building a cache: bad records, interruptions, appended files and narrow integers."""

import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from files import json_lines, write
from support import assert_same, run_script

import feedline as fl

FIXTURES = Path(__file__).parent.parent / "fixtures"
on_both_trees = pytest.mark.parametrize("stream", [False, True])


class Tokeniser:
    """It notes the rows that it is given."""

    def __init__(self, stops_at=None, offset=0):
        self.seen, self._stops_at, self._offset = [], stops_at, offset

    def __call__(self, row):
        self.seen.append(n := int(row["n"]))
        if n == self._stops_at:
            raise KeyboardInterrupt
        return {"tokens": [n + self._offset] * (n % 4), "ratio": 1 / (n - 300), "text": str(n)}


def add_file(folder, name, numbers):
    return write(folder / "data" / f"{name}.jsonl", json_lines({"n": n} for n in numbers))


def cached(folder, stream, tokeniser=None, name="a.cache", key="v1", **options):
    data = fl.read(folder / "data", stream=stream).map(tokeniser or Tokeniser())
    return data.cache(name and folder / name, key, **options)


def expected(numbers):
    return [Tokeniser()({"n": n}) for n in numbers]


@on_both_trees
@pytest.mark.parametrize("name", [None, "a.cache"])
def test_bad_records_are_left_out_and_listed(tmp_path, stream, name):
    path = add_file(tmp_path, "a", range(600))
    path.write_text(path.read_text().replace('{"n": 7}', '{"n": 7'))
    with pytest.raises(RuntimeError, match=r"(?s)fl.Skip\(1\) allows.*sample 300.*ZeroDivision"):
        cached(tmp_path, stream, name=name, on_error=fl.Skip(1))
    with pytest.warns(UserWarning, match=r"(?s)left out 2 .*a.jsonl.*line 8"):
        data = cached(tmp_path, stream, name=name, on_error=fl.Skip(2))
    kept = [n for n in range(600) if n not in (7, 300)]
    assert_same(list(data), expected(kept))
    assert [each.id for each in data.pack(4).skipped] == [7, 300]
    assert data.skipped[1].error == "ZeroDivisionError: division by zero"
    if name:
        assert cached(tmp_path, stream, on_error=fl.Skip(9)).skipped == data.skipped
        with pytest.raises(ValueError, match=r"left out 2 .*fl.Skip\(2\)"):
            cached(tmp_path, stream)


@on_both_trees
@pytest.mark.filterwarnings("ignore:cache left out")
def test_workers_skip_the_same_records(tmp_path, stream):
    add_file(tmp_path, "a", range(600))
    for name, workers in ("serial", 0), ("parallel", 2):
        cached(tmp_path, stream, name=name, workers=workers, on_error=fl.Skip(1))
    assert (tmp_path / "serial").read_bytes() == (tmp_path / "parallel").read_bytes()


@pytest.mark.filterwarnings("ignore:cache left out")
def test_a_state_is_refused_if_other_rows_were_skipped():
    def without(bad):
        data = fl.arrays(np.arange(9)).map(lambda n: 1 // (int(n) - bad))
        return fl.Loader(data.cache(on_error=fl.Skip(1)), 2)

    without(3).load_state_dict(without(3).state_dict())
    with pytest.raises(ValueError, match="without"):
        without(3).load_state_dict(without(4).state_dict())


@on_both_trees
def test_what_is_no_records_fault_is_not_skipped(tmp_path, stream):
    add_file(tmp_path, "a", range(9))
    with pytest.raises(ImportError):
        cached(tmp_path, stream, lambda _: __import__("no_such_module"), on_error=fl.Skip(99))
    with pytest.raises(ValueError, match="(?s)nothing to cache.*KeyError"):
        cached(tmp_path, stream, lambda row: row["m"], on_error=fl.Skip(99))
    with pytest.raises(ValueError, match="on_error must be"):
        cached(tmp_path, stream, on_error="skip")
    assert os.listdir(tmp_path) == ["data"]


def interrupt(folder, stream, at, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        cached(folder, stream, Tokeniser(at), **options)
    return "".join(caught.value.__notes__)


@on_both_trees
@pytest.mark.filterwarnings("ignore:cache left out")
def test_an_interrupted_build_goes_on_and_gives_the_same_file(tmp_path, stream):
    add_file(tmp_path, "a", range(700))
    add_file(tmp_path, "b", range(700, 1500))
    options = {"on_error": fl.Skip(1)}
    # A stream's chunks count only its good samples.
    assert f"first {512 + stream} samples are kept" in interrupt(tmp_path, stream, 600, **options)
    assert f"first {1024 + stream:,} samples are" in interrupt(tmp_path, stream, 1100, **options)
    cached(tmp_path, stream, name="a", **options)
    cached(tmp_path, stream, tokeniser := Tokeniser(), **options)
    assert tokeniser.seen == list(range(1024, 1500))
    assert (tmp_path / "a.cache").read_bytes() == (tmp_path / "a").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["a", "a.cache", "data"]


@on_both_trees
@pytest.mark.parametrize("change", ["code", "data", "cut short", "damaged"])
def test_progress_that_no_longer_holds_is_not_used(tmp_path, stream, change):
    numbers, offset = list(range(1000, 2000)), int(change == "code")
    add_file(tmp_path, "a", numbers)
    interrupt(tmp_path, stream, 1600)
    (journal,) = tmp_path.glob(".a.cache.*")
    if change == "data":
        numbers.insert(401, 77)
        add_file(tmp_path, "a", numbers)
    elif change == "cut short":
        journal.write_bytes(journal.read_bytes()[:-200])
    elif change == "damaged":
        journal.write_bytes(journal.read_bytes().replace(b"14011402", b"00000000"))
    data = cached(tmp_path, stream, Tokeniser(offset=offset), key=f"v{1 + offset}")
    assert_same(list(data), [Tokeniser(offset=offset)({"n": n}) for n in numbers])
    assert sorted(os.listdir(tmp_path)) == ["a.cache", "data"]


@on_both_trees
def test_a_key_does_not_let_a_cache_keep_one_random_draw(tmp_path, stream):
    add_file(tmp_path, "a", range(1000, 1600))
    with pytest.raises(ValueError, match="depends on random draws"):
        cached(tmp_path, stream, lambda row: random.random())
    assert os.listdir(tmp_path) == ["data"]


@on_both_trees
def test_draws_made_from_each_sample_are_those_of_an_unbroken_build(tmp_path, stream):
    add_file(tmp_path, "a", range(1000, 2000))

    def drawing(stops_at=None):
        return lambda row: (Tokeniser(stops_at)(row), np.random.default_rng(row["n"]).random())

    with pytest.raises(KeyboardInterrupt):
        cached(tmp_path, stream, drawing(1600))
    resumed, whole = (cached(tmp_path, stream, drawing(), name) for name in ("a.cache", None))
    assert_same(list(resumed), list(whole))


def test_a_build_whose_progress_another_has_deleted_is_still_whole(tmp_path):
    def make(n):
        for journal in tmp_path.glob(".*.unfinished") if n == 600 else ():
            journal.unlink()
        return n

    assert list(fl.source(range(1000)).map(make).cache(tmp_path / "a")) == list(range(1000))


def test_a_killed_build_goes_on(tmp_path):
    program = """
        import os, feedline as fl

        def make(n):
            seen.append(n)
            if n == 900 and not os.path.exists("killed"):
                open("killed", "w").close()
                os._exit(0)
            return [n]

        seen = []
        print(list(fl.source(range(1000)).map(make).cache("a", 1)) == [[n] for n in range(1000)])
        print(len(seen))
    """
    assert not run_script(tmp_path, program).stdout
    assert run_script(tmp_path, program).stdout.split() == ["True", str(1000 - 768)]


@on_both_trees
@pytest.mark.filterwarnings("ignore:cache left out")
def test_only_the_rows_of_appended_files_are_computed(tmp_path, stream):
    options = {"on_error": fl.Skip(1)}
    add_file(tmp_path, "a", range(700))
    before = cached(tmp_path, stream, **options)
    for name, numbers in ("b", range(700, 1000)), ("c", range(70_000, 70_900)):
        add_file(tmp_path, name, numbers)
        if name == "c":
            interrupt(tmp_path, stream, 70_400, **options)
        data = cached(tmp_path, stream, tokeniser := Tokeniser(), **options)
        assert len(tokeniser.seen) <= len(numbers) + 32 * stream
    numbers = [*range(300), *range(301, 1000), *numbers]
    assert_same(list(data), expected(numbers))
    assert_same(list(before), expected(numbers[:699]))
    whole = (tmp_path / "a.cache").read_bytes()
    assert [each.id for each in cached(tmp_path, stream, **options).skipped] == [300]
    assert (tmp_path / "a.cache").read_bytes() == whole


@on_both_trees
def test_files_are_appended_through_filters_and_batched_maps(tmp_path, stream):
    def make(name="a.cache"):
        rows = fl.read(tmp_path / "data", stream=stream).filter(lambda row: row["n"] % 3)
        doubled = rows.flat_map(lambda row: [row["n"]] * 2)
        return doubled.map(lambda n: (n, n * 0 + len(n) * (not stream)), True).cache(
            tmp_path / name, "v1"
        )

    add_file(tmp_path, "a", range(500))
    make()
    add_file(tmp_path, "b", range(500, 900))
    for _ in "12":
        assert [n for n, _ in make()] == [n for n in range(900) if n % 3 for _ in "12"]


def test_parts_are_appended_to_a_stream_of_your_own(tmp_path):
    def make(parts):
        opened = []
        data = fl.stream(lambda part: opened.append(part) or range(part, part + 100), parts)
        return list(data.cache(tmp_path / "a", "v1")), opened

    make([0, 100, 200])
    assert make([0, 100, 200, 300]) == (list(range(400)), [200, 300])


@on_both_trees
@pytest.mark.parametrize("change", ["in front", "changed too", "code"])
def test_any_other_change_beside_a_new_file_is_refused(tmp_path, stream, change):
    add_file(tmp_path, "b", range(50))
    whole = cached(tmp_path, stream) and (tmp_path / "a.cache").read_bytes()
    add_file(tmp_path, "a" if change == "in front" else "c", range(50, 99))
    if change == "changed too":
        add_file(tmp_path, "b", [*range(48), 1234, 49])
    with pytest.raises(ValueError, match="has the key" if change == "code" else "after the last"):
        cached(tmp_path, stream, key="v2" if change == "code" else "v1")
    assert (tmp_path / "a.cache").read_bytes() == whole


@pytest.mark.parametrize(
    ("low", "high", "width"),
    [
        (0, 255, 1),
        (-100, 1, 1),
        (-1, 255, 2),
        (0, 65535, 2),
        (-100, 2**15, 4),
        (0, 2**32 - 1, 4),
        (-1, 2**31, 8),
    ],
)
def test_lists_of_ints_take_the_width_that_they_need(tmp_path, low, high, width):
    rows = [[0] * (200 + n % 2) for n in range(600)]
    rows[3][0], rows[-1][0] = low, high
    assert list(fl.source(rows).cache(tmp_path / "a")) == rows
    assert round(os.path.getsize(tmp_path / "a") / sum(map(len, rows))) == width


USES = {
    "padded": lambda data: fl.Loader(data, 5, collate=fl.Collate(pad_value=-(2**40))),
    "stacked": lambda data: fl.Loader(data.select(slice(0, None, 2)), 5),
    "ragged": lambda data: fl.Loader(data, 5, collate=fl.Collate(stack="ragged")),
    "cast": lambda data: fl.Loader(data, 5, collate=fl.Collate(pad_value=0, dtype="float32")),
    "packed": lambda data: data.pack(7, eos=2**40),
    "windows": lambda data: fl.Loader(fl.windows(data, 2), 5),
    "batched": lambda data: data.map(lambda c: [np.array(x) * 300 for x in c["tokens"]], True),
    "column": lambda data: data.column("tokens"),
    "joined": lambda data: fl.Loader(
        fl.concat(data, data.map(lambda row: {"tokens": [-n for n in row["tokens"]]}).cache()),
        7,
        collate=fl.Collate(pad_value=0),
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("ragged", [False, True])
def test_narrow_ints_are_read_as_wide_ones_are(tmp_path, use, ragged):
    wide = fl.arrays(tokens=[[n, 250, 3][: 3 - n % 2 * ragged] for n in range(12)])
    for narrow in wide.cache(), wide.cache(tmp_path / "a"), wide.stream().cache(tmp_path / "b"):
        assert_same(list(USES[use](narrow)), list(USES[use](wide)))
        assert fl.Loader(narrow, 1).state_dict() == fl.Loader(wide, 1).state_dict()


def test_a_cache_of_narrow_ints_counts_as_the_same_data(tmp_path):
    wide = fl.arrays(tokens=[[1], [2, 3]], pairs=[[1, 2], [3, 4]])
    wide.cache(tmp_path / "a")
    assert_same(list(wide.cache().cache(tmp_path / "a")), list(wide))


@pytest.mark.parametrize(
    "value",
    [
        lambda n: [0.5] * (n // 512),
        lambda n: [n] * (2 + n // 512),
        lambda n: n if n < 512 else [n],
        lambda n: {"a": n} if n < 256 else {"b": None},
        lambda n: np.ones(2, "f4" if n < 512 else "f8"),
    ],
)
def test_fields_that_change_their_kind_during_a_build_come_back(tmp_path, value):
    assert_same(
        list(fl.source(range(700)).map(value).cache(tmp_path / "a")), [*map(value, range(700))]
    )


def second_format(path, key=None):
    def sample(row):
        n = int(row["text"])
        return {
            "tokens": [n * 300] * (n % 3),
            "labels": [-100, n],
            "odd": [None] * (1 // (n - 7) < 0),
        }

    return fl.read(FIXTURES / "numbers.txt.gz").map(sample).cache(path, key, on_error=fl.Skip(1))


@pytest.mark.filterwarnings("ignore:cache left out")
def test_a_cache_of_format_2_opens(tmp_path):
    path = shutil.copy(FIXTURES / "format-2.cache", tmp_path)
    assert_same(list(second_format(path)), list(second_format(None)))
    assert [each.id for each in second_format(path).skipped] == [7]
    assert Path(path).read_bytes() == (FIXTURES / "format-2.cache").read_bytes()


@pytest.mark.filterwarnings("ignore:cache left out")
def test_origin_sees_through_a_pack_and_a_cache_that_skipped(tmp_path):
    paths = [str(add_file(tmp_path, "a", range(290, 305))), str(add_file(tmp_path, "b", [7, 11]))]
    numbers = {(paths[0], n - 290): n for n in range(290, 305)} | {
        (paths[1], 0): 7,
        (paths[1], 1): 11,
    }
    rows = cached(tmp_path, False, on_error=fl.Skip(1)).pack(2, None, "fit", too_long="split")
    loader = fl.Loader(rows, len(rows), shuffle=True)
    batch = loader.peek()
    for tokens, positions, origins in zip(batch["tokens"], batch["position_ids"], loader.origin(0)):
        firsts = tokens[(positions == 0) & (tokens > 0)]
        assert [numbers[each] for each in origins] == firsts.tolist()
