"""The kernels check what they are given: bad input raises, and never crashes."""

import contextlib
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline import _native

EDGES = st.integers(-2, 7) | st.sampled_from([2**31, 2**62, 2**63 - 1, -(2**63)])
REFUSALS = (ValueError, IndexError, TypeError, MemoryError)
SOURCE = np.arange(12, dtype=np.int32).reshape(6, 2)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="this kernel is only built for POSIX")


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
    lengths = ids(1, 1) if lengths is None else lengths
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


@pytest.mark.parametrize("width", [511, 512, 577, 3136, 65536, 65537])
@pytest.mark.parametrize("total", [2**17, 5 * 2**20], ids=["in the cache", "past it"])
def test_long_rows_are_copied_whole_at_any_alignment(width, total):
    rng = np.random.default_rng(0)
    source = rng.integers(256, size=(37, width), dtype=np.uint8)
    ids = rng.integers(37, size=total // width + 1)

    def odd(size):
        return np.zeros(size + 3, np.uint8)[3:]

    (gathered,) = _native.gather_rows([(source,)], None, ids, [0, 1, len(ids)], odd, [False])
    assert np.array_equal(np.concatenate(gathered), source[ids])
    assert np.array_equal(_native.stack([source[n] for n in ids], odd), source[ids])


@pytest.mark.parametrize("quotas", [[2**61, 2**62 + 1], [10**18 + 7, 3 * 10**18]])
def test_a_mix_too_large_for_64_bit_products_keeps_its_proportions(quotas):
    positions = np.arange(4000) + sum(quotas) // 24 * 8
    sources, places = _native.mix_places(1, quotas, positions)
    for source, quota in enumerate(quotas):
        own = places[sources == source]
        assert (np.diff(own) == 1).all()
        assert abs(int(own[0]) - int(positions[0]) * quota // sum(quotas)) <= 2


@needs_posix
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


SMALL = st.lists(EDGES, max_size=5).map(lambda values: ids(*values))
SPANS = st.lists(st.tuples(EDGES, EDGES, EDGES), max_size=2).map(
    lambda rows: ids(*rows).reshape(-1, 3)
)


@settings(max_examples=1500)
@given(SPANS, SMALL | SMALL.map(np.sort), st.data(), st.sampled_from([b"", bytes(4)]))
def test_packing_stays_inside_its_rows_whatever_the_offsets(spans, offsets, data, eos):
    guarded = np.full((4, 6), -7, np.int32)
    out, slots = guarded[1:3], np.arange(len(spans)) + data.draw(st.integers(-1, 1))
    starts = ids(*(data.draw(EDGES) for _ in offsets[1:]))
    for call in (
        lambda: _native.pack_numbers(out, slots, spans, offsets, bool(eos)),
        lambda: _native.pack_tokens(
            out, slots, spans, offsets, SOURCE.ravel(), starts, eos, bytes(4)
        ),
    ):
        with contextlib.suppress(*REFUSALS):
            call()
    assert (guarded[[0, 3]] == -7).all() and out.min() >= -7 and out.max() < 12


@settings(max_examples=300)
@given(
    EDGES, EDGES, st.integers(0, 6), st.integers(-1, 3), st.sampled_from(["i1", "u2", "i4", "i8"])
)
def test_a_document_with_skipped_values_is_written_or_refused(start, skip, size, ending, dtype):
    values, out, offsets = np.arange(1, 9, dtype=dtype), np.zeros((1, 6), np.int64), ids(0, size)
    where = out, ids(0), ids(0, 0, size).reshape(1, 3), offsets, values, ids(start)
    arguments = *where, ids(50).tobytes(), ids(-9).tobytes(), ids(skip), ending
    stop = start + skip + size - 1
    if 0 <= ending <= 2 and (not size or (min(start, skip) >= 0 and stop <= 8)):
        _native.pack_tokens(*arguments)
        last = 50 if ending == 0 else -9 if stop == start else 50 if ending == 2 else stop
        shown = [*range(start + skip + 1, stop + 1), last] if size else []
        assert out[0].tolist() == shown + [-9] * (6 - size)
    else:
        with pytest.raises(REFUSALS):
            _native.pack_tokens(*arguments)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4"])
def test_gather_widens_only_contiguous_narrow_integers(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 7], dtype)
    wanted = None, ids(0, 2), ids(2, 1), [0, 2], alloc, [2], ids(-5).tobytes()
    (batch,) = _native.gather((values,), *wanted, widen=True)
    assert batch.dtype == np.int64 and batch.tolist() == [[limits.min, limits.max], [7, -5]]
    for other in values.repeat(2)[::2], values.astype("f4"), values.astype(">i2"), ids(1, 2, 3):
        with pytest.raises(REFUSALS):
            _native.gather((other,), *wanted, widen=True)


@given(SMALL, EDGES)
def test_best_fit_places_every_document_or_refuses(lengths, capacity):
    if 0 < capacity < 8 and all(0 <= length <= capacity for length in lengths):
        order, cuts = _native.best_fit(lengths, capacity)
        assert sorted(order) == np.flatnonzero(lengths).tolist()
        assert all(row.sum() <= capacity for row in np.split(lengths[order], cuts))
    else:
        with pytest.raises(REFUSALS):
            _native.best_fit(lengths, capacity)


@settings(max_examples=500)
@given(st.lists(EDGES, max_size=5), EDGES)
def test_a_place_in_a_mix_lies_within_its_quota(quotas, position):
    if min(quotas, default=0) >= 0 <= position < sum(quotas) < 2**63:
        (source,), (place,) = _native.mix_places(5, quotas, ids(position))
        assert 0 <= place < quotas[source]
    else:
        with pytest.raises(REFUSALS):
            _native.mix_places(5, quotas, ids(position))


@given(st.lists(st.integers(0, 30), max_size=7), st.integers(0, 99), st.integers(0, 2**64 - 1))
def test_the_counts_of_a_mix_are_those_of_its_places(quotas, position, key):
    if position < sum(quotas):
        sources, _ = _native.mix_places(key, quotas, np.arange(position))
        assert _native.mix_sources(key, quotas, np.arange(position)).tolist() == sources.tolist()
        counts = np.bincount(sources, minlength=len(quotas))
        assert _native.mix_counts(key, quotas, position).tolist() == counts.tolist()
    else:
        with pytest.raises(REFUSALS):
            _native.mix_counts(key, quotas, position)


@given(st.lists(st.tuples(st.integers(-1, 1), EDGES, st.integers(-1, 7)), max_size=4))
def test_ranges_of_a_file_are_read_or_reported(ranges):
    whole = Path(__file__).read_bytes()
    which, starts, lengths = ids(*ranges).reshape(-1, 3).T
    arguments = [__file__.encode()], ids(len(whole)), which, starts, lengths
    if all(part == 0 and 0 <= start <= start + size < 2**63 for part, start, size in ranges):
        data, errors = _native.read_ranges(*arguments)
        expected = [whole[start : start + size] for _, start, size in ranges]
        is_whole = list(map(len, expected)) == lengths.tolist()
        assert data.tobytes() == b"".join(expected) if is_whole else errors.any()
    else:
        with pytest.raises(REFUSALS):
            _native.read_ranges(*arguments)


CROP = {"kind": "center_crop", "size": (2, 2)}


def into(out, recipe=CROP):
    return {"outputs": [(recipe, 0, out)]}


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": ids()},
        {"slots": ids(1)},
        {"outputs": []},
        {"channels": 2},
        {"tables": np.zeros(256, np.uint8)},
        {"tables": np.zeros((3, 256), np.uint16)},
        into(np.zeros((1, 2, 2, 3), np.float32)),
        into(np.zeros((1, 2, 1, 3), np.uint8)),
        into(np.zeros((1, 2, 2, 1), np.uint8)),
        into(np.broadcast_to(np.uint8(0), (1, 2, 2, 3))),
        into(lambda shape, dtype: np.zeros((1, 1, 3), dtype)),
        into(None, CROP | {"size": (np.nan, 2)}),
        into(None, CROP | {"size": (0, 2)}),
        into(None, {"kind": "unknown"}),
        into(None, {"kind": "choose", "ops": [], "weights": [1], "count": 1}),
    ],
)
def test_render_refuses_what_does_not_fit(change):
    out = np.zeros((1, 2, 2, 3), np.uint8)
    sound = {
        "images": [np.ones((4, 4, 3), np.uint8)],
        **into(out),
        **dict.fromkeys(["epochs", "positions", "slots"], ids(0)),
        "channels": 3,
        "is_mask": False,
        "tables": None,
        "exif": True,
        "jpeg": 2,
        "simd": True,
    }
    assert _native.render(**sound) == ([], 0) and out.all()
    for odd in np.zeros((0, 4, 3), np.uint8), np.zeros((4, 4, 2), np.uint8), np.zeros((4, 4, 3)), 1:
        assert _native.render(**sound | {"images": [odd]}) == ([(0, "")], 0)
    with pytest.raises(REFUSALS):
        _native.render(**sound | change)


@pytest.fixture
def mappings(tmp_path):
    """Two shared mappings of one file of three pages."""
    np.arange(3 * mmap.PAGESIZE).astype(np.uint8).tofile(tmp_path / "pages")
    with open(tmp_path / "pages", "r+b") as file:
        return [_native.map_file(file.fileno(), 0, 3 * mmap.PAGESIZE, True) for _ in range(2)]


@needs_posix
def test_a_mapping_made_private_keeps_its_values_and_shares_no_writes(mappings):
    private, shared = mappings
    view, before = private[5:], private.copy()
    for _ in range(2):
        _native.make_private(private)
    shared[:] = 1
    assert np.array_equal(private, before)
    private[:] = 2
    assert (shared == 1).all() and (view == 2).all()


@pytest.mark.parametrize(
    "malformed",
    [
        lambda mapping: None,
        lambda mapping: mapping.data,
        lambda mapping: mapping.astype(object),
        lambda mapping: mapping[:0],
        lambda mapping: mapping[1:],
        lambda mapping: mapping[::2],
        lambda mapping: mapping[mmap.PAGESIZE :: -1],
        lambda mapping: mapping.reshape(3, -1).T,
        lambda mapping: np.broadcast_to(mapping[:1], 2**40),
    ],
)
@needs_posix
def test_make_private_refuses_what_is_no_mapping(mappings, malformed):
    with pytest.raises(REFUSALS):
        _native.make_private(malformed(mappings[0]))
    mappings[1][:] = 1
    assert (mappings[0] == 1).all()


@pytest.mark.parametrize("parent", [None, "1", 1.5, 2**31, -(2**31) - 1, 2**64, [1]])
@needs_posix
def test_exit_with_parent_refuses_what_is_no_process_id(parent):
    with pytest.raises(TypeError):
        _native.exit_with_parent(parent)


@needs_posix
def test_a_process_ends_at_once_only_if_its_parent_is_another():
    # The library is loaded from its file, so that the sanitized build is the one under test.
    program = (
        "import sys, time; sys.path.insert(0, sys.argv[1]); import _native; "
        "_native.exit_with_parent(int(sys.argv[2])); time.sleep(float(sys.argv[3])); sys.exit(7)"
    )
    command = [sys.executable, "-c", program, os.path.dirname(_native.__file__)]
    assert subprocess.call([*command, str(os.getpid()), "0.1"]) == 7
    assert subprocess.call([*command, str(os.getppid()), "60"]) == 0
