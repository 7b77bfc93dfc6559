"""`fl.table`: frames and tables that are already loaded."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from files import parquet, rows, write
from support import assert_same, on_each_executor, through_json

import feedline as fl

COLUMNS = {
    "id": [2**60 + n for n in range(6)],
    "x": [n / 2 for n in range(6)],
    "s": list("abcdéf"),
    "t": [[n] * n for n in range(6)],
    "m": [{"k": n} for n in range(6)],
}


@pytest.fixture
def datasets(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip("datasets.arrow_dataset")  # "datasets" alone would find tests/datasets.
    return pytest.importorskip("datasets")


def in_pieces(columns):
    return pa.Table.from_batches(pa.table(columns).to_batches(2))


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, in_pieces, pa.record_batch])
def test_samples_are_those_of_read(tmp_path, make):
    stored = fl.read(write(tmp_path / "a.parquet", parquet(COLUMNS)))
    assert_same(list(fl.table(make(COLUMNS))), list(stored))
    assert rows(fl.table(make(COLUMNS), ["s", "id"]))[1] == {"s": "b", "id": 2**60 + 1}


def test_a_pandas_frame_with_gaps_and_labels():
    frame = pd.DataFrame(
        {"id": pd.array([2**60 + 1, None], "Int64"), 0: pd.Categorical(["a", "b"]), "o": [1, "a"]},
        pd.Index([7, 9], name="row"),
    )
    with pytest.raises(ValueError, match="column 'o' fits no single type"):
        fl.table(frame)
    with pytest.raises(ValueError, match="row 1 of the table: column 'id' is null"):
        fl.table(frame, ["id"])[1]
    assert rows(fl.table(frame.drop(columns="o"), fill=-1)) == [
        {"id": 2**60 + 1, "0": "a", "row": 7},
        {"id": -1, "0": "b", "row": 9},
    ]


def test_numbers_are_not_copied():
    values = np.arange(5)
    data = fl.table(pa.table({"x": values}))
    assert data[3] == {"x": 3}
    values[3] = 30
    assert data[3] == {"x": 30}


def test_a_hugging_face_dataset_keeps_its_order_and_stays_mapped(tmp_path, datasets):
    datasets.Dataset.from_dict({**COLUMNS, "big": ["x" * 10**5] * 6}).save_to_disk(tmp_path)
    theirs = datasets.load_from_disk(str(tmp_path)).select([4, 0, 5])
    sent = pickle.dumps(fl.table(theirs))
    assert len(sent) < 10**5 and rows(pickle.loads(sent)) == theirs.to_list()
    assert rows(fl.table(theirs.with_format("numpy", ["s"]))) == [{"s": s} for s in "éaf"]
    with pytest.raises(ValueError, match="has a transform"):
        fl.table(theirs.with_transform(dict))
    with pytest.raises(TypeError, match="one split.* train"):
        fl.table(datasets.DatasetDict(train=theirs))


@on_each_executor
def test_a_table_is_shuffled_and_resumed_by_any_executor(how):
    def loader(**how):
        return fl.Loader(fl.table(in_pieces(COLUMNS), ["id", "s"]), 2, shuffle=True, seed=1, **how)

    first = loader(workers=0)
    batches = iter(first)
    next(batches)
    with loader(**how) as second:
        second.load_state_dict(through_json(first.state_dict()))
        assert_same(list(second), list(batches))


def test_other_objects_are_refused():
    for obj in {"x": [1]}, pl.LazyFrame({"x": [1]}), pd.Series([1]):
        with pytest.raises(TypeError, match="fl.table takes a pandas or Polars frame"):
            fl.table(obj)
    with pytest.raises(ValueError, match="two columns named 'a'"):
        fl.table(pd.DataFrame([[1, 2]], columns=["a", "a"]))
