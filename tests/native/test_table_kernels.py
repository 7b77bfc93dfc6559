"""The kernels for tables, against NumPy."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import _native
from feedline.common.tensors import heap
from feedline.plan.blocks import Blocks, BlockShuffle
from feedline.plan.randomness import derive

RECORD = np.dtype([("a", "u1"), ("b", "f8"), ("wide", "i4", 40), ("c", ">i2"), ("d", "f4")])
SOURCE = np.arange(6)


def ids(*values):
    return np.array(values, np.int64)


def table(rng, rows):
    """Columns of every layout: fields of records, contiguous, reversed, broadcast and long."""
    records, others = (rng.integers(99, size=rows * RECORD.itemsize, dtype="u1") for _ in "ab")
    records, others = records.view(RECORD), others.view(RECORD)
    return [
        *(records[name] for name in ("c", "a", "wide", "d", "b")),
        others["d"],
        rng.integers(-99, 99, rows).astype("i1"),
        rng.integers(99, size=(rows, 3)).astype("u2"),
        rng.random(rows)[::-1],
        np.broadcast_to(np.float32(rows), rows),
        rng.random((rows, 100)),
        rng.random((3, rows)).T,
        rng.random(rows).astype("c16"),
    ]


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 90), min_size=1, max_size=4), st.lists(st.integers(0, 150), max_size=4)
)
def test_all_columns_give_the_rows_asked_for(sizes, batch_sizes):
    rng, cuts = np.random.default_rng(0), np.cumsum([0, *batch_sizes]).tolist()
    columns = list(zip(*(table(rng, size) for size in sizes)))
    which = rng.integers(len(sizes), size=cuts[-1])
    rows, firsts = rng.integers(np.array(sizes)[which]), np.cumsum([0, *sizes])
    widen = [number in (6, 7) for number in range(len(columns))]
    made = _native.gather_rows(columns, which, rows, cuts, heap, widen)
    for arrays, batches, is_wide in zip(columns, made, widen, strict=True):
        dtype = np.dtype(np.int64) if is_wide else arrays[0].dtype
        expected = np.concatenate(arrays)[firsts[which] + rows]
        assert list(map(len, batches)) == batch_sizes
        for batch, first in zip(batches, cuts):
            assert batch.dtype == dtype and np.array_equal(batch, expected[first:][: len(batch)])


def test_an_empty_array_counts_as_contiguous():
    wanted = (np.empty(0, "u2"),), None, ids(0), ids(0)
    assert _native.gather(*wanted, [0, 1], heap, widen=True)[0].dtype == np.int64
    assert _native.gather_strings(*wanted, True) == [""]


@pytest.mark.parametrize("rows", [0, 1, 64, 333])
def test_columns_are_copied_into_records(rows):
    names, records = ("d", "a", "c", "b"), np.zeros(rows, RECORD)
    sources = [(np.arange(rows) % 200 + n).astype(RECORD[name]) for n, name in enumerate(names)]
    _native.copy_columns(tuple(sources), tuple(records[name] for name in names))
    assert [records[name].tolist() for name in names] == [each.tolist() for each in sources]
    assert not records["wide"].any()


@given(st.lists(st.integers(0, 3), min_size=1, max_size=200).filter(any), st.integers(0, 40))
def test_rows_are_found_in_their_blocks(sizes, count):
    firsts = np.cumsum([0, *sizes, *[0] * (count == 2) * 200])
    wanted = np.random.default_rng(0).integers(firsts[-1], size=count)
    blocks = np.searchsorted(firsts, wanted, side="right") - 1
    numbers, which, rows = _native.locate(firsts, wanted)
    assert numbers == sorted(set(blocks.tolist()))
    assert [numbers[n] for n in which] == blocks.tolist()
    assert np.array_equal(rows, wanted - firsts[blocks])


@settings(max_examples=40)
@given(st.lists(st.integers(0, 400), min_size=1, max_size=300).filter(any), st.integers(1, 90))
def test_the_block_shuffle_gives_each_position_its_place_in_its_window(sizes, window):
    shuffle = BlockShuffle(Blocks(np.cumsum([0, *sizes]), window), 7)
    lanes, cuts = shuffle._lane_starts, shuffle._cuts.tolist()
    line = np.concatenate(
        [
            start + _native.permute(derive(7, "window", start), n, np.arange(n))
            for start, n in zip(cuts, np.diff(cuts).tolist())
        ]
    )
    line += shuffle._shifts[np.searchsorted(shuffle._firsts, line, "right") - 1]
    for positions in np.arange(len(line)), np.random.default_rng(0).integers(len(line), size=50):
        depth, lane = np.divmod(positions, len(lanes) - 1)
        assert np.array_equal(shuffle.ids(positions), line[lanes[lane] + depth])


def gather(columns=((SOURCE,),), which=None, rows=None, cuts=(0, 2), alloc=heap, widen=None):
    rows, widen = ids(0, 5) if rows is None else rows, widen or [False] * len(columns)
    return _native.gather_rows(list(columns), which, rows, cuts, alloc, widen)


def shuffled(positions=(0,), lanes=(0, 4), cuts=(0, 4), firsts=(0, 4), shifts=(0,)):
    arrays = (ids(*each) for each in (positions, lanes, cuts, firsts, shifts))
    return _native.shuffle_blocks(*arrays, functools.partial(derive, 0, ""))


@pytest.mark.parametrize(
    "call",
    [
        lambda: gather([]),
        lambda: gather([()]),
        lambda: gather([[SOURCE]]),
        lambda: gather([(SOURCE,), (SOURCE, SOURCE)]),
        lambda: gather([(SOURCE,), (SOURCE[:5],)]),
        lambda: gather([(SOURCE, SOURCE.astype("i1"))]),
        lambda: gather([(SOURCE.astype(object),)]),
        lambda: gather(which=ids(0, 1)),
        lambda: gather(which=ids(0, -1)),
        lambda: gather(which=ids(0)),
        lambda: gather(rows=ids(0, -1)),
        lambda: gather(rows=ids(0, 6)),
        lambda: gather(cuts=(0, 3)),
        lambda: gather(widen=[True]),
        lambda: gather(widen=[False, False]),
        lambda: gather(alloc=lambda size: heap(size - 1)),
        lambda: _native.gather_strings((SOURCE[::2],), None, ids(0), ids(1), False),
        lambda: _native.gather_strings((SOURCE,), None, ids(3), ids(4), False),
        lambda: _native.gather_strings((np.uint8([255]),), None, ids(0), ids(1), True),
        lambda: _native.copy_columns((SOURCE,), ()),
        lambda: _native.copy_columns((SOURCE,), (np.zeros(5, np.int64),)),
        lambda: _native.copy_columns((SOURCE,), (np.zeros(6, np.int32),)),
        lambda: _native.copy_columns((SOURCE,), (np.frombuffer(bytes(48), np.int64),)),
        lambda: _native.copy_columns((SOURCE, SOURCE[:2]), (SOURCE.copy(), ids(0, 0))),
        lambda: _native.locate(ids(0), ids(0)),
        lambda: _native.locate(ids(0, 3), ids(3)),
        lambda: _native.locate(ids(0, 3), ids(-1)),
        lambda: shuffled([4]),
        lambda: shuffled([-1]),
        lambda: shuffled(lanes=(0, 1, 2, 4)),
        lambda: shuffled([3], cuts=(0, 2)),
        lambda: shuffled(firsts=(4, 8)),
        lambda: shuffled(shifts=()),
    ],
)
def test_malformed_calls_raise(call):
    assert gather()[0][0].tolist() == [0, 5] and len(shuffled()) == 1
    with pytest.raises((ValueError, IndexError, TypeError)):
        call()


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
def test_nearby_rows_in_batches_of_any_length(dtype):
    rng, cuts = np.random.default_rng(0), [0, 1, 8, 16, 25, 48]
    whole = rng.integers(100, size=(3, 40)).astype(dtype)
    which, rows = rng.integers(3, size=48), rng.integers(40, size=48)
    (batches,) = _native.gather_rows([tuple(whole)], which, rows, cuts, heap, [False])
    assert list(map(len, batches)) == np.diff(cuts).tolist()
    assert np.concatenate(batches).tolist() == whole[which, rows].tolist()
