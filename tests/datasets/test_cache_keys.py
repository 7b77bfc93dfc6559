"""When a cache file is used again: by its key, its fingerprint or a comparison."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pytest
from files import json_lines, write
from PIL import Image
from support import assert_same

import feedline as fl
from feedline.datasets.cache.original import Original

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def comparisons(monkeypatch):
    """Gains an entry whenever stored rows are computed again."""
    made, compare = [], Original.first_difference
    monkeypatch.setattr(Original, "first_difference", lambda *a: made.append(1) or compare(*a))
    return made


def from_an_earlier_run():
    for path in Path().glob("a.cache"):
        os.utime(path, (1, 1))


def fails(_):
    raise AssertionError("a sample was computed again")


class Texts:
    def __init__(self, texts):
        self.texts = texts

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.texts[index]


def numbers():
    return fl.arrays(np.arange(600))


USER_CODE = {
    "map": lambda f: numbers().map(f),
    "batched map": lambda f: numbers().map(lambda n: list(map(f, n)), batched=True),
    "flat_map": lambda f: numbers().flat_map(lambda n: [f(n)]),
    "own dataset": lambda f: fl.source(Texts(list(map(f, range(600))))),
    "factory": lambda f: fl.source(factory=lambda: list(map(f, range(600)))),
    "stream": lambda f: fl.stream(lambda: map(f, range(600))),
    "stream's filter": lambda f: numbers().stream().filter(lambda n: f(n) >= 0),
    "behind a join": lambda f: fl.concat(numbers().stream().map(f), numbers().stream()),
}


def mended(n):
    return -1 if n == 407 else int(n)


@pytest.mark.parametrize("kind", USER_CODE)
def test_rows_of_user_code_need_a_key_and_take_on_the_first(kind):
    make = USER_CODE[kind]
    rows = list(make(int).cache("a.cache"))
    assert list(make(int).cache("a.cache")) == rows
    with pytest.raises(ValueError, match="row 407 now comes out otherwise.*key="):
        make(mended).cache("a.cache")
    from_an_earlier_run()
    with pytest.raises(ValueError, match="may be out of date.*pass key="):
        make(lambda n: int(n)).cache("a.cache")
    assert list(make(mended).cache("a.cache", key="v1")) == rows
    shutil.copy("a.cache", "copy.cache")
    for name in "a.cache", "copy.cache":
        assert list(make(mended).cache(name, key="v1")) == rows
        with pytest.raises(ValueError, match="has the key 'v1', not 'v2'.*delete it"):
            make(mended).cache(name, key="v2")
        with pytest.raises(ValueError, match="pass key='v1'"):
            make(lambda n: int(n)).cache(name)


def test_a_function_of_feedlines_may_open_any_file_too():
    write(Path("a.txt"), "old\n")
    fl.stream(fl.read, ["a.txt"]).cache("a.cache")
    from_an_earlier_run()
    with pytest.raises(ValueError, match="whether read, or anything"):
        fl.stream(fl.read, ["a.txt"]).cache("a.cache")


def test_a_key_stands_for_the_contents_but_not_for_the_structure():
    fl.arrays([1, 2]).cache("a.cache")
    with pytest.raises(ValueError, match="the data has changed.*key="):
        fl.arrays([1, 3]).cache("a.cache")
    assert list(fl.arrays([1, 3]).cache("a.cache", 7)) == [1, 2]
    assert list(fl.arrays([1, 4]).cache("a.cache", 7)) == [1, 2]
    with pytest.raises(ValueError, match="it has 2 rows, and the source has 3"):
        fl.arrays([1, 2, 3]).cache("a.cache", 7)
    with pytest.raises(TypeError, match="key must be text or an integer"):
        fl.arrays([1, 2]).cache("a.cache", key=len)


def picture(level):
    Image.new("L", (8, 8), level).save(data := io.BytesIO(), "bmp")
    return data.getvalue()


def write_data(folder, changed=False):
    for n in range(40):
        write(folder / "scans" / f"{n:02}.bmp", picture(n + (changed and n == 21)))
    rows = [{"n": n + (changed and n == 21), "maybe": None} for n in range(10, 50)]
    write(folder / "part=1" / "rows.jsonl", json_lines(rows))
    np.save(folder / "rows.npy", [row["n"] for row in rows])


def table(folder, **options):
    return fl.read(folder / "part=1", **{"fill": 0, **options})


def named(folder):
    return fl.source([{"file": f"{n:02}.bmp"} for n in range(40)]).read_files(
        "file", folder / "scans"
    )


OF_FILES = {
    "table": table,
    "stream": lambda folder: table(folder, stream=True),
    "joined streams": lambda folder: fl.zip(*[table(folder, stream=True)] * 2).select(slice(30)),
    "dataset as a stream": lambda folder: table(folder).stream(),
    "mapped array": lambda folder: fl.read(folder / "rows.npy").permute(1),
    "filtered": lambda folder: table(folder).filter(lambda row: row["n"] > 12),
    "images": lambda folder: fl.read(folder / "scans"),
    "decoded": lambda folder: fl.vision.decode(fl.read(folder / "scans"), size=4),
    "recipe": lambda folder: fl.vision.transform(fl.read(folder / "scans"), [fl.vision.Resize(4)]),
    "read_files": named,
}


@pytest.mark.parametrize("kind", OF_FILES)
def test_files_are_known_by_their_contents_wherever_they_lie(tmp_path, comparisons, kind):
    make, here, there = OF_FILES[kind], tmp_path / "here", tmp_path / "there"
    write_data(here)
    rows = list(make(here).cache("a.cache"))
    from_an_earlier_run()
    whole = Path("a.cache").read_bytes()
    assert_same(list(make(here).cache("a.cache")), rows)
    assert not comparisons
    shutil.copytree(here, there)
    for folder in there, here, there:
        assert_same(list(make(folder).cache("a.cache")), rows)
    assert len(comparisons) == 1
    write_data(there, changed=True)
    with pytest.raises(ValueError, match="the data has changed.*key="):
        make(there).cache("a.cache")
    assert Path("a.cache").read_bytes() == whole


def large_hdf5(value, mode="r"):
    if not os.path.exists(path := f"{value}.h5"):
        with h5py.File(path, "w") as file:
            file.create_dataset("x", (17, 2**20 + 1), np.uint8)[9, 9] = value
    return fl.arrays(h5py.File(path, mode)["x"]).select([9])


def partition(value):
    if not os.path.exists(str(value)):
        shutil.copytree("part=1", f"{value}/part={value}")
    return fl.read(str(value), fill=0)


ARGUMENTS = {
    "fill": lambda n: table(Path(), fill=n),
    "fill of a stream": lambda n: table(Path(), fill=n, stream=True),
    "partition": partition,
    "size": lambda n: fl.vision.decode(fl.read("scans"), size=3 + n),
    "eos": lambda n: fl.arrays([[5, 6], [7]]).pack(4, eos=n),
    "eos of a stream": lambda n: fl.arrays([[5, 6], [7]]).stream().pack(4, eos=n),
    "names": lambda n: fl.arrays(**dict(zip("ab" if n == 1 else "ba", ([1], [2])))),
    "keys": lambda n: fl.source([{"ab"[n - 1]: None}]),
    "windows": lambda n: fl.windows(np.array([n, 5, 6]), 2),
    "arrow": lambda n: fl.table(pa.table({"n": [0, n]})),
    "hdf5": large_hdf5,
    "hdf5 that is open for writing": lambda n: large_hdf5(n, "r+"),
    "sets": lambda n: fl.source([{"tags": {n}}]),
    "another cache": lambda n: fl.arrays([n]).map(int).cache(f"{n}.cache", "v1"),
}


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_the_arguments_of_feedlines_own_steps_are_checked(comparisons, kind):
    write_data(Path())
    rows = list(ARGUMENTS[kind](1).cache("a.cache"))
    from_an_earlier_run()
    assert_same(list(ARGUMENTS[kind](1).cache("a.cache")), rows)
    assert not comparisons
    with pytest.raises(ValueError, match="the data has changed.*key="):
        ARGUMENTS[kind](2).cache("a.cache")


@pytest.mark.parametrize("stream", [False, True])
def test_files_are_appended_without_a_key_if_the_others_are_the_same(comparisons, stream):
    def grown(**files):
        for name, text in files.items():
            write(Path("data", f"{name}.txt"), text)
        from_an_earlier_run()
        return [row["text"] for row in fl.read("data", stream=stream).cache("a.cache")]

    assert grown(a="1\n") == ["1"] and grown(b="2\n") == grown() == ["1", "2"]
    assert not comparisons
    with pytest.raises(ValueError, match="the data has changed"):
        grown(a="7\n", c="3\n")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.filterwarnings("ignore:cache left out")
def test_files_are_appended_to_data_that_has_moved_and_has_a_bad_record(stream):
    def numbers_in(folder):
        rows = fl.read(folder, stream=stream).cache("a.cache", on_error=fl.Skip(1))
        return [row["n"] for row in rows]

    write(Path("here/a.jsonl"), '{"n": 1}\n{"n": \n{"n": 2}\n')
    assert numbers_in("here") == [1, 2]
    write(Path(shutil.copytree("here", "there"), "b.jsonl"), '{"n": 3}\n')
    assert numbers_in("there") == [1, 2, 3]


def interrupted(function, key=None):
    def stopping(n):
        if n == 550:
            raise KeyboardInterrupt
        return function(n)

    with pytest.raises(KeyboardInterrupt) as caught:
        numbers().map(stopping).cache("a.cache", key)
    return "".join(getattr(caught.value, "__notes__", ()))


def test_a_long_unfinished_build_needs_a_key_and_takes_on_the_first(monkeypatch):
    monkeypatch.setattr("feedline.datasets.cache.original._LONG_SECONDS", 0)
    with pytest.warns(UserWarning, match="Pass key="):
        assert "goes on from there if you give it a key=" in interrupted(int)
    with pytest.raises(ValueError, match=r"unfinished cache.*pass key=.*delete .*\.unfinished"):
        numbers().map(fails).cache("a.cache")
    rest = numbers().map(lambda n: int(n) if n >= 512 else fails(n))
    assert list(rest.cache("a.cache", "v1")) == list(range(600))
    assert os.listdir() == ["a.cache"]


def test_a_short_unfinished_build_without_a_key_starts_again(monkeypatch):
    monkeypatch.setattr("feedline.datasets.cache.original._LONG_SECONDS", float("inf"))
    assert not interrupted(int) and not os.listdir()
    assert list(numbers().map(mended).cache("a.cache")) == list(map(mended, range(600)))


@pytest.mark.parametrize("fill", [0, 1])
def test_an_unfinished_build_of_own_steps_goes_on_only_with_the_same_arguments(fill):
    lines = [f'{{"n": {n or "null"}}}' for n in range(600)]
    write(Path("a.jsonl"), "\n".join([*lines[:550], "{", *lines[550:]]))
    with pytest.raises(ValueError, match="line 551") as caught:
        fl.read("a.jsonl", fill=0).cache("a.cache")
    assert "first 512 samples are kept" in "".join(caught.value.__notes__)
    with pytest.warns(UserWarning, match="left out 1"):
        rows = fl.read("a.jsonl", fill=fill).cache("a.cache", on_error=fl.Skip(1))
    assert [row["n"] for row in rows] == [fill, *range(1, 600)]


def test_another_key_leaves_an_unfinished_build_until_its_own_has_ended():
    interrupted(int, "v1")
    interrupted(mended, "v2")
    rest = numbers().map(lambda n: int(n) if n >= 512 else fails(n))
    assert list(rest.cache("a.cache", "v1")) == list(range(600))


def test_slow_work_that_a_key_would_spare_says_so(monkeypatch):
    monkeypatch.setattr("feedline.datasets.cache.original._LONG_SECONDS", 0)
    numbers().cache("plain.cache")
    numbers().map(abs).cache("keyed.cache", "v1")
    with pytest.warns(UserWarning, match="Pass key="):
        numbers().map(abs).cache("a.cache")


PROGRAM = """
import sys, feedline as fl
print(sum(fl.source(range(600)).map(lambda n: n * int(sys.argv[1])).cache("a.cache")))
"""


def test_the_ranks_of_one_run_share_a_file_without_a_key():
    def start(factor, **variables):
        command, pipe = [sys.executable, "-c", PROGRAM, str(factor)], subprocess.PIPE
        return subprocess.Popen(
            command, env=os.environ | variables, stdout=pipe, stderr=subprocess.STDOUT, text=True
        )

    together = [start(2, RANK=rank, WORLD_SIZE="4") for rank in "01"]
    assert [each.communicate()[0] for each in together] == ["359400\n"] * 2
    later = start(2, RANK="2", WORLD_SIZE="4"), start(3, RANK="3", WORLD_SIZE="4"), start(2)
    late, other_code, next_run = (each.communicate()[0] for each in later)
    assert late == "359400\n" and "row 1 now comes out otherwise" in other_code
    assert "may be out of date" in next_run


def first_format(function):
    return fl.arrays(np.arange(5)).map(function)


def second_format(function, path=FIXTURES / "numbers.txt.gz"):
    return fl.read(path).map(function)


OLD_FILES = {
    "format-1.cache": (first_format, 5, lambda row: row["text"] == "é" * 4),
    "format-2.cache": (second_format, 199, lambda row: row["labels"] == [-100, 199]),
}


@pytest.mark.parametrize("mode", [0o644, 0o444])
@pytest.mark.parametrize("name", OLD_FILES)
def test_an_old_file_opens_whole_with_its_first_key(name, mode):
    make, length, is_last = OLD_FILES[name]
    os.chmod(shutil.copy(FIXTURES / name, "a.cache"), mode)
    from_an_earlier_run()
    with pytest.raises(ValueError, match="pass key="):
        make(fails).cache("a.cache", on_error=fl.Skip(1))
    for _ in "12":
        rows = make(fails).cache("a.cache", "v1", on_error=fl.Skip(1))
        assert len(rows) == length and is_last(rows[-1])
    with pytest.raises(ValueError, match="has the key 'v1'"):
        make(fails).cache("a.cache", "v2", on_error=fl.Skip(1))
    assert os.stat("a.cache").st_mode & 0o777 == mode and os.listdir() == ["a.cache"]
    assert (Path("a.cache").read_bytes() == (FIXTURES / name).read_bytes()) == (mode == 0o444)


def test_files_are_appended_to_an_old_file():
    shutil.copy(FIXTURES / "format-2.cache", "a.cache")
    paths = [shutil.copy(FIXTURES / "numbers.txt.gz", "."), write(Path("more.txt"), "new\n")]
    rows = second_format(dict, paths).cache("a.cache", "v1", on_error=fl.Skip(1))
    assert (len(rows), rows[-2]["labels"], rows[-1]) == (200, [-100, 199], {"text": "new"})


def test_a_file_of_format_3_opens_by_its_key():
    path = shutil.copy(FIXTURES / "format-3.cache", ".")
    assert list(first_format(fails).cache(path, "v1")) == [[n] * n for n in range(5)]
    with pytest.raises(ValueError, match="has the key 'v1'"):
        first_format(fails).cache(path, "v2")


def test_an_old_file_of_a_stream_takes_a_key_and_further_files():
    shutil.copy(FIXTURES / "format-2-stream.cache", "a.cache")
    paths = [FIXTURES / "numbers.txt.gz", write(Path("more.txt"), "7\n")]
    rows = fl.read(paths, stream=True).map(lambda row: -int(row["text"])).cache("a.cache", "v1")
    assert list(rows) == [*range(200), -7]


def test_an_old_unfinished_build_goes_on_with_a_key():
    shutil.copy(FIXTURES / "format-2.unfinished", f".a.cache.{'0' * 12}.unfinished")
    rest = numbers().map(lambda n: int(n) if n >= 512 else fails(n))
    assert list(rest.cache("a.cache", "v1")) == list(range(600))


def test_an_old_file_of_packed_rows_is_refused_if_it_lost_their_labels():
    shutil.copy(FIXTURES / "format-2-packed.cache", "a.cache")
    labelled = fl.source([{"tokens": [1, 2], "labels": [-100, 2]}]).pack(2)
    with pytest.raises(ValueError, match="row 0 now comes out otherwise"):
        labelled.cache("a.cache")
    with pytest.raises(ValueError, match="lacks the documents' labels"):
        labelled.cache("a.cache", "v1")
    plain = fl.source([{"tokens": [1, 2]}]).pack(2)
    assert plain.cache("a.cache", "v1")[0]["tokens"].tolist() == [1, 2]
