"""The kernels that move a stream's references and copy its records."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feedline import _native

REFUSALS = (ValueError, IndexError, TypeError)


def ids(*values):
    return np.array(values, np.int64)


@given(st.integers(0, 99), st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 40))))
def test_each_run_is_permuted_as_it_would_be_alone(first, runs):
    cuts = np.cumsum([first, *(size for _, size in runs)])
    values = -np.arange(first, cuts[-1])
    places, permuted = _native.permute_runs([key for key, _ in runs], cuts, values)
    expected = [
        start + place
        for (key, size), start in zip(runs, cuts)
        for place in (_native.permute(key, size, np.arange(size)) if size else ())
    ]
    assert places.tolist() == (-permuted).tolist() == expected


@pytest.mark.parametrize("cuts", [(), (0,), (0, 2), (0, 1, 3), (3, 0), (-1, 2), (0, 2**62)])
def test_cuts_must_span_the_values(cuts):
    with pytest.raises(REFUSALS):
        _native.permute_runs([1], ids(*cuts), ids(1, 2, 3))


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 2**14)), st.integers(1, 62))
def test_split_bits_can_be_undone(values, bits):
    highs, which, low = _native.split_bits(ids(*values), bits)
    assert highs == list(dict.fromkeys(value >> bits for value in values))
    assert [(highs[n] << bits) + rest for n, rest in zip(which, low.tolist())] == values


@pytest.mark.parametrize("bits", [-1, 0, 63])
def test_split_bits_refuses_a_width_that_leaves_no_part(bits):
    with pytest.raises(REFUSALS):
        _native.split_bits(ids(1), bits)


def test_pick_items_takes_the_very_objects():
    lists = [[object(), object()], [object()]]
    picked = _native.pick_items(lists, ids(1, 0, 0), ids(0, 1, 1))
    assert picked == [lists[1][0], lists[0][1], lists[0][1]]


@pytest.mark.parametrize(
    ("which", "rows"), [((1,), (0,)), ((-1,), (0,)), ((0,), (1,)), ((0,), (-1,)), ((0,), ())]
)
def test_pick_items_refuses_what_lies_outside(which, rows):
    with pytest.raises(REFUSALS):
        _native.pick_items([["a"]], ids(*which), ids(*rows))


def test_copy_nested_shares_no_container_or_array_and_hands_on_other_objects():
    values = np.arange(6).reshape(2, 3)
    record = {"a": [values, (values.T, 1.5)], "b": {1}, "c": None}
    copy = _native.copy_nested(sorted, record)
    values[:], record["a"][0] = 0, None
    assert copy["a"][0].tolist() == copy["a"][1][0].T.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (copy["a"][1][1], copy["b"], copy["c"]) == (1.5, [1], None)


def test_a_record_that_holds_itself_ends_in_the_callback():
    record = []
    record.append(record)
    assert "'deep'" in repr(_native.copy_nested(lambda _: "deep", record))


@pytest.mark.parametrize("count", [-1, 0, 2, 9])
def test_extend_unshared_reads_no_more_than_it_is_asked_for(count):
    records, iterator = ["first"], iter(range(4))
    _native.extend_unshared(records, iterator, count, repr)
    assert [*records, *iterator] == ["first", 0, 1, 2, 3]
    assert len(records) == 1 + min(max(count, 0), 4)


def test_extend_unshared_keeps_the_records_before_an_error():
    records = []
    with pytest.raises(ZeroDivisionError):
        _native.extend_unshared(records, (1 / n for n in (1, 2, 0)), 9, repr)
    assert records == [1, 0.5]
    with pytest.raises(TypeError):
        _native.extend_unshared(records, [1], 1, repr)
