import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same

import feedline as fl


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([0, 1, -1]))
def test_uneven_parts_are_views_with_extra_rows_first(rows, parts, axis):
    array = np.moveaxis(np.arange(rows * 2).reshape(rows, 2), 0, axis)
    pieces = fl.split(array, parts, axis, even=False)
    assert_same(pieces, np.array_split(array, min(parts, rows), axis))
    assert all(np.shares_memory(piece, array) for piece in pieces)


def test_a_nested_batch_splits_into_the_batches_of_its_samples():
    samples = [{"x": (i, str(i)), "r": [i] * i, "none": None} for i in range(1, 7)]
    collate = fl.Collate(fields={"r": fl.Field(stack="ragged"), "none": fl.Field(optional=True)})
    assert_same(fl.split(collate(samples), 3), [collate(samples[i : i + 2]) for i in (0, 2, 4)])


def test_a_bare_list_of_arrays_is_split_only_where_it_must_be_rows():
    x, y = np.arange(4), np.ones(3)
    assert_same(fl.split([x, y], 2), [[x], [y]])
    with pytest.raises(TypeError, match="fields or rows"):
        fl.split([x, x], 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(5), 2), "5 rows .* 2 parts.*even=False"),
        (({"a": np.ones(4), "b": np.ones(2)}, 2), r"batch\['b'\] has 2"),
        ((np.ones(4), 0), "parts must be at least 1"),
        ((np.ones(4), 2, 1), "no axis 1"),
        ((np.ones(0), 2), "empty"),
        ((5, 2), "no array or list"),
    ],
)
def test_bad_splits_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fl.split(*arguments)
