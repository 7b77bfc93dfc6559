"""Nothing that Feedline writes is more readable than its sources."""

import lzma
import os
import struct
from pathlib import Path

import pytest
from files import write
from PIL import Image

import feedline as fl
from feedline.cli.main import main


@pytest.fixture(autouse=True)
def usual_umask(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return os.stat(path).st_mode & 0o7777


def made(path, its_mode, text="name,age\nann,50\nbob,60\n"):
    write(Path(path), text).chmod(its_mode)
    return Path(path)


def test_the_cache_folder_is_private(store, cache_folder):
    store.put("a.txt", b"a\nb\n")
    fl.read(f"{store.url}/a.txt")
    fl.read(write(Path("a.txt.xz"), lzma.compress((b"x" * 999 + b"\n") * 24_000, preset=0)))[-1]
    found = [cache_folder, *cache_folder.rglob("*")]
    assert all(any((cache_folder / part).iterdir()) for part in ("index-1", "remote", "unpacked"))
    assert {(path.is_dir(), mode(path)) for path in found} == {(True, 0o700), (False, 0o600)}


def left_by_a_release(folder):
    names = f"index-1/{'a' * 32}", f"remote/{'b' * 32}-7", f"unpacked/{'c' * 32}", "remote.tally"
    return [made(folder / name, 0o644) for name in names]


def test_what_an_earlier_release_left_is_closed(cache_folder):
    files = left_by_a_release(cache_folder)
    fl.read(made("a.csv", 0o644))
    assert {(mode(path), mode(path.parent)) for path in files} == {(0o600, 0o700)}


def test_what_else_lies_in_the_cache_folder_is_left_alone(cache_folder):
    ours = left_by_a_release(cache_folder)
    others = [made(cache_folder / name, 0o644) for name in ("notes.txt", "remote/notes.txt")]
    (cache_folder / "index-1" / ("d" * 32)).symlink_to(made("linked", 0o644).resolve())
    fl.read(made("a.csv", 0o644))
    assert set(map(mode, ours)) == {0o600} and mode("linked") == 0o644
    assert {(mode(path), mode(path.parent)) for path in others} == {(0o644, 0o755)}


def test_a_folder_that_is_there_for_everyone_stays_open(cache_folder):
    cache_folder.mkdir()
    cache_folder.chmod(0o1777)
    fl.read(made("a.csv", 0o644))
    assert (mode(cache_folder), mode(cache_folder / "index-1")) == (0o1777, 0o700)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("of_file", "of_folder", "expected"),
    [
        (0o644, 0o755, 0o644),
        (0o600, 0o755, 0o600),
        (0o640, 0o755, 0o640),
        (0o604, 0o755, 0o600),
        (0o644, 0o700, 0o600),
        (0o644, 0o750, 0o640),
    ],
)
def test_a_cache_is_as_readable_as_its_least_readable_file(stream, of_file, of_folder, expected):
    made("data/deep/b.csv", of_file).parent.parent.chmod(of_folder)
    Path("link.csv").symlink_to("data/deep/b.csv")
    fl.read([made("a.csv", 0o644), "link.csv"], stream=stream).cache("a.cache", "v1")
    assert mode("a.cache") == expected


def test_another_group_gains_nothing(monkeypatch):
    monkeypatch.setattr(os, "getegid", lambda: os.stat(".").st_gid + 1)
    fl.read(made("a.csv", 0o640)).cache("a.cache")
    assert mode("a.cache") == 0o600


def test_a_source_with_an_access_control_list_counts_as_private(monkeypatch):
    real, path = os.getxattr, str(made("a.csv", 0o640).resolve())
    acl = struct.pack("<I", 2)
    monkeypatch.setattr(os, "getxattr", lambda p, name: acl if p == path else real(p, name))
    fl.read(path).cache("a.cache")
    assert mode("a.cache") == 0o600


def test_a_cache_of_unknown_sources_is_private(store):
    store.put("a.txt", b"a\n")
    public = fl.read(made("a.csv", 0o644))
    unknown = [
        fl.read(f"{store.url}/a.txt"),
        fl.arrays([1]),
        public.map(lambda row: row),
        fl.zip(public, fl.arrays([1, 2])),
        fl.read(made("names.txt", 0o644, f"{made('b', 0o600)}\n")).read_files("text"),
    ]
    for number, data in enumerate(unknown):
        data.cache(f"{number}.cache")
        assert mode(f"{number}.cache") == 0o600


def test_the_files_of_a_build_are_private_from_their_first_byte(monkeypatch):
    data, seen, real = fl.read(made("a.csv", 0o600)), {}, os.open

    def watching(path, flags, *more, **options):
        descriptor = real(path, flags, *more, **options)
        if flags & os.O_CREAT:
            seen[Path(path).suffix] = mode(descriptor)
        return descriptor

    monkeypatch.setattr(os, "open", watching)
    data.cache("a.cache")
    assert seen == {".lock": 0o600, ".unfinished": 0o600, ".part": 0o600}


def test_a_stored_index_is_as_readable_as_all_the_files_in_it():
    public, private = made("data/a.csv", 0o644), made("data/b.csv", 0o600)
    for path, expected in (public, 0o644), (private, 0o600), (public, 0o600):
        assert main(["index", str(path)]) == 0
        assert mode("data/.feedline-index") == expected


@pytest.mark.parametrize("expected", [0o600, 0o644])
def test_a_grid_is_as_readable_as_its_images(expected):
    Path("scans").mkdir()
    Image.new("RGB", (8, 8)).save("scans/a.png")
    os.chmod("scans/a.png", expected)
    assert main(["inspect", "scans", "--grid", "grid.png", "--size", "8"]) == 0
    assert mode("grid.png") == expected and Image.open("grid.png").load()
