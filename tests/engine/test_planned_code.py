"""A change between epochs reaches filters, the maps ahead of joins, and a Budget's lengths."""

import itertools

import numpy as np
import pytest
from support import flat

import feedline as fl

HOW = [{"workers": 0}, {}, {"workers": 1, "executor": "thread"}]
JOINS = {
    "mix": lambda stream: fl.mix({"a": stream, "b": stream}),
    "concat": lambda stream: fl.concat(stream, stream),
    "pack": lambda stream: stream.map(lambda n: [n, n]).pack(2).map(lambda row: row["tokens"][0]),
}


class Setting:
    def __init__(self, value):
        self.value = value

    def give(self, _):
        return self.value

    def matches(self, n):
        return n % 4 == self.value

    def row(self, _):
        return {"tokens": np.ones(self.value, int)}


@pytest.mark.parametrize("how", HOW)
def test_a_changed_filter_holds_for_records_that_were_read_ahead(how):
    setting = Setting(1)
    stream = fl.stream(itertools.count, epoch_size=40).filter(setting.matches)
    with fl.Loader(stream, 4, **how) as loader:
        assert flat(loader) == list(range(1, 160, 4))
        setting.value = 2
        assert flat(loader) == list(range(158, 316, 4))


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("join", JOINS)
def test_a_map_ahead_of_a_join_may_change_after_a_look(join, how):
    setting = Setting(1)
    stream = JOINS[join](fl.stream(lambda: range(99)).map(setting.give))
    with fl.Loader(stream, 4, **how) as loader:
        next(iter(loader))
        setting.value = 2
        assert set(flat(loader)) == {2}


@pytest.mark.parametrize("how", HOW)
def test_a_map_ahead_of_a_join_of_files_may_change_within_their_pass(how, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"x": 1}\n' * 999)
    setting = Setting(1)
    stream = fl.mix({"a": fl.read(path, stream=True).map(setting.give)}, epoch_size=40)
    with fl.Loader(stream, 4, **how) as loader:
        for setting.value in 1, 2, 3:
            assert flat(loader) == [setting.value] * 40


def test_a_change_loses_no_record_of_an_iterator_that_can_be_read_once():
    setting = Setting(1)
    stream = fl.concat((n for n in range(99)), fl.stream(lambda: [0]).map(setting.give))
    loader = fl.Loader(stream, 4, workers=0, prefetch=0)
    next(iter(loader))
    setting.value = 2
    assert flat(loader) == [*range(99), 2]


@pytest.mark.parametrize("how", HOW)
def test_a_budget_measures_changed_rows_again(how):
    setting = Setting(2)
    rows = fl.arrays(np.arange(40)).map(setting.row)
    with fl.Loader(rows, fl.Budget(16, "tokens"), **how) as loader:
        for setting.value in 2, 8:
            assert {batch["tokens"].shape for batch in loader} == {
                (16 // setting.value, setting.value)
            }


def test_a_map_that_counts_its_calls_is_not_measured_again():
    calls = []
    rows = fl.arrays(np.arange(40)).map(lambda n: calls.append(n) or {"tokens": [n]})
    loader = fl.Loader(rows, fl.Budget(8, "tokens"), workers=0)
    list(loader)
    calls.clear()
    list(loader), list(loader)
    assert len(calls) == 80
