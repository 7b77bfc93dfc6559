"""What holds for every format: finding the files, order, resume and the index."""

import gzip
import os
import pickle
import subprocess
import sys

import pytest
from files import FORMATS, flat_colour, numbers_in, rows, shards, write
from support import descriptors, eventually, run_script, through_json

import feedline as fl

each_format = pytest.mark.parametrize("name", FORMATS)


@each_format
@pytest.mark.parametrize("window", [None, 14])
def test_shards_shuffle_exactly_and_resume(tmp_path, name, window):
    column = shards(tmp_path, name, [40, 1, 59])
    for litter in (".DS_Store", f"._00{name}", "_SUCCESS", "README.txt", f"_temporary/9{name}"):
        write(tmp_path / litter, "not data")
    data = fl.read(tmp_path, window=window)
    assert len(data) == 100 and int(data[-1][column]) == 99
    assert numbers_in(fl.Loader(data, 8), column) == list(range(100))
    loader = fl.Loader(data, 8, shuffle=True, executor="thread", workers=2)
    first = numbers_in(loader.steps(5), column)
    state = through_json(loader.state_dict())
    rest, second = numbers_in(loader, column), numbers_in(loader, column)
    assert sorted(first + rest) == sorted(second) == list(range(100))
    assert list(range(100)) != first + rest != second
    moved = tmp_path.rename(tmp_path.with_name(tmp_path.name + "-moved"))
    resumed = fl.Loader(fl.read(moved, window=window), 8, shuffle=True, workers=0)
    resumed.load_state_dict(state)
    assert numbers_in(resumed, column) == rest


def test_every_format_reaches_worker_processes(tmp_path):
    parts = []
    for name in FORMATS:
        column = shards(tmp_path / name, name, [20, 30])
        parts.append(fl.read(tmp_path / name, window=14).map(lambda row, c=column: int(row[c])))
    with fl.Loader(
        fl.zip(*parts, align=True), 6, shuffle=True, workers=2, with_info=True
    ) as loader:
        batches = list(loader)
    assert len(batches) == 9
    for batch, info in batches:
        assert all(column.tolist() == info.ids.tolist() for column in batch)


@each_format
def test_a_file_cut_short_is_named(tmp_path, name):
    shards(tmp_path, name, [300])
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    if name in ("a.txt", "a.csv", "a.tsv"):
        return  # Nothing in these says where they should end.
    path.write_bytes(whole[: len(whole) // 2 - 3])
    with pytest.raises(ValueError, match=path.name):
        list(fl.Loader(fl.read(path), 8))


@each_format
def test_a_changed_file_is_read_anew(tmp_path, name):
    column, make = FORMATS[name]
    path = write(tmp_path / name, make([1, 2, 3]))
    assert numbers_in(fl.Loader(fl.read(path), 8), column) == [1, 2, 3]
    before = path.stat()
    write(path, make([10, 2]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert numbers_in(fl.Loader(fl.read(path), 8), column) == [10, 2]


def test_a_change_that_keeps_size_and_time_is_noticed(tmp_path):
    path = write(tmp_path / "a.txt", "ab\nc\n")
    before = path.stat()
    assert rows(fl.read(path)) == [{"text": "ab"}, {"text": "c"}]
    # Two writes within one tick of the file system's clock would leave no trace at all.
    eventually(lambda: write(path, "a\nbc\n").stat().st_ctime_ns != before.st_ctime_ns)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows(fl.read(path)) == [{"text": "a"}, {"text": "bc"}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.tar"])
def test_a_file_changed_under_a_dataset_is_an_error(tmp_path, name):
    path = write(tmp_path / name, FORMATS[name][1]([1, 2, 3]))
    data = fl.read(path)
    write(path, FORMATS[name][1](list(range(50))))
    with pytest.raises(RuntimeError, match="has changed since it was opened"):
        data[0]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.tar"])
def test_a_file_replaced_by_one_of_the_same_size_is_an_error(tmp_path, name):
    path = write(tmp_path / name, FORMATS[name][1]([1, 22, 3]))
    os.utime(path, (1, 1))
    data = fl.read(path)
    write(tmp_path / "new", FORMATS[name][1]([22, 3, 1])).replace(path)
    for each in data, pickle.loads(pickle.dumps(data)):
        with pytest.raises(RuntimeError, match="has changed since it was opened"):
            each[0]


@pytest.mark.parametrize("name", ["b.txt.br", "part-1", "part-1.gz"])
def test_a_shard_that_is_left_out_gives_a_warning(tmp_path, name):
    for each in "part-0.txt", "part-0.txt.md5", "notes.docx":
        write(tmp_path / each, "x")
    assert len(fl.read(tmp_path)) == 1
    write(tmp_path / name, "x")
    with pytest.warns(UserWarning, match=f"1 of the files in .*, such as {name}, are left out"):
        assert len(fl.read(tmp_path)) == 1


def test_patterns_lists_and_ranges(tmp_path):
    for name in ("b/10.txt", "b/09.txt", "a/2.txt", "a b/1.txt", "[x].txt", "b/._1.txt"):
        write(tmp_path / name, name)

    def found(path):
        return [row["text"] for row in fl.read(path)]

    assert found(tmp_path) == ["[x].txt", "a/2.txt", "a b/1.txt", "b/09.txt", "b/10.txt"]
    assert found(tmp_path / "**") == found(tmp_path.rglob("[!.]*.txt")) == found(tmp_path)
    assert (
        found(tmp_path / "b/*.txt") == found(tmp_path / "b/{09..10}.txt") == found(tmp_path / "b")
    )
    assert found([tmp_path / "b/10.txt", tmp_path / "a"]) == ["b/10.txt", "a/2.txt"]
    assert found(tmp_path / "[x].txt") == found(f"file://{tmp_path}/[x].txt") == ["[x].txt"]
    (tmp_path / "a/loop").symlink_to(tmp_path / "a")
    assert found(tmp_path / "a") == ["a/2.txt"]


@pytest.mark.parametrize("name", ["a.parquet", "a.npy", "a.npz", "a.tar", "a.feather", "a.jsonl"])
def test_a_file_without_a_suffix_is_known_by_its_contents(tmp_path, name):
    column, make = FORMATS[name]
    assert int(fl.read(write(tmp_path / "part-0", make([7, 8])))[0][column]) == 7


def test_gzip_is_known_by_its_contents_and_may_have_several_members(tmp_path):
    path = write(tmp_path / "a.txt", gzip.compress(b"a\nb") + gzip.compress(b"c\nd\n") + bytes(9))
    assert [row["text"] for row in fl.read(path)] == ["a", "bc", "d"]


def test_a_large_gzip_file_is_read_from_anywhere(tmp_path):
    words = [os.urandom(40).hex() for _ in range(60_000)]
    data = fl.read(write(tmp_path / "a.txt.gz", "\n".join(words)), window=8000)
    for batch, info in fl.Loader(data, 5000, shuffle=True, with_info=True):
        assert batch["text"] == [words[index] for index in info.ids]


@pytest.mark.parametrize(
    ("files", "options", "error", "message"),
    [
        ({}, {}, FileNotFoundError, "no data files"),
        ({"a.txt": ""}, {}, ValueError, "has no rows"),
        ({"a.csv": "a,b\n"}, {}, ValueError, "has no rows"),
        ({"a.csv": ""}, {}, ValueError, "has no rows"),
        ({"a.jsonl": "\n"}, {}, ValueError, "has no rows"),
        ({"a.bin": "x"}, {}, ValueError, "cannot tell the format of .*a.bin. Give format="),
        ({"a.csv": "a\n1", "b.txt": "x"}, {}, ValueError, "several formats.*format='csv'"),
        ({"a.txt": "x", "b.txt.zst": b"\x28\xb5\x2f\xfd"}, {}, ValueError, "truncated"),
        ({"a.txt": "x"}, {"format": "xls"}, ValueError, "format must be one of"),
        ({"a.txt": "x"}, {"columns": ["b"]}, ValueError, r"names 'b'.*\['text'\]"),
        ({"a.txt": "x"}, {"decimal": ","}, ValueError, "decimal= is for csv"),
        ({"a.txt": "x"}, {"encoding": "klingon"}, ValueError, "no known text encoding"),
        ({"a.txt": "x"}, {"window": 0}, ValueError, "window must be at least 1"),
        ({"a.csv": "a\n1"}, {"fill": {"b": 0}}, ValueError, "fill names 'b'"),
        ({"a.csv": "a\n1"}, {"types": {"a": list}}, ValueError, "must be str, int"),
        ({"a.txt": bytes(100)}, {}, ValueError, "is not text"),
    ],
)
def test_refusals(tmp_path, files, options, error, message):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(error, match=message):
        fl.read(tmp_path, **options)


def test_missing_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing.csv does not exist"):
        fl.read(tmp_path / "nothing.csv")
    with pytest.raises(FileNotFoundError, match="no file matches"):
        fl.read(tmp_path / "*.csv")
    with pytest.raises(TypeError, match="takes a path"):
        fl.read(3)


def test_a_state_is_refused_by_other_files(tmp_path):
    shards(tmp_path / "a", "a.jsonl", [5, 7])
    shards(tmp_path / "b", "a.jsonl", [7, 5])
    with pytest.raises(ValueError, match="structure"):
        fl.Loader(fl.read(tmp_path / "a"), 2).load_state_dict(
            fl.Loader(fl.read(tmp_path / "b"), 2).state_dict()
        )


def test_an_error_in_a_map_names_the_file(tmp_path):
    shards(tmp_path, "a.jsonl", [5, 7])
    data = fl.concat([], fl.read(tmp_path).select([1, 8])).map(lambda row: 1 // int(row["id"] != 8))
    with pytest.raises(ZeroDivisionError, match=r"sample 1 \(.*01a.jsonl, row 3 \(line 4\)"):
        list(fl.Loader(data, 2))


class TestIndex:
    def test_it_is_built_once_and_again_if_damaged(self, tmp_path, cache_folder):
        shards(tmp_path, "a.jsonl", [5])
        expected = rows(fl.read(tmp_path))
        (index,) = (cache_folder / "index-1").iterdir()
        whole, stamp = index.read_bytes(), index.stat().st_mtime_ns
        assert rows(fl.read(tmp_path)) == expected and index.stat().st_mtime_ns == stamp
        for damaged in (whole[:-9], b"", b"\7" + whole[1:], whole[:-30] + b"?" + whole[-29:]):
            index.write_bytes(damaged)
            assert rows(fl.read(tmp_path)) == expected and index.read_bytes() == whole
        assert len(list(tmp_path.iterdir())) == 1

    def test_ranks_that_start_together_build_each_once(self, tmp_path, cache_folder):
        shards(tmp_path / "data", "a.jsonl", [20_000] * 4)
        program = (
            "import sys, feedline as fl\n"
            "sys.addaudithook(lambda event, _: event == 'os.rename' and print('built'))\n"
            "print(fl.read(sys.argv[1])[-1]['id'])"
        )
        command = [sys.executable, "-B", "-c", program, tmp_path / "data"]
        ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
        said = " ".join(rank.communicate()[0] for rank in ranks).split()
        assert said.count("built") == said.count("79999") == 4
        assert len(list((cache_folder / "index-1").iterdir())) == 4

    def test_a_slow_scan_shows_progress(self, tmp_path, monkeypatch, capsys):
        monkeypatch.setattr("feedline.io.index._QUIET_SECONDS", 0)
        monkeypatch.setattr("feedline.datasets.scan._QUIET_SECONDS", 0)
        fl.read(write(tmp_path / "piped.txt", "a\n")).filter(bool)
        assert not capsys.readouterr().err
        monkeypatch.setattr("sys.stderr.isatty", lambda: True)
        shards(tmp_path, "a.txt", [5])
        fl.read(tmp_path)
        assert "indexing: 100%" in capsys.readouterr().err
        fl.read(tmp_path)
        assert not capsys.readouterr().err

    def test_without_a_cache_folder_reading_goes_on(self, tmp_path, cache_folder):
        cache_folder.write_text("a file")
        shards(tmp_path, "a.txt", [5])
        with pytest.warns(UserWarning, match="FEEDLINE_CACHE"):
            assert len(fl.read(tmp_path)) == 5

    def test_many_shards_hold_no_descriptors(self, tmp_path):
        shards(tmp_path, "a.jsonl", [2] * 60)
        fl.read(tmp_path)
        before, data = descriptors(), fl.read(tmp_path)
        assert len(rows(data)) == 120 and descriptors() == before


def test_a_missing_extra_names_its_install_command(tmp_path):
    for name in ("a.csv", "a.txt", "a.tar", "a.npz"):
        write(tmp_path / name, FORMATS[name][1]([1]))
    write(tmp_path / "a.png", flat_colour(0))
    program = """
        import sys
        sys.modules.update(pyarrow=None, PIL=None, fsspec=None)
        import feedline as fl
        assert all(fl.read(name)[0] for name in ("a.txt", "a.tar", "a.npz"))
        for path in ("a.csv", "http://127.0.0.1:9/a.csv", "a.png"):
            try:
                fl.vision.decode(fl.read(path))[0]
            except ImportError as error:
                print(str(error).rpartition(": ")[2])
    """
    said = run_script(tmp_path, program).stdout.splitlines()
    assert said == ["pip install pyarrow", "pip install fsspec aiohttp", "pip install pillow"]


def test_files_and_caches_need_nothing_that_windows_lacks(tmp_path):
    for name in "a.npy", "a.tar", "a.txt.gz":
        shards(tmp_path / name, name, [30, 20])
    shards(tmp_path / "a.txt", "a.txt", [70_000])  # Its index is large enough to be mapped.
    source = """
        import os, sys
        sys.modules.update(fcntl=None, resource=None)
        from feedline import _native
        for name in "pread pwrite fork memfd_create sched_getaffinity map_file punch_hole".split():
            vars(os).pop(name, None), vars(_native).pop(name, None)
        import feedline as fl

        for name in "a.npy", "a.tar", "a.txt.gz", "a.txt":
            data = fl.read(name).select(slice(50))
            for each in data, data.cache(), data.cache(name + ".cache"):
                for how in {"workers": 0}, {"workers": 2, "executor": "thread"}:
                    with fl.Loader(each, 10, shuffle=True, **how) as loader:
                        assert len(list(loader)) == 5
    """
    run_script(tmp_path, source)
