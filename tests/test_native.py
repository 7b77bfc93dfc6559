"""The kernels check what they are given: bad input raises, and never crashes."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import _native

EDGES = st.integers(-2, 7) | st.sampled_from([2**31, 2**62, 2**63 - 1, -(2**63)])
REFUSALS = (ValueError, IndexError, TypeError, MemoryError)
SOURCE = np.arange(12, dtype=np.int32).reshape(6, 2)


def alloc(size):
    if size > 2**20:
        raise MemoryError
    return np.empty(size, np.uint8)


def ids(*values):
    return np.array(values, np.int64)


@settings(max_examples=1000)
@given(st.lists(st.tuples(EDGES, EDGES), max_size=3), EDGES, st.integers(-1, 2))
def test_gather_reads_exactly_the_runs_that_exist(runs, width, part):
    starts, lengths = ids(*(run[0] for run in runs)), ids(*(run[1] for run in runs))
    arguments = ((SOURCE, SOURCE), np.full(len(runs), part), starts, lengths, [0, len(runs)], alloc)
    fits = all(part in (0, 1) and 0 <= a <= a + n <= 6 and n <= width for a, n in runs)
    if fits and 0 <= width < 8:
        (batch,) = _native.gather(*arguments, [width], bytes(4), False)
        assert batch.tolist() == [
            SOURCE[a : a + n].tolist() + [[0, 0]] * (width - n) for a, n in runs
        ]
    elif runs:
        with pytest.raises(REFUSALS):
            _native.gather(*arguments, [width], bytes(4), False)
    else:
        with contextlib.suppress(*REFUSALS):
            assert _native.gather(*arguments, [width], bytes(4), False)[0].size == 0


def gather(arrays=(SOURCE,), starts=None, lengths=None, cuts=(0, 2), alloc=alloc, **more):
    starts = ids(0, 1) if starts is None else starts
    return _native.gather(arrays, None, starts, lengths, cuts, alloc, **more)


def pad(arrays, shape=(2, 2), element=bytes(4), sides=(False, False)):
    return _native.stack_padded(arrays, shape, element, sides, alloc)


@pytest.mark.parametrize(
    "call",
    [
        lambda: gather(arrays=()),
        lambda: gather(arrays=(np.array(1),)),
        lambda: gather(arrays=(SOURCE.astype(object),)),
        lambda: gather(arrays=(SOURCE.astype("T"),)),
        lambda: gather(arrays=(SOURCE, SOURCE.astype(np.int8))),
        lambda: gather(arrays=(SOURCE, SOURCE[:, :1])),
        lambda: gather(arrays=([1, 2],)),
        lambda: gather(starts=np.array([0, 1], np.int32)),
        lambda: gather(starts=np.array([0, 1], ">i8")),
        lambda: gather(lengths=ids(1)),
        lambda: gather(cuts=()),
        lambda: gather(cuts=(0, 3)),
        lambda: gather(cuts=(0, 5, 2)),
        lambda: gather(cuts=(-1, 2)),
        lambda: gather(widths=[]),
        lambda: gather(widths=[2], pad=b"\0"),
        lambda: gather(alloc=lambda size: np.empty(size - 1, np.uint8)),
        lambda: gather(alloc=lambda size: np.frombuffer(bytes(size), np.uint8)),
        lambda: gather(alloc=bytearray),
        lambda: pad([]),
        lambda: pad([SOURCE]),
        lambda: pad([SOURCE[0]]),
        lambda: pad([SOURCE[:1]], element=b""),
        lambda: pad([SOURCE[:1]], sides=[True]),
        lambda: pad([SOURCE[:1]], shape=(2**62, 2**62)),
        lambda: pad([SOURCE[:0]], shape=(-1, 2)),
        lambda: pad([SOURCE[:1], SOURCE[:1].astype(np.int8)]),
        lambda: pad([SOURCE[:1], None]),
        lambda: _native.stack(5, alloc),
        lambda: _native.permute(0, 5, ids(5)),
        lambda: _native.permute(0, 5000, ids(-1)),
        lambda: _native.permute(0, -1, ids()),
        lambda: _native.random_words(0, ids(0), ids(0, 1), 1),
        lambda: _native.random_words(0, ids(0), ids(0), -1),
        lambda: _native.address(b"text"),
    ],
)
def test_malformed_calls_raise(call):
    assert gather()[0].shape == pad([SOURCE[:1]])[0].shape == (2, 2)
    with pytest.raises(REFUSALS):
        call()


def test_mapping_past_the_end_of_a_file_raises(tmp_path):
    (tmp_path / "short").write_bytes(b"abc")
    with (tmp_path / "short").open("rb") as file:
        assert _native.map_file(file.fileno(), 1, 2, False).tobytes() == b"bc"
        for offset, size in ((1, 3), (-1, 1), (2**62, 2**62), (0, 0)):
            with pytest.raises(ValueError, match="outside the file"):
                _native.map_file(file.fileno(), offset, size, False)


def test_samples_nested_without_end_are_declined():
    sample = {}
    sample["self"] = sample
    assert _native.stack_nested([sample], alloc, bytes) is None
