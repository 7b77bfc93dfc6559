"""Folders in which only some files hold the rows: saved datasets, and tables with a log."""

import uuid

import fsspec
import pyarrow as pa
import pytest
from files import parquet, rows, write

import feedline as fl


@pytest.fixture
def datasets(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytest.importorskip("datasets.arrow_dataset")  # "datasets" alone would find tests/datasets.
    return pytest.importorskip("datasets")


def test_only_the_saved_files_of_a_dataset_are_read(tmp_path, datasets):
    saved = datasets.Dataset.from_dict({"text": list("abcd")})
    saved.save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(str(tmp_path)).map(lambda row: {"text": row["text"].upper()})
    for path in tmp_path, tmp_path / "*.arrow", tmp_path.rglob("*.arrow"):
        assert rows(fl.read(path)) == saved.to_list()
    assert fl.read(tmp_path / "cache-*.arrow")[0] == {"text": "A"}
    next(tmp_path.glob("data-00001*")).unlink()
    with pytest.raises(FileNotFoundError, match="data-00001.* is listed in state.json"):
        fl.read(tmp_path)


def test_the_splits_of_a_saved_dataset_are_named(tmp_path, datasets):
    splits = {name: datasets.Dataset.from_dict({"s": [name]}) for name in ("easy", "hard")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.warns(UserWarning, match="the splits easy, hard in"):
        assert len(fl.read(tmp_path)) == 2
    assert rows(fl.read(tmp_path / "hard")) == [{"s": "hard"}]


def test_a_delta_table_never_gives_deleted_rows(tmp_path):
    import deltalake

    root = tmp_path / "v=1"
    table = pa.table({"x": [1, 2, 3], "kind": ["a b", "a b", "c"]})
    deltalake.write_deltalake(root, table, partition_by=["kind"])
    (old,) = root.glob("kind=a*/*")
    deltalake.DeltaTable(root).create_checkpoint()
    deltalake.DeltaTable(root).delete("x = 2")
    store, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    store.put(str(root), f"{url}/v=1", recursive=True)
    for path in root, tmp_path, root / "**/*.parquet", root.rglob("*.parquet"), url:
        assert rows(fl.read(path, columns=["x", "kind"])) == [
            {"x": 1, "kind": "a b"},
            {"x": 3, "kind": "c"},
        ]
    assert rows(fl.read(old.parent)) == [{"x": 1}]
    with pytest.raises(ValueError, match="no file of .* is in the current version"):
        fl.read(old)
    next(root.glob("kind=c/*")).unlink()
    with pytest.raises(FileNotFoundError, match="is in the Delta log, but is missing"):
        fl.read(root)


@pytest.mark.parametrize(
    ("setting", "feature"),
    [
        ({"delta.enableDeletionVectors": "true"}, "deletion vectors"),
        ({"delta.columnMapping.mode": "name"}, "column mapping"),
    ],
)
def test_delta_features_that_hide_rows_or_names_are_refused(tmp_path, setting, feature):
    import deltalake

    deltalake.write_deltalake(tmp_path, pa.table({"x": [1]}), configuration=setting)
    with pytest.raises(ValueError, match=f"uses {feature}"):
        fl.read(tmp_path)


@pytest.mark.parametrize("marker", ["metadata/v1.metadata.json", ".hoodie/hoodie.properties"])
def test_other_tables_with_a_log_are_refused(tmp_path, marker):
    write(tmp_path / marker, "{}")
    path = write(tmp_path / "data/day=1/a.parquet", parquet({"x": [1]}))
    for each in tmp_path, tmp_path / "data", tmp_path / "**/*.parquet", path:
        with pytest.raises(ValueError, match="(Iceberg|Hudi) table, whose files may hold deleted"):
            fl.read(each, format="parquet")
