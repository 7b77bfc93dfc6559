"""Zip archives, of data files and of images."""

import io
import zipfile

import numpy as np
import pytest
from files import FORMATS, flat_colour, numbers_in, rows, saved, write
from support import on_each_executor

import feedline as fl


def zipped(members, method=zipfile.ZIP_DEFLATED):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.txt", "a.tar", "a.parquet", "a.feather"])
def test_data_files_are_read_from_an_archive(tmp_path, name, method):
    column, make = FORMATS[name]
    members = {f"d/1{name}": make([2, 3]), f"d/0{name}": make([0, 1]), "README.txt": "Hello"}
    path = write(tmp_path / "d.zip", zipped({**members, f"__MACOSX/d/._0{name}": "x"}, method))
    assert numbers_in(fl.Loader(fl.read(path), 3, workers=0), column) == [0, 1, 2, 3]
    assert numbers_in(fl.Loader(fl.read(path / f"d/1{name}"), 3, workers=0), column) == [2, 3]


def test_a_large_member_is_shuffled_by_worker_processes(tmp_path):
    lines = [f"{number} {'x' * 200}" for number in range(20_000)]
    data = fl.read(write(tmp_path / "a.zip", zipped({"a.txt": "\n".join(lines)})), window=4000)
    options = {"shuffle": True, "with_info": True, "workers": 2, "executor": "process"}
    with fl.Loader(data, 2000, **options) as loader:
        for batch, info in loader:
            assert batch["text"] == [lines[index] for index in info.ids]


def test_in_a_folder_only_an_archive_named_like_a_shard_is_opened(tmp_path):
    write(tmp_path / "a.txt", "a")
    write(tmp_path / "a.txt.zip", zipped({"a.txt": "a"}))
    write(tmp_path / "b.txt.zip", zipped({"b.txt": "b"}))
    write(tmp_path / "download.zip", zipped({"a.txt": "a"}))
    assert rows(fl.read(tmp_path)) == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize("name", ["a.npz", "a.zip", "a"])
def test_an_archive_of_arrays_stays_npz(tmp_path, name):
    path = write(tmp_path / name, saved(np.savez, x=[1], y=[2]))
    assert rows(fl.read(path)) == [{"x": 1, "y": 2}]


def test_archives_that_cannot_be_read_are_named(tmp_path, monkeypatch):
    def read(data, within=""):
        return fl.read(write(tmp_path / "a.zip", data) / within)

    whole = zipped({"a.txt": "one\ntwo\n"}, zipfile.ZIP_STORED)
    with pytest.raises(ValueError, match="a.zip/a.txt is damaged: its checksum"):
        read(whole.replace(b"two", b"owt"))
    with pytest.raises(ValueError, match="a.zip is truncated"):
        read(whole[:-30])
    with pytest.raises(FileNotFoundError, match=r"does not hold b.txt. It has \['a.txt'\]"):
        read(whole, "b.txt")
    with pytest.raises(ValueError, match="zip method 14"):
        read(zipped({"a.txt": "x"}, zipfile.ZIP_LZMA))
    with pytest.raises(ValueError, match="Delta or Iceberg"):
        read(zipped({"t/_delta_log/0.json": "{}", "t/a.parquet": ""}))
    monkeypatch.setattr("feedline.io.limits.FREE_EXPANSION_BYTES", 1000)
    with pytest.raises(ValueError, match="expands more than the limit"):
        read(zipped({"a.txt": "a" * 10**6}, zipfile.ZIP_BZIP2))


class TestImages:
    NAMES = ("cat/b.png", "dog/a.png", "dog/é.png")

    def members(self, folder):
        return {folder + name: flat_colour(level) for level, name in enumerate(self.NAMES)}

    @on_each_executor
    def test_classes_are_those_of_the_unpacked_folder(self, tmp_path, how):
        members = {**self.members("pets/"), "pets/cow/": "", "labels.csv": "a\n1"}
        data = fl.read(write(tmp_path / "a.zip", zipped(members)))
        assert data.classes == ["cat", "cow", "dog"]
        with fl.Loader(data, 3, **how) as loader:
            (batch,) = loader
        assert batch["label"].tolist() == [0, 2, 2]
        assert batch["image"] == list(self.members("").values())

    def test_a_split_is_chosen_by_its_path(self, tmp_path):
        members = {**self.members("train/"), **self.members("val/")}
        path = write(tmp_path / "a.zip", zipped(members, zipfile.ZIP_BZIP2))
        with pytest.raises(ValueError, match="look like splits"):
            fl.read(path)
        last = fl.read(path / "val", columns=["path", "label", "image"])[2]
        assert last == {"path": f"{path}/val/dog/é.png", "label": 1, "image": flat_colour(2)}

    def test_a_damaged_image_fails_alone(self, tmp_path):
        whole = zipped(self.members(""), zipfile.ZIP_STORED)
        data = fl.read(write(tmp_path / "a.zip", whole.replace(b"IHDR", b"RDHI", 1)))
        with pytest.raises(ValueError, match="a.zip/cat/b.png: it is damaged"):
            data[0]
        assert data[1]["image"] == flat_colour(1)

    def test_a_remote_archive(self, tmp_path):
        memory = pytest.importorskip("fsspec").filesystem("memory")
        memory.pipe(f"{tmp_path}/a.zip", zipped({**self.members("all/"), "t/a.txt": "x"}))
        try:
            assert fl.read(f"memory://{tmp_path}/a.zip/all")[2] == {
                "image": flat_colour(2),
                "label": 1,
            }
            assert rows(fl.read(f"memory://{tmp_path}/a.zip/t/a.txt")) == [{"text": "x"}]
        finally:
            memory.rm(f"{tmp_path}/a.zip")
