"""`ds.stream()`: a dataset's rows as a stream."""

import os

import numpy as np
import pytest
from support import Function, flat, lists, numbers, on_each_executor, through_json

import feedline as fl


def test_datasets_and_streams_are_types_of_their_own():
    data = numbers(5)
    assert isinstance(data, fl.Dataset) and not isinstance(data, fl.Stream)
    for stream in data.stream(), fl.concat(data, fl.stream(list)):
        assert isinstance(stream, fl.Stream) and not isinstance(stream, fl.Dataset)
    assert isinstance(data.stream().cache(), fl.Dataset)


def test_filter_and_pack_read_nothing_ahead_of_the_first_batch():
    data = fl.source(Function(10**12, lambda n: [n] * 3)).stream()
    packed = data.filter(lambda row: row[0] % 2).pack(4)
    with fl.Loader(packed, 2) as loader:
        assert loader.peek()["tokens"].tolist() == [[1, 1, 1, 3], [3, 3, 5, 5]]


@on_each_executor
def test_a_shuffle_mixes_all_rows_and_not_only_a_window(how):
    with fl.Loader(numbers(20_000).stream(), 100, shuffle=True, **how) as loader:
        first, second = flat(loader), flat(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(20_000))
    assert max(first[:100]) > 15_000


def test_the_rows_are_read_in_the_workers():
    data = fl.source(Function(8, lambda n: os.getpid())).stream()
    with fl.Loader(data, 2, executor="process", workers=1) as loader:
        assert os.getpid() not in flat(loader)


def test_it_resumes_without_reading_the_earlier_rows():
    read = []

    def loader():
        data = fl.source(Function(5000, lambda n: read.append(n) or n))
        return fl.Loader(data.stream(), 10, workers=0)

    first, second = loader(), loader()
    lists(first.steps(300))
    read.clear()
    second.load_state_dict(through_json(first.state_dict()))
    assert flat(second) == read == list(range(3000, 5000))


def test_random_maps_ahead_of_it_move_on_with_the_epoch():
    loader = fl.Loader(numbers(6).random_map(lambda _, rng: rng.random()).stream(), 3)
    assert len(set(flat(loader) + flat(loader))) == 12


def test_an_error_names_the_file_and_the_row(tmp_path):
    np.save(tmp_path / "values.npy", np.arange(9))
    data = fl.read(tmp_path / "values.npy").stream().map(lambda row: 1 // (int(*row.values()) - 5))
    with pytest.raises(ZeroDivisionError, match="values.npy"):
        list(fl.Loader(data, 2))
