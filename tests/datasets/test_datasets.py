import collections
import dataclasses
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import Function, assert_same, flat, lists, numbers, on_each_executor

import feedline as fl

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Point:
    x: object


def test_arrays_give_bare_tuple_or_dict_samples():
    x, y = np.arange(6.0).reshape(3, 2), np.array([7, 8, 9], np.uint8)
    assert_same(fl.arrays(x)[1], x[1])
    assert_same(fl.arrays(x, y)[-1], (x[2], y[2]))
    assert_same(fl.arrays(x=x, name=["a", "é", ""])[1], {"x": x[1], "name": "é"})
    assert_same(list(fl.Loader(fl.arrays(x, y), 2)), [(x[:2], y[:2]), (x[2:], y[2:])])
    with pytest.raises(IndexError, match="index 3 is out of range for 3 rows"):
        fl.arrays(x)[3]


BASE = np.arange(240).reshape(10, 4, 6)


@pytest.mark.parametrize(
    "array",
    [
        BASE[::-1],
        BASE[:, ::2, 1:],
        BASE.transpose(0, 2, 1).astype(np.float16, order="K"),
        np.asfortranarray(BASE.astype(np.uint8)),
        BASE[:, 1, 2],
        BASE[:, :0],
        np.broadcast_to(BASE[0], (10, 4, 6)),
        BASE.astype(">i4"),
        BASE.astype("datetime64[s]"),
        BASE.astype(np.complex128)[..., ::-2],
        BASE.astype([("a", "i2"), ("b", "f8")]),
        np.frombuffer(b"." + BASE.tobytes(), np.int64, offset=1).reshape(10, -1),
    ],
)
def test_any_memory_layout_and_dtype_is_gathered_right(array):
    for data in (array, list(array), fl.arrays(array).map(lambda row: row)):
        for batch, info in fl.Loader(data, 3, shuffle=True, with_info=True):
            assert_same(batch, array[info.ids].astype(array.dtype.newbyteorder("=")))
            assert batch.flags.c_contiguous and batch.flags.writeable


def test_text_and_object_columns_become_lists_or_padded_arrays():
    ragged = np.array([np.ones(1), np.ones(2)], object)
    data = fl.arrays(np.array(["a", "bc"]), np.array([None, {1}]), ragged)
    text, objects, padded = fl.Loader(data, 2, collate=fl.Collate(pad_value=0)).peek()
    assert (text, objects, padded.tolist()) == (["a", "bc"], [None, {1}], [[1, 0], [1, 1]])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: fl.arrays(x=np.ones(3), y=np.ones(4)), ValueError, "'x' has 3, 'y' has 4"),
        (lambda: fl.arrays(), TypeError, r"arrays\(x, y\)"),
        (lambda: fl.arrays(np.ones(1), y=np.ones(1)), TypeError, "either"),
        (lambda: fl.arrays(x=5), TypeError, "column 'x' must be an array"),
        (lambda: fl.arrays(np.ma.array([1], mask=[True])), ValueError, "masked entries"),
        (lambda: fl.Ragged(np.ones(4), [0, 3, 2]), ValueError, r"offsets\[2\] is 2 after 3"),
        (lambda: fl.Ragged(np.ones(4), [0, 5]), ValueError, "0 to 5, but there are 4 values"),
        (lambda: fl.Ragged(np.ones(4), [-1, 2]), ValueError, "from -1"),
        (lambda: fl.Ragged(np.ones(4), [0.0, 2.0]), ValueError, "integers"),
        (lambda: fl.Ragged(np.ones(4), []), ValueError, "one more than there are rows"),
        (lambda: fl.Ragged.from_list([[1], "a"]), TypeError, "row 1 is 'a'"),
        (lambda: fl.Ragged.from_list([np.ones((1, 2)), np.ones((1, 3))]), ValueError, "row 1"),
        (lambda: fl.windows(np.ones(3), 4), ValueError, "longest row has 3"),
        (lambda: fl.windows(np.ones(3), 2, 0), ValueError, "stride must be at least 1"),
        (lambda: fl.windows([[1, 2], [3, 4]], 2), TypeError, "one series or several"),
        (lambda: fl.source(), TypeError, "factory="),
        (lambda: fl.zip(numbers(2), numbers(3)), ValueError, r"not \[2, 3\]"),
        (lambda: fl.concat([numbers(2), numbers(3)]), TypeError, r"concat\(\*datasets\)"),
        (lambda: numbers(3).select([3]), IndexError, "id 3 from 3 rows"),
        (lambda: numbers(3).select(range(4)), IndexError, "id 3 from 3 rows"),
        (lambda: numbers(3).select([True]), ValueError, "mask has 1 entries"),
        (lambda: numbers(3).select([0.5]), TypeError, "integer ids"),
        (lambda: numbers(3).random_split([0.5, 0.4]), ValueError, "sum to 1"),
        (lambda: numbers(3).map(None), TypeError, "must be a function"),
        (lambda: numbers(3).flat_map(str), TypeError, "return or yield samples"),
        (lambda: numbers(3)[:2], TypeError, "select"),
    ],
)
def test_bad_datasets_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@given(
    st.lists(st.text(st.characters()), min_size=1) | st.lists(st.binary(), min_size=1),
)
def test_ragged_text_comes_back_unchanged(rows):
    ragged = fl.Ragged.from_list(rows)
    assert list(ragged) == rows
    assert [row for batch in fl.Loader(ragged, 3) for row in batch] == rows


def test_ragged_offsets_damaged_later_raise():
    offsets = np.array([0, 2, 4])
    loader = fl.Loader(fl.Ragged(np.arange(4), offsets), 2, collate=fl.Collate(pad_value=0))
    offsets[1] = 10**15
    with pytest.raises(IndexError, match="cannot read"):
        list(loader)


@given(st.lists(st.integers(0, 9), max_size=6), st.integers(1, 4), st.integers(1, 4))
def test_windows_never_cross_rows(lengths, length, stride):
    rows = [list(range(10 * row, 10 * row + n)) for row, n in enumerate([*lengths, length])]
    expected = [r[i : i + length] for r in rows for i in range(0, len(r) - length + 1, stride)]
    assert flat(fl.Loader(fl.windows(fl.Ragged.from_list(rows), length, stride), 4)) == expected


def test_windows_of_an_array_are_not_copied_ahead():
    series = np.arange(12).reshape(6, 2)
    data = fl.windows(series, 3, stride=2)
    series[2] = -1
    assert_same(list(data), [series[:3], series[2:5]])


@st.composite
def pipelines(draw, depth=3):
    """A dataset, and the list of its samples worked out in plain Python."""
    if depth == 0:
        values = draw(st.lists(st.integers(-50, 50), min_size=1, max_size=8))
        wrap = draw(st.sampled_from([fl.source, fl.arrays, lambda v: fl.arrays(np.array(v))]))
        return wrap(values), values
    data, values = draw(pipelines(depth - 1))
    other, more = draw(pipelines(depth - 1))
    cut = draw(st.slices(len(values)))
    ids = draw(st.lists(st.integers(-len(values), len(values) - 1), max_size=9)) if values else []
    both = slice(min(len(values), len(more)))
    choices = [
        lambda: (data.map(lambda x: x + 1), [x + 1 for x in values]),
        lambda: (data.map(lambda x: x * 2, batched=True), [x * 2 for x in values]),
        lambda: (data.filter(lambda x: x % 3), [x for x in values if x % 3]),
        lambda: (data.flat_map(lambda x: range(x % 3)), [k for x in values for k in range(x % 3)]),
        lambda: (data.select(cut), values[cut]),
        lambda: (data.select(ids), [values[i] for i in ids]),
        lambda: (data.cache(), values),
        lambda: (fl.concat(data, other), values + more),
        lambda: (
            fl.zip(data.select(both), other.select(both)).map(sum),
            [a + b for a, b in zip(values, more)],
        ),
    ]
    return draw(st.sampled_from(choices))()


@given(pipelines(), st.integers(1, 5))
def test_composed_datasets_equal_plain_python(pipeline, batch_size):
    data, expected = pipeline
    assert list(data) == expected
    if expected:
        for batch, info in fl.Loader(data, batch_size, shuffle=True, with_info=True):
            assert batch.tolist() == [expected[index] for index in info.ids]


def test_concat_of_arrays_promotes_within_each_batch_however_batches_are_grouped():
    parts = [fl.arrays(x=np.full((40, 2), 1, np.int8)), fl.arrays(x=np.full((40, 2), 0.5))]
    data = fl.concat(fl.concat(*parts), parts[0], parts[0])
    for batch, info in fl.Loader(data, 2, shuffle=True, with_info=True):
        assert_same(batch, fl.collate([data[index] for index in info.ids]))


@given(st.integers(1, 200), st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any))
def test_random_split_parts_are_disjoint_cover_the_data_and_have_their_sizes(n, shares):
    fractions = [share / sum(shares) for share in shares]
    parts = [list(part) for part in numbers(n).random_split(fractions)]
    assert sorted(value for part in parts for value in part) == list(range(n))
    assert all(abs(len(part) - n * fraction) < 1 for part, fraction in zip(parts, fractions))


def test_permute_and_random_split_depend_on_the_seed_alone():
    data = numbers(30)
    assert list(data.permute(1)) == list(data.permute(1)) != list(data.permute(2))
    assert sorted(data.permute(1)) == list(data)
    one, two = (list(data.random_split([20, 10], seed)[1]) for seed in (1, 2))
    assert len(one) == 10 and one != two


def test_random_map_draws_differ_by_seed_stage_epoch_position_and_side_of_a_zip():
    once = numbers(8).select([0] * 8).random_map(lambda x, rng: [rng.random()])
    twice = once.random_map(lambda x, rng: [*x, rng.spawn(1)[0].random(), rng.random()])

    def draws(seed, batch_size):
        loader = fl.Loader(fl.zip(twice, twice), batch_size, seed=seed)
        return np.concatenate([np.hstack(batch) for _ in range(2) for batch in loader])

    assert np.array_equal(draws(0, 3), draws(0, 5))
    assert len(np.unique([draws(0, 3), draws(1, 3)])) == 2 * 16 * 6


@pytest.mark.parametrize("operation", ["filter", "flat_map", "cache"])
def test_a_scan_after_something_random_is_refused(operation):
    data = fl.concat(numbers(2), numbers(2).random_map(lambda x, rng: x)).map(lambda x: x)
    with pytest.raises(ValueError, match=f"Call {operation} before"):
        getattr(data, operation)(*([] if operation == "cache" else [lambda x: [x]]))


def test_flat_map_notices_a_function_that_changes_its_count():
    counts = iter([1, 2])
    with pytest.raises(RuntimeError, match="1 rows of sample 0 at first, and now 2"):
        numbers(1).flat_map(lambda x: [x] * next(counts))[0]


def test_a_batched_map_takes_and_returns_columns():
    def measure(columns):
        assert_same(columns, {"text": ["ab", "c"], "n": np.array([1, 2])})
        return {"codes": [list(t.encode()) for t in columns["text"]], "n": columns["n"] * 2}

    rows = [{"text": "ab", "n": 1}, {"text": "c", "n": 2}]
    for data in (fl.source(rows), fl.source(rows).cache()):
        loader = fl.Loader(data.map(measure, batched=True), 2, collate=fl.Collate(pad_value=0))
        assert_same(loader.peek(), {"codes": np.array([[97, 98], [99, 0]]), "n": np.array([2, 4])})
    with pytest.raises(ValueError, match="has 1 rows, but it was given 2"):
        fl.Loader(numbers(4).map(lambda x: x[:1], batched=True), 2).peek()


def test_maps_that_work_in_place_do_not_change_the_data():
    def damage(sample):
        sample["x"] += 1
        sample["nested"][0].append(0)
        return sample["x"].sum() + len(sample["nested"][0])

    data = fl.arrays(x=np.zeros((2, 3), int), nested=[[["a"]], [["b"]]]).map(damage)
    assert lists(fl.Loader(data, 2).steps(2)) == [[5, 5], [5, 5]]


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"x": np.full((i % 3, 2), i, np.float32), "y": i, "z": (str(i), b"\0", i / 2)},
        lambda i: Pair([i] * (i % 3), np.int16(i)),
        lambda i: [i, i + 1],
        lambda i: np.full((2, i % 2), i),
        lambda i: np.array(i),
        lambda i: np.array([i], ">i4"),
        lambda i: [1, 2.5, 2**70, None],
        lambda i: Point([True]),
        lambda i: {"x": i if i < 300 else i / 2, "y": [] if i > 255 else [i]},
        lambda i: {"x": i} if i < 512 else {"y": i},
        lambda i: i if i < 256 else (i,),
    ],
)
def test_cache_computes_once_and_keeps_values_and_types(make):
    calls = []
    cached = fl.source(Function(600, lambda i: calls.append(i) or make(i))).cache()
    assert_same(list(cached), [make(i) for i in range(600)])
    assert calls == list(range(600))


class Batched(Function):
    def __getitems__(self, ids):
        assert {type(index) for index in ids} == {int}
        return [100 + index for index in ids]


class Overriding(Batched):
    def __getitem__(self, index):
        return -index


def test_getitems_is_used_unless_a_subclass_overrides_getitem():
    assert flat(fl.Loader(Batched(3, None), 2)) == [100, 101, 102]
    assert flat(fl.Loader(Overriding(3, None), 2)) == [0, -1, -2]
    assert fl.Loader(Function(1, type), 1).peek() == [int]


def test_a_finished_batch_from_getitems_goes_to_a_collate_function_as_it_is():
    class Whole(Function):
        def __getitems__(self, ids):
            return np.array(ids) * 2

    assert flat(fl.Loader(Whole(3, None), 2, collate=lambda batch: batch)) == [0, 2, 4]


@on_each_executor
def test_a_factory_runs_once_in_each_process(how, tmp_path):
    def open_dataset():
        with (tmp_path / "opened").open("a") as log:
            print(os.getpid(), file=log)
        unpicklable = (n for n in ())
        return Function(12, lambda index: unpicklable and index)

    with fl.Loader(fl.source(factory=open_dataset), 2, **how) as loader:
        assert flat(loader.steps(18)) == list(range(12)) * 3
    opened = (tmp_path / "opened").read_text().split()
    assert len(opened) == len(set(opened)) == (3 if how.get("executor") == "process" else 1)


@pytest.mark.parametrize("names", ["age", ["age"], ("age", "label")])
def test_asking_for_columns_names_what_works(names):
    data = fl.arrays(age=np.arange(3), label=np.arange(3))
    for ask in data.__getitem__, data.select:
        with pytest.raises(TypeError, match=r"ds.column\('age'\).*columns=\['age'"):
            ask(names)
    with pytest.raises(TypeError, match=r"not columns.*map\(.*\['age'"):
        fl.stream(lambda: data).select(names)


def test_a_batched_map_gets_windows_as_one_array():
    series = np.arange(24).reshape(12, 2)
    data = fl.windows(series, 5).map(lambda windows: windows[:, :-1], batched=True)
    assert fl.Loader(data, 2).peek().tolist() == [series[:4].tolist(), series[1:5].tolist()]
