"""Whole columns, stratified splits, the files that a field names, and others' tables."""

import os
import threading

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from files import flat_colour, json_lines, parquet, tar, write
from support import Function, on_each_executor

import feedline as fl

LARGE = 1234567890123456789


def fail(*arguments):
    raise AssertionError("this field must not be read")


def test_a_column_follows_selections_and_joins():
    data = fl.arrays(x=np.arange(20).reshape(10, 2), y=np.arange(10, dtype=np.int8))
    data = fl.concat(data.select([7, 1, 1]), data.permute(3), data.cache().select(slice(4)))
    for name in "xy":
        column = data.column(name)
        assert column.tolist() == [row[name].tolist() for row in data]
        assert column.dtype == data[0][name].dtype
    assert data.map(lambda row: (row["x"], int(row["y"]) * 2)).column(1)[:3].tolist() == [14, 2, 2]
    assert fl.zip(Function(3, fail), [4, 5, 6]).column(1).tolist() == [4, 5, 6]


def test_text_and_uneven_values_come_as_objects():
    data = fl.arrays(text=["a", "bc"] * 200, uneven=[[1]] * 399 + [[2, 3]]).map(dict)
    assert data.column("text").tolist() == ["a", "bc"] * 200
    assert [row.tolist() for row in data.column("uneven")[-2:]] == [[1], [2, 3]]


def test_a_column_that_is_missing_or_changes_is_refused():
    data = fl.arrays(x=np.arange(3))
    with pytest.raises(ValueError, match=r"fields \['x'\]. None is 'y'"):
        data.column("y")
    with pytest.raises(ValueError, match="no field 'y'"):
        fl.arrays(np.arange(3)).column("y")
    with pytest.raises(ValueError, match="column cannot follow random_map"):
        data.random_map(fail).column("x")


def test_labels_are_read_without_the_images(tmp_path):
    paths = [write(tmp_path / name, flat_colour(9)) for name in ("a/0.png", "b/0.png", "b/1.png")]
    data = fl.vision.decode(fl.read(tmp_path), size=4, flip=True)
    for path in paths:
        path.unlink()
    assert fl.concat(data.select([2, 0]), data).column("label").tolist() == [1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", parquet({"y": [3, 4], "x": [1, None]})),
        ("a.csv", "y,x\n3,1\n4,\n"),
        ("a.jsonl", json_lines([{"y": 3, "x": 1}, {"y": 4}])),
        ("a.tar", tar([("0.cls", b"3"), ("0.txt", b"a"), ("1.cls", b"4")])),
    ],
    ids=["parquet", "csv", "jsonl", "tar"],
)
def test_a_column_is_not_held_up_by_nulls_in_another(tmp_path, name, content):
    data = fl.read(write(tmp_path / name, content))
    assert data.column("cls" if name == "a.tar" else "y").tolist() == [3, 4]
    assert name != "a.tar" or data.column("__key__").tolist() == ["0", "1"]
    with pytest.raises(ValueError, match="row 1|sample"):
        data[1]


@pytest.mark.parametrize("fractions", [[0.8, 0.2], [0.7, 0.2, 0.1], [1000, 0]])
def test_a_stratified_split_keeps_each_labels_share(fractions):
    labels = np.arange(5).repeat([700, 200, 70, 20, 10])
    data = fl.arrays(id=np.arange(1000), label=labels, name=[f"n{9 - n}" for n in labels])
    parts = [part.column("id").tolist() for part in data.random_split(fractions, 5, "label")]
    assert list(map(len, parts)) == list(map(len, data.random_split(fractions)))
    assert sorted(n for part in parts for n in part) == list(range(1000))
    for part in filter(None, parts):
        expected = np.bincount(labels) * len(part) / 1000
        assert np.abs(np.bincount(labels[part], minlength=5) - expected).max() <= 1
        assert part != sorted(part)
    for same in "name", labels, np.eye(5)[labels]:
        assert data.random_split(fractions, 5, same)[0].column("id").tolist() == parts[0]
    assert data.random_split(fractions, 6, "label")[0].column("id").tolist() != parts[0]
    with pytest.raises(ValueError, match="each of the 1000 rows.*shape \\(3,\\)"):
        data.random_split(fractions, stratify=[0, 1, 0])


def test_a_stratified_split_keeps_to_blocks(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"id": np.arange(200), "y": np.arange(200) % 4}))
    _, small = fl.read(path, window=14).random_split([0.8, 0.2], stratify="y")
    ids = small.column("id")
    assert (np.diff(ids) > 0).all() and np.bincount(ids % 4).tolist() == [10] * 4


@on_each_executor
def test_named_files_are_loaded_with_their_rows(tmp_path, how):
    contents = [bytes([n]) * n for n in range(9)]
    names = [write(tmp_path / f"é/{n}", content) for n, content in enumerate(contents)]
    names = [f"é/{path.name}" if n % 2 else str(path) for n, path in enumerate(names)]
    data = fl.arrays(path=names).read_files("path", tmp_path, into="data")
    with fl.Loader(data, 4, shuffle=True, with_info=True, **how) as loader:
        for batch, info in loader:
            assert batch == {
                "path": [names[n] for n in info.ids],
                "data": [contents[n] for n in info.ids],
            }
    assert fl.source([(names[3], 7)]).read_files(0, tmp_path)[0] == (contents[3], 7)
    assert fl.source(names).read_files(None, tmp_path)[3] == contents[3]


def test_urls_are_fetched_together(tmp_path, monkeypatch):
    system, root = fsspec.filesystem("memory"), f"memory://{os.urandom(4).hex()}"
    for n in range(4):
        system.pipe_file(f"{root}/{n}", b"%d" % n)
    together, fetch = threading.Barrier(4, timeout=30), type(system).cat_file

    def waiting(*arguments, **named):
        together.wait()
        return fetch(*arguments, **named)

    monkeypatch.setattr(type(system), "cat_file", waiting)
    names = ["2", f"file://{write(tmp_path / 'a', b'local')}", f"{root}/0", "3", "1"]
    batch = fl.Loader(fl.arrays(x=names).read_files("x", root), 5, workers=0).peek()
    assert batch == {"x": [b"2", b"local", b"0", b"3", b"1"]}


@pytest.mark.parametrize("missing", ["absent", "memory://nowhere/absent"])
def test_a_missing_file_fails_at_its_own_step_and_can_be_skipped(tmp_path, missing):
    write(tmp_path / "a", b"here")
    data = fl.arrays(x=["a", "a", "a", missing], y=np.arange(4)).read_files("x", tmp_path)
    assert data.column("y").tolist() == [0, 1, 2, 3]
    batches = iter(fl.Loader(data, 2, workers=0))
    assert next(batches)["x"] == [b"here"] * 2
    with pytest.raises(FileNotFoundError, match="(?s)absent.*read_files on sample 3"):
        next(batches)
    loader = fl.Loader(data, 2, workers=0, on_error=fl.Skip(1), valid="valid")
    assert [batch["valid"].tolist() for batch in loader] == [[True, True], [True, False]]


@pytest.mark.parametrize(
    "column",
    [
        pd.DataFrame({"x": [0.5, 1.5], "id": [1, LARGE]}),
        pd.Series([LARGE, None], dtype="Int64"),
        pd.array([LARGE, None], dtype="UInt64"),
        pa.array([LARGE, None]),
        pa.chunked_array([[None], [LARGE]], pa.int64()),
        pa.table({"x": [0.5, 1.5], "id": [1, LARGE]}),
    ],
    ids=lambda column: type(column).__name__,
)
def test_ids_are_never_rounded_through_floats(column):
    with pytest.raises(ValueError, match=f"{LARGE} would be rounded.*fl.table"):
        fl.arrays(column)
    with pytest.raises(ValueError, match=f"{LARGE} would be rounded"):
        fl.collate([column])


def test_tables_that_lose_nothing_are_still_arrays():
    assert fl.arrays(pd.DataFrame({"n": [3], "x": [1e300]}))[0].tolist() == [3, 1e300]
    assert fl.arrays(pd.Series([LARGE]))[0] == LARGE


@pytest.mark.parametrize("make", [pa.table, pa.record_batch, pd.DataFrame])
def test_a_table_given_as_a_dataset_is_pointed_to_fl_table(make):
    with pytest.raises(TypeError, match=r"fl\.table"):
        fl.Loader(make({"a": [1, 2, 3], "b": [4, 5, 6]}), 2)
