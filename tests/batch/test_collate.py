import collections
import dataclasses
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import Function, assert_same

import feedline as fl
from feedline import Field

A = np.array
T, F = True, False
Pair = collections.namedtuple("Pair", "x y")
ROWS = [[1, 2, 3], [4]]


@dataclasses.dataclass(frozen=True)
class Example:
    tokens: Any
    mask: Any = None

    def __post_init__(self):
        assert isinstance(self.tokens, list)


def test_structures_nest_and_keep_their_types():
    def sample(i):
        return {"a": (i, Pair(i / 2, str(i))), "b": collections.OrderedDict(c=[i, i], d=i > 0)}

    expected = {
        "a": (A([0, 1]), Pair(A([0, 0.5]), ["0", "1"])),
        "b": collections.OrderedDict(c=A([[0, 0], [1, 1]]), d=A([F, T])),
    }
    assert_same(fl.collate([sample(0), sample(1)]), expected)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([b"a", b"bc"], [b"a", b"bc"]),
        (["a", None], ["a", None]),
        ([["a", "b"], []], [["a", "b"], []]),
        ([[{"box": 1}], [{"box": 2}]], [[{"box": 1}], [{"box": 2}]]),
        ([1, 2.5], A([1, 2.5])),
        ([True, 2], A([1, 2])),
        ([1j, 2j], A([1j, 2j])),
        ([2**63, 2**64 - 1], A([2**63, 2**64 - 1], np.uint64)),
        ([np.float32(1), np.float32(2)], A([1, 2], np.float32)),
        ([np.timedelta64(1, "s"), np.timedelta64(1, "ms")], A([1000, 1], "m8[ms]")),
        ([A([1], np.uint8), A([-1], np.int8)], A([[1], [-1]], np.int16)),
        ([A([1]), [2]], A([[1], [2]])),
        ([A(["a"]), A(["bcd"])], A([["a"], ["bcd"]])),
        ([{"a": 1, "b": 2}, {"b": 4, "a": 3}], {"a": A([1, 3]), "b": A([2, 4])}),
        ([[A([1, 2]), 0], [A([3, 4]), 1]], (A([[1, 2], [3, 4]]), A([0, 1]))),
        ([["a", 0], ["b", 1]], (["a", "b"], A([0, 1]))),
        ([(), ()], ()),
    ],
)
def test_default_collation(samples, expected):
    assert_same(fl.collate(samples), expected)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (ROWS, {"pad_value": -1}, A([[1, 2, 3], [4, -1, -1]])),
        (ROWS, {"pad_value": 7, "pad_side": "left"}, A([[1, 2, 3], [7, 7, 4]])),
        (ROWS, {"pad_value": 0, "pad_to": 4}, A([[1, 2, 3, 0], [4, 0, 0, 0]])),
        (ROWS, {"pad_value": 0, "pad_to": (8, 2, 4)}, A([[1, 2, 3, 0], [4, 0, 0, 0]])),
        (ROWS, {"pad_value": 0, "pad_multiple": 2}, A([[1, 2, 3, 0], [4, 0, 0, 0]])),
        (ROWS, {"pad_to": 1, "truncate": True}, A([[1], [4]])),
        (
            ROWS,
            {"pad_value": 0, "pad_to": 2, "truncate": T, "mask": "m", "lengths": "n"},
            (A([[1, 2], [4, 0]]), A([[T, T], [T, F]]), A([2, 1])),
        ),
        (
            ROWS,
            {"pad_value": 4, "pad_side": "left", "mask": "m"},
            (A([[1, 2, 3], [4, 4, 4]]), A([[T, T, T], [F, F, T]])),
        ),
        (
            [A([[1], [2]]), A([[3, 4]])],
            {"pad_value": 0, "axis": -1, "pad_to": 3, "pad_side": "left", "lengths": "n"},
            (A([[[0, 0, 1], [0, 0, 2]], [[0, 3, 4], [0, 0, 0]]]), A([1, 2])),
        ),
        (
            [A([[[1], [2]]]), A([[[3, 4]]])],
            {"pad_value": 0, "axis": (1, 2), "mask": "m"},
            (A([[[[1, 0], [2, 0]]], [[[3, 4], [0, 0]]]]), A([[[T, F], [T, F]], [[T, T], [F, F]]])),
        ),
        ([[[1], [2, 3]], [[4]]], {"pad_value": 0}, A([[[1, 0], [2, 3]], [[4, 0], [0, 0]]])),
        ([[], A([[1, 2]], "f4")], {"pad_value": 0}, A([[[0, 0]], [[1, 2]]], "f4")),
        ([[], []], {"pad_value": 0, "pad_to": 1}, A([[0], [0]])),
        ([[], [1.5]], {"pad_value": np.nan}, A([[np.nan], [1.5]])),
        ([A([1], "i4"), A([0.5, 1], "f4")], {"pad_value": 0}, A([[1, 0], [0.5, 1]])),
        ([A([], "u1"), A([9], "u1")], {"pad_value": -1, "dtype": "i2"}, A([[-1], [9]], "i2")),
        (ROWS, {"stack": False}, ROWS),
        ([(A([1]), 2), (A([]), 3)], {"stack": False}, ([A([1]), A([])], [2, 3])),
        (ROWS, {"stack": False, "dtype": "u1"}, [A([1, 2, 3], "u1"), A([4], "u1")]),
        ([0.1, 2], {"dtype": "float32"}, A([0.1, 2], "f4")),
        ([1, 2], {"shape": (1,)}, A([[1], [2]])),
        ([[1, 2, 3, 4]], {"shape": (None, 2)}, A([[[1, 2], [3, 4]]])),
        ([[]], {"shape": (-1, 4), "dtype": "f4"}, np.empty((1, 0, 4), "f4")),
        (
            [{"x": [1], "y": [2], "n": 0, "s": "a"}],
            {"pad_value": 0, "pad_to": 2, "mask": "m"},
            {"x": A([[1, 0]]), "y": A([[2, 0]]), "n": A([0]), "s": ["a"], "m": A([[T, F]])},
        ),
    ],
)
def test_options(samples, options, expected):
    assert_same(fl.collate(samples, **options), expected)


def test_ragged_stacking_gives_values_and_offsets():
    batch = fl.collate([{"x": row, "y": 1} for row in [*ROWS, []]], stack="ragged", lengths="n")
    assert_same(batch["x"]._asdict(), {"values": A([1, 2, 3, 4]), "offsets": A([0, 3, 4, 4])})
    assert_same((batch["y"], batch["n"]), (A([1, 1, 1]), A([3, 1, 0])))


def test_fields_override_the_defaults_by_path_and_pass_them_down():
    samples = [{"a": Pair(row, row), "b": (row, {"c": row}), "d": {"e": row}} for row in ROWS]
    fields = {
        ("a", "x"): Field(pad_value=7),
        ("a", 1): Field(pad_multiple=3),
        "b": Field(pad_value=8),
        ("b", 1, "c"): Field(pad_side="left"),
        "d": Field(stack=False),
    }
    batch = fl.collate(samples, pad_value=0, pad_to=4, fields=fields)
    short_rows = [field[1].tolist() for field in (*batch["a"], batch["b"][0], batch["b"][1]["c"])]
    assert short_rows == [[4, 7, 7, 7], [4, 0, 0], [4, 8, 8, 8], [8, 8, 8, 4]]
    assert batch["d"] == [{"e": row} for row in ROWS]


def test_siblings_join_each_kind_of_container():
    padded, mask = A([[1, 2, 3], [4, 0, 0]]), A([[T, T, T], [T, F, F]])
    collate = fl.Collate(pad_value=0, mask="mask")
    assert_same(collate([(row, 0) for row in ROWS]), (padded, A([0, 0]), mask))
    assert_same(vars(collate(map(Example, ROWS))), {"tokens": padded, "mask": mask})
    named = collate([Pair(row, 0) for row in ROWS])
    assert_same(named._asdict(), {"x": padded, "y": A([0, 0]), "mask": mask})
    with pytest.raises(ValueError, match="Declare it there as `n: Any = None`"):
        fl.collate(map(Example, ROWS), pad_value=0, lengths="n")


def test_an_optional_field_may_be_absent_from_a_whole_batch():
    collate = fl.Collate(fields={"w": Field(optional=True, dtype="f4"), 1: Field(optional=True)})
    assert_same(collate([{"x": 1}]), {"x": A([1])})
    assert_same(collate([(1,)]), (A([1]),))
    assert_same(collate([{"x": 1, "w": None}]), {"x": A([1]), "w": None})
    assert_same(collate([{"x": 1, "w": 2}]), {"x": A([1]), "w": A([2], "f4")})
    with pytest.raises(ValueError, match=r"row 1 is a dict of \['x'\]"):
        collate([{"x": 1, "w": 2}, {"x": 1}])


def keyed(*values):
    return [{"x": value} for value in values]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "empty list"),
        (keyed(*ROWS), {}, r"field 'x': shapes \(3,\) and \(1,\) .* pad_value"),
        (keyed(*ROWS), {"pad_value": 0, "fields": {"x": Field(pad_value=None)}}, "without padding"),
        (keyed([1]), {"pad_to": 2}, r"shapes \(1,\) and \(2,\)"),
        (keyed(*ROWS), {"pad_value": 0, "pad_to": 2}, "length 3 exceeds pad_to=2.*truncate"),
        (keyed(A([1], "u1"), []), {"pad_value": -1}, "pad_value=-1 does not fit its dtype uint8"),
        (keyed(A([1], "u1")), {"fields": {"x": Field(pad_value=256)}}, "pad_value=256"),
        (keyed(*ROWS), {"pad_value": 0.5}, "pad_value=0.5 does not fit its dtype int64"),
        (keyed(*ROWS), {"pad_value": np.nan}, "pad_value=nan"),
        (keyed(*ROWS), {"pad_value": "<pad>"}, "pad_value='<pad>'"),
        (keyed([T], []), {"pad_value": -1}, "dtype bool"),
        (keyed(A([1], "f2"), []), {"pad_value": -1e9}, "dtype float16"),
        (keyed([1], [[1]]), {"pad_value": 0}, "different numbers of axes"),
        (keyed(1, None), {}, "row 0 holds numbers but row 1 holds None"),
        (keyed("a", 1), {}, "row 1 holds numbers"),
        (keyed(2**70), {}, "more than 64 bits"),
        (keyed(2**53 + 1, 0.5), {}, "cannot hold the integer 9007199254740993"),
        (keyed(300), {"dtype": "uint8"}, "value 300 does not fit uint8"),
        (keyed(1.5), {"dtype": "int64"}, "value 1.5 does not fit"),
        (keyed(1e300), {"dtype": "float32"}, "does not fit float32"),
        (keyed(1j), {"dtype": "float32"}, "does not fit float32"),
        (keyed("a"), {"fields": {"x": Field(dtype="f4")}}, "need numbers, not 'a'"),
        (keyed(np.ones((3, 2))), {"shape": (2, 3)}, r"\(3, 2\) does not fit the declared"),
        (keyed([1]), {"axis": 1, "lengths": "n"}, "axis=1 does not fit samples with 1 axes"),
        (keyed(1), {"fields": {"x": Field(mask="m")}}, "mask needs an axis"),
        (keyed([1]), {"mask": "x"}, "cannot add the field 'x'"),
        (keyed(1), {"fields": {"X": Field()}}, r"names field 'X', but found a dict of \['x'\]"),
        (keyed(1), {"fields": {("x", 0): Field()}}, "cannot be split"),
        ([{"x": [1], "y": [1, 2]}], {"lengths": "n"}, "field 'x' and field 'y' both add 'n'"),
        ([(1, 2), (1, 2, 3)], {}, "row 0 of the batch is a tuple of 2, but row 1 is a tuple of 3"),
        ([{"x": 1}, {"x": 1, "y": 2}], {}, "row 1 is a dict"),
        ([{"x": 1}, {"y": 2}], {}, "row 1 is a dict"),
        ([(1,), 1], {}, "row 1 is 1"),
        (keyed(np.ma.array([1], mask=[T])), {}, "masked"),
        ([1], {"padding": 0}, "'padding' is not a field option"),
        ([1], {"pad_side": "top"}, "pad_side must be one of"),
        ([1], {"pad_to": 0}, "pad_to must be at least 1"),
        ([1], {"pad_to": 4, "pad_multiple": 2}, "not both"),
        ([1], {"stack": False, "mask": "m"}, "pads nothing"),
        ([1], {"dtype": "nonsense"}, "NumPy dtype"),
        ([1], {"fields": {"x": {"pad_value": 0}}}, "must be an fl.Field"),
    ],
)
def test_errors_name_the_field_and_the_fix(samples, options, message):
    with pytest.raises((ValueError, TypeError, OverflowError), match=message):
        fl.collate(samples, **options)


@given(st.data(), st.integers(1, 6), st.sampled_from(["u1", "i2", "f4", "f8", "c16"]))
def test_n_dimensional_padding_equals_numpy(data, ndim, dtype):
    shapes = hnp.array_shapes(min_dims=ndim, max_dims=ndim, min_side=0, max_side=3)
    arrays = data.draw(
        st.lists(hnp.arrays(dtype, shapes).map(np.transpose), min_size=1, max_size=4)
    )
    axis, left = data.draw(st.integers(0, ndim - 1)), data.draw(st.booleans())
    gaps = np.max([a.shape for a in arrays], axis=0) - [a.shape for a in arrays]
    sides = [[(n, 0) if left and i == axis else (0, n) for i, n in enumerate(g)] for g in gaps]
    expected = np.stack([np.pad(a, side, constant_values=7) for a, side in zip(arrays, sides)])
    side = "left" if left else "right"
    assert_same(fl.collate(arrays, pad_value=7, axis=axis, pad_side=side), expected)


OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "pad_value": st.sampled_from([0, 3, -1]),
        "pad_side": st.just("left"),
        "truncate": st.just(True),
        "lengths": st.just("n"),
        "dtype": st.sampled_from(["i8", "f4", "i1"]),
        "axis": st.just(-1),
    },
)
EXCLUSIVE_OPTIONS = st.sampled_from(
    [{}, {"pad_to": (2, 3)}, {"pad_multiple": 4}, {"mask": "m"}, {"stack": "ragged"}, {"stack": F}]
)


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=25) | st.just([2] * 9),
    st.sampled_from([(), (2,)]),
    OPTIONS,
    EXCLUSIVE_OPTIONS,
)
def test_the_native_path_equals_collating_the_samples(lengths, tail, options, more):
    rows = [np.full((n, *tail), 7 * i, np.uint16) for i, n in enumerate(lengths)]
    collate = fl.Collate(**options, **more)
    ragged = fl.arrays(x=fl.Ragged.from_list(rows), y=np.arange(len(rows)))
    as_lists = fl.source([{"x": row.ravel().tolist()} for row in rows]).cache()
    for data in (ragged, ragged.cache(), fl.concat(ragged, ragged), as_lists):
        batches = iter(fl.Loader(data, 3, collate=collate))
        for start in range(0, len(data), 3):
            try:
                expected = collate(data.select(slice(start, start + 3)))
            except ValueError:
                with pytest.raises(ValueError):
                    next(batches)
                break
            assert_same(next(batches), expected)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (1, x), lambda x: {"x": x, "y": x.T}])
@pytest.mark.parametrize("odd", [np.ones((90, 99)), np.ones((90, 100), "f4"), np.ones((90, 100))])
def test_large_samples_written_as_they_come_may_still_differ(wrap, odd):
    samples = [wrap(odd if i == 2 else np.full((90, 100), i / 7)) for i in range(4)]
    collate = fl.Collate(pad_value=-1)
    batch = fl.Loader(Function(4, samples.__getitem__), 4, collate=collate).peek()
    assert_same(batch, collate(samples))


def test_unstacked_arrays_are_copies():
    row = np.zeros(2)
    fl.collate([{"a": {"x": row}}], stack=False)["a"][0]["x"][:] = 1
    assert not row.any()
