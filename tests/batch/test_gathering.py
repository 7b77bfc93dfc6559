"""A table's columns are gathered together, however its rows were picked on the way."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline import _native
from feedline.batch import columns
from feedline.batch.structure import Layout
from feedline.common.tensors import heap
from feedline.formats.core.table import pick

NAMES = [f"c{number}" for number in range(9)]
DTYPES = ["f4", "i8", "u1", "f8", "i2", "f2", "u4", "i1", "u8"]


def numbers(ids):
    return {name: ((ids + n) % 100).astype(t) for n, (name, t) in enumerate(zip(NAMES, DTYPES))}


def assert_rows(batch, ids):
    for name, expected in numbers(np.asarray(ids)).items():
        assert batch[name].dtype == expected.dtype and np.array_equal(batch[name], expected)


@pytest.fixture
def gathers(monkeypatch):
    """The number of columns in each native call."""
    calls, original = [], _native.gather_rows
    monkeypatch.setattr(_native, "gather_rows", lambda *a: calls.append(len(a[0])) or original(*a))
    return calls


def in_parquet(folder, ids):
    pq.write_table(pa.table(numbers(ids)), folder / "a.parquet", row_group_size=70)
    return fl.read(folder, window=300)


@pytest.mark.parametrize(
    "make",
    [
        lambda _, ids: fl.arrays(**numbers(ids)),
        lambda _, ids: fl.table(pa.table(numbers(np.arange(-3, len(ids)))).slice(3)),
        in_parquet,
        lambda path, ids: fl.concat(in_parquet(path, ids[:400]), fl.arrays(**numbers(ids[400:]))),
    ],
)
def test_a_task_takes_one_call_for_all_its_columns(tmp_path, gathers, make):
    data = make(tmp_path, np.arange(1000))
    batches = list(fl.Loader(data, 64, shuffle=True, workers=0, with_info=True))
    assert set(gathers) == {len(NAMES)} and len(gathers) < len(batches) == 16
    for batch, info in batches:
        assert_rows(batch, info.ids)


def test_picking_cutting_and_copying_keep_the_columns_together(gathers):
    ids, evens, odds = np.arange(20), np.arange(0, 20, 2), np.arange(1, 20, 2)
    whole = pick([numbers(ids[:10]), numbers(ids[10:])], ids // 10, ids % 10)
    sent = pickle.loads(pickle.dumps(columns.copied(columns.picked(whole, odds))))
    mixed = columns.interleave([columns.picked(whole, slice(0, 20, 2)), sent], [evens, odds], 20)
    for part, expected in zip(columns.cut(mixed, [0, 5, 20]), (ids[:5], ids[5:]), strict=True):
        assert_rows(fl.Collate()._one_batch(part, len(expected), heap), expected)
    assert gathers == [len(NAMES)] * 3


def test_columns_with_rows_of_their_own_are_kept_apart():
    values, ids = (np.arange(10, 16),), np.arange(3)
    fields = [columns.Slices(values, rows) for rows in (ids, ids + 3, ids)]
    record = columns.Record(Layout(tuple, (0, 1, 2)), fields, 3)
    both = columns.interleave([record, columns.picked(record, slice(1))], [ids + 1, ids[:1]], 4)
    batch = fl.Collate()._one_batch(columns.copied(both), 4, heap)
    assert [each.tolist() for each in batch] == [
        [10, 10, 11, 12],
        [13, 13, 14, 15],
        [10, 10, 11, 12],
    ]


def test_keeping_one_field_of_a_batch_does_not_keep_the_others():
    data = fl.arrays(image=np.zeros((64, 10**5), "u1"), label=np.arange(64))
    assert next(iter(fl.Loader(data, 32, workers=0)))["label"].base.nbytes < 10**5


@pytest.mark.parametrize("how", [{"workers": 0}, {"workers": 2}, {"executor": "process"}], ids=str)
def test_large_batches_hold_the_rows_of_small_ones(tmp_path, how):
    pq.write_table(pa.table({"id": np.arange(40_000)}), tmp_path / "a.parquet", row_group_size=900)
    for data in fl.read(tmp_path, window=9000), fl.arrays(id=np.arange(40_000)):
        options = {"shuffle": True, "shard": (1, 2), "with_info": True}
        small = [info.ids for _, info in fl.Loader(data, 10, workers=0, **options)]
        with fl.Loader(data, 4500, **options, **how) as loader:
            large = [(batch["id"], info.ids) for batch, info in loader]
        for found in zip(*large):
            assert np.array_equal(np.concatenate(found), np.concatenate(small))
