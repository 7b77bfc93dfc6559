"""JSON arrays and documents, and columns that fit no fixed type."""

import json
import tracemalloc

import numpy as np
import pytest
from files import json_lines, rows, write

import feedline as fl

RECORDS = [{"id": n, "s": f'é}} ]\\"[{{{n}\\', "t": [n] * (n % 3)} for n in range(9)]


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "no-suffix"])
@pytest.mark.parametrize("layout", [{}, {"indent": 2, "ensure_ascii": False}])
def test_an_array_of_objects(tmp_path, name, layout):
    data = fl.read(write(tmp_path / name, "\ufeff" + json.dumps(RECORDS, **layout) + "\r\n"))
    assert rows(data) == RECORDS and data[8]["t"].dtype == np.int64


def test_an_array_may_be_longer_than_a_line_may(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline.io.limits.MOST_LINE_BYTES", 2**21)
    records = [{"id": n, "m": {"s": '}"\\' * 3001}} for n in range(300)]
    assert rows(fl.read(write(tmp_path / "a.json", json.dumps(records)))) == records


def test_a_bad_record_of_an_array_fails_at_its_own_step(tmp_path):
    data = fl.read(write(tmp_path / "a.json", '[{"a": 1},\n{"a": x},\n{"a": 3}]'))
    assert (data[0], data[2]) == ({"a": 1}, {"a": 3})
    with pytest.raises(ValueError, match="a.json, row 1: it is not JSON"):
        data[1]


@pytest.mark.parametrize(
    "text", ['[{"a": 1}, 2, {"a": 3}]', '[{"a": 1}, {"a"', '[{"a": 1}]\n[{"a": 2}]', "[[1]]", "[1]"]
)
def test_anything_else_in_brackets_is_refused(tmp_path, text):
    with pytest.raises(ValueError, match="nor one whole array of objects"):
        fl.read(write(tmp_path / "a.json", text))


def test_a_document_is_never_silently_one_row(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"version": 1, "data": RECORDS}))
    with pytest.warns(UserWarning, match="read as one row.*columns="):
        assert len(fl.read(path)) == 1
    assert rows(fl.read(path, columns=["data"])) == [{"data": RECORDS}]


def chat(arguments):
    return [{"role": "user", "content": "hi"}, {"role": "bot", "calls": [{"with": arguments}]}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
@pytest.mark.parametrize(
    "values",
    [
        [chat({"city": "Paris"}), chat({"ticker": "X", "days": 3})],
        [{"a": 1, "b": 2}] * 40 + [{"a": 1}],
        [1, "one", {"x": [1.5]}, None, [1, "a"]],
        [2**64, 1],
        [2**60 + 1, 0.5],
        [{str(n): n} for n in range(4200)],
    ],
    ids=range(6),
)
def test_a_column_of_no_fixed_type_comes_as_it_is(tmp_path, name, values):
    path = write(tmp_path / name, json_lines({"m": m, "id": n} for n, m in enumerate(values)))
    for fill in None, {"m": None}:
        batch = fl.Loader(fl.read(path, fill=fill), len(values)).peek()
        assert json.dumps(batch["m"]) == json.dumps(values)
        assert list(batch) == ["m", "id"] and batch["id"].dtype == np.int64


def test_keys_that_differ_between_files_are_not_shared(tmp_path):
    write(tmp_path / "0.jsonl.gz", json_lines([{"m": {"a": 1}}]))
    write(tmp_path / "1.jsonl.gz", json_lines([{"m": {"b": 2}}]))
    data = fl.read(tmp_path)
    data[0]["m"].clear()
    assert rows(data) == [{"m": {"a": 1}}, {"m": {"b": 2}}]
    assert fl.read(tmp_path, fill={"m": 0})[0] == {"m": {"a": 1, "b": 0}}
    with pytest.warns(UserWarning, match=r"different keys.*fill=\{'m': None\}"):
        assert fl.read(tmp_path, fill=0)[1] == {"m": {"a": 0, "b": 2}}


def test_joined_datasets_keep_their_plain_values(tmp_path):
    values = [{"city": "Paris"}, {"days": 3}]
    data = fl.read(write(tmp_path / "a.jsonl", json_lines({"m": m} for m in values)))
    assert fl.Loader(fl.concat(data, fl.read(tmp_path)), 4).peek()["m"] == values * 2


def test_a_null_member_is_still_a_null(tmp_path):
    data = fl.read(
        write(tmp_path / "a.jsonl", json_lines({"m": {"a": a}} for a in [1] * 9 + [None]))
    )
    assert data[0]["m"]["a"].dtype == np.int64
    with pytest.raises(ValueError, match="column 'm.a' is null"):
        data[9]


def test_records_may_be_wide_but_not_all_different(tmp_path):
    record = {f"c{n}": n for n in range(5000)}
    assert fl.read(write(tmp_path / "a.jsonl", json_lines([record] * 2)))[1] == record
    with pytest.raises(ValueError, match="limit of 4096 different keys"):
        fl.read(write(tmp_path / "b.jsonl", json_lines({key: 1} for key in record)))


@pytest.mark.parametrize("window", [None, 10])
@pytest.mark.parametrize("padding", [0, 2000])
def test_a_shuffle_is_over_all_rows_whether_lines_are_parsed_in_blocks_or_not(
    tmp_path, padding, window
):
    records = ({"id": n, "s": "x" * padding} for n in range(5000))
    data = fl.read(write(tmp_path / "a.jsonl", json_lines(records)), window=window)
    batch, expected = (fl.Loader(each, 500, shuffle=True).peek() for each in (data, range(5000)))
    assert batch["id"].tolist() == expected.tolist()


def test_lines_with_few_of_many_keys_are_not_all_held_filled_in(tmp_path):
    lines = (f'{{"word{n % 1000}": 1}}\n' for n in range(20_000))
    data = fl.read(write(tmp_path / "a.jsonl", "".join(lines)), fill=0)
    tracemalloc.start()
    try:
        batch = fl.Loader(data, 64, shuffle=True, seed=0, workers=0).peek()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sum(column.sum() for column in batch.values()) == 64
    assert peak < 30 * 2**20  # All rows would take 160 MB.


def test_a_stream_refuses_to_fill_in_thousands_of_keys_for_each_line(tmp_path):
    path = write(tmp_path / "a.jsonl", "".join(f'{{"w{n % 2000}": 1}}\n' for n in range(20_000)))
    with pytest.raises(ValueError, match=r"2,000 different keys.*columns="):
        next(iter(fl.read(path, stream=True, fill=0)))
    assert next(iter(fl.read(path, stream=True, fill=0, columns=["w0"]))) == {"w0": 1}
