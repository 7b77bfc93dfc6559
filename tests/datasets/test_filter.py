"""A dataset's `filter(batched=True)`."""

import pickle

import numpy as np
import pytest
from files import json_lines, write

import feedline as fl

RECORDS = [{"n": n, "text": "x" * (n % 4)} for n in range(700)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["arrays", "file", "mapped"])
def test_a_mask_keeps_the_rows_that_a_predicate_of_samples_keeps(tmp_path, kind, workers):
    data = fl.read(write(tmp_path / "a.jsonl", json_lines(RECORDS)))
    data = {"arrays": data.cache(), "file": data, "mapped": data.map(dict)}[kind]
    kept = data.filter(
        lambda rows: (rows["n"] % 3 == 0) & [bool(text) for text in rows["text"]],
        batched=True,
        workers=workers,
    )
    assert list(kept) == [row for row in RECORDS if row["n"] % 3 == 0 and row["text"]]


def test_a_result_that_is_no_mask_is_refused():
    with pytest.raises(TypeError, match="True or False for each row"):
        fl.arrays(np.arange(5)).filter(lambda rows: rows % 2, batched=True)


def test_a_filtered_dataset_is_pickled_without_its_predicate():
    data = fl.arrays(np.arange(5)).filter(lambda rows: rows > 2, batched=True)
    assert list(pickle.loads(pickle.dumps(data))) == [3, 4]
    assert len(data.select([]).filter(lambda rows: rows > 2, batched=True)) == 0
