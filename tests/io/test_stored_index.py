"""`feedline index`, and the machines that open what it stored."""

import os
import shutil

import pytest
from files import rows, shards, write
from web_store import MIB

import feedline as fl
from feedline.cli.main import main
from feedline.io.file import File

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")
LINES = b"abc\n" * (3 * MIB // 4)
# The same size, start and end, but other lines.
EDITED = LINES[: MIB + 400] + b"a\nb\n" + LINES[MIB + 404 :]


@pytest.fixture
def index(cache_folder, capsys):
    def run(*arguments):
        """Stores the index, and empties the cache as if this were another machine."""
        assert main(["index", *map(str, arguments)]) == 0
        shutil.rmtree(cache_folder, ignore_errors=True)
        return capsys.readouterr().out

    return run


@pytest.fixture
def scanned(monkeypatch):
    """The names of the files that are scanned."""
    names, scanning = [], File.scanning

    def counting(file, ahead):
        names.append(os.path.basename(file.path))
        return scanning(file, ahead)

    monkeypatch.setattr("feedline.io.file.File.scanning", counting)
    return names


def copy(source, target):
    return shutil.copytree(source, target, copy_function=shutil.copyfile)  # With new times.


@pytest.mark.parametrize("name", ["a.tar", "a.csv", "a.parquet", "a.jsonl"])
def test_a_copy_opens_without_a_scan(tmp_path, store, index, scanned, name):
    shards(tmp_path / "data", name, [30, 20])
    expected = rows(fl.read(tmp_path / "data"))
    assert f"2 files in {tmp_path}/data/.feedline-index\n50 rows" in index(tmp_path / "data")
    scanned.clear()
    for path in tmp_path / "data", copy(tmp_path / "data", store.folder / "b"), f"{store.url}/b/":
        assert rows(fl.read(path)) == expected and not scanned


@pytest.mark.parametrize("path", ["{000..199}.txt", ""])
def test_many_files_open_with_few_requests(store, index, path):
    for number in range(200):
        store.put(f"{number:03}.txt", b"%d\n" % number)
    index(store.folder)
    data = fl.read(f"{store.url}/{path}")
    assert len(data) == 200 and len(store.requests) <= 6
    assert data[199]["text"] == "199"


def test_each_set_of_options_has_an_index_of_its_own(tmp_path, index, scanned):
    write(tmp_path / "a.txt", "a\n\nb\n")
    index(tmp_path)
    assert len(fl.read(tmp_path, keep_blank=True)) == 3
    index(tmp_path, "--keep-blank")
    scanned.clear()
    assert (len(fl.read(tmp_path)), len(fl.read(tmp_path, keep_blank=True))) == (2, 3)
    assert not scanned


def test_only_changed_and_new_local_files_are_scanned_again(tmp_path, index, scanned):
    write(tmp_path / "a.txt", LINES)
    write(tmp_path / "b.txt", "b\n")
    index(tmp_path)
    before = os.stat(tmp_path / "a.txt")
    os.utime(write(tmp_path / "a.txt", EDITED), ns=(before.st_atime_ns, before.st_mtime_ns))
    write(tmp_path / "c.txt", "c\n")
    scanned.clear()
    assert len(fl.read(tmp_path)) == EDITED.count(b"\n") + 2 and scanned == ["a.txt", "c.txt"]


def test_a_stale_index_beside_a_remote_copy_gives_no_wrong_row(store, index):
    store.put("a.txt", LINES)
    index(store.folder)
    store.put("a.txt", EDITED)
    for _ in range(2):  # The second time, the index comes from the cache.
        with pytest.raises(RuntimeError, match="a.txt has changed since the index beside it"):
            fl.read(f"{store.url}/a.txt")[MIB // 4 + 100]
    index(store.folder)
    assert fl.read(f"{store.url}/a.txt")[MIB // 4 + 100]["text"] == "a"


def test_a_file_that_has_grown_is_noticed_although_its_size_was_not_asked(store, index):
    for number in range(100):
        store.put(f"{number:02}.txt", b"a\n")
    index(store.folder)
    store.put("99.txt", b"a\nb\n")
    with pytest.raises(RuntimeError, match="99.txt has changed.*feedline index"):
        fl.read(f"{store.url}/{{00..99}}.txt")[99]


def test_a_damaged_index_is_not_used(tmp_path, index, cache_folder):
    write(tmp_path / "a.txt", "a\nb\n")
    index(tmp_path)
    whole = (tmp_path / ".feedline-index").read_bytes()
    write(tmp_path / ".feedline-index", whole[:-9])
    assert len(fl.read(tmp_path)) == 2
    shutil.rmtree(cache_folder)
    write(tmp_path / ".feedline-index", whole.replace(b"a.txt", b"b.txt"))
    with pytest.warns(UserWarning, match="is damaged. Run `feedline index` again"):
        assert len(fl.read(tmp_path)) == 2


def test_a_web_server_cannot_be_written_to(store, capsys):
    store.put("a.txt", b"a\n")
    assert main(["index", f"{store.url}/a.txt"]) == 2
    assert "Index a copy of the files" in capsys.readouterr().err


def test_members_of_an_archive_have_no_stored_index(tmp_path, capsys):
    write(tmp_path / "data/a.txt", "a\n")
    assert main(["index", shutil.make_archive(tmp_path / "a", "zip", tmp_path / "data")]) == 2
    assert "outside any zip archive" in capsys.readouterr().err
