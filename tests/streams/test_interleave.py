"""`interleave=`: several parts open at once."""

import random

import pytest
from pipelines import Counter
from support import flat, lists, on_each_executor, through_json

import feedline as fl

PARTS = [[0, 1, 2], [10], [], [30, 31, 32, 33], [40, 41]]


def test_records_are_taken_in_turn_and_the_next_part_replaces_one_that_ends():
    assert list(fl.stream(iter, PARTS, interleave=2)) == [0, 10, 1, 30, 2, 31, 40, 32, 41, 33]
    assert list(fl.stream(iter, PARTS, interleave=99)) == [0, 10, 30, 40, 1, 31, 41, 2, 32, 33]


def test_no_more_parts_are_open_than_asked():
    now, most = set(), []

    def read(part):
        now.add(part)
        most.append(len(now))
        yield from range(part + 2)
        now.remove(part)

    assert len(list(fl.stream(read, 9, interleave=3))) == 54
    assert max(most) == 3


@on_each_executor
def test_each_shuffled_epoch_has_every_record_once_in_a_new_order(how):
    data = fl.stream(lambda n: range(100 * n, 100 * n + 20), 6, window=4, interleave=3)
    with fl.Loader(data.map(int), 7, shuffle=True, **how) as loader:
        first, second = flat(loader), flat(loader)
    assert first != second and sorted(first) == sorted(second) == sorted(data)
    assert len({n // 100 for n in first[:12]}) == 3


@pytest.mark.parametrize(
    "read", [iter, Counter, lambda part: (n + random.random() for n in part)], ids=range(3)
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_it_resumes_at_every_step(read, shuffle):
    def loader():
        return fl.Loader(fl.stream(read, PARTS, window=3, interleave=3), 2, shuffle=shuffle)

    whole = lists(loader().steps(12))
    for stop in range(12):
        first, second = loader(), loader()
        early = lists(first.steps(stop))
        second.load_state_dict(through_json(first.state_dict()))
        assert early + lists(second.steps(12 - stop)) == whole


def test_ranks_with_an_epoch_size_interleave_their_own_parts():
    data = fl.stream(lambda n: range(10 * n, 10 * n + 3), 4, epoch_size=12, interleave=2)
    assert flat(fl.Loader(data, 2, shard=(0, 2))) == [0, 20, 1, 21, 2, 22]
    assert flat(fl.Loader(data, 2, shard=(1, 2))) == [10, 30, 11, 31, 12, 32]


def test_pack_takes_the_documents_as_they_are_interleaved():
    data = fl.stream(lambda n: [[n, n]] * 2, [1, 2], interleave=2).pack(4)
    assert [row["tokens"].tolist() for row in data] == [[1, 1, 2, 2]] * 2


def test_a_state_of_another_width_is_refused():
    saved = fl.Loader(fl.stream(iter, PARTS, interleave=2), 2).state_dict()
    with pytest.raises(ValueError, match="interleave"):
        fl.Loader(fl.stream(iter, PARTS, interleave=3), 2).load_state_dict(saved)


def test_bad_widths_are_refused():
    with pytest.raises(ValueError, match="interleave.*0"):
        fl.stream(iter, PARTS, interleave=0)
    with pytest.raises(ValueError, match="Pass parts="):
        fl.stream(list, interleave=2)
