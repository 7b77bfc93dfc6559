"""A stream gives the rows of the same files read by index, and refuses the same rows."""

import json
import re
import warnings

import numpy as np
import pytest
from files import json_lines, rows, tar, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_same, through_json

import feedline as fl
from feedline.formats.core.options import Options
from feedline.formats.core.registry import all_formats
from feedline.io.listing import Listing

with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)


def outcomes(data):
    """The rows as `fl.Skip` leaves them, with their types, and the first error's cause."""
    loader = fl.Loader(data.map(repr), 1000, workers=0, on_error=fl.Skip(1000), with_info=True)
    ((batch, info),) = loader
    found = [row if is_valid else None for row, is_valid in zip(batch, info.valid)]
    try:
        list(data)
    except ValueError as error:
        found.append(cause(error))
    return found


def cause(error):
    """Only the place is worded differently, since a stream may not know the row's number."""
    return re.sub(r"(?s)^.*?, (row|line|sample) .*?: ", "", str(error))


def assert_alike(path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        indexed = outcomes(fl.read(path, **options))
        assert outcomes(fl.read(path, stream=True, **options)) == indexed


def nullable(values):
    return st.one_of(values, values, values, st.none())


WORDS = st.text('aé"\\\n😀', max_size=3)
NUMBERS = st.integers(-3, 3) | st.sampled_from([0.5, 2**60 + 1, 2**64])
RECORDS = st.fixed_dictionaries(
    {"n": nullable(NUMBERS), "s": nullable(WORDS | st.just("\ud800"))},
    optional={
        "t": nullable(st.lists(nullable(st.integers(0, 9)), max_size=2)),
        "m": nullable(st.fixed_dictionaries({"a": nullable(NUMBERS)}, optional={"b": WORDS})),
    },
)
LINES = RECORDS.map(lambda record: json.dumps(record).encode())
DIRT = st.sampled_from([b"", b" \r", b'{"n": ', b"3", b'{"s": "\xff"}', b"{}"])
FIRST = b'{"n": 1, "s": "a", "t": [1], "m": {"a": 1}}'


@with_files
@given(
    st.lists(st.one_of(LINES, LINES, DIRT), max_size=6),
    st.sampled_from([None, 0, "?", {"m.a": 7, "t": 0}, {"n": None, "m": None, "s": ""}]),
    st.sampled_from([None, {"n": float}, {"n": int}, {"n": str, "m": str}, {"n": bool}]),
    st.sampled_from([None, ["m", "n"]]),
)
def test_json_lines(tmp_path, lines, fill, types, columns):
    path = write(tmp_path / "a.jsonl", b"\n".join([FIRST, *lines]))
    assert_alike(path, fill=fill, types=types, columns=columns, encoding="utf-8")


@with_files
@given(
    st.lists(st.tuples(*[st.sampled_from(["1", "2.5", "", "NA", "x", '"a\n"', "007"])] * 2)),
    st.sampled_from([None, 0, "?", {"a": None}]),
    st.sampled_from([None, {"a": int}, {"a": float, "b": str}]),
    st.booleans(),
)
def test_csv(tmp_path, records, fill, types, keep_blank):
    path = write(tmp_path / "a.csv", "\n".join(["a,b", "1,2", *map(",".join, records)]))
    assert_alike(path, fill=fill, types=types, keep_blank=keep_blank, header=1)


@with_files
@given(
    st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b" ", b"\xff", b"\xc3\xa9", b"\xef\xbb\xbf"])),
    st.booleans(),
)
def test_text(tmp_path, pieces, keep_blank):
    path = write(tmp_path / "a.txt", b"".join([b"first\n", *pieces]))
    assert_alike(path, keep_blank=keep_blank, encoding="utf-8")


@with_files
@given(
    st.lists(
        st.dictionaries(st.sampled_from(["cls", "txt", "bin"]), st.sampled_from([b"1", b"\xff"])),
        max_size=5,
    ),
    st.sampled_from([None, 0, "?", {"cls": -1, "txt": ""}]),
    st.sampled_from([None, ["txt", "__key__"]]),
)
def test_tar(tmp_path, samples, fill, columns):
    samples = [{"cls": b"0", "txt": b"a", "bin": b""}, *samples]
    members = [(f"{n}.{k}", data) for n, each in enumerate(samples) for k, data in each.items()]
    assert_alike(write(tmp_path / "a.tar", tar(members)), fill=fill, columns=columns)


def padded(records):
    """Lines of 600 kB, so that no chunk has more than two."""
    return json_lines({**record, "pad": "x" * 600_000} for record in records)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_later_chunks_keep_the_types_of_the_first_even_after_a_resume(tmp_path, name):
    records = [{"x": 0.5, "s": "a", "t": [1]}, *[{"t": [], "s": None, "x": 1}] * 5]
    path = write(tmp_path / name, padded(records))
    expected = list(fl.Loader(fl.read(path, fill=0), 1))
    assert (expected[-1]["x"].dtype, expected[-1]["s"]) == (np.float64, [""])
    whole, resumed = (fl.Loader(fl.read(path, fill=0, stream=True), 1) for _ in range(2))
    assert_same(list(whole.steps(4)), expected[:4])
    resumed.load_state_dict(through_json(whole.state_dict()))
    assert_same(list(resumed), expected[4:])


@pytest.mark.parametrize("late", [0.5, "one", [1], {"a": 1}])
def test_a_type_that_changes_in_a_later_chunk_alters_no_value(tmp_path, late):
    values = [2**60 + 1] * 4 + [late]
    data = fl.read(write(tmp_path / "a.jsonl", padded({"x": x} for x in values)), stream=True)
    assert [row["x"] for row in rows(data)] == values
    try:
        batch = fl.Loader(data, 5).peek()["x"]
    except (TypeError, ValueError) as error:
        assert "'x'" in str(error)
    else:
        assert (batch if isinstance(batch, list) else batch.tolist()) == values


def test_objects_with_uneven_keys_come_as_they_are(tmp_path):
    values = [{"a": 1}] * 3 + [{"a": 1, "b": "x"}, {"c": [1]}, {"a": 2}]
    data = fl.read(write(tmp_path / "a.jsonl", padded({"m": m} for m in values)), stream=True)
    assert [row["m"] for row in rows(data)] == values
    batch = fl.Loader(data, 6, collate=fl.Collate(fields={"m": fl.Field(stack=False)})).peek()
    assert batch["m"] == values


def test_mixed_kinds_of_picture_keep_their_own_fields(tmp_path):
    members = [("a.jpg", b"A"), ("a.cls", b"1"), ("b.png", b"B"), ("b.cls", b"2")]
    assert rows(fl.read(write(tmp_path / "a.tar", tar(members)), stream=True)) == [
        {"__key__": "a", "jpg": b"A", "cls": 1},
        {"__key__": "b", "png": b"B", "cls": 2},
    ]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_member_is_missed_in_a_later_chunk_even_after_a_resume(tmp_path, name):
    members = [("0.cls", b"5"), *((f"{n}.bin", bytes([n]) * 1_500_000) for n in range(4))]
    path = write(tmp_path / name, tar(members))
    expected = list(fl.Loader(fl.read(path, fill=-1), 1))
    whole, resumed = (fl.Loader(fl.read(path, fill=-1, stream=True), 1) for _ in range(2))
    assert_same(list(whole.steps(3)), expected[:3])
    resumed.load_state_dict(through_json(whole.state_dict()))
    assert_same(list(resumed), expected[3:])


@pytest.mark.parametrize(("later", "expected"), [(["a"], [[], ["a"]]), ([7], [[0], [7]])])
def test_a_file_with_only_empty_lists_does_not_guess_their_type(tmp_path, later, expected):
    for number, items in enumerate([[], later]):
        write(tmp_path / f"{number}.jsonl", json_lines([{"t": items}]))
    loader = fl.Loader(fl.read(tmp_path, stream=True), 2, collate=fl.Collate(pad_value=0))
    assert_same(loader.peek()["t"], expected if later == ["a"] else np.array(expected))


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.csv"])
def test_splitting_from_a_chunk_gives_the_chunks_of_an_unbroken_reading(tmp_path, name):
    sizes = np.random.default_rng(0).choice([10, 10, 300_000, 700_000], 24).tolist()
    lines = [f'{{"s": "{"x" * size}"}}' if "json" in name else "x" * size for size in [1, *sizes]]
    listing = Listing(write(tmp_path / name, "\ufeff" + "\n".join(lines)), None)
    split = all_formats()[name.split(".")[1].replace("txt", "text")].split

    def chunks(start):
        found = split(listing, Options(None, None, header=1), start)
        return [(each.start, each.decode().faults.count, each.locate(0)) for each in found]

    whole = chunks(None)
    assert len(whole) > 3
    for number, (start, _, _) in enumerate(whole):
        assert chunks(through_json(start)) == whole[number:]


@pytest.mark.parametrize("fill", [None, {"s": None, "t": None}])
def test_half_of_a_surrogate_pair_spoils_only_its_own_row(tmp_path, fill):
    records = [{"s": "a", "t": ["b"]}, {"s": "\ud800", "t": []}, {"s": "", "t": ["\udc00"]}]
    path = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    assert outcomes(fl.read(path, fill=fill))[:3] == [repr(records[0]), None, None]
    assert_alike(path, fill=fill)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ({"m": 1}, {}),
        ({}, {"rare": 1}),
        ({"m": {"url": "a"}}, {"m": {"url": None}}),
        ({"m": [1]}, {"m": [None]}),
        ({"m": "a"}, {"m": "\ud800"}),
    ],
)
def test_the_columns_that_an_error_advises_get_past_any_other_field(tmp_path, stream, usual, odd):
    records = {"text": "a", **usual}, {"text": "b", **odd}
    path = write(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))
    with pytest.raises(ValueError, match="columns="):
        list(fl.read(path, stream=stream).map(lambda row: row["text"]))
    data = fl.read(path, stream=stream, columns=["text"])
    assert list(data.map(lambda row: row["text"])) == ["a", "b"]
