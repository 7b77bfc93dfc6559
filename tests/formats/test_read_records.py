"""Array files, tar shards and image folders."""

from pathlib import Path

import numpy as np
import pytest
from files import flat_colour, idx, rows, saved, tar, write
from support import on_each_executor

import feedline as fl
from feedline.common import storage


class TestArrays:
    def test_an_npy_file_is_mapped(self, tmp_path):
        array = np.arange(24, dtype=">f4").reshape(4, 3, 2)
        np.save(tmp_path / "a.npy", np.asfortranarray(array))
        data = fl.read(tmp_path / "a.npy")
        assert str(tmp_path / "a.npy") in Path("/proc/self/maps").read_text()
        batch = fl.Loader(data, 4).peek()["data"]
        assert batch.dtype == np.float32 and batch.flags.writeable and (batch == array).all()
        write(tmp_path / "f.npy.gz", (tmp_path / "a.npy").read_bytes())
        assert rows(fl.read(tmp_path / "f.npy.gz", window=1)) == rows(data)

    def test_named_fields_and_text(self, tmp_path):
        records = np.array([(1, [2, 3], "ab")], [("a", "i2"), ("b", "f4", 2), ("c", "U3")])
        np.save(tmp_path / "a.npy", records)
        assert rows(fl.read(tmp_path)) == [{"a": 1, "b": [2, 3], "c": "ab"}]
        assert rows(fl.read(tmp_path, columns=["b"])) == [{"b": [2, 3]}]

    def test_nothing_is_unpickled(self, tmp_path):
        objects = np.array([{}, {}])
        with pytest.raises(ValueError, match="pickled"):
            fl.read(write(tmp_path / "a.npy", saved(np.save, objects)))
        path = write(tmp_path / "a.npz", saved(np.savez, x=[1, 2], extra=objects))
        with pytest.raises(ValueError, match="'extra' in .*pickled"):
            fl.read(path)
        assert rows(fl.read(path, columns=["x"])) == [{"x": 1}, {"x": 2}]

    def test_arrays_that_differ_are_named(self, tmp_path):
        path = write(tmp_path / "a.npz", saved(np.savez, x=[1, 2], y=[3, 4], test=[5]))
        with pytest.raises(ValueError, match=r"columns=\['x', 'y'\]"):
            fl.read(path)
        np.save(tmp_path / "x.npy", np.zeros((2, 3)))
        np.save(tmp_path / "y.npy", np.zeros(2))
        with pytest.raises(ValueError, match="x.npy and .*y.npy have different schemas.*fl.zip"):
            fl.read(tmp_path / "*.npy")

    def test_idx_images_pair_with_their_labels(self, tmp_path):
        images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
        for name in ("train", "t10k"):
            write(tmp_path / f"{name}-images-idx3-ubyte.gz", idx(images))
            write(tmp_path / f"{name}-labels-idx1-ubyte", idx(images[:, 0, 0]))
        write(tmp_path / "train-images-idx3-ubyte", idx(images))
        batch = fl.Loader(fl.read(tmp_path / "train-*"), 9).peek()
        assert (batch["image"] == images).all() and batch["label"].tolist() == [0, 6, 12, 18]
        with pytest.warns(UserWarning, match="t10k.* and train.* are joined"):
            assert len(fl.read(tmp_path)) == 8

    def test_compressed_arrays_are_checked_and_text_may_differ_in_width(self, tmp_path):
        data = bytearray(saved(np.savez_compressed, x=np.random.default_rng(0).random(1000)))
        data[3000] ^= 1
        with pytest.raises(ValueError, match="damaged"):
            fl.read(write(tmp_path / "a.npz", bytes(data)))
        np.save(tmp_path / "0.npy", ["a"])
        np.save(tmp_path / "1.npy", ["bbbb"])
        assert fl.Loader(fl.read(tmp_path / "*.npy"), 2).peek() == {"data": ["a", "bbbb"]}

    def test_a_header_that_claims_too_much(self, tmp_path):
        path = write(tmp_path / "a-idx3-ubyte.gz", b"\0\0\x08\3" + b"\x7f\xff\xff\xff" * 3)
        with pytest.raises(ValueError, match="too short for its shape"):
            fl.read(path)


class TestTar:
    def test_members_make_samples_wherever_they_lie(self, tmp_path):
        members = [
            ("./d/a.JPG", b"A"),
            ("./d/b.jpg", b"B"),
            ("./d/._a.jpg", b"litter"),
            ("./d/b.cls", b"2\n"),
            ("../d/a.jpg", b"C"),
            ("../d/a.cls", b"3"),
            ("./d/a.cls", b"1"),
        ]
        for name in ("a.tar", "a.tar.gz"):
            assert rows(fl.read(write(tmp_path / "in" / name, tar(members)))) == [
                {"__key__": "d/a", "jpg": b"A", "cls": 1},
                {"__key__": "d/b", "jpg": b"B", "cls": 2},
                {"__key__": "../d/a", "jpg": b"C", "cls": 3},
            ]
        assert [path.name for path in tmp_path.iterdir()] == ["in"]

    def test_a_missing_member(self, tmp_path):
        members = [("a.jpg", b"A"), ("a.txt", "é".encode()), ("a.cls", b"1"), ("b.png", b"B")]
        path = write(tmp_path / "a.tar", tar(members))
        assert fl.read(path)[0]["txt"] == "é"
        with pytest.raises(ValueError, match=r"a.tar, row 1 \(b\): column 'txt' has no member"):
            fl.read(path)[1]
        filled = fl.read(path, fill={"txt": "?", "cls": -1})
        assert filled[1] == {"__key__": "b", "image": b"B", "txt": "?", "cls": -1}

    @pytest.mark.parametrize(
        ("damage", "message"),
        [
            (lambda data: data[:1024], "truncated or damaged"),
            (lambda data: data[:1024] + b"x" * 512 + data[1536:], "truncated or damaged"),
            (lambda data: data + data, "several archives"),
            (lambda data: data[:1024] + data, "a.txt twice"),
        ],
    )
    def test_no_sample_goes_missing(self, tmp_path, damage, message):
        with pytest.raises(ValueError, match=message):
            fl.read(write(tmp_path / "a.tar", damage(tar([("a.txt", b"a"), ("b.txt", b"b")]))))

    def test_keys_follow_the_rules_of_webdataset(self, tmp_path):
        names = ["__meta__/a.json", "README.md", "a.txt", "caf\udce9.txt", "a.txt"]
        path = write(tmp_path / "a.tar", tar((name, b"%d" % n) for n, name in enumerate(names)))
        assert [tuple(row.values()) for row in fl.read(path)] == [
            ("a", "2"),
            ("caf\\xe9", "3"),
            ("a", "4"),
        ]

    def test_an_older_index_that_lists_a_readme_is_made_again(self, tmp_path, cache_folder):
        path = write(tmp_path / "a.tar", tar([("abcdef.txt", b"1"), ("b.txt", b"2")]))
        fl.read(path)
        (stored,) = (cache_folder / "index-1").glob("[!.]*")
        facts, arrays = storage.parse(np.fromfile(stored, np.uint8), verify=True)
        del facts["rules"]
        for key, expected in (b"oldkey", "oldkey"), (b"README", "abcdef"):
            with open(stored, "wb") as file:
                storage.write(file, facts, {**arrays, "keys": np.frombuffer(key + b"b", np.uint8)})
            assert fl.read(path)[0]["__key__"] == expected

    def test_a_dot_within_a_key_is_named_as_the_cause(self, tmp_path):
        path = write(tmp_path / "a.tar", tar([("take 2.0.mp3", b"A"), ("b.mp3", b"B")]))
        with pytest.raises(ValueError, match="has no member: a key ends at the first dot"):
            fl.read(path)[0]
        with pytest.warns(UserWarning, match="'0.mp3' and 'mp3' are different columns"):
            fl.read(path, fill="")

    def test_a_column_that_a_whole_shard_lacks_is_left_out(self, tmp_path):
        write(tmp_path / "0.tar", tar([("a.cls", b"1"), ("a.json", b"{}")]))
        write(tmp_path / "1.tar", tar([("b.cls", b"2")]))
        with pytest.warns(UserWarning, match="1.tar has no .json members"):
            assert [dict(row) for row in fl.read(tmp_path)] == [
                {"__key__": "a", "cls": 1},
                {"__key__": "b", "cls": 2},
            ]
        assert [row["json"] for row in fl.read(tmp_path, fill="")] == ["{}", ""]

    def test_too_many_suffixes_are_refused_early(self, tmp_path):
        path = write(tmp_path / "a.tar", tar((f"{n}.{n}.txt", b"") for n in range(2100)))
        with pytest.raises(ValueError, match="too many suffixes: 2,049"):
            fl.read(path)


class TestImageFolder:
    @pytest.fixture
    def folder(self, tmp_path):
        names = ["dog/b.PNG", "dog/more/a.jpg", "cat/_DSC1.jpeg", "cat/no suffix", "Zebra/é.png"]
        for level, name in enumerate(names):
            write(tmp_path / "pets" / name, flat_colour(level))
        for name in ("labels.csv", "cat/Thumbs.db", "cat/._a.png", ".ipynb_checkpoints/a.png"):
            write(tmp_path / "pets" / name, "litter")
        (tmp_path / "pets/empty").mkdir()
        return tmp_path / "pets"

    @on_each_executor
    def test_bytes_labels_and_classes(self, folder, how):
        data = fl.read(folder)
        assert data.classes == ["Zebra", "cat", "dog", "empty"]
        with fl.Loader(data, 9, **how) as loader:
            (batch,) = loader
        assert list(batch) == ["image", "label"] and batch["label"].tolist() == [0, 1, 1, 2, 2]
        assert batch["image"] == [flat_colour(level) for level in (4, 2, 3, 0, 1)]

    def test_classes_follow_the_dataset(self, folder):
        data = fl.read(folder)
        assert (
            fl.vision.decode(data, size=4).cache().random_split([3, 2])[1].classes == data.classes
        )
        assert fl.read(folder / "*/*.png").classes == ["Zebra"]
        assert fl.read(folder / "d*", classes=data.classes)[-1]["label"] == 2
        assert not hasattr(fl.concat(data, fl.read(folder / "*/*.png")), "classes")

    def test_without_subfolders_there_are_no_labels(self, folder):
        assert list(fl.read(folder / "cat")[0]) == ["image"]
        assert fl.read(folder / "Zebra", columns=["path"])[0] == {"path": f"{folder}/Zebra/é.png"}

    def test_layouts_that_would_give_wrong_labels(self, folder, tmp_path):
        write(folder / "loose.png", flat_colour(0))
        with pytest.raises(ValueError, match="loose.png lies beside the class folders"):
            fl.read(folder)
        for split in ("train", "val"):
            write(tmp_path / "all" / split / "cat/a.png", flat_colour(0))
        with pytest.raises(ValueError, match="look like splits"):
            fl.read(tmp_path / "all")
        for name in ("cat", "dog"):
            write(tmp_path / "zip/Pets" / name / "a.png", flat_colour(0))
        with pytest.raises(ValueError, match="wrappers"):
            fl.read(tmp_path / "zip")

    @pytest.mark.parametrize(
        ("folders", "path", "message"),
        [
            (["images"], "", "label 0, from the folder 'images'"),
            (["flat"], "flat/*.png", "label 0, from the folder 'flat'"),
            (["n1/images", "n2/images"], "*/images/*", "label 0, from the folder 'images'"),
            (["train_images", "test_images"], "", "do not look like classes"),
            (["images", "masks"], "", "do not look like classes"),
        ],
    )
    def test_folders_that_are_no_classes_give_a_warning(self, tmp_path, folders, path, message):
        files = [write(tmp_path / f / f"{n}.png", flat_colour(n)) for f in folders for n in (0, 1)]
        for given in tmp_path / path, files:
            with pytest.warns(UserWarning, match=message):
                classes = fl.read(given).classes
            assert fl.read(given, classes=classes).classes == classes
            assert list(fl.read(given, columns=["image"])[0]) == ["image"]

    def test_images_of_an_unknown_kind_give_a_warning(self, folder):
        write(folder / "cat/phone.HEIC", "x")
        with pytest.warns(UserWarning, match="such as phone.HEIC, are left out"):
            assert len(fl.read(folder)) == 5

    def test_a_file_that_is_empty_or_gone_is_named(self, folder):
        data = fl.read(folder)
        (folder / "dog/b.PNG").write_bytes(b"")
        (folder / "cat/no suffix").unlink()
        with pytest.raises(ValueError, match="dog/b.PNG: the file is empty"):
            data[3]
        with pytest.raises(ValueError, match="cat/no suffix: No such file"):
            data[2]
